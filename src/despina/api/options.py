"""A server's options, by the names of Triton's Python package. They become flags, and are checked as those are."""

import enum
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from despina.api.enums import LogFormat, ModelControlMode, RateLimitMode

PathLike = str | os.PathLike[str]


@dataclass(slots=True)
class RateLimiterResource:
    """How many units of a resource the rate limiter has on a device."""

    name: str
    count: int
    device: int = -1  # for all


@dataclass(slots=True)
class Options:
    """The settings of a Server. Most stand for a flag of `despina serve`; docs/reference/python-api.md lists them."""

    model_repository: PathLike | Sequence[PathLike] = field(default_factory=list)
    server_id: str = "triton"
    model_control_mode: ModelControlMode | str = ModelControlMode.NONE
    startup_models: list[str] = field(default_factory=list)
    strict_model_config: bool = False
    rate_limiter_mode: RateLimitMode = RateLimitMode.OFF
    rate_limiter_resources: list[RateLimiterResource] = field(default_factory=list)
    cache_config: dict[str, dict[str, Any]] = field(default_factory=dict)
    exit_on_error: bool = True
    strict_readiness: bool = True
    exit_timeout: int = 30
    model_load_thread_count: int = 4
    model_load_retry_count: int = 0
    model_namespacing: bool = False
    log_file: PathLike | None = None
    log_info: bool = False
    log_warn: bool = False
    log_error: bool = False
    log_format: LogFormat = LogFormat.DEFAULT
    log_verbose: int = 0
    metrics: bool = True
    gpu_metrics: bool = True
    cpu_metrics: bool = True
    metrics_interval: int = 2000
    metrics_configuration: dict[str, dict[str, str]] = field(default_factory=dict)
    backend_directory: PathLike | None = None
    backend_configuration: dict[str, dict[str, str]] = field(default_factory=dict)

    isolation: Literal["process", "thread"] = "process"
    model_memory_limit: int | None = None
    model_idle_secs: float | None = None
    flags: list[str] = field(default_factory=list)  # of `despina serve`; they win over the fields

    # Triton's, which have no effect here.
    pinned_memory_pool_size: int | None = None
    cuda_memory_pool_sizes: dict[int, int] = field(default_factory=dict)
    cache_directory: PathLike | None = None
    min_supported_compute_capability: float | None = None
    buffer_manager_thread_count: int | None = None
    enable_peer_access: bool | None = None
    repo_agent_directory: PathLike | None = None
    model_load_device_limits: list[Any] = field(default_factory=list)
    host_policies: dict[str, dict[str, str]] = field(default_factory=dict)


# The flag of each option that is one value, and the value's type.
_PLAIN: dict[str, tuple[str, Any]] = {
    "server_id": ("id", str),
    "strict_model_config": ("strict-model-config", int),
    "exit_on_error": ("exit-on-error", int),
    "strict_readiness": ("strict-readiness", int),
    "exit_timeout": ("exit-timeout-secs", int),
    "model_load_thread_count": ("model-load-thread-count", int),
    "model_load_retry_count": ("model-load-retry-count", int),
    "model_namespacing": ("model-namespacing", int),
    "log_file": ("log-file", (str, os.PathLike)),
    "log_verbose": ("log-verbose", int),
    "metrics": ("allow-metrics", int),
    "gpu_metrics": ("allow-gpu-metrics", int),
    "cpu_metrics": ("allow-cpu-metrics", int),
    "metrics_interval": ("metrics-interval-ms", int),
    "backend_directory": ("backend-directory", (str, os.PathLike)),
    "isolation": ("isolation", str),
    "model_control_mode": ("model-control-mode", (ModelControlMode, str)),
    "model_memory_limit": ("model-memory-limit", int),
    "model_idle_secs": ("model-idle-secs", (int, float)),
    "log_format": ("log-format", (LogFormat, str)),
}
_NO_EFFECT = {
    "pinned_memory_pool_size": "pinned-memory-pool-byte-size",
    "cuda_memory_pool_sizes": "cuda-memory-pool-byte-size",
    "cache_directory": "cache-directory",
    "min_supported_compute_capability": "min-supported-compute-capability",
    "buffer_manager_thread_count": "buffer-manager-thread-count",
    "enable_peer_access": "enable-peer-access",
    "repo_agent_directory": "repoagent-directory",
    "model_load_device_limits": "model-load-gpu-limit",
    "host_policies": "host-policy",
}
OPTION_NAMES = [each.name for each in fields(Options)]
OPTION_OF_FLAG = {flag: option for option, (flag, _) in _PLAIN.items()} | {
    "model-repository": "model_repository",
    "model-store": "model_repository",
    "load-model": "startup_models",
    "cache-config": "cache_config",
}


def as_flags(options: Options) -> list[str]:
    """Returns the flags of `despina serve` that the options stand for. Raises TypeError for a value of a wrong type."""
    flags = [f"--{flag}={_format_value(value)}" for flag, value in _flag_values(options)]
    return flags + _checked_list(options, "flags", str)


def _flag_values(options: Options) -> Iterator[tuple[str, object]]:
    for option, (flag, kind) in _PLAIN.items():
        if (value := getattr(options, option)) is not None:
            yield flag, _check_type(option, value, kind)
    yield from ((flag, "set") for option, flag in _NO_EFFECT.items() if getattr(options, option))
    yield from (("model-repository", path) for path in _checked_list(options, "model_repository", (str, os.PathLike)))
    yield from (("load-model", name) for name in _checked_list(options, "startup_models", str))
    yield "rate-limit", "execution_count" if _check_type("rate_limiter_mode", options.rate_limiter_mode, int) else "off"
    for each in _checked_list(options, "rate_limiter_resources", RateLimiterResource):
        yield "rate-limit-resource", f"{each.name}:{each.count}" + f":{each.device}" * (each.device >= 0)
    yield from (("cache-config", f"{name},{pair}") for name, pair in _nested_settings(options, "cache_config"))
    for name, pair in _nested_settings(options, "backend_configuration"):
        yield "backend-config", f"{name},{pair}"
    yield from (("metrics-config", pair) for _, pair in _nested_settings(options, "metrics_configuration"))
    # Each level also turns on the more severe ones.
    info = bool(options.log_info or options.log_verbose)
    warning = bool(info or options.log_warn)
    yield from (("log-info", info), ("log-warning", warning), ("log-error", bool(warning or options.log_error)))


def _checked_list(options: Options, option: str, kind: Any) -> list[Any]:
    given = getattr(options, option)
    values = given if isinstance(given, (list, tuple, set)) else [] if given is None else [given]
    return [_check_type(option, value, kind) for value in values]


def _nested_settings(options: Options, option: str) -> Iterator[tuple[str, str]]:
    for name, settings in _check_type(option, getattr(options, option), Mapping).items():
        for key, value in _check_type(f"{option}[{name!r}]", settings, Mapping).items():
            yield name, f"{key}={_format_value(value)}"


def _check_type(option: str, value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        expected = " or ".join(each.__name__ for each in (kind if isinstance(kind, tuple) else (kind,)))
        raise TypeError(f"the option {option} takes {expected}, got {value!r}")
    return value


def _format_value(value: object) -> str:
    if isinstance(value, enum.Enum):
        return value.name.replace("_", "-") if isinstance(value, ModelControlMode) else value.name
    if isinstance(value, bool):
        return str(value).lower()
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
