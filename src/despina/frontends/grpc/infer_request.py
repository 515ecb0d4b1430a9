"""Reads a ModelInferRequest."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from despina.core import datatypes
from despina.core.buffers import Buffer
from despina.core.errors import invalid, listing
from despina.core.limits import MAX_DESCRIPTION_BYTES, MAX_MESSAGE_BYTES
from despina.core.memo import Memo
from despina.core.requests import RequestHeader, refuse_shared_memory, request_header
from despina.core.tensors import NUMPY_TYPES, TensorSpec, input_spec, pack_strings
from despina.frontends.grpc.calls import description_too_large, parse

_REQUEST = "inference.ModelInferRequest"

# The field of InferTensorContents for each datatype that has one, and the type of its elements.
_TYPED_FIELDS = {
    datatypes.BOOL: ("bool_contents", "bool"),
    **dict.fromkeys((datatypes.INT8, datatypes.INT16, datatypes.INT32), ("int_contents", "int32")),
    datatypes.INT64: ("int64_contents", "int64"),
    **dict.fromkeys((datatypes.UINT8, datatypes.UINT16, datatypes.UINT32), ("uint_contents", "uint32")),
    datatypes.UINT64: ("uint64_contents", "uint64"),
    datatypes.FP32: ("fp32_contents", "float32"),
    datatypes.FP64: ("fp64_contents", "float64"),
    datatypes.BYTES: ("bytes_contents", "object"),
}


class MessageReader:
    """Takes the parts that `split_infer_request` gives."""

    def __init__(self) -> None:
        self._headers: Memo[bytes, RequestHeader] = Memo()

    def read_raw(self, description: bytes, contents: list[Buffer]) -> RequestHeader:
        header = self._headers.get(description)
        if header is None:
            message = parse(_REQUEST, description)
            for tensor in message.inputs:
                if tensor.contents.ListFields():
                    raise invalid(f"input {_spec(tensor)} has contents beside raw_input_contents; use only one of them")
            header = self._headers.remember(description, _make_header(message), len(description))
        if len(contents) != len(header.inputs):
            raise invalid(
                f"raw_input_contents must have one entry for each input ({listing(s.name for s in header.inputs)}), "
                f"got {len(contents)}"
            )
        return header

    def read_typed(self, data: bytes) -> tuple[RequestHeader, list[Buffer]]:
        message = parse(_REQUEST, data, limit=MAX_MESSAGE_BYTES)
        buffers: list[Buffer] = []
        for tensor in message.inputs:
            buffers.append(_pack_contents(_spec(tensor), tensor.contents))
            tensor.ClearField("contents")
        description = message.SerializeToString()
        if len(description) > MAX_DESCRIPTION_BYTES:
            raise description_too_large(len(description))
        return self.read_raw(description, buffers), buffers


def _spec(tensor: Any) -> TensorSpec:
    spec = input_spec(tensor.name, tensor.datatype, tensor.shape)
    refuse_shared_memory("input", spec.name, tensor.parameters)
    return spec


def _make_header(message: Any) -> RequestHeader:
    inputs = [_spec(tensor) for tensor in message.inputs]
    outputs = [(output.name, _values(output.parameters)) for output in message.outputs]
    return request_header(message.model_name, message.model_version, inputs, outputs, _values(message.parameters))


def _values(parameters: Mapping[str, Any]) -> dict[str, object]:
    kinds = {name: parameters[name].WhichOneof("parameter_choice") for name in sorted(parameters)}
    return {name: kind and getattr(parameters[name], kind) for name, kind in kinds.items()}


def _pack_contents(spec: TensorSpec, contents: Any) -> bytes:
    if spec.datatype not in _TYPED_FIELDS:
        if not spec.element_count:
            return b""
        raise invalid(f"input {spec} must be sent in raw_input_contents: no field of contents holds {spec.datatype}")
    field, element_type = _TYPED_FIELDS[spec.datatype]
    values = getattr(contents, field)
    if others := [descriptor.name for descriptor, _ in contents.ListFields() if descriptor.name != field]:
        raise invalid(f"input {spec} must be sent in {field}, got {listing(others)}")
    if len(values) != spec.element_count:
        raise invalid(f"input {spec} must have {spec.element_count} elements in {field}, got {len(values)}")
    if spec.datatype is datatypes.BYTES:
        return pack_strings(values)
    wide = np.fromiter(values, element_type, len(values))
    narrow = wide.astype(NUMPY_TYPES[spec.datatype], copy=False)
    if narrow is not wide and (lost := wide[narrow != wide]).size:
        raise invalid(f"input {spec} has the value {lost[0]}, which {spec.datatype} cannot hold")
    return narrow.tobytes()
