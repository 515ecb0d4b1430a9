"""Models that have been replaced or unloaded finish what they have before their workers end."""

import asyncio
import gc
from collections.abc import Callable

from despina.core.errors import Code, ServingError
from despina.core.log import logger
from despina.engine.background import until
from despina.engine.catalog import Catalog, Entry
from despina.engine.model import Model


class Retirement:
    def __init__(self, catalog: Catalog, finalize_seconds: float, on_retired: Callable[[], None]) -> None:
        self._on_retired = on_retired
        self._catalog = catalog
        self._finalize_seconds = finalize_seconds
        self._tasks: set[asyncio.Task[None]] = set()

    def begin(self, entry: Entry, model: Model) -> None:
        """For a model that is not in `entry.versions` any more."""
        entry.retiring.append(model)
        task = asyncio.create_task(self._retire(entry, model))
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def close(self) -> None:
        """Leaves it to the server's own stop to end the workers."""
        for task in self._tasks:
            task.cancel()

    async def _retire(self, entry: Entry, model: Model) -> None:
        await until(lambda: not any(model in each.steps.values() for each in self._catalog.models()))
        model.dispatcher.stop_gathering()
        await until(lambda: not self._is_needed(model))
        model.is_stopping = True
        self._catalog.changed()
        reason = ServingError(Code.UNAVAILABLE, f"model '{model.name}' was unloaded")
        await asyncio.shield(model.unload(reason, self._finalize_seconds))  # cancelling would kill it in `finalize`
        entry.retiring.remove(model)
        self._on_retired()
        logger.info(
            "model '%s' version %d %s",
            model.name,
            model.version,
            "was replaced" if model.version in entry.versions else "is unloaded",
        )

    def _is_needed(self, model: Model) -> bool:
        """An ensemble keeps its steps until it has been checked against their successors."""
        users = (each for each in self._catalog.models_and_retiring() if model in each.steps.values())
        return model.is_busy or any(not user.is_stopping for user in users)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not self._tasks:
            asyncio.get_running_loop().call_soon(gc.collect)  # a model is full of cycles, and may hold uploaded files
