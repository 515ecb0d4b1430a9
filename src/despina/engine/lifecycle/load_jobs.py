"""Orders loads and unloads: one at a time for each model, a few at a time in all, and one may wait for another."""

import asyncio
import contextlib
import math
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from despina.core.errors import Code, ServingError, invalid, quote, shutting_down
from despina.core.log import logger
from despina.engine.lifecycle.registry import ModelRecord
from despina.engine.models.states import LoadOutcome

T = TypeVar("T")

Job = asyncio.Task[ServingError | None]  # it returns its error, and never raises one
Work = Callable[[], Awaitable[None]]
# Given to a job that may cut short its model's earlier ones. It returns the reason to do so, or "" to go on waiting.
Interrupter = Callable[[], Awaitable[str]]

_GRACE_SECONDS = 3.0  # for which a job is left to end by itself, so that quick ones simply take turns


@dataclass(eq=False)
class _QueuedJob:
    """A job in its model's queue."""

    job: Job
    is_load: bool  # a load that was asked for, which a later load can stand in for
    began: float = math.inf
    interruption: ServingError | None = None


class LoadJobs:
    """Runs each model's jobs in order. A slow or hung one gives way to an unload, and to a load of other files."""

    def __init__(self, parallel: int, on_ended: Callable[[], None]) -> None:
        self._on_ended = on_ended
        # Called as a model's last job ends, with that job's error.
        self.on_idle: Callable[[ModelRecord, ServingError | None], None] = lambda record, error: None
        self.latest: dict[ModelRecord, Job] = {}
        self._queues: dict[ModelRecord, list[_QueuedJob]] = {}
        self._successors: weakref.WeakKeyDictionary[Job, Job] = weakref.WeakKeyDictionary()
        self._all: set[Job] = set()
        self._slots = asyncio.Semaphore(parallel)
        self._wanted: dict[ModelRecord, asyncio.Event] = {}  # set when another load waits for it
        self._waits_for: dict[ModelRecord, list[ModelRecord]] = {}
        self._closed = False

    def start(
        self, record: ModelRecord, work: Work, interrupter: Interrupter | None = None, is_load: bool = False
    ) -> Job:
        """Queues `work` behind the model's earlier jobs. It goes on even if nobody waits for it any more."""
        job = asyncio.create_task(self._run(record, self.latest.get(record), work, interrupter))
        self._queues.setdefault(record, []).append(_QueuedJob(job, is_load))
        self.latest[record], record.is_loading = job, True
        self._wanted.setdefault(record, asyncio.Event())
        self._all.add(job)
        job.add_done_callback(self._all.discard)
        job.add_done_callback(lambda _: self._on_ended())
        return job

    async def wait_for_job(
        self, record: ModelRecord, waiter: ModelRecord | None = None, job: Job | None = None
    ) -> ServingError | None:
        """Returns the error, if any, of a job (by default the model's latest) or of the load that has replaced it.

        `waiter` is the model that waits, if that is itself loading.
        """
        job, error = job or self.latest.get(record), None
        while job:
            error = await self.wait_for_future(record, job, waiter)
            job = self._successors.get(job) if error else None
        return error

    async def wait_for_future(self, record: ModelRecord, outcome: "asyncio.Future[T]", waiter: ModelRecord | None) -> T:
        """Awaits a future that a job of `record` completes. Raises ServingError if that job waits for `waiter`."""
        if waiter is None or waiter not in self.latest:
            return await asyncio.shield(outcome)
        if path := self._wait_chain(record, waiter):
            cycle = " -> ".join(each.name for each in (waiter, *path))
            problem = f"model '{waiter.name}' cannot wait for '{record.name}' to load"
            raise invalid(f"{problem}, since each waits for the next: {cycle}")
        self.skip_queue(record)
        waits_for = self._waits_for.setdefault(waiter, [])
        waits_for.append(record)
        try:
            return await asyncio.shield(outcome)
        finally:
            waits_for.remove(record)
            if not waits_for:
                self._waits_for.pop(waiter, None)

    def skip_queue(self, record: ModelRecord) -> None:
        """Lets the model's load, if it has one, begin without a slot."""
        if record in self._wanted:
            self._wanted[record].set()

    def is_waiting_for(self, waiter: ModelRecord, record: ModelRecord) -> bool:
        return record in self._waits_for.get(waiter, ())

    @contextlib.asynccontextmanager
    async def load_slot(self, record: ModelRecord) -> AsyncIterator[None]:
        """Holds one of the slots for parallel loads. A model that another waits for skips it, to avoid a deadlock."""
        slot, wanted = asyncio.ensure_future(self._slots.acquire()), asyncio.ensure_future(self._wanted[record].wait())
        try:
            record.waiting_for_slots += 1
            try:
                await asyncio.wait([slot, wanted], return_when=asyncio.FIRST_COMPLETED)
            finally:
                record.waiting_for_slots -= 1
            slot.cancel()
            yield
        finally:
            wanted.cancel()
            if not slot.cancel() and not slot.cancelled():
                self._slots.release()

    async def wait_until_idle(self) -> None:
        """Returns when no job is left, those that the others start included."""
        while pending := [job for job in self._all if not job.done()]:
            await asyncio.wait(pending)

    async def close(self) -> None:
        """Cuts all jobs short, and returns when they have ended their workers."""
        self._closed = True
        for job in self._all:
            job.cancel()
        await self.wait_until_idle()

    async def _run(
        self, record: ModelRecord, earlier: Job | None, work: Work, interrupter: Interrupter | None
    ) -> ServingError | None:
        """Runs `work` once `earlier` has ended or been interrupted, and returns its error, if any."""
        queue = self._queues[record]
        queued = next(queued for queued in reversed(queue) if queued.job is asyncio.current_task())
        outcome: ServingError | None = None
        try:
            while earlier and not earlier.done():
                await asyncio.wait([earlier], timeout=_GRACE_SECONDS / 3 if interrupter else None)
                first = queue[0]
                is_slow = time.monotonic() - first.began > _GRACE_SECONDS
                if is_slow and interrupter and (why := await interrupter()) and first is queue[0]:
                    self._interrupt(record, queued, why)
            if self._closed or queued.interruption:
                raise asyncio.CancelledError
            queued.began = time.monotonic()
            await work()
        except ServingError as error:
            outcome = error.detached()
        except asyncio.CancelledError:
            outcome = queued.interruption or shutting_down()
        except Exception as error:
            logger.exception("cannot handle a change to model '%s'", record.name)
            outcome = ServingError(Code.INTERNAL, f"internal error: {error!r}")
        finally:
            queue.remove(queued)
            if self.latest.get(record) is queued.job:
                del self.latest[record], self._wanted[record], self._queues[record]
                record.is_loading = False
                self.on_idle(record, outcome)
        return outcome

    def _interrupt(self, record: ModelRecord, by: _QueuedJob, why: str) -> None:
        """Cancels the model's running job, and skips the loads that are queued between it and `by`."""
        queue = self._queues[record]
        running = queue[0]
        if not running.interruption:
            logger.warning("the load of model %s is given up: %s", quote(record.name), why)
            record.loads[LoadOutcome.INTERRUPTED] += 1
            running.job.cancel()
        for queued in queue[: queue.index(by)]:
            if (queued is running or queued.is_load) and not queued.interruption:
                queued.interruption = invalid(f"failed to load {quote(record.name)}: {why}")
                if by.is_load:
                    self._successors[queued.job] = by.job

    def _wait_chain(self, start: ModelRecord, goal: ModelRecord) -> list[ModelRecord]:
        """Returns the models through which `start` waits for `goal`, both included, or [] if it does not."""
        if start is goal:
            return [goal]
        for following in self._waits_for.get(start, ()):
            if path := self._wait_chain(following, goal):
                return [start, *path]
        return []
