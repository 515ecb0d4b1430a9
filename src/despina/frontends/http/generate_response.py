"""Writes a generate response: one flat JSON object, alone or as a server-sent event."""

import json
from collections.abc import Callable

import msgspec

from despina.core import datatypes
from despina.core.buffers import Buffer
from despina.core.errors import ServingError
from despina.core.memo import Memo
from despina.core.requests import Buffers, ResponseHeader
from despina.core.tensors import TensorSpec
from despina.frontends.http.json_tensors import data_encoder

EVENT = b"data: %b\n\n"

_encode = msgspec.json.Encoder().encode

# From `id_member` and a response's tensors to its text.
Template = Callable[[bytes, Buffers], bytes]


class Templates(Memo[ResponseHeader, Template]):
    __slots__ = ("_frame",)

    def __init__(self, frame: bytes = b"%b") -> None:
        super().__init__()
        self._frame = frame

    def make(self, header: ResponseHeader) -> Template:
        fixed = {**header.parameters, "model_name": header.model_name, "model_version": header.model_version}
        names = [spec.name for spec in header.outputs]
        members = [_literal(name) + b":" + _literal(value) for name, value in fixed.items() if name not in names]
        members += [_literal(name) + b":%b" for name in names]
        text = self._frame % (b"{%b" + b",".join(members) + b"}")
        return self.remember(header, _template(text, [*map(_value_encoder, header.outputs)]), len(text))


def id_member(request_id: bytes) -> bytes:
    return b'"id":%b,' % _encode(request_id.decode()) if request_id else b""


def error_event(error: ServingError) -> bytes:
    return EVENT % json.dumps({"error": error.message}, separators=(",", ":")).encode()


def _template(text: bytes, encoders: list[Callable[[Buffer], bytes]]) -> Template:
    if len(encoders) == 1:  # as for most streams of tokens
        (only,) = encoders
        return lambda member, buffers: text % (member, only(buffers[0]))
    return lambda member, buffers: text % (member, *[each(data) for each, data in zip(encoders, buffers, strict=True)])


def _value_encoder(spec: TensorSpec) -> Callable[[Buffer], bytes]:
    """A tensor of one element is a scalar, and any other a flat array."""
    as_array = data_encoder(spec)
    if spec.element_count != 1:
        return as_array
    if spec.datatype is not datatypes.BYTES:
        return lambda buffer: as_array(buffer)[1:-1]

    def as_string(buffer: Buffer) -> bytes:
        try:
            return _encode(str(buffer[4:], "utf-8"))
        except UnicodeDecodeError:
            return as_array(buffer)[1:-1]

    return as_string


def _literal(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").replace(b"%", b"%%")
