"""Finds a graph's inputs and outputs, under the names that its config has for them."""

from dataclasses import dataclass
from typing import Any

from despina.backend import TensorInfo
from despina.core import datatypes
from despina.core.config import ModelConfig
from despina.runtime.backends.data_flow import reachable

_DATATYPES = {each.numpy_name: each.name for each in datatypes.ALL if each not in (datatypes.BF16, datatypes.BYTES)}
_DATATYPES |= {"string": "BYTES", "bfloat16": "BF16"}
_WITH_DEFAULT = "PlaceholderWithDefault"
# Nothing reads these either, but they are left over from building or saving the graph.
_NO_RESULTS = ("Const", "Placeholder", _WITH_DEFAULT, "Assign", "ReadVariableOp", "VarIsInitializedOp", "Switch")


@dataclass(frozen=True)
class Port:
    """An input or output: how it is described to the server, and its `tf.Tensor` if it is a plain one."""

    info: TensorInfo
    tensor: Any

    @property
    def is_servable(self) -> bool:
        return self.info.datatype in datatypes.BY_NAME


Ports = dict[str, Port]


def declared_names(config: ModelConfig) -> tuple[list[str], list[str]]:
    """Returns the names of all that the config feeds, and of all that it fetches."""
    inputs = [each.name for each in config.input] + [each.name for each in config.control_inputs]
    inputs += [name for entry in config.batch_input for name in entry.target_name]
    inputs += [state.input_name for state in config.states]
    return inputs, [*(each.name for each in config.output), *(state.output_name for state in config.states)]


def signature_ports(graph: Any, signature: Any, config: ModelConfig) -> tuple[Ports, Ports]:
    """Returns a SavedModel's inputs and outputs. The config may use a signature's keys, or the tensors' own names."""
    inputs: Ports = {}
    outputs: Ports = {}
    sides = zip((inputs, outputs), (signature.inputs, signature.outputs), declared_names(config), strict=True)
    for ports, entries, declared in sides:
        for key, entry in sorted(entries.items()):
            if not entry.name:
                ports[key] = Port(TensorInfo(key, "a sparse or ragged tensor", None), None)
                continue
            tensor = _find_tensor(graph, entry.name)
            spellings = {key.removesuffix(":0"), entry.name.removesuffix(":0")}
            aliases = (each for each in declared if each not in entries and each.removesuffix(":0") in spellings)
            name = key if key in declared else next(aliases, key)
            shape = None if entry.tensor_shape.unknown_rank else [each.size for each in entry.tensor_shape.dim]
            # Without declared inputs, auto-complete has to list them all.
            optional = ports is inputs and tensor.op.type == _WITH_DEFAULT and bool(config.input)
            ports[name] = Port(TensorInfo(name, _datatype_of(tensor), shape, optional), tensor)
    return inputs, outputs


def graph_def_ports(graph: Any, config: ModelConfig) -> tuple[Ports, Ports]:
    """Returns a GraphDef's inputs and outputs: those that the config names, and the placeholders that these need.

    If it names no outputs, or a wrong one, the tensors that nothing reads are added.
    """
    fed, fetched = declared_names(config)
    inputs, outputs = _declared_ports(graph, fed), _declared_ports(graph, fetched)
    operations = graph.get_operations()
    if not config.output or outputs.keys() != set(fetched):
        read = {each.op for op in operations for each in op.inputs}
        read |= {each for op in operations for each in op.control_inputs}
        ends = [op for op in operations if len(op.outputs) == 1 and op not in read and op.type not in _NO_RESULTS]
        outputs = {op.name: _port(op.name, op.outputs[0]) for op in ends} | outputs
    given = {port.tensor.op for port in inputs.values()}
    sources = {op: [*(each.op for each in op.inputs), *op.control_inputs] for op in operations if op not in given}
    needed = reachable([port.tensor.op for port in outputs.values()], sources) - given
    inputs |= {op.name: _port(op.name, op.outputs[0]) for op in operations if op.type == "Placeholder" and op in needed}
    return inputs, outputs


def _declared_ports(graph: Any, names: list[str]) -> Ports:
    """Returns the tensors with these names. As in Triton, their shapes are the config's, whatever the graph says."""
    tensors = {name: _find_tensor(graph, name) for name in names}
    return {
        name: Port(TensorInfo(name, _datatype_of(tensor), None, tensor.op.type == _WITH_DEFAULT), tensor)
        for name, tensor in tensors.items()
        if tensor is not None
    }


def _port(name: str, tensor: Any) -> Port:
    shape = None if tensor.shape.rank is None else [-1 if size is None else size for size in tensor.shape.as_list()]
    return Port(TensorInfo(name, _datatype_of(tensor), shape), tensor)


def _find_tensor(graph: Any, name: str) -> Any:
    """Returns the tensor of that name, or None. An operation's name stands for its first output."""
    try:
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    except (KeyError, ValueError):
        return None


def _datatype_of(tensor: Any) -> str:
    name: str = tensor.dtype.base_dtype.name
    return _DATATYPES.get(name, name)
