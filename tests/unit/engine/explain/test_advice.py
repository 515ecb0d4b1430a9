"""Each fault is staged on the real engine under a fake clock, named in the report, and mended with its advice."""

import asyncio
import contextlib
import sys
import time

import onnxruntime
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.engine.explain import recorder
from tests.support import timed
from tests.support.repositories import onnx_model
from tests.support.simulation import TRIP_SECONDS, simulation
from tests.unit.engine.explain.steps import explain, follow, kinds, load_caller, load_sleeper, printed


@pytest.fixture
def sim(tmp_path):
    with simulation(tmp_path) as made:
        yield made


def shares(model):
    measured = model["measured"]
    found = {part.get("model", part["part"]): part["seconds"] for part in measured["time"]}
    assert sum(found.values()) == pytest.approx(measured["latency_seconds"]["mean"])
    return {name: seconds / sum(found.values()) for name, seconds in found.items()}


def test_a_healthy_model_gets_no_advice(sim):
    load_sleeper(sim, "alone", 0.05)
    load_sleeper(sim, "batched", 0.05, "dynamic_batching {}")
    sim.send("alone")
    sim.send("batched", clients=6)
    for name, requests in (("alone", 12), ("batched", 72)):
        model, advice = explain(sim, name)
        assert (advice, model["measured"]["requests"]) == ([], requests)
        assert model["measured"]["latency_seconds"]["p99"] >= model["measured"]["latency_seconds"]["p50"] >= 0.048
    model, _ = explain(sim, "alone")
    assert "goes to the model's own work" in model["summary"]
    assert {part["part"]: part["seconds"] for part in model["measured"]["time"]} == pytest.approx(
        {"receiving": 0, "queue": 0, "compute": 0.05, "copies": TRIP_SECONDS, "sending": 0}
    )


def test_an_overloaded_model_without_batching(sim):
    load_sleeper(sim, "crowded", 0.03)
    sim.send("crowded", clients=8, each=5)
    model, advice = explain(sim, "crowded")
    assert kinds(advice) == ["batching", "instances"]
    assert shares(model)["queue"] > 0.8

    follow(sim, advice[0])
    sim.send("crowded", clients=8, each=5)
    model, advice = explain(sim, "crowded")
    assert (advice, model["measured"]["requests"]) == ([], 40)  # what came before the reload is forgotten
    assert model["measured"]["batch_size"] > 2


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        pytest.param(timed.parameter("max_queue_seconds", 0.02), "batching", id="max_queue_seconds"),
        pytest.param("dynamic_batching { default_queue_policy { max_queue_size: 1 } }", "instances", id="queue size"),
    ],
)
def test_a_model_that_keeps_its_queue_short_by_refusing(sim, config, kind):
    load_sleeper(sim, "m", 0.05, config)

    async def request(number):
        await asyncio.sleep(number * 0.012)
        await sim.infer("m")

    sim.wait_all(map(request, range(100)))
    found = {each["kind"]: each["why"] for each in explain(sim, "m")[1]}
    assert "of the requests were refused for overload" in found[kind]


def test_several_instance_groups_grow_together(sim):
    load_sleeper(sim, "grouped", 0.05, "instance_group [{ kind: KIND_CPU }, { kind: KIND_CPU }]")
    sim.send("grouped", clients=16, each=3)
    (more,) = [each for each in explain(sim, "grouped")[1] if each["kind"] == "instances"]
    counts = [group.count for group in text_format.Parse(more["config"][0]["lines"], ModelConfig()).instance_group]
    assert (counts, more["title"]) == ([2, 2], "Run 4 instances, not 2")


def test_failed_batches_keep_an_instance_busy_too(sim):
    load_sleeper(sim, "failing", 0.05)
    for id in ("", *["wrong"] * 10, ""):
        sim.call("failing", id=id)
    measured = explain(sim, "failing")[0]["measured"]
    assert (measured["failures"], measured["busy_share"]) == (10, pytest.approx(1))  # the successes make a sixth


def test_a_batch_that_does_not_end(sim):
    load_sleeper(sim, "stuck")
    sim.send("stuck")
    requests = [sim.submit("stuck", seconds=60), sim.submit("stuck"), sim.submit("stuck")]
    sim.sleep(1.9)
    assert explain(sim, "stuck")[1] == []

    sim.sleep(0.2)
    model, advice = explain(sim, "stuck")
    assert kinds(advice) == ["stuck"] and f"--pid {model['instances'][0]['pid']}" in advice[0]["why"]
    assert "A batch has been running for 2.10 s, with 2 requests waiting" in printed(sim)

    sim.wait_all(requests)
    assert "stuck" not in kinds(explain(sim, "stuck")[1])


@pytest.mark.parametrize("strategy", ["oldest { max_candidate_sequences: 8", "direct { minimum_slot_utilization: 1"])
def test_a_sequence_batchers_delay(sim, strategy):
    name = strategy.split()[0]
    load_sleeper(sim, name, 0, f"sequence_batching {{ {strategy} max_queue_delay_microseconds: 40000 }} }}")
    for id in range(1, 13):
        assert sim.call(name, sequence_id=id, sequence_start=True, sequence_end=True).error is None
    model, advice = explain(sim, name)
    assert (model["batching"], kinds(advice)) == ("sequence", ["delay"])
    assert advice[0]["config"][0]["lines"] == f"sequence_batching {{ {name} {{ max_queue_delay_microseconds: 0 }} }}"


def test_sequences_that_wait_for_a_slot(sim):
    config = "sequence_batching { max_sequence_idle_microseconds: 50000 oldest { max_candidate_sequences: 1 } }"
    load_sleeper(sim, "narrow", 0, config)
    for id in range(1, 13):  # each waits until the one before has expired
        assert sim.call("narrow", sequence_id=id, sequence_start=True).error is None
    _, advice = explain(sim, "narrow")
    assert kinds(advice) == ["slots"] and "max_candidate_sequences: 4" in advice[0]["config"][0]["lines"]


def test_full_batches(sim):
    load_sleeper(sim, "full", 0.05, "dynamic_batching {}")
    sim.send("full", clients=40, each=4)
    model, advice = explain(sim, "full")
    assert model["measured"]["batches_closed_by"]["full"] > 0.5
    assert {each["kind"]: each["config"][0]["lines"] for each in advice}["batch_size"] == "max_batch_size: 16"


def test_a_delay_that_never_gathers_a_batch(sim):
    load_sleeper(sim, "patient", 0, "dynamic_batching { max_queue_delay_microseconds: 60000 }")
    sim.send("patient")
    model, advice = explain(sim, "patient")
    assert (kinds(advice), model["measured"]["batches_closed_by"]) == (["delay"], {"delay": 1})
    assert "gathers no batch" in advice[0]["title"]
    for words in (
        "goes to waiting in the queue",
        "100% waited out the delay",
        "1. patient: Remove the queue delay",
        "\n     dynamic_batching { max_queue_delay_microseconds: 0 }\n",
    ):
        assert words in printed(sim)

    follow(sim, advice[0])
    sim.send("patient")
    model, advice = explain(sim, "patient")
    assert (advice, model["measured"]["batches_closed_by"]) == ([], {"none_waiting": 1})


def test_a_bls_model_that_waits_for_slow_calls(sim):
    load_sleeper(sim, "slow", 0.03)
    load_sleeper(sim, "brisk", 0.005)
    load_caller(sim, "serial", ["slow", "brisk", "slow"])
    load_caller(sim, "parallel", ["slow", "slow", "slow"], timed.AT_ONCE)
    sim.send("serial")
    model, advice = explain(sim, "serial")
    assert "goes to calls to slow" in model["summary"]
    assert {part["model"]: part["count"] for part in model["measured"]["time"] if "model" in part} == {
        "slow": 2,
        "brisk": 1,
    }
    assert shares(model)["slow"] > shares(model)["brisk"] > 0
    assert kinds(advice) == ["serial_calls"]

    sim.send("parallel")
    model, advice = explain(sim, "parallel")
    assert model["measured"]["calls_overlap"] and shares(model)["slow"] > 0.99
    assert "serial_calls" not in kinds(advice)
    (calls,) = [part for part in model["measured"]["time"] if "model" in part]
    assert calls["seconds_each"] == pytest.approx(2 * (0.03 + TRIP_SECONDS))  # they end after 1, 2 and 3 batches
    assert calls["seconds_each"] > calls["seconds"] / calls["count"]


def test_a_bls_model_whose_calls_are_mostly_travel(sim):
    load_sleeper(sim, "leaf")
    load_caller(sim, "chatty", ["leaf"] * 50)
    sim.send("chatty")
    _, advice = explain(sim, "chatty")
    (grouping,) = [each for each in advice if each["kind"] == "worker_group"]
    assert [change["model"] for change in grouping["config"]] == ["chatty", "leaf"]

    follow(sim, grouping)
    sim.send("chatty")
    model, advice = explain(sim, "chatty")
    assert (model["worker_group"], advice) == ("chatty", [])
    assert [part["count"] for part in model["measured"]["time"] if part["part"] == "call"] == [50]


@pytest.mark.parametrize(
    ("config", "execute"),
    [
        pytest.param("", timed.AWAITING_EACH, id="async calls"),
        pytest.param(timed.parameter("EXECUTION_ENV_PATH", sys.prefix), timed.ONE_BY_ONE, id="another environment"),
    ],
)
def test_no_worker_group_is_advised_where_it_cannot_help(sim, config, execute):
    load_sleeper(sim, "leaf", 0, config)
    load_caller(sim, "chatty", ["leaf"] * 50, execute)
    sim.send("chatty")
    assert kinds(explain(sim, "chatty")[1]) == ["serial_calls"]


def test_an_ensembles_steps_and_their_advice(sim):
    timed.sleeper(sim.repository, "first", 0)
    timed.sleeper(sim.repository, "second", 0.03)
    timed.ensemble(sim.repository, "both", "first", "second")
    sim.load("both")
    sim.send("both", clients=8, each=4)
    model, advice = explain(sim, "both")
    assert model["steps"] == [
        {"model": "first", "version": "1", "after": []},
        {"model": "second", "version": "1", "after": [0]},
    ]
    assert shares(model)["second"] > 0.99
    assert (advice[0]["model"], advice[0]["kind"]) == ("second", "batching")


@contextlib.contextmanager
def onnx_runtime_on_one_core():
    """Makes each run take 0.25 s of one core, which the session's threads share, and has the recorder read that."""
    run, threads = onnxruntime.InferenceSession.run, {}

    def run_on_one_core(session, *arguments):
        time.sleep(0.25)
        count = session.get_session_options().intra_op_num_threads
        for thread in range(count):
            ran_ns, waited_ns = threads.get(thread, (0, 0))
            share_ns = 250_000_000 // count
            threads[thread] = ran_ns + share_ns, waited_ns + share_ns * (count - 1)
        return run(session, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime.InferenceSession, "run", run_on_one_core)
        patch.setattr(recorder, "read_threads", lambda pid: dict(threads))
        yield


def test_too_many_threads_for_the_cores(tmp_path):
    config = f'backend: "onnxruntime" {timed.BATCHES} instance_group [{{ count: 1 kind: KIND_CPU }}]'
    graph = "g (float[B, N] X) => (float[B, N] Y) { Y = Neg(X) }"
    onnx_model(tmp_path, "dense", config + timed.parameter("intra_op_thread_count", 16), graph)
    with simulation(tmp_path, "--cpus=1") as sim, onnx_runtime_on_one_core():
        sim.load("dense")
        sim.send("dense", each=20)
        model, advice = explain(sim, "dense")
        assert (kinds(advice), model["measured"]["cpu"]["threads"]) == (["threads"], 16)
        assert '"intra_op_thread_count" value { string_value: "1" }' in advice[0]["config"][0]["lines"]

        follow(sim, advice[0])
        sim.send("dense", each=20)
        model, advice = explain(sim, "dense")
        assert (advice, model["measured"]["cpu"]["cores_awaited"]) == ([], 0)


def test_the_recorder_sleeps_between_requests_and_misses_none(sim):
    load_sleeper(sim, "m")
    recording, model = sim.engine.recorder, sim.engine.registry.find("m", "")
    for requests in (1, 2):
        assert recording.is_asleep
        sim.call("m")
        assert not recording.is_asleep
        sim.sleep(2.1)
        assert recording.is_asleep
        assert [each.sums["requests"] for each in recording.slices(model)] == [1] * requests
