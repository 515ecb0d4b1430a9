"""The port of --openai-port, which has only the routes of Triton's OpenAI front end and their like."""

from despina.core.buffers import Buffer
from despina.core.errors import ServingError, quote
from despina.engine.engine import Engine
from despina.engine.inference.access import Authenticator
from despina.engine.inference.context import Api
from despina.frontends.endpoint_options import EndpointOptions
from despina.frontends.http.plain_route import ErrorRoute, PlainRoute, wrong_method
from despina.frontends.http.responses import Response
from despina.frontends.http.routes import OPENAI_PREFIXES, KServeRoutes
from despina.frontends.metrics.service import metrics_response
from despina.frontends.openai.errors import openai_error_response
from despina.transport.http1.parsing import HttpError, RequestHead
from despina.transport.http1.service import HttpService, Route

_SHARED = (*OPENAI_PREFIXES, "/health")  # with the HTTP port


def openai_service(engine: Engine, options: EndpointOptions, opened_during_drain: bool) -> HttpService:
    authenticator = Authenticator(options.api_key, options.http_access, opened_during_drain)
    routes = KServeRoutes(engine, authenticator, options.max_input_bytes)

    async def scrape(body: Buffer) -> Response:
        return metrics_response(engine)

    def find(head: RequestHead) -> Route:
        if head.path.startswith(_SHARED):
            return routes.find(head)
        try:
            if head.path.rstrip("/") != "/metrics" or not options.metrics:
                raise HttpError(404, f"Not Found: {quote(head.path)}; this port serves the OpenAI API, under /v1")
            authenticator.context(head.headers).require(Api.STATISTICS)
        except (ServingError, HttpError) as error:
            return ErrorRoute(error, describe=openai_error_response)
        return wrong_method(head, "GET") or PlainRoute(scrape, body_limit=0)

    return HttpService(find, openai_error_response, engine.allocate, engine.budget, "/health")
