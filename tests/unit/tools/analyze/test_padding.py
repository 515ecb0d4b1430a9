"""Which pad values are tried, and which answers count as the same."""

import numpy as np
import pytest

from despina.core.config import ModelConfig
from despina.core.tensors import input_spec
from despina.tools.analyze.records import AnalysisError
from despina.tools.analyze.search.padding import pad_values
from despina.tools.analyze.trials.answers import find_difference


def model(*names, **fields):
    inputs = [{"name": name, "data_type": "TYPE_INT64", "dims": [-1]} for name in names]
    return ModelConfig.from_json({"backend": "onnxruntime", "max_batch_size": 8, "input": inputs, **fields})


def test_only_masked_inputs_are_padded_unasked():
    configs = {
        "masked": model("input_ids", "attention_mask"),
        "unmasked": model("input_ids"),
        "more": model("input_ids", "attention_mask", "audio"),
        "single": model("input_ids", "attention_mask", max_batch_size=0),
    }
    assert pad_values(configs, []) == {"masked": "input_ids:0,attention_mask:0"}
    assert pad_values(configs, ["audio:-1", "masked=input_ids:1"]) == {"masked": "input_ids:1", "more": "audio:-1"}


@pytest.mark.parametrize(
    ("flag", "words"),
    [("X", "gives no value"), ("X:a", "no value of TYPE_INT64"), ("", "names no input"), ("single=X:0", "batch dim")],
)
def test_a_wrong_flag(flag, words):
    with pytest.raises(AnalysisError, match=words):
        pad_values({"m": model("X"), "single": model("X", max_batch_size=0)}, [flag])


@pytest.mark.parametrize(
    ("datatype", "before", "after", "words"),
    [
        ("FP32", [1, 0, np.nan, -np.inf], [1.00001, 1e-6, np.nan, -np.inf], None),
        ("FP32", [1e-6, 2e-6], [1e-6, 1e-6], "other values"),
        ("FP32", [-1e9, 0.5], [-1e9, 0.6], "other values"),
        ("FP32", [1], [1, 0], "has the shape [2], not [1]"),
        ("INT32", [100_000], [100_001], "other values"),
    ],
)
def test_answers_may_differ_only_by_rounding(datatype, before, after, words):
    arrays = (np.array(values, {"FP32": np.float32, "INT32": np.int32}[datatype]) for values in (before, after))
    found = find_difference(*([{"Y": (input_spec("Y", datatype, each.shape), each.tobytes())}] for each in arrays))
    assert words in found if words else not found
