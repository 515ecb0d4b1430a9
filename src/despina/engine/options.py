"""How an engine is set up."""

from dataclasses import dataclass, field
from pathlib import Path

from despina.core.log import LogSettings
from despina.repository.model import ConfigOptions


@dataclass(frozen=True)
class EngineOptions:
    repositories: tuple[Path, ...]
    server_id: str = "triton"
    startup_models: frozenset[str] | None = None  # None for all
    strict_readiness: bool = True
    parallel_loads: int = 4
    load_retries: int = 0
    config: ConfigOptions = field(default_factory=ConfigOptions)
    log: LogSettings = field(default_factory=LogSettings)
