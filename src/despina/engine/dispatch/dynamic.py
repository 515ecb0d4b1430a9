"""The usual dispatcher: the dynamic batcher, or one request at a time."""

import collections
from collections.abc import Sequence
from time import monotonic_ns
from typing import Final

from despina.core.errors import overloaded
from despina.core.ipc.frames import ResultsFrame
from despina.engine.dispatch.dispatcher import LONG_WAIT_NS, Dispatcher
from despina.engine.dispatch.executor import DispatcherConfig, InFlightBatch
from despina.engine.inference.request import Request
from despina.engine.stats.statistics import FailureReason, RefusalReason
from despina.scheduling.dynamic_batching.batcher import DynamicBatcher
from despina.scheduling.dynamic_batching.by_length import LengthBatcher, padded_size
from despina.scheduling.dynamic_batching.policy import BatchPolicy
from despina.workers.worker import InstanceHandle

# One turn of the loop reads all clients. A quick model would finish early in it and then sit idle, and the loop would
# in turn sit out the one large batch that follows. Starting one, or looking for results, on the way keeps both busy.
_POLL_EVERY: Final = 16


class DynamicDispatcher(Dispatcher):
    """The dispatcher of a model without sequences: one queue, from which any free instance takes the next batch."""

    def __init__(self, config: DispatcherConfig, policy: BatchPolicy) -> None:
        super().__init__(config)
        self._policy = policy
        reasons = self._statistics.timings.close_reasons
        self._by_length: LengthBatcher[Request] | None = None
        if policy.pads and policy.max_rows > 1:
            self._by_length = LengthBatcher(policy, reasons)
        self._batcher: DynamicBatcher[Request] = self._by_length or DynamicBatcher(policy, reasons)
        queues = [policy.default_queue, *policy.queues.values()]
        has_timeouts = any(queue.timeout_us for queue in queues)
        self._has_timers = has_timeouts or bool(policy.max_delay_ns)
        self._limits_all = has_timeouts or bool(config.max_queue_seconds)
        self._may_gather = not any(queue.max_size for queue in queues)  # gathering could overflow a bounded queue
        self._recent_size = 0  # of batches: it falls by at most one with each
        self._idle: collections.deque[InstanceHandle] = collections.deque()

    @property
    def waiting(self) -> int:
        return self._batcher.waiting

    @property
    def waiting_rows(self) -> int:
        return self._batcher.rows

    def submit(self, request: Request) -> None:
        request.on_cancel = self.on_cancel
        is_limited = self._limits_all or request.context.deadline_ns != 0 or request.context.max_queue_ns != 0
        if self.refusal is not None:
            self.executor.fail(request, self.refusal, FailureReason.OTHER)
        elif is_limited and not self._admit(request):
            return
        elif self._idle and not (self._has_timers or self._batcher.waiting or self._expects_more(request)):
            self.executor.run(self._idle.popleft(), [request], monotonic_ns())
            if request.caller:
                request.caller.note_queued(self, request)
        elif not self._batcher.add(request):
            max_size = request.scheduling.queue.max_size
            problem = f"{max_size} requests wait for model '{self.model_name}' (max_queue_size)"
            wait_ns = self.expected_wait_ns(self.waiting, self.waiting_rows, monotonic_ns())
            error = overloaded(f"Exceeds maximum queue size: {problem}", wait_ns / 1e9)
            self.refuse(request, error, RefusalReason.MAX_QUEUE_SIZE)
        elif request.caller:
            self.advance()
            request.caller.note_queued(self, request)
        elif self._has_timers:
            self.advance()
        elif self._idle and self._batcher.waiting == 1:
            self._loop.call_soon(self.advance)  # with the others that this turn of the loop reads
        elif self._batcher.waiting % _POLL_EVERY == 0:
            if self._idle:
                self.advance()
            elif self.executor.batches:
                self.executor.batches[0].instance.worker.poll()

    def advance(self) -> None:
        batcher = self._batcher
        now_ns = monotonic_ns()
        expired = batcher.expire(now_ns) if self._has_timers else ()
        if self._causes:
            if self._idle and batcher.next_batch_ns() and self._gather_until_ns() <= now_ns:
                self._start_batches(now_ns, hurry_ns=self._policy.max_delay_ns)  # better small than too late
            self.shed_overdue(now_ns)
        self._start_batches(now_ns)
        if self._has_timers:
            self.advance_at(batcher.next_timeout_ns(), now_ns)
            if self._idle and (due_ns := batcher.next_batch_ns()):
                self.advance_at(min(due_ns, self._gather_until_ns()) if self._causes else due_ns, now_ns)
            for request in expired:
                problem = f"it waited {request.scheduling.timeout_ns / 1e6:g} ms for model '{self.model_name}'"
                self.refuse(request, overloaded(f"Request timeout expired: {problem}", 0), RefusalReason.TIMEOUT)

    def on_instance_free(self, instance: InstanceHandle) -> None:
        if not instance.retired:
            self._idle.append(instance)
            if self._batcher.waiting:
                self.advance()

    def on_batch_answered(self, batch: InFlightBatch) -> None:
        self._recent_size = max(len(batch.requests), self._recent_size - 1)
        if self._by_length is not None and batch.requests and isinstance(batch.answer, ResultsFrame):
            size = padded_size([request.scheduling for request in batch.requests])
            self._by_length.overhead.record(size, batch.returned_ns - batch.sent_ns)

    def instances_up(self, instances: Sequence[InstanceHandle]) -> None:
        super().instances_up(instances)
        if any(instance.is_extra_slot for instance in instances):  # so that batches go to the instances in turn
            self._idle = collections.deque(sorted(self._idle, key=lambda instance: instance.number))

    def instances_down(self, instances: Sequence[InstanceHandle]) -> None:
        super().instances_down(instances)
        self._idle = collections.deque(instance for instance in self._idle if instance not in instances)

    def reschedule(self, request: Request) -> bool:
        request.arrival_ns = monotonic_ns()  # each wait has its own timeout
        self.submit(request)
        return True

    def is_waiting(self, request: Request) -> bool:
        return request in self._batcher

    def remove_waiting(self, request: Request) -> bool:
        return self._batcher.remove(request)

    def take_all_waiting(self) -> Sequence[Request]:
        return self._batcher.remove_all()

    def stop_gathering(self) -> None:
        self._batcher.stop_gathering()
        self.advance()

    def _expects_more(self, request: Request) -> bool:
        """Returns whether the last idle instance should wait for the end of this turn of the loop, as under load."""
        return self._recent_size > 1 and self._may_gather and len(self._idle) == 1 and request.caller is None

    def _gather_until_ns(self) -> int:
        """Returns when a batch has to leave, however small, for the most urgent request to be in time."""
        return (self._start_by.earliest() or 0) - 2 * self.latency.usual_ns()

    def _start_batches(self, now_ns: int, hurry_ns: int = 0) -> None:
        """Gives each idle instance a batch, as if it were `hurry_ns` later, and sheds requests that are too late."""
        batcher = self._batcher
        too_late: list[Request] = []
        while self._idle and batcher.waiting:
            if self._causes and not self.executor.streams.rescheduled:  # a begun request is never shed
                requests = self.admission.take_batch(batcher, len(self.instances), now_ns, hurry_ns, too_late)
            else:
                requests = batcher.take_batch(now_ns + hurry_ns)
            if not requests:
                break
            self.executor.run(self._idle.popleft(), requests, now_ns, batcher.waiting > 0)
            if now_ns - requests[0].arrival_ns > LONG_WAIT_NS:
                self.overload_log.suspect_overload()
        for request in too_late:
            error = self.admission.too_late_error(request, RefusalReason.DEADLINE, now_ns)
            self.refuse(request, error, RefusalReason.DEADLINE)

    def _admit(self, request: Request) -> bool:
        """Admits the request if it can start in time; otherwise refuses it and returns False."""
        if request in self.executor.streams.rescheduled:
            return True  # a request that has begun is never shed; its deadline still cancels it
        now_ns, scheduling = monotonic_ns(), request.scheduling
        timeout_ns = 0 if scheduling.queue.delay_on_timeout else scheduling.timeout_ns
        if self.admit_if_far_from_limits(request, now_ns, timeout_ns):
            return True
        ahead, rows = self._batcher.waiting_up_to(scheduling.level)
        decision = self.admission.check(request, self.expected_wait_ns(ahead, rows, now_ns), now_ns, timeout_ns)
        if decision.error:
            self.refuse(request, decision.error, decision.cause)
            return False
        self.admit(request, decision, now_ns)
        return True
