"""The first advice is safe, and likely to help by what was measured."""

import pytest

from despina.engine.explain import recorder
from tests.support import timed
from tests.support.repositories import python_model
from tests.support.simulation import simulation
from tests.unit.engine.explain.steps import explain, follow, kinds, load_sleeper, printed

EACH_REQUEST = """
class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.05 * len(requests))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", r.inputs()[0].as_numpy())]) for r in requests]
"""
STACKED = """
class TritonPythonModel:
    def execute_stacked(self, inputs):
        time.sleep(%s)
        return {"Y": inputs["X"]}
"""
CROWD = {"clients": 16, "each": 4}


@pytest.fixture
def sim(tmp_path):
    with simulation(tmp_path) as made:
        yield made


@pytest.fixture
def use_cores(sim, monkeypatch):
    def use(cores):
        if cores is not None:
            monkeypatch.setattr(recorder, "read_threads", lambda pid: {1: (round(cores * sim.clock.now_ns), 0)})

    return use


def load(sim, source, config=timed.BATCHES):
    python_model(sim.repository, "m", config, source)
    sim.load("m")


def unbatched(dims):
    return timed.BATCHES.replace("max_batch_size: 8", "max_batch_size: 0").replace("[-1]", dims)


def advice_under(sim, **load):
    sim.send("m", **load)
    return explain(sim, "m")[1]


def latency(sim):
    return explain(sim, "m")[0]["measured"]["latency_seconds"]["mean"]


@pytest.mark.parametrize(
    ("cores", "first"), [(None, "instances"), (0.02, "instances"), (1, "instances"), (8, "capacity")]
)
@pytest.mark.parametrize(("dims", "words"), [("[1, 4]", "changes"), ("[-1, 4]", "limits")])
def test_a_new_batch_dimension_comes_last_and_says_what_it_breaks(sim, use_cores, cores, first, dims, words):
    use_cores(cores)
    load(sim, EACH_REQUEST, unbatched(dims))
    advice = advice_under(sim, **CROWD)
    assert (advice[0]["kind"], advice[-1]["kind"], advice[-1]["needs"]) == (first, "batching", "clients")
    assert f"Turn on dynamic batching, which {words} its clients' shapes" in printed(sim)


@pytest.mark.parametrize("config", [timed.BATCHES, unbatched("[1, 4]")])
@pytest.mark.parametrize("cores", [0.02, 1])
def test_the_first_advice_helps_a_model_that_loops_over_its_requests(sim, use_cores, cores, config):
    use_cores(cores)
    load(sim, EACH_REQUEST, config)
    first, before = advice_under(sim, **CROWD)[0], latency(sim)
    assert (first["kind"], first["needs"]) == ("instances", "config")
    follow(sim, first)
    sim.send("m", **CROWD)
    assert latency(sim) < before / 3


@pytest.mark.parametrize(
    ("cores", "order"), [(0.02, "batching instances"), (1, "instances batching"), (8, "batching capacity")]
)
def test_a_model_that_computes_whole_batches(sim, use_cores, cores, order):
    use_cores(cores)
    load(sim, STACKED % 0.05)
    assert kinds(advice_under(sim, **CROWD)) == order.split()


@pytest.mark.parametrize(
    ("word", "needs", "first"), [("def", "code", "instances"), ("async def", "config", "concurrent_batches")]
)
def test_overlap_comes_first_only_if_the_code_is_ready_for_it(sim, use_cores, word, needs, first):
    use_cores(0.02)
    load(sim, EACH_REQUEST.replace("def", word))
    advice = advice_under(sim, **CROWD)
    assert (advice[0]["kind"], {each["kind"]: each["needs"] for each in advice}["concurrent_batches"]) == (first, needs)


@pytest.mark.parametrize(
    ("seconds", "order"), [("0.08", "batch_size instances"), ("0.01 * len(inputs['X'])", "instances")]
)
def test_larger_batches_are_advised_only_if_their_cost_is_fixed(sim, seconds, order):
    load(sim, STACKED % seconds, timed.BATCHES + "dynamic_batching {}")
    sim.send("m")
    sim.sleep(2)
    assert kinds(advice_under(sim, clients=64, each=4)) == order.split()


def test_another_models_safe_advice_comes_before_what_breaks_clients(sim):
    load(sim, EACH_REQUEST, unbatched("[1, 4]"))
    load_sleeper(sim, "other", 0, "dynamic_batching { max_queue_delay_microseconds: 5000 }")
    sim.send("m", **CROWD)
    sim.send("other")
    assert kinds(sim.explain()["advice"]) == ["instances", "delay", "batching"]
