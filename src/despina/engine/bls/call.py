"""One model's call to another (BLS), and the search for calls that are deadlocked."""

import sys
from collections.abc import Callable
from time import monotonic_ns
from typing import Final

from despina.core.errors import Code, ServingError
from despina.core.ipc.frames import (
    CREDIT_WINDOW,
    FINAL,
    MAY_NOT_WAIT,
    NO_RESPONSE,
    STREAMED,
    AnswerFrame,
    CallFrame,
    credits_for,
)
from despina.core.ipc.headers import encode_failure
from despina.core.requests import Buffers, RequestHeader, ResponseHeader, unpack_parameters
from despina.engine.inference.context import TRUSTED_CONTEXT
from despina.engine.inference.request import Backpressure, Request, RequestQueue
from despina.workers.worker import InstanceHandle, Worker

# A call from a thread of the model's own may or may not hold up `execute`. If both still wait after this, it does.
_ASSUME_BLOCKING_NS: Final = 5_000_000_000
# A new call does not search an instance that has more calls than this. The sweep searches each once for all calls.
_MAX_SEARCHED_CALLS: Final = 64
_FEW_POSITIONS: Final = 16


class ModelCall(Request):
    """A BLS request, whose responses go back to the calling worker as frames.

    It records the instances that wait for it and the queues that it waits in, which form the wait-for graph.
    """

    __slots__ = (
        "_calls",
        "_encode_header",
        "_flags",
        "_prune_at",
        "_queue_positions",
        "_unread",
        "_waiters",
        "number",
        "queues",
        "worker",
    )

    def __init__(
        self,
        worker: Worker,
        frame: CallFrame,
        header: RequestHeader,
        calls: "dict[int, ModelCall]",
        encode_header: Callable[[ResponseHeader], bytes],
    ) -> None:
        """Adds the call to `calls`, and to the calls of each instance that waits for it, until it is answered."""
        super().__init__(TRUSTED_CONTEXT, header, frame.id, unpack_parameters(frame.parameters), frame.inputs)
        self.worker = worker
        self.number = frame.number
        self.arrival_ns = monotonic_ns()
        self.backpressure = Backpressure() if frame.flags & STREAMED else None
        self._flags = frame.flags
        self._calls = calls
        self._encode_header = encode_header
        self._unread = 0
        self.queues: tuple[RequestQueue, ...] = ()  # that a streamed call has been in
        self._queue_positions: list[tuple[RequestQueue, Request]] = []
        self._prune_at = _FEW_POSITIONS
        self._waiters: dict[InstanceHandle, int] = {}  # each with the batch that it was in
        calls[frame.number] = self
        for number in frame.waiters:
            if instance := worker.instances.get(number):
                self._waiters[instance] = instance.next_serial
                instance.calls[self] = None
        self.caller = self

    @property
    def is_open(self) -> bool:
        return self.number in self._calls

    def send(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._send_answer(0, self._encode_header(header), buffers)

    def send_error(self, error: ServingError) -> None:
        self._send_answer(0, encode_failure(error), [])

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._send_answer(FINAL, self._encode_header(header), buffers)

    def on_finished(self) -> None:
        self._send_answer(FINAL, NO_RESPONSE, [])

    def on_failed(self, error: ServingError) -> None:
        self._send_answer(FINAL, encode_failure(error), [])

    def abort(self, error: ServingError) -> None:
        """Answers the worker now, and cancels the request, which may go on for a while."""
        self.on_failed(error)
        self.cancel()

    def add_credits(self, credits: int) -> None:
        """Notes that the caller has read responses worth `credits`, and resumes the stream if there is room."""
        self._unread -= credits
        if self.backpressure and self.backpressure.held and self._unread < CREDIT_WINDOW:
            self.backpressure.release()

    def note_queued(self, queue: RequestQueue, request: Request) -> None:
        if not self.is_open:
            return
        if len(self._queue_positions) > self._prune_at:  # an ensemble of many steps, or a request that is rescheduled
            distinct = dict.fromkeys(self._queue_positions)
            self._queue_positions = [position for position in distinct if position[0].awaited_instances(position[1])]
            self._prune_at = 2 * len(self._queue_positions) + _FEW_POSITIONS
        self._queue_positions.append((queue, request))
        if self.backpressure:
            self.queues += (queue,) * (queue not in self.queues)
        # Most callees call nobody, and then there is nothing to find.
        for instance in queue.instances:
            if instance.calls:
                self.fail_if_deadlocked(set(), _MAX_SEARCHED_CALLS)
                break

    def awaited_queues(self) -> list[RequestQueue]:
        return [queue for queue, request in self._queue_positions if queue.awaited_instances(request)]

    def fail_if_deadlocked(self, free: set[InstanceHandle], max_calls: int = sys.maxsize) -> None:
        """Aborts the call if the instances that it waits for wait for each other in a cycle.

        `free` collects the instances that can make progress. One with over `max_calls` calls is assumed to be free.
        """
        if self._waiters and (cycle := self._find_cycle([], free, max_calls)):
            names = [instance.worker.owners[instance.number].source.name for instance in cycle]
            first = next(iter(self._waiters))
            path = " -> ".join([first.worker.owners[first.number].source.name, *names[:-1]])
            problem = f"this call to model '{self.header.model_name}' can never be served"
            fix = "break the cycle, or give one of these models more instances (and, under a rate limit, resources)"
            fix += ", or max_concurrent_batches if it awaits its calls"
            self.abort(ServingError(Code.UNAVAILABLE, f"{problem}: each instance waits for the next in {path}; {fix}"))

    def _find_cycle(
        self, path: list[InstanceHandle], free: set[InstanceHandle], max_calls: int
    ) -> list[InstanceHandle]:
        """Returns `path` extended to a cycle, if some part of this call waits only for deadlocked instances."""
        for queue, request in self._queue_positions[-max_calls:]:
            cycles = []
            for instance in queue.awaited_instances(request):
                cycles.append(_cycle_through(instance, path, free, max_calls))
                if not cycles[-1]:
                    break
            if cycles and cycles[-1]:
                return cycles[0]
        return []

    def _blocks(self, instance: InstanceHandle) -> bool:
        if not self._flags & MAY_NOT_WAIT:
            return True
        in_same_batch = instance.running and instance.next_serial == self._waiters[instance]
        return in_same_batch and monotonic_ns() - self.arrival_ns > _ASSUME_BLOCKING_NS

    def _send_answer(self, flags: int, header: bytes, buffers: Buffers) -> None:
        if self.number not in self._calls:
            return
        self.worker.send(AnswerFrame(self.number, flags, header, buffers))
        if flags & FINAL:
            del self._calls[self.number]
            for instance in self._waiters:
                del instance.calls[self]
            self.caller = None
            self._queue_positions.clear()
        elif self.backpressure:
            self._unread += credits_for(header, buffers)
            if self._unread >= CREDIT_WINDOW:
                self.backpressure.hold()


def _cycle_through(
    instance: InstanceHandle, path: list[InstanceHandle], free: set[InstanceHandle], max_calls: int
) -> list[InstanceHandle]:
    """Returns `path` extended through `instance` to a cycle, or an empty list if the instance can make progress."""
    if instance in path:
        return [*path, instance]
    if instance in free or len(instance.calls) > max_calls:
        return []
    for call in instance.calls:
        if isinstance(call, ModelCall) and call._blocks(instance):
            cycle = call._find_cycle([*path, instance], free, max_calls)
            if cycle:
                return cycle
    free.add(instance)
    return []
