"""Reads the body of an infer request: JSON, JSON followed by binary tensors, or one raw tensor."""

import math
from collections.abc import Mapping
from typing import Any, Final, cast

import msgspec

from despina.core import datatypes
from despina.core.buffers import Buffer
from despina.core.errors import invalid, listing, quote
from despina.core.limits import KIB, MAX_DESCRIPTION_BYTES
from despina.core.memo import Memo
from despina.core.requests import (
    NO_PARAMETERS,
    REGION_PARAMETER,
    Buffers,
    RegionSpan,
    RequestHeader,
    RequestParameters,
    make_request_header,
    read_parameters,
    read_span,
)
from despina.core.signature import Signature
from despina.core.tensors import TensorSpec, input_spec, pack_strings
from despina.frontends.checks import description_too_large, read_flag
from despina.frontends.http.infer.schema import BODY, FLAT_BODY, OUTLINE, InferBody, InferInput, InferOutline
from despina.frontends.http.json import text as json_text
from despina.frontends.http.json.numbers import FEW_BYTES, may_be_slow
from despina.frontends.http.json.tensor_codec import TensorCodec

_ABSENT: Final[Any] = msgspec.UNSET
_TAKEN: Final = msgspec.Raw(b"0")
_SIZE: Final = "binary_data_size"
_ALL_BINARY: Final = "binary_data_output"

_MAX_FLAT_BYTES: Final = 64 * KIB  # beyond it, decoded values would take much memory, and hold the GIL for long

_decode_flat: Final = FLAT_BODY.decode
_encode: Final = msgspec.json.Encoder().encode

BinaryOutputs = bool | frozenset[str]  # all, none, or those named


class BodyLayout:
    """What a request's JSON says of its tensors, apart from their data. Requests that say the same share one."""

    __slots__ = ("binary_outputs", "codecs", "header")

    def __init__(self, header: RequestHeader, binary_outputs: BinaryOutputs, codecs: list[TensorCodec | None]) -> None:
        self.header = header
        self.binary_outputs = binary_outputs
        self.codecs = codecs  # for each input; None for one in shared memory


Decoded = tuple[BodyLayout, bytes, RequestParameters, Buffers]  # with the request's id


class BodyReader:
    """Decodes the bodies of infer requests, with a memo of their layouts."""

    def __init__(self) -> None:
        self._layouts: Memo[tuple[str, str, bytes], BodyLayout] = Memo()

    def read(self, model: str, version: str, json_length: int | None, body: Buffer) -> Decoded:
        """Decodes a body of `json_length` bytes of JSON (None for all) and then binary tensors. Raises ServingError."""
        position = len(body) if json_length is None else json_length
        if position > len(body):
            raise invalid(f"Inference-Header-Content-Length is {json_length}, but the body has only {len(body)} bytes")
        text = body[:position] if isinstance(body, bytes) else body[:position].tobytes()
        message = _decode(text)

        # What differs from one request to the next is taken out, and the rest is the key of its layout.
        request_id, message.id = message.id, None
        given: dict[str, Any] | None = message.parameters
        if given is not None:
            message.parameters = {_ALL_BINARY: given.pop(_ALL_BINARY)} if _ALL_BINARY in given else None
        contents = [_take_content(tensor) for tensor in message.inputs]
        key = model, version, _encode(message)
        layout = self._layouts.get(key) or self._layouts.remember(
            key, _make_layout(model, version, message), _size_of(key)
        )
        parameters = read_parameters(given) if given else NO_PARAMETERS

        buffers: Buffers = []
        for index, codec in enumerate(layout.codecs):
            content = contents[index]
            if codec is None:
                continue
            if isinstance(content, list):
                buffers.append(codec.pack(content))
            elif not isinstance(content, int):
                buffers.append(codec.decode(content))
            elif position + content <= len(body):
                buffers.append(body[position : position + content])
                position += content
            else:
                raise invalid(
                    f"input {codec.spec} has {_SIZE} {content}, but only {len(body) - position} bytes are left for it"
                    + ("; set the header Inference-Header-Content-Length" if json_length is None else "")
                )
        if position != len(body):
            raise invalid(f"{len(body) - position} bytes follow the binary inputs; check each {_SIZE}")
        return layout, request_id.encode() if request_id else b"", parameters, buffers


def _decode(text: bytes) -> InferBody:
    """Parses a request's JSON: the usual one with its values, in one pass, and any other with `data` left as text."""
    if len(text) <= FEW_BYTES or (len(text) <= _MAX_FLAT_BYTES and not may_be_slow(text)):
        try:
            return cast("InferBody", _decode_flat(text))
        except (msgspec.DecodeError, UnicodeDecodeError):
            pass
    if len(text) > MAX_DESCRIPTION_BYTES:
        _check_description_size(text)
    message: Any = json_text.decode(text, BODY, has_tensors=True)
    if message.parameters:
        message.parameters = {
            name: json_text.decode_parameter(name, bytes(raw)) for name, raw in message.parameters.items()
        }
    return cast("InferBody", message)


def _take_content(tensor: InferInput) -> object:
    """Returns an input's `data`, or else its binary size, and puts a constant in its place for the memo's key."""
    data, parameters = tensor.data, tensor.parameters
    if data is not _ABSENT:
        tensor.data = _TAKEN
        return data
    size = parameters.get(_SIZE) if parameters else None
    if parameters and type(size) is int and size >= 0:
        parameters[_SIZE] = 0
        return size
    return 0


def _size_of(key: tuple[str, str, bytes]) -> int:
    return len(key[0]) + len(key[1]) + len(key[2])


def read_raw(signature: Signature, version: str, body: Buffer) -> Decoded:
    """Decodes a body that is nothing but the model's one input, whose shape follows from its length."""
    subject = f"a raw request (Inference-Header-Content-Length: 0) for model '{signature.model_name}'"
    if len(signature.inputs) != 1:
        raise invalid(f"{subject} can fill only one input, but the model has {listing(signature.inputs)}")
    (tensor,) = signature.inputs.values()
    shape = [1, *tensor.client_shape[1:]] if signature.max_batch_size else list(tensor.client_shape)
    if shape.count(-1) > 1:
        raise invalid(f"{subject} cannot fill input {quote(tensor.name)}: {shape} has more than one variable dimension")
    if tensor.datatype is datatypes.BYTES:
        if abs(math.prod(shape)) != 1:
            raise invalid(f"{subject} is one string, but input {quote(tensor.name)} has the shape {shape}")
        shape, body = [1] * len(shape), pack_strings([body])
    elif -1 in shape:
        step = -math.prod(shape) * tensor.datatype.size
        if not step or len(body) % step:
            wanted = f"a multiple of {step} bytes for input {quote(tensor.name)}"
            raise invalid(f"{subject} must be {wanted}, got {len(body)}")
        shape[shape.index(-1)] = len(body) // step
    header = RequestHeader(signature.model_name, version, (TensorSpec(tensor.name, tensor.datatype, tuple(shape)),))
    return BodyLayout(header, True, []), b"", NO_PARAMETERS, [body]


def _check_description_size(text: bytes) -> None:
    outline: InferOutline = json_text.decode(text, OUTLINE, has_tensors=True)
    size = len(text) - sum(len(tensor.data) for tensor in outline.inputs)
    if size > MAX_DESCRIPTION_BYTES:
        raise description_too_large(size)


def _make_layout(model: str, version: str, message: InferBody) -> BodyLayout:
    """Checks a request's inputs and outputs, and returns their layout. Raises ServingError."""
    specs: list[TensorSpec] = []
    codecs: list[TensorCodec | None] = []
    spans: dict[int, RegionSpan] = {}
    for tensor in message.inputs:
        spec = input_spec(tensor.name, tensor.datatype, tensor.shape)
        if tensor.parameters and REGION_PARAMETER in tensor.parameters:
            spans[len(specs)] = _read_input_span(spec, tensor.parameters, tensor.data)
            codecs.append(None)
        else:
            _check_content(spec, tensor)
            codecs.append(TensorCodec(spec))
        specs.append(spec)
    by_default = read_flag(message.parameters or {}, _ALL_BINARY)
    outputs = [(output.name, output.parameters or {}) for output in message.outputs or ()]
    binary_outputs: BinaryOutputs = by_default
    if outputs:
        binary_outputs = frozenset(name for name, given in outputs if read_flag(given, "binary_data", by_default))
    return BodyLayout(make_request_header(model, version, specs, outputs, spans), binary_outputs, codecs)


def _read_input_span(spec: TensorSpec, parameters: Mapping[str, Any], data: msgspec.Raw) -> RegionSpan:
    """Returns where an input lies in shared memory. Raises ServingError if it has data of its own too."""
    if data is not _ABSENT or _SIZE in parameters:
        other = _SIZE if data is _ABSENT else "'data'"
        raise invalid(f"input {spec} has both {other} and {REGION_PARAMETER}; give one of them")
    return read_span(f"input {spec}", parameters)


def _check_content(spec: TensorSpec, tensor: InferInput) -> None:
    """Refuses an input that has both `data` and a binary size, or neither, or a size that is no count of bytes."""
    parameters = tensor.parameters or {}
    size = parameters.get(_SIZE)
    if size is not None and (type(size) is not int or size < 0):
        raise invalid(f"binary_data_size of input {spec} must be a number of bytes, got {quote(size)}")
    if size is None and tensor.data is _ABSENT and spec.element_count:
        raise invalid(f"input {spec} has no data; give it 'data', or the parameter binary_data_size")
    if size is not None and tensor.data is not _ABSENT:
        raise invalid(f"input {spec} has both 'data' and binary_data_size; give one of them")
