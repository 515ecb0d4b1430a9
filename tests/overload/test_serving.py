"""Deadlines and bounded waits through real clients, under each scheduler."""

import queue
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
from tritonclient.utils import InferenceServerException

from tests.lifecycle.models import answer, ask, chain, tagged
from tests.support.gated import serve_gated
from tests.support.models import FOREVER
from tests.support.server import wait_for

SLEEPS = "text if text.startswith('wait ') else time.sleep(float(text)) or text"
SEQUENCES = f"sequence_batching {{ {FOREVER} %s }}"
RESOURCE = 'instance_group { rate_limiter { resources { name: "R" count: 1 } } }'


def queue_limit(seconds):
    return f'parameters {{ key: "max_queue_seconds" value {{ string_value: "{seconds}" }} }}'


def text_input(text):
    return [grpcclient.InferInput("X", [1], "BYTES").set_data_from_numpy(np.array([text], dtype=object))]


def burst(server, model, text, count, **options):
    """The errors, or None for each success, in the order of their coming."""
    outcomes, client = queue.Queue(), server.client("grpc")
    for _ in range(count):
        client.async_infer(model, text_input(text), lambda result, error: outcomes.put(error), **options)
    return [outcomes.get(timeout=60) for _ in range(count)]


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    tagged(models, "quick", "", expression="text")
    for name, config in {
        "plain": "",
        "patient": "",
        "step": "",
        "bounded": queue_limit(0.5),
        "stateful": SEQUENCES % "",
    }.items():
        tagged(models, name, "", config, expression=SLEEPS)
    chain(models, "pipeline", "quick", "step")
    chain(models, "bounded_step", "quick", "bounded")
    chain(models, "bounded_pipeline", "quick", "step", config=queue_limit(0.5))
    tagged(models, "fan", "", expression="str([r.has_error() for r in fan_out(text)])")
    with (models / "fan" / "1" / "model.py").open("a") as file:
        file.write("""
def fan_out(text):
    from concurrent.futures import ThreadPoolExecutor
    text = text.replace("hold ", "wait ")  # given "wait", this model would itself wait, before it calls
    inputs = [pb_utils.Tensor("X", np.array([text], dtype=object))]
    request = pb_utils.InferenceRequest(model_name="bounded", inputs=inputs)
    return ThreadPoolExecutor(8).map(lambda _: request.exec(), range(8))
""")
    return serve_for_module(models)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("plain", {"client_timeout": 1.5}),
        ("pipeline", {"client_timeout": 1.5}),
        ("bounded", {}),
        ("bounded_pipeline", {}),
    ],
)
def test_what_cannot_be_served_in_time_is_refused_before_what_can_has_been_served(server, model, options):
    for _ in range(3):
        answer(server, model, "0.1")
    outcomes = burst(server, model, "0.1", 60, **options)
    served = outcomes.count(None)
    assert 2 <= served <= 15
    assert outcomes[-1] is None or "has waited" in str(outcomes[-1]) or "DEADLINE" in str(outcomes[-1])
    assert sum("UNAVAILABLE" in str(error) and "cannot answer in time" in str(error) for error in outcomes[:50]) > 40
    assert answer(server, model, "0") == "0"


def test_with_the_budget_full_a_hopeless_request_is_still_refused_at_once(serve, tmp_path):
    tagged(tmp_path, "m", "", expression="time.sleep(0.1) or ''")
    server = serve(tmp_path, "--max-pending-bytes=1048576", "--max-queue-seconds=1")
    for _ in range(3):
        answer(server, "m")
    outcomes = burst(server, "m", "x" * 200_000, 60)
    assert 4 <= outcomes.count(None) <= 15
    assert sum("would wait" in str(error) for error in outcomes) > 40


def test_without_a_deadline_or_a_limit_every_request_is_answered_and_the_log_says_what_to_change(server):
    assert (
        burst(server, "patient", "0.02", 200, timeout=1) == [None] * 200
    )  # `timeout` is not honoured without a policy
    (line,) = re.findall(r"model 'patient' is overloaded.*", server.log)
    assert re.search(r"[\d.]+ requests a second arrive, and its 1 instance\(s\) serve [\d.]+", line)
    assert "instance_group" in line
    assert "--max-queue-seconds" in line


def test_a_deadline_that_the_model_itself_is_too_slow_for_is_refused_until_it_is_fast_again(serve, tmp_path):
    tagged(tmp_path, "m", "", expression=SLEEPS)
    server = serve(tmp_path)
    for _ in range(3):
        answer(server, "m", "0.6")
    (error,) = burst(server, "m", "0", 1, client_timeout=0.5)
    assert "its deadline is in" in str(error)
    wait_for(lambda: burst(server, "m", "0", 1, client_timeout=0.5) == [None], "the estimate to recover", seconds=10)
    assert burst(server, "m", "0", 1, client_timeout=0.5) == [None]


def test_an_ensemble_refuses_at_its_entrance_what_a_step_would(server, tmp_path):
    for _ in range(8):  # all that the model's pace remembers
        answer(server, "bounded", "0.1")
    before, gate = server.statistics("quick")["inference_count"], tmp_path / "go"
    with ThreadPoolExecutor(1) as pool:
        # A model's own calls are never shed, so this queue stays as it is until the gate opens.
        calls = pool.submit(answer, server, "fan", f"hold {gate}")
        try:
            wait_for(lambda: server.waiting("bounded") == 7, "the step's queue to fill")
            error = ask(server, "bounded_step", "0").error
        finally:
            gate.touch()
    assert calls.result() == str([False] * 8)
    assert "step 2" in error
    assert "would wait" in error
    assert server.statistics("quick")["inference_count"] == before


def test_a_models_own_calls_are_not_refused(server):
    assert answer(server, "fan", "0.1") == str([False] * 8)


def test_a_refused_step_ends_its_sequence(server):
    for number in range(3):
        answer(server, "stateful", "0.6", sequence_id=1, sequence_start=not number)
    with pytest.raises(InferenceServerException, match="this ends sequence 1"):
        server.client("grpc").infer("stateful", text_input("0"), sequence_id=1, client_timeout=0.5)
    assert "was refused under load" in ask(server, "stateful", "0", sequence_id=1).error


@pytest.mark.parametrize(
    "config", ["", "dynamic_batching {}", SEQUENCES % "", SEQUENCES % "oldest { max_candidate_sequences: 4 }"]
)
def test_a_request_behind_a_stuck_one_is_refused_at_the_limit_and_never_runs(serve, tmp_path, config):
    server, model = serve_gated(serve, tmp_path, "--max-queue-seconds=0.2", m=config)
    held = model.run("hold", sequence_id=1, sequence_start=True, sequence_end=True)
    reply = model.call("late", sequence_id=2, sequence_start=True)
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    assert "max_queue_seconds allows no more" in reply.error

    tensor = grpcclient.InferInput("X", [1, 1], "INT32").set_data_from_numpy(np.zeros((1, 1), np.int32))
    with pytest.raises(InferenceServerException, match=r"deadline|Deadline"):
        server.client("grpc").infer("m", [tensor], sequence_id=3, sequence_start=True, client_timeout=0.1)
    wait_for(lambda: server.waiting("m") == 0)
    model.release("hold")
    assert held.result().status == 200
    assert model.call("next", sequence_id=4, sequence_start=True, sequence_end=True).status == 200
    assert model.batches() == [["hold"], ["next"]]


@pytest.mark.parametrize("config", ["", SEQUENCES % ""])
def test_a_request_that_waits_for_the_rate_limiter_is_dropped_there_too(serve, tmp_path, config):
    configs = {"holder": RESOURCE, "m": RESOURCE + config + queue_limit(0.3)}
    server, holder, model = serve_gated(serve, tmp_path, "--rate-limit=execution_count", **configs)
    held = holder.run("hold")
    tensor = grpcclient.InferInput("X", [1, 1], "INT32").set_data_from_numpy(np.zeros((1, 1), np.int32))
    with pytest.raises(InferenceServerException):
        server.client("grpc").infer("m", [tensor], sequence_id=1, sequence_start=True, client_timeout=0.1)
    assert model.call("late", sequence_id=2, sequence_start=True).status == 503
    holder.release("hold")
    assert (held.result().status, model.call("next", sequence_id=3, sequence_start=True, sequence_end=True).status) == (
        200,
        200,
    )
    assert model.batches() == [["next"]]


def test_a_batch_leaves_early_rather_than_gather_past_the_limit(serve, tmp_path):
    _, model = serve_gated(
        serve, tmp_path, "--max-queue-seconds=0.05", m="dynamic_batching { max_queue_delay_microseconds: 3600000000 }"
    )
    assert model.call("a").status == 200


def test_a_wrong_limit_fails_the_model_and_a_misspelt_one_is_pointed_out(serve, tmp_path):
    tagged(tmp_path, "wrong", "", queue_limit("500ms"))
    tagged(tmp_path, "misspelt", "", queue_limit(1).replace("seconds", "second"))
    log = serve(tmp_path, "--exit-on-error=false").log
    assert "the parameter max_queue_seconds is '500ms'; expected seconds" in log
    assert "did you mean max_queue_seconds?" in log
