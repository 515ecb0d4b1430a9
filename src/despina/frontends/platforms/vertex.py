"""Vertex AI's port: one route for health, and one for predictions through which a header reaches others."""

import functools
import re

from despina.core.buffers import Buffer
from despina.core.errors import Code, ServingError, invalid, quote
from despina.engine.engine import Engine
from despina.engine.inference.context import Api, RequestContext
from despina.frontends.endpoint_options import EndpointOptions, VertexOptions
from despina.frontends.http.plain_route import PlainRoute
from despina.frontends.http.responses import Response, health_response
from despina.frontends.http.route_tables import MODEL_PATH
from despina.frontends.http.routes import KServeRoutes
from despina.frontends.metrics.service import metrics_response
from despina.frontends.platforms.invocation import InvocationRoutes, PlatformRoutes, as_kserve, dialect_for
from despina.transport.http1.parsing import RequestHead
from despina.transport.http1.service import Route

_BINARY = "application/vnd.vertex-ai-triton.binary+json"
_REDIRECT = "X-Vertex-Ai-Triton-Redirect"
_REGIONS = r"/v2/(system|cuda)sharedmemory(/region/[^/]+)?"
# The platform sends only POST, so each comes with the method that its route takes.
_REACHABLE = {
    "POST": re.compile(rf"{MODEL_PATH}/(infer|generate|generate_stream)|/v2/repository/index"),
    "GET": re.compile(
        rf"/v2|/v2/health/(live|ready)|{MODEL_PATH}(/ready|/config|/stats)?|{_REGIONS}/status"
        r"|/v2(/models/[^/]+)?/explain"
    ),
}
_FORBIDDEN = re.compile(rf"/v2/repository/models/[^/]+/(un)?load|{_REGIONS}/(un)?register")


class VertexRoutes(PlatformRoutes):
    """The router of Vertex AI's port."""

    default_model_setting = "--vertex-ai-default-model"

    def __init__(self, engine: Engine, endpoints: EndpointOptions, options: VertexOptions, draining: bool) -> None:
        super().__init__(engine, endpoints, options.default_model, draining)
        self._options = options
        self._has_metrics = bool(endpoints.metrics)
        dialect = dialect_for(_BINARY)
        self._invoker = InvocationRoutes(engine, endpoints.max_input_bytes, dialect)
        self._kserve = KServeRoutes(engine, self._authenticator, endpoints.max_input_bytes, dialect)

    def _find(self, head: RequestHead, context: RequestContext) -> Route:
        options = self._options
        if head.method in ("GET", "HEAD") and head.path == options.health_route:
            return PlainRoute(functools.partial(self._health, context))
        if (head.method, head.path) != ("POST", options.predict_route):
            routes = f"POST {options.predict_route} and GET {options.health_route}"
            raise invalid(f"there is no route {head.method} {quote(head.path)}; this port has {routes}")
        head = as_kserve(head, _BINARY)
        if target := head.headers.get(_REDIRECT.lower()):
            return self._redirect(head, context, "/" + target.lstrip("/"))
        return self._invoker.route(head, context, self._default_model)

    def _redirect(self, head: RequestHead, context: RequestContext, path: str) -> Route:
        """Returns the route at `path`, which the redirect header named. Raises ServingError if that is not allowed."""
        if path == "/metrics" and self._has_metrics:
            context.require(Api.STATISTICS)  # unlike the metrics port, this one is open to the endpoint's clients
            return PlainRoute(self._metrics)
        for method, pattern in _REACHABLE.items():
            if pattern.fullmatch(path):
                return self._kserve.find(RequestHead(method, path, head.headers, head.content_length, head.text))
        if _FORBIDDEN.fullmatch(path):
            problem = f"{_REDIRECT} cannot load or unload models, nor register or unregister shared memory"
            raise ServingError(Code.FORBIDDEN, problem)
        reachable = "inference, metadata, configs, health, statistics, explain, the index and metrics"
        raise invalid(f"{_REDIRECT} cannot reach {quote(path[1:])}; it reaches {reachable}, as in v2/models/NAME/infer")

    async def _health(self, context: RequestContext, body: Buffer) -> Response:
        return health_response(await self._engine.is_ready(context))

    async def _metrics(self, body: Buffer) -> Response:
        return metrics_response(self._engine)
