"""What the platforms' ports share: inference on a route that names no model, with binary tensors by Content-Type."""

import functools
import re
from collections.abc import Callable

from despina.core.errors import ServingError, invalid, quote
from despina.engine.engine import Engine
from despina.engine.inference.access import Authenticator, add_spellings
from despina.engine.inference.context import Api, RequestContext
from despina.frontends.endpoint_options import EndpointOptions
from despina.frontends.http.cross_origin import check_origin
from despina.frontends.http.generate.route import GenerateRoute, GenerateService
from despina.frontends.http.infer.route import InferRoute, InferService
from despina.frontends.http.plain_route import ErrorRoute
from despina.frontends.http.responses import Dialect, error_response, status_of
from despina.transport.http1.connection import HttpConnection
from despina.transport.http1.parsing import RequestHead
from despina.transport.http1.service import HttpService, Route, response_start

_JSON_SIZE = re.compile(r';\s*json-header-size\s*=\s*"?([0-9]{1,18})"?\s*(;|$)')


class PlatformRoutes:
    """The base of a platform's router, which checks a request's origin and key. `connect` is its protocol factory."""

    default_model_setting: str  # the flag or variable that names the default model

    def __init__(self, engine: Engine, endpoints: EndpointOptions, named_model: str, opened_during_drain: bool) -> None:
        self._engine = engine
        self._named_model = named_model
        self._only_model, self._generation = "", -1  # the router's generation in which that was found
        self._authenticator = Authenticator(endpoints.api_key, endpoints.http_access, opened_during_drain)
        service = HttpService(self._find_or_refuse, error_response, engine.allocate, engine.budget)
        self.connect = functools.partial(HttpConnection, service)

    def _find(self, head: RequestHead, context: RequestContext) -> Route:
        raise NotImplementedError

    def _find_or_refuse(self, head: RequestHead) -> Route:
        access = self._authenticator
        context = access.context(head.headers)
        if context.forwarded:
            add_spellings(context.forwarded, head.fields_as_written())
        try:
            return check_origin(head, access.cors_origins) or self._find(head, context)
        except ServingError as error:
            return ErrorRoute(error)

    def _default_model(self, context: RequestContext) -> str:
        """Returns the model that was named, or else the only one that serves. Raises ServingError."""
        generation = self._engine.router.generation
        if not self._named_model and self._generation != generation:
            fix = f"name the one to call with {self.default_model_setting}"
            self._only_model, self._generation = self._engine.only_model_name(context, fix), generation
        return self._named_model or self._only_model


def dialect_for(media_type: str, statuses: Callable[[ServingError], int] = status_of) -> Dialect:
    """Returns the dialect whose binary replies have `media_type`, with the JSON's length as its parameter."""
    return Dialect(response_start(200, f"{media_type};json-header-size=%d"), statuses)


def as_kserve(head: RequestHead, media_type: str) -> RequestHead:
    """Copies the JSON's length from the Content-Type to KServe's own header, which the platforms do not pass on."""
    given = head.headers.get("content-type", "")
    if media_type in given.lower():
        if not (size := _JSON_SIZE.search(given.lower())):
            raise invalid(f"the Content-Type must be {media_type};json-header-size=BYTES, got {quote(given)}")
        head.headers["inference-header-content-length"] = size[1]
    return head


class InvocationRoutes:
    """Makes the routes of one kind of inference: infer, generate or generate_stream."""

    def __init__(self, engine: Engine, max_input_bytes: int, dialect: Dialect, kind: str = "infer") -> None:
        self._dialect = dialect
        self._kind = kind
        self._infer = InferService(engine, max_input_bytes, dialect)
        self._generate = GenerateService(engine, max_input_bytes, dialect)

    def route(self, head: RequestHead, context: RequestContext, find_model: Callable[[RequestContext], str]) -> Route:
        """Returns the route to the model that `find_model` names, or a refusal. Raises ServingError."""
        context.require(Api.INFERENCE)  # before anything is said of the models
        try:
            model = find_model(context)
        except ServingError as error:
            return ErrorRoute(error, status=self._dialect.status_of(error))
        if self._kind == "infer":
            return InferRoute(self._infer, head, context, model, "")
        return GenerateRoute(self._generate, head, context, model, "", self._kind == "generate_stream")
