"""What a model with instances has in front of them, and the usual kind: the dynamic batcher."""

import asyncio
import collections
from collections.abc import Sequence
from time import monotonic_ns

from despina.core.errors import Code, ServingError
from despina.engine.executor import Executor, Gate
from despina.engine.outputs import Outputs
from despina.engine.request import Request
from despina.engine.statistics import Failure, Statistics
from despina.scheduling.dynamic import DynamicBatcher
from despina.scheduling.policy import BatchPolicy
from despina.workers.worker import Instance

# One turn of the loop reads all clients. A quick model would finish early in it and then sit idle, and the loop
# would in turn sit out the one large batch that follows. Looking for results on the way keeps both busy.
_POLL_EVERY = 12


class Dispatcher(Executor):
    """A subclass holds the requests that wait, and gives them to instances with `run`."""

    def __init__(
        self,
        model_name: str,
        outputs: Outputs,
        statistics: Statistics,
        in_order: bool = False,
        gate: Gate | None = None,
    ) -> None:
        super().__init__(model_name, outputs, statistics, in_order, gate)
        self.instances: list[Instance] = []  # those that take requests
        self.refusal: ServingError | None = None  # the answer to every request, while it is set
        self.withdraw = self.cancel  # bound once, not for each request
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._timer_ns = 0

    @property
    def waiting(self) -> int:
        raise NotImplementedError

    def submit(self, request: Request) -> None:
        """Sets `withdraw`, heeds `refusal`, and once the request is placed tells its `caller`."""
        raise NotImplementedError

    def advance(self) -> None:
        """Does what is due: starts batches, and ends what has timed out."""
        raise NotImplementedError

    def is_waiting(self, request: Request) -> bool:
        raise NotImplementedError

    def take_all_waiting(self) -> Sequence[Request]:
        raise NotImplementedError

    def stop_gathering(self) -> None:
        """No more requests will come, so none is held back for the sake of a fuller batch."""
        raise NotImplementedError

    def refuse_all(self, error: ServingError) -> None:
        """Fails the requests that wait, and all that come until an instance is up."""
        self.refusal = error
        for request in self.take_all_waiting():
            self.fail(request, error, Failure.OTHER)

    def servers_of(self, request: Request) -> Sequence[Instance]:
        for run in self.runs:
            if run.answer is None and request in run.requests and request not in run.streamed:
                return [run.instance]
        return self.instances if self.is_waiting(request) else []

    def instances_up(self, instances: Sequence[Instance]) -> None:
        if active := [instance for instance in instances if not instance.spec.passive]:
            self.instances += active
            self.refusal = None
            for instance in active:
                self.instance_is_free(instance)

    def instances_down(self, instances: Sequence[Instance]) -> None:
        """Requests go on waiting, since the worker will be back shortly."""
        self.instances = [instance for instance in self.instances if instance not in instances]

    def restart_failed(self, error: ServingError) -> None:
        if not self.instances:
            self.refuse_all(ServingError(Code.UNAVAILABLE, error.message))

    def advance_at(self, due_ns: int | None, now_ns: int) -> None:
        """A timer that is no longer needed is left to fire, which is cheaper than moving it for each request."""
        if due_ns is not None and (self._timer is None or due_ns < self._timer_ns):
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_ns = self._loop.call_later((due_ns - now_ns) / 1e9, self._on_timer), due_ns

    def _on_timer(self) -> None:
        self._timer = None
        self.advance()


class BatchDispatcher(Dispatcher):
    """Any free instance takes the next batch."""

    def __init__(
        self, model_name: str, policy: BatchPolicy, outputs: Outputs, statistics: Statistics, gate: Gate | None
    ) -> None:
        super().__init__(model_name, outputs, statistics, policy.preserve_ordering, gate)
        self._batcher: DynamicBatcher[Request] = DynamicBatcher(policy)
        self._has_deadlines = bool(policy.max_delay_ns) or any(
            queue.timeout_us for queue in (policy.default_queue, *policy.queues.values())
        )
        self._idle: collections.deque[Instance] = collections.deque()

    @property
    def waiting(self) -> int:
        return self._batcher.waiting

    def submit(self, request: Request) -> None:
        request.withdraw = self.withdraw
        if self.refusal:
            self.fail(request, self.refusal, Failure.OTHER)
        elif self._idle and not self._has_deadlines:
            # Nothing waits while an instance is idle, so the batcher could only send this on alone.
            self.run(self._idle.popleft(), [request], monotonic_ns())
            if request.caller:
                request.caller.waits_at(self, request)
        elif not self._batcher.add(request):
            problem = f"{request.terms.queue.max_size} requests wait for model '{self.model_name}' (max_queue_size)"
            error = ServingError(Code.UNAVAILABLE, f"Exceeds maximum queue size: {problem}; try again later")
            self.fail(request, error, Failure.REJECTED)
        elif request.caller:
            self.advance()
            request.caller.waits_at(self, request)
        elif self._has_deadlines:
            self.advance()
        elif self._batcher.waiting % _POLL_EVERY == 0 and self.runs:
            self.runs[0].instance.worker.poll()

    def advance(self) -> None:
        batcher = self._batcher
        now_ns = monotonic_ns()
        expired = batcher.expire(now_ns) if self._has_deadlines else ()
        while self._idle and batcher.waiting and (requests := batcher.take_batch(now_ns)):
            self.run(self._idle.popleft(), requests, now_ns)
        if self._has_deadlines:
            self.advance_at(batcher.next_timeout_ns(), now_ns)
            self.advance_at(batcher.next_batch_ns() if self._idle else None, now_ns)
            for request in expired:
                problem = f"it waited {request.terms.timeout_ns / 1e6:g} ms for model '{self.model_name}'"
                error = ServingError(Code.UNAVAILABLE, f"Request timeout expired: {problem}")
                self.fail(request, error, Failure.REJECTED)

    def instance_is_free(self, instance: Instance) -> None:
        self._idle.append(instance)
        if self._batcher.waiting:
            self.advance()

    def instances_down(self, instances: Sequence[Instance]) -> None:
        super().instances_down(instances)
        self._idle = collections.deque(instance for instance in self._idle if instance not in instances)

    def reschedule(self, request: Request) -> None:
        request.arrival_ns = monotonic_ns()  # each wait has its own timeout
        self.submit(request)

    def is_waiting(self, request: Request) -> bool:
        return request in self._batcher

    def remove_waiting(self, request: Request) -> bool:
        return self._batcher.remove(request)

    def take_all_waiting(self) -> Sequence[Request]:
        return self._batcher.remove_all()

    def stop_gathering(self) -> None:
        self._batcher.stop_gathering()
        self.advance()
