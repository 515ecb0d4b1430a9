"""The routes other than inference: health, metadata, loading, trace and log settings, and shared memory."""

import base64
import contextlib
import inspect
import string
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from despina.core.buffers import Buffer
from despina.core.errors import Code, ServingError, as_load_failure, invalid, quote
from despina.core.limits import MAX_DESCRIPTION_BYTES
from despina.engine.background import convert_in_thread
from despina.engine.engine import Engine
from despina.engine.inference.context import Api, RequestContext
from despina.frontends.checks import read_flag, read_load_parameters
from despina.frontends.engine_proxy import EngineOrProxy, as_local
from despina.frontends.http.json import numbers, text
from despina.frontends.http.plain_route import PlainRoute
from despina.frontends.http.responses import EMPTY_OK, Response, health_response, json_response

MODEL_PATH = r"/v2/models/([^/]+)(?:/versions/([0-9]+))?"
_TRACE = r"/v2(?:/models/([^/]+))?/trace/setting"
_SYSTEM, _CUDA = (rf"/v2/{kind}sharedmemory(?:/region/([^/]+))?" for kind in ("system", "cuda"))


class RouteSpec(NamedTuple):
    """One line of the table of routes.

    The handler takes the engine, the caller's context, the pattern's groups and, for a POST, the body. It may be a
    coroutine function. It returns the reply's JSON, a bool for a health check, or None for an empty reply.
    """

    method: str
    pattern: str
    api: Api  # so that a refused client is told before it has sent a body; the engine checks for itself
    handler: Callable[..., object]
    takes_files: bool = False

    def route(self, engine: EngineOrProxy, context: RequestContext, groups: list[str], upload_limit: int) -> PlainRoute:
        """Returns the route of one request. Raises ServingError if its caller may not use the API."""
        context.require(self.api)

        async def answer(body: Buffer) -> Response:
            arguments = [*groups, body] if self.method == "POST" else groups
            result = self.handler(as_local(engine), context, *arguments)
            value = await result if inspect.isawaitable(result) else result
            if isinstance(value, bool):
                return health_response(value)
            return EMPTY_OK if value is None else json_response(value)

        return PlainRoute(answer, max(upload_limit if self.takes_files else 0, MAX_DESCRIPTION_BYTES))


class _IndexRequest(msgspec.Struct):
    ready: bool = False


class _ControlRequest(msgspec.Struct):
    parameters: dict[str, Any] | None = None


class _Registration(msgspec.Struct):
    key: str
    byte_size: int
    offset: int = 0


_INDEX_REQUEST = msgspec.json.Decoder(_IndexRequest)
_CONTROL_REQUEST = numbers.decoder(_ControlRequest)
_CHANGES = numbers.decoder(dict[str, Any])
_REGISTRATION = msgspec.json.Decoder(_Registration)


async def _index(engine: Engine, context: RequestContext, body: Buffer) -> object:
    return await engine.index(context, (await text.decode_body(body, _INDEX_REQUEST)).ready)


async def _load(engine: Engine, context: RequestContext, name: str, body: Buffer) -> None:
    with as_load_failure(name):
        parameters = (await text.decode_body(body, _CONTROL_REQUEST)).parameters or {}
        config, files = await convert_in_thread(len(body), read_load_parameters, parameters, _decode_file)
    await engine.load(context, name, config, files)


def _decode_file(key: str, value: object) -> bytes:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return base64.b64decode(value.encode().translate(None, string.whitespace.encode()), validate=True)
    raise invalid(f"parameter {quote(key)} must be the file's content in base64")


async def _unload(engine: Engine, context: RequestContext, name: str, body: Buffer) -> None:
    parameters = (await text.decode_body(body, _CONTROL_REQUEST)).parameters or {}
    await engine.unload(context, name, read_flag(parameters, "unload_dependents"))


async def _trace(engine: Engine, context: RequestContext, model: str, changes: Buffer = b"") -> object:
    return engine.tracer.update_settings(context, model, await text.decode_body(changes, _CHANGES))


async def _log(engine: Engine, context: RequestContext, changes: Buffer = b"") -> object:
    return engine.log_control.update_settings(context, await text.decode_body(changes, _CHANGES))


async def _register(engine: Engine, context: RequestContext, name: str, body: Buffer) -> None:
    engine.shared_memory.require(context)  # before anything is said about the body
    wanted = await text.decode_body(body, _REGISTRATION)
    engine.shared_memory.register(context, name, wanted.key, wanted.offset, wanted.byte_size)


def _unregister(engine: Engine, context: RequestContext, name: str, body: Buffer) -> None:
    engine.shared_memory.unregister(context, name)


def _region_status(engine: Engine, context: RequestContext, name: str) -> object:
    return engine.shared_memory.status(context, name)


def _register_cuda(engine: Engine, context: RequestContext, name: str, body: Buffer) -> None:
    engine.shared_memory.register_cuda(context)


def _unregister_cuda(engine: Engine, context: RequestContext, name: str, body: Buffer) -> None:
    engine.shared_memory.unregister_cuda(context)


def _cuda_status(engine: Engine, context: RequestContext, name: str) -> object:
    return engine.shared_memory.cuda_status(context, name)


async def _health(engine: Engine, context: RequestContext) -> bool:
    """Answers as vLLM's server does: with 503, not 400, while the server is not ready."""
    if not await engine.is_ready(context):
        raise ServingError(Code.UNAVAILABLE, "the server is not ready")
    return True


async def _config(engine: Engine, context: RequestContext, name: str, version: str) -> object:
    return (await engine.model_definition(context, name, version)).config.json


# The first pattern that matches wins.
ROUTES = [
    RouteSpec("GET", r"/v2", Api.METADATA, Engine.metadata),
    RouteSpec("GET", r"/v2/health/live", Api.HEALTH, Engine.is_live),
    RouteSpec("GET", r"/v2/health/ready", Api.HEALTH, Engine.is_ready),
    RouteSpec("GET", r"/health/ready", Api.HEALTH, Engine.is_ready),  # that of Triton's OpenAI front end
    RouteSpec("GET", r"/health", Api.HEALTH, _health),
    RouteSpec("GET", r"/v2/models/stats", Api.STATISTICS, Engine.statistics),
    RouteSpec("GET", MODEL_PATH, Api.METADATA, Engine.model_metadata),
    RouteSpec("GET", MODEL_PATH + "/ready", Api.HEALTH, Engine.is_model_ready),
    RouteSpec("GET", MODEL_PATH + "/config", Api.MODEL_CONFIG, _config),
    RouteSpec("GET", MODEL_PATH + "/stats", Api.STATISTICS, Engine.statistics),
    RouteSpec("GET", r"/v2/explain", Api.STATISTICS, Engine.explain),
    RouteSpec("GET", r"/v2/models/([^/]+)/explain", Api.STATISTICS, Engine.explain),
    RouteSpec("GET", r"/v2/status(?:/([^/]+))?", Api.STATISTICS, Engine.status),
    RouteSpec("POST", r"/v2/repository/index", Api.MODEL_REPOSITORY, _index),
    RouteSpec("POST", r"/v2/repository/models/([^/]+)/load", Api.MODEL_REPOSITORY, _load, takes_files=True),
    RouteSpec("POST", r"/v2/repository/models/([^/]+)/unload", Api.MODEL_REPOSITORY, _unload),
    RouteSpec("GET", _TRACE, Api.TRACE, _trace),
    RouteSpec("POST", _TRACE, Api.TRACE, _trace),
    RouteSpec("GET", r"/v2/logging", Api.LOGGING, _log),
    RouteSpec("POST", r"/v2/logging", Api.LOGGING, _log),
    RouteSpec("GET", _SYSTEM + "/status", Api.SHARED_MEMORY, _region_status),
    RouteSpec("POST", _SYSTEM + "/register", Api.SHARED_MEMORY, _register),
    RouteSpec("POST", _SYSTEM + "/unregister", Api.SHARED_MEMORY, _unregister),
    RouteSpec("GET", _CUDA + "/status", Api.SHARED_MEMORY, _cuda_status),
    RouteSpec("POST", _CUDA + "/register", Api.SHARED_MEMORY, _register_cuda),
    RouteSpec("POST", _CUDA + "/unregister", Api.SHARED_MEMORY, _unregister_cuda),
]
