"""The manual's page of routes lists what the server's route tables hold."""

import itertools
import re

import pytest

from despina.engine.engine import Engine
from despina.engine.options import EngineOptions
from despina.frontends import services
from despina.frontends.endpoint_options import EndpointOptions
from despina.frontends.http.route_tables import ROUTES
from tests.support.installing import CHECKOUT

MANUAL = (CHECKOUT / "docs/reference/routes.md").read_text()


@pytest.fixture
def engine():
    return Engine(EngineOptions(repositories=()))


def table_rows(heading):
    """Returns the rows of a section's tables. Each cell is the list of its words in backticks."""
    section = MANUAL.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = re.findall(r"^\| (`.*) \|$", section, re.MULTILINE)
    return [[re.findall(r"`(.*?)`", cell) for cell in line.split(" | ")] for line in lines]


def spellings(path):
    """Returns the path with and without each of its parts in square brackets."""
    optional = re.search(r"\[([^][]*)\]", path)
    if not optional:
        return {path.replace("/versions/N", "/versions/1")}
    before, after = path[: optional.start()], path[optional.end() :]
    return spellings(before + after) | spellings(before + optional[1] + after)


def test_each_http_route_in_a_table_is_listed_with_its_api():
    listed = set()
    for methods, written, _, apis in table_rows("The HTTP port"):
        for method, path in itertools.product(methods, set().union(*map(spellings, written))):
            # As in the server, the first match wins: /v2/models/stats is not the metadata of a model "stats".
            if row := next((row for row in ROUTES if row.method == method and re.fullmatch(row.pattern, path)), None):
                listed.add((method, row.pattern, apis[0]))

    assert listed == {(row.method, row.pattern, row.api.value) for row in ROUTES}


def test_the_grpc_methods_are_those_listed(engine):
    listed = set()
    for *service_cell, methods, _, _ in table_rows("The gRPC port"):
        names = service_cell[0] if service_cell else ["inference.GRPCInferenceService"]
        listed |= {f"/{name}/{method}" for name in names for method in methods}

    service = services.grpc_service(
        engine, EndpointOptions(http=None, grpc=None, metrics=None), opened_during_drain=False
    )

    assert listed == {*service.unary, *service.streaming}
