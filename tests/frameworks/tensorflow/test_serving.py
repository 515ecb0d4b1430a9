"""TensorFlow models through tritonclient, against TensorFlow's own output."""

import pickle
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.array_calls import (
    A_MINUTE,
    ONE_EACH,
    TWO_AND_NONE,
    assert_own_detections,
    assert_own_similarities,
    assert_same,
    batches,
    failure,
    infer,
    infer_together,
    lines,
    tensor,
)
from tests.support.installing import CHECKOUT
from tests.support.repositories import FOREVER, write_model
from tests.support.tools import despina

pytestmark = pytest.mark.timeout(300)

PAIRS = f"max_batch_size: 2 dynamic_batching {{ {A_MINUTE} }} "
SUMS = tensor("input", "X", "FP32", [1, 1]) + tensor("output", "Y", "FP32", [1, 1])
START = 'control_input { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }'
STATE = 'state { input_name: "STATE" output_name: "NEXT" data_type: TYPE_FP32 dims: 1 }'
FAULTS = {
    "no_tag": "no graph with the tags 'train'; set the parameter 'TF_GRAPH_TAG' to one of 'serve', ",
    "no_signature": "no signature 'negate'; set the parameter 'TF_SIGNATURE_DEF' to one of 'negated', 'serving_def",
    "other_input": "has no input 'picture'; choose from 'image'",
    "other_dims": r"write dims: \[8, 8, 3\]",
    "other_node": "has no output 'why'; choose from 'y'",
    "other_type": "write data_type: TYPE_FP32",
    "no_weights": "weights are not in .*variables; copy the whole SavedModel",
    "no_assets": "it lacks assets/words.txt; copy the whole SavedModel",
    "cut_weights": "TensorFlow cannot load .*model.savedmodel",
    "cut_graph": "TensorFlow cannot read .*; copy or export it again",
    "nested": "has no saved_model.pb; move the contents of .*/1700000000 up into it",
    "other_folder": 'set default_model_filename: "export"',
    "no_graph": "is no GraphDef, in binary or as text",
    "keras_alone": r"net.keras is a Keras file.*\.export\('model.savedmodel'\)",
    "keras_beside": r"net.keras is a Keras file.*\.export\('model.savedmodel'\)",
    "keras_named": r"Keras file.*\.export\('model.savedmodel'\)",
    "custom_op": "no operation 'Frobnicate'; name its library in model_operations",
    "no_library": "model_operations: cannot load '/no/such.so'",
    "no_init_file": "'TF_INIT_OPS_FILE' names '../init.json', which is not there",
    "uninitialized": "uninitialized.*name it by the parameter 'TF_INIT_OPS_FILE'",
    "bad_threads": "'TF_NUM_INTRA_THREADS' must be a whole number",
    "bad_share": "'MAX_SESSION_SHARE_COUNT' must be a whole number above 0",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    subprocess.run([sys.executable, "-m", "tests.frameworks.tensorflow.build", folder], check=True, cwd=CHECKOUT)
    return folder


@pytest.fixture(scope="module")
def cases(files):
    """For a model's file, some inputs and the outputs that TensorFlow gives for them."""
    return pickle.loads((files / "cases.pickle").read_bytes())


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory, files):
    repository = tmp_path_factory.mktemp("tensorflow")

    def add(name, source="", config="", place=None, **parameters):
        """Adds a model, and returns its file. Those with one instance share a worker, and TensorFlow's slow import."""
        if "instance_group" not in config:
            config, parameters["worker_group"] = f"{config} instance_group {{ count: 1 kind: KIND_CPU }}", "all"
        for key, value in parameters.items():
            config += f'\nparameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
        version, source = write_model(repository, name, config, {}) / "1", files / (source or name)
        if source.is_dir():
            return shutil.copytree(source, version / (place or "model.savedmodel"), dirs_exist_ok=True)
        return shutil.copy(source, version / (place or "model.graphdef"))

    for name in ("keras", "keras_text", "types", "strings", "scalars", "table", "version_1", "two", "complex", "noisy"):
        add(name)
    image, scores = tensor("input", "image", "FP32", [8, 8, 3]), tensor("output", "output_0", "FP32", [5])
    waiting = f"max_batch_size: 4 dynamic_batching {{ {A_MINUTE} }} "
    add("batched", "keras", 'platform: "tensorflow_savedmodel"' + waiting + image + scores)
    add("declared", "keras", 'backend: "tensorflow"' + image + scores)
    add("whole_shapes", "keras", tensor("input", "image", "FP32", [-1, 8, 8, 3]))
    add("serving_layout", "keras", place=".")
    add("renamed", "keras", 'backend: "tensorflow" default_model_filename: "export"', place="export")
    tuning = "optimization { graph { level: 1 } execution_accelerators { gpu_execution_accelerator { name: 'tensorrt' }"
    threads = {"TF_NUM_INTRA_THREADS": 3, "TF_NUM_INTER_THREADS": 2, "TF_USE_PER_SESSION_THREADS": "yes"}
    tuning += "} } instance_group { count: 4 kind: KIND_CPU }"
    add("tuned", "keras", tuning, **threads, MAX_SESSION_SHARE_COUNT=2, TF_NUM_INTRA_THREAD=1)
    add("partial", "two", 'input { name: "A" } output { name: "TOP" }')
    add("examples", config=tensor("input", "E", "STRING", [1], "reshape { shape: [] }"))
    add(
        "any_rank", config="max_batch_size: 4 " + tensor("input", "X", "FP32", [3]) + tensor("output", "Y", "FP32", [3])
    )
    add("negated", "version_1", TF_SIGNATURE_DEF="negated")
    add("tagged", "version_1", TF_GRAPH_TAG="gpu, serve")
    add("tensor_names", "version_1", 'input { name: "words:0" } output { name: "scores" }')
    counts = 'batch_input { kind: BATCH_ELEMENT_COUNT target_name: "COUNTS" data_type: TYPE_INT32 source_input: "X" }'
    add("ragged", config=PAIRS + counts + tensor("input", "X", "FP32", [-1], "allow_ragged_batch: true"))
    for name in ("lookup", "to_number", "detector", "detector_in_branch", "similarity"):
        add(name, config=PAIRS)
    for name in ("detector_in_dataset", "padded", "padded_sparse"):
        add(name, config=PAIRS)
    add("detector_alone", "detector")

    add("frozen", "frozen.pb")
    add("frozen_text", "frozen.pbtxt")
    x, y = tensor("input", "x", "FP32", [3]), tensor("output", "y", "FP32", [3])
    add("frozen_named", "frozen.pb", 'default_model_filename: "net.pb" max_batch_size: 4 ' + x + y, place="net.pb")
    ports = tensor("input", "x:0", "FP32", [-1, 3]) + tensor("input", "scale", "FP32", [1], "optional: true")
    add("ports", "frozen.pb", 'platform: "tensorflow_graphdef"' + ports + tensor("output", "parts:1", "FP32", [-1, 2]))
    rows = tensor("input", "X", "FP32", [3])
    add("one_row", "one_row.pb", PAIRS + rows + tensor("output", "Y", "FP32", [3]))
    switch = tensor("input", "phase_train", "BOOL", [1])
    add("switched", "switched.pb", rows + switch + tensor("output", "Y", "FP32", [3]))
    add("frozen_detector", "detector.pb", PAIRS + rows + tensor("output", "Y", "INT64", [2]))

    sequences = f"sequence_batching {{ {FOREVER} oldest {{ max_candidate_sequences: 4 }} }} "
    add("forgetful", "summing", SUMS)
    add("summing_in_dataset", config=SUMS)
    add("summing", config=SUMS + sequences)
    graph = add("frozen_summing", "summing.pb", SUMS + sequences, TF_INIT_OPS_FILE="init.json")
    (graph.parents[1] / "init.json").write_text('{"init_ops": ["init"]}')
    add("previous", config=f"sequence_batching {{ {FOREVER} {START} }} instance_group {{ count: 2 }}" + SUMS)
    implicit = f"max_batch_size: 2 sequence_batching {{ {FOREVER} {START} {STATE} }} "
    add("implicit", config=implicit + 'output { name: "Y" }')

    add("no_tag", "version_1", TF_GRAPH_TAG="train")
    add("no_signature", "version_1", TF_SIGNATURE_DEF="negate")
    add("other_input", "keras", 'input { name: "picture" }')
    add("other_dims", "keras", tensor("input", "image", "FP32", [9, 9, 3]))
    add("other_node", "frozen.pb", x + tensor("output", "why", "FP32", [3]))
    add("other_type", "frozen.pb", x + tensor("output", "y", "FP64", [3]))
    shutil.rmtree(add("no_weights", "keras") / "variables")
    shutil.rmtree(add("no_assets", "table") / "assets")
    next(add("cut_weights", "keras").glob("variables/*.data-*")).write_bytes(bytes(40))
    (add("cut_graph", "keras") / "saved_model.pb").write_bytes((files / "keras/saved_model.pb").read_bytes()[:999])
    add("nested", "keras", place="model.savedmodel/1700000000")
    add("other_folder", "keras", 'backend: "tensorflow"', place="export")
    add("no_graph", "keras/saved_model.pb")
    add("keras_alone", "net.keras", place="net.keras")
    add("keras_beside", "net.keras", 'backend: "tensorflow"', place="net.keras")
    add("keras_named", "net.keras", 'backend: "tensorflow" default_model_filename: "net.keras"', place="net.keras")
    add("custom_op", "custom.pbtxt")
    add("no_library", "frozen.pb", 'model_operations { op_library_filename: "/no/such.so" }')
    add("no_init_file", "summing.pb", SUMS, TF_INIT_OPS_FILE="../init.json")
    add("uninitialized", "summing.pb", SUMS)
    add("bad_threads", "frozen.pb", TF_NUM_INTRA_THREADS="many")
    add("bad_share", "frozen.pb", MAX_SESSION_SHARE_COUNT=0)
    settings = ("default-max-batch-size=6", "allow-soft-placement=false", "gpu-memory-fraction=0.5")
    flags = [f"--backend-config=tensorflow,{setting}" for setting in settings]
    return serve_for_module(repository, "--exit-on-error=false", *flags)


def config_of(server, model):
    return server.get(f"/v2/models/{model}/config").json()


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        if array.dtype == np.float32:
            np.testing.assert_allclose(actual[name], array, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], array, strict=True)


def step(server, model, id, value, shape=(1, 1), **flags):
    return infer(server, model, {"X": np.full(shape, value, np.float32)}, sequence_id=id, **flags)["Y"].item()


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize(
    ("model", "file"),
    [
        *((name, name) for name in ("keras", "keras_text", "types", "strings", "any_rank", "version_1")),
        *((name, "keras") for name in ("declared", "whole_shapes", "serving_layout", "renamed", "tuned")),
        *((name, "frozen.pb") for name in ("frozen", "frozen_text", "frozen_named")),
    ],
)
def test_the_answers_are_tensorflows(server, cases, model, file, protocol):
    inputs, expected = cases[file]
    assert_close(infer(server, model, inputs, protocol), expected)


@pytest.mark.parametrize("model", ["table", "examples"])
def test_one_value_a_row_is_reshaped(server, cases, model):
    inputs, expected = cases[model]
    answer = infer(server, model, {name: array[:, None] for name, array in inputs.items()})
    assert_same(answer, {"Y": expected["Y"].reshape(len(expected["Y"]), -1)})


@pytest.mark.parametrize(
    ("model", "platform", "most", "is_dynamic"),
    [
        *((name, "savedmodel", 6, True) for name in ("keras", "keras_text", "examples", "declared", "serving_layout")),
        *((name, "savedmodel", 0, False) for name in ("whole_shapes", "scalars", "detector_alone")),
        ("renamed", "savedmodel", 6, True),
        ("frozen", "graphdef", 6, True),
        ("frozen_named", "graphdef", 4, False),
    ],
)
def test_auto_complete_sets_the_platform_and_the_batching(server, model, platform, most, is_dynamic):
    config = config_of(server, model)
    assert (config["backend"], config["platform"]) == ("tensorflow", f"tensorflow_{platform}")
    assert (config["max_batch_size"], "dynamic_batching" in config) == (most, is_dynamic)


def test_a_partial_config_gets_its_types_dims_and_other_inputs(server):
    config = config_of(server, "partial")
    tensors = [(each["name"], each["data_type"], each["dims"]) for each in config["input"] + config["output"]]
    assert tensors == [("A", "TYPE_FP32", [3]), ("B", "TYPE_FP32", [1]), ("TOP", "TYPE_FP32", [1])]
    answer = infer(server, "partial", {"A": np.float32([[1, 5, 2]]), "B": np.float32([[0]])})
    assert_same(answer, {"TOP": np.float32([[5]])})


def test_a_request_gets_the_outputs_that_it_asks_for(server, cases):
    inputs, expected = cases["types"]
    for name in expected:  # more choices than get a callable of their own
        assert_same(infer(server, "types", inputs, outputs=[name]), {name: expected[name]})


def test_an_output_that_the_protocol_cannot_carry_is_left_out(server):
    assert list(infer(server, "complex", {"X": np.float32([[1, 2, 3]])})) == ["Y"]
    assert lines(server, "output 'Z' is not served: complex64")


def test_scalars_travel_as_one_element(server):
    answer = infer(server, "scalars", {"X": np.float32([4]), "S": np.array([b"\xff"], object)})
    assert_same(answer, {"Y": np.float32([8]), "T": np.array([b"\xff!\0"], object)})


@pytest.mark.parametrize("model", ["negated", "tagged"])
def test_a_signature_and_tags_are_chosen(server, cases, model):
    inputs, expected = cases["version_1"]
    assert_same(infer(server, model, inputs), {"Y": -expected["Y"]})
    assert bool(lines(server, f"[{model}:1]", "so its only one is served")) == (model == "tagged")


def test_a_saved_models_tensors_may_go_by_their_own_names(server, cases):
    inputs, expected = cases["version_1"]
    assert_same(infer(server, "tensor_names", {"words:0": inputs["W"]}), {"scores": expected["Y"]})


def test_a_graph_def_has_numbered_outputs_and_optional_inputs(server):
    x = np.float32([[1, 2, 3]])
    assert_same(infer(server, "ports", {"x:0": x}), {"parts:1": 2 * x[:, 1:]})
    assert_same(infer(server, "ports", {"x:0": x, "scale": np.float32([5])}), {"parts:1": 5 * x[:, 1:]})


def test_a_placeholder_without_a_shape_that_picks_a_branch_is_a_scalar(server):
    x = np.float32([1, 2, 3])
    assert_same(infer(server, "switched", {"X": x, "phase_train": np.array([False])}), {"Y": 2 * x})
    assert_same(infer(server, "switched", {"X": x, "phase_train": np.array([True])}), {"Y": -x})


def test_requests_share_a_batch(server, cases):
    inputs, expected = cases["keras"]
    parts = [slice(1), slice(1, 3), slice(3, 4)]
    answers = infer_together(server, "batched", [{"image": inputs["image"][part]} for part in parts])
    for part, answer in zip(parts, answers, strict=True):
        assert_close(answer, {"output_0": expected["output_0"][part]})
    assert batches(server, "batched") == {4: 1}


def test_a_graph_def_that_was_frozen_for_one_row_takes_batches(server):
    rows = np.float32([[1, 2, 3], [4, 5, 6]])
    assert_same(infer(server, "one_row", {"X": rows}), {"Y": -rows})


def test_ragged_inputs_are_joined(server):
    answers = infer_together(server, "ragged", [{"X": np.float32([[1, 2, 3]])}, {"X": np.float32([[10]])}])
    assert [answer["Y"].tolist() for answer in answers] == [[[6]], [[10]]]


def test_instances_run_at_the_same_time(server, cases):
    inputs, expected = cases["keras"]
    with ThreadPoolExecutor(4) as pool:
        rows = [slice(at % 4, at % 4 + 1) for at in range(40)]
        answers = pool.map(lambda row: infer(server, "tuned", {"image": inputs["image"][row]}), rows)
        for row, answer in zip(rows, answers, strict=True):
            assert_close(answer, {"output_0": expected["output_0"][row]})


@pytest.mark.parametrize(
    ("model", "name", "bad", "good", "answer", "words"),
    [
        ("lookup", "I", np.int32([[7]]), np.int32([[1]]), 20, "7 is not in [0, 2)"),
        (
            "to_number",
            "S",
            np.array([[b"\xffx"]], object),
            np.array([[b"2"]], object),
            2,
            "could not correctly convert",
        ),
    ],
)
def test_a_bad_value_fails_only_its_own_request(server, model, name, bad, good, answer, words):
    error, outputs = infer_together(server, model, [{name: bad}, {name: good}])
    assert isinstance(error, InferenceServerException)
    assert error.status() == "StatusCode.INVALID_ARGUMENT"
    assert words in error.message()
    assert_same(outputs, {"Y": np.float32([[answer]])})


@pytest.mark.parametrize("model", ["detector_in_branch", "detector_in_dataset", "frozen_detector"])
def test_each_request_gets_its_own_detections(server, model):
    assert_own_detections(server, model, *[ONE_EACH] * 10, TWO_AND_NONE)  # past those that are checked


def test_only_the_output_that_is_sized_by_values_stops_batching(server):
    assert len(lines(server, "detector/config.pbtxt", "output 'Y' is not known to have the batch")) >= 1
    assert not lines(server, "output 'SAME'")


def test_each_request_gets_its_own_similarities(server):
    assert_own_similarities(server, "similarity")


@pytest.mark.parametrize("model", ["padded", "padded_sparse"])
def test_a_text_is_not_padded_to_the_length_of_another_requests(server, cases, model):
    texts, expected = cases[model]
    answers = infer_together(server, model, [{"text": text[None]} for text in texts])
    for answer, alone in zip(answers, expected, strict=True):
        assert_close(answer, {"output_0": alone})


@pytest.mark.parametrize("model", ["forgetful", "summing_in_dataset"])
def test_variables_are_put_back_without_sequences(server, model):
    assert [step(server, model, 0, value) for value in (1, 2, 3, 4)] == [1, 2, 3, 4]
    assert lines(server, f"[{model}:1]", "the graph writes to 'Variable'")


def test_a_keras_seed_is_not_put_back(server):
    assert len({step(server, "noisy", 0, 0, shape=(1,)) for _ in range(4)}) == 4


@pytest.mark.parametrize("model", ["summing", "frozen_summing", "implicit"])
def test_each_sequence_has_its_own_state(server, model):
    assert [step(server, model, id, 10 * id, sequence_start=True) for id in (1, 2)] == [10, 20]
    assert [step(server, model, id, 1) for id in (1, 2, 1)] == [11, 21, 12]
    assert [step(server, model, id, 1, sequence_end=True) for id in (1, 2)] == [13, 22]
    assert step(server, model, 1, 5, sequence_start=True, sequence_end=True) == 5


def test_with_controls_each_instance_keeps_its_own_variables(server):
    assert [step(server, "previous", id, 10 * id, sequence_start=True) for id in (1, 2)] == [0, 0]
    assert [step(server, "previous", id, id) for id in (1, 2, 1, 2)] == [10, 20, 1, 2]
    assert [step(server, "previous", id, 0, sequence_end=True) for id in (1, 2)] == [1, 2]


def test_each_setting_without_effect_gets_one_warning(server):
    found = lines(server, "tuned", "no effect")
    names = ("TF_NUM_INTRA_THREAD'", "MAX_SESSION_SHARE_COUNT", "optimization.graph", "'tensorrt'")
    assert [sum(name in line for line in found) for name in names] == [1] * len(found) == [1, 1, 1, 1]
    assert not lines(server, "--backend-config")


@pytest.mark.parametrize("model", FAULTS)
def test_a_model_that_cannot_load_says_why(server, model):
    assert re.search(FAULTS[model], failure(server, model))


def test_only_the_worker_loads_tensorflow(server):
    def has_tensorflow(process):
        return "libtensorflow" in Path(f"/proc/{process.pid}/maps").read_text()

    assert not has_tensorflow(server.process)
    assert any(map(has_tensorflow, server.workers()))


def test_init_copies_a_saved_model_and_writes_its_config(files, tmp_path):
    result = despina("init", files / "table", tmp_path)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "table/1/model.savedmodel/assets/words.txt").is_file()
    assert re.search(r'backend: "tensorflow".*name: "S"', (tmp_path / "table/config.pbtxt").read_text(), re.DOTALL)
