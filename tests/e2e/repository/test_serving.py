"""What a running server makes of its repositories."""

import json
import re
import struct

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

from tests.support.array_calls import assert_same, failure, infer, lines, tensor
from tests.support.repositories import ECHO, PREAMBLE, echo_source, onnx_model, python_model, write_model

IO = tensor("input", "X", "INT32", [1]) + tensor("output", "X_OUT", "INT32", [1])
X = ("X", "INT32", [1], [5])

# Answers with its version, and logs each batch.
WITNESS = """
class TritonPythonModel:
    def initialize(self, args):
        self.name, self.version = args["model_instance_name"], int(args["model_version"])
        print("started", self.name)

    def execute(self, requests):
        batch = [{t.name(): np.asarray(t.as_numpy(), object).tolist() for t in r.inputs()} for r in requests]
        print("ran", self.name, json.dumps(batch, default=bytes.decode))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("X_OUT", np.int32([self.version]))]) for _ in requests]
"""
POLICIES = {
    "newest": ("", [10]),
    "latest_two": ("version_policy { latest { num_versions: 2 } }", [2, 10]),
    "every": ("version_policy { all {} }", [1, 2, 10]),
    "specific": ("version_policy { specific { versions: [1, 7] } }", [1]),
}
LACKING = {
    "dali": ('backend: "dali"', "model.dali"),
    "libtriton_mine.so": ('backend: "mine"', "mine.so"),
}


def sample(name, batch_size, count, **inputs):
    entries = "".join(f'inputs {{ key: "{key}" value {{ {value} }} }} ' for key, value in inputs.items())
    return f'model_warmup {{ name: "{name}" batch_size: {batch_size} count: {count} {entries}}}\n'


def write_warm_models(root):
    numbers, text = "data_type: TYPE_INT32 dims: [4] ", "data_type: TYPE_STRING dims: [1] "
    config = (
        "max_batch_size: 4 instance_group { count: 2 }\n"
        + tensor("input", "X", "INT32", [4], "reshape { shape: [2, 2] }")
        + tensor("input", "S", "STRING", [1], "optional: true")
        + tensor("output", "X_OUT", "INT32", [1], "reshape { shape: [] }")
        + sample("zeros", 3, 2, X=numbers + "zero_data: true", S=text + "zero_data: true")
        + sample("files", 1, 0, X=numbers + 'input_data_file: "x"', S=text + 'input_data_file: "s"')
        + sample("noise", 1, 1, X=numbers + "random_data: true")
    )
    folder = python_model(root, "warm", config, WITNESS) / "warmup"
    folder.mkdir()
    (folder / "x").write_bytes(struct.pack("<4i", 1, 2, 3, 4))
    (folder / "s").write_bytes(b"\2\0\0\0hi")
    zero = "data_type: TYPE_INT32 dims: [1] zero_data: true"
    python_model(root, "cold", IO + sample("first", 1, 1, X=zero), echo_source("1 / 0"))
    large = sample("large", 2, 1, X="data_type: TYPE_FP32 dims: [50000] random_data: true")
    onnx_model(root, "warm_onnx", large, "g (float[N, M] X) => (float[N, M] Y) { Y = Neg(X) }")


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    first, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
    for name, (policy, _) in POLICIES.items():
        for version in (1, 2, 10, "011", "old"):
            python_model(first, name, IO + policy, WITNESS, version)
    python_model(first, "half", IO + "version_policy { all {} }", WITNESS)
    python_model(first, "half", None, "1 / 0", version=2)
    write_warm_models(first)
    groups = 'instance_group [{ name: "spare" passive: true }, { name: "busy" }]'
    python_model(first, "passive", IO + groups, WITNESS)
    for root in (first, second):
        python_model(root, "twice", IO)
    for number, (config, file) in enumerate(LACKING.values()):
        write_model(second, f"lacking_{number}", config, {file: b""})

    scores = tensor("input", "X", "FP32", [3]) + tensor("output", "X_OUT", "FP32", [3], 'label_filename: "labels"')
    folder = python_model(second, "windows", "")
    config = f'backend: "python"\nmax_batch_size: 2\n{scores}'
    (folder / "config.pbtxt").write_bytes(config.replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "labels").write_bytes("cat\r\ndog\r\nbüffel\r\n".encode("utf-8-sig"))
    for parent in (second, folder):
        for litter in (".ipynb_checkpoints", "__MACOSX"):
            write_model(parent, litter, None, {"model.py": PREAMBLE + ECHO})
        (parent / ".DS_Store").write_bytes(b"\0")
    return first, second


@pytest.fixture(scope="module")
def server(serve_for_module, repositories):
    return serve_for_module(repositories[0], "--model-store", repositories[1], "--exit-on-error=false")


def batches_run(server, instance):
    return [json.loads(batch) for batch in re.findall(rf"\] ran {instance} (.*)", server.log)]


@pytest.mark.parametrize("model", POLICIES)
def test_the_policy_picks_the_versions_and_the_highest_is_the_default(server, protocol, model):
    served, client = POLICIES[model][1], server.client(protocol)
    assert [version for version in (1, 2, 7, 10, 11) if client.is_model_ready(model, str(version))] == served
    assert server.get(f"/v2/models/{model}").json()["versions"] == list(map(str, served))
    for asked, answering in [("", served[-1]), *((str(version), version) for version in served)]:
        answer = infer(server, model, {"X": np.int32([0])}, protocol, model_version=asked)
        assert_same(answer, {"X_OUT": np.int32([answering])})


def test_a_version_that_is_not_served_is_answered_with_those_that_are(server):
    reply = server.infer("latest_two/versions/1", X)
    assert reply.status == 404
    assert reply.error.endswith("version 1 is not found; it serves 2, 10")


def test_a_broken_version_leaves_the_others_serving(server):
    assert server.infer("half", X).data("X_OUT") == [1]
    assert "ZeroDivisionError" in server.infer("half/versions/2", X).error


def test_the_index_has_the_models_of_both_repositories_and_no_litter(server):
    names = {entry["name"] for entry in server.client("http").get_model_repository_index()}
    others = {"half", "warm", "cold", "warm_onnx", "passive", "twice", "windows"}
    assert names == {*POLICIES, *others, *(f"lacking_{number}" for number in range(len(LACKING)))}
    assert not re.search("ipynb|MACOSX|DS_Store", server.log)


def test_a_name_in_two_repositories_is_refused_with_both_paths(server, repositories):
    reason = failure(server, "twice")
    assert all(str(root / "twice") in reason for root in repositories)
    assert server.infer("twice", X).status == 404


@pytest.mark.parametrize("instance", ["warm_0_0", "warm_0_1"])
def test_every_instance_runs_every_warm_up_before_the_server_serves(server, instance):
    *exact, (noise,) = batches_run(server, instance)[:4]
    zeros = [{"X": [[[0, 0], [0, 0]]], "S": [[""]]}] * 3
    assert exact == [zeros, zeros, [{"X": [[[1, 2], [3, 4]]], "S": [["hi"]]}]]
    assert len(np.unique(noise["X"])) == 4
    assert server.log.partition(" serving after ")[0].count(f"] ran {instance} ") == 4


def test_warm_up_is_not_counted_in_the_statistics(server):
    statistics = server.statistics("warm_onnx")
    assert (statistics["inference_count"], statistics["execution_count"]) == (0, 0)


def test_a_failed_warm_up_keeps_the_model_from_serving(server):
    assert re.match("warm-up sample 'first': .*ZeroDivisionError", failure(server, "cold"))
    assert server.infer("cold", X).status == 404


def test_a_python_model_sees_the_reshape_and_only_the_optional_inputs_that_were_sent(server, protocol):
    x = np.int32([[len(protocol), 6, 7, 8]])
    assert_same(infer(server, "warm", {"X": x}, protocol), {"X_OUT": np.int32([[1]])})
    assert_same(infer(server, "warm", {"X": x, "S": np.array([[b"s"]], object)}, protocol), {"X_OUT": np.int32([[1]])})
    seen, reshaped = batches_run(server, r"warm_0_\d"), x.reshape(1, 2, 2).tolist()
    assert seen[-2:] == [[{"X": reshaped}], [{"X": reshaped, "S": [["s"]]}]]


def test_a_passive_instance_starts_and_takes_no_requests(server):
    assert [server.infer("passive", X).status for _ in range(6)] == [200] * 6
    assert lines(server, "started spare_0")
    assert (len(batches_run(server, "busy_0")), len(batches_run(server, "spare_0"))) == (6, 0)


def test_a_config_and_labels_saved_on_windows_give_labelled_classes(server, protocol):
    module = getattr(tritonclient, protocol)
    scores = module.InferInput("X", [2, 3], "FP32").set_data_from_numpy(np.float32([[3, 1, 2], [0, 5, 1]]))
    top_two = module.InferRequestedOutput("X_OUT", class_count=2)
    classes = server.client(protocol).infer("windows", [scores], outputs=[top_two]).as_numpy("X_OUT")
    assert [[label.decode() for label in row] for row in classes] == [
        ["3.000000:0:cat", "2.000000:2:büffel"],
        ["5.000000:1:dog", "1.000000:2:büffel"],
    ]


@pytest.mark.parametrize(("number", "backend"), list(enumerate(LACKING)))
def test_a_backend_that_we_lack_is_refused_by_name_with_a_way_forward(server, number, backend):
    reason = failure(server, f"lacking_{number}")
    assert backend in reason
    assert "model.py" in reason


def test_the_start_up_table_has_a_row_for_each_version_and_each_failure(server):
    rows = [re.split(r"  +", line.split(" ", 2)[2]) for line in server.log.splitlines() if line.startswith("I")]
    assert ["Model", "Version", "Backend", "Instances", "Batching", "Status"] in rows
    assert ["warm", "1", "python", "2 CPU", "by the client, up to 4", "READY"] in rows
    assert ["warm_onnx", "1", "onnxruntime", "2 CPU", "dynamic, up to 4", "READY"] in rows
    assert [row[1] for row in rows if row[0] == "every"] == ["1", "2", "10"]
    assert [(row[1], row[-1].split(":")[0]) for row in rows if row[0] == "half"] == [
        ("1", "READY"),
        ("2", "UNAVAILABLE"),
    ]


def test_the_table_spends_its_width_on_the_reason_and_not_on_the_path(server):
    (row,) = lines(server, "lacking_1 ", "UNAVAILABLE")
    assert "UNAVAILABLE: lacking_1/config.pbtxt:1: " in row


def test_a_failed_model_keeps_the_server_live_but_not_ready(server, protocol):
    client = server.client(protocol)
    assert (client.is_server_live(), client.is_server_ready()) == (True, False)


@pytest.fixture
def one_good_one_bad(tmp_path):
    python_model(tmp_path, "good", IO)
    python_model(tmp_path, "bad", IO + "max_batch: 1")
    return tmp_path


def test_without_strict_readiness_the_server_is_ready_despite_a_failed_model(serve, one_good_one_bad):
    client = serve(one_good_one_bad, "--exit-on-error=false", "--strict-readiness=false").client("http")
    assert (client.is_server_ready(), client.is_model_ready("good"), client.is_model_ready("bad")) == (
        True,
        True,
        False,
    )


def test_by_default_a_failed_model_ends_the_server_and_the_last_line_names_the_flag(serve, one_good_one_bad):
    server = serve(one_good_one_bad, wait=False)
    assert server.process.wait(60) == 1
    assert server.log.endswith("fix bad, or serve the others with --exit-on-error=false\n")
    assert " serving after " not in server.log


def test_explicit_mode_loads_only_the_named_models(serve, one_good_one_bad):
    server = serve(one_good_one_bad, "--model-control-mode=explicit", "--load-model=good")
    assert server.client("http").is_server_ready()
    assert server.infer("good", X).data("X_OUT") == [5]
    assert server.infer("bad", X).error.endswith("name it with --load-model, or load it by the API")


def test_a_load_is_retried_as_often_as_the_flag_says(serve, tmp_path):
    flaky = "if not os.path.exists(mark := __file__ + '.tried'):\n    open(mark, 'w')\n    1 / 0\n"
    python_model(tmp_path, "flaky", IO, flaky + ECHO)
    server = serve(tmp_path, "--model-load-retry-count=1")
    assert len(lines(server, "loading model 'flaky'")) == 2
    assert server.client("http").is_server_ready()


def test_a_named_config_is_preferred_and_auto_complete_can_be_turned_off(serve, tmp_path):
    folder = python_model(tmp_path, "sized", IO) / "configs"
    folder.mkdir()
    (folder / "big.pbtxt").write_text(f'backend: "python" max_batch_size: 32\n{IO}')
    python_model(tmp_path, "bare", None)
    server = serve(tmp_path, "--model-config-name=big", "--disable-auto-complete-config", "--exit-on-error=false")
    assert server.get("/v2/models/sized/config").json()["max_batch_size"] == 32
    assert "start without --disable-auto-complete-config" in failure(server, "bare")
