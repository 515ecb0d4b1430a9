"""Tells from a TorchScript graph whether the size of a result depends on what the inputs hold."""

from collections.abc import Iterable, Iterator
from typing import Any

from despina.runtime.backends.data_flow import DataFlow
from despina.runtime.backends.pytorch.torchscript.masks import aten_operators, find_non_masks, operator_of
from despina.runtime.backends.pytorch.writes import aliases, script_nodes, script_schema, written_by

_SELECTING = aten_operators("nonzero nonzero_numpy argwhere masked_select _unique _unique2 unique_dim")
_SELECTING |= {"aten::unique_consecutive", "torchvision::nms"}
_MEASURING = aten_operators("size len numel sym_size sym_numel stride") | {"prim::shape"}
_CONSTANT = aten_operators("dim element_size __is__ __isnot__ is_floating_point is_complex is_contiguous")
_CONSTANT |= {f"prim::{name}" for name in ("dtype", "device", "layout", "requires_grad", "isinstance")}
_CONSTANT |= {"aten::_nested_tensor_from_mask_left_aligned"}  # nn.TransformerEncoder only picks its kernels by it
_SHAPED_AS_FIRST_INPUT = aten_operators(
    "index_put index_add index_copy index_fill index_reduce scatter scatter_add scatter_reduce masked_scatter copy "
    "type_as to"
)
# By the position of the list of sizes among their inputs.
_TAKING_SIZES = dict.fromkeys(aten_operators("zeros ones empty full"), 0)
_TAKING_SIZES |= dict.fromkeys(aten_operators("new_zeros new_ones new_empty new_full expand repeat resize"), 1)
_COMPARING = aten_operators("gt ge lt le")
_BROADCASTING = aten_operators("unsqueeze expand repeat view slice to type_as")


def has_sizes_from_values(graph: Any, mask_arguments: set[int], reads_strings: bool = False) -> bool:
    """Returns whether the size of any result of a method's inlined `graph` may depend on its arguments' values.

    `mask_arguments` are the positions of the BOOL and UINT8 tensors. With `reads_strings`, the length of a string
    and the number of its parts count as values too.
    """
    arguments = list(graph.inputs())[1:]
    masks = {at for at, value in enumerate(arguments) if mask_arguments and value.type().kind() == "DictType"}
    masks |= mask_arguments
    non_masks = find_non_masks(graph, [value.unique() for at, value in enumerate(arguments) if at not in masks])
    flow = DataFlow()
    for node in script_nodes(graph):
        kind, inputs, outputs = operator_of(node), _value_ids(node.inputs()), _value_ids(node.outputs())
        if reads_strings and _may_take_strings_apart(node):
            flow.link_values(inputs, outputs)
            flow.link_values_to_sizes(inputs, _value_ids(each for each in node.outputs() if not _is_scalar(each)))
        if kind in _MEASURING:
            flow.link_sizes_to_values(inputs[:1], outputs)
        elif list(node.blocks()):
            _add_control_flow(flow, node)
        elif kind == "prim::TupleUnpack" and (packed := node.inputsAt(0).node()).kind() == "prim::TupleConstruct":
            for source, target in zip(_value_ids(packed.inputs()), outputs, strict=True):
                flow.link_values_and_sizes([source], [target])
        elif kind not in _CONSTANT and not kind.startswith("prim::is_"):
            written = written_by(node)
            flow.link_values(inputs, _value_ids(base for value in written for base in _with_base_values(value)))
            outputs += _value_ids(written)
            flow.link_values(inputs, outputs)
            flow.link_values_and_sizes(inputs[:1] if kind in _SHAPED_AS_FIRST_INPUT else inputs, outputs)
            flow.link_values_to_sizes(_value_ids(_size_deciding_inputs(kind, node, non_masks)), outputs)
    return not flow.sized_by(_value_ids(arguments)).isdisjoint(_value_ids(graph.outputs()))


def _may_take_strings_apart(node: Any) -> bool:
    """Returns whether a node computes something from a string, or runs code that the graph does not show."""
    if node.kind() in ("prim::CallMethod", "prim::CallFunction") or not node.kind().startswith(("aten::", "prim::")):
        return True
    is_computed = node.kind().startswith("aten::") and not written_by(node)
    return is_computed and any(each.type().kind() == "StringType" for each in node.inputs())


def _is_scalar(value: Any) -> bool:
    return value.type().kind() in ("BoolType", "IntType", "FloatType", "StringType")


def _add_control_flow(flow: DataFlow, node: Any) -> None:
    """Adds an If or a Loop to `flow`: its condition decides the values and sizes of what it returns and writes."""
    for source, target in aliases(node, []):
        flow.link_values_and_sizes([source.unique()], [target.unique()])
    blocks, conditions, results = list(node.blocks()), list(node.inputs())[:2], list(node.outputs())
    if node.kind() == "prim::Loop":
        conditions.append(next(blocks[0].outputs()))
    elif node.kind() == "prim::If":  # a branch that raises gives nothing
        given = zip(results, *(block.outputs() for block in blocks), strict=True)
        results = [each for each, *both in given if all(v.node().kind() != "prim::Uninitialized" for v in both)]
    inner = [each for block in blocks for each in script_nodes(block)]
    written = [base for each in inner for value in written_by(each) for base in _with_base_values(value)]
    containers = [value for value in written if value.type().kind() in ("ListType", "DictType")]
    sized = [value for value in results if value.type().kind() not in ("BoolType", "IntType", "FloatType")]
    flow.link_values(_value_ids(conditions), _value_ids(results + written))
    flow.link_values_to_sizes(_value_ids(conditions), _value_ids(sized + containers))


def _size_deciding_inputs(kind: str, node: Any, non_masks: set[int]) -> list[Any]:
    """Returns the inputs whose values decide how many rows the result has."""
    inputs = list(node.inputs())
    if kind in _SELECTING or (kind == "aten::where" and len(inputs) == 1):
        return inputs
    if kind == "aten::index":
        return [index for index in _list_items(inputs[1]) if index.unique() not in non_masks]
    if kind == "aten::slice" and inputs[0].type().kind() == "ListType":
        return inputs[1:]
    if kind in ("aten::slice", "aten::narrow") and len(inputs) > 3 and inputs[1].toIValue() == 0:
        return inputs[2:]
    if kind == "aten::repeat_interleave" or (kind == "aten::topk" and (inputs[2].toIValue() or 0) <= 0):
        return inputs[1:2]
    if kind in _TAKING_SIZES:
        return _list_items(inputs[_TAKING_SIZES[kind]])[:1]
    if kind == "aten::arange" and not _is_only_compared(node.output()):
        return inputs
    return []


def _is_only_compared(value: Any) -> bool:
    """Returns whether a range only makes a mask of padding, as in `arange(longest) < lengths[:, None]`."""
    return all(
        use.user.kind() in _COMPARING or (use.user.kind() in _BROADCASTING and _is_only_compared(use.user.output()))
        for use in value.uses()
    )


def _with_base_values(value: Any) -> Iterator[Any]:
    """Yields the value, and those that it is a view or an item of."""
    yield value
    while (schema := script_schema(value.node())) and schema.arguments and schema.arguments[0].alias_info:
        yield (value := value.node().inputsAt(0))


def _list_items(value: Any) -> list[Any]:
    """Returns the items of a list, or the list itself if the graph does not show them."""
    return list(value.node().inputs()) if value.node().kind() == "prim::ListConstruct" else [value]


def _value_ids(values: Iterable[Any]) -> list[int]:
    return [value.unique() for value in values]
