"""Reads a ModelInferRequest."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from despina.core import datatypes
from despina.core.buffers import Buffer
from despina.core.errors import ServingError, invalid, listing
from despina.core.limits import MAX_DESCRIPTION_BYTES, MAX_MESSAGE_BYTES
from despina.core.memo import Memo
from despina.core.requests import REGION_PARAMETER, Buffers, RequestHeader, read_span, request_header
from despina.core.tensors import NUMPY_TYPES, TensorSpec, input_spec, pack_strings
from despina.engine.background import INLINE_BYTES
from despina.frontends.grpc.calls import description_too_large, parse
from despina.frontends.grpc.fields import cut_infer_request, splitter, typed_contents_size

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


Decoded = tuple[RequestHeader, bytes, Buffers]  # with the request's id, and its inputs


class _Stencil(NamedTuple):
    """How one request was cut. Another of the same size is the same request if the fixed pieces are."""

    split: Callable[[Buffer], tuple[Buffer, ...]]
    fixed: tuple[bytes, ...]
    id_index: int | None
    header: RequestHeader


class RequestReader:
    def __init__(self) -> None:
        self._headers: Memo[bytes, RequestHeader] = Memo()
        self._stencils: Memo[int, _Stencil] = Memo()

    def read(self, message: Buffer) -> Decoded | Callable[[], Decoded]:
        """The request, or if it has large typed contents, a function that reads it on another thread."""
        if stencil := self._stencils.get(len(message)):
            split, fixed, id_index, header = stencil
            pieces = split(message)
            if pieces[::2] == fixed:
                if id_index is None:
                    return header, b"", pieces[1::2]
                contents: list[Buffer] = [*pieces[1::2]]
                return header, _checked_id(contents.pop(id_index)), contents

        cut = cut_infer_request(message)
        split = splitter(cut)
        pieces = split(message)
        contents = [*pieces[1::2]]
        request_id = b"" if cut.id_index is None else _checked_id(contents.pop(cut.id_index))
        if contents:
            header = self._header(cut.description, contents)
        elif len(cut.description) > INLINE_BYTES:
            return functools.partial(self._read_typed, cut.description, request_id)
        else:
            header, _, buffers = decoded = self._read_typed(cut.description, request_id)
            if buffers or not header.regions:  # else all its inputs are in shared memory, and a stencil fits
                return decoded
        # The first to come keeps the place, or two kinds of one size would take turns to evict each other.
        if len(message) not in self._stencils:
            stencil = _Stencil(split, tuple(map(bytes, pieces[::2])), cut.id_index, header)
            self._stencils.remember(len(message), stencil, len(cut.description))
        return header, request_id, contents

    def _header(self, description: bytes, contents: list[Buffer]) -> RequestHeader:
        header = self._headers.get(description)
        if header is None:
            message = parse(_REQUEST, description)
            for tensor in message.inputs:
                if tensor.contents.ListFields():
                    raise invalid(f"input {_spec(tensor)} has contents beside raw_input_contents; use only one of them")
            header = self._headers.remember(description, _make_header(message), len(description))
        in_regions = header.regions.inputs if header.regions else ()
        if len(contents) + len(in_regions) != len(header.inputs):
            names = listing(spec.name for index, spec in enumerate(header.inputs) if index not in in_regions)
            which = "input that is not in shared memory" if in_regions else "input"
            raise invalid(f"raw_input_contents must have one entry for each {which} ({names}), got {len(contents)}")
        return header

    def _read_typed(self, data: bytes, request_id: bytes) -> Decoded:
        if (
            len(data) > MAX_DESCRIPTION_BYTES
            and (rest := len(data) - typed_contents_size(data)) > MAX_DESCRIPTION_BYTES
        ):
            raise description_too_large(rest)
        message = parse(_REQUEST, data, limit=MAX_MESSAGE_BYTES)
        buffers: list[Buffer] = []
        for tensor in message.inputs:
            if REGION_PARAMETER not in tensor.parameters:
                buffers.append(_pack_contents(_spec(tensor), tensor.contents))
            elif tensor.contents.ListFields():
                raise invalid(f"input {_spec(tensor)} has both contents and {REGION_PARAMETER}; give one of them")
            tensor.ClearField("contents")
        return self._header(message.SerializeToString(), buffers), request_id, buffers


def id_of_refused(message: Buffer) -> bytes:
    """The id of a request that could not be read, if that much of it can be."""
    with contextlib.suppress(ServingError):
        cut = cut_infer_request(message)
        if cut.id_index is not None:
            return _checked_id(splitter(cut)(message)[2 * cut.id_index + 1])
    return b""


def _checked_id(request_id: Buffer) -> bytes:
    if len(request_id) > MAX_DESCRIPTION_BYTES:
        raise description_too_large(len(request_id))
    try:
        return str(request_id, "utf-8").encode()
    except UnicodeDecodeError:
        raise invalid("the request's id is not UTF-8") from None


def _spec(tensor: Any) -> TensorSpec:
    return input_spec(tensor.name, tensor.datatype, tensor.shape)


def _make_header(message: Any) -> RequestHeader:
    inputs = [_spec(tensor) for tensor in message.inputs]
    spans = {
        index: read_span(f"input {inputs[index]}", _values(tensor.parameters))
        for index, tensor in enumerate(message.inputs)
        if REGION_PARAMETER in tensor.parameters
    }
    outputs = [(output.name, _values(output.parameters)) for output in message.outputs]
    parameters = _values(message.parameters)
    return request_header(message.model_name, message.model_version, inputs, outputs, parameters, spans)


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
