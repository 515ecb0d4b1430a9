"""What the log says of a parameter that a backend does not read."""

import pytest

from despina.runtime.backends.parameters import warn_of_unknown_parameter
from despina.tools.check.logged import logged_warnings

KNOWN = ("model_type", "threshold", "cpu_nthread", "INFERENCE_NUM_THREADS", "NUM_STREAMS", "ENABLE_TENSOR_FUSER")


def warnings_for(key):
    with logged_warnings() as warnings:
        warn_of_unknown_parameter(key, KNOWN, "it")
    return warnings


@pytest.mark.parametrize("key", ["storage_type", "transfer_threshold", "threads_per_tree", "ENABLE_NVFUSER"])
def test_tritons_tuning_is_not_taken_for_a_misspelling(key):
    (warning,) = warnings_for(key)
    assert "it tunes Triton's backend" in warning and not any(f"'{name}'" in warning for name in KNOWN)


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("CPU_THREADS_NUM", "INFERENCE_NUM_THREADS"),
        ("CPU_THROUGHPUT_STREAMS", "NUM_STREAMS"),
        ("treshold", "threshold"),
    ],
)
def test_an_old_or_misspelt_name_leads_to_the_right_one(key, name):
    (warning,) = warnings_for(key)
    assert f"'{name}'" in warning


@pytest.mark.parametrize("key", ["metadata", "model_name", "class_names", "model_version"])
def test_what_may_be_for_clients_gets_no_warning(key):
    assert warnings_for(key) == []
