"""Sends a shadow version a copy of each request, once the real answer has gone, and counts how the two compare."""

import asyncio
import collections
from collections.abc import Sequence
from time import monotonic_ns

from despina.core.errors import ServingError
from despina.core.limits import KIB, MIB
from despina.core.log import logger
from despina.core.memo import Memo
from despina.core.requests import SEQUENCE_END, Buffers, RequestHeader, ResponseHeader
from despina.engine.background import INLINE_BYTES, spawn
from despina.engine.inference.context import SHADOW_CONTEXT
from despina.engine.inference.request import Backpressure, Request, RequestProxy
from despina.engine.inference.validation import ValidatedRequest, validate
from despina.engine.models.model import LoadedModel
from despina.engine.rollout.compare import Response, find_difference
from despina.engine.rollout.sequences import ShadowSequence, ShadowSequences
from despina.engine.stats.statistics import FailureReason

MOST_BYTES_EACH = 8 * MIB  # of a request with both its answers; copying more would delay the real one
MOST_BYTES = 64 * MIB  # of all copies
_MOST_WAITING = 256
_MESSAGE_BYTES = 1 * KIB  # that each request or response counts beside its tensors
_LOG_EVERY_NS = 60 * 10**9


class Shadow:
    """The copies for one shadow version. They wait here, and not in its queue, so that load can drop them at once."""

    def __init__(self, model: LoadedModel, real_models: Sequence[LoadedModel], tolerance: float) -> None:
        self.model = model
        self.counts = model.statistics.shadow
        self.held_bytes = 0
        self._real_models = real_models
        self._tolerance = tolerance
        self._validated: Memo[RequestHeader, ValidatedRequest] = Memo()
        self._waiting: collections.deque[_Copy] = collections.deque()
        self._running: set[_Copy] = set()
        self._sequences = ShadowSequences(model)
        self._is_closed = False
        self._next_log_ns = 0

    def watch(self, request: Request) -> Request:
        """Returns what goes to the real version: a proxy that records the answer, or under load the request itself."""
        if self._is_closed:
            return request
        size, sequence = _MESSAGE_BYTES + sum(map(len, request.buffers)), self._sequences.join(request.parameters)
        is_too_large = size > MOST_BYTES_EACH or self.held_bytes + size > MOST_BYTES
        if self._is_under_load() or is_too_large or (sequence and sequence.is_lost):
            self.count_dropped(sequence)
            return request
        return _Watched(request, _Copy(self, request, size, sequence))

    def enqueue(self, copy: "_Copy") -> None:
        """Takes a copy whose real request has been answered."""
        if self._is_closed or len(self._waiting) >= _MOST_WAITING:
            copy.drop()
        else:
            self._waiting.append(copy)
            asyncio.get_running_loop().call_soon(self._send_waiting)  # the rest of the real batch is answered first

    def close(self) -> None:
        """Drops every copy and ends the shadow's sequences, so that they hold up no promotion, unload or shutdown."""
        self._is_closed = True
        self._drop_waiting()
        self._sequences.abandon_all()
        for copy in list(self._running):
            copy.drop()
            copy.cancel()

    def count_dropped(self, sequence: ShadowSequence | None) -> None:
        """Counts a request that gets no copy. Nor does the rest of its sequence, whose state would now differ."""
        self.counts.dropped += 1
        self._sequences.abandon(sequence)

    def on_failed(self, copy: "_Copy", error: ServingError) -> None:
        if copy.is_lost:
            copy.drop()
        elif copy.size:
            self.counts.failed += 1
            self._log(f"has failed: {error.message}")
            if copy.parameters.flags & SEQUENCE_END:
                self._sequences.abandon(copy.sequence)
        self.on_ended(copy)

    def on_answered(self, copy: "_Copy") -> None:
        arguments = copy.expected, copy.actual, copy.header.class_counts, self._tolerance
        self._running.remove(copy)  # so that `close` does not count it too

        def count(difference: str) -> None:
            self.counts.compared += 1
            if difference:
                self.counts.disagreed += 1
                self._log(f"disagrees: {difference}")
            self.on_ended(copy)

        async def compare_in_thread() -> None:
            count(await asyncio.to_thread(find_difference, *arguments))

        if copy.size <= INLINE_BYTES:
            count(find_difference(*arguments))
        else:
            spawn(compare_in_thread(), lambda error: self.on_failed(copy, error))

    def on_ended(self, copy: "_Copy") -> None:
        copy.release()
        self._running.discard(copy)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._send_waiting)

    def _is_under_load(self) -> bool:
        """Returns whether a whole batch of real requests is waiting. If so, it drops the copies that wait."""
        for model in self._real_models:
            if model.dispatcher.waiting >= max(model.policy.max_rows, 1):
                self._drop_waiting()
                return True
        return False

    def _drop_waiting(self) -> None:
        while self._waiting:
            self._waiting.pop().drop()

    def _send_waiting(self) -> None:
        """Sends as many copies as the shadow's instances can start on at once."""
        model = self.model
        if not model.is_up:
            self._drop_waiting()
        room = len(model.instances) * max(model.policy.max_rows, 1)
        while self._waiting and len(self._running) < room and not self._is_under_load():
            copy = self._waiting.popleft()
            if copy.is_lost:
                copy.drop()
            else:
                self._running.add(copy)
                self._send(copy)

    def _send(self, copy: "_Copy") -> None:
        header, copy.arrival_ns = copy.header, monotonic_ns()
        try:
            validated = self._validated.get(header) or validate(header, self.model)
        except ServingError as error:
            self.model.responder.fail(copy, error.detached(), FailureReason.OTHER)
            return
        if header not in self._validated:
            self._validated.remember(header, validated, len(validated.work_header))
        copy.work_header, copy.scheduling = validated.work_header, validated.scheduling
        validated.first_stage.submit(copy)

    def _log(self, event: str) -> None:
        if (now_ns := monotonic_ns()) >= self._next_log_ns:
            self._next_log_ns = now_ns + _LOG_EVERY_NS
            logger.warning("the shadow version %d of model '%s' %s", self.model.version, self.model.name, event)


class _Copy(Request):
    """A request for the shadow version. It has its own bytes, since a model or a caller may write to the real ones."""

    def __init__(self, shadow: Shadow, real: Request, size: int, sequence: ShadowSequence | None) -> None:
        parameters = real.parameters.with_sequence(sequence.id, real.parameters.flags) if sequence else real.parameters
        super().__init__(SHADOW_CONTEXT, real.header, real.id, parameters, [*map(bytes, real.buffers)])
        self.backpressure = real.backpressure and Backpressure()
        self.expected: list[Response] = []
        self.actual: list[Response] = []
        self.size = size  # 0 once it is released
        self.sequence = sequence
        self._shadow = shadow
        shadow.held_bytes += size

    @property
    def is_lost(self) -> bool:
        return self.sequence is not None and self.sequence.is_lost

    def record(self, responses: list[Response], header: ResponseHeader, buffers: Buffers) -> None:
        """Adds a response to `expected` or `actual`, or drops the copy if that makes it too large."""
        shadow, size = self._shadow, _MESSAGE_BYTES + sum(map(len, buffers))
        if self.size + size > MOST_BYTES_EACH or shadow.held_bytes + size > MOST_BYTES:
            self.drop()
        elif self.size:
            self.size, shadow.held_bytes = self.size + size, shadow.held_bytes + size
            responses.append((header, [*map(bytes, buffers)]))

    def enqueue(self) -> None:
        if self.size:
            self._shadow.enqueue(self)

    def drop(self) -> None:
        if self.size:
            self._shadow.count_dropped(self.sequence)
            self.release()

    def release(self) -> None:
        self._shadow.held_bytes -= self.size
        self.size, self.expected, self.actual = 0, [], []

    def send(self, header: ResponseHeader, buffers: Buffers) -> None:
        self.record(self.actual, header, buffers)
        if not self.size:
            asyncio.get_running_loop().call_soon(self.cancel)  # its stream may have no end

    def send_error(self, error: ServingError) -> None:
        self.fail(error)

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        self.record(self.actual, header, buffers)
        self.on_finished()

    def on_finished(self) -> None:
        if self.size:
            self._shadow.on_answered(self)
        else:
            self._shadow.on_ended(self)

    def on_failed(self, error: ServingError) -> None:
        self._shadow.on_failed(self, error)


class _Watched(RequestProxy):
    """A real request, whose answer its copy records. If it fails, there is nothing to compare: the copy is dropped."""

    def __init__(self, original: Request, copy: _Copy) -> None:
        super().__init__(original)
        self._copy = copy

    def send(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._copy.record(self._copy.expected, header, buffers)
        self.original.send(header, buffers)

    def send_error(self, error: ServingError) -> None:
        self._copy.drop()
        self.original.send_error(error)

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._copy.record(self._copy.expected, header, buffers)
        self.original.succeed(header, buffers)
        self.after_delivery = self.original.after_delivery
        self._copy.enqueue()

    def on_finished(self) -> None:
        self.original.finish()
        self._copy.enqueue()

    def on_failed(self, error: ServingError) -> None:
        self._copy.drop()
        self.original.fail(error)
