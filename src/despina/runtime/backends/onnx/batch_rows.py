"""Tells from an ONNX graph which outputs have one row for each row of the batch.

The names of the dimensions are not enough: exporters leave them out, invent new ones, or call detections "batch".
"""

from collections.abc import Collection, Hashable, Sequence
from typing import Any

from despina.runtime.backends.data_flow import DataFlow
from despina.runtime.backends.onnx.nodes import OnnxGraph

_KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
# Operators that select elements by value, each with the slice of its inputs that decides how many.
_SELECTING = {"Compress": slice(1, 2), **dict.fromkeys(("NonZero", "Unique", "NonMaxSuppression"), slice(None))}
# Operators that take sizes as inputs, though mostly for another axis than the first.
_RESIZING = {
    **dict.fromkeys(("Range", "ConstantOfShape", "If", "Loop"), slice(None)),
    **dict.fromkeys(("Slice", "TopK", "Reshape", "Expand", "Tile", "Split", "Resize", "Upsample"), slice(1, None)),
    **dict.fromkeys(("Pad", "OneHot", "SplitToSequence", "CenterCropPad"), slice(1, 2)),
}
_SHAPED_AS_FIRST_INPUT = ("ScatterND", "ScatterElements", "Scatter", "CastLike")


def find_batch_rows(
    graph: OnnxGraph | None, inputs: Sequence[Any], outputs: Sequence[Any], generated: Collection[str]
) -> dict[str, bool | None]:
    """Returns for each output whether it has one row for each row of the batch, or None where that cannot be told.

    `inputs` and `outputs` are a session's. `generated` are the inputs that batch_input makes from shapes.
    """
    given = [node.name for node in inputs if node.name not in generated]
    selected: set[Hashable] = set()
    resized: set[Hashable] = {node.name for node in outputs}
    if graph:
        selected, resized = (_build_data_flow(graph, resizing).sized_by(given) for resizing in (False, True))
    batch_names = {size for node in inputs for size in node.shape[:1] if isinstance(size, str)}
    other_names = {size for node in inputs for size in node.shape[1:] if isinstance(size, str)}
    # Some exporters give every dimension one name, such as "?". With batch_input, a first dimension may be anything.
    only_batch = set() if generated else {each for each in batch_names - other_names if each.isidentifier()}

    def has_batch_rows(name: str, first: object = None, *later: object) -> bool | None:
        if name in selected or not only_batch.isdisjoint(later):
            return False
        if first in batch_names:
            is_plain = first not in other_names and all(isinstance(size, int) or size in other_names for size in later)
            return True if is_plain and name not in resized else None
        return False if first in other_names or (graph and name in resized) else None

    return {node.name: has_batch_rows(node.name, *node.shape) for node in outputs}


def _build_data_flow(graph: OnnxGraph, resizing: bool) -> DataFlow:
    """Returns the graph's data flow. With `resizing`, operators that take sizes as inputs decide sizes too."""
    flow = DataFlow()
    _add_graph_to_flow(flow, graph, None, resizing)
    return flow


def _add_graph_to_flow(flow: DataFlow, graph: OnnxGraph, outer: dict[str, Hashable] | None, resizing: bool) -> Any:
    """Adds a graph's operators to `flow`, and returns the keys that stand there for its inputs and outputs."""
    own = [*graph.inputs, *(name for node in graph.nodes for name in node.outputs)]
    # Only the top graph, which has no `outer` keys, goes by names, since subgraphs may reuse them.
    keys = (outer or {}) | {name: name if outer is None else object() for name in own if name}

    def find(names: list[str]) -> list[Hashable]:
        return [keys.get(name) or object() for name in names]  # a weight, or an input that is left out

    for node in graph.nodes:
        inputs, outputs = find(node.inputs), find(node.outputs)
        if node.operator in ("Shape", "Size"):
            flow.link_sizes_to_values(inputs, outputs)
            continue
        flow.link_values(inputs, outputs)
        if not node.bodies:
            flow.link_values_and_sizes(inputs[:1] if node.operator in _SHAPED_AS_FIRST_INPUT else inputs, outputs)
        for body in node.bodies:
            takes, gives = _add_graph_to_flow(flow, body, keys, resizing)
            # A Loop's body gives its condition first.
            pairs = [*zip(inputs, takes, strict=False), *zip(gives[::-1], outputs[::-1], strict=False)]
            if node.operator == "Loop":
                pairs += zip(gives, takes[1:], strict=False)
                inputs = [*inputs[:2], gives[0]]  # these decide how often it runs
            for source, target in pairs:
                flow.link_values_and_sizes([source], [target])
        if node.operator in _SELECTING:
            flow.link_values_to_sizes(inputs[_SELECTING[node.operator]], outputs)
        elif resizing and node.operator in _RESIZING:
            flow.link_values_to_sizes(inputs[_RESIZING[node.operator]], outputs)
        elif resizing and node.domain not in _KNOWN_DOMAINS and not node.bodies:
            flow.link_values_to_sizes(inputs, outputs)
    return find(graph.inputs), find(graph.outputs)
