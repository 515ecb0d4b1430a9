"""scikit-learn's default ONNX exports, against the estimators' own predictions."""

import warnings

import numpy as np
import pytest
import skl2onnx
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.e2e.gpu.scripted_models import parameter
from tests.support.array_calls import A_MINUTE, batches, infer, infer_together, tensor
from tests.support.repositories import write_model

FEATURES, CLASSES = load_iris(return_X_y=True)
FEATURES = FEATURES.astype(np.float32)
ROWS = FEATURES[[0, 70, 120, 133]]
ESTIMATORS = {
    "integers": RandomForestClassifier(5, random_state=0).fit(FEATURES, np.array([10, -3, 2])[CLASSES]),
    "strings": LogisticRegression(max_iter=500).fit(FEATURES, np.array(["b", "é", "Z"])[CLASSES]),
    "binary": make_pipeline(StandardScaler(), LogisticRegression()).fit(FEATURES, CLASSES // 2),
}
TARGETS = MultiOutputClassifier(LogisticRegression(max_iter=500)).fit(FEATURES, np.c_[CLASSES % 2, CLASSES // 2])


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")

    def add(name, estimator, config):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            exported = skl2onnx.to_onnx(estimator, ROWS).SerializeToString()
        write_model(repository, name, config and config + parameter("worker_group", "all"), {"model.onnx": exported})

    for name, estimator in ESTIMATORS.items():
        add(name, estimator, None)
        config = f"max_batch_size: 4 dynamic_batching {{ {A_MINUTE} }}" + tensor("input", "X", "FP32", [4])
        add(f"{name}_batched", estimator, config + tensor("output", "output_probability", "FP32", [-1]))
    config = tensor("input", "X", "FP32", [-1, 4]) + tensor("output", "probabilities", "FP32", [2, -1, 2])
    add("targets", TARGETS, config)
    return serve_for_module(repository)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_without_a_config_the_columns_are_those_of_predict_proba(server, protocol, name):
    answer, expected = infer(server, name, {"X": ROWS}, protocol), ESTIMATORS[name].predict_proba(ROWS)
    np.testing.assert_allclose(answer["output_probability"], np.float32(expected), atol=1e-5, strict=True)
    labels = [each.decode() if isinstance(each, bytes) else each for each in answer["output_label"].ravel()]
    assert labels == ESTIMATORS[name].predict(ROWS).tolist()
    assert server.get(f"/v2/models/{name}").json()["outputs"][1]["shape"] == [-1, expected.shape[1]]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_requests_share_a_batch(server, name):
    parts = [ROWS[:1], ROWS[1:]]
    for rows, answer in zip(parts, infer_together(server, f"{name}_batched", [{"X": x} for x in parts]), strict=True):
        expected = np.float32(ESTIMATORS[name].predict_proba(rows))
        np.testing.assert_allclose(answer["output_probability"], expected, atol=1e-5, strict=True)
    assert batches(server, f"{name}_batched") == {4: 1}


def test_the_probabilities_of_several_targets_are_stacked(server):
    answer = infer(server, "targets", {"X": ROWS})["probabilities"]
    np.testing.assert_allclose(answer, np.float32(TARGETS.predict_proba(ROWS)), atol=1e-5, strict=True)
