"""Serves the forests of Triton's FIL backend, on the CPU. A worker's instances share one copy of the trees."""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from despina.backend import Backend, BackendError, Description, Instance, Model, Run, TensorInfo
from despina.core.errors import quote
from despina.core.log import logger
from despina.core.system.machine import return_free_memory
from despina.core.tensors import Array
from despina.runtime.backends import import_framework
from despina.runtime.backends.forest.early_stopping import ALL_TREES, trees_to_use
from despina.runtime.backends.forest.files import read_forest
from despina.runtime.backends.forest.scores import Scorer
from despina.runtime.backends.forest.sklearn_checks import ONLY_SEEN, check_sklearn_import
from despina.runtime.backends.onnx import backend as onnx_backend
from despina.runtime.backends.parameters import read_switch, read_thread_count, warn_of_unknown_parameter

INPUT, OUTPUT = "input__0", "output__0"

_FOR_ALL = ("model_type", "is_classifier", "output_class", "predict_proba", "threshold", "cpu_nthread")
_EFFECTIVE = (*_FOR_ALL, "xgboost_allow_unknown_field", ALL_TREES, ONLY_SEEN)
_CLASSIFICATION_TASKS = (0, 2)  # Treelite's codes for binary and multi-class
_DEFAULT_THRESHOLD = 0.5


def preload() -> None:
    """Imports what reads and runs a forest, in a template."""
    onnx_backend.preload()
    for module in ("treelite", "onnx"):
        import_framework(module, extra="forest")


class ForestBackend(Backend):
    """The `fil` backend. It answers each row of features with scores, probabilities or a class."""

    keeps_state = False

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._parameters = parameters = model.parameters
        outputs = {tensor.name: tensor for tensor in model.typed_config.output}
        if "treeshap_output" in outputs:
            raise BackendError(
                "the output 'treeshap_output' is not supported; remove it, or compute SHAP values in a Python model"
            )
        for key in parameters:
            if key not in _EFFECTIVE:
                warn_of_unknown_parameter(key, _EFFECTIVE, "forests here")
        kind = parameters.get("model_type", "xgboost")
        forest = read_forest(model.path, kind, read_switch(parameters, "xgboost_allow_unknown_field"))
        tree_count = None
        if kind.startswith("xgboost"):
            use_all = read_switch(parameters, ALL_TREES) if ALL_TREES in parameters else None
            tree_count = trees_to_use(model.path, forest, use_all)
        elif kind == "treelite_checkpoint":
            check_sklearn_import(model.path, forest, read_switch(parameters, ONLY_SEEN))
        self._features: int = forest.num_feature
        # The instances share one pool, and each one's own thread works beside it.
        threads = read_thread_count(parameters, "cpu_nthread") or max(1, model.cpus - model.instance_count + 1)
        self._score = Scorer(forest, threads, tree_count)

        classifies = forest.get_header_accessor().get_field("task_type")[0] in _CLASSIFICATION_TASKS
        is_classifier = read_switch(parameters, "is_classifier", default=classifies)
        classifies = read_switch(parameters, "output_class", default=is_classifier)
        dims = outputs[OUTPUT].model_dims if OUTPUT in outputs else ()
        self._postprocess = self._choose_postprocessing(classifies, declared_width=dims[-1] if dims else None)
        width = self._postprocess(np.zeros((1, *self._score.shape), np.float32)).size
        is_flat = width == 1 and OUTPUT in outputs and len(dims) + (model.typed_config.max_batch_size > 0) == 1
        self._row_shape = () if is_flat else (width,)
        del forest
        return_free_memory()  # conversion takes several times what the trees then need

    def describe(self) -> Description:
        rows = TensorInfo(INPUT, "FP32", [-1, self._features])
        return Description([rows], [TensorInfo(OUTPUT, "FP32", [-1, *self._row_shape])])

    def has_batch_rows(self, output: str) -> bool:
        return True

    def create_instance(self, instance: Instance) -> Run:
        return self._run

    def _run(self, inputs: dict[str, Array], wanted: Sequence[str]) -> dict[str, Array]:
        rows = inputs[INPUT]
        predictions = self._postprocess(self._score(rows)) if len(rows) else np.empty(0)
        return {OUTPUT: predictions.astype(np.float32, copy=False).reshape(len(rows), *self._row_shape)}

    def _choose_postprocessing(self, classifies: bool, declared_width: int | None) -> Callable[[Array], Array]:
        """Returns the function that turns scores into the output: probabilities, classes, or the scores unchanged."""
        threshold = self._read_threshold()
        if read_switch(self._parameters, "predict_proba"):
            # A binary model has had one column in some versions of Triton, and two in others.
            if (self._score.shape, declared_width) == ((1, 1), 2):
                return lambda scores: np.concatenate([1 - scores, scores], axis=-1)
            if (self._score.shape, declared_width) == ((1, 2), 1):
                return lambda scores: np.ascontiguousarray(scores[..., 1])
        elif classifies and self._score.shape[1] == 1:
            return lambda scores: scores > threshold
        elif classifies:
            if threshold != _DEFAULT_THRESHOLD:
                logger.warning("the parameter 'threshold' has no effect: each class has a score, and the highest wins")
            return lambda scores: scores.argmax(axis=-1)
        return lambda scores: scores

    def _read_threshold(self) -> float:
        text = self._parameters.get("threshold", str(_DEFAULT_THRESHOLD))
        with contextlib.suppress(ValueError):
            if math.isfinite(threshold := float(text)):
                return threshold
        raise BackendError(f"the parameter 'threshold' must be a number, such as 0.5, got {quote(text)}")
