"""A real Prometheus scrapes the server on loopback, and runs the queries of the docs."""

import json
import re
import subprocess

import pytest

from tests.integrations.prometheus.scraper import scraping
from tests.support.gated import serve_gated
from tests.support.installing import CHECKOUT, require
from tests.support.repositories import onnx_model, parameters

DOCS = (CHECKOUT / "docs/reference/metrics.md").read_text()
TEXT = 'a"} 1\nup{job="x\\ż'
CONFIG = f"""
response_cache {{ enable: true }}
metric_tags {{ key: "_name__" value: {json.dumps(TEXT, ensure_ascii=False)} }}
"""
FLAGS = [f"--metrics-config={kind}_latencies=true" for kind in ("summary", "histogram")]


@pytest.fixture(scope="module")
def model(serve_for_module, tmp_path_factory):
    require("prometheus", "promtool")
    flags = [*FLAGS, "--cache-config=local,size=1048576", "--model-control-mode=on-demand", "--load-model=*"]
    configs = {"m": CONFIG, "streaming": "model_transaction_policy { decoupled: true }"}
    repository = tmp_path_factory.mktemp("models")
    for version in (1, 2):
        config = parameters(shadow_version="2")
        onnx_model(repository, "shadowed", config, "g (float[1] X) => (float[1] Y) { Y = Neg(X) }", version)
    _, model, _ = serve_gated(serve_for_module, repository, *flags, **configs)
    assert [model.call("a", rows=rows).status for rows in (1, 1, 4)] == [200] * 3
    return model


@pytest.fixture(scope="module")
def query(model, tmp_path_factory):
    with scraping(tmp_path_factory.mktemp("prometheus"), model.server) as prometheus:
        yield prometheus.query


def test_promql_finds_what_was_served(query):
    assert query('sum by (model) (nv_inference_request_success{model="m"})') == [({"model": "m"}, 3)]
    assert query('histogram_quantile(1, sum by (le) (despina_batch_size_bucket{model="m"}))') == [({}, 4)]
    assert query("sum(nv_cache_hit_summary_per_model_count)") == [({}, 1)]


def test_a_tag_stays_text(query):
    ((labels, _),) = query('nv_inference_count{model="m"}')

    assert labels["_name__"] == TEXT
    assert len(query("up")) == 1


def test_the_queries_in_the_docs_run(query):
    (block,) = re.findall(r"```promql\n(.*?)```", DOCS, re.DOTALL)
    for expression in block.split("\n\n"):
        query(expression)


def test_the_docs_name_all_of_our_metrics_and_no_others(model):
    served = set(re.findall(r"# TYPE (despina_\w+)", model.server.metrics()))

    assert {re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(r"despina_\w+", DOCS)} == served


def test_promtool_objects_only_to_tritons_names(model):
    page = model.server.metrics()
    result = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True, text=True)

    assert [line for line in (result.stdout + result.stderr).splitlines() if not line.startswith("nv_")] == []
