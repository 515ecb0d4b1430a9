"""The dispatcher of a model with `sequence_batching`."""

import collections
import datetime
import itertools
import time
from collections.abc import Sequence
from time import monotonic_ns
from typing import Final

from despina.core import datatypes
from despina.core.buffers import Buffer
from despina.core.errors import Code, ServingError, invalid, quote
from despina.core.log import logger
from despina.core.requests import NO_PARAMETERS, SEQUENCE_END, SEQUENCE_START, Buffers, ResponseHeader
from despina.core.tensors import check_strings
from despina.engine.background import spawn
from despina.engine.dispatch.dispatcher import LONG_WAIT_NS, Dispatcher
from despina.engine.dispatch.executor import DispatcherConfig, InFlightBatch
from despina.engine.dispatch.sequence_tensors import SequenceTensors, StepLayout
from despina.engine.inference.context import TRUSTED_CONTEXT
from despina.engine.inference.request import Request, RequestProxy, cancelled_error
from despina.engine.stats.statistics import FailureReason, RefusalReason
from despina.scheduling.sequence_batching import batcher as sequences
from despina.scheduling.sequence_batching.batcher import EXPIRED, TIMED_OUT, SequenceBatcher, SequenceId
from despina.scheduling.sequence_batching.policy import SequencePolicy
from despina.workers.worker import InstanceHandle

_HOOK: Final = "sequence_expired"
_MAX_INLINE_STRINGS: Final = 16_384  # checked on the event loop; the worker checks a larger tensor
_MAX_ID_LENGTH: Final = 128


class _SequenceStep(RequestProxy):
    """A request of a sequence, with the controls and the state that the model gets beside the client's inputs."""

    __slots__ = ("_dispatcher", "controls", "flags", "in_batch", "is_in_sequence", "layout", "sequence", "state")

    # These are set once it is its sequence's next.
    layout: StepLayout
    controls: list[bytes]
    state: tuple[Buffer, ...]  # matches `layout`, even if an earlier sender has changed the sequence's state since
    sequence: sequences.SequenceRecord[InstanceHandle, "_SequenceStep"]

    def __init__(self, original: Request, flags: int, dispatcher: "SequenceDispatcher") -> None:
        super().__init__(original)
        self.flags = flags
        self.on_cancel = dispatcher.on_cancel
        self.in_batch = False
        self.is_in_sequence = True
        self._dispatcher = dispatcher

    @property
    def is_next(self) -> bool:
        """Whether it is first in its sequence's queue. For a step that has run, this means that it was rescheduled."""
        return next(iter(self.sequence.queue), None) is self

    def send(self, header: ResponseHeader, buffers: Buffers) -> None:
        header, buffers = self._dispatcher.store_state(self, header, buffers)
        self.original.send(header, buffers)

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        header, buffers = self._dispatcher.store_state(self, header, buffers)
        self._leave_sequence().succeed(header, buffers)

    def on_finished(self) -> None:
        self._leave_sequence().finish()

    def on_failed(self, error: ServingError) -> None:
        self._leave_sequence().fail(error)

    def _leave_sequence(self) -> Request:
        if self.is_in_sequence:
            self.is_in_sequence = False
            self._dispatcher.on_step_ended(self)
        return self.original


class SequenceDispatcher(Dispatcher):
    """Runs the requests of each sequence in order, one at a time, on the instance that holds its slot.

    The SequenceBatcher assigns slots and forms batches. This class wraps each request in a step, adds the control and
    state inputs, and takes the next state from the response. Cancelling or shedding a step ends its whole sequence.
    """

    def __init__(self, config: DispatcherConfig, policy: SequencePolicy, tensors: SequenceTensors) -> None:
        super().__init__(config)
        self._policy = policy
        self._tensors = tensors
        self._has_state = bool(tensors.initial.specs)
        close_reasons = self._statistics.timings.close_reasons
        self._batcher: SequenceBatcher[InstanceHandle, _SequenceStep] = SequenceBatcher(
            policy, self._prepare, close_reasons
        )
        self._occupied: collections.Counter[InstanceHandle] = collections.Counter()  # with a batch, or with the hook
        self._invented_ids = itertools.count()

    @property
    def waiting(self) -> int:
        return self._batcher.waiting

    @property
    def is_busy(self) -> bool:
        return super().is_busy or self._batcher.has_sequences

    def runs_only_copies(self) -> bool:
        return super().runs_only_copies() and not self._batcher.expects_requests

    def holds_sequence(self, id: int | str) -> bool:
        return self._batcher.can_continue(id)

    def lost_sequence_ns(self, id: int | str) -> int:
        """Returns when this sequence was ended without an END request, or 0 if that is not remembered."""
        ending = self._batcher.endings.get(id)
        return ending.when_ns if ending else 0

    def submit(self, request: Request) -> None:
        request.on_cancel = self.on_cancel
        id, flags = request.parameters.correlation_id, request.parameters.flags
        if self._policy.iterative and not id:
            id, flags = next(self._invented_ids) % self._tensors.largest_id + 1, SEQUENCE_START
            id = str(id) if self._tensors.id_type is datatypes.BYTES else id
        if error := self.refusal or self._check_step(request, id) or _check_string_inputs(request):
            self.executor.fail(request, error, FailureReason.OTHER)
            return
        step = _SequenceStep(request, flags, self)
        if not self._batcher.add(step, id, request.parameters.timeout_us * 1000):
            step.is_in_sequence = False
            self.executor.fail(step, self._not_started_error(id), FailureReason.OTHER)
            return
        is_limited = self.admission.max_queue_ns or step.context.deadline_ns or step.context.max_queue_ns
        if is_limited and not self._admit(step):
            return
        self.advance()
        if step.caller:
            step.caller.note_queued(self, step)

    def advance(self) -> None:
        batcher, now_ns = self._batcher, monotonic_ns()
        if self._causes:
            self.shed_overdue(now_ns)
        late = batcher.expire(now_ns)
        if batcher.abandoned:
            abandoned, batcher.abandoned = batcher.abandoned, []
            for instance, id in abandoned:
                self._call_expired_hook(instance, id)
        for instance in batcher.instances if batcher.waiting else ():
            if not self._occupied[instance]:
                if batch := batcher.take_batch(instance, now_ns):
                    self._start_batch(instance, batch, now_ns)
                else:
                    self.advance_at(batcher.next_batch_ns(instance), now_ns)
        self.advance_at(batcher.next_expiry_ns(), now_ns)
        for step in late:
            problem = f"{self._describe_sequence(step.sequence.id)} found no free slot"
            fix = "end idle sequences, or give the model more slots"
            message = f"timeout of the corresponding sequence has been expired: {problem}; {fix}"
            self.refuse(step, ServingError(Code.UNAVAILABLE, message), RefusalReason.TIMEOUT)

    def on_batch_answered(self, batch: InFlightBatch) -> None:
        """Lets the batch's sequences go on. That has to follow the responses, which hold their next state."""
        if batch.instance.worker.exit_error:
            self._abort_sequences_of(batch.instance)
        now_ns = monotonic_ns()
        for step in batch.requests:
            if isinstance(step, _SequenceStep):
                step.in_batch = False
                # A sender may yet bring the state that the next request needs.
                if step.has_ended or not self._has_state or step.is_next:
                    self._batcher.release(step, now_ns)
        self._release_instance(batch.instance)

    def on_step_ended(self, step: _SequenceStep) -> None:
        """Tells the batcher that a step has had its answer, wherever the step was."""
        now_ns = monotonic_ns()
        if step.is_next:
            self._batcher.remove(step, now_ns)
        self._batcher.mark_answered(step, now_ns)
        if not step.in_batch:
            self._batcher.release(step, now_ns)
            self.advance_at(now_ns, now_ns)  # not at once: whoever ends it may be in the middle of ending others

    def store_state(
        self, step: _SequenceStep, header: ResponseHeader, buffers: Buffers
    ) -> tuple[ResponseHeader, Buffers]:
        """Stores the state outputs of a response in its sequence, and returns the response for the client."""
        hidden = step.layout.hidden
        if self._has_state and not step.sequence.closed:
            step.sequence.state = self._tensors.next_state(step.sequence.state, header, buffers, hidden)
        return self._tensors.without_hidden(header, buffers, hidden) if hidden else (header, buffers)

    def reschedule(self, request: Request) -> bool:
        assert isinstance(request, _SequenceStep)  # a filler has ended by now
        for position in sorted(request.layout.replaced):
            request.buffers.insert(position, b"")  # `_start_batch` takes it out again
        request.buffers = request.buffers[: len(request.original.header.inputs)]
        request.flags &= 0 if self._policy.iterative else SEQUENCE_END
        request.arrival_ns = monotonic_ns()  # behind the others that wait
        if not self._batcher.put_back(request):
            error = self.refusal or self._aborted_error(request, Code.CANCELLED)
            self.executor.fail(request, error, FailureReason.CANCELED)
        return True

    def on_request_failing(self, request: Request) -> None:
        super().on_request_failing(request)
        if self._policy.iterative and isinstance(request, _SequenceStep) and request.is_in_sequence:
            self._batcher.abort(request.sequence, "failed", monotonic_ns())  # so that the model is told

    def cancel(self, request: Request) -> None:
        """Cancels a step and ends its whole sequence, whose later steps would build on one that may not have run."""
        if not isinstance(request, _SequenceStep) or request.has_ended:
            return
        dropped = self._batcher.abort(request.sequence, "was cancelled", monotonic_ns())
        if request not in dropped:
            super().cancel(request)
        for step in dropped:
            error = cancelled_error() if step is request else self._aborted_error(step, Code.CANCELLED)
            self.executor.fail(step, error, FailureReason.CANCELED)
        self.advance()

    def abort_sequence(self, id: SequenceId) -> None:
        """Ends a sequence that will get no more requests, and cancels those of it that wait."""
        for step in self._batcher.abort_by_id(id, "was cancelled", monotonic_ns()):
            self.executor.fail(step, cancelled_error(), FailureReason.CANCELED)
        self.advance()

    def shed(self, request: Request, error: ServingError, cause: RefusalReason) -> None:
        """Rejects a waiting step, and ends its whole sequence."""
        assert isinstance(request, _SequenceStep)
        now_ns = monotonic_ns()
        at_gate = self.executor.remove_at_gate(request)
        dropped = self._batcher.abort(request.sequence, "ended when one of its requests was refused under load", now_ns)
        if at_gate or request in dropped:
            message = f"{error.message}, with a new sequence: this ends {self._describe_sequence(request.sequence.id)}"
            self.refuse(request, ServingError(error.code, message, error.retry_after), cause)
        for step in dropped:
            if step is not request:
                self.executor.fail(step, self._aborted_error(step, Code.UNAVAILABLE), FailureReason.REJECTED)
        self.advance_at(now_ns, now_ns)

    def remove_from_batch(self, batch: InFlightBatch, position: int) -> None:
        """Takes a step out of a batch at the gate. Under the direct strategy a filler keeps the others' rows."""
        step = batch.requests[position]
        assert isinstance(step, _SequenceStep)
        step.in_batch = False
        if self._policy.oldest:
            del batch.requests[position]
        else:
            batch.requests[position] = self._make_filler(step)

    def retire(self, instances: Sequence[InstanceHandle]) -> None:
        """Stops giving these instances new sequences. They keep the ones that they have until those end."""
        for instance in instances:
            instance.retired = True
            self._batcher.retire_instance(instance)
        super().instances_down(instances)

    def uses(self, instance: InstanceHandle) -> bool:
        return super().uses(instance) or (self._batcher.hosts_sequences(instance) and not instance.worker.exit_error)

    def is_waiting(self, request: Request) -> bool:
        return isinstance(request, _SequenceStep) and request in request.sequence.queue

    def awaited_instances(self, request: Request) -> Sequence[InstanceHandle]:
        if isinstance(request, _SequenceStep) and request.sequence.host and self.is_waiting(request):
            return [request.sequence.host.instance]
        return super().awaited_instances(request)

    def remove_waiting(self, request: Request) -> bool:
        return isinstance(request, _SequenceStep) and self._batcher.remove(request, monotonic_ns())

    def take_all_waiting(self) -> Sequence[Request]:
        dropped = self._batcher.abort_all("ended when its model stopped serving", monotonic_ns())
        self._batcher.abandoned.clear()  # `finalize` is next
        return dropped

    def stop_gathering(self) -> None:
        self._batcher.stop_gathering()
        self.advance()

    def instances_up(self, instances: Sequence[InstanceHandle]) -> None:
        super().instances_up(instances)
        for instance in instances:
            if not instance.spec.passive:
                self._batcher.add_instance(instance)
        self.advance()

    def instances_down(self, instances: Sequence[InstanceHandle]) -> None:
        super().instances_down(instances)
        for instance in instances:
            self._abort_sequences_of(instance)
        self.advance()

    def _admit(self, step: _SequenceStep) -> bool:
        """Admits the step if it can start in time; otherwise refuses it and returns False.

        How long the backlog takes depends on other clients, and is not predicted.
        """
        now_ns, host = monotonic_ns(), step.sequence.host
        if self.admit_if_far_from_limits(step, now_ns):
            return True
        wait_ns = 0
        if host and self.latency.is_queue_standing(len(self.instances)):
            # Each sequence of an instance gets a turn for each of this one's.
            before = len(step.sequence.queue) - 1
            others = host.depths.within(before + 1) - 1
            busy_since = [batch.taken_ns for batch in self.executor.batches if batch.instance is host.instance]
            wait_ns = self.latency.wait_ns(others, others, 1, busy_since, now_ns)
            wait_ns = max(wait_ns, before * self.latency.least_ns(1))
        decision = self.admission.check(step, wait_ns, now_ns)
        if decision.error:
            self.shed(step, decision.error, decision.cause)
            return False
        self.admit(step, decision, now_ns)
        return True

    def _check_step(self, request: Request, id: SequenceId) -> ServingError | None:
        """Returns the error for a request whose correlation ID or batch size does not suit a sequence, if any."""
        id_type, rows = self._tensors.id_type, request.scheduling.rows
        if not id:
            problem = "must specify a non-zero or non-empty correlation ID; set the parameter sequence_id"
        elif rows != 1:
            problem = f"must specify batch-size 1, since it is a step of one sequence, but has {rows} rows"
        elif isinstance(id, str) and len(id) > _MAX_ID_LENGTH:
            problem = f"has a correlation ID of {len(id)} characters; the most is {_MAX_ID_LENGTH}"
            return ServingError(Code.UNSUPPORTED, f"inference request to model '{self.model_name}' {problem}")
        elif id_type and isinstance(id, str) != (id_type is datatypes.BYTES):
            fix = "a string" if id_type is datatypes.BYTES else "a number"
            problem = f"has the correlation ID {quote(id)}, but the model's control is {id_type}; send {fix}"
        elif not isinstance(id, str) and id > self._tensors.largest_id:
            fix = f"send one from 1 to {self._tensors.largest_id}, or make the control TYPE_UINT64"
            problem = f"has the correlation ID {id}, which does not fit the model's {id_type} control; {fix}"
        else:
            return None
        return invalid(f"inference request to model '{self.model_name}' {problem}")

    def _not_started_error(self, id: SequenceId) -> ServingError:
        """Returns the error for a step without START whose sequence is not open. It says how that ended, if known."""
        rule = "must specify the START flag on the first request of the sequence"
        ending = self._batcher.endings.get(id)
        if ending is None:
            return invalid(f"inference request for sequence {quote(id)} to model '{self.model_name}' {rule}")
        seconds = (monotonic_ns() - ending.when_ns) / 1e9
        moment = datetime.datetime.fromtimestamp(time.time() - seconds, datetime.timezone.utc)
        when = f"{seconds:.3f} s ago, at {moment.isoformat(timespec='milliseconds')}"
        if ending.reason == EXPIRED:
            idle = f"{self._policy.idle_ns / 1e9:g} s without a request (max_sequence_idle_microseconds)"
            what = f"expired {when}, after {idle}"
        else:
            what = f"{'timed out in the backlog' if ending.reason == TIMED_OUT else ending.reason} ({when})"
        return invalid(f"{self._describe_sequence(id)} {what}; to begin again, a client {rule}")

    def _aborted_error(self, step: _SequenceStep, code: Code) -> ServingError:
        assert step.sequence.ending
        return ServingError(code, f"{self._describe_sequence(step.sequence.id)} {step.sequence.ending.reason}")

    def _describe_sequence(self, id: SequenceId) -> str:
        return f"sequence {quote(id)} of model '{self.model_name}'"

    def _prepare(self, step: _SequenceStep) -> None:
        """Works out the controls, the state and the headers of a step that has become its sequence's next."""
        sequence, original = step.sequence, step.original
        if step.flags & SEQUENCE_START:
            sequence.state = self._tensors.initial
        step.layout = layout = self._tensors.layout(original.header, original.work_header, sequence.state)
        step.header, step.work_header = layout.header, layout.work_header
        step.parameters = original.parameters.with_sequence(sequence.id, step.flags)
        if specs := sequence.state.specs:
            step.scheduling = original.scheduling.with_shape(1, (original.scheduling.shape_key, specs))
        step.controls = self._tensors.controls(sequence.id, step.flags, ready=True)
        step.state = sequence.state.buffers

    def _make_filler(self, neighbour: _SequenceStep) -> Request:
        """Returns a dummy request for an empty slot, so that later rows keep their places. It gets no answer."""
        work_header, buffers = self._tensors.filler(neighbour.layout)
        filler = Request(TRUSTED_CONTEXT, neighbour.header, b"", NO_PARAMETERS, [*buffers])
        filler.work_header, filler.scheduling = work_header, neighbour.scheduling.with_shape(0, None)
        filler.has_ended = True
        return filler

    def _start_batch(self, instance: InstanceHandle, batch: list[_SequenceStep | None], now_ns: int) -> None:
        steps = [step for step in batch if step is not None]
        for step in steps:
            step.in_batch = True
            if step.layout.replaced:
                step.buffers = [data for at, data in enumerate(step.buffers) if at not in step.layout.replaced]
            step.buffers, step.state = [*step.buffers, *step.controls, *step.state], ()
        self._occupied[instance] += 1
        if now_ns - steps[0].arrival_ns > LONG_WAIT_NS:
            self.overload_log.suspect_overload()
        requests: list[Request] = [step or self._make_filler(steps[0]) for step in batch]
        self.executor.run(instance, requests, now_ns, self._batcher.waiting > 0)

    def _release_instance(self, instance: InstanceHandle) -> None:
        self._occupied[instance] -= 1
        if not self._occupied[instance]:
            del self._occupied[instance]
        self.advance()

    def _abort_sequences_of(self, instance: InstanceHandle) -> None:
        """Ends the sequences of an instance that went down, since their state has gone with its worker."""
        error = instance.worker.exit_error or ServingError(Code.UNAVAILABLE, "its instance went down")
        for step in self._batcher.remove_instance(instance, f"was lost, since {error.message}", monotonic_ns()):
            self.executor.fail(step, self._aborted_error(step, error.code), FailureReason.BACKEND)

    def _call_expired_hook(self, instance: InstanceHandle, id: SequenceId) -> None:
        """Calls the model's `sequence_expired` hook, if it has one, for a sequence that ended without END."""

        async def tell() -> None:
            try:
                await instance.call_hook(_HOOK, id)
            finally:
                self._release_instance(instance)

        if _HOOK in instance.hooks and not instance.worker.exit_error:
            self._occupied[instance] += 1  # or a new sequence with this id could get there first, and lose its state
            sequence = self._describe_sequence(id)
            spawn(tell(), lambda error: logger.warning("%s failed for %s: %s", _HOOK, sequence, error.message))


def _check_string_inputs(request: Request) -> ServingError | None:
    """Returns the error for malformed BYTES, before the request can start or end a sequence, or join a batch."""
    for position, spec in enumerate(request.header.inputs):
        if spec.datatype is datatypes.BYTES and spec.element_count <= _MAX_INLINE_STRINGS:
            try:
                check_strings(request.buffers[position], spec)
            except ServingError as error:
                return error.detached()
    return None
