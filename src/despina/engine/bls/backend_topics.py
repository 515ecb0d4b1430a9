"""Answers the questions that only a compiled backend asks."""

import asyncio
from pathlib import Path
from typing import Any

from despina.core.errors import invalid
from despina.core.ipc import wire
from despina.engine.inference.context import TRUSTED_CONTEXT
from despina.engine.lifecycle.registry import ModelRegistry
from despina.engine.on_demand.loads import OnDemandLoads
from despina.engine.on_demand.waiters import WantedModel
from despina.repository.config.checks.batching import set_default_preferred_size
from despina.repository.config.complete.from_hook import BACKEND, apply_hook_config
from despina.repository.config.faults import ConfigError, ConfigSource, Report
from despina.repository.config.parse.from_json import from_json
from despina.repository.config.to_json import to_json
from despina.workers.worker import Worker


async def look_up_model(
    registry: ModelRegistry, on_demand: OnDemandLoads | None, worker: Worker, payload: list[str]
) -> list[object]:
    """Returns the version that a name and a version mean, and one fact about that model. Raises ServingError."""
    name, version, what = payload
    namespace = worker.owners[0].source.namespace
    # One that is loading may be the very model that asks.
    if on_demand and (record := registry.find_loadable(name, version, namespace)) and not record.is_loading:
        await on_demand.wait(WantedModel(TRUSTED_CONTEXT, name, version, namespace))
    model = registry.find(name, version, namespace)
    if what == "metadata":
        return [model.version, model.metadata([model.version])]
    config = model.definition.config
    facts = {"batches": config.max_batch_size, "is_decoupled": model.decoupled, "config": config.json}
    return [model.version, facts[what]]


async def complete_config(worker: Worker, payload: list[str]) -> dict[str, Any]:
    """Returns a config with the backend's changes and their defaults, which the backend then reads back."""
    return await asyncio.to_thread(_merge, worker.owners[0].source.directory, *payload)


def _merge(folder: Path, config_text: str, changed_text: str) -> dict[str, Any]:
    config, report = from_json(config_text), Report(ConfigSource(folder))
    try:
        apply_hook_config(config, dict(wire.load_json(changed_text.encode())), report, BACKEND)
        report.raise_faults()
    except (ConfigError, ValueError, TypeError) as error:
        raise invalid(f"the backend's config is not valid: {error}") from None
    set_default_preferred_size(config)
    return to_json(config)
