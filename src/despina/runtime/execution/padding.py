"""Pads a batch's requests to one shape before its model sees them, and cuts their outputs back afterwards."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from despina.core import datatypes
from despina.core.config import ModelConfig
from despina.core.errors import Code, ServingError, listing, quote
from despina.core.ipc.headers import WorkHeader
from despina.core.memo import Memo
from despina.core.padding import InputAxis, Padding, SizeNames, Trimming, plan_trimming, round_up, trim_advice
from despina.core.parameters import PAD_BATCH_TO, TRIM_OUTPUTS
from despina.core.tensors import Shape, TensorSpec, check_strings, pack_strings
from despina.runtime.backend import (
    Batch,
    BatchOwner,
    InstanceRunner,
    ModelResponse,
    NamedArray,
    Outcome,
    ResponseSender,
    WorkerRequest,
    to_array,
)
from despina.runtime.execution.stacking import Run, StackedInstance
from despina.runtime.gpu.arrays import GpuArray


class _Padded(NamedTuple):
    """A header after padding, with each input's shape before and after."""

    header: WorkHeader
    own: Mapping[str, Shape]
    shapes: Mapping[str, Shape]
    grown_to: frozenset[int]  # the lengths that its inputs were padded to


def with_padding(
    instance: InstanceRunner, config: ModelConfig, size_names: tuple[SizeNames, SizeNames] = ({}, {})
) -> InstanceRunner:
    """Returns the instance with the padding that its config asks for, if any. `size_names` are its file's."""
    if (padding := Padding.from_config(config)) is None:
        return instance
    if isinstance(instance, StackedInstance) and padding.batch_sizes:
        # Below its stacking, so that the runs of a batch's halves get the extra rows too.
        instance.run = _with_extra_rows(instance.run, padding.batch_sizes)
        padding = padding._replace(batch_sizes=())
    return PaddedInstance(instance, config, padding, size_names)


class PaddedInstance:
    """An InstanceRunner that gives another one requests of equal lengths. The extra rows go into the last request."""

    def __init__(
        self, inner: Any, config: ModelConfig, padding: Padding, size_names: tuple[SizeNames, SizeNames]
    ) -> None:
        self.hooks: Mapping[str, Callable[..., object]] = inner.hooks
        self.close = inner.close
        self.needs_own_thread = inner.needs_own_thread
        self.keeps_outputs = inner.keeps_outputs
        self.takes_gpu_inputs = False
        self._inner = inner
        self._padding = padding
        self._trimming = plan_trimming(config, padding, *size_names)
        self._headers: Memo[tuple[Any, ...], _Padded] = Memo()

    def execute(self, batch: Batch) -> Sequence[Outcome]:
        trimmer = self._pad(batch)
        outcomes: Sequence[Outcome] = self._inner.execute(batch)
        return trimmer.trim_all(outcomes) if trimmer else outcomes

    async def execute_on_loop(self, batch: Batch) -> Sequence[Outcome]:
        trimmer = self._pad(batch)
        outcomes: Sequence[Outcome] = await self._inner.execute_on_loop(batch)
        return trimmer.trim_all(outcomes) if trimmer else outcomes

    def start_loop(self, slots: Sequence[int]) -> Any:
        return self._inner.start_loop(slots)

    def trim(self, outcome: Any, padded: _Padded) -> Any:
        """Returns a padded request's outcome with its outputs at the request's own sizes."""
        if type(outcome) is not tuple:
            return outcome
        outputs = [output for output in outcome[0] if output[0] in padded.header.outputs]
        try:
            return [self._trim_output(output, padded) for output in outputs], outcome[1]
        except ServingError as error:
            return error.detached()

    def _pad(self, batch: Batch) -> "_Trimmer | None":
        """Replaces the batch's requests with padded ones, and returns what trims their outcomes. None if none grows."""
        padding, requests = self._padding, batch.requests
        longest: dict[str, Shape] = {}
        for header in {request.header for request in requests}:
            for name, _, shape in header.inputs:
                if name in padding.inputs:
                    sizes = padding.rounded_sizes(name, shape)
                    longest[name] = tuple(map(max, sizes, longest.get(name, sizes)))
        rows = sum(request.header.rows for request in requests)
        extra_rows = [0] * (len(requests) - 1) + [round_up(rows, padding.batch_sizes) - rows]
        grown: dict[int, _Padded] = {}
        batch.requests = [*requests]  # the runner keeps the originals, for a request that is rescheduled
        for position, request in enumerate(requests):
            key = request.header, extra_rows[position], *longest.items()
            padded = self._headers.get(key) or self._pad_header(key, request.header, longest, extra_rows[position])
            if padded.shapes != padded.own and (inputs := self._pad_inputs(request, padded)):
                batch.requests[position] = WorkerRequest(padded.header, request.id, request.parameters, inputs)
                grown[position] = padded
        if not grown:
            return None
        batch.owner = trimmer = _Trimmer(self, batch.owner, grown)
        return trimmer

    def _pad_header(
        self, key: tuple[Any, ...], header: WorkHeader, longest: Mapping[str, Shape], extra: int
    ) -> _Padded:
        specs = []
        for name, datatype, shape in header.inputs:
            sizes = dict(zip(self._padding.inputs[name].axes, longest[name], strict=True)) if name in longest else {}
            sizes |= {0: header.rows + extra} if extra else {}
            specs.append(TensorSpec(name, datatype, tuple(sizes.get(axis, size) for axis, size in enumerate(shape))))
        own, shapes = ({spec.name: spec.shape for spec in each} for each in (header.inputs, specs))
        axes = [(name, axis) for name in own.keys() & longest.keys() for axis in self._padding.inputs[name].axes]
        grown_to = frozenset(shapes[name][axis] for name, axis in axes if shapes[name][axis] != own[name][axis])
        grown = WorkHeader(specs, header.outputs, header.rows + extra, header.shares_inputs)
        padded = _Padded(grown, own, shapes, grown_to)
        return self._headers.remember(key, padded, 128 * len(specs))

    def _pad_inputs(self, request: WorkerRequest, padded: _Padded) -> list[Any]:
        """Returns a request's buffers in their padded shapes, or none if its BYTES are malformed: the model says so."""
        buffers = []
        for spec, buffer in zip(request.header.inputs, request.inputs, strict=True):
            if (shape := padded.shapes[spec.name]) != spec.shape:
                if spec.datatype is datatypes.BYTES and not _are_well_formed(buffer, spec):
                    return []
                given = to_array(spec, buffer)
                array = np.empty(shape, given.dtype)
                if spec.name in self._padding.inputs:
                    array[...] = self._padding.inputs[spec.name].value
                array[(*map(slice, spec.shape),)] = given
                if padded.header.rows != request.header.rows:  # a real row, since a model may fail on an invented one
                    array[request.header.rows :] = array[request.header.rows - 1]
                buffer = pack_strings(array.ravel().tolist()) if spec.datatype is datatypes.BYTES else array.tobytes()
            buffers.append(buffer)
        return buffers

    def _trim_output(self, output: NamedArray, padded: _Padded) -> NamedArray:
        name, datatype, array = output
        cuts = _own_sizes(name, array, self._trimming[name], padded) if name in self._trimming else {}
        if self._padding.batch_sizes:
            own_rows, rows = (next(iter(each.values()))[0] for each in (padded.own, padded.shapes))
            if own_rows != rows:
                _require_rows(name, array, rows)
                cuts[0] = own_rows
        return name, datatype, _cut(array, cuts)


class _Trimmer:
    """Trims a padded batch's outcomes. It stands in for the batch's owner, so that response senders trim theirs too."""

    def __init__(self, instance: PaddedInstance, owner: BatchOwner, grown: Mapping[int, _Padded]) -> None:
        self._instance, self._owner, self._grown = instance, owner, grown

    def trim(self, outcome: Any, position: int) -> Any:
        return self._instance.trim(outcome, self._grown[position]) if position in self._grown else outcome

    def trim_all(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        return [self.trim(outcomes[position], position) for position in range(len(outcomes))]

    def is_cancelled(self, batch: Batch, position: int) -> bool:
        return self._owner.is_cancelled(batch, position)

    def open_sender(self, batch: Batch, position: int) -> ResponseSender:
        return _TrimmingSender(self._owner.open_sender(batch, position), self, position)


class _TrimmingSender:
    """A ResponseSender that trims each response."""

    def __init__(self, sender: ResponseSender, trimmer: _Trimmer, position: int) -> None:
        self._sender, self._trimmer, self._position = sender, trimmer, position
        self.ended = False

    def send(self, outcome: ModelResponse | ServingError | None, final: bool) -> None:
        self._sender.send(self._trimmer.trim(outcome, self._position), final)
        self.ended = self._sender.ended

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled()

    def has_room(self) -> bool:
        return self._sender.has_room()

    def mark_rescheduled(self) -> None:
        self._sender.mark_rescheduled()

    def discard(self) -> None:
        self._sender.discard()


def _with_extra_rows(run: Run, batch_sizes: Sequence[int]) -> Run:
    """Returns `run` for any number of rows: it repeats the last up to the next of `batch_sizes`, and drops those."""

    def run_rounded(inputs: dict[str, Any], wanted: list[str]) -> Sequence[NamedArray]:
        rows = len(next(iter(inputs.values()), ()))
        if not rows or (rounded := round_up(rows, batch_sizes)) == rows:
            return run(inputs, wanted)
        picks = np.minimum(np.arange(rounded), rows - 1)
        outputs = run({name: array[picks] for name, array in inputs.items()}, wanted)
        for name, _, array in outputs:
            _require_rows(name, array, rounded)
        return [(name, datatype, _cut(array, {0: rows})) for name, datatype, array in outputs]

    return run_rounded


def _own_sizes(name: str, array: Any, trimming: Trimming, padded: _Padded) -> dict[int, int]:
    """Returns the request's own size for each padded axis of an output. Raises ServingError if that is in doubt."""
    shape = dict(enumerate(array.shape))
    if any(shape.get(axis) in padded.grown_to for axis in trimming.doubtful):
        raise _output_error(name, array, f"which has the padded length; {trim_advice(name, trimming)}")
    cuts: dict[int, int] = {}
    is_found: dict[tuple[InputAxis, ...], bool] = {}  # for the sources that have grown: whether an axis has their size
    for axis, candidates in trimming.sources.items():
        sources = tuple(each for each in candidates if each[0] in padded.own)[: 1 if trimming.takes_first else None]
        sizes = {(padded.own[source][at], padded.shapes[source][at]) for source, at in sources}
        owns = {own for own, full in sizes if full == shape.get(axis)}
        if len(owns) > 1:
            problem = f"whose own length cannot be told, since {listing(source for source, _ in sources)} differ"
            raise _output_error(name, array, f'{problem}; set {TRIM_OUTPUTS} to "{name}:INPUT"')
        if any(own != full for own, full in sizes):
            is_found[sources] = is_found.get(sources, False) or bool(owns)
            if owns:
                cuts[axis] = owns.pop()
    if not all(is_found.values()):
        raise _output_error(name, array, f"which lacks the padded length; take it out of {TRIM_OUTPUTS}")
    return cuts


def _cut(array: Any, sizes: Mapping[int, int]) -> Any:
    """Returns the start of an array, with `sizes` on some of its axes."""
    if not sizes:
        return array
    values = array.to_host() if type(array) is GpuArray else array
    return values[(*(slice(sizes.get(axis)) for axis in range(values.ndim)),)]


def _require_rows(name: str, array: Any, rows: int) -> None:
    if array.shape[:1] != (rows,):
        problem = f"for {rows} rows, so those that {PAD_BATCH_TO} added cannot be taken out; remove that parameter"
        raise _output_error(name, array, problem)


def _output_error(name: str, array: Any, problem: str) -> ServingError:
    return ServingError(Code.INTERNAL, f"output {quote(name)} has the shape {list(array.shape)}, {problem}")


def _are_well_formed(buffer: Any, spec: TensorSpec) -> bool:
    try:
        check_strings(buffer, spec)
    except ServingError:
        return False
    return True
