"""Keeps one worker running: starts it, and starts it again whenever it dies."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from despina.core.arena import Heap, OwnedArena
from despina.core.errors import Code, ServingError
from despina.core.log import LogSettings, logger
from despina.runtime.backend import Config, InstanceSpec, ModelSource
from despina.workers.worker import Instance, Worker

_FIRST_BACKOFF_SECONDS = 0.1
_LONGEST_BACKOFF_AFTER_CRASH = 3.0  # often one request's fault, so the others should not wait long
_LONGEST_BACKOFF_AFTER_FAILED_START = 30.0
_STABLE_SECONDS = 10.0
_PATIENCE_SECONDS = 10.0  # how long requests wait for a restart


@dataclasses.dataclass(frozen=True)
class WorkerContext:
    """What all workers of a server have in common."""

    arena: OwnedArena
    heap: Heap
    log: LogSettings


class Observer(Protocol):
    def instances_up(self, instances: Sequence[Instance]) -> None: ...

    def instances_down(self, instances: Sequence[Instance]) -> None: ...

    def restart_failed(self, error: ServingError) -> None: ...


def backoff_seconds(failures: int, start_failed: bool) -> float:
    """How long to wait before a restart, after `failures` earlier ones in a row."""
    longest = _LONGEST_BACKOFF_AFTER_FAILED_START if start_failed else _LONGEST_BACKOFF_AFTER_CRASH
    return min(longest, _FIRST_BACKOFF_SECONDS * 2.0 ** min(failures - 1, 16)) if failures else 0.0


class Supervisor:
    """Loading takes two steps, `open` and `start`, since the config is completed between them."""

    _worker: Worker

    def __init__(self, context: WorkerContext, source: ModelSource, instances: Sequence[InstanceSpec]) -> None:
        self._context = context
        self._source = source
        self._specs = instances
        self._opened = False
        self._restarting = False
        self._watch: asyncio.Task[None] | None = None

    async def open(self, *, inspect: bool = False, auto_complete: bool = False) -> dict[str, Any]:
        """Starts the process and loads the model's file. With `inspect`, returns what that says about the config."""
        source = self._source
        label = f"{source.name}:{source.version}"
        try:
            self._worker = Worker(self._context.arena, self._context.heap, label, source.cpus)
        except (OSError, RuntimeError) as error:  # out of descriptors, or of threads
            raise ServingError(Code.UNAVAILABLE, f"cannot start a worker: {error}") from None
        self._opened = True
        await self._worker.connect()
        return await self._worker.call(
            0,
            "open",
            label=label,
            log=dataclasses.asdict(self._context.log),
            model={**dataclasses.asdict(source), "directory": str(source.directory), "file": str(source.file)},
            inspect=inspect,
            auto_complete=auto_complete,
        )

    async def start(self, config: Config, warm_up: Callable[[Instance], Awaitable[None]], observer: Observer) -> None:
        """Makes and warms up the instances, and from then on replaces the worker if it dies."""
        instances = await self._start_instances(config, warm_up)
        observer.instances_up(instances)
        self._watch = asyncio.create_task(self._keep_running(instances, config, warm_up, observer))

    async def stop(self, timeout: float) -> None:
        if self._watch:
            self._watch.cancel()
        if self._opened:
            await self._worker.stop(0 if self._restarting else timeout)

    async def _start_instances(self, config: Config, warm_up: Callable[[Instance], Awaitable[None]]) -> list[Instance]:
        instances = []
        for number, spec in enumerate(self._specs):
            reply = await self._worker.call(number, "start", config=config, spec=dataclasses.asdict(spec))
            instances.append(Instance(self._worker, number, spec, reply["checks_readiness"]))
            await warm_up(instances[-1])
        return instances

    async def _keep_running(
        self,
        instances: list[Instance],
        config: Config,
        warm_up: Callable[[Instance], Awaitable[None]],
        observer: Observer,
    ) -> None:
        failures = 0
        while True:
            started = time.monotonic()
            failure = await self._worker.wait()
            self._restarting = True
            observer.instances_down(instances)
            if time.monotonic() - started > _STABLE_SECONDS:
                failures = 0
            instances = []
            start_failed = False
            while not instances:
                delay = backoff_seconds(failures, start_failed)
                failures += 1
                logger.error("%s; starting it again%s", failure.message, f" in {delay:g} s" if delay else "")
                await asyncio.sleep(delay)
                overdue = ServingError(Code.UNAVAILABLE, f"model '{self._source.name}' is still restarting")
                timer = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, observer.restart_failed, overdue)
                try:
                    await self.open()
                    instances = await self._start_instances(config, warm_up)
                except Exception as error:
                    await self._worker.stop(timeout=0)
                    failure = ServingError(Code.UNAVAILABLE, f"model '{self._source.name}' did not restart: {error}")
                    start_failed = True
                    observer.restart_failed(failure)
                finally:
                    timer.cancel()
            self._restarting = False
            logger.info("model '%s' version %d is serving again", self._source.name, self._source.version)
            observer.instances_up(instances)
