"""Outputs that are sequences of maps or of tensors."""

import numpy as np
import onnx
import pytest
from tritonclient.utils import InferenceServerException

from tests.e2e.gpu.scripted_models import parameter
from tests.support.array_calls import A_MINUTE, assert_same, batches, infer, infer_together, lines, tensor
from tests.support.repositories import write_model

X = np.float32([[1, 2, 3], [4, 5, 6]])
BATCHED = f"max_batch_size: 2 dynamic_batching {{ {A_MINUTE} }}"
MAPS = """g (float[N, 3] X) => (seq(map({key}, float)) Y) {{
    Y = ai.onnx.ml.ZipMap <classlabels_{key}s = {classes}> (X)
}}"""
# As onnxmltools writes a LightGBM model, with a label that claims to have one row.
CLASSIFIER = """g (float[N, 3] X) => (int64[1] label, seq(map(int64, float)) Y) {
    found, scores = ai.onnx.ml.LinearClassifier <
        classlabels_ints = [0, 1], coefficients = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0], intercepts = [0.0, 0.0]> (X)
    label = Cast <to = 7> (found)
    Y = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (scores)
}"""
PAIR = "g (float[N, 3] X) => (seq(float[N, 3]) Y) { negative = Neg(X) Y = SequenceConstruct(X, negative) }"
UNEVEN = """g (float[N, 3] X) => (float[N, 3] Z, seq(float[]) Y) {
    Z = Abs(X)
    two = Constant <value = int64 {2}> ()
    Y = SplitToSequence <axis = 1> (X, two)
}"""


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")

    def add(name, graph, config=""):
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19, "ai.onnx.ml": 1]>{graph}')
        config += parameter("worker_group", "all")
        write_model(repository, name, config, {"model.onnx": model.SerializeToString()})

    add("integers", MAPS.format(key="int64", classes="[300, -1, 7]"))
    add("strings", MAPS.format(key="string", classes='["b", "c", "a"]'))
    add("classifier", CLASSIFIER)
    add("classifier_batched", CLASSIFIER, BATCHED)
    add("pair", PAIR)
    add("pair_batched", PAIR, BATCHED)
    add("uneven", UNEVEN)
    add("uneven_declared", UNEVEN, tensor("output", "Y", "FP32", [-1, -1, -1]) + tensor("output", "Z", "FP32", [-1, 3]))
    return serve_for_module(repository)


@pytest.mark.parametrize("model", ["integers", "strings"])
def test_columns_are_in_the_order_of_the_graphs_classes(server, protocol, model):
    assert_same(infer(server, model, {"X": X}, protocol), {"Y": X})
    assert server.get(f"/v2/models/{model}").json()["outputs"] == [{"name": "Y", "datatype": "FP32", "shape": [-1, 3]}]


def test_a_label_that_is_declared_as_one_row_has_a_row_for_each(server):
    many = np.tile(X, (5, 1))
    assert_same(infer(server, "classifier", {"X": many}), {"label": np.ones(10, np.int64), "Y": many[:, :2]})
    assert infer(server, "classifier", {"X": X[:0]})["Y"].shape == (0, 2)
    for row, answer in zip(X, infer_together(server, "classifier_batched", [{"X": x[None]} for x in X]), strict=True):
        assert_same(answer, {"label": np.int64([[1]]), "Y": row[None, :2]})
    assert batches(server, "classifier_batched") == {2: 1}


def test_a_sequence_of_tensors_is_stacked_and_never_split_among_requests(server):
    assert_same(infer(server, "pair", {"X": X}), {"Y": np.stack([X, -X])})
    for row, answer in zip(X, infer_together(server, "pair_batched", [{"X": x[None]} for x in X]), strict=True):
        assert_same(answer, {"Y": np.float32([[row], [-row]])})


def test_items_of_different_shapes_fail_only_a_request_for_them(server):
    assert_same(infer(server, "uneven", {"X": X}), {"Z": X})
    assert lines(server, "uneven", "output 'Y' is not served", "declare it in the config")
    assert_same(infer(server, "uneven_declared", {"X": X}, outputs=["Z"]), {"Z": X})
    with pytest.raises(InferenceServerException, match="tensors whose shapes differ"):
        infer(server, "uneven_declared", {"X": X})
