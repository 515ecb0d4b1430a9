"""Finds the tensors whose number of rows may depend on the inputs' values, and so need not be the batch's.

A signature writes -1 for the batch and for a number of detections alike. Padding to the batch's longest item counts
too, since all that is computed from it depends on the other requests.
"""

import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from despina.runtime.backends.data_flow import DataFlow
from despina.runtime.backends.tensorflow.nodes import DECIDE, Node

_ALL, _FIRST, _SECOND, _THIRD, _LATER = slice(None), slice(1), slice(1, 2), slice(2, 3), slice(1, None)
# For the operations that match, the inputs whose values decide the size of the outputs.
_DECIDING = {
    rf"{DECIDE}|Where|Unique.*|ListDiff|NonMaxSuppression.*|Range|RaggedRange|LinSpace|TensorListConcat.*": _ALL,
    r"Decode(Jpeg|Png|Gif|Bmp|Image|Wav|AndCropJpeg)|StringSplit.*|Unicode(Decode|Split).*|StringNGrams": _ALL,
    r"CTC.*Decoder|Parse.*Example.*|.*SetOperation|Sparse(FillEmptyRows|Slice|Cross.*)|RaggedGather|.*PyFunc.*": _ALL,
    r"Fill|Empty|Random.*|StatelessRandom.*|TruncatedNormal|TensorArrayV3": _FIRST,
    r"Reshape|BroadcastTo|Tile|Pad|PadV2|MirrorPad|SplitV|TopKV2|Switch|RefSwitch|DynamicPartition": _SECOND,
    r"Segment(Sum|Mean|Prod|Min|Max)|(Dense)?Bincount|TensorListReserve|OneHot": _SECOND,
    r"SparseToDense": slice(2),  # its indices too: its shape may be a parser's, with the length of the longest row
    r"UnsortedSegment.*|SparseSegment(Sum|Mean|SqrtN)|ScatterNd|SparseTensorDenseMatMul": _THIRD,
    r"Slice|StridedSlice": _LATER,
}
_PATTERNS = [(re.compile(pattern), inputs) for pattern, inputs in _DECIDING.items()]
_SIZES = ("Shape", "ShapeN", "Size", "Rank")
_SHAPED_AS_FIRST_INPUT = re.compile(r"TensorScatter.*|TensorListSetItem|TensorStridedSliceUpdate")
_SHAPED_BY_VALUES_ALONE = re.compile(r"SparseToDense|UnsortedSegment.*|ScatterNd|SparseTensorDenseMatMul")
# Beside their sparse results, parsers give these, which have the rows of their input, or say how many that is.
_PARSERS = re.compile(r"StringSplit.*|Parse.*Example.*")
_DENSE, _DENSE_SHAPES = ("dense_values", "ragged_row_splits"), ("shape", "sparse_shapes")
_DT_INT32 = 3  # in TensorFlow's DataType


def sized_by_values(nodes: Sequence[Node], inputs: Iterable[Hashable]) -> set[Hashable]:
    """Returns the tensors whose size may depend on the values of `inputs`. It errs on the side of more."""
    flow = DataFlow()
    constants = {node.outputs[0]: node for node in nodes if node.op == "Const"}
    for node in nodes:
        _add_node(flow, node)
        if node.op == "RaggedTensorToTensor" and not _fixes_row_size(constants.get(node.inputs[0])):
            flow.link_values_to_sizes([node.inputs[0], *node.inputs[3:]], node.outputs)
    return flow.sized_by(inputs)


def _add_node(flow: DataFlow, node: Node) -> None:
    op, inputs, outputs = node.op, node.inputs, node.outputs
    if op in _SIZES:
        flow.link_sizes_to_values(inputs, outputs)
        return
    if _PARSERS.fullmatch(op):
        named = list(zip(node.arguments, outputs, strict=True))
        flow.link_sizes_to_values(inputs, [each for name, each in named if name in _DENSE_SHAPES])
        flow.link_values_and_sizes(inputs, [each for name, each in named if name in _DENSE])
        outputs = [each for name, each in named if name not in (*_DENSE, *_DENSE_SHAPES)]
    if op != DECIDE:
        flow.link_values(inputs, outputs)
    if op == "RaggedTensorToTensor":  # its outermost partition is the number of rows, or has an element for each
        is_count = node.attributes["row_partition_types"].list.s[0] == b"FIRST_DIM_SIZE"
        (flow.link_values_to_sizes if is_count else flow.link_values_and_sizes)(inputs[3:4], outputs)
    elif _SHAPED_AS_FIRST_INPUT.fullmatch(op):
        flow.link_values_and_sizes(inputs[:1], outputs)
    elif not (op == DECIDE or _SHAPED_BY_VALUES_ALONE.fullmatch(op)):
        flow.link_values_and_sizes(inputs, outputs)
    deciding = next((which for pattern, which in _PATTERNS if pattern.fullmatch(op)), None)
    if deciding and not (op == "StridedSlice" and _keeps_first_axis(node)):
        flow.link_values_to_sizes(inputs[deciding], outputs)


def _fixes_row_size(constant: Node | None) -> bool:
    """Returns whether a shape is a constant that gives every size after the first."""
    if constant is None:
        return False
    tensor = constant.attributes["value"].tensor
    sizes = np.frombuffer(tensor.tensor_content, np.int32 if tensor.dtype == _DT_INT32 else np.int64)
    return len(sizes) > 1 and bool(sizes[1:].min() >= 0)


def _keeps_first_axis(node: Node) -> bool:
    """Returns whether a StridedSlice starts as x[:, ...] does."""

    def is_set(mask: str) -> bool:
        return mask in node.attributes and bool(node.attributes[mask].i & 1)

    return is_set("begin_mask") and is_set("end_mask")
