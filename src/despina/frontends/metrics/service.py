"""The metrics port, and the order of its page."""

import itertools
import weakref

from despina.core.buffers import Buffer
from despina.core.errors import quote
from despina.engine.engine import Engine
from despina.engine.stats.loop_lag import LoopLag
from despina.frontends.http.plain_route import ErrorRoute, PlainRoute, wrong_method
from despina.frontends.http.responses import Response, error_response
from despina.frontends.metrics.lifecycle import lifecycle_lines
from despina.frontends.metrics.machine import MachineMetrics
from despina.frontends.metrics.models import model_lines
from despina.frontends.metrics.on_demand import on_demand_lines
from despina.frontends.metrics.server import custom_lines, server_lines
from despina.transport.http1.parsing import HttpError, RequestHead
from despina.transport.http1.service import HttpService, Route, response_start

# A port gets a second service when the server drains, and the measurements must go on.
_meters: weakref.WeakKeyDictionary[Engine, tuple[LoopLag, MachineMetrics]] = weakref.WeakKeyDictionary()


def _meters_of(engine: Engine) -> tuple[LoopLag, MachineMetrics]:
    """Returns the engine's meters of loop lag and of the machine, which are made on first use."""
    if engine not in _meters:
        _meters[engine] = LoopLag(), MachineMetrics(engine.options.metrics, gpus=engine.options.config.gpus)
    return _meters[engine]


def metrics_page(engine: Engine) -> str:
    lag, machine = _meters_of(engine)
    lag.keep_measuring()
    sections = (
        model_lines(engine.registry, engine.options),
        lifecycle_lines(engine.registry, engine.options.namespacing),
        on_demand_lines(engine.on_demand, engine.options.namespacing) if engine.on_demand else (),
        server_lines(engine, lag),
        machine.lines(),
        custom_lines(engine.program_metrics() | engine.custom_metrics.families),
    )
    return "".join(itertools.chain(*sections))


def metrics_response(engine: Engine) -> Response:
    return response_start(200, "text/plain; charset=utf-8"), metrics_page(engine).encode(errors="replace")


def metrics_service(engine: Engine) -> HttpService:
    _meters_of(engine)

    async def scrape(body: Buffer) -> Response:
        return metrics_response(engine)

    def find(head: RequestHead) -> Route:
        if head.path.rstrip("/") != "/metrics":
            return ErrorRoute(HttpError(404, f"Not Found: {quote(head.path)}; this port serves only /metrics"))
        return wrong_method(head, "GET") or PlainRoute(scrape, body_limit=0)

    return HttpService(find, error_response, engine.allocate)
