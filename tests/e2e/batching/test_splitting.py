"""The parameter split_batches."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.e2e.ensembles.step_models import ensemble, function, grpc_inputs, ints, ports, tensors
from tests.support.repositories import onnx_model, parameters, python_model
from tests.support.server import wait_for
from tests.support.tools import despina

SPLITS = "max_batch_size: 4\n" + parameters(split_batches="true")

# Doubles X, and returns S. A row of -1 fails its part, -2 waits for a file or a cancellation, and -3 loses a row.
DOUBLE = """
import pathlib
HERE = pathlib.Path(__file__).parents[1]

class TritonPythonModel:
    def execute(self, requests):
        return [*map(self.answer, requests)]

    def answer(self, request):
        x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
        with open(HERE / f"{request.request_id()}.parts", "a") as parts:
            print(json.dumps([len(x), os.getpid()]), file=parts)
        while -2 in x and not (HERE / f"{request.request_id()}.go").exists():
            if request.is_cancelled():
                (HERE / f"{request.request_id()}.cancelled").touch()
                break
            time.sleep(0.005)
        if -1 in x:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("a bad row", pb_utils.TritonError.INVALID_ARG))
        made = [pb_utils.Tensor("Y", 2 * x[-3 in x:])]
        made += [pb_utils.Tensor("T", each.as_numpy()) for each in request.inputs() if each.name() == "S"]
        if request.request_id() == "sender":
            request.get_response_sender().send(pb_utils.InferenceResponse(made), 1)
            return None
        return pb_utils.InferenceResponse(made, parameters={"first": int(x.flat[0])})
"""
CALL = """call = pb_utils.InferenceRequest(model_name="%s", inputs=request.inputs(), requested_output_names=["Y"])
return {"Y": call.exec().output_tensors()[0].as_numpy()}"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    strings = tensors("input", "S?", datatype="STRING") + tensors("output", "T", datatype="STRING")
    double = SPLITS + ports("X", "Y") + strings + "dynamic_batching {}\n"
    python_model(root, "double", double + "instance_group { count: 2 }", DOUBLE)
    python_model(root, "cached", double + "response_cache { enable: true }", DOUBLE)
    group = parameters(worker_group="g")
    negate = "g (int32[N, M] X) => (int32[N, M] Y) { Y = Neg(X) }"
    one_place = "dynamic_batching { default_queue_policy { max_queue_size: 1 } }"
    onnx_model(root, "negate", SPLITS + ports("X", "Y") + group + one_place, negate)
    onnx_model(root, "whole", "max_batch_size: 4\n" + ports("X", "Y"), negate)
    function(root, "caller", ports("X", "Y", dims="[-1, -1]") + group, CALL % "negate")
    ensemble(root, "wide", "max_batch_size: 64\n" + ports("X", "Y"), "negate X=X > Y=Y")
    ensemble(root, "outer", SPLITS + ports("X", "Y"), "whole X=X > Y=Y")
    ensemble(root, "over_cached", SPLITS + ports("X", "Y"), "cached X=X > Y=Y")
    slow, timeout = 'time.sleep(0.25)\nreturn {"Y": X}', "default_queue_policy { default_timeout_microseconds: 200000 }"
    limit = parameters(max_queue_seconds=0.2)
    function(root, "timed", SPLITS + ports("X", "Y") + f"dynamic_batching {{ {timeout} }}", slow)
    function(root, "limited", SPLITS + ports("X", "Y") + limit, slow)
    function(root, "ordered", SPLITS + ports("X", "Y") + limit + "dynamic_batching { preserve_ordering: true }", slow)
    function(root, "short", SPLITS + ports("X", "Y") + one_place, 'return {"Y": X}')
    python_model(root, "impatient", double + limit, DOUBLE)
    for step in "timed", "limited":
        ensemble(root, f"over_{step}", SPLITS + ports("X", "Y"), f"{step} X=X > Y=Y")
    ensemble(root, "over_short", SPLITS + ports("X", "Y"), "short X=X > Y=a", "short X=a > Y=Y")
    function(root, "sign", "max_batch_size: 4\n" + ports("X", "Y Z"), 'return {"Y" if X[0, 0] else "Z": X}')
    ensemble(root, "forks", SPLITS + ports("X", "Y Z") + parameters(branching="true"), "sign X=X > Y=Y Z=Z")
    return root


@pytest.fixture(scope="module")
def server(repository, serve_for_module):
    tracing = [f"--trace-config={each}" for each in (f"triton,file={repository}/.trace", "level=TIMESTAMPS", "rate=2")]
    return serve_for_module(repository, "--cache-config=local,size=1000000", *tracing)


def column(values):
    return ints("X", np.reshape(values, (-1, 1)))


def parts(repository, request_id):
    file = repository / "double" / f"{request_id}.parts"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def counts(server, model):
    statistics = server.statistics(model)
    ends = statistics["inference_stats"]
    return np.array(
        [ends["success"]["count"], ends["fail"]["count"], statistics["inference_count"], statistics["execution_count"]]
    )


@pytest.mark.parametrize("request_id", ["plain", "sender"])
def test_the_parts_run_on_all_instances_and_count_as_one_request(server, repository, request_id):
    before, texts = counts(server, "double"), [f"é{'x' * row}" for row in range(21)]
    reply = server.infer("double", column(range(21)), ("S", "BYTES", [21, 1], texts), id=request_id)
    assert (reply.data("Y"), reply.data("T")) == (list(range(0, 42, 2)), texts)
    assert {tuple(output["shape"]) for output in reply.json()["outputs"]} == {(21, 1)}
    rows, pids = zip(*parts(repository, request_id), strict=True)
    assert (sorted(rows), len(set(pids))) == ([1, 4, 4, 4, 4, 4], 2)
    wait_for(lambda: list(counts(server, "double") - before) == [1, 0, 21, 6], "the statistics")


def test_large_tensors_are_cut_and_joined(server):
    numbers = np.arange(9 * 50_000, dtype=np.int32).reshape(9, -1)
    texts = np.array([[b"%d" % (row * each) for each in range(3000)] for row in range(9)], object)
    strings = tritonclient.grpc.InferInput("S", [9, 3000], "BYTES").set_data_from_numpy(texts)
    before = counts(server, "double")
    result = server.client("grpc").infer("double", [*grpc_inputs(X=numbers), strings])
    assert np.array_equal(result.as_numpy("Y"), 2 * numbers) and np.array_equal(result.as_numpy("T"), texts)
    assert list(counts(server, "double") - before) == [1, 0, 9, 3]


def test_parts_that_end_out_of_order_are_joined_in_order(server, repository):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.infer, "double", column([-2, *range(1, 12)]), id="slow")
        wait_for(lambda: len(parts(repository, "slow")) == 3, "the later parts")
        (repository / "double/slow.go").touch()
        assert reply.result().data("Y") == [-4, *range(2, 24, 2)]
        assert reply.result().json()["parameters"] == {"first": -2}


def test_a_failed_part_fails_the_request_and_cancels_the_rest(server, repository):
    before = counts(server, "double")
    reply = server.infer("double", column([-2] * 4 + [-1] * 4 + [-2] * 400), id="bad")
    assert (reply.status, reply.error) == (400, "a bad row")
    wait_for((repository / "double/bad.cancelled").exists, "the cancellation")
    assert server.infer("double", column(range(9))).status == 200
    assert len(parts(repository, "bad")) <= 3
    assert list(counts(server, "double") - before)[:2] == [1, 1]


def test_a_deadline_cancels_every_part(server, repository):
    before = counts(server, "double")
    with pytest.raises(tritonclient.grpc.InferenceServerException, match=r"(?i)deadline"):
        server.client("grpc").infer("double", grpc_inputs(X=[[-2]] * 400), request_id="late", client_timeout=0.3)
    wait_for((repository / "double/late.cancelled").exists, "the cancellation")
    assert server.infer("double", column(range(9))).status == 200
    assert len(parts(repository, "late")) <= 2
    assert list(counts(server, "double") - before)[:2] == [1, 1]


@pytest.mark.parametrize("model", ["timed", "limited", "ordered", "over_timed", "over_limited", "over_short"])
def test_a_request_is_not_refused_for_waiting_behind_its_own_parts(server, model):
    rows = range(13 if model == "over_short" else 5)
    assert server.infer(model, column(rows)).data("Y") == [*rows]


def test_the_first_part_is_refused_if_it_waits_too_long(server, repository):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.infer, "impatient", column([-2]), id="ahead")
        wait_for((repository / "impatient/ahead.parts").exists, "the request ahead")
        refused = server.infer("impatient", column(range(13)), id="behind")
        (repository / "impatient/ahead.go").touch()
        assert (running.result().status, refused.status) == (200, 503)
    assert server.infer("impatient", column([1])).status == 200
    assert not (repository / "impatient/behind.parts").exists()


def test_outputs_without_a_row_for_each_row_are_not_joined(server):
    reply = server.infer("double", column([-3, 1, 2, 3, 4]))
    assert reply.status == 500 and "output 'Y' (INT32 [3, 1]), so the parts cannot be joined" in reply.error


def test_parts_that_take_different_branches_are_not_joined(server):
    assert server.infer("forks", column([0] * 5)).data("Z") == [0] * 5
    assert "all parts must return the same outputs" in server.infer("forks", column(range(5))).error


def test_malformed_strings_are_refused_before_any_part_runs(server, repository):
    request = service_pb2.ModelInferRequest(
        model_name="double", id="malformed", raw_input_contents=[bytes(20), bytes(16)]
    )
    request.inputs.add(name="X", datatype="INT32", shape=[5, 1])
    request.inputs.add(name="S", datatype="BYTES", shape=[5, 1])
    with grpc.insecure_channel(server.grpc_address) as channel, pytest.raises(grpc.RpcError, match="expected 5 string"):
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert parts(repository, "malformed") == []


@pytest.mark.parametrize("model", ["negate", "caller", "wide", "outer"])
@pytest.mark.parametrize("rows", [4, 21])
def test_clients_callers_and_ensembles_get_all_rows(server, model, rows):
    before = counts(server, model)
    assert server.infer(model, column(range(rows))).data("Y") == [-row for row in range(rows)]
    assert list(counts(server, model) - before)[:3] == [1, 0, 1 if model == "caller" else rows]


def test_the_cache_and_classification_see_the_whole_request(server):
    scores = ints("X", [[row, 3] for row in range(6)])
    wanted = [{"name": "Y", "parameters": {"classification": 1}}]
    for _ in range(2):
        assert server.infer("cached", scores, outputs=wanted).data("Y") == ["6:1"] * 3 + ["6:0", "8:0", "10:0"]
    statistics = server.statistics("cached")
    assert (statistics["execution_count"], statistics["inference_stats"]["cache_hit"]["count"]) == (2, 1)


def test_thousands_of_parts_may_be_answered_at_once_from_a_cache(server):
    assert server.infer("over_cached", column([7] * 8000)).data("Y") == [14] * 8000


def test_perf_sends_more_rows_than_a_batch_holds(server):
    before, load = counts(server, "negate"), ("-b", 9, "--shape=X:1", "--duration=0.2")
    result = despina("perf", "negate", "-i", "grpc", "-u", server.grpc_address, *load)
    assert "batch size 9" in result.stdout, result.stderr
    assert counts(server, "negate")[0] > before[0] and counts(server, "negate")[1] == before[1]


def test_an_ensemble_cannot_split_a_sequences_request(tmp_path):
    function(tmp_path, "stateful", "max_batch_size: 4 sequence_batching {}\n" + ports("X", "Y"), 'return {"Y": X}')
    ensemble(tmp_path, "outer", SPLITS + ports("X", "Y"), "stateful X=X > Y=Y")
    result = despina("check", tmp_path)
    assert result.returncode == 1 and "split_batches cannot go with step 1" in result.stdout


@pytest.mark.parametrize(("key", "value"), [("split_batches", "true"), ("pad_batch_to", "4")])
def test_rows_that_depend_on_each_other_get_a_warning(tmp_path, key, value):
    similarity = "g (float[N, 2] X) => (float[N, N] Y, float[N, 2] Z) { t = Transpose(X) Y = MatMul(X, t) Z = Neg(X) }"
    onnx_model(tmp_path, "similarity", "max_batch_size: 4\n" + parameters(**{key: value}), similarity)
    assert f"config.pbtxt:2: warning: {key} may make 'Y' wrong" in despina("check", tmp_path).stdout


def test_the_errors_for_too_many_rows(server):
    assert 'parameter split_batches to "true"' in server.infer("whole", column(range(5))).error
    assert "batch-size must be <= 65536" in server.infer("negate", ("X", "INT32", [10**12, 0], [])).error
