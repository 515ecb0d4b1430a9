"""The routes of the HTTP port."""

import functools
import re
from collections.abc import Awaitable, Callable
from urllib.parse import unquote

import msgspec

from despina.core.buffers import Buffer
from despina.core.errors import Code, ServingError, quote
from despina.core.limits import MAX_DESCRIPTION_BYTES
from despina.engine.engine import Engine
from despina.frontends.http import json_text
from despina.frontends.http.generate import GenerateRoute, GenerateService
from despina.frontends.http.infer import InferRoute, InferService
from despina.frontends.http.plain_route import PlainRoute, Refusal, Response, wrong_method
from despina.frontends.http.responses import error_response, json_response
from despina.transport.http1 import HttpService, Route, response_start
from despina.transport.http1_parsing import Head, HttpError

_MODEL = r"/v2/models/([^/]+)(?:/versions/([0-9]+))?"
_INFER = re.compile(_MODEL + "/infer")
_GENERATE = re.compile(_MODEL + "/generate(_stream)?")
_UNSUPPORTED = {
    re.compile(r"/v2/(?:system|cuda)sharedmemory/.*"): "shared memory",
    re.compile(r"/v2(?:/models/[^/]+)?/trace/setting"): "tracing",
    re.compile(r"/v2/logging"): "changing log settings",
}


class _IndexRequest(msgspec.Struct):
    ready: bool = False


_INDEX_REQUEST = msgspec.json.Decoder(_IndexRequest)


def kserve_service(engine: Engine, max_input_bytes: int) -> HttpService:
    return HttpService(_Routes(engine, max_input_bytes).find, error_response, engine.allocate)


class _Routes:
    def __init__(self, engine: Engine, max_input_bytes: int) -> None:
        self._engine = engine
        self._infer = InferService(engine, max_input_bytes)
        self._generate = GenerateService(engine, max_input_bytes)
        # Each handler takes its pattern's groups, and then the body.
        table: list[tuple[str, str, Callable[..., Awaitable[Response]]]] = [
            ("GET", r"/v2", self._server_metadata),
            ("GET", r"/v2/health/live", self._live),
            ("GET", r"/v2/health/ready", self._ready),
            ("GET", r"/v2/models()()/stats", self._statistics),
            ("GET", _MODEL, self._model_metadata),
            ("GET", _MODEL + "/ready", self._model_ready),
            ("GET", _MODEL + "/config", self._model_config),
            ("GET", _MODEL + "/stats", self._statistics),
            ("POST", r"/v2/repository/index", self._index),
            ("POST", r"/v2/repository/models/[^/]+/(?:un)?load", self._change_model),
        ]
        self._table = [(method, re.compile(pattern), handler) for method, pattern, handler in table]

    def find(self, head: Head) -> Route:
        try:
            if match := _INFER.fullmatch(head.path):
                return wrong_method(head, "POST") or InferRoute(self._infer, head, *_arguments(match))
            if match := _GENERATE.fullmatch(head.path):
                model, version, suffix = _arguments(match)
                return wrong_method(head, "POST") or GenerateRoute(self._generate, head, model, version, bool(suffix))
        except ServingError as error:
            return Refusal(error)
        for method, pattern, handler in self._table:
            if match := pattern.fullmatch(head.path):
                answer = functools.partial(handler, *_arguments(match))
                return wrong_method(head, method) or PlainRoute(answer, MAX_DESCRIPTION_BYTES)
        for pattern, feature in _UNSUPPORTED.items():
            if pattern.fullmatch(head.path):
                return Refusal(ServingError(Code.UNSUPPORTED, f"{feature} is not supported in this version"))
        return Refusal(HttpError(404, f"Not Found: {quote(head.path)}; inference is POST /v2/models/NAME/infer"))

    async def _server_metadata(self, body: Buffer) -> Response:
        return json_response(self._engine.metadata())

    async def _live(self, body: Buffer) -> Response:
        return _verdict(True)

    async def _ready(self, body: Buffer) -> Response:
        return _verdict(await self._engine.is_ready())

    async def _model_ready(self, name: str, version: str, body: Buffer) -> Response:
        return _verdict(await self._engine.is_model_ready(name, version))

    async def _model_metadata(self, name: str, version: str, body: Buffer) -> Response:
        return json_response(self._engine.model_metadata(name, version))

    async def _model_config(self, name: str, version: str, body: Buffer) -> Response:
        return json_response(self._engine.catalog.find(name, version).definition.config)

    async def _statistics(self, name: str, version: str, body: Buffer) -> Response:
        return json_response(self._engine.statistics(name, version))

    async def _index(self, body: Buffer) -> Response:
        return json_response(self._engine.index(json_text.decode(bytes(body) or b"{}", _INDEX_REQUEST).ready))

    async def _change_model(self, body: Buffer) -> Response:
        self._engine.change_model()


def _arguments(match: re.Match[str]) -> list[str]:
    # The head was read as Latin-1; a name that was sent unescaped is UTF-8.
    return [unquote(group.encode("latin-1")) for group in match.groups("")]


def _verdict(healthy: bool) -> Response:
    return response_start(200 if healthy else 400, "text/plain"), b""
