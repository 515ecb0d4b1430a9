"""The routes of the HTTP port."""

import re
from typing import Final
from urllib.parse import unquote

from despina.core.errors import ServingError, quote
from despina.core.memo import Memo
from despina.engine.inference.access import Authenticator, add_spellings
from despina.engine.inference.context import RequestContext
from despina.frontends.engine_proxy import EngineOrProxy
from despina.frontends.http.cross_origin import check_origin
from despina.frontends.http.generate.route import GenerateRoute, GenerateService
from despina.frontends.http.infer.route import InferRoute, InferService
from despina.frontends.http.plain_route import ErrorRoute, wrong_method
from despina.frontends.http.responses import KSERVE, Dialect, error_response
from despina.frontends.http.route_tables import MODEL_PATH, ROUTES, RouteSpec
from despina.transport.http1.parsing import HttpError, RequestHead
from despina.transport.http1.service import HttpService, Route

OPENAI_PREFIXES: Final = ("/v1/", "/tokenize", "/detokenize", "/rerank", "/v2/rerank")
_INFER: Final = re.compile(MODEL_PATH + "/infer")
_GENERATE: Final = re.compile(MODEL_PATH + "/generate(_stream)?")


def kserve_service(engine: EngineOrProxy, authenticator: Authenticator, max_input_bytes: int) -> HttpService:
    routes = KServeRoutes(engine, authenticator, max_input_bytes)
    return HttpService(routes.find, error_response, engine.allocate, engine.budget, "/v2/health/live")


class KServeRoutes:
    """The HTTP port's router, which picks each request's route from its head."""

    def __init__(
        self, engine: EngineOrProxy, authenticator: Authenticator, max_input_bytes: int, dialect: Dialect = KSERVE
    ) -> None:
        self._authenticator = authenticator
        self._infer = InferService(engine, max_input_bytes, dialect)
        self._generate = GenerateService(engine, max_input_bytes)
        self._infer_paths: Memo[str, list[str]] = Memo()  # the model and the version that each names
        self._table: dict[re.Pattern[str], dict[str, RouteSpec]] = {}
        for spec in ROUTES:
            self._table.setdefault(re.compile(spec.pattern), {})[spec.method] = spec

    def find(self, head: RequestHead) -> Route:
        """Returns the route, or the refusal, for a request. The infer route is tried first, through a memo."""
        headers = head.headers
        is_from_page = "origin" in headers or "sec-fetch-site" in headers  # a call would cost every request more
        if is_from_page and (answer := check_origin(head, self._authenticator.cors_origins)):
            return answer
        context = self._authenticator.context(headers)
        if context.forwarded:
            add_spellings(context.forwarded, head.fields_as_written())
        try:
            target = self._infer_paths.get(head.path)
            if target is None and (match := _INFER.fullmatch(head.path)):
                target = self._infer_paths.remember(head.path, _path_arguments(match), len(head.path))
            if target is None:
                return self._find_other(head, context)
            refusal = None if head.method == "POST" else wrong_method(head, "POST")
            return refusal or InferRoute(self._infer, head, context, target[0], target[1])
        except ServingError as error:
            return ErrorRoute(error)

    def _find_other(self, head: RequestHead, context: RequestContext) -> Route:
        """Returns the route for any path but infer's: OpenAI, generate, the status page, or one from the table."""
        if head.path.startswith(OPENAI_PREFIXES):
            from despina.frontends.openai.routes import find_route  # most servers never need it

            return find_route(self._generate, head, context)
        if match := _GENERATE.fullmatch(head.path):
            model, version, suffix = _path_arguments(match)
            refusal = wrong_method(head, "POST")
            return refusal or GenerateRoute(self._generate, head, context, model, version, bool(suffix))
        if head.path == "/ui" or head.path.startswith("/ui/"):
            from despina.frontends.ui.page import page_route  # most servers are never asked

            return wrong_method(head, "GET") or page_route(head.path, context)
        for pattern, specs in self._table.items():
            if match := pattern.fullmatch(head.path):
                if refusal := wrong_method(head, *specs):
                    return refusal
                spec = specs.get(head.method) or specs["GET"]
                return spec.route(self._infer.engine, context, _path_arguments(match), self._infer.max_input_bytes)
        return ErrorRoute(HttpError(404, f"Not Found: {quote(head.path)}; inference is POST /v2/models/NAME/infer"))


def _path_arguments(match: re.Match[str]) -> list[str]:
    """Returns a path's groups, percent-decoded. The head was read as Latin-1, but an unescaped name is UTF-8."""
    return [unquote(group.encode("latin-1")) for group in match.groups("")]
