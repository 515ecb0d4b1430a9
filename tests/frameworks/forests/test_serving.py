"""Forests through tritonclient, against the libraries' own predictions."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.frameworks.forests.trained import (
    AMOUNT,
    BINARY,
    CLASSES,
    FEATURES,
    ROWS,
    TRAINING,
    Trained,
    lightgbm_forest,
    saved_by,
    sklearn_forest,
    stopped_early,
    xgboost_forest,
)
from tests.support.array_calls import A_MINUTE, batches, failure, infer, infer_together, lines, tensor
from tests.support.repositories import write_model

XGB_BINARY = xgboost_forest(BINARY, "binary:logistic")
XGB_CLASSES = xgboost_forest(CLASSES, "multi:softprob", "ubj", num_class=3)
XGB_AMOUNT = xgboost_forest(AMOUNT, "reg:squarederror", "ubj")
LGB_BINARY = lightgbm_forest(BINARY, "binary")
LGB_CLASSES = lightgbm_forest(CLASSES, "multiclass", num_class=3)
SKL_BINARY = sklearn_forest(BINARY, "RandomForestClassifier", n_estimators=7)
_STOPPED = stopped_early(CLASSES)
ESTIMATOR, BOOSTER = saved_by(_STOPPED), saved_by(_STOPPED.get_booster())
_FEW = np.float32([np.inf] * (FEATURES - 1) + [12])  # a rare category gets no split
CATEGORIZED = np.fmod(TRAINING, _FEW)
HISTOGRAM = sklearn_forest(
    AMOUNT,
    "HistGradientBoostingRegressor",
    CATEGORIZED,
    CATEGORIZED[:64],
    max_iter=30,
    categorical_features=[FEATURES - 1],
)
# XGBoost 3.1 dropped this format. Version 2.1.4 wrote the file, and made these predictions.
LEGACY_ROWS = np.float32([[0, 0], [3, 0], [3, 3], [np.nan, 2]])
LEGACY = Trained(
    "xgboost",
    "xgboost.model",
    Path(__file__).with_name("xgboost-2.1.4.model").read_bytes(),
    np.float32([0.25213701, 0.31096083, 0.58207262, 0.58207262]),
)
CLASSIFIER = {"is_classifier": "true"}
PROBABILITIES = {"is_classifier": "true", "predict_proba": "true"}

# The forest, its parameters, and the answer that it owes.
ANSWERS = {
    "threshold": (XGB_BINARY, {**CLASSIFIER, "threshold": "0.3", "algo": "NAIVE"}, XGB_BINARY.scores > 0.3),
    "two_columns": (XGB_BINARY, PROBABILITIES, np.stack([1 - XGB_BINARY.scores, XGB_BINARY.scores], axis=1)),
    "ubj_classes": (XGB_CLASSES, {"is_classifier": "false", "output_class": "true"}, XGB_CLASSES.scores.argmax(1)),
    "ubj_named_model": (
        replace(XGB_AMOUNT, model_type="xgboost", file="xgboost.model"),
        {"is_classifier": "false"},
        XGB_AMOUNT.scores,
    ),
    "lightgbm_binary": (LGB_BINARY, CLASSIFIER, LGB_BINARY.scores > 0.5),
    "lightgbm_probabilities": (LGB_CLASSES, {**PROBABILITIES, "cpu_nthread": "2"}, LGB_CLASSES.scores),
    "sklearn_classes": (SKL_BINARY, CLASSIFIER, SKL_BINARY.scores.argmax(1)),
    "sklearn_one_column": (SKL_BINARY, PROBABILITIES, SKL_BINARY.scores[:, 1]),
    "stopped_early": (ESTIMATOR, CLASSIFIER, _STOPPED.predict(ROWS)),
    "all_trees": (ESTIMATOR, {**PROBABILITIES, "xgboost_use_all_trees": "true"}, BOOSTER.scores),
    "booster": (BOOSTER, PROBABILITIES, BOOSTER.scores),
    "best_of_booster": (BOOSTER, {**PROBABILITIES, "xgboost_use_all_trees": "false"}, ESTIMATOR.scores),
}


def cut(trained):
    return replace(trained, content=trained.content[: len(trained.content) // 2])


def declared(features=FEATURES, width=1):
    return (
        "max_batch_size: 256\n"
        + tensor("input", "input__0", "FP32", [features])
        + tensor("output", "output__0", "FP32", [width])
    )


FAULTS = {
    "cut_json": (cut(XGB_BINARY), {}, declared(), "cannot read .*xgboost.json as xgboost_json"),
    "cut_legacy": (cut(LEGACY), {}, declared(), "cannot read .*xgboost.model as xgboost"),
    "cut_lightgbm": (cut(LGB_BINARY), {}, declared(), "not a whole LightGBM model"),
    "cut_checkpoint": (cut(SKL_BINARY), {}, declared(), "checkpoint.tl"),
    "other_format": (replace(SKL_BINARY, content=XGB_BINARY.content), {}, declared(), "model_type names its format"),
    "features": (XGB_BINARY, {}, declared(features=4), r"write dims: \[5\]"),
    "width": (XGB_CLASSES, PROBABILITIES, declared(), r"write dims: \[3\]"),
    "shap": (XGB_BINARY, {}, declared() + tensor("output", "treeshap_output", "FP32", [6]), "'treeshap_output' is not"),
    "switch": (XGB_BINARY, {"predict_proba": "maybe"}, declared(), "'predict_proba' must be true or false"),
    "linear": (lightgbm_forest(AMOUNT, "regression", linear_tree=True), {}, declared(), "linear_tree"),
    "unseen": (HISTOGRAM, {}, declared(), "HistGradientBoosting .*save_sklearn"),
    "zeros": (lightgbm_forest(AMOUNT, "regression", zero_as_missing=True), {}, declared(), "zero_as_missing"),
}


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("forests")

    def add(name, trained, parameters, config):
        for key, value in {"model_type": trained.model_type, **parameters}.items():
            config += f'\nparameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
        write_model(repository, name, f'backend: "fil"\n{config}', {trained.file: trained.content})

    # Those that load share a worker, which saves importing the libraries for each.
    grouped = {"worker_group": "forests"}
    for name, (trained, parameters, answer) in ANSWERS.items():
        add(name, trained, parameters | grouped, declared(width=answer[0].size))
    for name, (trained, parameters, config, _) in FAULTS.items():
        add(name, trained, parameters, config)
    add("legacy", LEGACY, PROBABILITIES | grouped, declared(features=2))
    add("seen", HISTOGRAM, {"sklearn_only_seen_categories": "true"} | grouped, declared())
    add("on_gpu", XGB_AMOUNT, grouped, declared() + "instance_group { kind: KIND_GPU gpus: [3] count: 2 }")
    add("completed", XGB_CLASSES, grouped, "")
    unbatched = tensor("input", "input__0", "FP32", [-1, FEATURES]) + tensor("output", "output__0", "FP32", [-1])
    add("unbatched", XGB_AMOUNT, grouped, unbatched)
    add("batched", XGB_AMOUNT, grouped, declared() + f"dynamic_batching {{ {A_MINUTE} }}")
    add("instances", LGB_CLASSES, PROBABILITIES, declared(width=3) + "instance_group { count: 4 } dynamic_batching {}")
    return serve_for_module(repository, "--exit-on-error=false")


def assert_answer(outputs, expected):
    expected = expected.astype(np.float32).reshape(len(expected), -1)
    np.testing.assert_allclose(outputs["output__0"], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", ANSWERS)
def test_answers_are_the_librarys(server, protocol, name):
    assert_answer(infer(server, name, {"input__0": ROWS}, protocol), ANSWERS[name][2])


def test_a_forest_that_asks_for_a_gpu_runs_on_the_cpu_and_says_so(server):
    assert_answer(infer(server, "on_gpu", {"input__0": ROWS}), XGB_AMOUNT.scores)
    (group,) = server.get("/v2/models/on_gpu/config").json()["instance_group"]
    assert (group["kind"], group["count"], group["gpus"]) == ("KIND_CPU", 2, [])
    assert len(lines(server, "on_gpu", "runs on the CPU, though it asks for a GPU")) == 1


def test_the_forests_have_categorical_splits_and_the_rows_missing_values():
    assert b"cat_threshold=" in LGB_BINARY.content
    assert b'"categories":[]' not in XGB_BINARY.content
    assert np.isnan(ROWS).any(axis=0).all()


def test_the_log_says_how_many_trees_are_used_after_an_early_stop(server):
    used, total = 3 * (_STOPPED.best_iteration + 1), 3 * (_STOPPED.best_iteration + 6)
    assert (ESTIMATOR.scores.argmax(1) != BOOSTER.scores.argmax(1)).any()
    assert f"{used} of {total} trees are used, as in an estimator's predict" in server.log
    assert f"all {total} trees are used, as in a Booster's predict" in server.log


def test_a_checkpoint_without_its_categories_may_serve_those_of_training(server):
    assert_answer(infer(server, "seen", {"input__0": CATEGORIZED[:64]}), HISTOGRAM.scores)


def test_xgboosts_old_binary_format(server):
    assert_answer(infer(server, "legacy", {"input__0": LEGACY_ROWS}), LEGACY.scores)


def test_the_config_is_completed_from_the_forest(server):
    config = server.get("/v2/models/completed/config").json()

    assert (config["max_batch_size"], config["input"][0]["dims"], config["output"][0]["dims"]) == (4, [FEATURES], [1])
    assert_answer(infer(server, "completed", {"input__0": ROWS[:4]}), XGB_CLASSES.scores[:4].argmax(1))


@pytest.mark.parametrize("rows", [0, 9])
def test_a_model_without_batching_takes_any_number_of_rows(server, rows):
    answer = infer(server, "unbatched", {"input__0": ROWS[:rows]}, "http")["output__0"]

    np.testing.assert_allclose(answer, XGB_AMOUNT.scores[:rows], atol=1e-5, strict=True)


def test_requests_run_as_one_batch(server):
    parts = [slice(0, 1), slice(1, 100), slice(100, 256)]

    answers = infer_together(server, "batched", [{"input__0": ROWS[part]} for part in parts])

    for part, answer in zip(parts, answers, strict=True):
        assert_answer(answer, XGB_AMOUNT.scores[part])
    assert batches(server, "batched") == {256: 1}


def test_instances_run_at_once(server):
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda at: infer(server, "instances", {"input__0": ROWS[at:]}), range(32)))

    for at, answer in enumerate(answers):
        assert_answer(answer, LGB_CLASSES.scores[at:])


def test_a_tuning_parameter_gets_one_warning(server):
    assert len(lines(server, "'algo' has no effect")) == len(lines(server, "has no effect on forests")) == 1


def test_a_row_of_another_width_is_refused(server):
    with pytest.raises(InferenceServerException, match="input__0"):
        infer(server, "threshold", {"input__0": ROWS[:, :3].copy()})


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_model_fails_alone_and_says_why(server, name):
    assert re.search(FAULTS[name][3], failure(server, name)), failure(server, name)
