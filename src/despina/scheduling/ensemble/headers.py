"""The headers of an ensemble's step requests and responses. Each is made once, from the headers before it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final

from despina.core.errors import Code, ServingError, listing, quote
from despina.core.memo import Memo
from despina.core.parameters import BRANCHING
from despina.core.requests import SEQUENCE_FLAGS, RequestHeader, RequestParameters, ResponseHeader, Scalar
from despina.core.signature import fits, reshaped
from despina.core.tensors import Shape, TensorSpec
from despina.scheduling.ensemble.graph import REQUEST, EnsembleGraph, EnsembleRoute, GraphStep, RouteNode

# By source: the RequestHeader, then each step's ResponseHeader, or None while it has none.
Headers = Sequence[Any]

_BYTES_PER_TENSOR: Final = 64
_LACKS_INPUT: Final = re.compile(r"missing required input|batch-size must be .* has 0$")  # as core/validation.py says
_SKIPPED: Final = ""  # the version in the header that stands for a skipped step's response


class NodeBinding:
    """A node's header, and where each of its buffers comes from, given the headers of the sources before it."""

    __slots__ = ("added_flags", "header", "named_sequences", "picks", "skipped", "writers")

    def __init__(self, header: Any, picks: list[tuple[int, int]], earlier: list[ResponseHeader]) -> None:
        self.header = header  # a step's RequestHeader, or the ResponseHeader of a request that is in no sequence
        self.picks = picks  # for each tensor: its source, and its position among that source's buffers
        self.skipped: ResponseHeader | None = None  # the answer of a step that is not to run; its buffers are empty
        self.writers: dict[str, int] = {}  # of a branching ensemble's outputs
        # The response parameters of an earlier step can change the sequence.
        named = [each.parameters.get("sequence_id") for each in earlier]
        self.named_sequences: list[Any] = [id for id in named if isinstance(id, str) or (type(id) is int and id >= 0)]
        self.added_flags = sum(
            flag for name, flag in SEQUENCE_FLAGS.items() if any(each.parameters.get(name) is True for each in earlier)
        )

    def parameters_for(self, asked: RequestParameters) -> RequestParameters:
        """Returns the parameters of the ensemble's request, with the sequence id and flags that hold here."""
        if not (self.named_sequences or self.added_flags):
            return asked
        sequence = asked.correlation_id
        for named in self.named_sequences:
            if named != asked.correlation_id:
                sequence = named
        return asked.with_sequence(sequence, asked.flags | self.added_flags)


class NodeBinder:
    """Makes and remembers one ensemble's routes and bindings. Callers look in the memos first."""

    def __init__(self, graph: EnsembleGraph, namespace: str) -> None:
        self._namespace = namespace
        self._graph = graph
        self.routes: Memo[tuple[str, ...], EnsembleRoute] = Memo()  # by requested outputs
        self.bindings: Memo[tuple[RouteNode, object], NodeBinding] = Memo()  # by node and `node.pick_upstream(headers)`
        self._in_sequence: Memo[tuple[NodeBinding, int | str, int], ResponseHeader] = Memo()

    def make_route(self, outputs: tuple[str, ...]) -> EnsembleRoute:
        route = self._graph.route(outputs or tuple(self._graph.signature.outputs))
        return self.routes.remember(outputs, route, min(256 * len(route.waits), 8192))

    def make_binding(self, node: RouteNode, headers: Headers) -> NodeBinding:
        """Returns and remembers a node's binding. Raises ServingError if two steps have written one of its tensors."""
        specs, picks, writers = [], [], {}
        for name in node.inputs:
            if found := self._find_input(node, name, headers):
                spec, source, position = found
                specs.append(TensorSpec(name, spec.datatype, self._shape_for(node, name, spec.shape, source)))
                picks.append((source, position))
                if source and not was_skipped(headers[source]):
                    writers[name] = source
        header: RequestHeader | ResponseHeader
        if node.step:
            header = self._step_header(node, node.step, tuple(specs), headers)
        else:
            header = self._response_header(tuple(specs), picks, headers)
        # The key keeps these headers alive.
        earlier: list[ResponseHeader] = [headers[source] for source in node.upstream if source != REQUEST]
        size = sum(len(repr(each.parameters)) for each in earlier) + _BYTES_PER_TENSOR * len(specs)
        binding = NodeBinding(header, picks, earlier)
        if self._graph.is_branching:
            binding.skipped = _skipped_header(node.step, specs) if node.step else None
            binding.writers = writers
        return self.bindings.remember((node, node.pick_upstream(headers)), binding, size)

    def two_writers_error(self, tensor: str, first: int, second: int) -> ServingError:
        graph = self._graph
        problem = f"in ensemble '{graph.signature.model_name}', {graph.steps[first]} and {graph.steps[second]}"
        fix = "only one may run, so leave out an input of the other"
        return ServingError(Code.INTERNAL, f"{problem} have both written the tensor {quote(tensor)}; {fix}")

    def response_header(self, binding: NodeBinding, asked: RequestParameters) -> ResponseHeader:
        """Returns a response's header. As in Triton, it names its sequence, which an outer ensemble then follows."""
        parameters = binding.parameters_for(asked)
        header: ResponseHeader = binding.header
        if parameters.correlation_id == 0 and not parameters.flags:
            return header
        key = binding, parameters.correlation_id, parameters.flags
        return self._in_sequence.get(key) or self._in_sequence.remember(
            key,
            replace(header, parameters=_sequence_parameters(parameters.correlation_id, parameters.flags)),
            len(str(parameters.correlation_id)) + _BYTES_PER_TENSOR * len(header.outputs),
        )

    def step_error(self, step: GraphStep, error: ServingError) -> ServingError:
        """Returns a step's error, reworded with the ensemble's names for the step and its tensors."""
        graph = self._graph
        notes = []
        for name, tensor in step.inputs.items():
            if quote(name) in error.message:
                origin = " or ".join(str(graph.steps.get(source, "the request")) for source, _ in graph.origins[tensor])
                notes.append(f"its input {quote(name)} is the tensor {quote(tensor)}, from {origin}")
        place = f"in ensemble '{graph.signature.model_name}', {step} failed to make {listing(step.outputs.values())}"
        message = f"{place}{''.join(f' [{note}]' for note in notes)}: {error.message}"
        if not graph.is_branching and _LACKS_INPUT.match(error.message):
            message += f'; to skip the step in this case, set the ensemble\'s parameter {BRANCHING} to "true"'
        return ServingError(error.code, message, error.retry_after)

    def _find_input(self, node: RouteNode, name: str, headers: Headers) -> tuple[TensorSpec, int, int] | None:
        """Returns the spec, source and position of a node's input, if it was given or made. Raises ServingError.

        The zero rows of a skipped step count only if no step that ran has written the tensor.
        """
        found = []
        for source, name_there in node.origins[name]:
            specs = headers[source].inputs if source == REQUEST else headers[source].outputs
            for position, spec in enumerate(specs):
                if spec.name == name_there:
                    found.append((self._reshape_input(spec) if source == REQUEST else spec, source, position))
                    break
        if len(found) > 1:
            found = [each for each in found if not was_skipped(headers[each[1]])] or found[:1]
        if len(found) > 1:
            raise self.two_writers_error(node.inputs[name], found[0][1], found[1][1])
        return found[0] if found else None

    def _reshape_input(self, spec: TensorSpec) -> TensorSpec:
        declared = self._graph.signature.inputs[spec.name]
        shape = reshaped(spec.shape, declared.client_shape, declared.model_shape)
        return spec if shape is None else spec._replace(shape=shape)

    def _shape_for(self, node: RouteNode, name: str, shape: Shape, source: int) -> Shape:
        """Returns the shape in which a node gets a tensor from `source`."""
        graph = self._graph
        had_batch = bool((graph.steps[source].signature if source else graph.signature).max_batch_size)
        signature = node.step.signature if node.step else graph.signature
        wanted = signature.inputs[name].client_shape if node.step else signature.outputs[name].model_shape
        if graph.is_branching and shape[:1] == (0,) and len(shape) == len(wanted):
            # A skipped step gives 0 for each size that varies, and the reader may have a fixed size there.
            shape = (0, *(shape[axis] or max(wanted[axis], 0) for axis in range(1, len(shape))))
        shape = _rebatched(shape, had_batch, bool(signature.max_batch_size), wanted)
        outside = None if node.step else reshaped(shape, wanted, signature.outputs[name].client_shape)
        return shape if outside is None else outside

    def _step_header(
        self, node: RouteNode, step: GraphStep, specs: tuple[TensorSpec, ...], headers: Headers
    ) -> RequestHeader:
        asked: RequestHeader = headers[REQUEST]
        reads_request = any(origins[0][0] == REQUEST for origins in node.origins.values())
        return RequestHeader(
            step.signature.model_name,
            step.version,
            specs,
            tuple(step.outputs),
            shares_inputs=node.shares_inputs or (asked.shares_inputs and reads_request),
            namespace=self._namespace,
            step_model=step.model,
        )

    def _response_header(
        self, specs: tuple[TensorSpec, ...], picks: list[tuple[int, int]], headers: Headers
    ) -> ResponseHeader:
        gpus = {
            spec.name: gpu
            for spec, (source, position) in zip(specs, picks, strict=True)
            if source and (gpu := headers[source].gpus.get(headers[source].outputs[position].name))
        }
        signature = self._graph.signature
        return ResponseHeader(signature.model_name, signature.version, specs, _sequence_parameters(0, 0), gpus=gpus)


def was_skipped(header: ResponseHeader) -> bool:
    return header.model_version == _SKIPPED


def branching_would_skip(step: GraphStep, header: RequestHeader) -> bool:
    return _skipped_header(step, header.inputs) is not None


def _skipped_header(step: GraphStep, inputs: Sequence[TensorSpec]) -> ResponseHeader | None:
    """Returns what stands for the response of a branching ensemble's step that is not to run, or None if it is.

    Without an input that it needs, it has no outputs. If it batches and gets zero rows, its outputs have zero rows.
    """
    signature, given = step.signature, {spec.name for spec in inputs}
    outputs: list[TensorSpec] = []
    if given and all(each.optional or name in given for name, each in signature.inputs.items()):
        if not signature.max_batch_size or any(spec.shape[:1] != (0,) for spec in inputs):
            return None
        for name in () if step.decoupled else step.outputs:
            declared = signature.outputs[name]
            outputs.append(TensorSpec(name, declared.datatype, tuple(max(size, 0) for size in declared.client_shape)))
    return ResponseHeader(signature.model_name, _SKIPPED, tuple(outputs), {})


def _rebatched(shape: Shape, had_batch: bool, wants_batch: bool, wanted: Shape) -> Shape:
    """Adds or drops a batch dimension of one, for a tensor between a model that batches and one that does not."""
    if had_batch == wants_batch or fits(shape, wanted):
        return shape
    if wants_batch:
        return (1, *shape) if fits((1, *shape), wanted) else shape
    return shape[1:] if shape[:1] == (1,) else shape


def _sequence_parameters(id: int | str, flags: int) -> dict[str, Scalar]:
    return {"sequence_id": id, **{name: bool(flags & flag) for name, flag in SEQUENCE_FLAGS.items()}}
