"""SageMaker's port: /ping, /invocations, the /models of a multi-model endpoint, and the report of `explain`."""

import asyncio
import functools
import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import unquote

import msgspec

from despina.core.buffers import Buffer
from despina.core.errors import Code, ServingError, as_load_failure, invalid, quote
from despina.core.system.shortage import reports_shortage
from despina.engine.engine import Engine
from despina.engine.inference.context import Api, RequestContext
from despina.engine.lifecycle.archives import Archive
from despina.frontends.endpoint_options import EndpointOptions, SageMakerOptions
from despina.frontends.http.json import text
from despina.frontends.http.plain_route import PlainRoute
from despina.frontends.http.responses import (
    EMPTY_OK,
    Response,
    error_response,
    health_response,
    json_response,
    status_of,
)
from despina.frontends.http.routes import KServeRoutes
from despina.frontends.platforms.invocation import InvocationRoutes, PlatformRoutes, as_kserve, dialect_for
from despina.repository.layout import CONFIG_FILE
from despina.transport.http1.parsing import RequestHead
from despina.transport.http1.service import Route

_BINARY = "application/vnd.sagemaker-triton.binary+json"
_MODELS = re.compile(r"/models(?:/([^/]+))?(/invoke)?/?")
_EXPLAIN_PATHS = re.compile(r"/v2(/models/[^/]+)?/explain|/v2/status(/[^/]+)?|/ui(/[^/]*)?")
_EXPLAIN_ATTRIBUTE = "despina-explain"  # as the CustomAttributes of an invocation, the only call that clients can make


class _ArchiveLoadRequest(msgspec.Struct):
    model_name: str
    url: str


_LOAD_REQUEST = msgspec.json.Decoder(_ArchiveLoadRequest)


class SageMakerRoutes(PlatformRoutes):
    """The router of SageMaker's port."""

    default_model_setting = "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME"

    def __init__(self, engine: Engine, endpoints: EndpointOptions, options: SageMakerOptions, draining: bool) -> None:
        super().__init__(engine, endpoints, options.default_model, draining)
        self._options = options
        limit, kind = endpoints.max_input_bytes, options.inference_type
        self._single_model = InvocationRoutes(engine, limit, dialect_for(_BINARY), kind)
        self._multi_model = InvocationRoutes(engine, limit, dialect_for(_BINARY, _status_of_invoke), kind)
        self._kserve = KServeRoutes(engine, self._authenticator, limit)

    def _find(self, head: RequestHead, context: RequestContext) -> Route:
        engine, method = self._engine, "GET" if head.method == "HEAD" else head.method
        if head.path == "/ping" and method in ("GET", "POST"):
            return PlainRoute(functools.partial(self._ping, context))
        if (method, head.path) == ("POST", "/invocations"):
            return self._invoke(self._single_model, head, context, self._default_model)
        if match := _MODELS.fullmatch(head.path):
            key, invokes = unquote((match[1] or "").encode("latin-1")), bool(match[2])
            if key and invokes and method == "POST":
                return self._invoke(self._multi_model, head, context, lambda _: engine.archives.find(key).model)
            handlers: dict[tuple[str, bool], Callable[[Buffer], Awaitable[Response]]] = {
                ("POST", False): functools.partial(self._load, context, _target_model(head)),
                ("GET", False): self._list,
                ("GET", True): functools.partial(self._describe, key),
                ("DELETE", True): functools.partial(self._unload, context, key),
            }
            if not invokes and (handler := handlers.get((method, bool(key)))):
                context.require(Api.MODEL_REPOSITORY)
                return PlainRoute(handler)
        if _EXPLAIN_PATHS.fullmatch(head.path):
            return self._kserve.find(head)
        routes = "GET /ping, POST /invocations, GET /v2/explain, and a multi-model endpoint's /models"
        raise invalid(f"there is no route {head.method} {quote(head.path)}; this port has {routes}")

    def _invoke(
        self,
        routes: InvocationRoutes,
        head: RequestHead,
        context: RequestContext,
        find_model: Callable[[RequestContext], str],
    ) -> Route:
        """Returns the route of an invocation: inference, or the report on the model if the client asks for that."""
        if head.headers.get("x-amzn-sagemaker-custom-attributes") != _EXPLAIN_ATTRIBUTE:
            return routes.route(as_kserve(head, _BINARY), context, find_model)
        context.require(Api.STATISTICS)  # before anything is said of the models
        return PlainRoute(functools.partial(self._explain, context, find_model(context)))

    async def _explain(self, context: RequestContext, model: str, body: Buffer) -> Response:
        return json_response(await self._engine.explain(context, model))

    async def _ping(self, context: RequestContext, body: Buffer) -> Response:
        asks_live = self._options.ping_mode == "live"
        return health_response(self._engine.is_live(context) if asks_live else await self._engine.is_ready(context))

    async def _list(self, body: Buffer) -> Response:
        return json_response({"models": [_description(archive) for archive in self._engine.archives.loaded()]})

    async def _describe(self, key: str, body: Buffer) -> Response:
        return json_response(_description(self._engine.archives.find(key)))

    async def _load(self, context: RequestContext, target: str, body: Buffer) -> Response:
        """Answers POST /models: loads the archive that the platform has unpacked at the body's `url`."""
        try:
            asked = await text.decode_body(body, _LOAD_REQUEST)
            if not (asked.model_name and asked.model_name.isprintable() and len(asked.model_name) <= 1024):
                raise invalid(f"model_name must be 1 to 1024 printable characters, got {quote(asked.model_name)}")
        except ServingError as error:
            return error_response(invalid(f"failed to load a model: {error.message}"))
        try:
            with as_load_failure(asked.model_name):
                archive = await asyncio.to_thread(self._locate, asked)
            await self._engine.load_archive(context, archive, target, self._options.default_model)
        except ServingError as error:
            return error_response(error, 409 if error.code is Code.ALREADY_EXISTS else _status_of_failure(error))
        except (OSError, RuntimeError, MemoryError) as error:  # the server's own process may be the one that is short
            if not reports_shortage(repr(error)):
                raise
            return error_response(invalid(f"failed to load {quote(asked.model_name)}: {error!r}"), 507)
        return EMPTY_OK

    async def _unload(self, context: RequestContext, key: str, body: Buffer) -> Response:
        await self._engine.unload_archive(context, key)
        return EMPTY_OK

    def _locate(self, asked: _ArchiveLoadRequest) -> Archive:
        """Returns the archive that is asked for. Loading runs code, so it must be where the platform unpacks them."""
        root, url = self._options.root / "models", asked.url
        if not (url.isprintable() and Path(os.path.realpath(root)) in Path(os.path.realpath(url)).parents):
            raise invalid(f"url must be a folder under {root}, got {quote(url)}; --sagemaker-root sets the place")
        folder, top = Path(os.path.abspath(url)), Path(os.path.abspath(root))
        if not os.path.exists(folder / CONFIG_FILE):
            return Archive(asked.model_name, folder, f"{folder}/" if url.endswith("/") else str(folder))
        # Triton reports a repository, which for a model at the archive's top is /opt/ml/models/NAME.
        repository = next((each for each in folder.parents if each.parent == top), folder.parent)
        return Archive(asked.model_name, folder, str(repository))


def _target_model(head: RequestHead) -> str:
    """Returns the archive's name as its owner knows it, which reads better in logs than the platform's hash."""
    target = head.headers.get("x-amzn-sagemaker-target-model", "").encode("latin-1").decode(errors="replace")
    return target if target.isprintable() else ""


def _description(archive: Archive) -> dict[str, str]:
    return {"modelName": archive.key, "modelUrl": archive.url}


def _status_of_failure(error: ServingError) -> int:
    """Returns 507 if the error says that a resource ran out, else 400. At 507 the platform unloads other models."""
    return 507 if reports_shortage(error.message) else 400


def _status_of_invoke(error: ServingError) -> int:
    """Returns the status of a failed inference on a multi-model endpoint, whose platform acts on 404 and 507."""
    if error.code is Code.INVALID_ARG:  # its text may be the client's, who must not get other models unloaded
        return 400
    if error.code is Code.NOT_FOUND:  # at 404 the platform loads the model again
        return 404 if error.message.startswith("no model") else 400
    status = _status_of_failure(error)
    return status if status == 507 or error.code is Code.INTERNAL else status_of(error)
