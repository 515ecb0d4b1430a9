"""`despina perf` against Despina and against the real Triton. No figure is judged but by what the models did."""

import collections
import csv
import json
import types

import pytest

from despina.tools.perf import Concurrency, Inputs, Job, Rate, Sequences, Target, Timing, measure, measure_together
from tests.peers import harness
from tests.support.models import FOREVER, python_model, write_model
from tests.support.tools import despina

BRIEF = Timing(duration=0.1, warmup=0)
BRIEFLY = ("--duration=0.1", "--warmup=0")

# Sleeps, fails or writes the request down, as its parameters say.
WITNESS = """
class TritonPythonModel:
    count = 0

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        self.count += 1
        asked = json.loads(request.parameters())
        time.sleep(asked.get("sleep_ms", 0) / 1000)
        if "log" in asked:
            seen = {tensor.name(): tensor.as_numpy().tolist() for tensor in request.inputs()}
            with open(asked["log"], "a") as log:
                print(json.dumps({**seen, "id": request.correlation_id(), "flags": request.flags()}), file=log)
        if "fail_every" in asked and self.count % asked["fail_every"] == 0:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("out of luck"))
        numbers = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", numbers)])
"""
PORTS = 'input { name: "X" data_type: TYPE_INT32 dims: [-1] } output { name: "Y" data_type: TYPE_INT32 dims: [-1] }'
ON_CPU = " instance_group { kind: KIND_CPU } "

# A response for each element, and an error for a negative one.
SPELLER = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender, error = request.get_response_sender(), None
            for number in pb_utils.get_input_tensor_by_name(request, "X").as_numpy():
                if number < 0:
                    error = pb_utils.InferenceResponse(error=pb_utils.TritonError("a negative number"))
                    break
                time.sleep(0.005)
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.array([number], np.int32))]))
            sender.send(error, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
STEP = """{{ model_name: "witness" model_version: -1
  input_map {{ key: "X" value: "{}" }} output_map {{ key: "Y" value: "{}" }} }}"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    python_model(repository, "witness", "max_batch_size: 4" + ON_CPU + PORTS, WITNESS)
    python_model(
        repository, "stateful", f"max_batch_size: 8 sequence_batching {{ {FOREVER} }}" + ON_CPU + PORTS, WITNESS
    )
    python_model(repository, "speller", "model_transaction_policy { decoupled: true }" + ON_CPU + PORTS, SPELLER)
    steps = f"ensemble_scheduling {{ step [{STEP.format('X', 'half')}, {STEP.format('half', 'Y')}] }}"
    write_model(repository, "twice", f'platform: "ensemble" max_batch_size: 4 {PORTS} {steps}', {})
    return repository


@pytest.fixture(scope="module")
def ours(repository, serve_for_module):
    return serve_for_module(repository)


@pytest.fixture(scope="module")
def triton(repository, tmp_path_factory):
    with harness.triton(repository, tmp_path_factory.mktemp("triton") / "log") as (http, grpc, _):
        yield types.SimpleNamespace(http_address=http, grpc_address=grpc)


@pytest.fixture(params=["ours", "triton"])
def target(request, protocol):
    return Target(getattr(request.getfixturevalue(request.param), f"{protocol}_address"), protocol)


def asking(size=2, **parameters):
    return Inputs(shapes={"X": [size]}, parameters=parameters)


def supplied(tmp_path, data, **options):
    (tmp_path / "data.json").write_text(json.dumps({"data": data}))
    return Inputs(files=[tmp_path / "data.json"], parameters={"log": str(tmp_path / "log")}, **options)


def witnessed(tmp_path):
    return [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]


def test_a_queue_that_is_still_filling_is_not_measured(ours):
    measured = measure(Job(Target(ours.http_address), "witness", Concurrency(16), asking(sleep_ms=20)), BRIEF)

    assert measured.latency.p50 > 12 * 0.02


def test_the_figures_are_those_of_the_model(target):
    inputs = Inputs(batch_size=3, shapes={"X": [5]}, parameters={"sleep_ms": 5})

    measured = measure(Job(target, "witness", Concurrency(2), inputs), Timing(duration=0.3, warmup=0))

    assert (measured.first_error, measured.unanswered) == (None, 0)
    assert measured.throughput == pytest.approx(3 * measured.requests / measured.seconds)
    assert 0.005 <= measured.latency.p50 <= measured.latency.p99 <= measured.latency.max
    assert measured.server.compute_infer > 0.002
    assert measured.server.batch_size == 3


@pytest.mark.parametrize("as_json", [False, True])
def test_supplied_steps_are_batched_in_order(target, tmp_path, as_json):
    inputs = supplied(tmp_path, [{"X": [1, 2]}, {"X": [3, 4]}, {"X": [5]}], batch_size=2, json_tensors=as_json)

    measure(Job(target, "witness", inputs=inputs), BRIEF)

    assert [each["X"] for each in witnessed(tmp_path)[:3]] == [[[1, 2], [3, 4]], [[5], [5]], [[1, 2], [3, 4]]]


def test_large_tensors_pass_flow_control(ours, protocol):
    target = Target(getattr(ours, f"{protocol}_address"), protocol)

    measured = measure(Job(target, "witness", Concurrency(2), asking(size=5_000_000)), BRIEF)

    assert measured.requests and measured.first_error is None


def test_failed_requests_are_no_throughput(target):
    measured = measure(
        Job(target, "witness", inputs=asking(fail_every=2)), Timing(window=0.01, max_windows=3, warmup=0)
    )

    assert measured.errors > 10 and abs(measured.errors - measured.requests) <= 1
    assert measured.throughput == pytest.approx(measured.requests / measured.seconds)
    assert "out of luck" in measured.first_error


@pytest.mark.parametrize("load", [Concurrency(3), Rate(300)], ids=str)
def test_each_sequence_follows_one_stream_and_is_ended(target, tmp_path, load):
    streams = [[1, 2, 3], [7, 8]]
    inputs = supplied(tmp_path, [[{"X": [number]} for number in stream] for stream in streams])

    measured = measure(Job(target, "stateful", load, inputs), Timing(window=0.01, max_windows=3, warmup=0))

    sequences = collections.defaultdict(list)
    for each in witnessed(tmp_path):
        sequences[each["id"]].append((each["X"][0][0], each["flags"]))
    whole = {((1, 1), (2, 0), (3, 2)), ((7, 1), (8, 2))}
    cut_short = {((1, 1), (2, 2))}
    assert measured.first_error is None
    assert whole <= set(map(tuple, sequences.values())) <= whole | cut_short


def test_a_sequence_length_overrides_the_streams(ours, tmp_path):
    inputs = supplied(tmp_path, [{"X": [1]}, {"X": [2]}])

    measure(Job(Target(ours.http_address), "stateful", inputs=inputs, sequences=Sequences(3, variation=0)), BRIEF)

    assert [(each["X"][0][0], each["flags"]) for each in witnessed(tmp_path)[:3]] == [(1, 1), (2, 0), (1, 2)]


def test_a_stream_has_a_first_response_and_gaps(target):
    measured = measure(Job(target, "speller", inputs=asking(size=4)), BRIEF)

    assert measured.first_error is None
    assert measured.responses == 4 * measured.requests > 0
    assert measured.first_response.mean >= 0.005 and measured.latency.mean >= 0.02
    assert measured.first_response.mean + 3 * measured.between_responses.mean <= measured.latency.mean


def test_an_error_within_a_stream_fails_its_request(target, tmp_path):
    measured = measure(Job(target, "speller", inputs=supplied(tmp_path, [{"X": [1, -1]}])), BRIEF)

    assert (measured.requests, measured.responses, measured.latency) == (0, 0, None)
    assert "a negative number" in measured.first_error


def test_any_model_can_be_streamed(target):
    measured = measure(Job(target, "witness", inputs=asking(), streaming=True), BRIEF)

    assert measured.responses == measured.requests > 0


def test_an_ensemble_is_broken_down_by_step(target):
    measured = measure(Job(target, "twice", inputs=asking()), Timing(duration=0.2, warmup=0))

    assert [step.model for step in measured.server.steps] == ["witness"]
    assert measured.server.steps[0].requests > measured.server.requests


def test_models_are_measured_together(ours):
    jobs = [Job(Target(ours.grpc_address, "grpc"), name, inputs=asking()) for name in ("witness", "speller")]

    plain, streamed = measure_together(jobs, BRIEF)

    assert (plain.model, plain.responses) == ("witness", None) and plain.requests
    assert streamed.responses == 2 * streamed.requests > 0


def test_a_perf_analyzer_command_line_gives_tables_and_a_csv(triton, tmp_path):
    flags = "-m twice -i gRPC -b 2 --shape X:3 --concurrency-range 1:3:2 -p 20 -s 100000 --async --warmup 0"

    result = despina("perf", *flags.split(), "-u", triton.grpc_address, "-f", tmp_path / "out.csv")

    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert result.returncode == 0, result.stderr
    assert [(row["Concurrency"], row["Stable"], row["Errors"]) for row in rows] == [("1", "1", "0"), ("3", "1", "0")]
    assert 0 < int(rows[0]["p50 latency"]) <= int(rows[0]["p99 latency"])
    assert "Infer/s" in result.stdout and "  witness" in result.stdout and "\x1b" not in result.stdout + result.stderr
    assert "--async has no effect" in result.stderr and "window 3" in result.stderr


def test_json_of_a_sweep_that_ends_at_its_threshold(ours):
    flags = "speller --shape X:3 --rate 20:0:5 --request-distribution poisson -l 1 --json"

    result = despina("perf", *flags.split(), "--url", f"grpc://{ours.grpc_address}", *BRIEFLY)

    document = json.loads(result.stdout)
    (only,) = document["results"]
    assert (document["version"], document["protocol"], document["error"], only["rate"]) == (1, "grpc", None, 20)
    assert only["stream"]["responses"] == 3 * only["requests"] and only["latency_ms"]["p50"] >= 15
    assert only["notes"][-1]["code"] == "over_threshold"


def test_a_model_that_always_fails_is_a_failure(ours):
    flags = "witness --shape X:1 --concurrency 1,2 --request-parameter fail_every:1:int"

    result = despina("perf", *flags.split(), "--url", ours.http_address, *BRIEFLY)

    assert result.returncode == 1
    assert "Every request failed" in result.stdout and "out of luck" in result.stdout
    assert "concurrency 2" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [("witness", 2, "--shape X:16"), ("absent", 1, "unknown model")],
    ids=["shape", "model"],
)
def test_what_prevents_a_measurement_is_named(ours, flags, status, said):
    result = despina("perf", flags, "--url", ours.http_address, "--json")

    assert result.returncode == status
    assert said in result.stderr and said in json.loads(result.stdout)["error"]
