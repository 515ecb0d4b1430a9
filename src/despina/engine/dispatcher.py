"""Moves one model's requests from its batcher to its free instances, and their results back."""

import asyncio
import collections
import functools
from collections.abc import Sequence
from time import monotonic_ns

from despina.core.buffers import Buffer
from despina.core.errors import Code, ServingError
from despina.core.frames import BATCH, TIMES
from despina.core.log import logger
from despina.engine.outputs import Outputs
from despina.engine.request import Request
from despina.engine.statistics import Failure, Statistics
from despina.scheduling.dynamic import DynamicBatcher
from despina.scheduling.policy import BatchPolicy
from despina.workers.worker import Instance

# One turn of the loop reads all clients. A quick model would finish early in it and then sit idle, and the loop
# would in turn sit out the one large batch that follows. Looking for results on the way keeps both busy.
_POLL_EVERY = 12


class _Run:
    """A batch that was sent to an instance."""

    __slots__ = ("answer", "cancelled", "instance", "requests", "sent_ns")

    def __init__(self, instance: Instance, requests: list[Request], sent_ns: int) -> None:
        self.instance = instance
        self.requests = requests
        self.sent_ns = sent_ns
        self.cancelled: tuple[Request, ...] = ()
        self.answer: Sequence[Buffer] | ServingError | None = None


class Dispatcher:
    """A request is in the batcher or in one run. Whoever takes it out answers it, so that happens once."""

    def __init__(self, model_name: str, policy: BatchPolicy, outputs: Outputs, statistics: Statistics) -> None:
        self._loop = asyncio.get_running_loop()
        self._model_name = model_name
        self._in_order = policy.preserve_ordering
        self._batcher: DynamicBatcher[Request] = DynamicBatcher(policy)
        self._has_deadlines = bool(policy.max_delay_ns) or any(
            queue.timeout_us for queue in (policy.default_queue, *policy.queues.values())
        )
        self._outputs = outputs
        self._statistics = statistics
        self.instances: list[Instance] = []  # those that take requests
        self._idle: collections.deque[Instance] = collections.deque()
        self._runs: list[_Run] = []  # oldest first
        self._refusal: ServingError | None = None
        self._timer: asyncio.Handle | None = None
        self._timer_ns = 0
        self._withdraw = self._cancel  # bound once, not for each request

    @property
    def waiting(self) -> int:
        return self._batcher.waiting

    def is_idle(self, instance: Instance) -> bool:
        return instance in self._idle

    def submit(self, request: Request) -> None:
        request.withdraw = self._withdraw
        if self._refusal:
            self.fail(request, self._refusal, Failure.OTHER)
        elif not self._batcher.add(request):
            problem = f"{request.terms.queue.max_size} requests wait for model '{self._model_name}' (max_queue_size)"
            error = ServingError(Code.UNAVAILABLE, f"Exceeds maximum queue size: {problem}; try again later")
            self.fail(request, error, Failure.REJECTED)
        elif self._idle or self._has_deadlines:
            self._advance()
        elif self._batcher.waiting % _POLL_EVERY == 0 and self._runs:
            self._runs[0].instance.worker.poll()

    def fail(self, request: Request, error: ServingError, reason: Failure) -> None:
        self._statistics.count_failure(reason, monotonic_ns() - request.arrival_ns)
        request.buffers = ()
        request.fail(error)

    def stop_gathering(self) -> None:
        self._batcher.stop_gathering()
        self._advance()

    def refuse_all(self, error: ServingError) -> None:
        """Fails the requests that wait, and all that come until an instance is up."""
        self._refusal = error
        for request in self._batcher.remove_all():
            self.fail(request, error, Failure.OTHER)

    def instances_up(self, instances: Sequence[Instance]) -> None:
        active = [instance for instance in instances if not instance.spec.passive]
        self.instances += active
        self._idle += active
        if active:
            self._refusal = None
            self._advance()

    def instances_down(self, instances: Sequence[Instance]) -> None:
        """Requests go on waiting, since the worker will be back shortly."""
        self.instances = [instance for instance in self.instances if instance not in instances]
        self._idle = collections.deque(instance for instance in self._idle if instance not in instances)

    def restart_failed(self, error: ServingError) -> None:
        if not self.instances:
            self.refuse_all(ServingError(Code.UNAVAILABLE, error.message))

    def _advance(self) -> None:
        batcher = self._batcher
        now_ns = monotonic_ns()
        expired = batcher.expire(now_ns) if self._has_deadlines else ()
        while self._idle and batcher.waiting and (requests := batcher.take_batch(now_ns)):
            self._send(self._idle.popleft(), requests, now_ns)
        if self._has_deadlines:
            self._set_timer(now_ns)
            for request in expired:
                problem = f"it waited {request.terms.timeout_ns / 1e6:g} ms for model '{self._model_name}'"
                self.fail(
                    request, ServingError(Code.UNAVAILABLE, f"Request timeout expired: {problem}"), Failure.REJECTED
                )

    def _send(self, instance: Instance, requests: list[Request], now_ns: int) -> None:
        parts: list[Buffer] = []
        for request in requests:
            parts.append(request.work_header)
            parts.append(request.id)
            parts += request.buffers
            request.buffers = ()  # the worker is now their only holder
        run = _Run(instance, requests, now_ns)
        self._runs.append(run)
        instance.worker.ask(BATCH, instance.number, parts, functools.partial(self._finish, run))

    def _finish(self, run: _Run, answer: Sequence[Buffer] | ServingError) -> None:
        run.answer = answer
        if not run.instance.worker.ending:
            self._idle.append(run.instance)
            if self._batcher.waiting:
                self._advance()  # first, so that the model works while the responses are written
        if not self._in_order:
            self._runs.remove(run)
            self._respond(run, answer)
        else:
            while self._runs and (earliest := self._runs[0].answer) is not None:
                self._respond(self._runs.pop(0), earliest)

    def _respond(self, run: _Run, parts: Sequence[Buffer] | ServingError) -> None:
        if isinstance(parts, ServingError):
            for request in run.requests:
                self.fail(request, parts, Failure.BACKEND)
            return
        outputs = self._outputs
        successes = rows = arrivals_ns = position = 0
        for request in run.requests:
            encoded = parts[position]
            position = first = position + 1
            if type(encoded) is not bytes:
                encoded = bytes(encoded)
            try:
                header = outputs.headers.get(encoded) or outputs.decode_header(encoded)
                position += len(header.outputs)
                if request in run.cancelled:
                    raise _cancelled()
                if request.header.class_counts:
                    outputs.succeed_with_classes(request, header, parts[first:position])
                else:
                    request.succeed(header, parts[first:position])
            except ServingError as error:
                self.fail(request, error, Failure.CANCELED if request in run.cancelled else Failure.BACKEND)
            except Exception as error:
                logger.exception("cannot send a response of model '%s'", self._model_name)
                self.fail(request, ServingError(Code.INTERNAL, f"cannot send the response: {error!r}"), Failure.OTHER)
            else:
                successes += 1
                rows += request.terms.rows
                arrivals_ns += request.arrival_ns
        if successes:
            stages_ns = TIMES.unpack(parts[-1])
            self._statistics.count_batch(successes, rows, arrivals_ns, run.sent_ns, monotonic_ns(), stages_ns)

    def _cancel(self, request: Request) -> None:
        for run in self._runs:
            if request in run.requests:
                run.cancelled += (request,)
                if run.answer is None:
                    run.instance.cancel(run.requests.index(request))
                return
        if self._batcher.remove(request):
            self.fail(request, _cancelled(), Failure.CANCELED)

    def _set_timer(self, now_ns: int) -> None:
        """A timer that is no longer needed is left to fire, which is cheaper than moving it for each request."""
        due_ns = self._batcher.next_timeout_ns()
        if self._idle and (batch_ns := self._batcher.next_batch_ns()) is not None:
            due_ns = min(batch_ns, due_ns or batch_ns)
        if due_ns is not None and (self._timer is None or due_ns < self._timer_ns):
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_ns = self._loop.call_later((due_ns - now_ns) / 1e9, self._on_timer), due_ns

    def _on_timer(self) -> None:
        self._timer = None
        self._advance()


def _cancelled() -> ServingError:
    return ServingError(Code.CANCELLED, "the request was cancelled")
