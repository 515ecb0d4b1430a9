"""`promtool test rules` shows when each shipped alert fires, and when it does not."""

import json
import re

import pytest

from tests.integrations.prometheus.scraper import RULES, RULES_FILE
from tests.support.installing import CHECKOUT, require, run

MODEL = 'model="m",version="1"'
SUCCESS, WAITING = f"nv_inference_request_success{{{MODEL}}}", f"nv_inference_pending_request_count{{{MODEL}}}"
INSTANCES, RESTARTS = f"despina_instances_up{{{MODEL}}}", f"despina_worker_restarts_total{{{MODEL}}}"
REFUSALS = f'despina_refusals_total{{{MODEL},cause="deadline"}}'
READY = f'despina_model_state{{{MODEL},state="ready"}}'
SHADOW = {f'despina_shadow_requests_total{{{MODEL},outcome="agreed"}}': "0x30"}
ON_DEMAND = "despina_on_demand_loads_total{}"
UP, LIMIT, HELD = "up{}", "despina_pending_limit_bytes{}", "despina_held_requests{}"


def failures(reason):
    return f'nv_inference_request_failure{{{MODEL},reason="{reason}"}}'


def loads(outcome):
    return f'despina_model_loads_total{{model="m",outcome="{outcome}"}}'


def lag(short):
    """Of 100 samples a minute, `short` are under 10 ms, and the others under 1 s."""
    counts = {"0.01": short, "1": 100, "+Inf": 100}
    return {f'despina_event_loop_lag_seconds_bucket{{le="{bound}"}}': f"0+{n}x30" for bound, n in counts.items()}


# Each case has a sample a minute for 30 minutes, in promtool's notation. "0+5x30" counts up from 0 in steps of 5.
# An alert of FIRING fires at the end, and no other does. One of SILENT never fires.
FIRING = {
    "DespinaServerDown": {"for 20 minutes": {UP: "1x9 0x20", LIMIT: "8x9 stale"}},
    "DespinaModelDown": {"for 5 minutes": {INSTANCES: "1x25 0x4"}},
    "DespinaModelStuck": {"after it served": {WAITING: "0x9 3x20", SUCCESS: "0+5x9 45x20"}},
    "DespinaRequestsFailing": {
        "a tenth": {SUCCESS: "0+90x30", failures("BACKEND"): "0+10x30", failures("OTHER"): "0x30"},
        "all": {SUCCESS: "0x30", failures("BACKEND"): "0+1x30"},
    },
    "DespinaModelLoadFailed": {
        "before the first scrape": {loads("failed"): "1x30", loads("timed_out"): "0x30"},
        "on demand": {loads("failed"): "1x30", loads("succeeded"): "0x30", ON_DEMAND: "1x30"},
        "a canary in a first load": {loads("failed"): "_x25 1x5", READY: "_x25 1x5", LIMIT: "8x30"},
        "while the old copy serves": {loads("timed_out"): "0x25 1x4", READY: "1x30"},
    },
    "DespinaWorkersKeepDying": {"three times": {RESTARTS: "0x20 1 2 3x7"}},
    "DespinaRefusingRequests": {"a tenth": {SUCCESS: "0+90x30", failures("REJECTED"): "0+10x30", REFUSALS: "0+10x30"}},
    "DespinaSendersHeldBack": {"for 10 minutes": {HELD: "0x20 4x9"}},
    "DespinaEventLoopSaturated": {"half of the time": lag(50)},
}
SILENT = {
    "DespinaServerDown": {"a restart": {UP: "1x9 0 1x19", LIMIT: "8x9 stale 8x19"}, "another program": {UP: "0x30"}},
    "DespinaModelDown": {"a restart": {INSTANCES: "1x9 0 1x19"}, "an unload": {INSTANCES: "1x9 stale"}},
    "DespinaModelStuck": {
        "idle": {WAITING: "0x30", SUCCESS: "7x30"},
        "a batch job": {WAITING: "500x30", SUCCESS: "0+1x30"},
    },
    "DespinaRequestsFailing": {
        "idle": {SUCCESS: "7x30", failures("BACKEND"): "7x30"},
        "one in a hundred": {SUCCESS: "0+99x30", failures("BACKEND"): "0+1x30"},
        "a lone request": {SUCCESS: "0x30", failures("BACKEND"): "0x9 1x20"},
        "invalid requests": {SUCCESS: "0x30", failures("BACKEND"): "0x30", failures("OTHER"): "0+50x30"},
    },
    "DespinaModelLoadFailed": {
        "fixed long ago": {loads("failed"): "1x30", READY: "1x30", LIMIT: "8x30"},
        "fixed, then evicted": {
            loads("failed"): "1x30",
            loads("succeeded"): "1x30",
            READY: "1x9 stale",
            ON_DEMAND: "2x30",
        },
        "interrupted": {loads("failed"): "0x30", loads("interrupted"): "0x9 1x20"},
    },
    "DespinaWorkersKeepDying": {
        "twice, which Prometheus extrapolates to 2.5": {RESTARTS: "_x20 5 6 7x8"},
        "a new server": {RESTARTS: "9x9 0x20"},
    },
    "DespinaRefusingRequests": {
        "idle": {SUCCESS: "7x30", failures("REJECTED"): "7x30", REFUSALS: "7x30"},
        "a burst": {SUCCESS: "0+90x30", failures("REJECTED"): "0x9 500x20", REFUSALS: "0x9 500x20"},
    },
    "DespinaSendersHeldBack": {"a burst": {HELD: "0x9 4x2 0x17"}},
    "DespinaEventLoopSaturated": {"now and then": lag(95)},
}
for name in ("ModelDown", "ModelStuck", "RequestsFailing", "WorkersKeepDying", "RefusingRequests"):
    SILENT[f"Despina{name}"] |= {f"a shadow: {why}": each | SHADOW for why, each in FIRING[f"Despina{name}"].items()}


def case(name, series, expression, *labels):
    """A test for promtool: at the end, `expression` gives a 1 for each set of `labels`."""
    target = '{job="inference",instance="host:8002",'
    inputs = [{"series": each.replace("{", target), "values": values} for each, values in series.items()]
    check = {"expr": expression, "eval_time": "30m", "exp_samples": [{"labels": each, "value": 1} for each in labels]}
    return {"name": name, "interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


@pytest.mark.parametrize("alert", RULES)
def test_an_alert_fires_when_it_should_and_only_then(alert, tmp_path):
    require("promtool")
    assert FIRING.get(alert), "add a case in which the alert fires"
    assert SILENT.get(alert), "add a case in which it does not"
    shown = set(re.findall(r"\$labels\.(\w+)", str(RULES[alert]["annotations"])))
    filled = "".join(f',{label}!=""' for label in shown)
    firing = f'count by (alertname) (ALERTS{{alertstate="firing"{filled}}})'
    tests = [case(*each, firing, f'{{alertname="{alert}"}}') for each in FIRING[alert].items()]
    tests += [case(*each, 'count_over_time(ALERTS{alertstate="firing"}[1h])') for each in SILENT[alert].items()]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(RULES_FILE)], "tests": tests}))

    run("promtool", "test", "rules", tmp_path / "tests.yml")


@pytest.mark.parametrize("alert", RULES)
def test_an_alert_says_how_urgent_it_is_and_what_to_do(alert):
    assert RULES[alert]["labels"]["severity"] in ("warning", "critical")
    assert "$labels.instance" in RULES[alert]["annotations"]["summary"]
    assert RULES[alert]["annotations"]["description"]


def test_the_docs_list_each_alert_with_its_severity():
    listed = re.findall(r"\| `(Despina\w+)` \| (\w+) \|", (CHECKOUT / "docs/how-to/monitoring.md").read_text())

    assert dict(listed) == {alert: rule["labels"]["severity"] for alert, rule in RULES.items()}
