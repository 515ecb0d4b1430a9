"""For backends that run whole tensors: joins a batch's inputs, and splits the outputs again."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from despina.core import datatypes
from despina.core.buffers import LARGE_BYTES, Buffer
from despina.core.config import BatchInput, ModelConfig
from despina.core.datatypes import ElementType
from despina.core.errors import Code, ServingError, invalid, quote
from despina.core.ipc.headers import WorkHeader
from despina.core.requests import NO_PARAMETERS
from despina.core.tensors import NUMPY_TYPES, Array, Shape, TensorSpec, unpack_strings
from despina.runtime.backend import Batch, NamedArray, Outcome, WorkerRequest, to_array
from despina.runtime.execution.rows import OutputRows
from despina.runtime.execution.uniform import UniformBatchOutputs
from despina.runtime.failures import report_exception
from despina.runtime.gpu import driver
from despina.runtime.gpu.arrays import GpuArray

# Takes the inputs by name, and the names of the outputs to make.
Run = Callable[[dict[str, Any], list[str]], Sequence[NamedArray]]


class StackedInstance:
    """An InstanceRunner that stacks a batch's inputs, runs the model once, and splits the outputs by request."""

    needs_own_thread = False

    def __init__(
        self, config: ModelConfig, run: Run, close: Callable[[], None], keeps_outputs: bool, takes_gpu_inputs: bool
    ) -> None:
        self.hooks: Mapping[str, Callable[..., object]] = {}
        self.close = close
        self.keeps_outputs = keeps_outputs
        self.takes_gpu_inputs = takes_gpu_inputs
        # A batch of sequences is never rerun in halves: a sequence would change its row, or take its step twice.
        self.may_run_again = not config.has_sequences
        self.takes_only_utf8 = False
        self._config = config
        self.run = run
        self._has_batch_dim = config.max_batch_size > 0
        self._ragged = {tensor.name for tensor in config.input if tensor.allow_ragged_batch}
        self._batch_inputs = config.batch_input
        self._scatter_sources = {name: out.source_input[0] for out in config.batch_output for name in out.target_name}
        self.rows = OutputRows(self._scatter_sources)
        self._output_dims = {tensor.name: tensor.model_dims for tensor in config.output}

    def execute(self, batch: Batch) -> Sequence[Outcome]:
        requests = batch.requests
        if self.may_run_again or len(requests) == 1:
            return self._execute(batch, requests)
        # This batch gets one run, so whatever is known to fail it has to be left out first.
        # A filler takes its place, so that the other sequences keep their rows.
        errors = [_find_string_error(request, self.takes_only_utf8) for request in requests]
        if not any(errors):
            return self._execute(batch, requests)
        rest = [_make_filler(each, self._config) if bad else each for each, bad in zip(requests, errors, strict=True)]
        return [error or outcome for error, outcome in zip(errors, self._execute(batch, rest), strict=True)]

    def execute_alone(self, batch: Batch, request: WorkerRequest) -> Outcome:
        """Runs one request of a batch alone. The next run cannot overwrite its outputs."""
        if not request.header.outputs and not request.parameters.correlation_id:  # a filler among sequences
            return (), None
        return self._copy_if_reused(self._execute(batch, [request]))[0]

    def _execute(self, batch: Batch, requests: list[WorkerRequest]) -> Sequence[Outcome]:
        """Runs requests together, and one by one if an output cannot be split. A failure is isolated by bisection."""
        try:
            outcomes = self._run_together(batch, requests)
        except Exception as error:
            if len(requests) == 1:
                return [report_exception(error, f"model '{self._config.name}' failed")]
            if not self.may_run_again or driver.sticky_error():
                raise  # it may quote any of the requests, so the caller decides what they are told
        else:
            return outcomes or [self.execute_alone(batch, request) for request in requests]
        # One request's values, such as an index out of range, must not fail the others: find it by halving.
        middle = len(requests) // 2
        first_half = self._copy_if_reused(self._execute(batch, requests[:middle]))
        return [*first_half, *self._execute(batch, requests[middle:])]

    def _run_together(self, batch: Batch, requests: list[WorkerRequest]) -> Sequence[Outcome] | None:
        """Runs requests as one stacked batch. Returns None if an output cannot be split among them."""
        headers = {request.header for request in requests}
        wanted = sorted({name for header in headers for name in header.outputs})
        is_shared = len(requests) > 1
        if is_shared and self.may_run_again and not self.rows.may_split(wanted):
            return None
        inputs = self._stack_inputs(requests, are_alike=len(headers) == 1)
        batch.mark_model_start()
        outputs = self.run(inputs, wanted)
        batch.mark_model_end()
        has_wrong_rows = self._has_batch_dim and self.rows.find_wrong_rows(
            outputs, sum([request.header.rows for request in requests])
        )
        if not is_shared:
            return self._split_outputs(outputs, requests)
        if has_wrong_rows or not self.rows.may_split(wanted):
            if self.may_run_again:
                return None
            raise ServingError(
                Code.INTERNAL,
                f"model '{self._config.name}' has an output whose rows are not those of the batch, as the log says, "
                "and keeps state, so its sequences cannot share a batch; set max_batch_size: 1",
            )
        are_uniform = len(headers) == 1 and not self._scatter_sources
        uniform = UniformBatchOutputs.try_wrap(outputs, requests) if are_uniform else None
        outcomes: Sequence[Outcome] = uniform or self._split_outputs(outputs, requests)
        # A model that takes a batch_input was written for whole batches, and is believed.
        if self.may_run_again and not self._batch_inputs and self.rows.needs_check(wanted):
            outcomes, shapes = self._copy_if_reused(outcomes), {name: array.shape for name, _, array in outputs}
            return outcomes if self._verify_rows(requests, wanted, shapes) else None
        return outcomes

    def _verify_rows(self, requests: list[WorkerRequest], wanted: list[str], shapes: dict[str, Shape]) -> bool:
        """Verifies, by running requests alone, that each yields its own rows of the batch's outputs, of `shapes`.

        The total alone proves nothing: two detections and none also add up to the rows of two requests.
        """
        for request in requests[:-1][: self.rows.checks_left]:  # the last one has the rows that remain
            self.rows.checks_left -= 1
            with contextlib.suppress(Exception):  # a model may refuse so small a batch
                alone = self.run(self._stack_inputs([request], are_alike=True), wanted)
                if self.rows.find_wrong_rows(alone, request.header.rows) or self.rows.row_shapes_differ(alone, shapes):
                    return False
        return True

    def _copy_if_reused(self, outcomes: Sequence[Outcome]) -> Sequence[Outcome]:
        """Returns the outcomes with their arrays copied, if the next run could overwrite them."""
        if not self.keeps_outputs:
            return outcomes
        return [
            ([(name, kind, array.copy()) for name, kind, array in each[0]], None) if type(each) is tuple else each
            for each in outcomes
        ]

    def _stack_inputs(self, requests: list[WorkerRequest], are_alike: bool) -> dict[str, Array]:
        """Returns the model's inputs by name: those of the requests joined, and those that `batch_input` asks for."""
        first, only = requests[0].header, requests[0].inputs
        if len(requests) == 1 and not (self._ragged or self._batch_inputs):
            return {spec.name: to_array(spec, only[at]) for at, spec in enumerate(first.inputs)}
        if are_alike:
            columns = zip(*[request.inputs for request in requests], strict=True)
            pieces = {spec.name: ([spec] * len(each), each) for spec, each in zip(first.inputs, columns, strict=True)}
        else:
            by_name = [
                {spec.name: (spec, buffer) for spec, buffer in zip(request.header.inputs, request.inputs, strict=True)}
                for request in requests
            ]
            pieces = {
                name: ([inputs[name][0] for inputs in by_name], tuple(inputs[name][1] for inputs in by_name))
                for name in by_name[0]
            }
        inputs = {name: self._concatenate(specs, buffers) for name, (specs, buffers) in pieces.items()}
        for entry in self._batch_inputs:
            array = _make_batch_input(entry, _input_shapes(requests, entry.source_input[0]), self._has_batch_dim)
            inputs.update(dict.fromkeys(entry.target_name, array))
        return inputs

    def _concatenate(self, specs: list[TensorSpec], buffers: Sequence[Buffer]) -> Array:
        name, datatype, shape = specs[0]
        if name in self._ragged:
            shape = (sum(spec.element_count for spec in specs),)
        elif self._has_batch_dim:
            shape = (sum([spec.shape[0] for spec in specs]), *shape[1:])
        if len(specs) == 1:
            alone: Array = to_array(specs[0], buffers[0])
            return alone.reshape(shape)
        if datatype is not datatypes.BYTES and len(buffers[0]) < LARGE_BYTES:
            return np.frombuffer(b"".join(buffers), NUMPY_TYPES[datatype]).reshape(shape)
        return np.concatenate(list(map(to_array, specs, buffers)), axis=None).reshape(shape)

    def _split_outputs(self, outputs: Sequence[NamedArray], requests: list[WorkerRequest]) -> list[Outcome]:
        outputs = [output if output[2].ndim else self._reshape_scalar(*output) for output in outputs]
        if not self._has_batch_dim or (len(requests) == 1 and not self._scatter_sources):
            return [(outputs, None)]
        bounds = [0, *itertools.accumulate([request.header.rows for request in requests])]
        columns = []
        for name, datatype, array in outputs:
            if type(array) is GpuArray and len(requests) > 1:  # one copy for all
                array = GpuArray.from_host(array.to_host(), array.device)
            if name in self._scatter_sources:
                columns.append(self._scatter(name, datatype, array, requests))
            elif len(requests) == 1:
                columns.append([(name, datatype, array)])
            else:
                columns.append([(name, datatype, array[start:end]) for start, end in itertools.pairwise(bounds)])
        return [(row, None) for row in zip(*columns, strict=True)] if columns else [((), None)] * len(requests)

    def _reshape_scalar(self, name: str, datatype: ElementType, array: Array) -> NamedArray:
        """Reshapes a scalar output into one element, with the rank that the config gives it."""
        return name, datatype, array.reshape([1] * (self._has_batch_dim + len(self._output_dims.get(name, ()))))

    def _scatter(
        self, name: str, datatype: ElementType, array: Array, requests: list[WorkerRequest]
    ) -> list[NamedArray]:
        """Splits an output as `batch_output` says: each piece's variable dimensions are those of the source input."""
        source = self._scatter_sources[name]
        shapes = [
            (given[0], *(size if size >= 0 else given[1 + axis] for axis, size in enumerate(self._output_dims[name])))
            for given in _input_shapes(requests, source)
        ]
        bounds = [0, *itertools.accumulate(map(math.prod, shapes))]
        if (size := math.prod(array.shape)) != bounds[-1]:
            raise ServingError(
                Code.INTERNAL,
                f"output '{name}' has {size} elements, but batch_output expects {bounds[-1]} "
                f"from the shape of input '{source}'",
            )
        pieces = [array.reshape(-1)[start:end] for start, end in itertools.pairwise(bounds)]
        return [(name, datatype, piece.reshape(shape)) for piece, shape in zip(pieces, shapes, strict=True)]


def _find_string_error(request: WorkerRequest, must_be_utf8: bool) -> ServingError | None:
    """Returns the error for a request whose BYTES inputs are malformed, or None."""
    for spec, buffer in zip(request.header.inputs, request.inputs, strict=True):
        if spec.datatype is datatypes.BYTES:
            try:
                elements = unpack_strings(buffer, spec)
                for element in elements if must_be_utf8 else ():
                    element.decode()
            except ServingError as error:
                return error.detached()
            except UnicodeDecodeError as error:
                return invalid(f"input {quote(spec.name)} must be UTF-8 for this model: {error}")
    return None


def _make_filler(request: WorkerRequest, config: ModelConfig) -> WorkerRequest:
    """Returns a filler to take a request's row, as the sequence batcher makes them: zeros, and every control false."""
    false = {entry.name: values[0] for entry in config.control_inputs if (values := entry.control[0].false_true)}
    inputs = [
        np.array(false[spec.name], NUMPY_TYPES[spec.datatype]).tobytes()
        if spec.name in false
        else bytes(spec.element_count * (spec.datatype.size or 4))  # an empty string is its length, in 4 bytes
        for spec in request.header.inputs
    ]
    header = WorkHeader(request.header.inputs, set(), request.header.rows, shares_inputs=False)
    return WorkerRequest(header, b"", NO_PARAMETERS, inputs)


def _input_shapes(requests: list[WorkerRequest], name: str) -> list[Shape]:
    shapes = [spec.shape for request in requests for spec in request.header.inputs if spec.name == name]
    if len(shapes) != len(requests):
        raise invalid(f"input '{name}' is needed: batch_input or batch_output is made from it")
    return shapes


def _make_batch_input(entry: BatchInput, shapes: list[Shape], batches: bool) -> Array:
    """Returns the `batch_input` tensor that tells a model where the requests lie in a ragged input."""
    dtype = NUMPY_TYPES[datatypes.BY_CONFIG_NAME[entry.data_type]]
    counts = [math.prod(shape) for shape in shapes]
    kind = entry.kind
    if kind == "BATCH_ELEMENT_COUNT":
        return np.array(counts, dtype)
    if kind == "BATCH_ACCUMULATED_ELEMENT_COUNT":
        return np.cumsum(counts).astype(dtype)
    if kind == "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO":
        return np.cumsum([0, *counts]).astype(dtype)
    if kind == "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE":
        return np.zeros(max(counts), dtype)
    item_shapes = np.array([shape[1:] for shape in shapes for _ in range(shape[0])] if batches else shapes, dtype)
    return item_shapes.ravel() if kind == "BATCH_ITEM_SHAPE_FLATTEN" else item_shapes
