"""Lets models that were replaced or unloaded finish their requests before their workers end."""

import asyncio
import functools
import gc
from collections.abc import Callable, Iterable

from despina.core.errors import Code, ServingError
from despina.core.log import logger
from despina.engine.background import poll_until
from despina.engine.lifecycle.registry import ModelRecord, ModelRegistry
from despina.engine.models.model import LoadedModel
from despina.engine.models.states import ModelState
from despina.engine.options import EngineOptions
from despina.workers.waits import within

# A collection holds up the loop for longer the more models there are, so with many it waits for more garbage.
_FEW_MODELS = 20
_COLLECT_WITHIN_SECONDS = 60.0


class Drainer:
    """Takes each replaced or unloaded model from READY to STOPPED. One that an ensemble still uses waits as KEPT."""

    def __init__(self, registry: ModelRegistry, options: EngineOptions, on_retired: Callable[[], None]) -> None:
        self._on_retired = on_retired
        self._registry = registry
        self._finalize_seconds = options.exit_timeout_seconds
        self._drain_seconds = options.load_timeout_seconds and max(options.load_timeout_seconds, self._finalize_seconds)
        self._tasks: set[asyncio.Task[None]] = set()
        self._kept: dict[LoadedModel, ModelRecord] = {}
        self._uncollected = 0  # copies that have stopped since the last collection
        self._collection: asyncio.TimerHandle | None = None

    def retire(self, record: ModelRecord, models: Iterable[LoadedModel]) -> None:
        """Starts to drain `models`, which have left `record.versions`, and kept ones that no ensemble uses any more."""
        for model in models:
            record.retiring.append(model)
            self._kept[model] = record
            for assignment in model.assignments:
                assignment.refuse_direct_calls()
        steps = _steps_below(self._registry.serving_models()) if self._kept else set()
        for model in list(self._kept):
            if model not in steps:
                model.move_to(ModelState.DRAINING)
                task = asyncio.create_task(self._drain_and_unload(self._kept.pop(model), model))
                self._tasks.add(task)
                task.add_done_callback(functools.partial(self._on_task_done, model.snapshot.override is not None))
            elif model.state is ModelState.READY:
                model.move_to(ModelState.KEPT)

    def close(self) -> None:
        """Cancels all draining. The server's own stop then ends the workers."""
        for task in self._tasks:
            task.cancel()
        if self._collection:
            self._collection.cancel()

    async def _drain_and_unload(self, record: ModelRecord, model: LoadedModel) -> None:
        model.dispatcher.stop_gathering()
        try:
            await within(poll_until(lambda: not self._is_needed(model)), self._drain_seconds)
        except asyncio.TimeoutError:
            logger.warning(
                "the old copy of model '%s' version %d still has work after %g s (--model-load-timeout-secs); it stops",
                *(model.name, model.version, self._drain_seconds),
            )
        model.move_to(ModelState.STOPPING)
        self._registry.notify_changed(model.name)
        reason = ServingError(Code.UNAVAILABLE, f"model '{model.name}' was unloaded")
        await asyncio.shield(model.unload(reason, self._finalize_seconds))  # cancelling would kill it in `finalize`
        record.retiring.remove(model)
        self._on_retired()
        outcome = "was replaced" if model.version in record.versions else "is unloaded"
        logger.info("model '%s' version %d %s", model.name, model.version, outcome)

    def _is_needed(self, model: LoadedModel) -> bool:
        """Returns whether the model has work, or is the step of an ensemble that has not moved to its successor."""
        users = (each for each in self._registry.models_and_retiring() if each.steps and model in each.steps.values())
        return model.is_busy or any(not user.is_stopping for user in users)

    def _on_task_done(self, had_override: bool, task: asyncio.Task[None]) -> None:
        """Plans a garbage collection, since a model is full of cycles. One with uploaded files has it soon."""
        self._tasks.discard(task)
        self._uncollected += 1
        serving = sum(len(record.versions) for record in self._registry)
        is_due = had_override or (not self._tasks and serving < _FEW_MODELS + self._uncollected)
        if is_due and self._collection:
            self._collection.cancel()
        if is_due or not self._collection:
            delay = 0 if is_due else _COLLECT_WITHIN_SECONDS
            self._collection = asyncio.get_running_loop().call_later(delay, self._collect)

    def _collect(self) -> None:
        self._uncollected, self._collection = 0, None
        gc.collect()


def _steps_below(models: Iterable[LoadedModel]) -> set[LoadedModel]:
    """Returns the models' steps, and theirs in turn."""
    found: set[LoadedModel] = set()
    while models := {step for model in models for step in model.steps.values()} - found:
        found.update(models)
    return found
