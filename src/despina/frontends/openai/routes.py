"""The routes under /v1."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import msgspec

from despina.core.buffers import Buffer
from despina.core.errors import ServingError, invalid, quote
from despina.engine.background import convert_in_thread_if_large, start_task
from despina.engine.inference.context import Api, RequestContext
from despina.frontends.http.generate.response import EVENT
from despina.frontends.http.generate.route import GenerateService, event_stream_start
from despina.frontends.http.plain_route import ErrorRoute, wrong_method
from despina.frontends.http.responses import Response
from despina.frontends.openai.audio import transcribe
from despina.frontends.openai.body import OpenAiBody
from despina.frontends.openai.completions import Json, complete
from despina.frontends.openai.embeddings import embed
from despina.frontends.openai.errors import error_body, openai_error_response
from despina.frontends.openai.exchange import OpenAiRequests
from despina.frontends.openai.form import OpenAiForm
from despina.frontends.openai.models import list_models, load_model, unload_model
from despina.frontends.openai.rerank import rerank
from despina.frontends.openai.responses.events import NamedEvent
from despina.frontends.openai.responses.route import not_stored_error, respond
from despina.frontends.openai.tokens import detokenize, tokenize
from despina.transport.http1.parsing import HttpError, RequestHead
from despina.transport.http1.service import BodyWriter, ResponseWriter, Route, response_start

OpenAiHandler = Callable[[OpenAiRequests, OpenAiBody], Awaitable[Json | Response | AsyncIterator[Json]]]
BodyReader = Callable[[Buffer], OpenAiBody]

_MODELS = "/v1/models"
_POSTS: dict[str, OpenAiHandler] = {
    "/v1/completions": functools.partial(complete, False),
    "/v1/chat/completions": functools.partial(complete, True),
    "/v1/responses": respond,
    "/v1/embeddings": embed,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), rerank),
    "/v1/audio/transcriptions": functools.partial(transcribe, "transcribe"),
    "/v1/audio/translations": functools.partial(transcribe, "translate"),
}
_CONTROLS = {"load": load_model, "unload": unload_model}

_encode = msgspec.json.Encoder().encode


def find_route(service: GenerateService, head: RequestHead, context: RequestContext) -> Route:
    """Returns the route, or the refusal, for a request under /v1/, or to tokenize or detokenize."""
    path = head.path.rstrip("/")
    try:
        if path in _POSTS:
            context.require(Api.INFERENCE)
            if (encoding := head.headers.get("content-encoding", "identity")).lower() != "identity":
                raise invalid(f"this route takes no compressed body, got Content-Encoding {quote(encoding)}")
            method, handler = "POST", _POSTS[path]
        elif path == _MODELS or path.startswith(f"{_MODELS}/"):
            name, action = unquote(path[len(_MODELS) + 1 :].encode("latin-1")), path.rpartition("/")[2]
            if head.method == "POST" and action in _CONTROLS and path != f"{_MODELS}/{action}":
                context.require(Api.MODEL_REPOSITORY)  # before the body is read
                method, handler = "POST", functools.partial(_CONTROLS[action], name.split("/")[-2])
            else:
                method, handler = "GET", functools.partial(list_models, name)
        elif path.startswith(("/v1/responses/", "/v1/conversations")):
            raise not_stored_error(head.path)
        else:
            raise HttpError(404, f"Not Found: {quote(head.path)}; there are {', '.join([_MODELS, *_POSTS])}")
    except (ServingError, HttpError) as error:
        return ErrorRoute(error, describe=openai_error_response)
    is_form = path.startswith("/v1/audio/")
    read: BodyReader = functools.partial(OpenAiForm, head.headers.get("content-type", "")) if is_form else OpenAiBody
    return wrong_method(head, method, describe=openai_error_response) or _OpenAiRoute(service, context, handler, read)


class _OpenAiRoute(Route):
    """Runs one call's handler as a task, which is cancelled with its requests if the client disconnects."""

    def __init__(
        self, service: GenerateService, context: RequestContext, handler: OpenAiHandler, read: BodyReader
    ) -> None:
        self._service, self._context, self._handler, self._read = service, context, handler, read
        super().__init__(service.max_input_bytes)

    def too_large_error(self) -> HttpError:
        return HttpError(413, f"the request's body is over {self.body_limit} bytes; raise --http-max-input-size")

    def handle(self, connection: ResponseWriter, data: Buffer) -> None:
        exchange = OpenAiRequests(self._service, self._context)
        reply = _OpenAiReply(connection, exchange)
        task = start_task(self._answer(exchange, data or b"{}", reply), reply.fail)
        connection.on_disconnect = functools.partial(_cancel_task, task)
        task.add_done_callback(lambda _: exchange.cancel())

    async def _answer(self, exchange: OpenAiRequests, data: Buffer, reply: "_OpenAiReply") -> None:
        body = await convert_in_thread_if_large(len(data), self._read, data)
        result = await self._handler(exchange, body)
        if isinstance(result, dict):
            reply.connection.respond(response_start(200), _encode(result))
            return
        if isinstance(result, tuple):
            reply.connection.respond(*result)
            return
        async for chunk in result:
            reply.send(_encode(chunk), chunk["type"] if isinstance(chunk, NamedEvent) else None)
        reply.end()


def _cancel_task(task: asyncio.Task[Any]) -> None:
    task.cancel()


class _OpenAiReply:
    """Writes a reply as JSON or as events. A stream begins at its first event, so an earlier error keeps its status."""

    def __init__(self, connection: ResponseWriter, exchange: OpenAiRequests) -> None:
        self.connection, self._backpressure = connection, exchange.backpressure
        self._stream: BodyWriter | None = None
        self._names_events = False

    def send(self, event: bytes, name: object = None) -> None:
        if self._stream is None:
            self._stream = stream = self.connection.respond_streaming(event_stream_start(200))
            stream.on_pressure = lambda: self._backpressure.hold() if stream.congested else self._backpressure.release()
        self._names_events = name is not None
        self._stream.write(f"event: {name}\n".encode() + EVENT % event if name else EVENT % event)

    def end(self) -> None:
        if not self._names_events:
            self.send(b"[DONE]")
        assert self._stream
        self._stream.end()

    def fail(self, error: ServingError) -> None:
        if self._stream:
            self.send(_encode(error_body(error)))
            self.end()
        else:
            self.connection.respond(*openai_error_response(error))
