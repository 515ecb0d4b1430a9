"""Each query of the shipped dashboard and alerts runs on a real Prometheus, which scrapes three servers under traffic.

The queries are read from the files. For one on a new metric, make a `serve_` or `make_` function produce its data.
"""

import itertools
import math
import os
import re
import string
import time

import pytest

from tests.integrations.prometheus.scraper import DASHBOARD, RULES, scraping
from tests.support.gated import serve_gated
from tests.support.installing import require
from tests.support.repositories import parameters, python_model
from tests.support.server import wait_for

PANELS = [panel for each in DASHBOARD["panels"] for panel in (each, *each.get("panels", ()))]
TARGETS = {f"{panel['title']}: {each['refId']}": each for panel in PANELS for each in panel.get("targets", ())}
VARIABLES = {each["name"]: each for each in DASHBOARD["templating"]["list"]}
ONE = "X", "INT32", [1], [1]
SELECTOR = re.compile(r"\b(?:up|(?:nv|despina)_\w+)\b(?:{[^}]*})?")


def serve_troubled(serve, repository, libraries):
    """A server on the stand-in GPUs, with the default metric flags."""
    environment = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    environment |= {"LD_LIBRARY_PATH": str(libraries), "STAND_IN_LOG": os.devnull}
    tensors = 'input [{ name: "X" data_type: TYPE_INT32 dims: [1] }]'
    python_model(repository, "unloadable", tensors, "raise RuntimeError('no weights')")
    on_cpu = "instance_group [{ kind: KIND_CPU }]"
    short_queue = "dynamic_batching { default_queue_policy { max_queue_size: 1 } }"
    tag = 'metric_tags { key: "team" value: "search" }'  # a further label, which must not upset a join
    configs = {"good": on_cpu, "crashing": on_cpu + tag, "stuck": on_cpu + short_queue + tag}
    return serve_gated(lambda *flags: serve(*flags, env=environment), repository, "--exit-on-error=false", **configs)


def make_trouble(good, crashing, stuck):
    """Returns the requests that hang until `stuck` releases "hold"."""
    assert [good.call("a", rows=rows).status for rows in (2, 6)] == [200] * 2
    hanging = [stuck.run("hold"), stuck.enqueue("queued")]
    assert stuck.call("refused").status == 503
    assert crashing.call("a").status == 200
    assert [crashing.call("os._exit").status for _ in range(2)] == [500] * 2
    assert crashing.call("a").status == 200
    (crashing.folder / "broken").touch()
    assert crashing.call("os._exit").status == 500
    return hanging


def serve_on_demand(serve, repository):
    """A server with a model that has a failing shadow, and one that fails to load, is mended, loads and is evicted."""
    flags = "--model-control-mode=on-demand", "--model-idle-secs=1", "--load-model=tried"
    tensors = 'input [{ name: "X" data_type: TYPE_INT32 dims: [1] }]'
    source = "class TritonPythonModel:\n    def execute(self, requests):\n        return [%s for _ in requests]"
    python_model(
        repository, "tried", tensors + parameters(shadow_version="2"), source % "pb_utils.InferenceResponse([])"
    )
    python_model(repository, "tried", None, source % "1 / 0", 2)
    python_model(repository, "evicted", tensors, "raise RuntimeError('no weights')")
    server = serve(repository, *flags)
    assert server.infer("evicted", ONE).status != 200
    python_model(repository, "evicted", None, source % "pb_utils.InferenceResponse([])")
    wait_for(lambda: server.infer("evicted", ONE).status == 200, "the mended model to load")
    wait_for(lambda: 'despina_model_state{model="evicted"' not in server.metrics(), "its eviction")
    return server


class Site:
    """A healthy server, a troubled one, one that loads on demand, and their Prometheus."""

    def __init__(self, prometheus, *servers):
        self.prometheus, self.instances = prometheus, [server.metrics_address for server in servers]
        self.healthy, self.troubled, self.on_demand = self.instances

    def expand(self, expression, **chosen):
        """Fills in the variables as Grafana does. Those not `chosen` have their defaults."""
        values = {"instance": f"({'|'.join(self.instances)})".replace(".", r"\\."), "__rate_interval": "5m"}
        values |= {"model": VARIABLES["model"]["allValue"], "top": VARIABLES["top"]["current"]["value"]}
        return string.Template(expression).substitute(values | {"__range": "1h"} | chosen)

    def draw(self, title, **chosen):
        """The labels and the last value of each series that a panel's query draws."""
        expression, now = self.expand(TARGETS[title]["expr"], **chosen), time.time()
        if TARGETS[title].get("instant"):
            return self.prometheus.query(expression)
        found = self.prometheus.get("query_range", query=expression, start=now - 60, end=now + 0.01, step=0.5)
        return [(each["metric"], float(each["values"][-1][1])) for each in found["result"]]

    def alerting(self, instance):
        """The alerts whose condition holds now."""
        found = {alert: self.prometheus.query(rule["expr"]) for alert, rule in RULES.items()}
        return {alert for alert in found if any(labels["instance"] == instance for labels, _ in found[alert])}


@pytest.fixture(scope="module")
def site(serve_for_module, tmp_path_factory, stand_in_libraries):
    require("prometheus", "promtool")
    folder = tmp_path_factory.mktemp
    healthy, busy, _ = serve_gated(serve_for_module, folder("healthy"), busy="", idle="")
    troubled, good, crashing, stuck = serve_troubled(serve_for_module, folder("troubled"), stand_in_libraries)
    on_demand = serve_on_demand(serve_for_module, folder("on_demand"))
    with scraping(folder("prometheus"), healthy, troubled, on_demand) as prometheus:
        assert [on_demand.infer("tried", ONE).status for _ in range(2)] == [200] * 2
        assert [busy.call("a").status for _ in range(3)] == [200] * 3
        hanging = make_trouble(good, crashing, stuck)
        try:
            scraped = f"count(timestamp(up) > {time.time() + 1} and up == 1) == 3"
            wait_for(lambda: prometheus.query(scraped), "the traffic to be scraped")
            yield Site(prometheus, healthy, troubled, on_demand)
        finally:
            stuck.release("hold")
            assert [each.result().status for each in hanging] == [200] * 2


@pytest.mark.parametrize("title", TARGETS)
def test_a_panel_has_data_and_a_name_for_each_line(site, title):
    drawn = site.draw(title)
    shown = re.findall(r"{{(\w+)}}", TARGETS[title].get("legendFormat", ""))

    assert any(math.isfinite(value) for _, value in drawn)
    assert len({tuple(labels[name] for name in shown) for labels, _ in drawn}) == len(drawn)


@pytest.mark.parametrize("title", TARGETS)
def test_a_panel_follows_the_variables(site, title):
    assert site.draw(title, instance="elsewhere") == []
    for selector in SELECTOR.findall(TARGETS[title]["expr"]):
        series = site.prometheus.query(site.expand(selector))
        assert series, selector
        assert 'instance=~"$instance"' in selector
        assert ('model=~"$model"' in selector) == ("model" in series[0][0])


@pytest.mark.parametrize("title", TARGETS)
def test_a_panel_by_model_draws_only_the_top_ones(site, title):
    models = {labels["model"] for labels, _ in site.draw(title, top="1") if "model" in labels}

    assert len(models) <= 1
    # Without it, topk chooses anew at each step, and a graph can end up with a line for every model.
    assert not models or "@ end()" in TARGETS[title]["expr"]


def test_the_panels_show_what_happened(site):
    def values(title, label=None, **chosen):
        return {labels.get(label): value for labels, value in site.draw(f"{title}: A", **chosen)}

    assert values("Servers up") == {None: 3}
    assert values("Models loaded") == {None: 6}
    assert values("Versions down") == values("Waiting") == {None: 1}
    assert values("Failed", model="crashing") == {None: pytest.approx(3 / 5, rel=0.25)}
    assert {reason for reason, n in values("Failures by reason", "reason").items() if n} == {"BACKEND", "REJECTED"}
    assert values("Mean batch size (top $top)", "model", top="1") == {"good": pytest.approx(4, rel=0.25)}
    assert values("Worker restarts (top $top)", "model").keys() == {"crashing"}
    assert values("Loads by outcome", "outcome") == {"succeeded": 8, "failed": 2, "timed_out": 0, "interrupted": 0}
    assert values("Share by version (top $top)", "version") == {"1": 1, "2": 0}
    assert values("Shadow mismatches (top $top)", "model") == {"tried": 1}
    assert {outcome for outcome, n in values("Shadow copies by outcome", "outcome").items() if n} == {"failed"}
    assert values("Model memory (top $top)", "model").keys() == {"tried"}
    assert set(values("GPU utilization", "gpu_uuid", instance=site.troubled).values()) == {0.25}


def test_the_variables_offer_every_server_and_model(site):
    offered = {}
    for name, variable in VARIABLES.items():
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            offered[name] = set(site.prometheus.get(f"label/{label}/values", **{"match[]": site.expand(selector)}))

    assert all(offered.values())
    assert offered["instance"] == set(site.instances)
    assert offered["model"] >= {"busy", "idle", "good", "unloadable", "evicted"}


@pytest.mark.parametrize("alert", RULES)
def test_an_alert_reads_series_that_exist(site, alert):
    selectors = SELECTOR.findall(RULES[alert]["expr"])

    assert selectors
    assert [each for each in selectors if not site.prometheus.query(each)] == []


def test_the_alerts_find_the_troubled_server_and_not_the_healthy_one(site):
    expected = "ModelDown ModelStuck RequestsFailing ModelLoadFailed WorkersKeepDying RefusingRequests"

    assert site.alerting(site.troubled) >= {f"Despina{name}" for name in expected.split()}
    wait_for(lambda: not site.alerting(site.healthy), "no alert")  # a busy machine can make the event loop lag


def test_a_failing_shadow_and_an_evicted_model_fire_no_alert(site):
    shadow_failures = 'rate(nv_inference_request_failure{model="tried",version="2",reason="BACKEND"}[5m]) > 0'

    assert site.prometheus.query(shadow_failures)
    wait_for(lambda: not site.alerting(site.on_demand), "no alert")


def test_the_panels_are_described_and_do_not_overlap():
    graphs = [panel for panel in PANELS if panel["type"] != "row"]
    places = [[panel["gridPos"][key] for key in "xywh"] for panel in DASHBOARD["panels"]]
    cells = [cell for x, y, w, h in places for cell in itertools.product(range(x, x + w), range(y, y + h))]

    assert len(set(cells)) == len(cells)
    assert max(x for x, _ in cells) < 24
    assert len({panel["id"] for panel in PANELS}) == len(PANELS)
    assert len(TARGETS) == sum(len(panel["targets"]) for panel in graphs)
    assert all(panel["description"] and panel["datasource"]["uid"] == "${datasource}" for panel in graphs)
