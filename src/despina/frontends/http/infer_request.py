"""Reads the body of an infer request: JSON, JSON followed by binary tensors, or one raw tensor."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from despina.core import datatypes
from despina.core.buffers import Buffer
from despina.core.errors import invalid, listing, quote
from despina.core.limits import MAX_DESCRIPTION_BYTES
from despina.core.memo import Memo
from despina.core.requests import REGION_PARAMETER, RequestHeader, Span, read_span, request_header
from despina.core.signature import Signature
from despina.core.tensors import TensorSpec, input_spec, pack_strings
from despina.frontends.http import json_text
from despina.frontends.http.json_tensors import decode_data, flat_decoder
from despina.frontends.http.stencils import BinaryStencil, JsonStencil, Stencil

_ABSENT = msgspec.Raw()
_TAKEN = msgspec.Raw(b"0")


class _Input(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    datatype: str
    shape: list[int]
    parameters: dict[str, Any] | None = None
    data: msgspec.Raw = _ABSENT


class _Output(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    parameters: dict[str, Any] | None = None


class _Body(msgspec.Struct, omit_defaults=True, gc=False):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    parameters: dict[str, Any] | None = None
    id: str | None = None


class _DataOnly(msgspec.Struct, gc=False):
    data: msgspec.Raw = _ABSENT


class _Outline(msgspec.Struct, gc=False):
    inputs: list[_DataOnly]


_BODY = msgspec.json.Decoder(_Body)
_OUTLINE = msgspec.json.Decoder(_Outline)
_encode = msgspec.json.Encoder().encode

BinaryOutputs = bool | frozenset[str]  # all, none, or those named


@dataclass(slots=True, frozen=True)
class Form:
    """What a request's JSON says, apart from its id and its data."""

    header: RequestHeader
    binary_outputs: BinaryOutputs
    # Those in the body. Each with its binary_data_size, or else with what reads its `data`.
    inputs: tuple[tuple[TensorSpec, int, Callable[[Buffer | msgspec.Raw], bytes | None] | None], ...] = ()
    has_json_data: bool = False


Decoded = tuple[Form, bytes, list[Buffer]]  # and the request's id, and its inputs


class BodyReader:
    def __init__(self) -> None:
        self._forms: Memo[tuple[str, str, bytes], Form] = Memo()

    def read(self, model: str, version: str, json_length: int | None, body: Buffer) -> Decoded:
        if json_length is None:
            position, text = len(body), body
        elif json_length <= len(body):
            position, text = json_length, body[:json_length]
        else:
            raise invalid(f"Inference-Header-Content-Length is {json_length}, but the body has only {len(body)} bytes")
        if type(text) is not bytes:
            text = bytes(text)

        request_id = b""
        data = []
        form = self._forms.get((model, version, text)) if json_length else None
        if form is None or form.has_json_data:
            if position > MAX_DESCRIPTION_BYTES:
                _check_description_size(text)
            message = json_text.decode(text, _BODY)
            # Without its id and its data, the message is the same from one request to the next.
            if message.id:
                request_id, message.id = message.id.encode(), None
            for tensor in message.inputs:
                if tensor.data is not _ABSENT:
                    data.append(tensor.data)
                    tensor.data = _TAKEN
            description = _encode(message) if data or request_id else text
            form = self._forms.get((model, version, description)) or self._learn(model, version, description, message)

        buffers: list[Buffer] = []
        for spec, size, decode in form.inputs:
            if decode:
                array = data.pop(0)
                buffers.append(decode(array) or decode_data(spec, bytes(array)))
            elif position + size <= len(body):
                buffers.append(body[position : position + size])
                position += size
            else:
                raise invalid(
                    f"input {spec} has binary_data_size {size}, but only {len(body) - position} bytes are left for it"
                    + ("; set the header Inference-Header-Content-Length" if json_length is None else "")
                )
        if position != len(body):
            raise invalid(f"{len(body) - position} bytes follow the binary inputs; check each binary_data_size")
        return form, request_id, buffers

    def _learn(self, model: str, version: str, description: bytes, message: _Body) -> Form:
        size = len(description) + len(model) + len(version)
        return self._forms.remember((model, version, description), _make_form(model, version, message), size)


def cut_stencil(form: Form, json_length: int | None, body: bytes) -> Stencil | None:
    """For a body that has no id, and was read as `form`. None unless its inputs are all binary, or all JSON."""
    if json_length is not None:
        is_binary = json_length and not form.has_json_data
        return BinaryStencil.cut(body[:json_length], [size for _, size, _ in form.inputs]) if is_binary else None
    decoders = [decode for _, _, decode in form.inputs if decode]
    if len(decoders) < len(form.inputs):
        return None
    data = [bytes(tensor.data) for tensor in json_text.decode(body, _OUTLINE).inputs if tensor.data is not _ABSENT]
    return JsonStencil.cut(body, data, decoders)


def read_raw(signature: Signature, version: str, body: Buffer) -> Decoded:
    """A body that is nothing but the model's one input, whose shape follows from its length."""
    subject = f"a raw request (Inference-Header-Content-Length: 0) for model '{signature.model_name}'"
    if len(signature.inputs) != 1:
        raise invalid(f"{subject} can fill only one input, but the model has {listing(signature.inputs)}")
    (port,) = signature.inputs.values()
    shape = [1, *port.client_shape[1:]] if signature.max_batch_size else list(port.client_shape)
    if shape.count(-1) > 1:
        raise invalid(f"{subject} cannot fill input {quote(port.name)}: {shape} has more than one variable dimension")
    if port.datatype is datatypes.BYTES:
        if abs(math.prod(shape)) != 1:
            raise invalid(f"{subject} is one string, but input {quote(port.name)} has the shape {shape}")
        shape, body = [1] * len(shape), pack_strings([body])
    elif -1 in shape:
        step = -math.prod(shape) * port.datatype.size
        if not step or len(body) % step:
            raise invalid(f"{subject} must be a multiple of {step} bytes for input {quote(port.name)}, got {len(body)}")
        shape[shape.index(-1)] = len(body) // step
    header = RequestHeader(signature.model_name, version, (TensorSpec(port.name, port.datatype, tuple(shape)),))
    return Form(header, binary_outputs=True), b"", [body]


def _check_description_size(text: bytes) -> None:
    size = len(text) - sum(len(tensor.data) for tensor in json_text.decode(text, _OUTLINE).inputs)
    if size > MAX_DESCRIPTION_BYTES:
        raise invalid(f"apart from tensor data, the request has {size} bytes; the limit is {MAX_DESCRIPTION_BYTES}")


def _make_form(model: str, version: str, message: _Body) -> Form:
    specs: list[TensorSpec] = []
    inputs, spans = [], {}
    for tensor in message.inputs:
        spec = input_spec(tensor.name, tensor.datatype, tensor.shape)
        if tensor.parameters and REGION_PARAMETER in tensor.parameters:
            spans[len(specs)] = _span(spec, tensor.parameters, tensor.data)
        else:
            size = _binary_size(spec, tensor)
            inputs.append((spec, size or 0, flat_decoder(spec) if size is None else None))
        specs.append(spec)
    parameters = dict(message.parameters or {})
    binary_outputs: BinaryOutputs = _flag(parameters, "binary_data_output")
    parameters.pop("binary_data_output", None)
    outputs = [(output.name, output.parameters or {}) for output in message.outputs or ()]
    if outputs:
        binary_outputs = frozenset(name for name, wishes in outputs if _flag(wishes, "binary_data"))
    header = request_header(model, version, specs, outputs, parameters, spans)
    return Form(header, binary_outputs, tuple(inputs), any(decode for _, _, decode in inputs))


def _span(spec: TensorSpec, parameters: Mapping[str, Any], data: msgspec.Raw) -> Span:
    if data is not _ABSENT or "binary_data_size" in parameters:
        other = "binary_data_size" if data is _ABSENT else "'data'"
        raise invalid(f"input {spec} has both {other} and {REGION_PARAMETER}; give one of them")
    return read_span(f"input {spec}", parameters)


def _binary_size(spec: TensorSpec, tensor: _Input) -> int | None:
    parameters = tensor.parameters or {}
    size = parameters.get("binary_data_size")
    if size is not None and (type(size) is not int or size < 0):
        raise invalid(f"binary_data_size of input {spec} must be a number of bytes, got {quote(size)}")
    if size is None and tensor.data is _ABSENT:
        if not spec.element_count:
            return 0
        raise invalid(f"input {spec} has no data; give it 'data', or the parameter binary_data_size")
    if size is not None and tensor.data is not _ABSENT:
        raise invalid(f"input {spec} has both 'data' and binary_data_size; give one of them")
    return size


def _flag(parameters: Mapping[str, Any], name: str) -> bool:
    value = parameters.get(name, False)
    if not isinstance(value, bool):
        raise invalid(f"parameter {quote(name)} must be true or false, got {quote(value)}")
    return value
