"""The first request loads a model, by every route."""

import contextlib
import http.client
import json
import queue
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.utils.shared_memory as shm
from tritonclient.utils import InferenceServerException

import despina
from despina.engine.on_demand.loads import MAX_WANTED_MODELS
from despina.flags.serve import parse_options
from tests.e2e.on_demand.lazy_models import ON_DEMAND, ask, ensemble, lazy_model, loaded, loads_of, metric
from tests.support.repositories import parameters
from tests.support.server import wait_for

WAITING = "despina_on_demand_waiting_requests"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(serve_for_module, repository):
    lazy_model(repository, "shared")
    flags = "--model-load-thread-count=1", "--allow-client-shm=true"
    return serve_for_module(repository, ON_DEMAND, *flags)


@pytest.fixture
def add(server, repository):
    def add(name, *arguments, **options):
        folder = lazy_model(repository, name, *arguments, **options)
        assert {"name": name} in server.post("/v2/repository/index").json()
        return folder

    return add


def grpc_input(x):
    return [grpc.InferInput("X", [1], "INT32").set_data_from_numpy(np.array([x], np.int32))]


def test_readiness_loads_nothing_and_metadata_is_right(server, add):
    folder = add("described")
    ready = [server.get(f"/v2/models/{path}/ready").status for path in ("described", "described/versions/1")]
    assert (ready, server.get("/v2/health/ready").status, loads_of(folder)) == ([200, 200], 200, 0)
    assert not server.client("grpc").is_model_ready("described", "2")
    assert server.client("grpc").get_inference_statistics("described").model_stats == []
    assert server.client("grpc").get_model_config("described").config.input[0].name == "X"
    assert server.get("/v2/models/described").json()["versions"] == ["1"]


def test_requests_wait_for_one_load_and_each_can_end_meanwhile(server, add):
    folder = add("slow")
    (folder / ".stuck").touch()
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(ask, server, "slow", x) for x in range(4)]
        wait_for(lambda: metric(server, WAITING) == 4)
        late = ask(server, "slow", parameters={"timeout": 1000})
        assert (late.status, late.headers["Retry-After"]) == (503, "1")
        assert "Request timeout expired" in late.error
        with pytest.raises(InferenceServerException):
            server.client("grpc").infer("slow", grpc_input(1), client_timeout=0.05)
        for path, body in ("generate", {"X": 1}), ("infer", {"inputs": []}):
            with contextlib.closing(http.client.HTTPConnection(server.http_address)) as leaving:
                wait_for(lambda: metric(server, WAITING) == 4)
                leaving.request("POST", f"/v2/models/slow/{path}", json.dumps(body))
                wait_for(lambda: metric(server, WAITING) == 5)
        wait_for(lambda: metric(server, WAITING) == 4)
        assert server.get("/v2/health/ready").status == 200
        (folder / ".stuck").unlink()
        assert [reply.result().data("Y") for reply in replies] == [[1], [2], [3], [4]]
    assert loads_of(folder) == 1


def test_the_routes_that_need_the_config_to_decode(server):
    def unloaded():
        assert server.post("/v2/repository/models/shared/unload").status == 200
        return "/v2/models/shared"

    assert server.post(unloaded() + "/generate", {"X": 4}).json()["Y"] == 5
    raw = server.post(unloaded() + "/infer", np.int32(6).tobytes(), {"Inference-Header-Content-Length": "0"})
    assert raw.body[-4:] == np.int32(7).tobytes()
    unloaded()
    assert server.post("/v1/completions", {"model": "shared", "prompt": "a"}).status == 400  # it takes no text
    assert "shared" in loaded(server)


def test_a_request_in_shared_memory(server):
    assert server.post("/v2/repository/models/shared/unload").status == 200
    name = f"on_demand_{server.process.pid}"
    region = shm.create_shared_memory_region(name, f"/{name}", 4)
    try:
        shm.set_shared_memory_region(region, [np.int32([8])])
        client = server.client("grpc")
        client.register_system_shared_memory(name, f"/{name}", 4)
        x = grpc.InferInput("X", [1], "INT32").set_shared_memory(name, 4)
        assert client.infer("shared", [x]).as_numpy("Y") == [9]
    finally:
        shm.destroy_shared_memory_region(region)


def test_too_many_wanted_models_are_refused(serve, tmp_path):
    folders = [lazy_model(tmp_path, f"m{number}") for number in range(MAX_WANTED_MODELS + 1)]
    (folders[0] / ".stuck").touch()
    server = serve(tmp_path, ON_DEMAND, "--model-load-thread-count=1")
    client, calls = server.client("grpc"), []
    for folder in folders[:-1]:
        calls.append(client.async_infer(folder.name, grpc_input(1), lambda result, error: None))
        wait_for(lambda: loads_of(folders[0]))
    wait_for(lambda: metric(server, WAITING) == MAX_WANTED_MODELS)
    reply = ask(server, folders[-1].name)
    assert (reply.status, reply.headers["Retry-After"], sum(map(loads_of, folders))) == (503, "1", 1)
    assert "others wait" in reply.error
    for call in calls:
        call.cancel()
    wait_for(lambda: metric(server, WAITING) == 0)


def test_a_sequence_on_a_stream_keeps_its_order(server, add):
    add("digits", "sequence_batching {}", answer="y = self.total = self.total * 10 + x.as_numpy()")
    client, results = server.client("grpc"), queue.Queue()
    client.start_stream(lambda result, error: results.put(error or result.as_numpy("Y")[0]))
    for x in range(1, 5):
        client.async_stream_infer("digits", grpc_input(x), sequence_id=7, sequence_start=x == 1, sequence_end=x == 4)
    client.async_stream_infer("absent", grpc_input(1))
    assert [results.get(timeout=60) for _ in range(4)] == [1, 12, 123, 1234]
    assert "unknown model" in results.get(timeout=60).message()


def test_models_load_their_callees_also_from_initialize(server, add):
    add("inner")
    add("middle", answer='y = call("inner", x)')
    add(
        "outer", initialize='self.total = call("middle", pb_utils.Tensor("X", np.int32([40])))', answer="y = self.total"
    )
    assert ask(server, "outer").data("Y") == [41]  # with one slot for loads


def test_a_cycle_of_loads_fails(server, add):
    add("selfish", initialize='call("selfish", pb_utils.Tensor("X", np.int32([1])))')
    assert "each waits for the next" in ask(server, "selfish").error


def test_a_group_loads_as_one(server, add):
    add("left", parameters(worker_group="pair"), answer='y = call("right", x) * 2')
    folder = add("right", parameters(worker_group="pair"))
    assert ask(server, "left", 2).data("Y") == [6]
    wait_for(lambda: {"left", "right"} <= loaded(server), "both to serve")
    assert loads_of(folder) == 1


def test_a_failed_load_is_tried_again_only_when_its_files_change(server, repository, add):
    folder = add("broken", initialize='raise RuntimeError("no weights")')
    replies = [ask(server, "broken") for _ in range(3)]
    assert all(each.status == 503 and "no weights" in each.error and each.headers["Retry-After"] for each in replies)
    assert loads_of(folder) == 1
    assert [server.get(f"/v2/{path}/ready").status == 200 for path in ("models/broken", "health")] == [False, True]
    ensemble(repository, "on_broken", "shared", "broken")
    wait_for(lambda: "no weights" in ask(server, "on_broken").error, "the new model to be found")

    lazy_model(repository, "broken")
    assert ask(server, "on_broken").data("Y") == [3]
    assert ask(server, "broken").data("Y") == [2]


def test_a_rollout_loads_all_its_versions_for_one_request(server, repository, add):
    rollout = parameters(version_weights="1:50,2:50", shadow_version="3")
    for version in 1, 2, 3:
        add("rolling", rollout, answer=f"y = {version}", version=version)
    assert {ask(server, "rolling").data("Y")[0] for _ in range(4)} == {1, 2}


def test_an_ensemble_tries_its_failing_step_once(serve, tmp_path):
    lazy_model(tmp_path, "quick")
    folder = lazy_model(tmp_path, "slow_to_fail", initialize="1 / 0")
    (folder / ".stuck").touch()
    ensemble(tmp_path, "on_slow", "slow_to_fail", "quick")
    server = serve(tmp_path, ON_DEMAND, "--model-load-thread-count=2")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask, server, "on_slow")
        wait_for(lambda: "quick" in loaded(server), "the other step")
        (folder / ".stuck").unlink()
    assert (reply.result().status, loads_of(folder)) == (503, 1)
    assert "ZeroDivisionError" in reply.result().error


def test_an_ensemble_loads_a_step_again_that_is_unloaded_meanwhile(server, repository, add):
    add("dropped")
    (gate := add("late") / ".stuck").touch()
    ensemble(repository, "on_dropped", "dropped", "late")
    assert {"name": "on_dropped"} in server.post("/v2/repository/index").json()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask, server, "on_dropped")
        wait_for(lambda: "dropped" in loaded(server), "the first step")
        assert server.post("/v2/repository/models/dropped/unload").status == 200
        gate.unlink()
    assert reply.result().data("Y") == [3]


@pytest.mark.parametrize(("key", "value"), [("shadow_version", "2"), ("version_weights", "1:1,2:0")])
def test_a_rollout_with_no_version_to_answer_is_a_failed_load(server, repository, add, key, value):
    add(key, parameters(**{key: value}), version=2)
    add(key, parameters(**{key: value}), initialize='raise RuntimeError("no weights")')
    reply = ask(server, key)
    assert (reply.status, "no weights" in reply.error) == (503, True)
    lazy_model(repository, key, parameters(**{key: value}))
    assert ask(server, key).json()["model_version"] == "1"


def test_a_deleted_model_is_unknown(server, add):
    shutil.rmtree(add("deleted"))
    assert ask(server, "deleted").status == 404


def test_a_name_is_never_a_path(server, repository, tmp_path):
    folder = lazy_model(tmp_path, "outside")
    for name in str(folder), f"../{tmp_path.name}/outside", "shared/", ".":
        with pytest.raises(InferenceServerException, match="unknown model"):
            server.client("grpc").infer(name, grpc_input(1))
    assert loads_of(folder) == 0


def test_access_is_checked_first_and_other_ports_load_too(serve, tmp_path):
    folder = lazy_model(tmp_path, "m")
    server = serve(tmp_path, ON_DEMAND, "--io-workers=1", "--http-restricted-api=inference,metadata:key=1")
    refused = [ask(server, "m"), server.post("/v2/models/m/generate", {"X": 1}), server.get("/v2/models/m")]
    assert ([each.status for each in refused], loads_of(folder)) == ([403] * 3, 0)
    assert server.client("grpc").infer("m", grpc_input(1)).as_numpy("Y") == [2]


def test_an_embedded_server_unloads_an_idle_model_and_keeps_its_statistics(tmp_path):
    folder = lazy_model(tmp_path, "m")
    mode = despina.ModelControlMode.ON_DEMAND
    with despina.Server(model_repository=tmp_path, model_control_mode=mode, model_idle_secs=0.1) as server:
        model = server.model("m")
        assert model.predict({"X": [1]})["Y"] == [2]
        wait_for(lambda: not server.models(exclude_not_ready=True), "the eviction")
        assert model.statistics()["model_stats"][0]["inference_count"] == 1
        assert model.predict({"X": np.int32([2])})["Y"] == [3]
        assert (model.statistics()["model_stats"][0]["inference_count"], loads_of(folder)) == (2, 2)
        assert 'despina_model_evictions_total{reason="idle"} 1' in server.metrics()


@pytest.mark.parametrize("flag", ["--model-memory-limit=1000000000", "--model-idle-secs=0"])
def test_the_flags_need_their_mode(flag):
    with pytest.raises(ValueError, match="needs --model-control-mode=on-demand"):
        parse_options(["--model-repository=models", "--model-control-mode=explicit", flag])
