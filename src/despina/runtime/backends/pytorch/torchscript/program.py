"""Loads and runs TorchScript files."""

import importlib
from pathlib import Path
from typing import Any

import torch

from despina.backend import BackendError, Model
from despina.core.log import logger
from despina.runtime.backends.pytorch.eval_mode import set_script_to_eval
from despina.runtime.backends.pytorch.io_mapping import input_types
from despina.runtime.backends.pytorch.options import PyTorchOptions
from despina.runtime.backends.pytorch.program import (
    CPU,
    STRINGS,
    TENSOR,
    TENSORS,
    Argument,
    Program,
    ValueInfo,
    load_error,
)
from despina.runtime.backends.pytorch.torchscript.batch_rows import has_sizes_from_values
from despina.runtime.backends.pytorch.writes import script_state, script_writes


class ScriptProgram(Program):
    """A traced or scripted module, run in evaluation mode. Its schema gives the arguments and the result."""

    def __init__(self, model: Model, options: PyTorchOptions, first: Program | None) -> None:
        path, self.device = model.path, options.device or CPU
        module = _load_script(path, options.device)
        if not module._c._has_method("forward"):
            raise BackendError(f"the module in {path} has no forward method; add one, and save it again")
        if set_script_to_eval(module) and not first:
            logger.info("%s was saved in training mode, and is served in evaluation mode", path.name)
        self._forward = module.forward
        schema, graph = self._forward.schema, self._forward.inlined_graph
        declared = schema.arguments[1:]  # after self
        self._defaults = [each.default_value if each.has_default_value() else None for each in declared]
        types = [str(each.type) for each in declared]
        self.takes_dict = types == ["Dict[str, Tensor]"]
        self._lists_inputs = types == [TENSORS] and len(input_types(model.typed_config)) > 1
        if not (self.takes_dict or self._lists_inputs):
            self.arguments = [_argument_from_schema(each) for each in declared]
        self.result = _describe_result(schema.returns[0].type)
        self.returns_dict_list = "List[Dict[str, Tensor]]" in str(schema.returns[0].type)
        self.selects_strings = STRINGS not in types or has_sizes_from_values(graph, set(), reads_strings=True)
        self.writes, self.stateful = script_writes(graph)
        self.state = script_state(module, graph) if self.stateful else None

    def call(self, values: list[Any]) -> Any:
        if self._lists_inputs:
            return self._forward([value for value in values if value is not None])
        pairs = zip(values, self._defaults, strict=True)
        return self._forward(*[default if value is None else value for value, default in pairs])

    def has_batch_rows(self, position: int | None, masks: set[int]) -> bool | None:
        return False if has_sizes_from_values(self._forward.inlined_graph, masks) else None


def _load_script(path: Path, device: torch.device | None, has_torchvision: bool = False) -> Any:
    """Loads a TorchScript file. If it needs torchvision's operators, imports that package and tries again."""
    try:
        return torch.jit.load(path, map_location=device)  # type: ignore[no-untyped-call, unused-ignore]
    except Exception as error:
        if has_torchvision or "torchvision::" not in str(error):
            raise load_error(path, error, "copy it again, or save it with this version") from None
    # Triton has these operators built in, and detectors use them.
    try:
        importlib.import_module("torchvision")
    except ImportError:
        raise BackendError(f"{path} uses operators of torchvision: pip install torchvision") from None
    return _load_script(path, device, has_torchvision=True)


def _argument_from_schema(declared: Any) -> Argument:
    is_optional = declared.type.kind() == "OptionalType"
    kind = declared.type.getElementType() if is_optional else declared.type
    return Argument((declared.name,), ValueInfo(str(kind)), required=not (is_optional or declared.has_default_value()))


def _describe_result(kind: Any) -> Any:
    """Returns a return type as nested tuples of ValueInfo, or None if a part's length or keys take a run to know."""
    if kind.kind() == "OptionalType":
        return _describe_result(kind.getElementType())
    if kind.kind() == "TupleType":
        parts = tuple(map(_describe_result, kind.elements()))
        return None if None in parts else parts
    is_open = kind.kind() in ("DictType", "AnyType", "UnionType") or (kind.kind() == "ListType" and TENSOR in str(kind))
    return None if is_open and str(kind) != STRINGS else ValueInfo(str(kind))
