"""What a model is expected to take."""

from despina.engine.lifecycle.registry import ModelRecord
from despina.engine.lifecycle.snapshot import ModelSnapshot
from despina.engine.on_demand.estimates import SizeEstimates
from despina.repository.definition import ConfigOptions
from despina.repository.layout import ModelDirectory
from tests.e2e.on_demand.lazy_models import lazy_model


def test_a_model_that_once_grew_needs_no_more_than_at_its_load(tmp_path):
    snapshot = ModelSnapshot.read(ModelDirectory("m", lazy_model(tmp_path, "m")), None, ConfigOptions(), True, None)
    estimates, record = SizeEstimates(), ModelRecord("m")
    estimates.note(record, snapshot, 1, first=10**6, size=10**9)
    assert estimates.estimate(record, snapshot, 1) == (10**6, 10**9)
