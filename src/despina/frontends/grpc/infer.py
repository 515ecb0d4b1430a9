"""The ModelInfer method."""

import asyncio
from typing import Any

from despina.core.buffers import Buffer
from despina.core.errors import ServingError, invalid
from despina.core.limits import MAX_DESCRIPTION_BYTES
from despina.core.memo import Memo
from despina.core.requests import Buffers, ResponseHeader, Scalar
from despina.engine.engine import Engine
from despina.engine.request import Request
from despina.frontends.background import INLINE_BYTES, spawn
from despina.frontends.grpc import calls
from despina.frontends.grpc.fields import ID_TAG, RAW_OUTPUT_TAG, field_start, split_infer_request
from despina.frontends.grpc.infer_request import MessageReader
from despina.schema import message_class
from despina.transport.grpc import Call


class InferMethod:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._reader = MessageReader()
        self._descriptions: Memo[ResponseHeader, bytes] = Memo()

    def handle(self, call: Call, message: Buffer) -> None:
        request = _GrpcRequest(call, self._descriptions)
        try:
            description, request_id, contents = split_infer_request(message)
            request.id = _checked_id(request_id) if request_id else b""
            if contents:
                request.header, request.buffers = self._reader.read_raw(description, contents), contents
            elif len(description) <= INLINE_BYTES:
                request.header, request.buffers = self._reader.read_typed(description)
            else:
                spawn(self._read_in_thread(call, request, description), request.fail)
                return
        except ServingError as error:
            request.fail(error)
        else:
            call.on_cancel = request.cancel
            self._engine.infer(request)

    async def _read_in_thread(self, call: Call, request: Request, data: bytes) -> None:
        cancelled = asyncio.Event()
        call.on_cancel = cancelled.set
        request.header, request.buffers = await asyncio.to_thread(self._reader.read_typed, data)
        if not cancelled.is_set():
            call.on_cancel = request.cancel
            self._engine.infer(request)


class _GrpcRequest(Request):
    __slots__ = ("_call", "_descriptions")

    def __init__(self, call: Call, descriptions: Memo[ResponseHeader, bytes]) -> None:
        self._call = call
        self._descriptions = descriptions

    def succeed(self, header: ResponseHeader, buffers: Buffers) -> None:
        # Fields may come in any order, so the id and the tensors follow a description that is encoded once.
        description = self._descriptions.get(header)
        if description is None:
            description = _describe(header)
            self._descriptions.remember(header, description, len(description))
        parts: list[Buffer] = [field_start(ID_TAG, len(self.id)), self.id] if self.id else []
        for buffer in buffers:
            parts += (field_start(RAW_OUTPUT_TAG, len(buffer)), buffer)
        self._call.reply(description, *parts)

    def fail(self, error: ServingError) -> None:
        calls.fail(self._call, error)


def _checked_id(request_id: Buffer) -> bytes:
    if len(request_id) > MAX_DESCRIPTION_BYTES:
        raise calls.description_too_large(len(request_id))
    try:
        return str(request_id, "utf-8").encode()
    except UnicodeDecodeError:
        raise invalid("the request's id is not UTF-8") from None


def _describe(header: ResponseHeader) -> bytes:
    encoded: bytes = message_class("inference.ModelInferResponse")(
        model_name=header.model_name,
        model_version=header.model_version,
        parameters={name: _parameter(value) for name, value in header.parameters.items()},
        outputs=[{"name": name, "datatype": datatype.name, "shape": shape} for name, datatype, shape in header.outputs],
    ).SerializeToString()
    return encoded


def _parameter(value: Scalar) -> dict[str, Any]:
    kind = {bool: "bool", float: "double", str: "string"}.get(type(value))
    return {f"{kind or ('int64' if int(value) < 2**63 else 'uint64')}_param": value}
