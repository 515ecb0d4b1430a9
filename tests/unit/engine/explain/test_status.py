"""What the status page is told, by the real engine under a fake clock."""

import asyncio
import re

import pytest

from despina.core.errors import Code, ServingError
from despina.engine.explain import recorder
from despina.engine.inference.access import Authenticator
from despina.engine.inference.access_rules import PortAccess, Restriction
from despina.engine.inference.context import TRUSTED_CONTEXT, Api, RequestContext
from tests.support import timed
from tests.support.repositories import python_model
from tests.support.simulation import simulation

SECOND_OF_THREE = """
class TritonPythonModel:
    calls = 0

    def execute(self, requests):
        self.calls += 1
        time.sleep(0.09 if self.calls % 3 == 2 else 0.005)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", r.inputs()[0].as_numpy())]) for r in requests]
"""
QUOTES_ITS_INPUT = """
class TritonPythonModel:
    def execute(self, requests):
        raise ValueError(f"first {requests[0].request_id() * 1000} last")
"""


@pytest.fixture
def sim(tmp_path):
    with simulation(tmp_path) as made:
        yield made


def load_sleeper(sim, name, seconds=0):
    timed.sleeper(sim.repository, name, seconds)
    sim.load(name)


def row(sim, name, context=TRUSTED_CONTEXT):
    (found,) = [each for each in sim.status(context=context)["models"] if each["name"] == name]
    return found


def without(api):
    context = RequestContext()
    context.denied = {api: ServingError(Code.RESTRICTED, "restricted")}
    return context


def step_times(sim, name):
    version = sim.status(name)["versions"][0]
    return version, [round(part["seconds"], 3) for part in version["measured"]["time"] if part["part"] == "step"]


def test_a_model_in_three_steps_has_a_time_for_each(sim):
    python_model(sim.repository, "m", timed.BATCHES, SECOND_OF_THREE)
    timed.chain(sim.repository, "e", *[("m", -1)] * 3)
    sim.load("e")
    sim.send("e")
    version, times = step_times(sim, "e")
    assert times == [0.005, 0.09, 0.005]
    assert "goes to the step m (step 2)" in version["summary"]


def test_steps_are_timed_by_version_and_afresh_after_a_reload(sim):
    timed.versions(sim.repository, "m", 0.01, 0.05)
    for steps, expected in (([2, 1, 2], [0.05, 0.01, 0.05]), ([1, 2], [0.01, 0.05])):
        timed.chain(sim.repository, "e", *(("m", each) for each in steps))
        sim.load("e")
        sim.send("e")
        version, times = step_times(sim, "e")
        assert ([int(step["version"]) for step in version["steps"]], times) == (steps, expected)


def test_failures_show_until_later_requests_have_succeeded(sim):
    load_sleeper(sim, "m", 0.1)
    for number in range(100):
        sim.call("m", id="wrong" * (number < 79))
    sim.sleep(600)
    found = row(sim, "m")
    assert (found["condition"], found["recent"]) == ("failing", {"requests": 21, "failures": 79})
    assert "AssertionError" in found["latest_failure"]["message"] and found["latest_failure"]["seconds_ago"] > 600
    assert sim.status("m")["versions"][0]["summary"].startswith("79 of 100 requests failed.")
    sim.send("m", each=30)
    assert (row(sim, "m")["condition"], row(sim, "m")["latest_failure"]) == ("ready", None)


def test_a_failures_text_is_bounded(sim):
    python_model(sim.repository, "m", timed.BATCHES, QUOTES_ITS_INPUT)
    sim.load("m")
    sim.call("m", id="private")
    message = row(sim, "m")["latest_failure"]["message"]
    assert "first private" in message and "private last" in message and len(message) < 1100


@pytest.mark.parametrize(
    ("groups", "sent", "is_shown"),
    [
        ([], [], False),  # with the API key alone
        (["statistics"], [0], True),
        (["logging"], [0], True),
        (["logging"], [], False),
        (["trace"], [0], False),
        (["statistics inference"], [0], False),
        (["statistics", "logging"], [0], False),
    ],
)
def test_a_failures_text_is_only_for_those_with_an_operators_secret(sim, groups, sent, is_shown):
    python_model(sim.repository, "m", timed.BATCHES, QUOTES_ITS_INPUT)
    timed.chain(sim.repository, "e", ("m", -1))
    sim.load("e")
    sim.call("e", id="private (private.py, line 1)")
    rules = [
        Restriction(apis=frozenset(map(Api, each.split())), header=f"h{n}", value="s") for n, each in enumerate(groups)
    ]
    headers = {"x-api-key": "key"} | {f"h{n}": "s" for n in sent}
    context = Authenticator("key", PortAccess(restrictions=tuple(rules))).context(headers)
    for told in (sim.status("", context), sim.status("e", context), sim.wait(sim.engine.explain(context))):
        assert ("private" in str(told)) == is_shown
    for name in "em":
        assert re.fullmatch(r"ValueError \(model.py, line \d+\)", row(sim, name, context)["latest_failure"]["cause"])


def test_a_step_that_a_rollout_shares_out_names_no_version(sim):
    timed.versions(sim.repository, "m", 0, 0)
    with (sim.repository / "m/config.pbtxt").open("a") as config:
        config.write(timed.parameter("version_weights", "1:90,2:10"))
    timed.chain(sim.repository, "e", ("m", -1), ("m", 2))
    sim.load("e")
    assert [step["version"] for step in sim.status("e")["versions"][0]["steps"]] == [None, "2"]


def test_a_shadow_gets_no_advice(sim):
    timed.versions(sim.repository, "m", 0.001, 0.001)
    with (sim.repository / "m/config.pbtxt").open("a") as config:
        config.write(timed.parameter("shadow_version", 2) + "dynamic_batching { max_queue_delay_microseconds: 50000 }")
    sim.load("m")
    sim.send("m", each=30)
    sim.sleep(10)
    report = sim.status("m")
    shadow = report["versions"][1]
    assert shadow["is_shadow"] and "waiting in the queue" in shadow["summary"]
    assert len(report["advice"]) == 1  # the real version's, which waits as long


def test_a_model_that_hangs_is_stuck_and_so_is_its_ensemble(sim):
    timed.sleeper(sim.repository, "m", 0.01)
    timed.chain(sim.repository, "e", ("m", -1))
    sim.load("e")
    sim.send("e")
    hanging = sim.submit("e", seconds="100")
    sim.sleep(5)
    assert [row(sim, name)["condition"] for name in "em"] == ["stuck", "stuck"]
    sim.wait(hanging)
    assert [row(sim, name)["condition"] for name in "em"] == ["ready", "ready"]


def test_a_model_busy_with_slow_requests_has_a_rate_and_a_latency(sim):
    load_sleeper(sim, "m", 5)
    requests = [sim.submit("m") for _ in range(8)]
    sim.sleep(4)
    assert (row(sim, "m")["condition"], round(row(sim, "m")["now"]["running_seconds"])) == ("ready", 4)
    sim.sleep(1.5)
    for _ in range(30):
        now = row(sim, "m")["now"]
        assert now["requests_per_second"] == pytest.approx(0.2, rel=0.05) and now["latency_seconds"] >= 5
        sim.sleep(1)
    sim.sleep(200)
    assert requests[-1].done() and row(sim, "m")["now"]["requests_per_second"] == 0


def test_each_model_that_does_not_serve_says_why_once(sim):
    for name in ("idle", "gone", "reloaded"):
        timed.sleeper(sim.repository, name)
    timed.chain(sim.repository, "orphan", ("gone", -1))
    python_model(sim.repository, "broken", timed.BATCHES, "raise ValueError('x' * 20000)")
    sim.load("orphan", "reloaded")
    sim.wait(sim.engine.unload(TRUSTED_CONTEXT, "gone"))
    (sim.repository / "reloaded/config.pbtxt").write_text("nonsense")
    for name in ("broken", "reloaded"):
        with pytest.raises(ServingError):
            sim.load(name)
    sim.sleep(5)
    assert sim.status("idle")["interfaces"] == {}
    assert [(each["name"], each["condition"]) for each in sim.status()["models"]] == [
        ("broken", "failed"),
        ("gone", "unloaded"),
        ("idle", "not_loaded"),
        ("orphan", "unloaded"),
        ("reloaded", "degraded"),
    ]
    assert "nonsense" in row(sim, "reloaded")["reason"] and len(row(sim, "broken")["reason"]) < 400
    assert len(sim.explain("reloaded")["models"]) == 1

    client = without(Api.MODEL_REPOSITORY)
    assert [(each["name"], "reason" in each) for each in sim.status(context=client)["models"]] == [("reloaded", False)]
    with pytest.raises(ServingError, match="'broken' is not found"):
        sim.status("broken", client)


@pytest.mark.parametrize("pause", [0, 1.25])
def test_many_busy_models_are_sampled_less_often_and_their_figures_hold(sim, monkeypatch, pause):
    monkeypatch.setattr(recorder, "_MODELS_PER_SECOND", 0.4)  # so 4 models are sampled as 200 are
    ended, end_slice = [], recorder._end_slice
    monkeypatch.setattr(recorder, "_end_slice", lambda *arguments: ended.append(end_slice(*arguments)))

    rate = 1 / (0.5 + pause)

    async def client(name):
        for _ in range(round(40 * rate)):
            await sim.infer(name)
            await asyncio.sleep(pause)

    for name in "abcd":
        load_sleeper(sim, name, 0.5)
    clients = [sim.clock.loop.create_task(client(name)) for name in "abcd"]
    sim.sleep(5)
    for _ in range(15):
        sim.sleep(2)
        now = row(sim, "a")["now"]
        assert (now["requests_per_second"], now["latency_seconds"]) == pytest.approx((rate, 0.5), rel=0.25)
    assert len(ended) == 4 * 4
    sim.call("a", id="wrong")
    assert row(sim, "a")["recent"]["failures"] == 1  # which does not wait for a tick
    sim.wait_all(clients)
    sim.sleep(25)
    assert row(sim, "a")["now"]["requests_per_second"] == 0
