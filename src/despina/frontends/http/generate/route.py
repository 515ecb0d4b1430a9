"""POST /v2/models/NAME/generate and generate_stream."""

import collections
import functools
from collections.abc import Callable
from time import monotonic_ns
from typing import Final

from despina.core.buffers import Buffer
from despina.core.errors import ServingError, invalid, quote
from despina.core.requests import Buffers, ResponseHeader
from despina.engine.background import INLINE_BYTES, convert_in_thread, spawn
from despina.engine.engine import Engine
from despina.engine.inference.context import Api, RequestContext
from despina.engine.inference.request import Backpressure, DecodedRequest, Request
from despina.frontends.engine_proxy import EngineOrProxy, EngineProxy
from despina.frontends.http.generate.request import GenerateReader
from despina.frontends.http.generate.response import GenerateTemplate, GenerateTemplates, error_event, id_member
from despina.frontends.http.responses import KSERVE, Dialect, error_headers
from despina.transport.http1.parsing import HttpError, RequestHead
from despina.transport.http1.service import BodyWriter, ResponseWriter, Route, response_start

_EVENT_STREAM: Final = "text/event-stream; charset=utf-8"
_UNBUFFERED: Final = b"Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"  # or nginx would gather the events


def event_stream_start(status: int) -> bytes:
    return response_start(status, _EVENT_STREAM) + _UNBUFFERED


class GenerateService:
    """What all of a port's generate routes share: the engine, the size limit, and the memos of requests and replies."""

    def __init__(self, engine: EngineOrProxy, max_input_bytes: int, dialect: Dialect = KSERVE) -> None:
        self._engine = None if isinstance(engine, EngineProxy) else engine
        self.dialect = dialect
        self.max_input_bytes = max_input_bytes
        self.reader = GenerateReader()
        self.replies = GenerateTemplates(are_events=False)
        self.events = GenerateTemplates(are_events=True)

    @property
    def engine(self) -> Engine:
        assert self._engine is not None, "an I/O worker only matches these routes, and the server runs them"
        return self._engine

    def refuse(self, connection: ResponseWriter, error: ServingError) -> None:
        connection.respond(*self.dialect.error_response(error))


class GenerateRoute(Route):
    """Decodes one generate request's body and passes it to the engine. Making it raises ServingError for a bad head."""

    def __init__(
        self,
        service: GenerateService,
        head: RequestHead,
        context: RequestContext,
        model: str,
        version: str,
        streams: bool,
    ) -> None:
        context.require(Api.INFERENCE)  # before a body is read for nothing
        self._context = context
        encoding = head.headers.get("content-encoding", "")
        if encoding.lower() not in ("", "identity"):
            raise invalid(f"generate takes no compressed body, got Content-Encoding {quote(encoding)}")
        self._service = service
        self._model = model
        self._version = version
        self._streams = streams
        super().__init__(service.max_input_bytes, model)

    def too_large_error(self) -> HttpError:
        problem = f"the request's body exceeds the maximum allowed input size of {self.body_limit} bytes"
        return HttpError(400, f"{problem}; raise --http-max-input-size")

    def handle(self, connection: ResponseWriter, body: Buffer) -> None:
        engine = self._service.engine
        try:
            if engine.on_demand is not None:
                on_done = functools.partial(self._on_loaded, connection, body)
                if cancel := engine.when_loaded(self._context, self._model, self._version, on_done):
                    connection.on_disconnect = cancel
                    return
        except ServingError as error:
            self._service.refuse(connection, error)
            return
        self._decode(connection, body, connection.began_ns or monotonic_ns())

    def _on_loaded(self, connection: ResponseWriter, body: Buffer, error: ServingError | None) -> None:
        if error:
            self._service.refuse(connection, error)
        else:
            self._decode(connection, body, monotonic_ns())

    def _decode(self, connection: ResponseWriter, body: Buffer, began_ns: int) -> None:
        service = self._service
        try:
            signature = service.engine.find(self._context, self._model, self._version).signature
            read = functools.partial(service.reader.read, signature, self._version, body)
            decoded = None if len(body) > INLINE_BYTES else read()
        except ServingError as error:
            service.refuse(connection, error)
            return
        if decoded:
            self._submit(connection, decoded, began_ns)
        else:
            work = self._read_in_thread(connection, read, len(body), began_ns)
            spawn(work, functools.partial(service.refuse, connection))

    async def _read_in_thread(
        self, connection: ResponseWriter, read: Callable[[], DecodedRequest], size: int, began_ns: int
    ) -> None:
        decoded = await convert_in_thread(size, lambda: None if connection.closed else read())
        if decoded and not connection.closed:
            connection.resize(sum(map(len, decoded[3])))
            self._submit(connection, decoded, began_ns)

    def _submit(self, connection: ResponseWriter, decoded: DecodedRequest, began_ns: int) -> None:
        request_class = _StreamedRequest if self._streams else _SingleRequest
        request = request_class(self._service, connection, self._context, decoded)
        request.began_ns = began_ns
        connection.on_disconnect = request.cancel
        self._service.engine.infer(request)
        request.admitted = True


class _GenerateRequest(Request):
    __slots__ = ("_connection", "_id_member", "_service", "admitted")

    def __init__(
        self, service: GenerateService, connection: ResponseWriter, context: RequestContext, decoded: DecodedRequest
    ) -> None:
        header, request_id, parameters, buffers = decoded
        super().__init__(context, header, request_id, parameters, buffers)
        self._service = service
        self._connection = connection
        self._id_member = id_member(request_id)
        self.admitted = False

    def on_failed(self, error: ServingError) -> None:
        self._service.refuse(self._connection, error)


class _SingleRequest(_GenerateRequest):
    """A request to `generate`, whose one response is a JSON object."""

    __slots__ = ()

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        template = self._service.replies.get(header)
        if (size := sum(map(len, buffers))) > INLINE_BYTES:
            self._connection.on_disconnect = None
            self._service.engine.budget.unsent.add(size)
            spawn(self._respond_from_thread(template, buffers, size), self.on_failed)
        else:
            self._connection.respond(response_start(200), template.fill(self._id_member, buffers))

    async def _respond_from_thread(self, template: GenerateTemplate, buffers: Buffers, size: int) -> None:
        try:
            text = await convert_in_thread(size, template.fill, self._id_member, buffers)
            self._connection.respond(response_start(200), text)
        finally:
            self._service.engine.budget.unsent.add(-size)


class _StreamedRequest(_GenerateRequest):
    """A request to `generate_stream`, whose responses are server-sent events. The first one fixes the status."""

    __slots__ = ("_backlog", "_backlog_bytes", "_own_backpressure", "_stream", "_templates")

    def __init__(
        self, service: GenerateService, connection: ResponseWriter, context: RequestContext, decoded: DecodedRequest
    ) -> None:
        super().__init__(service, connection, context, decoded)
        self.backpressure = self._own_backpressure = Backpressure()
        self._templates = service.events
        self._stream: BodyWriter | None = None
        # A large event that a thread is writing, and those that came after it.
        self._backlog: collections.deque[bytes | Callable[[], bytes]] = collections.deque()
        self._backlog_bytes = 0

    def send(self, header: ResponseHeader, buffers: Buffers) -> None:
        template = self._templates.get(header)
        stream = self._stream or self._begin(200)
        size = 0
        for buffer in buffers:
            size += len(buffer)
        if size > INLINE_BYTES:
            self._defer(stream, functools.partial(template.fill, self._id_member, buffers), size)
        elif self._backlog:
            self._backlog.append(template.fill(self._id_member, buffers))
        else:
            stream.write(template.fill(self._id_member, buffers))

    def send_error(self, error: ServingError) -> None:
        stream = self._stream or self._begin(self._service.dialect.status_of(error), error_headers(error))
        if self._backlog:
            self._backlog.append(error_event(error))
        else:
            stream.write(error_event(error))

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        self.send(header, buffers)
        self.on_finished()

    def on_finished(self) -> None:
        self._connection.on_disconnect = None
        if not self._backlog:
            (self._stream or self._begin(200)).end()

    def on_failed(self, error: ServingError) -> None:
        if self.admitted or self._stream:
            self.send_error(error)
            self.on_finished()
        else:
            super().on_failed(error)  # as from Triton, a refusal is plain JSON

    def _begin(self, status: int, headers: bytes = b"") -> BodyWriter:
        """Sends the status and the headers, and returns the writer of the events."""
        start = event_stream_start(status) + headers
        self._stream = stream = self._connection.respond_streaming(start)
        stream.on_pressure = self._update_backpressure
        self._update_backpressure()
        return stream

    def _update_backpressure(self) -> None:
        """Holds the model back while events are queued or the client lags, and otherwise lets it go on."""
        if self._backlog or (self._stream and self._stream.congested):
            self._own_backpressure.hold()
        elif self._own_backpressure.held:
            self._own_backpressure.release()

    def _defer(self, stream: BodyWriter, make_event: Callable[[], bytes], size: int) -> None:
        """Queues a large event, which a thread will encode. Later events wait behind it."""
        self._backlog.append(make_event)
        self._backlog_bytes += size
        self._service.engine.budget.unsent.add(size)
        if len(self._backlog) == 1:
            self._update_backpressure()
            spawn(self._write_backlog(stream), lambda error: self._connection.abort())

    async def _write_backlog(self, stream: BodyWriter) -> None:
        """Writes the queued events in order, and ends the stream if the request has ended meanwhile."""
        backlog = self._backlog
        try:
            while backlog:
                if not self._connection.closed:
                    event = backlog[0]
                    stream.write(
                        event if isinstance(event, bytes) else await convert_in_thread(self._backlog_bytes, event)
                    )
                backlog.popleft()
        finally:
            self._service.engine.budget.unsent.add(-self._backlog_bytes)
            self._backlog_bytes = 0
        if self.has_ended:
            stream.end()
        else:
            self._update_backpressure()
