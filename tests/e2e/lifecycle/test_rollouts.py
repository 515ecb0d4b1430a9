"""`version_weights` and `shadow_version`."""

import asyncio
import collections
import itertools
import queue
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc

from despina.tools.perf import model as perf_model
from tests.support.array_calls import tensor
from tests.support.repositories import FOREVER, onnx_model, parameters, python_config, python_model, write_model
from tests.support.server import wait_for
from tests.support.tools import despina

PORTS = tensor("input", "X", "FP32", [-1]) + tensor("output", "Y", "FP32", [-1])
SEQUENCES = f"sequence_batching {{ oldest {{ max_candidate_sequences: 64 }} {FOREVER} }}\n"
SOURCE = """
class TritonPythonModel:
    def initialize(self, args):
        self.version, self.totals = int(args["model_version"]), {}
        self.gate = args["model_repository"] + ".gate"

    def execute(self, requests):
        return [self.answer(request, request.inputs()[0].as_numpy()) for request in requests]

    def answer(self, request, x):
        %s
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.float32(y))])
"""
VERSION = SOURCE % "y = [self.version, os.getpid()]"
SAME = SOURCE % "y = x"
RUNNING_TOTAL = SOURCE % (
    "id = request.correlation_id(); "
    "self.totals[id] = x[0] + (0 if request.flags() & 1 else self.totals[id]); y = [self.totals[id]]"
)
STREAMS = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender, x = request.get_response_sender(), request.inputs()[0].as_numpy()
            for value in x[:%s]:
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.float32([value]))]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(serve_for_module, repository):
    return serve_for_module(repository, "--model-control-mode=explicit", "--cache-config=local,size=1000000")


@pytest.fixture
def deploy(server, repository):
    """`deploy(name, *sources, **parameters)` writes a version for each source and the config, and loads the model."""

    def deploy(name, *sources, config="", error=False, **values):
        for version, source in enumerate(sources, 1):
            python_model(repository, name, None, source, version)
        (repository / name / "config.pbtxt").write_text(python_config(PORTS + config + parameters(**values)))
        reply = server.post(f"/v2/repository/models/{name}/load")
        assert reply.status == (400 if error else 200), reply.body
        return error and reply.error

    return deploy


def ask(server, model, *x, **parameters):
    return server.infer(model, ("X", "FP32", [len(x)], x), parameters=parameters)


def versions_of(server, model, count):
    return collections.Counter(int(ask(server, model, 1).data("Y")[0]) for _ in range(count))


def shadow_counts(server, model, total):
    """Waits until `total` copies are counted, and returns those outcomes that have any."""

    def read():
        found = re.findall(
            rf'despina_shadow_requests_total{{model="{model}".*outcome="(\w+)"}} (\d+)', server.metrics()
        )
        counts = {outcome: int(count) for outcome, count in found if int(count)}
        return sum(counts.values()) == total and counts

    return wait_for(read, f"{total} copies")


def test_weights_share_out_the_requests_that_name_no_version_and_change_without_a_reload(server, deploy):
    deploy("canary", VERSION, VERSION, VERSION, version_weights="1:90,2:10")
    assert versions_of(server, "canary", 100) == pytest.approx({1: 90, 2: 10}, abs=2)
    assert versions_of(server, "canary/versions/2", 5) == {2: 5}
    assert server.get("/v2/models/canary").json()["versions"] == ["1", "2"]
    assert 'despina_version_share{model="canary",version="2"} 0.1' in server.metrics()
    replies = [ask(server, "canary", 1) for _ in range(20)]
    assert all(reply.json()["model_version"] == str(int(reply.data("Y")[0])) for reply in replies)
    processes = {reply.data("Y")[1] for reply in replies}

    deploy("canary", version_weights="1:0, 2:1, 3:3")
    assert versions_of(server, "canary", 40) == pytest.approx({2: 10, 3: 30}, abs=2)
    assert {ask(server, f"canary/versions/{version}", 1).data("Y")[1] for version in (1, 2)} == processes
    assert (
        server.get("/v2/models/canary/config").json()["parameters"]["version_weights"]["string_value"]
        == "1:0, 2:1, 3:3"
    )

    deploy("canary")
    assert versions_of(server, "canary", 10) == {3: 10}
    assert server.log.count("loading model 'canary'") == 3


def test_a_sequence_stays_with_its_version_through_a_change_of_weights(server, deploy):
    deploy("chat", VERSION, VERSION, config=SEQUENCES, version_weights="1:1,2:1")

    def step(**flags):
        return [ask(server, "chat", 1, sequence_id=id, **flags).data("Y")[0] for id in range(1, 9)]

    began = step(sequence_start=True)
    assert set(began) == {1, 2}
    assert step() == step(sequence_start=True) == began
    deploy("chat", config=SEQUENCES, version_weights="1:0,2:1")
    assert step() == step(sequence_end=True) == began
    assert step(sequence_start=True, sequence_end=True) == [2] * 8


def test_a_lost_sequence_is_told_why_whatever_its_versions_weight(server, deploy):
    crashes = VERSION.replace("y = [", "x[0] or os.abort(); y = [")
    deploy("lossy", VERSION, crashes, config=SEQUENCES, version_weights="1:3,2:1")
    began = {ask(server, "lossy", 1, sequence_id=id, sequence_start=True).data("Y")[0]: id for id in range(1, 9)}
    assert ask(server, "lossy", 0, sequence_id=began[2]).status == 500
    server.wait_for_log("model 'lossy' version 2 is serving again")
    assert all("was lost, since" in ask(server, "lossy", 1, sequence_id=began[2]).error for _ in range(4))
    again = [ask(server, "lossy", 1, sequence_id=began[2], sequence_start=True, sequence_end=True) for _ in range(8)]
    assert {reply.data("Y")[0] for reply in again} == {1, 2}


def test_a_sequence_keeps_its_version_on_a_model_without_sequence_batching(server, deploy):
    deploy("plain", VERSION, VERSION, version_weights="1:1,2:1")
    seen = [{ask(server, "plain", 1, sequence_id=id).data("Y")[0] for _ in range(4)} for id in range(1, 21)]
    assert set(map(frozenset, seen)) == {frozenset({1}), frozenset({2})}


def test_a_cached_ensemble_follows_the_weights_of_its_step(server, repository, deploy):
    deploy("step", VERSION, VERSION, version_weights="1:3,2:1")
    maps = 'input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" }'
    steps = f'ensemble_scheduling {{ step {{ model_name: "step" model_version: -1 {maps} }} }}'
    write_model(repository, "pipe", f'platform: "ensemble" {PORTS} {steps} response_cache {{ enable: true }}', {})
    assert server.post("/v2/repository/models/pipe/load").status == 200
    assert versions_of(server, "pipe", 40) == pytest.approx({1: 30, 2: 10}, abs=2)
    for version in (2, 1):
        deploy("step", version_weights=f"{version}:1,{3 - version}:0")
        assert versions_of(server, "pipe", 10) == {version: 10}


def test_a_version_that_is_down_is_passed_over(server, repository, deploy):
    fragile = VERSION.replace("self.gate = ", "assert not os.path.exists(args['model_repository'] + '.gate'); _ = ")
    deploy("fragile", VERSION, fragile.replace("y = [", "x[0] or os.abort(); y = ["), version_weights="1:1,2:9")
    maps = 'input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" }'
    steps = f'ensemble_scheduling {{ step {{ model_name: "fragile" model_version: 2 {maps} }} }}'
    write_model(repository, "on_fragile", f'platform: "ensemble" {PORTS} {steps}', {})
    assert server.post("/v2/repository/models/on_fragile/load").status == 200
    (repository / "fragile.gate").touch()
    assert ask(server, "fragile/versions/2", 0).status == 500
    server.wait_for_log("model 'fragile' did not restart")
    assert versions_of(server, "fragile", 10) == {1: 10}
    (row,) = (each for each in server.get("/v2/status").json()["models"] if each["name"] == "on_fragile")
    assert (row["condition"], row["reason"]) == ("down", "its step 'fragile' version 2 is down")
    assert server.post("/v2/repository/models/fragile/unload").status == 200


def test_a_shadow_is_compared_and_never_answers(server, deploy):
    differs = SOURCE % "assert x[0] != 3; y = x * (2 if x[0] == 2 else 1 + 1e-6); x[:] = -1"
    deploy("shadowed", SOURCE % "y = x.copy(); x[:] = -1", differs, shadow_version="2")
    for value, size in itertools.product((1, 1, 2, 3), (1, 30_000)):
        reply = ask(server, "shadowed", *[value] * size)
        assert (reply.json()["model_version"], reply.data("Y")) == ("1", [value] * size)
    assert shadow_counts(server, "shadowed", 8) == {"agreed": 4, "disagreed": 2, "failed": 2}
    assert "the shadow version 2 of model 'shadowed' disagrees: its output 'Y' has other values" in server.log
    assert ask(server, "shadowed/versions/2", 2).data("Y") == [4]  # and a request that names a version is not copied
    assert ask(server, "shadowed/versions/1", 2).data("Y") == [2]

    deploy("shadowed", shadow_version="2", shadow_tolerance="1.5")
    ask(server, "shadowed", 2)
    assert shadow_counts(server, "shadowed", 9)["agreed"] == 5


def test_classes_are_compared_without_their_scores(server, deploy):
    deploy("classes", SAME, SOURCE % "y = x * x", shadow_version="2")
    for x in ([1, 2], [-3, 2]):
        server.infer("classes", ("X", "FP32", [2], x), outputs=[{"name": "Y", "parameters": {"classification": 1}}])
    assert shadow_counts(server, "classes", 2) == {"agreed": 1, "disagreed": 1}


def test_a_shadow_that_hangs_or_crashes_delays_nothing_and_leaves_the_server_ready(server, repository, deploy):
    waits = "while not os.path.exists(self.gate): time.sleep(0.01)\n        os.abort()"
    deploy("stuck", SAME, SOURCE % waits, shadow_version="2")
    assert [ask(server, "stuck", n).data("Y") for n in range(300)] == [[n] for n in range(300)]
    assert shadow_counts(server, "stuck", 300 - 1 - 256) == {"dropped": 43}
    (repository / "stuck.gate").touch()
    assert shadow_counts(server, "stuck", 300)["failed"] >= 1
    assert server.get("/v2/health/ready").status == 200


def test_copies_are_dropped_while_real_requests_wait(server, repository, deploy):
    waits = "while not os.path.exists(self.gate): time.sleep(0.01)\n        y = x"
    deploy("busy", SOURCE % waits, SAME, shadow_version="2")
    with ThreadPoolExecutor(10) as pool:
        replies = pool.map(lambda n: ask(server, "busy", n).data("Y"), range(10))
        assert shadow_counts(server, "busy", 8) == {"dropped": 8}  # one runs, and one began the queue
        (repository / "busy.gate").touch()
        assert list(replies) == [[n] for n in range(10)]
    assert shadow_counts(server, "busy", 10)["dropped"] >= 9


def test_a_shadow_follows_sequences_under_ids_of_its_own(server, deploy):
    deploy("totals", RUNNING_TOTAL, RUNNING_TOTAL, config=SEQUENCES, shadow_version="2")
    assert ask(server, "totals/versions/2", 100, sequence_id=7, sequence_start=True).data("Y") == [100]
    for id in (8, "eight"):
        flags = [{"sequence_start": True}, {}, {"sequence_end": True}]
        assert [ask(server, "totals", 1, sequence_id=id, **each).data("Y") for each in flags] == [[1], [2], [3]]
    assert ask(server, "totals", 1, sequence_id=7, sequence_start=True).data("Y") == [1]
    assert ask(server, "totals", 1, sequence_id=7, sequence_end=True).data("Y") == [2]
    assert shadow_counts(server, "totals", 8) == {"agreed": 8}
    assert ask(server, "totals/versions/2", 1, sequence_id=7, sequence_end=True).data("Y") == [101]


def test_a_shadows_stream_is_compared_whole(server, deploy):
    deploy(
        "streams", STREAMS % 9, STREAMS % 2, config="model_transaction_policy { decoupled: true }", shadow_version="2"
    )
    client, results = server.client("grpc"), queue.Queue()
    client.start_stream(lambda result, error: results.put(error or result.as_numpy("Y")[0]))
    for x in ([1, 2], [3, 4, 5]):
        request = tritonclient.grpc.InferInput("X", [len(x)], "FP32").set_data_from_numpy(np.float32(x))
        client.async_stream_infer("streams", [request])
        assert [results.get(timeout=60) for _ in x] == x
    client.stop_stream()
    assert shadow_counts(server, "streams", 2) == {"agreed": 1, "disagreed": 1}


@pytest.mark.parametrize(
    ("config", "values", "problem"),
    [
        ("", {"version_weights": "1=90,2=10"}, "expected VERSION:WEIGHT"),
        ("", {"version_weights": "1:-1,2:10"}, "expected VERSION:WEIGHT"),
        ("", {"version_weights": "1:1,1:2"}, "version 1 is there twice"),
        ("", {"version_weights": "1:0"}, "every weight is 0"),
        ("", {"version_weights": "1:1,5:1"}, "names version 5, which has no folder; choose from 1"),
        ("version_policy { latest { num_versions: 1 } }", {"version_weights": "1:1,2:1"}, "version_policy leaves out"),
        ("", {"shadow_version": "1,2"}, "expected the number of one version"),
        ("", {"shadow_version": "2", "version_weights": "1:1,2:1"}, "has a weight in version_weights"),
        ("version_policy { latest { num_versions: 1 } }", {"shadow_version": "2"}, "so none would answer"),
        ("", {"shadow_version": "2", "shadow_tolerance": "nan"}, "expected a number of 0 or more"),
        ("", {"shadow_version": "2", "worker_group": "g"}, "cannot go with worker_group"),
    ],
)
def test_a_wrong_rollout_is_refused_with_its_line(server, deploy, config, values, problem):
    error = deploy("wrong", VERSION, VERSION, config=config, error=True, **values)
    assert problem in error
    assert re.search(r"config.pbtxt:\d+", error)
    assert server.post("/v2/repository/models/wrong/unload").status == 200


def test_versions_with_other_tensors_cannot_share_requests_but_one_can_be_the_shadow(server, repository):
    for version, name in ((1, "X"), (2, "Z")):
        onnx_model(repository, "graphs", "", f"g (float[1] {name}) => (float[1] Y) {{ Y = Neg({name}) }}", version)
    (repository / "graphs" / "config.pbtxt").write_text(parameters(shadow_version="2"))
    assert server.post("/v2/repository/models/graphs/load").status == 200
    assert server.get("/v2/models/graphs").json()["inputs"][0]["name"] == "X"
    (repository / "graphs" / "config.pbtxt").write_text(parameters(version_weights="1:1,2:1"))
    assert "versions 1 and 2 differ in the input 'X'" in server.post("/v2/repository/models/graphs/load").error
    assert ask(server, "graphs", 1).data("Y") == [-1]
    assert shadow_counts(server, "graphs", 1) == {"failed": 1}


def test_a_shadow_that_passes_its_sequence_id_on_changes_no_state_of_a_client(server, deploy):
    deploy("counter", RUNNING_TOTAL, config=SEQUENCES)
    calls = SOURCE % (
        "call = pb_utils.InferenceRequest(model_name='counter', requested_output_names=['Y'], inputs=request.inputs(), "
        "correlation_id=request.correlation_id(), flags=request.flags()); "
        "y = call.exec().output_tensors()[0].as_numpy()"
    )
    deploy("front", calls, calls, shadow_version="2")
    for total, flags in enumerate([{"sequence_start": True}, {}, {}, {"sequence_end": True}], 1):
        assert ask(server, "front", 1, sequence_id=5, **flags).data("Y") == [total]
        assert shadow_counts(server, "front", total) == {"agreed": total}


def test_a_sequence_does_not_move_to_the_shadow_that_has_one_of_the_same_id(server, repository, deploy):
    deploy("twins", VERSION, config=SEQUENCES)
    for version in (2, 3):
        python_model(repository, "twins", None, VERSION, version)
    deploy("twins", config=SEQUENCES, version_weights="2:1,3:1", shadow_version="1")
    for id in range(1, 5):
        ask(server, "twins/versions/1", 1, sequence_id=id, sequence_start=True)
        began = ask(server, "twins", 1, sequence_id=id, sequence_start=True).data("Y")
        assert ask(server, "twins", 1, sequence_id=id, sequence_end=True).data("Y") == began
        ask(server, "twins/versions/1", 1, sequence_id=id, sequence_end=True)


def test_a_shadow_frees_its_slot_when_a_copy_is_dropped_and_when_it_is_promoted(server, deploy):
    one_slot, picky = f"sequence_batching {{ {FOREVER} }}", VERSION.replace("y = [", "assert x[0]; y = [")
    deploy("slot", picky, VERSION, config=one_slot, shadow_version="2")
    ask(server, "slot", 1, sequence_id=1, sequence_start=True)
    shadow_counts(server, "slot", 1)
    assert ask(server, "slot", 0, sequence_id=1).status == 500
    ask(server, "slot", 1, sequence_id=1, sequence_end=True)
    ask(server, "slot", 1, sequence_id=2, sequence_start=True)
    assert shadow_counts(server, "slot", 4) == {"disagreed": 2, "dropped": 2}

    deploy("slot", config=one_slot, version_weights="1:0,2:1")
    assert ask(server, "slot", 1, sequence_id=3, sequence_start=True, sequence_end=True).data("Y")[0] == 2
    assert ask(server, "slot", 1, sequence_id=2, sequence_end=True).data("Y")[0] == 1


def test_a_shadow_runs_iterative_sequences(server, deploy):
    deploy("iterative", SAME, SAME, config="sequence_batching { iterative_sequence: true }", shadow_version="2")
    assert ask(server, "iterative", 1).data("Y") == [1]
    assert shadow_counts(server, "iterative", 1) == {"agreed": 1}


def test_a_hung_shadow_holds_up_no_unload_and_no_shutdown(serve, tmp_path):
    hangs = SOURCE % "open(self.gate, 'w').close(); time.sleep(1000)"
    for name, config in (("first", ""), ("second", SEQUENCES)):
        python_model(tmp_path, name, PORTS + config + parameters(shadow_version="2"), SAME)
        python_model(tmp_path, name, None, hangs, 2)
    server = serve(tmp_path, "--model-control-mode=explicit", "--load-model=*", "--exit-timeout-secs=600")
    for name in ("first", "second"):
        for flags in ({"sequence_start": True}, {"sequence_end": True}):
            assert ask(server, name, 1, sequence_id=1, **flags).data("Y") == [1]
        wait_for((tmp_path / f"{name}.gate").exists)
    assert server.post("/v2/repository/models/first/unload").status == 200
    server.wait_for_log("model 'first' version 2 is unloaded")
    server.process.terminate()
    assert server.process.wait(60) == 0


def test_entries_from_before_a_rollout_do_not_keep_requests_from_the_new_version(server, repository, deploy):
    deploy("callee", VERSION, VERSION, version_weights="1:1,2:0")
    calls = SOURCE % (
        "call = pb_utils.InferenceRequest(model_name='callee', requested_output_names=['Y'], inputs=request.inputs()); "
        "y = call.exec().output_tensors()[0].as_numpy()"
    )
    deploy("caller", calls, config="response_cache { enable: true }")
    assert versions_of(server, "caller", 3) == {1: 3}
    deploy("callee", version_weights="1:3,2:1")
    assert versions_of(server, "caller", 40) == pytest.approx({1: 30, 2: 10}, abs=2)


def test_an_editors_backup_of_the_config_reloads_nothing_nor_do_shared_weights(server, repository, deploy):
    deploy("edited", VERSION, VERSION, version_weights="1:1,2:1", share_weights="true")
    processes = {ask(server, "edited", 1).data("Y")[1] for _ in range(5)}
    (repository / "edited" / "config.pbtxt~").touch()
    deploy("edited", version_weights="1:2,2:3", share_weights="true")
    assert {ask(server, "edited", 1).data("Y")[1] for _ in range(5)} == processes


def test_a_shadow_follows_split_requests_and_the_generate_route_and_perf_does_not_count_it(server, deploy):
    deploy("parts", SAME, SAME, config="max_batch_size: 2\n", shadow_version="2", split_batches="true")
    assert server.infer("parts", ("X", "FP32", [5, 1], [1, 2, 3, 4, 5])).data("Y") == [1, 2, 3, 4, 5]
    assert server.post("/v2/models/parts/generate", {"X": [7]}).json()["model_version"] == "1"
    assert shadow_counts(server, "parts", 2) == {"agreed": 2}

    class Client:
        async def fetch_model_info(self, kind, name, version):
            return server.get(f"/v2/models/{name}/{'config' if kind == 'config' else 'stats'}").json()

    async def read():
        return await perf_model.read_statistics(Client(), await perf_model._fetch_tree(Client(), "parts", "", {}))

    assert asyncio.run(read())["parts"]["requests"] == 2


def test_check_follows_a_rollout_as_the_server_does(tmp_path):
    for version, name in ((1, "X"), (2, "Z")):
        onnx_model(tmp_path, "graphs", "", f"g (float[N] {name}) => (float[N] Y) {{ Y = Neg({name}) }}", version)
    maps = 'input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" }'
    steps = f'ensemble_scheduling {{ step {{ model_name: "graphs" model_version: -1 {maps} }} }}'
    write_model(tmp_path, "pipe", f'platform: "ensemble" max_batch_size: 0 {PORTS} {steps}', {})
    unbatched = 'output [{ name: "Y" data_type: TYPE_FP32 dims: [-1] }]\n'
    (tmp_path / "graphs" / "config.pbtxt").write_text(unbatched + parameters(shadow_version="2"))
    assert (result := despina("check", tmp_path)).returncode == 0, result.stdout
    (tmp_path / "graphs" / "config.pbtxt").write_text(unbatched + parameters(version_weights="1:2,2:1"))
    assert "versions 1 and 2 differ in the input 'X'" in despina("check", tmp_path).stdout
