"""Sends a model's BLS calls and other requests to the server, and receives the answers."""

import collections
import contextlib
import itertools
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any, Final

from despina.core import datatypes
from despina.core.buffers import LARGE_BYTES
from despina.core.errors import ServingError, shutting_down
from despina.core.ipc import wire
from despina.core.ipc.arena import Heap
from despina.core.ipc.frames import (
    CREDIT_WINDOW,
    FINAL,
    IN_TRACE,
    MAY_NOT_WAIT,
    STREAMED,
    AnswerFrame,
    CallCancelFrame,
    CallCreditFrame,
    CallFrame,
    Frame,
    QuestionFrame,
    credits_for,
)
from despina.core.ipc.headers import ResultHeader, decode_result, encode_call, encode_failure, pack_spec
from despina.core.ipc.wire import TRACED
from despina.core.memo import Memo
from despina.core.requests import Buffers
from despina.core.tensors import pack_strings
from despina.runtime import scope
from despina.runtime.backend import Batch, ModelResponse, NamedArray, to_array
from despina.runtime.bls.direct import DirectCalls
from despina.runtime.bls.request import CallRequest
from despina.runtime.channel.base import Channel
from despina.runtime.execution.packing import TINY_BYTES, arena_view, pack
from despina.runtime.gpu.output_placement import restore_to_gpus

_MAX_UNREPORTED: Final = 1024
_NEVER_SHARED: Final = 1 << 60  # bytes
_REPORT_EVERY_NS: Final = 5_000_000  # so that a report costs under 1% of the time that it is about


def _notice_frame(topic: str, payload: object) -> Frame:
    """Returns a frame that tells the server something and expects no answer."""
    return QuestionFrame(0, wire.dump_json([topic, payload]))


class CallTimes:
    """Collects how long models have waited for their BLS calls, for the server's statistics. Any thread may use it."""

    def __init__(self) -> None:
        # The caller's instance, the callee, whether the caller's thread waited, and for how long.
        self.ended: collections.deque[tuple[int, str, bool, int]] = collections.deque()
        self._due_ns = 0

    def is_due(self) -> bool:
        return monotonic_ns() >= self._due_ns

    def take_totals(self) -> list[Any]:
        """Drains the records into a row for each caller and callee: the calls, their time, and how many blocked."""
        self._due_ns = monotonic_ns() + _REPORT_EVERY_NS
        sums: dict[tuple[int, str], list[int]] = {}
        with contextlib.suppress(IndexError):
            while True:
                caller, callee, blocks, duration_ns = self.ended.popleft()
                totals = sums.get((caller, callee)) or sums.setdefault((caller, callee), [0, 0, 0])
                totals[0] += 1
                totals[1] += duration_ns
                totals[2] += blocks
        return [[*key, *totals] for key, totals in sums.items()]


class ServerLink:
    """A worker's client of the server, for BLS calls, metrics and model control. Any thread may use it."""

    def __init__(self, channel: Channel, heap: Heap) -> None:
        self.channel = channel
        self.worker_models: list[scope.WorkerModel] = []
        self.direct = DirectCalls(channel.withdrawn)
        self.call_times = CallTimes()
        self.result_headers: Memo[bytes, ResultHeader] = Memo()
        self._heap = heap
        self._numbers = itertools.count(1)
        self._untraced_batch: Batch | None = None  # so that a batch's later calls need not look again

    def call(self, request: CallRequest) -> ModelResponse | ServingError:
        """Makes a BLS call and waits for its one response. The call is direct if it can be."""
        direct = self.direct
        # A traced call goes through the engine, which gives it its span.
        is_direct = bool(direct.models) and not self._add_callers_trace(request.id).startswith(TRACED)
        if is_direct and (result := direct.try_call(request)) is not None:
            runner = scope.running.runner
            batch = runner.batch if runner else scope.running_batch()
            if batch is None or len(direct.unreported) > _MAX_UNREPORTED:
                self.channel.send_soon(self.take_stats_frame())  # otherwise they go with the batch's results
            return result
        return self.begin_call(request, streamed=False, blocks=True).next_response()

    def begin_call(self, request: CallRequest, streamed: bool, blocks: bool = False) -> "BlsCall":
        """Sends a BLS call to the server without waiting. With `blocks`, the calling thread is about to wait for it."""
        began_ns = monotonic_ns()
        try:
            parameters = request.checked_parameters().pack()
            shared_from = _NEVER_SHARED if streamed else TINY_BYTES if blocks else LARGE_BYTES
            buffers, shared = self._encode_inputs(request.inputs, shared_from)
        except ServingError as error:
            call = BlsCall(self, 0)
            call.answers.append(AnswerFrame(0, FINAL, encode_failure(error), []))
            return call
        entries = [pack_spec(name, datatype.code, array.shape) for name, datatype, array in request.inputs]
        header = encode_call(request.model_name, request.version_text(), entries, request.outputs, shared)
        stack = scope.running.stack
        caller = stack[-1][0] if stack else scope.current_model(self.worker_models)
        flags = STREAMED if streamed else 0
        if not stack or (streamed and caller.decoupled):
            flags |= MAY_NOT_WAIT
        waiters = [number for _, number in stack] if stack or caller.decoupled else [caller.number]
        call = BlsCall(self, next(self._numbers))
        call.wait_record = caller.number, request.model_name, blocks, began_ns
        if runner := scope.running.runner:
            if batch := runner.batch:
                serials = range(batch.first_serial, batch.first_serial + len(batch.requests))
                call.batch_calls = self.channel.add_call(call.number, stack[0][1], serials)
        else:
            origin = scope.async_batch.get()
            if origin is not None and origin.serials:
                call.batch_calls = self.channel.add_call(call.number, origin.instance, origin.serials)
            if origin is not None and origin.waiters:  # in the batch's task, or in its `asyncio.to_thread`
                waiters = list(origin.waiters) + waiters[1:]
            elif scope.running.has_loop and not blocks:
                flags |= MAY_NOT_WAIT
                waiters = [] if caller.decoupled else waiters
            if blocks:  # on the loop's thread, that holds up every batch of the instance
                waiters += scope.running.slots
        request_id = self._add_callers_trace(request.id)
        if request_id.startswith(TRACED):
            flags |= IN_TRACE
        frame = CallFrame(caller.number, call.number, flags, waiters, header, request_id, parameters, buffers)
        self.channel.send(frame)
        return call

    def notify(self, topic: str, payload: object) -> None:
        """Sends the server a message that needs no answer, without waiting."""
        self.channel.send_soon(_notice_frame(topic, payload))

    def ask(self, topic: str, payload: object) -> Any:
        """Sends the server a question, and waits for the answer. Raises ServingError."""
        call = BlsCall(self, next(self._numbers))
        self.channel.send(QuestionFrame(call.number, wire.dump_json([topic, payload])))
        return wire.decode_reply(call.next_frame().header)["value"]

    def take_stats_frame(self) -> Frame:
        """Returns a frame with the statistics of the calls since the last report."""
        return _notice_frame("calls", [self.direct.take_totals(), self.call_times.take_totals()])

    def has_stats_to_report(self) -> bool:
        """Returns whether there are call statistics that should be sent with a batch's results."""
        return bool(self.direct.unreported or (self.call_times.ended and self.call_times.is_due()))

    def record_wait(self, caller: int, callee: str, blocks: bool, began_ns: int) -> None:
        """Records a finished call's duration, and reports at once if no batch's results will carry it soon."""
        times, runner = self.call_times, scope.running.runner
        batch = runner.batch if runner else scope.running_batch()
        times.ended.append((caller, callee, blocks, monotonic_ns() - began_ns))
        if len(times.ended) > _MAX_UNREPORTED or (batch is None and times.is_due()):
            self.channel.send_soon(self.take_stats_frame())

    def _add_callers_trace(self, request_id: bytes) -> bytes:
        """Adds the trace of the request that a call serves to the call's id, if it is clear which request that is.

        That is the only request of the caller's batch, or else the only one that has the same id as the call.
        """
        if runner := scope.running.runner:
            batch = runner.batch
            if batch is self._untraced_batch or batch is None:
                return request_id
            ids: Sequence[bytes] = [request.id for request in batch.requests]
            if TRACED not in b"".join(ids):
                self._untraced_batch = batch
                return request_id
        else:
            origin = scope.async_batch.get()
            ids = origin.traced_ids if origin is not None else ()
            if not ids:
                return request_id
        spans = [span for span, _, each in map(wire.split_id, ids) if len(ids) == 1 or each == request_id != b""]
        is_clear = len(spans) == 1 and spans[0] and request_id[:1] != TRACED
        return wire.traced_id(spans[0], b"", request_id) if is_clear else request_id

    def _encode_inputs(self, inputs: list[NamedArray], shared_from: int) -> tuple[Buffers, bool]:
        """Returns the inputs' buffers, and whether any is shared. One of `shared_from` bytes or more may be."""
        buffers: list[Any] = []
        unpacked = []
        shared = False
        for _, datatype, array in inputs:
            if datatype is datatypes.BYTES:
                buffers.append(pack_strings(array.ravel().tolist()))
            elif array.nbytes < TINY_BYTES:
                buffers.append(array.tobytes())
            elif array.nbytes >= shared_from and (view := arena_view(array)) is not None:
                buffers.append(view)
                shared = True
            else:
                unpacked.append(len(buffers))
                buffers.append(array)
        if unpacked:
            pack(buffers, unpacked, self._heap)
        return buffers, shared


class BlsCall:
    """A call in progress through the server, with its answers in order. Dropping it before the last cancels it."""

    __slots__ = ("_link", "_read", "answers", "batch_calls", "credits_read", "ended", "number", "wait_record")

    def __init__(self, link: ServerLink, number: int) -> None:
        self._link = link
        self._read = 0  # since credits were last granted
        self.credits_read = 0  # in all
        self.number = number
        self.ended = False
        self.batch_calls: set[int] | None = None  # the open calls of its caller's batch
        self.wait_record: tuple[int, str, bool, int] | None = None  # the arguments of `record_wait`
        self.answers: collections.deque[AnswerFrame] = collections.deque()
        link.channel.answers[number] = self.answers

    def next_response(self) -> ModelResponse | ServingError:
        headers = self._link.result_headers
        try:
            frame = self.next_frame()
            encoded = frame.header
            if not encoded:
                return (), None
            header = headers.get(encoded) or headers.remember(encoded, decode_result(encoded), len(encoded))
            outputs: list[NamedArray] = []
            for position, spec in enumerate(header.outputs):
                outputs.append((spec.name, spec.datatype, to_array(spec, frame.outputs[position])))
        except ServingError as error:
            return error.detached()
        return restore_to_gpus(outputs, header.gpus) if header.gpus else outputs, header.parameters

    def next_frame(self) -> AnswerFrame:
        """Waits for the next answer's frame, and grants credits for it. Raises ServingError if the channel ends."""
        channel = self._link.channel
        channel.wait_until(self.answers.__len__)
        if not self.answers:
            self.ended = True
            raise shutting_down()
        frame = self.answers.popleft()
        if frame.flags & FINAL:
            self.ended = True
            if self.wait_record:
                caller, callee, blocks, began_ns = self.wait_record
                self._link.record_wait(caller, callee, blocks, began_ns)
        else:
            credits = credits_for(frame.header, frame.outputs)
            self.credits_read += credits
            self._read += credits
            if self._read >= CREDIT_WINDOW // 4:
                channel.send(CallCreditFrame(self.number, self._read))
                self._read = 0
        return frame

    async def wait_for_response(self) -> None:
        """Waits, without blocking the event loop, until the next response has arrived."""
        import asyncio  # most workers never need it

        loop, arrived, channel = asyncio.get_running_loop(), asyncio.Event(), self._link.channel

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.set)

        try:
            while not (self.answers or channel.ended):
                arrived.clear()
                channel.wakers[self.number] = wake
                if not self.answers:  # it may have come just before the waker was there
                    channel.ensure_reader()
                    await arrived.wait()
        finally:
            channel.wakers.pop(self.number, None)

    def cancel(self) -> None:
        if not self.ended:
            self._link.channel.send_soon(CallCancelFrame(self.number))

    def __del__(self) -> None:
        self._link.channel.answers.pop(self.number, None)
        if self.batch_calls is not None:
            self.batch_calls.discard(self.number)
        self.cancel()
