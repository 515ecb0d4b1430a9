"""POST /v2/models/NAME/infer."""

import asyncio
import functools
from time import monotonic_ns
from typing import Final

from despina.core.buffers import LARGE_BYTES, Buffer
from despina.core.errors import Code, ServingError, invalid, quote
from despina.core.limits import MAX_MESSAGE_BYTES
from despina.core.requests import Buffers, ResponseHeader
from despina.core.signature import Signature
from despina.engine.background import INLINE_BYTES, convert_in_thread, spawn
from despina.engine.inference.context import Api, RequestContext
from despina.engine.inference.request import Infer, Request
from despina.frontends.engine_proxy import EngineOrProxy, EngineProxy, as_local
from despina.frontends.http.infer.request import BodyReader, Decoded, read_raw
from despina.frontends.http.infer.response import InferTemplate, InferTemplates
from despina.frontends.http.responses import Dialect
from despina.transport import compression
from despina.transport.http1.parsing import HttpError, RequestHead
from despina.transport.http1.service import ResponseWriter, Route

_LENGTH_HEADER: Final = "Inference-Header-Content-Length"
_ENCODINGS: Final = frozenset(["identity", *compression.ENCODINGS])


class InferService:
    """What all of a port's infer routes share: the engine, the size limit, and the memos of requests and replies."""

    def __init__(self, engine: EngineOrProxy, max_input_bytes: int, dialect: Dialect) -> None:
        self.engine = engine
        self.dialect = dialect
        self.max_input_bytes = max_input_bytes
        self.infer: Infer = engine.infer
        self.reader = BodyReader()
        self.templates = InferTemplates(dialect.binary_start)

    def too_large_message(self, what: str) -> str:
        """Returns the message that `what` is larger than --http-max-input-size."""
        return (
            f"{what} exceeds the maximum allowed input size of {self.max_input_bytes} bytes; "
            "send tensors as uncompressed binary data, or raise --http-max-input-size"
        )


class InferRoute(Route):
    """Decodes one infer request's body and passes it to the engine. Making it raises ServingError for a bad head."""

    __slots__ = ("_encoding", "_json_length", "_signature", "_version", "context", "response_encoding", "service")

    def __init__(
        self, service: InferService, head: RequestHead, context: RequestContext, model: str, version: str
    ) -> None:
        context.require(Api.INFERENCE)  # before a body is read for nothing
        self.service = service
        self.context = context
        self._version = version
        self._signature: Signature | None = None  # of the model, for a raw body
        self._json_length = _json_length(head)
        self._encoding = _request_encoding(head)
        accepted = head.headers.get("accept-encoding")
        self.response_encoding: str = _response_encoding(accepted) if accepted else ""
        if (self._json_length or 0) > service.max_input_bytes:
            raise invalid(service.too_large_message("the request's JSON"))
        limit = MAX_MESSAGE_BYTES if self._json_length and not self._encoding else service.max_input_bytes
        super().__init__(limit, model, self._json_length or 0)

    @property
    def is_raw(self) -> bool:
        """Whether the body is only a tensor's bytes, which take the model's config to read."""
        return self._json_length == 0

    def too_large_error(self) -> HttpError:
        if self.body_limit == MAX_MESSAGE_BYTES:
            return HttpError(400, f"the request's body exceeds the limit of {MAX_MESSAGE_BYTES} bytes; split it")
        return HttpError(400, self.service.too_large_message("the request's body"))

    def handle(self, connection: ResponseWriter, body: Buffer) -> None:
        if self._json_length == 0 and self._signature is None:
            self._find_signature(connection, body, True, None)
            return
        began_ns = connection.began_ns or monotonic_ns()
        json_length = len(body) if self._json_length is None else self._json_length
        if self._encoding:
            most = compression.decompression_memory(len(body), self.service.max_input_bytes)
            connection.reserve(most, functools.partial(self._start_thread, connection, body, began_ns))
            return
        if json_length > INLINE_BYTES:
            self._start_thread(connection, body, began_ns)
            return
        try:
            decoded = self._read(body)
        except ServingError as error:
            self.refuse(connection, error)
            return
        if json_length >= LARGE_BYTES:
            connection.resize(self._size(decoded))
        self._submit(connection, decoded, began_ns)

    def refuse(self, connection: ResponseWriter, error: ServingError) -> None:
        connection.respond(*self.service.dialect.error_response(error))

    def _find_signature(
        self, connection: ResponseWriter, body: Buffer, may_wait: bool, failure: ServingError | None
    ) -> None:
        """Looks up the model of a raw body, which may first have to load on demand, and then handles the request."""
        if failure:
            self.refuse(connection, failure)
            return
        engine, on_done = (
            as_local(self.service.engine),
            functools.partial(self._find_signature, connection, body, False),
        )
        try:
            cancel = engine.when_loaded(self.context, self.account, self._version, on_done) if may_wait else None
            if cancel is not None:
                connection.on_disconnect = cancel
                return
            self._signature = engine.find(self.context, self.account, self._version).signature
        except ServingError as error:
            self.refuse(connection, error)
            return
        self.handle(connection, body)

    def _submit(self, connection: ResponseWriter, decoded: Decoded, began_ns: int) -> None:
        request = _HttpRequest(self, connection, decoded)
        request.began_ns = began_ns
        connection.on_disconnect = request.cancel
        self.service.infer(request)

    def _start_thread(self, connection: ResponseWriter, body: Buffer, began_ns: int) -> None:
        spawn(self._handle_in_thread(connection, body, began_ns), functools.partial(self.refuse, connection))

    async def _handle_in_thread(self, connection: ResponseWriter, body: Buffer, began_ns: int) -> None:
        """Decompresses and decodes a large body on a thread, and submits the request if the client is still there."""
        if self._encoding:
            body = await asyncio.to_thread(self._decompress, connection, body)
        decoded = await convert_in_thread(self._json_length or len(body), self._read_unless_closed, connection, body)
        if decoded and not connection.closed:
            connection.resize(self._size(decoded))
            self._submit(connection, decoded, began_ns)

    def _read_unless_closed(self, connection: ResponseWriter, body: Buffer) -> Decoded | None:
        return None if connection.closed else self._read(body)  # closing has released its reservation

    def _read(self, body: Buffer) -> Decoded:
        signature = self._signature
        if signature is None:
            return self.service.reader.read(self.account, self._version, self._json_length, body)
        return read_raw(signature, self._version, body)

    def _size(self, decoded: Decoded) -> int:
        """Returns the bytes that a decoded request holds. Binary tensors keep the JSON before them in memory too."""
        return sum(map(len, decoded[3])) + (self._json_length or 0)

    def _decompress(self, connection: ResponseWriter, body: Buffer) -> bytes:
        if connection.closed:
            return b""
        try:
            return compression.decompress(self._encoding, body, self.service.max_input_bytes)
        except compression.TooLargeError:
            raise invalid(self.service.too_large_message("the decompressed body")) from None


class _HttpRequest(Request):
    """A request whose response or error is written as the reply of the infer route."""

    __slots__ = ("_binary_outputs", "_route", "connection")

    def __init__(self, route: InferRoute, connection: ResponseWriter, decoded: Decoded) -> None:
        layout, request_id, parameters, buffers = decoded
        super().__init__(route.context, layout.header, request_id, parameters, buffers)
        self._route = route
        self._binary_outputs = layout.binary_outputs
        self.connection = connection

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        route = self._route
        template = route.service.templates.get(header, self._binary_outputs)
        size = 0
        for buffer in buffers:
            size += len(buffer)
        if size > compression.INLINE_BYTES and (route.response_encoding or template.json_bytes(buffers) > INLINE_BYTES):
            self.connection.on_disconnect = None
            route.service.engine.budget.unsent.add(size)
            spawn(self._respond_from_thread(template, buffers, size), self.on_failed)
        else:
            start, text, binary = self._encode(template, buffers)
            self.connection.respond(start, text, binary)

    def on_failed(self, error: ServingError) -> None:
        self._route.refuse(self.connection, error)

    async def _respond_from_thread(self, template: InferTemplate, buffers: Buffers, size: int) -> None:
        """Encodes a large response on a thread, sends it, and takes its `size` off the unsent bytes."""
        engine, began_ns = self._route.service.engine, monotonic_ns()
        try:
            reply = await convert_in_thread(template.json_bytes(buffers), self._encode, template, buffers)
            self.connection.respond(*reply)
        finally:
            engine.budget.unsent.add(-size)
        if not isinstance(engine, EngineProxy):  # statistics are kept only in the server
            engine.count_late_sending(self.header, monotonic_ns() - began_ns)

    def _encode(self, template: InferTemplate, buffers: Buffers) -> tuple[bytes, bytes, list[Buffer]]:
        """Returns the arguments of `respond`, compressed if the client accepts that."""
        start, text, binary = template.fill(self.id, buffers)
        if encoding := self._route.response_encoding:
            start += b"Content-Encoding: %b\r\n" % encoding.encode()
            return start, compression.compress(encoding, text, *binary), []
        return start, text, binary


def _json_length(head: RequestHead) -> int | None:
    """Returns the Inference-Header-Content-Length, or None if the whole body is JSON. Raises ServingError."""
    text = head.headers.get("inference-header-content-length")
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 19):
        raise invalid(f"{_LENGTH_HEADER} must be the number of bytes of the body's JSON, got {quote(text)}")
    return None if text is None else int(text)


def _request_encoding(head: RequestHead) -> str:
    """Returns the body's Content-Encoding, or "" if it is not compressed. Raises ServingError."""
    if "content-encoding" not in head.headers:
        return ""
    encoding = head.headers["content-encoding"].lower()
    if encoding and encoding not in _ENCODINGS:
        raise ServingError(
            Code.UNSUPPORTED, f"Content-Encoding {quote(encoding)} is not supported; use gzip or deflate"
        )
    return "" if encoding == "identity" else encoding


@functools.lru_cache(64)
def _response_encoding(accepted: str) -> str:
    """Picks the supported encoding with the highest weight in Accept-Encoding, of equals the first; "" for none."""
    best, best_weight = "", 0.0
    for choice in accepted.lower().replace(" ", "").split(","):
        name, _, weight_text = choice.partition(";q=")
        try:
            weight = float(weight_text or 1)
        except ValueError:
            continue
        if weight > best_weight and name in _ENCODINGS:
            best, best_weight = name, weight
    return "" if best == "identity" else best
