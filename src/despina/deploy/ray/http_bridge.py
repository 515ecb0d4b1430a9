"""From ASGI to the routes of the HTTP port."""

import re

from starlette.types import Receive, Scope, Send

from despina.api.engine_thread import EngineThread
from despina.core.buffers import Buffer
from despina.core.errors import ServingError
from despina.deploy.ray import cross_thread
from despina.deploy.ray.refusals import state_change_error
from despina.engine.inference.access import Authenticator
from despina.engine.inference.context import Api
from despina.frontends.http.cross_origin import check_origin
from despina.frontends.http.detached import DetachedConnection, ResponsePiece
from despina.frontends.http.plain_route import ErrorRoute
from despina.frontends.http.responses import error_response
from despina.frontends.http.routes import kserve_service
from despina.transport.http1.parsing import HttpError, RequestHead
from despina.transport.http1.service import Route

# Matched against "METHOD PATH".
_CHANGES = {
    Api.MODEL_REPOSITORY: re.compile(r"POST (/v2/repository/models/[^/]+/(un)?load|/v1/models/.*/(un)?load/*)"),
    Api.SHARED_MEMORY: re.compile(r"\w+ /v2/(system|cuda)sharedmemory/.*"),
    Api.LOGGING: re.compile(r"POST /v2/logging"),
    Api.TRACE: re.compile(r"POST /v2(/models/[^/]+)?/trace/setting"),
}


class HttpBridge:
    """An ASGI application over the HTTP front end's routes. It is made on the engine's loop, and called on Ray's."""

    def __init__(self, engine_thread: EngineThread) -> None:
        options = engine_thread.options.endpoints
        self._engine_thread = engine_thread
        self._authenticator = Authenticator(options.api_key, options.http_access)
        self._service = kserve_service(engine_thread.engine, self._authenticator, options.max_input_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine_thread, head = self._engine_thread, _head_from_scope(scope)
        pieces: cross_thread.CrossThreadQueue[ResponsePiece | None] = cross_thread.CrossThreadQueue()
        try:
            route = await cross_thread.run_on_engine(engine_thread, lambda: self._find_route(head))
            body = await self._read_body(head, route, receive)
            if body is None:
                return
            connection = DetachedConnection(route, engine_thread.engine.budget, pieces.put)
            engine_thread.post(connection.handle, body)
        except (ServingError, HttpError) as error:
            await _send_piece(send, head, ResponsePiece(*error_response(error), is_last=True))
            return
        del body  # or a long stream would hold its block of the arena
        try:
            while piece := await pieces.get():
                await _send_piece(send, head, piece)
                if piece.is_last:
                    return
                engine_thread.post_if_running(connection.taken, len(piece.body))
            raise ConnectionAbortedError("the response was broken off; the log has the reason")
        except BaseException:  # Ray cancels this task when the client hangs up, or its time is over
            engine_thread.post_if_running(connection.hang_up)
            raise

    def _find_route(self, head: RequestHead) -> Route:
        """Returns the request's route, or a refusal if the request would change only this replica."""
        line = f"{head.method} {head.path}"
        for api, pattern in _CHANGES.items():
            if pattern.fullmatch(line):
                refusal = state_change_error(self._authenticator.context(head.headers), api)
                return check_origin(head, self._authenticator.cors_origins) or ErrorRoute(refusal)
        return self._service.find_route(head)

    async def _read_body(self, head: RequestHead, route: Route, receive: Receive) -> Buffer | None:
        """Returns the request's body, or None if the client has gone. Raises HttpError if it is too large."""
        if head.content_length == 0:  # each `receive` waits for a call to the proxy
            return b""
        parts, size = [], 0
        while max(size, head.content_length or 0) <= route.body_limit:
            message = await receive()
            if message["type"] != "http.request":
                return None
            parts.append(message.get("body", b""))
            size += len(parts[-1])
            if not message.get("more_body") and size <= route.body_limit:
                return cross_thread.join_body(self._engine_thread, parts, route.aligned_offset)
        raise route.too_large_error()


def _head_from_scope(scope: Scope) -> RequestHead:
    headers: dict[str, str] = {}
    for name, value in scope["headers"]:
        key, text = name.decode("latin-1").lower(), value.decode("latin-1")
        headers[key] = f"{headers[key]}, {text}" if key in headers else text
    # The application's route_prefix goes by its number of parts, since the raw path may spell it with escapes.
    path, prefix = scope["raw_path"].decode("latin-1"), scope.get("root_path", "").rstrip("/")
    if prefix and scope["path"].startswith(prefix):
        path = "/" + "/".join(path.split("/")[prefix.count("/") + 1 :])
    length = None if "transfer-encoding" in headers else int(headers.get("content-length", 0))
    return RequestHead(scope["method"], path, headers, length)


async def _send_piece(send: Send, head: RequestHead, piece: ResponsePiece) -> None:
    if piece.start:
        status_line, *lines = (piece.start + head.response_headers).splitlines()
        headers = [(name.lower(), value) for name, _, value in (line.partition(b": ") for line in lines)]
        if piece.is_last:
            headers.append((b"content-length", b"%d" % len(piece.body)))
        await send({"type": "http.response.start", "status": int(status_line.split()[1]), "headers": headers})
    await send({"type": "http.response.body", "body": piece.body, "more_body": not piece.is_last})
