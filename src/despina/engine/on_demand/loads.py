"""Loads a model for the requests that want it, and holds them until it serves."""

import asyncio
import functools
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from despina.core.errors import Code, ServingError, overloaded, quote, shutting_down
from despina.core.log import logger
from despina.engine.background import internal_error, spawn
from despina.engine.inference.request import Infer, Request
from despina.engine.lifecycle.loader import Loader
from despina.engine.lifecycle.registry import NO_VERSION, ModelRecord, ModelRegistry
from despina.engine.on_demand.failures import LONGEST_BACKOFF_SECONDS, FailedLoads
from despina.engine.on_demand.room import Refusal, RoomKeeper
from despina.engine.on_demand.templates import ModelTemplates
from despina.engine.on_demand.waiters import OnDone, Waiter, WantedModel
from despina.engine.options import EngineOptions
from despina.repository.layout import ModelDirectory

MAX_WANTED_MODELS = 256
_MOST_ROUNDS = 3  # the job that a request finds running may be an unload
_MIN_SCAN_PAUSE_SECONDS = 1.0
_MAX_SCAN_PAUSE_SECONDS = 60.0
_SCAN_PAUSE_FACTOR = 20  # times the last scan's duration


class OnDemandLoads:
    """Runs one load for all the requests that want a model, and lets them go on in the order in which they came.

    A name is only ever looked up in the registry. One that is not there waits for a scan, if one is due.
    """

    def __init__(
        self,
        options: EngineOptions,
        registry: ModelRegistry,
        loader: Loader,
        templates: ModelTemplates,
        scan: Callable[[], Awaitable[object]],
    ) -> None:
        self._registry = registry
        self._loader = loader
        self._scan = scan
        self._max_queue_seconds = options.max_queue_seconds
        self.room = loader.gate = RoomKeeper(options, registry, loader, templates)
        loader.jobs.on_idle = self._on_jobs_ended
        self._failures = FailedLoads(registry)
        self._queues: dict[ModelRecord, dict[Waiter, None]] = {}
        self._unknown: dict[Waiter, None] = {}  # those that wait for the scan
        self._scanning: asyncio.Task[None] | None = None
        self._next_scan = 0.0
        self._is_closed = False
        self.takes_clients = False  # until the start-up models have loaded, which their loads would hold up
        self.loads = 0
        self.refusals = Counter(dict.fromkeys(Refusal, 0))

    @property
    def waiting(self) -> int:
        return len(self._unknown) + sum(map(len, self._queues.values()))

    def close(self) -> None:
        self._is_closed = True
        self.room.close()
        if self._scanning:
            self._scanning.cancel()
        for queue in (self._unknown, *self._queues.values()):
            _end_all(queue, shutting_down())

    def park(self, request: Request, resume: Infer) -> bool:
        """Takes a request whose model was not found, and later resumes or fails it. False if no load would help."""

        def on_done(error: ServingError | None) -> None:
            request.on_cancel = None
            request.began_ns = 0  # or the load would count as time spent receiving
            request.fail(error) if error else resume(request)

        header, timeout_us = request.header, request.parameters.timeout_us
        wanted = WantedModel(request.context, header.model_name, header.model_version, header.namespace, timeout_us)
        try:
            waiter = self.hold(wanted, on_done)
        except ServingError as error:
            request.fail(error.detached())
            return True
        if waiter:
            request.on_cancel = lambda _: waiter.cancel()
        return waiter is not None

    async def wait(self, wanted: WantedModel) -> None:
        """Returns once the model serves, or at once if no load would help. Raises ServingError."""
        done: asyncio.Future[ServingError | None] = asyncio.get_running_loop().create_future()
        if waiter := self.hold(wanted, lambda error: None if done.done() else done.set_result(error)):
            try:
                if error := await done:
                    raise error
            finally:
                waiter.cancel()

    def hold(self, wanted: WantedModel, on_done: OnDone) -> Waiter | None:
        """Has the model loaded, and `on_done` called later. Returns None if no load would help. Raises ServingError."""
        name, namespace = wanted.name, wanted.namespace
        record = self._registry.find_loadable(name, wanted.version, namespace)
        is_unknown = not self._registry.records_named(name, namespace)
        if not (record or is_unknown):
            return None
        if self._is_closed or wanted.context.opened_during_drain:
            raise shutting_down()
        if not self.takes_clients and namespace is None:
            raise ServingError(Code.UNAVAILABLE, "the server is still starting", retry_after=1)
        waiter = Waiter(wanted, on_done)
        if record:
            self._enqueue(waiter, record)
        elif self._scan_if_due():
            waiter.join(self._unknown)
        else:
            return None
        self._limit_wait(waiter)
        return waiter

    def begin_load(self, name: str, namespace: str) -> None:
        """Starts a load at once, for a model that calls it while loading itself, so that a cycle can be seen."""
        record = self._registry.find_loadable(name, "", namespace)
        if record and not ((failure := self._failures.latest.get(record)) and failure.seconds_left > 0):
            self._load(record)

    async def is_loadable(self, name: str, version: str, namespace: str | None) -> bool:
        """Returns whether a request would load the model, as far as is known without loading it."""
        if not self._registry.records_named(name, namespace):
            await self._wait_for_scan()
        if not (record := self._registry.find_loadable(name, version, namespace)):
            return False
        failure = self._failures.latest.get(record)
        # Not for ever: clients that wait for readiness would never try it again.
        is_recent = failure and failure.backoff and time.monotonic() - failure.at < LONGEST_BACKOFF_SECONDS
        if is_recent and not await self._forget_failure_if_changed(record):
            return False
        if version in NO_VERSION:
            return True
        is_remote = any(directory.fetch for directory in record.directories)
        snapshot = None if is_remote else await self._loader.read_without_agents(record)
        versions = snapshot.draft.versions if snapshot else record.evicted
        return not versions or int(version) in versions

    def on_registry_changed(self, name: str) -> None:
        """Lets the waiters enter a model in the step in which it begins to serve, so that none is overtaken."""
        for record in self._registry.records_of_any_namespace(name):
            if record.versions and record in self._queues:
                _end_all(self._queues[record], None)

    def _enqueue(self, waiter: Waiter, record: ModelRecord) -> None:
        if record not in self._queues:
            if len(self._queues) >= MAX_WANTED_MODELS:
                self.refusals[Refusal.QUEUE_FULL] += 1
                problem = f"model {quote(record.name)} is not loaded, and {MAX_WANTED_MODELS} others wait to be"
                raise overloaded(problem, 1)
            queue = self._queues[record] = {}
            spawn(self._load_for_waiters(record), functools.partial(_end_all, queue))
        waiter.join(self._queues[record])
        if waiter.wanted.namespace is not None:
            self._loader.jobs.skip_queue(record)

    async def _load_for_waiters(self, record: ModelRecord) -> None:
        """Loads a model, unless it has just failed with the same files, and fails its waiters if it does not serve."""
        queue, failure = self._queues[record], self._failures.latest.get(record)
        try:
            if failure and failure.backoff:
                await self._forget_failure_if_changed(record)
            failure = self._failures.latest.get(record)
            is_paused = failure and failure.seconds_left > 0 and not record.is_loading
            for _ in range(_MOST_ROUNDS):
                if is_paused or not (queue and self._registry.find_loadable(record.name, "", record.namespace)):
                    break
                self._load(record)
                if any(waiter.wanted.namespace is not None for waiter in queue):
                    self._loader.jobs.skip_queue(record)  # its caller may be what a load in progress waits for
                await self._loader.jobs.wait_for_job(record)
                is_paused = self._failures.latest.get(record) not in (None, failure)
            has_failed_anew = self._failures.latest.get(record) not in (None, failure)
            if has_failed_anew and await asyncio.to_thread(_is_deleted, record.directories):
                self._next_scan = 0.0
                await self._wait_for_scan()  # after which the model is unknown, and not broken
            if queue and (failure := self._failures.latest.get(record)) and record.directories:
                await asyncio.shield(failure.files)  # so that a change made after this answer is seen as one
                self.refusals[failure.cause] += len(queue)
                _end_all(queue, failure.error())
            _end_all(queue, None)
        finally:
            del self._queues[record]

    def _load(self, record: ModelRecord) -> None:
        if not record.is_loading:
            self.loads += 1
            self._loader.load(record)

    def _on_jobs_ended(self, record: ModelRecord, error: ServingError | None) -> None:
        """Remembers a failed load, whoever asked for it. Only a model of --load-model stays listed as a failure."""
        cause = self.room.refused.pop(record, Refusal.FAILED)
        if record.versions or not error:
            self._failures.latest.pop(record, None)
        elif not self._is_closed:
            self._failures.note(record, error.message, cause)
        if record.failures and not (self.room.is_named_at_start(record) or record.is_archived):
            record.notes, record.failures = record.failures, {}
            if not record.versions:
                record.snapshot = None  # which frees its download

    async def _forget_failure_if_changed(self, record: ModelRecord) -> bool:
        if scanning := self._scan_if_due():
            # A store's changes show only in a scan. One that is slow holds up no refusal for long.
            await asyncio.wait([scanning], timeout=_MIN_SCAN_PAUSE_SECONDS)
        failure = self._failures.latest.get(record)
        if failure and not await self._failures.have_files_changed(failure, record.namespace):
            return False
        if self._failures.latest.get(record) is failure:
            self._failures.latest.pop(record, None)
            self.room.estimates.forget(record)
        return True

    def _limit_wait(self, waiter: Waiter) -> None:
        """Ends the wait at the first of the request's deadline, its timeout and --max-queue-seconds."""
        wanted, context = waiter.wanted, waiter.wanted.context
        limits = []
        if context.deadline_ns:
            limits.append((context.deadline_ns / 1e9 - time.monotonic(), "its deadline has passed"))
        if wanted.timeout_us:
            limits.append((wanted.timeout_us / 1e6, "Request timeout expired"))
        if self._max_queue_seconds and wanted.namespace is None and not context.ignores_queue_limit:
            limits.append((self._max_queue_seconds, "--max-queue-seconds allows no longer wait"))
        if limits:
            seconds, why = min(limits)
            waiter.timer = asyncio.get_running_loop().call_later(max(seconds, 0), self._time_out, waiter, why)

    def _time_out(self, waiter: Waiter, why: str) -> None:
        self.refusals[Refusal.TIMED_OUT] += 1
        waiter.end(overloaded(f"model {quote(waiter.wanted.name)} has not loaded in time for this request: {why}", 1))

    def _scan_if_due(self) -> "asyncio.Task[None] | None":
        """Returns the scan that is running, which it starts if the last is long enough ago."""
        if not (self._scanning or self._is_closed) and time.monotonic() >= self._next_scan:
            self._scanning = asyncio.create_task(self._scan_for_unknown())
        return self._scanning

    async def _wait_for_scan(self) -> None:
        if scanning := self._scan_if_due():
            await asyncio.wait([scanning])

    async def _scan_for_unknown(self) -> None:
        began = time.monotonic()
        try:
            await self._scan()
        except ServingError as error:
            logger.warning("%s; the models stay listed as they were", error.message)
        finally:
            pause = min(_SCAN_PAUSE_FACTOR * (time.monotonic() - began), _MAX_SCAN_PAUSE_SECONDS)
            self._scanning, self._next_scan = None, time.monotonic() + max(pause, _MIN_SCAN_PAUSE_SECONDS)
        while waiter := next(iter(self._unknown), None):
            wanted = waiter.wanted
            try:
                record = self._registry.find_loadable(wanted.name, wanted.version, wanted.namespace)
                self._enqueue(waiter, record) if record else _end(waiter, None)
            except ServingError as error:
                _end(waiter, error)


def _is_deleted(directories: list[ModelDirectory]) -> bool:
    return not any(each.fetch or os.path.exists(each.path) for each in directories)


def _end_all(queue: dict[Waiter, None], error: ServingError | None) -> None:
    while queue:  # ending one may add another
        for waiter in list(queue):
            _end(waiter, error)


def _end(waiter: Waiter, error: ServingError | None) -> None:
    try:
        waiter.end(error and waiter.wanted.redact(error.detached()))
    except Exception as bug:  # in one request's route, which must not strand the others
        internal_error(bug)
