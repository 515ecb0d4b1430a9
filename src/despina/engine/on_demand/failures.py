"""Remembers failed loads, so that a model is tried again after a pause or a change, and not by every request."""

import asyncio
import math
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from despina.core.errors import Code, ServingError
from despina.engine.lifecycle.registry import ModelRecord, ModelRegistry
from despina.engine.on_demand.room import Refusal
from despina.repository.fingerprints import take_snapshot
from despina.repository.layout import ModelDirectory

_FIRST_BACKOFF_SECONDS = 2.0
LONGEST_BACKOFF_SECONDS = 120.0
_CHECK_SECONDS = 0.1  # the least between two looks at one model's files


@dataclass(eq=False)
class Failure:
    """A model's latest failed load."""

    message: str
    cause: Refusal
    at: float
    backoff: float
    names: list[str]  # of the models whose files may be at fault: itself, and an ensemble's steps
    files: "asyncio.Future[int]"  # their fingerprint after the load, since a model may write to its folder
    check: "asyncio.Task[int] | None" = None  # the latest look at them

    @property
    def seconds_left(self) -> float:
        return self.at + self.backoff - time.monotonic()

    def error(self) -> ServingError:
        return ServingError(Code.UNAVAILABLE, self.message, max(1, math.ceil(self.seconds_left)))


class FailedLoads:
    """The latest failure of each model that has not loaded since."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self.latest: weakref.WeakKeyDictionary[ModelRecord, Failure] = weakref.WeakKeyDictionary()

    def note(self, record: ModelRecord, message: str, cause: Refusal) -> None:
        """Records a failure, with twice the last pause. A lack of room is no fault of the model's, and gets none."""
        earlier = self.latest.get(record)
        backoff = min(max(2 * earlier.backoff if earlier else 0, _FIRST_BACKOFF_SECONDS), LONGEST_BACKOFF_SECONDS)
        names = [record.name, *(record.snapshot.draft.config.step_models if record.snapshot else ())]
        for name in names[1:]:
            if failure := self.latest.get(self._registry.find_unambiguous(name, record.namespace) or record):
                names += [each for each in failure.names if each not in names]
        files = asyncio.ensure_future(self._fingerprint(names, record.namespace))
        backoff = 0 if cause is Refusal.NO_ROOM else backoff
        self.latest[record] = Failure(message, cause, time.monotonic(), backoff, names, files)

    async def have_files_changed(self, failure: Failure, namespace: str) -> bool:
        """Returns whether the files differ from those that failed. Callers that come close together share one look."""

        async def look(pause: float) -> int:
            await asyncio.sleep(pause)
            return await self._fingerprint(failure.names, namespace)

        if not failure.check or failure.check.done():
            failure.check = asyncio.create_task(look(_CHECK_SECONDS if failure.check else 0))
        return await asyncio.shield(failure.check) != await asyncio.shield(failure.files)

    async def _fingerprint(self, names: Sequence[str], namespace: str) -> int:
        records = [record for name in names for record in self._registry.records_named(name, namespace)]
        return await asyncio.to_thread(_fingerprint, [each for record in records for each in record.directories])


def _fingerprint(directories: list[ModelDirectory]) -> int:
    """Hashes the state of the files: as they are now in a folder, and as they were last listed in an object store."""
    return hash(tuple(each.listing if each.fetch else tuple(take_snapshot(each.path).items()) for each in directories))
