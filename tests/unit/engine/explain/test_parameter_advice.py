"""The advice to split, pad, branch and overlap: it is given where it is needed, and its lines load and help."""

import pytest

from despina.engine.explain import recorder
from tests.support import timed
from tests.support.repositories import onnx_model, parameters, python_model
from tests.support.simulation import simulation
from tests.unit.engine.explain.steps import explain, follow, kinds, load_caller, load_sleeper, printed

BATCHING = "dynamic_batching {} "
SPLITS = parameters(split_batches="true")
PADS = BATCHING + parameters(pad_inputs="X:0", trim_outputs="Y")
ANSWERS = """
class TritonPythonModel:
    def execute(self, requests):
        made = [%s for X in (request.inputs()[0].as_numpy() for request in requests)]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", Y) for Y in each]) for each in made]
"""


@pytest.fixture
def sim(tmp_path):
    with simulation(tmp_path) as made:
        yield made


def load_function(sim, name, outputs="[X]", config=""):
    python_model(sim.repository, name, timed.BATCHES + config, ANSWERS % outputs)
    sim.load(name)


def advice_of(sim, name, kind):
    return next((each for each in explain(sim, name)[1] if each["kind"] == kind), None)


def latency(sim, name, **load):
    sim.send(name, **load)
    return explain(sim, name)[0]["measured"]["latency_seconds"]["mean"]


@pytest.mark.parametrize("route", ["client", "ensemble", "bls", "worker group"])
def test_too_many_rows(sim, route):
    group = parameters(worker_group="g") * (route == "worker group")
    timed.sleeper(sim.repository, "narrow", 0, group)
    name, rows = ("narrow", 21) if route == "client" else ("outer", 7)
    if route == "ensemble":
        load_function(sim, "triple", "[X.repeat(3, 0)]")
        timed.ensemble(sim.repository, name, "triple", "narrow")
    elif route != "client":
        call = "pb_utils.InferenceRequest(model_name='narrow', inputs=[pb_utils.Tensor('X', X.repeat(3, 0))]).exec()"
        load_function(sim, name, f"[{call}.output_tensors()[0].as_numpy()[:7]]", group)
    sim.load("narrow", name)
    assert sim.call(name, rows=rows).error
    sim.sleep(2)
    (advice,) = explain(sim, name)[1]
    assert (advice["model"], advice["kind"], advice["failures_at_stake"]) == ("narrow", "splitting", 1)
    assert "The latest had 21" in advice["why"] and "(at stake: 1 failed request)" in printed(sim)

    follow(sim, advice)
    assert (sim.call(name, rows=rows).error, explain(sim, name)[1]) == (None, [])


@pytest.mark.parametrize(
    ("model", "config", "rows"),
    [
        ("m", "", 0),
        ("m", "sequence_batching {}", 9),
        ("m", "model_transaction_policy { decoupled: true }", 9),
        ("both", "sequence_batching {}", 9),
    ],
)
def test_no_splitting_is_advised_where_it_cannot_help(sim, model, config, rows):
    load_sleeper(sim, "m", 0, config)
    timed.ensemble(sim.repository, "both", "m", "m")
    sim.load(model)
    assert "batch-size must be" in sim.call(model, rows=rows).error.message
    assert explain(sim, model)[1] == []


def test_parts_are_not_taken_for_requests(sim):
    load_sleeper(sim, "leaf", 0.03, SPLITS + parameters(pad_batch_to="4,8"))
    before = latency(sim, "leaf", rows=40)
    assert set(kinds(explain(sim, "leaf")[1])) == {"batch_size", "instances"} and "ran in 5.0 parts" in printed(sim)
    follow(sim, advice_of(sim, "leaf", "batch_size"))  # with pad_batch_to, which has to end at max_batch_size
    assert latency(sim, "leaf", rows=40) < 0.7 * before

    load_caller(sim, "m", ["leaf"], config=SPLITS)
    sim.send("m", rows=40)
    assert advice_of(sim, "m", "serial_calls") is None


def test_a_split_ensembles_time_goes_to_its_steps(sim):
    load_sleeper(sim, "m", 0.03)
    timed.ensemble(sim.repository, "both", "m", "m", SPLITS)
    sim.load("both")
    sim.send("both", rows=40)
    measured = explain(sim, "both")[0]["measured"]
    in_steps = sum(part["seconds"] for part in measured["time"] if part["part"] == "step")
    assert in_steps == pytest.approx(measured["latency_seconds"]["mean"], rel=0.005)


@pytest.mark.parametrize("outputs", ["[]", "[X[:0]]"])
def test_a_step_with_nothing_to_work_on(sim, outputs):
    load_function(sim, "find", outputs)
    load_sleeper(sim, "read")
    timed.ensemble(sim.repository, "both", "find", "read")
    sim.load("both")
    assert sim.call("both").error and sim.call("both").error
    (advice,) = explain(sim, "both")[1]
    assert (advice["model"], advice["kind"]) == ("both", "branching")
    assert "2 requests failed since 'read' lacked" in advice["why"]

    follow(sim, advice)
    assert (sim.call("both").error, explain(sim, "both")[1]) == (None, [])


def test_a_step_that_fails_by_itself_gets_no_branching(sim):
    load_sleeper(sim, "m")
    timed.ensemble(sim.repository, "both", "m", "m")
    sim.load("both")
    assert sim.call("both", id="wrong").error
    assert explain(sim, "both")[1] == []


MIXED = {"clients": 8, "each": 5, "width": lambda client: 10 + client}


def test_shapes_that_prevent_batching(sim):
    load_sleeper(sim, "m", 0.03, BATCHING)
    before = latency(sim, "m", **MIXED)
    instances, advice = explain(sim, "m")[1]
    assert (instances["kind"], advice["needs"]) == ("instances", "review") and "change the answers" in advice["title"]
    assert advice["config"][0]["lines"] + "\n" == parameters(pad_inputs="X:0", trim_outputs="Y")
    assert all(words in advice["why"] for words in ("The input X came as [1", "as with a mask", "allow_ragged_batch"))

    follow(sim, advice)
    assert latency(sim, "m", **MIXED) < before / 3
    assert explain(sim, "m")[1] == []


@pytest.mark.parametrize(("size", "trimming"), [("N", {}), ("M", {"trim_outputs": "Y"})])
def test_trim_outputs_is_advised_unless_the_file_tells(sim, size, trimming):
    config = f'backend: "onnxruntime" {timed.BATCHES} dynamic_batching {{ max_queue_delay_microseconds: 9000 }}'
    nodes = "Y = Neg(X)" if size == "N" else "S = Shape(X) Z = Abs(S) Y = Reshape(X, Z)"
    onnx_model(sim.repository, "m", config, f"g (float[B, N] X) => (float[B, {size}] Y) {{ {nodes} }}")
    sim.load("m")
    sim.send("m", **MIXED)
    advice = advice_of(sim, "m", "shapes")
    assert advice["config"][0]["lines"] + "\n" == parameters(pad_inputs="X:0", **trimming)

    follow(sim, advice)
    sim.send("m", **MIXED)
    assert explain(sim, "m")[0]["measured"]["batch_size"] == 8


def test_a_model_that_cannot_be_padded_is_advised_ragged_batches(sim):
    ragged = 'input { name: "Z" data_type: TYPE_FP32 dims: [-1] optional: true allow_ragged_batch: true }'
    load_sleeper(sim, "m", 0.03, BATCHING + ragged)
    before = latency(sim, "m", **MIXED)
    advice = advice_of(sim, "m", "shapes")
    assert advice["config"][0]["lines"] == 'input { name: "X" allow_ragged_batch: true }'
    follow(sim, advice)
    assert latency(sim, "m", **MIXED) < before / 3


def test_lengths_beyond_pad_to(sim):
    config = "dynamic_batching { max_queue_delay_microseconds: 50000 } "
    load_sleeper(sim, "m", 0.03, config + parameters(pad_inputs="X:0", trim_outputs="Y", pad_to="13"))
    load = {"clients": 6, "each": 20, "width": lambda client: 11 + client}
    sim.send("m", **load)
    advice = advice_of(sim, "m", "shapes")
    assert advice["config"][0]["lines"] + "\n" == parameters(pad_to="13,26,52")
    follow(sim, advice)
    sim.send("m", **load)
    assert advice_of(sim, "m", "shapes") is None


def test_batches_that_are_closed_by_lengths(sim):
    load_sleeper(sim, "m", 0.03, PADS)
    sim.send("m", clients=4, each=3, width=lambda client: 10 ** (client + 1))
    model, advice = explain(sim, "m")
    assert model["measured"]["batches_closed_by"]["lengths"] > 0 and "shapes" not in kinds(advice)
    assert "needed too much padding" in printed(sim)


CROWD = {"clients": 8, "each": 5}


@pytest.mark.parametrize("config", ["", parameters(max_concurrent_batches=2)])
@pytest.mark.parametrize("callee", ["", BATCHING])
def test_a_wrapper_that_waits_for_its_callee(sim, config, callee):
    load_sleeper(sim, "leaf", 0.03, callee)
    load_caller(sim, "m", ["leaf"], timed.AWAITING_EACH, config)
    before = latency(sim, "m", **CROWD)
    advice = advice_of(sim, "m", "concurrent_batches")
    assert ("async def" in advice["why"]) != bool(config) and "waiting for 'leaf'" in advice["why"]

    follow(sim, advice)
    assert latency(sim, "m", **CROWD) < before / 3
    model, advice = explain(sim, "m")
    assert (advice, len(model["instances"]), model["max_concurrent_batches"]) == ([], 1, 8)


def test_the_lines_for_a_model_that_is_not_async_leave_it_loading(sim):
    load_sleeper(sim, "leaf", 0.03, BATCHING)
    load_caller(sim, "m", ["leaf"])
    sim.send("m", **CROWD)
    advice = advice_of(sim, "m", "concurrent_batches")
    assert "has to be `async def`" in advice["why"] and '"max_concurrent_batches"' in advice["config"][0]["lines"]
    follow(sim, advice)
    sim.send("m")


def test_no_overlap_is_advised_if_the_callee_can_take_no_more(sim):
    load_sleeper(sim, "leaf", 0.03, BATCHING)
    load_caller(sim, "m", ["leaf"], timed.AWAITING_EACH)
    sim.send("m", **CROWD, rows=8)
    assert advice_of(sim, "m", "concurrent_batches") is None


@pytest.mark.parametrize(("cores", "is_advised"), [(0.02, True), (0.95, False)])
def test_a_model_that_waits_for_something_else(sim, monkeypatch, cores, is_advised):
    monkeypatch.setattr(recorder, "read_threads", lambda pid: {1: (round(cores * sim.clock.now_ns), 0)})
    load_sleeper(sim, "m", 0.1)
    sim.send("m", **CROWD)
    assert bool(advice_of(sim, "m", "concurrent_batches")) == is_advised


def test_a_call_that_holds_up_all_slots(sim):
    load_sleeper(sim, "leaf", 0.03, BATCHING)
    load_caller(sim, "m", ["leaf"], timed.ONE_BY_ONE.replace("def", "async def"), parameters(max_concurrent_batches=4))
    sim.send("m", **CROWD)
    found = kinds(explain(sim, "m")[1])
    assert found[0] == "blocking" and "concurrent_batches" not in found
    assert "Each instance's 4 slots for batches were busy" in printed(sim)
