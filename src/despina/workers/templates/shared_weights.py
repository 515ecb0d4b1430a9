"""Runs a model with `share_weights`: one worker initializes it, and is then the template of its instances' workers."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from despina.core.config import ModelConfig
from despina.core.errors import Code, ServingError
from despina.core.parameters import SHARE_WEIGHTS
from despina.repository.loaded_files import LoadedFiles
from despina.runtime.backend import InstanceSpec, ModelSource
from despina.workers.process import WorkerLaunch
from despina.workers.supervisor import InstanceObserver, Supervisor, WarmUp, WorkerAssignment, WorkerContext
from despina.workers.templates.template import Template, can_fork_workers
from despina.workers.worker import InstanceHandle, Worker


class SharedWeights(Supervisor):
    """Keeps the worker that holds a model's weights running. It serves no request, and observes its own instance.

    If it dies, its forks go on serving, and it runs `initialize` again for those that are to come.
    """

    def __init__(
        self, context: WorkerContext, launch: WorkerLaunch, source: ModelSource, files: LoadedFiles, spec: InstanceSpec
    ) -> None:
        if not can_fork_workers():
            raise ServingError(Code.UNSUPPORTED, f"the parameter '{SHARE_WEIGHTS}' needs Linux; remove it")
        super().__init__(context, replace(launch, preload=None))
        self.holder = self.assign(source, files, [spec])
        self._forks: list[_ForkAssignment] = []
        self._control_fd = -1  # in the holder
        self._template: Template | None = None
        self._starting: asyncio.Future[None] | None = None
        self._settled = asyncio.Event()  # the holder is up, or has failed to restart

    def add_fork(self, spec: InstanceSpec) -> WorkerAssignment:
        """Returns the assignment of one more instance, in a worker of its own."""
        self._forks.append(_ForkSupervisor(self._context, self, spec).assignment)
        return self._forks[-1]

    async def initialize(self, config: ModelConfig) -> None:
        """Runs the model's `initialize`, unless another fork has asked already, and waits for its end."""
        if not self._starting:
            self._starting = asyncio.ensure_future(self.holder.start(config, self._become_template, self))
            self._starting.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.shield(self._starting)

    async def template(self) -> Template:
        """Returns the holder's template, once that is up. Raises ServingError if it has failed to restart."""
        await self._settled.wait()
        if self.holder.failure:
            raise self.holder.failure.detached()
        assert self._template
        if self._template.is_stuck and self._worker:
            self._worker.kill("was ended, since it did not fork an instance")
        return self._template

    async def fork_stopped(self, timeout: float) -> None:
        """Ends the holder, which runs the model's `finalize`, if no fork is left."""
        if all(fork.is_over for fork in self._forks):
            if self._starting:
                self._starting.cancel()
            self._close_template()
            await self.holder.stop(timeout)

    def instances_up(self, instances: Sequence[InstanceHandle]) -> None:
        self._settled.set()

    def instances_down(self, instances: Sequence[InstanceHandle]) -> None:
        self._settled.clear()

    def restarted(self) -> None:
        """Does nothing: no request has noticed."""

    def restart_failed(self, error: ServingError) -> None:
        if self.holder.failure:  # and not merely slow
            self._settled.set()

    async def _start_worker(self, label: str) -> Worker:
        self._close_template()
        self._template = Template()
        theirs = self._template.theirs
        self._control_fd = theirs.fileno()
        try:
            return self._context.start_worker(f"{label}(weights)", replace(self.launch, control=theirs))
        except OSError:
            theirs.close()
            raise

    async def _become_template(self, instance: InstanceHandle) -> None:
        await instance.worker.call(instance.number, "become_template", control_fd=self._control_fd)

    def _close_template(self) -> None:
        if self._template:
            self._template.close()


class _ForkAssignment(WorkerAssignment):
    """An instance that is forked from SharedWeights. Its worker can start only once the config is complete."""

    weights: SharedWeights
    is_over = False

    @property
    def workers(self) -> set[Worker]:
        return super().workers | self.weights.holder.workers

    async def open(self) -> dict[str, Any]:
        return await self.weights.holder.open()

    async def start(self, config: ModelConfig, warm_up: WarmUp, observer: InstanceObserver) -> None:
        await self.weights.initialize(config)
        await super().open()
        await super().start(config, warm_up, observer)

    async def stop(self, timeout: float) -> None:
        began = asyncio.get_running_loop().time()
        await super().stop(timeout)
        self.is_over = True
        await self.weights.fork_stopped(max(0, began + timeout - asyncio.get_running_loop().time()))


class _ForkSupervisor(Supervisor):
    """Keeps one forked instance running."""

    def __init__(self, context: WorkerContext, weights: SharedWeights, spec: InstanceSpec) -> None:
        super().__init__(context, weights.launch)
        source = replace(weights.holder.source, inspect=False)
        self.assignment = _ForkAssignment(self, source, weights.holder.files, [spec], 0)
        self.assignment.weights = weights
        self._assignments.append(self.assignment)

    async def _start_worker(self, label: str) -> Worker:
        template = await self.assignment.weights.template()
        return self._context.start_worker(label, replace(self.launch, template=template))
