"""The rewritten trees against the libraries that trained them, with no server."""

import numpy as np
import pytest
import treelite
from sklearn.ensemble import GradientBoostingClassifier, IsolationForest
from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

from despina.runtime.backends.forest.files import read_forest
from despina.runtime.backends.forest.scores import Scorer
from tests.frameworks.forests.trained import (
    AMOUNT,
    BINARY,
    CLASSES,
    ROWS,
    WHOLE,
    lightgbm_forest,
    sklearn_forest,
    xgboost_forest,
)

POSITIVE = np.abs(AMOUNT) + 0.1
TWO_TARGETS = np.stack([AMOUNT, POSITIVE], axis=1)


@pytest.mark.parametrize(
    ("train", "labels", "kind", "settings"),
    [
        (xgboost_forest, POSITIVE, "count:poisson", {}),
        (xgboost_forest, POSITIVE, "reg:tweedie", {}),
        (xgboost_forest, BINARY, "binary:hinge", {}),
        (xgboost_forest, BINARY, "binary:logitraw", {}),
        (xgboost_forest, BINARY, "binary:logistic", {"booster": "dart", "rate_drop": 0.3}),
        (xgboost_forest, CLASSES, "multi:softprob", {"num_class": 3, "num_parallel_tree": 2}),
        (xgboost_forest, TWO_TARGETS, "reg:squarederror", {}),
        (xgboost_forest, AMOUNT, "reg:squarederror", {"gamma": 1e9}),  # each tree is one leaf
        (lightgbm_forest, AMOUNT, "regression", {"reg_sqrt": True}),
        (lightgbm_forest, AMOUNT, "regression", {"rows": WHOLE}),  # NaN comes only after training
        (lightgbm_forest, AMOUNT, "regression", {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}),
        (lightgbm_forest, BINARY, "binary", {"sigmoid": 0.7}),
        (lightgbm_forest, BINARY, "cross_entropy_lambda", {}),
        (lightgbm_forest, CLASSES, "multiclassova", {"num_class": 3}),
        (sklearn_forest, TWO_TARGETS, "RandomForestRegressor", {"n_estimators": 5}),
        (sklearn_forest, CLASSES, "ExtraTreesClassifier", {"n_estimators": 5}),
        (sklearn_forest, CLASSES, "HistGradientBoostingClassifier", {"max_iter": 5}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_scores_are_the_librarys(tmp_path, train, labels, kind, settings):
    trained = train(labels, kind, **settings)
    (tmp_path / trained.file).write_bytes(trained.content)

    scores = Scorer(read_forest(tmp_path / trained.file, trained.model_type, False), threads=2)(ROWS)

    np.testing.assert_allclose(scores.reshape(trained.scores.shape), trained.scores, rtol=1e-5, atol=1e-5)


def test_scikit_learns_other_forests():
    boosted = GradientBoostingClassifier(n_estimators=5, random_state=0).fit(WHOLE, CLASSES)
    isolating = IsolationForest(n_estimators=5, random_state=0).fit(WHOLE)

    for estimator, expected in ((boosted, boosted.predict_proba(WHOLE)), (isolating, -isolating.score_samples(WHOLE))):
        scores = Scorer(treelite.sklearn.import_model(estimator), threads=1)(WHOLE)
        np.testing.assert_allclose(scores.reshape(expected.shape), expected, atol=1e-5)


def stump(split, **test):
    builder = ModelBuilder(
        threshold_type="float64",
        leaf_output_type="float64",
        metadata=Metadata(1, "kRegressor", False, 1, [1], (1, 1)),
        tree_annotation=TreeAnnotation(1, [0], [0]),
        postprocessor=PostProcessorFunc("identity"),
        base_scores=[0.0],
    )
    builder.start_tree()
    builder.start_node(0)
    getattr(builder, split)(feature_id=0, left_child_key=1, right_child_key=2, **test)
    builder.end_node()
    for key in (1, 2):
        builder.start_node(key)
        builder.leaf(float(key))
        builder.end_node()
    builder.end_tree()
    return builder.commit()


def test_a_forests_threads_spin_only_briefly():
    forest = treelite.sklearn.import_model(GradientBoostingClassifier(n_estimators=1).fit([[0], [1]], [0, 1]))
    options = Scorer(forest, threads=2)._session.get_session_options()
    assert options.get_session_config_entry("session.intra_op.spin_duration_us") == "50"
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"


def assert_same_branches(forest, values):
    rows = np.float32([*values, np.nan, np.inf, -np.inf])[:, None]
    np.testing.assert_array_equal(Scorer(forest, threads=1)(rows), treelite.gtil.predict(forest, rows, nthread=1))


@pytest.mark.parametrize("default_left", [False, True])
@pytest.mark.parametrize("opname", ["<", "<=", "==", ">", ">="])
def test_values_beside_a_threshold_take_the_same_branch(opname, default_left):
    near = np.float32([0, 0.1, 0.5, 0.7, -0.1])
    values = [*near, *np.nextafter(near, np.float32(9)), *np.nextafter(near, np.float32(-9)), 3.4e38, -3.4e38]
    for threshold in (0.0, 0.1, 0.5, 0.7, -0.1, 1e300, -1e300, np.inf, -np.inf):
        assert_same_branches(
            stump("numerical_test", threshold=threshold, opname=opname, default_left=default_left), values
        )


@pytest.mark.parametrize("default_left", [False, True])
@pytest.mark.parametrize("to_right", [False, True])
@pytest.mark.parametrize("members", [[], [0], [1, 2, 3, 7, 100], list(range(0, 2000, 2))], ids=len)
def test_categories_take_the_same_branch(members, to_right, default_left):
    forest = stump(
        "categorical_test", category_list=members, category_list_right_child=to_right, default_left=default_left
    )

    assert_same_branches(forest, np.arange(-2, 2002, 0.5))
