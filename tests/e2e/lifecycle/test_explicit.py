import base64
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.e2e.lifecycle.marked_models import (
    CONFIG,
    EXPLICIT,
    PORTS,
    STRINGS,
    answer,
    ask,
    chain,
    load,
    pid,
    ready,
    source,
    states,
    tagged,
    unload,
)
from tests.support.repositories import PREAMBLE, write_model
from tests.support.server import wait_for


def test_a_model_is_loaded_and_unloaded_and_its_worker_ends(serve, tmp_path, protocol):
    server = serve(tmp_path, EXPLICIT)
    client = server.client(protocol)
    tagged(tmp_path, "m", "a")
    assert states(server) == {("m", None): None}
    client.load_model("m")
    assert (client.is_model_ready("m"), answer(server, "m")) == (True, "x a")

    client.unload_model("m")
    assert not client.is_model_ready("m")
    assert (ask(server, "m").status, ask(server, "m/versions/1").status) == (404, 503)
    wait_for(lambda: states(server) == {("m", "1"): "UNAVAILABLE"})
    assert server.post("/v2/repository/index").json()[0]["reason"] == "unloaded"
    assert ("finalized a" in server.log, server.workers(), client.is_server_ready()) == (True, [], True)
    client.unload_model("never heard of")
    with pytest.raises(InferenceServerException, match=r"failed to load 'n', failed to poll from model repository"):
        client.load_model("n")
    for fault in ({"config": "{"}, {"config": '{"nope": 1}'}, {"config": "{}", "files": {"file:1/a": b""}}):
        with pytest.raises(InferenceServerException, match=r"\] failed to load 'm': (?!failed)"):
            client.load_model("m", **fault)
    for body in (b"{", {"parameters": {"config": {}}}, {"parameters": {"other": 1}}, {"parameters": {"file:a": "?"}}):
        assert server.post("/v2/repository/models/m/load", body).error.startswith("failed to load 'm': ")


@pytest.mark.parametrize("mode", ["none", "poll"])
def test_the_api_is_refused_in_other_modes(serve, tmp_path, mode):
    server = serve(tmp_path, f"--model-control-mode={mode}")
    for reply in (load(server, "m"), unload(server, "m")):
        assert reply.status == 503
        assert "--model-control-mode=explicit" in reply.error
    assert load(server, "m").error.startswith("failed to load 'm': explicit model load / unload is not allowed")


def test_loading_again_changes_only_what_has_changed(serve, tmp_path):
    tagged(tmp_path, "m", "a", "version_policy { all {} }")
    server = serve(tmp_path, EXPLICIT, "--load-model=m")
    first = pid(server, "m")
    with ThreadPoolExecutor(3) as pool:
        assert {reply.status for reply in pool.map(load, [server] * 3, "mmm")} == {200}
    tagged(tmp_path, "m", "b", "version_policy { all {} }", version=2)
    assert load(server, "m").status == 200
    assert (answer(server, "m"), pid(server, "m/versions/1")) == ("x b", first)
    tagged(tmp_path, "m", "c", "version_policy { specific { versions: 1 } }", version=2)
    assert load(server, "m").status == 200
    assert (pid(server, "m"), ask(server, "m/versions/2").status) == (first, 503)
    assert server.get("/v2/models/m/config").json()["version_policy"] == {"specific": {"versions": [1]}}


def test_an_unload_lets_waiting_and_running_requests_finish(serve, tmp_path):
    tagged(tmp_path / "models", "m", "a")
    server = serve(tmp_path / "models", EXPLICIT, "--load-model=m")
    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(ask, server, "m", f"wait {tmp_path}/go") for _ in range(2)]
        wait_for(lambda: server.waiting("m") == 1)
        assert unload(server, "m").status == 200
        assert (states(server), ask(server, "m").status) == ({("m", "1"): "UNLOADING"}, 404)
        (tmp_path / "go").touch()
        assert [reply.result().status for reply in replies] == [200, 200]


def test_a_config_is_taken_in_place_of_the_files_until_the_next_plain_load(serve, tmp_path, protocol):
    tagged(tmp_path, "m", "a")
    server = serve(tmp_path, EXPLICIT, "--load-model=m")
    client = server.client(protocol)
    served = server.get("/v2/models/m/config").json()
    client.load_model("m", config=json.dumps({**served, "max_batch_size": 4}))
    assert server.get("/v2/models/m/config").json()["max_batch_size"] == 4
    for config, problem in (("{", "not a model config"), ("[]", "not an object"), ('{"max_bach": 1}', "max_bach")):
        with pytest.raises(InferenceServerException, match=problem):
            client.load_model("m", config=config)
    client.load_model("m")
    assert server.get("/v2/models/m/config").json() == served


def test_files_are_uploaded_only_with_the_flag_and_removed_with_the_model(serve, tmp_path, protocol, monkeypatch):
    (uploads := tmp_path / "tmp").mkdir()
    (tmp_path / "models").mkdir()
    monkeypatch.setenv("TMPDIR", str(uploads))
    files = {"file:1/model.py": (PREAMBLE + source("up")).encode(), "file:1/weights": bytes(5 << 20)}
    with pytest.raises(InferenceServerException, match="--allow-model-upload=true"):
        serve(tmp_path / "models", EXPLICIT).client(protocol).load_model("m", config=json.dumps(CONFIG), files=files)

    server = serve(tmp_path / "models", EXPLICIT, "--allow-model-upload=true")
    client = server.client(protocol)
    with pytest.raises(InferenceServerException, match="requires model configuration"):
        client.load_model("m", files=files)
    client.load_model("m", config=json.dumps(CONFIG), files=files)
    assert (answer(server, "m"), ready(server), len(list(uploads.iterdir()))) == ("x up", {"m"}, 1)
    client.unload_model("m")
    wait_for(lambda: not list(uploads.iterdir()), "the files to be removed")


def test_no_name_or_key_leads_out_of_its_folder(serve, tmp_path, monkeypatch):
    (uploads := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(uploads))
    tagged(tmp_path, "outside", "a")
    tagged(tmp_path / "models", "m", "a")
    before = sorted(tmp_path.rglob("*"))
    server = serve(tmp_path / "models", EXPLICIT, "--allow-model-upload=true")
    content, config = base64.b64encode(b"x").decode(), json.dumps(CONFIG)
    for key in ("../x", "1/../../../x", f"{tmp_path}/x", "", ".", "1/\0", "1/" + "x" * 300, "x/" * 1500):
        assert load(server, "m", config=config, **{f"file:{key}": content}).status == 400, key
    for name in ("..", "..%2Foutside", str(tmp_path / "outside").replace("/", "%2F"), "a%00"):
        assert load(server, name).status == 404
        assert load(server, name, config=config, **{"file:1/model.py": content}).status == 400
    labelled = {**CONFIG, "output": [{"name": "Y", **STRINGS, "label_filename": "../../outside/config.pbtxt"}]}
    for escaping in (labelled, {**CONFIG, "default_model_filename": "../../../outside/1/model.py"}):
        assert "inside" in load(server, "m", config=json.dumps(escaping)).error
    assert "base64" in load(server, "m", config=config, **{"file:1/x": "?"}).error
    assert "Unrecognized load parameter 'confg'" in load(server, "m", confg="{}").error
    assert sorted(tmp_path.rglob("*")) == before


def test_an_ensemble_brings_its_steps_and_takes_along_those_that_nobody_else_wants(serve, tmp_path):
    for name in ("own", "shared", "named"):
        tagged(tmp_path, name, name)
    chain(tmp_path, "inner", "own", "shared")
    chain(tmp_path, "outer", "inner", "named")
    chain(tmp_path, "other", "shared")
    server = serve(tmp_path, EXPLICIT, "--load-model=named", "--load-model=other")
    assert load(server, "outer").status == 200
    assert answer(server, "outer") == "x own shared named"
    assert unload(server, "outer", unload_dependents=True).status == 200
    assert ready(server) == {"shared", "named", "other"}


def test_an_ensemble_follows_its_step_out_and_back(serve, tmp_path):
    tagged(tmp_path, "step", "a")
    chain(tmp_path, "inner", "step")
    chain(tmp_path, "outer", "inner", config="response_cache { enable: true }")
    server = serve(tmp_path, EXPLICIT, "--load-model=outer", "--cache-config=local,size=100000")
    assert answer(server, "outer") == "x a"
    tagged(tmp_path, "step", "b")
    load(server, "step")
    assert answer(server, "outer") == "x b"
    unload(server, "step")
    assert (ready(server), server.get("/v2/health/ready").status) == (set(), 200)
    assert "its step 'step' was unloaded" in ask(server, "inner").error
    load(server, "step")
    assert answer(server, "outer") == "x b"


def test_an_ensembles_request_outlasts_the_unloading_of_its_later_step(serve, tmp_path):
    models = tmp_path / "models"
    tagged(models, "first", "a"), tagged(models, "second", "b"), chain(models, "both", "first", "second")
    server = serve(models, EXPLICIT, "--load-model=both")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(answer, server, "both", f"wait {tmp_path}/go")
        server.wait_for_log("waiting in a")
        unload(server, "both", unload_dependents=True)
        assert (ready(server), ask(server, "second").status) == (set(), 404)
        (tmp_path / "go").touch()
        assert reply.result().endswith(" a b")
    wait_for(lambda: not server.workers(), "the steps to stop")


def test_a_first_load_that_fails_spoils_readiness_until_it_is_mended_or_unloaded(serve, tmp_path):
    tagged(tmp_path, "m", "a", initialize="raise OSError('no weights')")
    server = serve(tmp_path, EXPLICIT)
    reply = load(server, "m")
    assert (reply.status, "no weights" in reply.error, server.get("/v2/health/ready").status) == (400, True, 400)
    unload(server, "m")
    assert (server.get("/v2/health/ready").status, server.workers()) == (200, [])


def test_namespaces_let_each_repository_have_its_own_model_of_a_name(serve, tmp_path):
    for repository in ("one", "two"):
        tagged(tmp_path / repository, "part", repository)
        chain(tmp_path / repository, f"chain_{repository}", "part")
        options = {"initialize": "pb_utils.load_model('part')", "expression": "call('part', text)"}
        tagged(tmp_path / repository, f"bls_{repository}", "", **options)
    chain(tmp_path / "one", "across", "bls_two")
    server = serve(tmp_path / "one", f"--model-repository={tmp_path / 'two'}", "--model-namespacing=true", EXPLICIT)
    load(server, "bls_two")
    assert answer(server, "part") == "x two"
    for name, expected in (("chain_one", "one"), ("chain_two", "two"), ("bls_one", "one"), ("across", "two")):
        assert load(server, name).status == 200
        assert answer(server, name) == f"x {expected}"
    assert "There are 2 identifiers of model 'part'" in ask(server, "part").error


def test_a_reload_reads_the_named_config(serve, tmp_path):
    folder = tagged(tmp_path, "m", "a")
    server = serve(tmp_path, EXPLICIT, "--load-model=m", "--model-config-name=big")
    (folder / "configs").mkdir()
    (folder / "configs" / "big.pbtxt").write_text(f'backend: "python" max_batch_size: 8 {PORTS}')
    load(server, "m")
    assert server.get("/v2/models/m/config").json()["max_batch_size"] == 8


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux's /proc")
def test_memory_comes_back_after_twenty_cycles_of_a_50_mb_model(serve, tmp_path):
    graph = '<ir_version: 9, opset_import: ["" : 19]> g (int64[N] X) => (float[N] Y) { Y = Gather(W, X) }'
    model = onnx.parser.parse_model(graph)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(12_500_000, dtype=np.float32), "W"))
    write_model(tmp_path, "m", None, {"model.onnx": model.SerializeToString()})
    server = serve(tmp_path, EXPLICIT, "--backend-config=default-max-batch-size=0")
    process = psutil.Process(server.process.pid)
    memory, descriptors = process.memory_info().rss, process.num_fds()
    for _ in range(20):
        assert load(server, "m").status == 200
        assert server.infer("m", ("X", "INT64", [1], [7])).data("Y") == [7]
        unload(server, "m")
    wait_for(lambda: not server.workers() and process.num_fds() <= descriptors + 1, "the workers to end")
    print("grew by", grown := process.memory_info().rss - memory)
    assert grown < 25e6
