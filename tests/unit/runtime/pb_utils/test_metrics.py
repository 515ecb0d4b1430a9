"""A model's own metrics, with no server."""

import numpy as np
import pytest

import triton_python_backend_utils as pb_utils
from despina.core import metric_registry
from triton_python_backend_utils import MetricFamily

COUNTER, GAUGE, HISTOGRAM = MetricFamily.COUNTER, MetricFamily.GAUGE, MetricFamily.HISTOGRAM


def test_without_a_server_values_are_shared_while_anyone_holds_them():
    first, second = (MetricFamily("alone", "", GAUGE).Metric(labels={"a": "b"}) for _ in range(2))
    first.set(np.float32(5))
    second.increment(-2)
    del first
    assert second.value() == 3
    del second
    assert MetricFamily("alone", "", COUNTER).Metric(labels={"a": "b"}).value() == 0


def metric(kind, **arguments):
    return MetricFamily(f"kind_{kind}", "", kind).Metric(**arguments)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: MetricFamily("two words", "", GAUGE), "invalid metric name"),
        (lambda: [MetricFamily("h", "", HISTOGRAM), MetricFamily("h_sum", "", GAUGE)], "clashes with 'h'"),
        (lambda: metric(GAUGE, labels={"a-b": "c"}), "invalid label name 'a-b'"),
        (lambda: metric(GAUGE, labels={"a": 1}), "dict of strings"),
        (lambda: metric(GAUGE, buckets=[1]), "no other kind takes them"),
        (lambda: metric(GAUGE).observe(1), "does not support observe"),
        (lambda: metric(COUNTER).set(1), "does not support set"),
        (lambda: metric(COUNTER).increment(-1), "cannot grow by -1"),
        (lambda: metric(COUNTER).increment(float("nan")), "cannot grow by nan"),
        (lambda: metric(HISTOGRAM), "needs buckets"),
        (lambda: metric(HISTOGRAM, buckets=[2, 1]), "ascending order"),
        (lambda: metric(HISTOGRAM, labels={"le": "1"}, buckets=[1]), "label 'le'"),
        (lambda: metric(HISTOGRAM, labels={"a": "b"}, buckets=[]).value(), "does not support value"),
    ],
)
def test_a_mistake_is_explained(mistake, message):
    with pytest.raises(pb_utils.TritonModelException, match=message):
        mistake()


def test_the_sets_of_labels_are_limited(monkeypatch):
    monkeypatch.setattr(metric_registry, "MAX_SERIES", 2)
    family = MetricFamily("by_user", "", COUNTER)
    for user in "aba":
        family.Metric(labels={"user": user})
    with pytest.raises(pb_utils.TritonModelException, match="which is the limit"):
        family.Metric(labels={"user": "c"})
