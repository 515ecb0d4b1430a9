"""The parameter split_batches: a request with too many rows runs in parts, whose outputs are joined in order."""

import asyncio
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from time import monotonic_ns

from despina.core import datatypes
from despina.core.buffers import Buffer
from despina.core.errors import Code, ServingError, quote
from despina.core.ipc.headers import decode_work, encode_work
from despina.core.limits import MIB
from despina.core.memo import Memo
from despina.core.parameters import SPLIT_BATCHES
from despina.core.requests import Buffers, RequestHeader, ResponseHeader
from despina.core.tensors import TensorSpec, check_strings
from despina.engine.background import INLINE_BYTES, spawn
from despina.engine.inference.request import Request, Stage, cancelled_error
from despina.engine.models.model import LoadedModel
from despina.engine.stats.statistics import FailureReason
from despina.scheduling.dynamic_batching.policy import QueuePolicy

_INLINE_JOIN_BYTES = 1 * MIB
_unpack_length = struct.Struct("<I").unpack_from


class SplitStage:
    """The stage before a model's dispatcher that cuts up the requests with more rows than `max_batch_size`."""

    def __init__(self, model: LoadedModel, next_stage: Stage) -> None:
        self.model = model
        self.next_stage = next_stage
        self.part_rows = model.signature.max_batch_size
        self._part_headers: Memo[tuple[RequestHeader, int], tuple[RequestHeader, bytes]] = Memo()
        self._joined_headers: Memo[tuple[object, ...], ResponseHeader] = Memo()
        self._held: list[Request] | None = None  # under preserve_ordering, behind a request that a thread is cutting

    def submit(self, request: Request) -> None:
        if self._held is not None:
            request.on_cancel = self._cancel_held
            self._held.append(request)
        elif request.scheduling.rows <= self.part_rows:
            self.next_stage.submit(request)
        else:
            _SplitRequest(self, request).start()

    def hold(self) -> None:
        """Keeps later requests back until `release`, if they may not overtake."""
        if self.model.policy.preserve_ordering:
            self._held = []

    def release(self) -> None:
        held, self._held = self._held, None
        for request in held or ():
            if not request.has_ended:
                self.submit(request)

    def _cancel_held(self, request: Request) -> None:
        self.model.responder.fail(request, cancelled_error(), FailureReason.CANCELED)

    def window(self, request: Request) -> int:
        """Returns how many of a request's parts may be under way: enough for every instance, and not a whole queue."""
        if self.model.policy.preserve_ordering:  # or a later request would be answered first
            return request.scheduling.rows
        window = 2 * _instance_count(self.model)
        return min([window, request.scheduling.queue.max_size or window, *_room_in_steps(self.model)])

    def part_headers(self, request: Request, rows: int) -> tuple[RequestHeader, bytes]:
        """Returns the header of a part with that many rows, and its header for the worker."""
        if known := self._part_headers.get((request.header, rows)):
            return known
        work = decode_work(request.work_header)
        header = replace(request.header, inputs=_with_rows(request.header.inputs, rows))
        encoded = encode_work([*_with_rows(work.inputs, rows)], sorted(work.outputs), rows, work.shares_inputs)
        return self._part_headers.remember((request.header, rows), (header, encoded), len(encoded))

    def joined_header(self, first: ResponseHeader, rows: int) -> ResponseHeader:
        known = self._joined_headers.get((first, rows))
        return known or self._joined_headers.remember(
            (first, rows), replace(first, outputs=_with_rows(first.outputs, rows)), len(repr(first))
        )


class _SplitRequest:
    """One request that runs in parts. The part that ends it is the only one that the statistics count as a request."""

    def __init__(self, stage: SplitStage, original: Request) -> None:
        self.original = original
        self._stage = stage
        self._rows = original.scheduling.rows
        self._count = -(-self._rows // stage.part_rows)
        self._inputs, original.buffers = original.buffers, []
        self._bounds: list[Sequence[int]] = []  # for each input: where each part begins, and the last ends
        self._later_context = original.context.without_queue_limit()  # of the parts after the first
        self._started = 0
        self._is_starting = False
        self._open: dict[_Part, None] = {}
        self._first: ResponseHeader | None = None  # of the first part, or until then of any; all must match it
        self._outputs: dict[str, list[Buffer]] = {}  # by part
        original.on_cancel = self._cancel

    def start(self) -> None:
        specs, model = self.original.header.inputs, self._stage.model
        strings = (buffer for spec, buffer in zip(specs, self._inputs, strict=True) if spec.datatype is datatypes.BYTES)
        if sum(map(len, strings)) > INLINE_BYTES:
            model.requests_in_stages += 1
            self._stage.hold()
            spawn(self._start_from_thread(), self._fail_whole)
            return
        try:
            self._bounds = self._find_bounds()
        except ServingError as error:
            self._fail_whole(error.detached())
        else:
            self._start_parts()

    def on_part_succeeded(self, part: "_Part", header: ResponseHeader, buffers: Buffers) -> None:
        """Keeps a part's outputs, and after the last answers the request. What this raises fails the part."""
        if not self.original.has_ended:
            self._keep_outputs(part, header, buffers)
            if self._started == self._count and len(self._open) == 1:
                part.arrival_ns = self.original.arrival_ns
                self._stage.model.timings.extra_parts += self._count - 1
                self._join(part)
                return
        part.is_counted = False
        self._open.pop(part, None)
        self._start_parts()

    def on_part_failed(self, part: "_Part", error: ServingError) -> None:
        """Fails the request. The part's failure has been counted as the request's."""
        self._open.pop(part, None)
        self._stop_parts(lambda: self.original.fail(error))

    async def _start_from_thread(self) -> None:
        try:
            self._bounds = await asyncio.to_thread(self._find_bounds)
            self._start_parts()
        finally:
            self._stage.model.requests_in_stages -= 1
            self._stage.release()

    def _find_bounds(self) -> list[Sequence[int]]:
        """Returns the parts' offsets in each input. Raises ServingError for malformed BYTES."""
        bounds: list[Sequence[int]] = []
        for spec, buffer in zip(self.original.header.inputs, self._inputs, strict=True):
            elements = spec.element_count // self._rows * self._stage.part_rows  # of a full part
            starts = [number * elements * spec.datatype.size for number in range(self._count)]
            if spec.datatype is datatypes.BYTES:
                check_strings(buffer, spec)
                starts = list(itertools.islice(_string_offsets(buffer), 0, None, elements)) if elements else starts
            bounds.append([*starts, len(buffer)])
        return bounds

    def _start_parts(self) -> None:
        if not self._is_starting:  # a cached step answers within `submit`, and a call for each part would overflow
            self._is_starting = True
            try:
                self._fill_window()
            finally:
                self._is_starting = False

    def _fill_window(self) -> None:
        stage, original = self._stage, self.original
        window = stage.window(original)
        while self._started < self._count and len(self._open) < window and not original.has_ended:
            number = self._started
            rows = min(stage.part_rows, self._rows - number * stage.part_rows)
            buffers = [data[at[number] : at[number + 1]] for data, at in zip(self._inputs, self._bounds, strict=True)]
            part = _Part(self, number, rows, stage.part_headers(original, rows), buffers)
            if number:  # it waits behind the earlier parts, so only the first's wait says that the model is overloaded
                part.context, part.scheduling.timeout_ns = self._later_context, 0
                if stage.model.policy.preserve_ordering:  # all queue at once
                    part.scheduling.queue = QueuePolicy()
            self._started += 1
            self._open[part] = None
            stage.next_stage.submit(part)

    def _keep_outputs(self, part: "_Part", header: ResponseHeader, buffers: Buffers) -> None:
        """Notes a part's outputs. Raises ServingError if they cannot be joined with those of the others."""
        if self._first is None:
            self._first = header
            self._outputs = {spec.name: [b""] * self._count for spec in header.outputs}
        expected = set(_with_rows(self._first.outputs, part.scheduling.rows))
        if odd := sorted(expected ^ set(header.outputs), key=lambda spec: (spec in expected, spec.name)):
            problem = f"model {quote(header.model_name)} gave a part of {part.scheduling.rows} rows"
            problem += f" {'no' if odd[0] in expected else 'the'} output {odd[0]}, so the parts cannot be joined"
            fix = f"with {SPLIT_BATCHES}, each output needs one row for each input row, and one shape for all rows"
            if {spec.name for spec in header.outputs} != self._outputs.keys():
                fix = f"with {SPLIT_BATCHES}, all parts must return the same outputs, whichever branch each takes"
            raise ServingError(Code.INTERNAL, f"{problem}; {fix}")
        for spec, buffer in zip(header.outputs, buffers, strict=True):
            self._outputs[spec.name][part.number] = buffer
        if not part.number:  # so that the response's parameters do not depend on which part was quickest
            self._first = header

    def _join(self, last: "_Part") -> None:
        assert self._first
        header, pieces = self._stage.joined_header(self._first, self._rows), list(self._outputs.values())
        self._inputs = []
        is_small = sum(len(piece) for output in pieces for piece in output) <= _INLINE_JOIN_BYTES
        if is_small or self._stage.model.policy.preserve_ordering:  # later responses would not wait for a thread
            self.original.succeed(header, _concatenate(pieces))
            self._open, self._outputs = {}, {}
        else:
            self._open, self._outputs, last.after_delivery = {}, {}, []
            self._stage.model.requests_in_stages += 1
            spawn(self._succeed_from_thread(header, pieces, last), self._fail_whole)

    async def _succeed_from_thread(self, header: ResponseHeader, pieces: list[list[Buffer]], last: "_Part") -> None:
        try:
            buffers = await asyncio.to_thread(_concatenate, pieces)
        finally:
            self._stage.model.requests_in_stages -= 1
        callbacks, last.after_delivery = last.after_delivery, None
        if not self.original.has_ended:
            self.original.succeed(header, buffers)
            for callback in callbacks or ():
                callback()

    def _cancel(self, original: Request) -> None:
        self._fail_whole(cancelled_error(), FailureReason.CANCELED)

    def _fail_whole(self, error: ServingError, reason: FailureReason = FailureReason.OTHER) -> None:
        self._stop_parts(lambda: self._stage.model.responder.fail(self.original, error, reason))

    def _stop_parts(self, fail_original: Callable[[], None]) -> None:
        parts, self._open, self._outputs = list(self._open), {}, {}
        for part in parts:
            part.is_counted = False
        fail_original()
        for part in reversed(parts):  # so that none that waits takes the place of one that is cancelled
            part.cancel()


class _Part(Request):
    """Some consecutive rows of a split request."""

    __slots__ = ("_whole", "number")

    def __init__(
        self, whole: _SplitRequest, number: int, rows: int, headers: tuple[RequestHeader, bytes], buffers: Buffers
    ) -> None:
        original = whole.original
        super().__init__(original.context, headers[0], original.id, original.parameters, buffers)
        self._whole = whole
        self.number = number
        self.caller = original.caller
        self.arrival_ns = monotonic_ns()
        self.scheduling = original.scheduling.with_shape(rows, original.scheduling.shape_key)
        self.work_header = headers[1]

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._whole.on_part_succeeded(self, header, buffers)

    def on_failed(self, error: ServingError) -> None:
        self._whole.on_part_failed(self, error)


def _instance_count(model: LoadedModel) -> int:
    """Returns a model's instances, or those of all of an ensemble's steps; at least 1."""
    return max(len(model.instances) + sum(len(step.instances) or 1 for step in model.steps.values()), 1)


def _room_in_steps(model: LoadedModel) -> Iterator[int]:
    """Yields, for each queue policy of an ensemble's steps, how many parts it takes at once without refusing one."""
    for step in model.steps.values():
        yield from _room_in_steps(step)
        for queue in [step.policy.default_queue, *step.policy.queues.values()]:
            if queue.max_size:
                yield queue.max_size
            if queue.timeout_us and not queue.delay_on_timeout:
                yield len(step.instances) or 1


def _with_rows(specs: Sequence[TensorSpec], rows: int) -> tuple[TensorSpec, ...]:
    return tuple(spec._replace(shape=(rows, *spec.shape[1:])) for spec in specs)


def _string_offsets(buffer: Buffer) -> Iterator[int]:
    offset = 0
    while offset < len(buffer):
        yield offset
        offset += 4 + _unpack_length(buffer, offset)[0]


def _concatenate(pieces: list[list[Buffer]]) -> Buffers:
    return [b"".join(output) for output in pieces]
