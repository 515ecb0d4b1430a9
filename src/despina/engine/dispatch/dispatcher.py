"""What the dynamic and the sequence dispatcher share: the instances, admission control and timers."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Final

from despina.core.errors import Code, ServingError
from despina.engine.dispatch.executor import BatchSource, DispatcherConfig, Executor, InFlightBatch
from despina.engine.dispatch.overload_log import OverloadLog, overload_advice
from despina.engine.inference.admission import ARM_AFTER_NS, AdmissionControl, AdmissionDecision
from despina.engine.inference.context import SHADOW_CONTEXT
from despina.engine.inference.request import Request
from despina.engine.stats.statistics import FailureReason, RefusalReason
from despina.scheduling.timeouts import Timeouts
from despina.workers.worker import InstanceHandle

LONG_WAIT_NS: Final = 100_000_000  # a wait this long starts a check for overload

_MAX_TIMER_NS: Final = 86_400 * 10**9  # configs say "never" with more microseconds than a timer takes


class Dispatcher(BatchSource):
    """The last stage of a model that has instances: it queues requests, and starts batches on free instances.

    A subclass owns the queue, a batcher from `despina.scheduling`, and calls `advance` whenever a request arrives, an
    instance comes free or the timer fires. The `executor` runs each batch and answers its requests. This base class
    tracks the instances that are up, and sheds (rejects) queued requests that have not started in time.
    """

    def __init__(self, config: DispatcherConfig) -> None:
        self.model_name = config.responder.model_name
        self.instances: list[InstanceHandle] = []  # those that take requests
        self.refusal: ServingError | None = None  # the answer to every request, while it is set
        self._statistics = config.responder.statistics
        self._has_gate = config.gate is not None
        # The requests that must start by some time, and why.
        self._start_by: Timeouts[Request] = Timeouts()
        self._causes: dict[Request, RefusalReason] = {}
        self._unarmed: list[Request] = []  # admitted far from their limits, and not yet in `_start_by`
        self._is_arming_planned = False
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._timer_ns = 0
        self.executor = Executor(config, self)
        self.latency = self.executor.latency
        self.admission = AdmissionControl(self.model_name, self.latency, config.max_queue_seconds)
        advice = overload_advice(config.max_requests > 1, bool(config.max_queue_seconds))
        self.overload_log = OverloadLog(self, self._statistics, advice)
        self.on_cancel: Callable[[Request], None] = self.cancel  # bound once, not for each request

    @property
    def waiting_rows(self) -> int:
        return self.waiting

    @property
    def is_busy(self) -> bool:
        """Whether any request is queued, running or streaming."""
        return bool(self.waiting or self.executor.batches or self.executor.streams.requests)

    def runs_only_copies(self) -> bool:
        """Returns whether it runs copies for a shadow version, and has no work that anybody waits for."""
        running = [request for batch in self.executor.batches for request in batch.requests]
        running += self.executor.streams.requests
        others = [request for request in running if request.context is not SHADOW_CONTEXT]
        return len(others) < len(running) and not self.waiting and all(request.has_ended for request in others)

    def submit(self, request: Request) -> None:
        """Queues or runs a request. An override sets `on_cancel`, heeds `refusal`, and last tells the `caller`."""
        raise NotImplementedError

    def advance(self) -> None:
        """Does what is due: starts batches, and ends what has timed out."""
        raise NotImplementedError

    def is_waiting(self, request: Request) -> bool:
        raise NotImplementedError

    def take_all_waiting(self) -> Sequence[Request]:
        raise NotImplementedError

    def stop_gathering(self) -> None:
        """Stops holding requests back for a fuller batch, since no more will come."""
        raise NotImplementedError

    def holds_sequence(self, id: int | str) -> bool:
        return False

    def cancel(self, request: Request) -> None:
        self.executor.cancel(request)

    def on_batch_sent(self, batch: InFlightBatch) -> None:
        if self._causes:
            for request in batch.requests:
                self._disarm_timeout(request)
        if self._unarmed and not (self.waiting or self._has_gate):
            self._unarmed.clear()

    def on_request_failing(self, request: Request) -> None:
        self._disarm_timeout(request)

    def expected_wait_ns(self, ahead: int, rows_ahead: int, now_ns: int) -> int:
        """Returns the least that a new request would wait, or 0 if there is no standing queue to tell that by."""
        if not (self.waiting and self.latency.is_queue_standing(len(self.instances))):
            return 0
        running = [batch for batch in self.executor.batches if batch.answer is None]
        busy_since = [batch.taken_ns for batch in running if not batch.instance.retired]
        return self.latency.wait_ns(ahead, rows_ahead, len(self.instances), busy_since, now_ns)

    def check(self, request: Request, ahead: int) -> AdmissionDecision | None:
        """Returns the refusal that a request would get here with `ahead` more before it, if any. Queues nothing."""
        now_ns = monotonic_ns()
        if self.admission.is_far_from_limits(request, self.waiting + ahead, now_ns):
            return None
        wait_ns = self.expected_wait_ns(self.waiting + ahead, self.waiting_rows + ahead, now_ns)
        decision = self.admission.check(request, wait_ns, now_ns)
        if decision.error:
            self.overload_log.suspect_overload()
        return decision if decision.error else None

    def admit_if_far_from_limits(self, request: Request, now_ns: int, timeout_ns: int = 0) -> bool:
        """Admits a request without working out its wait, and returns True, if no wait could bring it near a limit."""
        if not self.admission.is_far_from_limits(request, self.waiting, now_ns, timeout_ns):
            return False
        self._unarmed.append(request)
        if not self._is_arming_planned:
            self._is_arming_planned = True
            self._loop.call_later(ARM_AFTER_NS / 1e9, self._arm_timeouts)
        return True

    def admit(self, request: Request, decision: AdmissionDecision, now_ns: int) -> None:
        """Sets an admitted request's start-by time, after which `shed_overdue` drops it."""
        if decision.start_by_ns:
            self._start_by.add(request, decision.start_by_ns)
            self._causes[request] = decision.cause
            self.advance_at(decision.start_by_ns, now_ns)

    def refuse(self, request: Request, error: ServingError, cause: RefusalReason) -> None:
        """Rejects a request that is in no batch and no queue."""
        self._statistics.refusals[cause] += request.is_counted
        self.overload_log.suspect_overload()
        self.executor.fail(request, error, FailureReason.REJECTED)

    def shed(self, request: Request, error: ServingError, cause: RefusalReason) -> None:
        """Rejects a request that waits in the queue or at the gate. One that has started is left alone."""
        if self.remove_waiting(request) or self.executor.remove_at_gate(request):
            self.refuse(request, error, cause)

    def shed_overdue(self, now_ns: int) -> None:
        for request in self._start_by.pop_due(now_ns):
            cause = self._causes.pop(request)
            self.shed(request, self.admission.too_late_error(request, cause, now_ns), cause)
        self.advance_at(self._start_by.earliest(), now_ns)

    def refuse_all(self, error: ServingError) -> None:
        """Fails the requests that wait, and all that come until an instance is up."""
        self.refusal = error
        for request in self.take_all_waiting():
            self.executor.fail(request, error, FailureReason.OTHER)
        if self._timer:  # left to fire, it would keep an unloaded model in memory for up to a day
            now_ns = monotonic_ns()
            self.advance_at(now_ns, now_ns)

    def awaited_instances(self, request: Request) -> Sequence[InstanceHandle]:
        for batch in self.executor.batches:
            if batch.answer is None and request in batch.requests and request not in batch.streamed:
                return [] if request.has_ended else [batch.instance]
        return self.instances if self.is_waiting(request) else []

    def instances_up(self, instances: Sequence[InstanceHandle]) -> None:
        """Puts started instances into service, except passive ones."""
        if active := [instance for instance in instances if not instance.spec.passive]:
            self.instances += active
            self.refusal = None
            for instance in active:
                self.on_instance_free(instance)

    def instances_down(self, instances: Sequence[InstanceHandle]) -> None:
        """Takes instances out of service. Requests go on waiting, since the worker will be back shortly."""
        self.instances = [instance for instance in self.instances if instance not in instances]

    def retire(self, instances: Sequence[InstanceHandle]) -> None:
        """Stops giving these instances new work. Each may be stopped once `uses` is false for it."""
        for instance in instances:
            instance.retired = True
        self.instances_down(instances)

    def uses(self, instance: InstanceHandle) -> bool:
        """Returns whether the instance still has a batch or an open response sender."""
        if any(batch.instance is instance for batch in self.executor.batches + list(self.executor.held.values())):
            return True
        return any(sender.instance is instance for sender in self.executor.streams.senders.values())

    def restarted(self) -> None:
        self._statistics.restarts += 1

    def restart_failed(self, error: ServingError) -> None:
        if not self.instances:
            self.refuse_all(ServingError(Code.UNAVAILABLE, error.message))

    def advance_at(self, due_ns: int | None, now_ns: int) -> None:
        """Has `advance` called by `due_ns`. A needless timer is left to fire, which is cheaper than moving it."""
        if due_ns is not None and (self._timer is None or due_ns < self._timer_ns):
            if self._timer:
                self._timer.cancel()
            self._timer_ns = min(due_ns, now_ns + _MAX_TIMER_NS)
            self._timer = self._loop.call_later((self._timer_ns - now_ns) / 1e9, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.advance()

    def _arm_timeouts(self) -> None:
        """Gives a start-by time to those requests that were admitted without one and still wait."""
        requests, self._unarmed, self._is_arming_planned = self._unarmed, [], False
        sent = {request for batch in self.executor.batches if batch.first_serial for request in batch.requests}
        now_ns, held, streamed = monotonic_ns(), self.executor.held, self.executor.streams.requests
        for request in requests:
            if not (request.has_ended or request in sent or request in held or request in streamed):
                self.admit(request, self.admission.admit(request), now_ns)

    def _disarm_timeout(self, request: Request) -> None:
        if self._causes.pop(request, None) is not None:
            self._start_by.discard(request)
