"""A forest's predictions: ONNX Runtime sums the leaves, and the model's own link function makes scores of them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from despina.backend import BackendError
from despina.core.errors import quote
from despina.core.system.thread_pools import ONNX_SPIN_LIMITS
from despina.core.tensors import Array
from despina.runtime.backends import import_framework
from despina.runtime.backends.forest.to_onnx import INPUT, OUTPUT, convert_forest

_FATAL_ONLY = 4


class Scorer:
    """A forest as a function from rows of features to scores. Any number of threads may call it at once."""

    def __init__(self, forest: Any, threads: int, tree_count: int | None = None) -> None:
        """Prepares to score with a forest's trees: all, or the first `tree_count`."""
        header = forest.get_header_accessor().get_field
        alpha, ratio = float(header("sigmoid_alpha")[0]), float(header("ratio_c")[0])
        self._link = _link_function(header("postprocessor"), alpha, ratio)
        try:
            graph, tree_counts = convert_forest(forest, tree_count)
        except (IndexError, ValueError) as error:
            raise BackendError(f"the forest's trees contradict its header ({error}); save it again") from None
        self.shape = tree_counts.shape
        self._divisors = np.maximum(tree_counts, 1) if header("average_tree_output")[0] else None
        self._base = header("base_scores").astype(np.float32).reshape(self.shape)

        ort = import_framework("onnxruntime", extra="onnx")
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # there is one node
        for key, value in ONNX_SPIN_LIMITS.items():
            options.add_session_config_entry(key, value)
        try:
            self._session = ort.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise BackendError(
                f"ONNX Runtime refuses the forest's trees; check that its file is whole: {error}"
            ) from None

    def __call__(self, rows: Array) -> Array:
        """Returns the scores, with the shape [rows, targets, classes]."""
        margins: Array = self._session.run([OUTPUT], {INPUT: rows})[0].reshape(len(rows), *self.shape)
        if self._divisors is not None:
            margins /= self._divisors
        margins += self._base
        with np.errstate(over="ignore"):
            return self._link(margins)


def _link_function(name: str, alpha: float, ratio: float) -> Callable[[Array], Array]:
    """Returns the function from margins to scores that Treelite calls `name`."""

    def sigmoid(x: Array) -> Array:
        powers: Array = np.exp(-alpha * x)
        powers += 1
        return np.divide(1, powers, out=powers)

    links: dict[str, Callable[[Array], Array]] = {
        "identity": lambda x: x,
        "identity_multiclass": lambda x: x,
        "sigmoid": sigmoid,
        "multiclass_ova": sigmoid,
        "softmax": _softmax,
        "hinge": lambda x: (x > 0).astype(np.float32),
        "signed_square": lambda x: x * np.abs(x),
        "exponential": np.exp,
        "exponential_standard_ratio": lambda x: np.exp2(x / -ratio),
        "logarithm_one_plus_exp": lambda x: np.logaddexp(x, np.float32(0)),
    }
    if name not in links:
        raise BackendError(f"the forest's postprocessor {quote(name)} is not supported; serve it from a Python model")
    return links[name]


def _softmax(x: Array) -> Array:
    powers: Array = np.exp(x - x.max(axis=-1, keepdims=True))
    powers /= powers.sum(axis=-1, keepdims=True)
    return powers
