"""Keeps one worker running: starts it, and whenever it dies starts it again, on the files that were loaded."""

import asyncio
import contextlib
import dataclasses
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from despina.core.config import ModelConfig
from despina.core.errors import Code, ServingError
from despina.core.ipc.arena import Heap, OwnedArena
from despina.core.ipc.frames import WithdrawFrame
from despina.core.log import LogSettings, logger
from despina.core.states import transition
from despina.repository.loaded_files import LoadedFiles
from despina.runtime.backend import InstanceSpec, ModelSource
from despina.workers.log_relay.pipes import LogPipes
from despina.workers.process import WorkerLaunch
from despina.workers.process_worker import ProcessWorker
from despina.workers.states import TRANSITIONS, WorkerState
from despina.workers.templates.pool import TemplatePool
from despina.workers.waits import all_or_none, within, within_load_timeout
from despina.workers.worker import InstanceHandle, Worker, WorkerHost

_FIRST_BACKOFF_SECONDS = 0.1
_LONGEST_BACKOFF_AFTER_CRASH = 3.0  # often one request's fault, so the others should not wait long
_LONGEST_BACKOFF_AFTER_FAILED_START = 30.0
_STABLE_SECONDS = 10.0
_RESTART_WAIT_SECONDS = 10.0  # how long requests wait for a restart


@dataclasses.dataclass
class WorkerContext:
    """What all workers of a server share: the arena, the host and the log's settings."""

    arena: OwnedArena
    heap: Heap
    get_host: Callable[[], WorkerHost]  # a function, since the host is made after the loader
    log: LogSettings
    load_timeout_seconds: float = 0  # for a restart; 0 for none
    log_pipes: LogPipes = dataclasses.field(default_factory=LogPipes)
    templates: TemplatePool | None = None  # without it, each worker is a new interpreter
    _workers: weakref.WeakSet[Worker] = dataclasses.field(default_factory=weakref.WeakSet)

    def start_worker(self, label: str, launch: WorkerLaunch) -> Worker:
        if launch.in_server:
            from despina.workers.thread_worker import ThreadWorker  # it brings the whole runtime with it

            return ThreadWorker(self.heap, self.get_host(), label)
        launch = dataclasses.replace(launch, log_pipes=self.log_pipes)
        if self.templates and not launch.template:
            launch = dataclasses.replace(launch, template=self.templates.template_for(launch))
        return ProcessWorker(self.arena, self.heap, self.get_host(), label, launch)

    def register(self, worker: Worker) -> None:
        """Sends a connected worker the log's settings, now and whenever they change."""
        self._workers.add(worker)
        worker.set_log(self.log)

    def change_log(self, settings: LogSettings) -> None:
        self.log = settings
        for worker in self._workers:
            worker.set_log(settings)


class InstanceObserver(Protocol):
    """Hears when a model's instances come and go. The model's dispatcher is one."""

    def instances_up(self, instances: Sequence[InstanceHandle]) -> None: ...

    def instances_down(self, instances: Sequence[InstanceHandle]) -> None: ...

    def restarted(self) -> None: ...

    def restart_failed(self, error: ServingError) -> None:
        """Hears that a restart has failed or is overdue, so that requests should no longer wait for it."""


def backoff_seconds(failures: int, start_failed: bool) -> float:
    """Returns how long to wait before a restart, after `failures` earlier ones in a row."""
    longest = _LONGEST_BACKOFF_AFTER_FAILED_START if start_failed else _LONGEST_BACKOFF_AFTER_CRASH
    return min(longest, _FIRST_BACKOFF_SECONDS * 2.0 ** min(failures - 1, 16)) if failures else 0.0


WarmUp = Callable[[InstanceHandle], Awaitable[None]]


class WorkerAssignment:
    """One model version's instances in one worker: the model's handle on that worker's Supervisor.

    It loads in two steps, `open` and `start`, since auto-complete finishes the config in between.
    """

    config: ModelConfig
    warm_up: WarmUp
    observer: InstanceObserver

    def __init__(
        self, owner: "Supervisor", source: ModelSource, files: LoadedFiles, specs: Sequence[InstanceSpec], first: int
    ) -> None:
        self._supervisor = owner
        self.source = source
        self.files = files
        self.folder = files.folder  # that its worker reads
        self.specs = specs
        self.numbers = range(first, first + len(specs))  # of its instances in the worker
        self.instances: list[InstanceHandle] = []  # that are up
        self.failure: ServingError | None = None  # why its last restart has failed, while it is down
        self.started = self.stopped = False
        self.takes_direct_calls = source.in_group

    @property
    def worker_state(self) -> WorkerState:
        return self._supervisor.state

    @property
    def workers(self) -> set[Worker]:
        """Those that are up and hold the model."""
        return {instance.worker for instance in self.instances}

    async def open(self) -> dict[str, Any]:
        """Loads the model's file in the worker. If `source.inspect` is set, returns what that says about the config."""
        self.files.users.add(self)
        return await self._supervisor.open(self)

    async def start(self, config: ModelConfig, warm_up: WarmUp, observer: InstanceObserver) -> None:
        """Makes and warms up the instances. From then on they are replaced if their worker dies."""
        self.config, self.warm_up, self.observer = config, warm_up, observer
        await self._supervisor.start(self)

    def path_of(self, file: Path) -> Path:
        """Returns where a file of the model's folder is for its worker. Any other file stays where it is."""
        root = self.source.directory
        return self.folder / file.relative_to(root) if file.is_relative_to(root) else file

    def withdraw(self, instance: InstanceHandle) -> None:
        self.observer.instances_down([instance])

    def mark_down(self, failure: ServingError | None) -> None:
        """Takes its instances out of service. With a `failure`, requests no longer wait for their restart."""
        self.observer.instances_down(self.instances)
        self.instances, self.failure = [], failure
        if failure and not self.stopped:
            self.observer.restart_failed(failure)

    def refuse_direct_calls(self) -> None:
        """Sends the calls of the group's other models through the engine from now on."""
        if self.takes_direct_calls:
            self.takes_direct_calls = False
            for instance in self.instances:
                instance.worker.send(WithdrawFrame(instance.number))

    async def stop(self, timeout: float) -> None:
        """Finalizes its instances within `timeout`, and ends the worker if no other model is left in it."""
        self.stopped = True
        self.refuse_direct_calls()
        await self._supervisor.stop(self, timeout)
        self.files.users.discard(self)
        if not self.files.users:
            await asyncio.to_thread(self.files.close)


OpenOutcomes = dict[WorkerAssignment, dict[str, Any] | ServingError]  # what opening each gave


class _FilesChanged(Exception):
    """A restarted instance may have read other files than those that were loaded."""


class Supervisor:
    """Keeps one worker running for the model versions assigned to it: one version, or the members of a worker group.

    The first `open` launches the worker, and from the first `start` on it is watched. When it dies, a new one is
    launched after a backoff, and loads the files as they were first loaded, whatever is on disk by then. Requests wait
    for that, unless it fails or takes over 10 s. The last `stop` ends the worker. `states` has the transitions.
    """

    def __init__(self, context: WorkerContext, launch: WorkerLaunch) -> None:
        self._context = context
        self.launch = launch
        self.state = WorkerState.NEW
        self._assignments: list[WorkerAssignment] = []
        self._worker: Worker | None = None
        self._first_opening: asyncio.Task[OpenOutcomes] | None = None
        self._opening: WorkerAssignment | None = None
        self._opened: set[WorkerAssignment] = set()  # in the worker that runs now
        self._initializing: set[int] = set()  # instance numbers, also of loads that were given up
        self._watch: asyncio.Task[None] | None = None
        self._assignment_left = asyncio.Event()

    def assign(self, source: ModelSource, files: LoadedFiles, specs: Sequence[InstanceSpec]) -> WorkerAssignment:
        """Adds a model version's instances to this worker. All are assigned before any is opened."""
        first = sum(len(each.specs) for each in self._assignments)
        self._assignments.append(WorkerAssignment(self, source, files, specs, first))
        return self._assignments[-1]

    async def open(self, assignment: WorkerAssignment) -> dict[str, Any]:
        """Returns what opening the assignment gave. The first call launches the worker, and opens all assignments."""
        if not self._first_opening:
            self._move_to(WorkerState.STARTING)
            # All are opened first: an instance's `initialize` may call a model that would wait for its thread.
            self._first_opening = asyncio.create_task(self._open_all(self._assignments))
        if isinstance(outcome := (await asyncio.shield(self._first_opening))[assignment], ServingError):
            raise outcome
        return outcome

    async def start(self, assignment: WorkerAssignment) -> None:
        """Starts an opened assignment's instances, and from the first on watches the worker."""
        assert self._worker
        if assignment not in self._opened:
            raise ServingError(Code.UNAVAILABLE, "the worker of its group has died while it loaded; load it again")
        await self._start_instances(self._worker, assignment)
        assignment.started = True
        if self.state is WorkerState.STARTING:
            self._move_to(WorkerState.RUNNING)
            self._watch = asyncio.create_task(self._keep_running())

    async def stop(self, leaving: WorkerAssignment, timeout: float) -> None:
        """Closes one assignment's instances, or stops the worker if that was its last assignment."""
        await asyncio.sleep(0)  # the others may be stopping too
        worker, is_restarting = self._worker, self.state in (WorkerState.BACKING_OFF, WorkerState.RESTARTING)
        if all(assignment.stopped for assignment in self._assignments):
            if self.state not in (WorkerState.STOPPING, WorkerState.STOPPED):
                self._move_to(WorkerState.STOPPING)
            for task in filter(None, (self._watch, self._first_opening)):
                task.cancel()
            if worker and self._initializing and not is_restarting:  # a hung `initialize` would keep it from exiting
                await _close_instances(worker, worker.instances, timeout)
            if worker:
                await worker.stop(0 if is_restarting or self._initializing else timeout)
            if self.state is WorkerState.STOPPING:
                self._move_to(WorkerState.STOPPED)
        elif worker and (leaving is self._opening or (is_restarting and leaving.started)):
            self._assignment_left.set()  # it may be what keeps the others from starting
            worker.kill(f"was ended, since model '{leaving.source.name}' has left it")
        elif worker:
            await _close_instances(worker, leaving.numbers, timeout)

    def _move_to(self, state: WorkerState) -> None:
        self.state = transition(TRANSITIONS, self.state, state)

    async def _open_all(self, assignments: Sequence[WorkerAssignment]) -> OpenOutcomes:
        """Launches a worker, and opens the assignments in it. It starts over if one leaves or its files change."""
        while True:
            self._assignment_left.clear()
            self._opened, self._initializing = set(), set()
            outcomes: OpenOutcomes = {}
            staying = []
            for assignment in (each for each in assignments if not each.stopped):
                try:
                    assignment.folder = await asyncio.to_thread(assignment.files.find_or_restore)
                    staying.append(assignment)
                except ServingError as error:
                    outcomes[assignment] = error.detached()
            if not staying:
                return outcomes
            worker = await self._launch_worker()
            for assignment in staying:
                outcomes[assignment] = await self._open(worker, assignment)
            if not self._assignment_left.is_set() and await _are_files_unchanged(staying):
                self._opened = set(staying)
                return outcomes
            await worker.stop(0)

    async def _launch_worker(self) -> Worker:
        label = "+".join(f"{each.source.name}:{each.source.version}" for each in self._assignments)
        try:
            self._worker = worker = await self._start_worker(label)
        except (OSError, RuntimeError) as error:  # out of descriptors, or of threads
            raise ServingError(Code.UNAVAILABLE, f"cannot start a worker: {error}") from None
        for assignment in self._assignments:  # stopped ones too: a worker asks in the name of instance 0
            worker.owners.update(dict.fromkeys(assignment.numbers, assignment))
        await worker.connect()
        self._context.register(worker)
        return worker

    async def _start_worker(self, label: str) -> Worker:
        return self._context.start_worker(label, self.launch)

    async def _open(self, worker: Worker, assignment: WorkerAssignment) -> dict[str, Any] | ServingError:
        """Has the worker load one model's file. Returns its reply or its error."""
        source = assignment.source
        if assignment.started:
            source = dataclasses.replace(source, config=assignment.config, inspect=False)
        model = {
            **{field.name: getattr(source, field.name) for field in dataclasses.fields(source)},
            "config": source.config.json,
            "gpu": source.gpu and dataclasses.asdict(source.gpu),
            "directory": str(assignment.folder),
            "file": str(assignment.path_of(source.file)),
        }
        pinned_to = self.launch.pinned_to and dataclasses.asdict(self.launch.pinned_to)
        self._opening = assignment
        try:
            return await worker.call(0, "open", model=model, pinned_to=pinned_to, numbers=list(assignment.numbers))
        except ServingError as error:
            return error.detached()
        finally:
            self._opening = None

    async def _start_instances(self, worker: Worker, assignment: WorkerAssignment) -> None:
        """Initializes and warms up an assignment's instances one by one, and then puts them in service."""
        instances = []
        for number, spec in enumerate(assignment.specs, assignment.numbers.start):
            self._initializing.add(number)
            try:
                reply = await worker.call(number, "start", config=assignment.config.json, spec=dataclasses.asdict(spec))
            except ServingError:
                self._initializing.discard(number)
                raise
            self._initializing.discard(number)
            instances.append(InstanceHandle(worker, number, spec, reply["hooks"]))
            await assignment.warm_up(instances[-1])
            for slot in reply["extra_slots"]:
                worker.owners[slot] = assignment
                instances.append(InstanceHandle(worker, slot, spec, ()))
                instances[-1].is_extra_slot = True
        files, folder = assignment.files, assignment.folder
        if assignment.started and not await asyncio.to_thread(files.are_intact_in, folder, only_data=True):
            raise _FilesChanged
        if assignment.takes_direct_calls:
            await worker.call(assignment.numbers.start, "take_direct_calls")
            if not assignment.takes_direct_calls:
                worker.send(WithdrawFrame(assignment.numbers.start))
        assignment.instances, assignment.failure = instances, None
        assignment.observer.instances_up(instances)

    def _active_assignments(self) -> list[WorkerAssignment]:
        return [assignment for assignment in self._assignments if assignment.started and not assignment.stopped]

    async def _keep_running(self) -> None:
        """Restarts the worker whenever it ends, with a growing backoff, until this task is cancelled."""
        failures = 0
        while True:
            assert self._worker
            started = time.monotonic()
            failure: ServingError | None = await self._worker.wait_for_exit()
            if time.monotonic() - started > _STABLE_SECONDS:
                failures = 0
            for assignment in self._active_assignments():
                assignment.observer.restarted()
            start_failed = False
            while failure:
                self._move_to(WorkerState.BACKING_OFF)
                for assignment in self._assignments:
                    if assignment.started:
                        assignment.mark_down(failure if start_failed and not self._assignment_left.is_set() else None)
                delay = backoff_seconds(failures, start_failed)
                failures += 1
                logger.error("%s; starting it again%s", failure.message, f" in {delay:g} s" if delay else "")
                with contextlib.suppress(asyncio.TimeoutError):
                    await (within(self._assignment_left.wait(), delay) if delay else asyncio.sleep(0))
                self._move_to(WorkerState.RESTARTING)
                failure, start_failed = await self._restart(self._active_assignments()), True
            self._move_to(WorkerState.RUNNING)

    async def _restart(self, assignments: Sequence[WorkerAssignment]) -> ServingError | None:
        """Makes one attempt to restart, within the load timeout. Returns why it failed, if it did."""

        def fail_waiting_requests() -> None:
            for assignment in assignments:
                error = ServingError(Code.UNAVAILABLE, f"model '{assignment.source.name}' is still restarting")
                assignment.observer.restart_failed(error)

        timer = asyncio.get_running_loop().call_later(_RESTART_WAIT_SECONDS, fail_waiting_requests)
        try:
            await within_load_timeout(self._relaunch(assignments), self._context.load_timeout_seconds)
        except Exception as error:
            if self._worker:
                await self._worker.stop(timeout=0)
            return _restart_error(assignments, error)
        finally:
            timer.cancel()
        return None

    async def _relaunch(self, assignments: Sequence[WorkerAssignment]) -> None:
        """Starts the assignments in a new worker. One whose loaded files are lost stays down, and the others go on."""
        while True:
            outcomes = await self._open_all(assignments)
            for assignment, outcome in outcomes.items():
                if isinstance(outcome, ServingError) and (assignment in self._opened or not self._opened):
                    raise outcome
            worker = self._worker
            assert worker
            try:
                await all_or_none(self._start_instances(worker, each) for each in outcomes if each in self._opened)
                break
            except _FilesChanged:  # the next try gets a restored copy
                worker.kill("was ended, since its files were changed while it restarted")
                for assignment in assignments:
                    assignment.mark_down(None)
                await worker.wait_for_exit()
        for assignment, outcome in outcomes.items():
            if isinstance(outcome, ServingError):
                assignment.mark_down(failure := _restart_error([assignment], outcome))
                logger.error("%s", failure.message)
            else:
                logger.info("model '%s' version %d is serving again", assignment.source.name, assignment.source.version)


async def _close_instances(worker: Worker, numbers: Iterable[int], timeout: float) -> None:
    """Finalizes some of a worker's instances. Past `timeout` it returns, and they go on."""
    closing = [worker.call(each, "close") for each in numbers if each in worker.instances]
    await asyncio.wait([asyncio.gather(*closing, return_exceptions=True)], timeout=timeout)


def _restart_error(assignments: Sequence[WorkerAssignment], why: Exception) -> ServingError:
    names = "+".join(assignment.source.name for assignment in assignments)
    return ServingError(Code.UNAVAILABLE, f"model '{names}' did not restart: {why}")


async def _are_files_unchanged(assignments: Sequence[WorkerAssignment]) -> bool:
    return await asyncio.to_thread(lambda: all(each.files.are_intact_in(each.folder) for each in assignments))
