"""A model whose instances run in workers."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from despina.core.config import ModelConfig
from despina.core.errors import Code, ServingError
from despina.core.log import logger
from despina.core.padding import Padding
from despina.core.parameters import MAX_EXECUTION_SECONDS
from despina.engine.background import poll_until, spawn
from despina.engine.dispatch.dispatcher import Dispatcher
from despina.engine.dispatch.dynamic import DynamicDispatcher
from despina.engine.dispatch.executor import BatchGate, DispatcherConfig
from despina.engine.dispatch.sequence import SequenceDispatcher
from despina.engine.dispatch.sequence_tensors import SequenceTensors
from despina.engine.inference.responder import OutputDecoder, Responder
from despina.engine.lifecycle.snapshot import ModelSnapshot
from despina.engine.lifecycle.warmup import warm_up
from despina.engine.models.model import LoadedModel, ModelInit
from despina.repository.definition import ModelDefinition
from despina.scheduling.sequence_batching.policy import SequencePolicy
from despina.workers.supervisor import WorkerAssignment
from despina.workers.waits import all_or_none
from despina.workers.worker import InstanceHandle

_READINESS_CHECK_SECONDS = 5.0
_READINESS_CHECK_BESIDE_WORK_SECONDS = 0.1
FINALIZE_UNUSED_SECONDS = 2.0  # for instances that have never served
_FINALIZE_SURPLUS_SECONDS = 30.0

# Raises ServingError if the model's instances could never run.
MakeGate = Callable[[ModelConfig], BatchGate | None]


class HostedModel(LoadedModel):
    """Any model but an ensemble: a dispatcher, and the assignments to the workers that run its instances."""

    dispatcher: Dispatcher
    has_mixed_files = False  # a file was rewritten while its instances started, so they may differ

    def __init__(
        self,
        init: ModelInit,
        definition: ModelDefinition,
        findings: dict[str, Any],
        gate: BatchGate | None,
        sequence_tensors: SequenceTensors | None,
    ) -> None:
        """`findings` are what the model's file says about its config, for auto-complete."""
        super().__init__(init, definition)
        config = definition.config
        self.findings = findings
        self.padding = Padding.from_config(config)
        self._worker_signature = sequence_tensors.signature if sequence_tensors else self.signature
        self.responder = Responder(OutputDecoder(self._worker_signature), self.statistics)
        setup = DispatcherConfig(self.responder, gate, max_queue_seconds=init.max_queue_seconds, unsent=init.unsent)
        setup = replace(setup, max_execution_seconds=config.seconds(MAX_EXECUTION_SECONDS))
        if sequence_tensors:
            setup = replace(setup, max_requests=max(config.max_batch_size, 1))
            self.dispatcher = SequenceDispatcher(setup, SequencePolicy.from_config(config), sequence_tensors)
        else:
            setup = replace(setup, in_order=self.policy.preserve_ordering, max_requests=max(self.policy.max_rows, 1))
            self.dispatcher = DynamicDispatcher(setup, self.policy)
        self._surplus: set[WorkerAssignment] = set()  # no longer in the config; they finish their work, and then stop
        self._unready_instances: set[str] = set()
        self._readiness_checks: dict[InstanceHandle, asyncio.Task[None]] = {}  # calls of `is_ready` in progress

    @staticmethod
    async def load(init: ModelInit, assignments: list[WorkerAssignment], make_gate: MakeGate) -> "HostedModel":
        """Opens the model in its workers, completes its config, and starts its instances. A failure stops them all."""
        draft = init.snapshot.draft
        try:
            # Auto-complete cannot change the instances, so all workers can start at once and the first can do it.
            findings = await all_or_none(assignment.open() for assignment in assignments)
            definition = await asyncio.to_thread(draft.finish, findings[0])
            tensors = None
            if definition.config.has_sequences:
                tensors = await asyncio.to_thread(SequenceTensors, definition.config, init.version, draft.path)
            model = HostedModel(init, definition, findings[0], make_gate(definition.config), tensors)
            await model._start_instances(definition, assignments)
            model.has_mixed_files = await asyncio.to_thread(assignments[0].files.note_loaded)
        except BaseException as error:
            await _stop_after_failed_load(assignments, error)
            raise
        model.assignments = assignments
        model._refuse_requests_if_all_passive()
        return model

    async def update_instances(self, snapshot: ModelSnapshot, assignments: list[WorkerAssignment]) -> None:
        """Moves to `assignments` while serving. A worker whose instances are the same stays, and so does the queue."""
        running = {tuple(assignment.specs): assignment for assignment in self.assignments}
        added = [assignment for assignment in assignments if tuple(assignment.specs) not in running]
        try:
            definition = await asyncio.to_thread(snapshot.draft.finish, self.findings)
            await all_or_none(assignment.open() for assignment in added)
            await self._start_instances(definition, added)
        except BaseException as error:
            self._retire_assignments([assignment for assignment in added if assignment.started])
            await _stop_after_failed_load([assignment for assignment in added if not assignment.started], error)
            raise
        self.assignments = [running.pop(tuple(assignment.specs), assignment) for assignment in assignments]
        self.snapshot, self.definition = snapshot, definition
        self._retire_assignments(list(running.values()))
        self._refuse_requests_if_all_passive()

    @property
    def instances(self) -> Sequence[InstanceHandle]:
        return self.dispatcher.instances

    @property
    def is_up(self) -> bool:
        return bool(self.instances)

    @property
    def is_busy(self) -> bool:
        return self.requests_in_stages > 0 or (self.dispatcher.is_busy and not self.dispatcher.runs_only_copies())

    async def _stop(self, reason: ServingError, timeout: float) -> None:
        if self.dispatcher.runs_only_copies():  # a shadow may hang
            timeout = min(timeout, FINALIZE_UNUSED_SECONDS)
        self.dispatcher.refuse_all(reason)
        await asyncio.gather(*(assignment.stop(timeout) for assignment in (*self.assignments, *self._surplus)))

    async def is_ready(self) -> bool:
        """Returns whether an instance is up, and none that has an `is_ready` method says no."""
        instances = self.instances
        # A busy instance would answer only after its batch, so its last answer stands.
        idle = [each for each in instances if "is_ready" in each.hooks and not each.running]
        await asyncio.gather(*map(self._check_readiness, idle))
        return bool(instances) and not any(instance.spec.name in self._unready_instances for instance in instances)

    async def _start_instances(self, definition: ModelDefinition, assignments: Sequence[WorkerAssignment]) -> None:
        async def warm(assignment: WorkerAssignment, instance: InstanceHandle) -> None:
            files = {name: assignment.path_of(path) for name, path in definition.warmup_files.items()}
            outputs = self.responder.outputs
            await warm_up(replace(definition, warmup_files=files), self._worker_signature, outputs, instance)

        config = definition.config
        await all_or_none(each.start(config, functools.partial(warm, each), self.dispatcher) for each in assignments)

    def _refuse_requests_if_all_passive(self) -> None:
        if all(group.passive for group in self.definition.config.instance_group):
            error = ServingError(Code.UNAVAILABLE, f"model '{self.name}' has only passive instances")
            self.dispatcher.refuse_all(error)

    def _retire_assignments(self, assignments: Sequence[WorkerAssignment]) -> None:
        """Takes their instances out of service, and stops each assignment once its work has ended."""

        async def stop_when_idle(assignment: WorkerAssignment, instances: Sequence[InstanceHandle]) -> None:
            await poll_until(lambda: not any(map(self.dispatcher.uses, instances)))
            self.dispatcher.instances_down(instances)
            await assignment.stop(_FINALIZE_SURPLUS_SECONDS)
            self._surplus.discard(assignment)

        for assignment in assignments:
            assignment.stopped = True  # so that it is not replaced if it dies
            self._surplus.add(assignment)
            self.dispatcher.retire(assignment.instances)
            spawn(stop_when_idle(assignment, assignment.instances), lambda error: logger.error("%s", error.message))

    async def _check_readiness(self, instance: InstanceHandle) -> None:
        """Waits for the instance's `is_ready`, unless another model of its group keeps it from answering."""
        if instance not in self._readiness_checks:
            self._readiness_checks[instance] = asyncio.create_task(self._call_is_ready(instance))
        check = self._readiness_checks[instance]
        await asyncio.wait([check], timeout=_READINESS_CHECK_BESIDE_WORK_SECONDS)
        if not (check.done() or _shares_busy_worker(instance)):
            await asyncio.wait([check], timeout=_READINESS_CHECK_SECONDS)
            if not (check.done() or _shares_busy_worker(instance)):
                logger.warning("instance '%s' is not ready: is_ready hangs", instance.spec.name)
                self._unready_instances.add(instance.spec.name)

    async def _call_is_ready(self, instance: InstanceHandle) -> None:
        """Calls the instance's `is_ready` method, and remembers the answer. An error counts as not ready."""
        try:
            ready = await instance.call_hook("is_ready")
        except ServingError as error:
            logger.warning("instance '%s' is not ready: %s", instance.spec.name, error)
            ready = False
        finally:
            del self._readiness_checks[instance]
        if ready is not None:
            (self._unready_instances.discard if ready else self._unready_instances.add)(instance.spec.name)


def _shares_busy_worker(instance: InstanceHandle) -> bool:
    """Returns whether another instance in its worker runs a batch, and so may be calling it or holding the GIL."""
    return any(other.running for other in instance.worker.instances.values() if other is not instance)


async def _stop_after_failed_load(assignments: Sequence[WorkerAssignment], why: BaseException) -> None:
    """Stops the assignments. They get time to finalize after a load error, and none after a cancellation or a bug."""
    timeout = FINALIZE_UNUSED_SECONDS if isinstance(why, ServingError) else 0
    await asyncio.gather(*(assignment.stop(timeout) for assignment in assignments))
