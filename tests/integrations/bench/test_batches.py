"""The `batches` rows run, and give no figure for a wrong answer or for padding that did not happen."""

from dataclasses import replace

import numpy as np
import pytest

from bench import report
from bench.errors import BenchError
from bench.features import batches
from bench.figures import Figure
from bench.rounds import BenchResults
from bench.rows import select_rows
from bench.serving import servers
from bench.serving.process import serving

ROWS = PADDING, SPLIT, CONCURRENT = select_rows(["batches-padding-short", "batches-split", "batches-concurrent"])

# The first run downloads 90 MB of weights.
pytestmark = pytest.mark.timeout(600)


def shortened(model, **changes):
    if model in (SPLIT.setups.subject, SPLIT.setups.reference):
        changes["draw_inputs"] = lambda random: {name: each[:, :3] for name, each in model.draw_inputs(random).items()}
    return replace(model, distinct_requests=200, **changes)


@pytest.fixture(scope="module")
def server():
    models = [model for row in ROWS for model in (row.setups.subject, row.setups.reference)]
    with serving(servers.despina(), models) as running:
        yield running


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_a_row_reports_its_figure_and_the_batch_sizes(server, row, monkeypatch):
    monkeypatch.setattr(batches, "WARM_UP_S", 0)
    setups = replace(row.setups, subject=shortened(row.setups.subject), reference=shortened(row.setups.reference))

    subject, reference = setups.take_turns(server, rounds=1, seconds=0.05)

    least, most = {PADDING: (1, 32), SPLIT: (8, 8), CONCURRENT: (1, 1)}[row]
    assert all(least <= sample[Figure.BATCH_SIZE] <= most for sample in subject + reference)
    text = report.as_markdown(BenchResults({row: {"despina": subject, "reference": reference}}), 1, 0.05)
    (line,) = (line for line in text.splitlines() if row.label in line)
    assert line.count("(batches of ") == 2
    assert line.endswith(("| met |", "| **missed** |"))


@pytest.mark.parametrize(
    ("row", "spoil"),
    [
        pytest.param(PADDING, lambda vectors: vectors + np.float32(2e-4), id="other vectors"),
        pytest.param(PADDING, lambda vectors: vectors[:, :-1], id="padding left on"),
        pytest.param(SPLIT, lambda vectors: np.roll(vectors, batches.PART_ROWS, 0), id="parts out of order"),
        pytest.param(CONCURRENT, np.negative, id="other values"),
    ],
)
def test_a_wrong_answer_gets_no_figure(server, row, spoil):
    model = row.setups.subject
    setups = replace(
        row.setups,
        subject=shortened(model, compute=lambda inputs: spoil(model.compute(inputs))),
        reference=shortened(row.setups.reference),
    )

    with pytest.raises(BenchError, match="wrong answer"):
        setups.take_turns(server, rounds=1, seconds=0.05)


def test_a_model_that_does_not_pad_gets_no_figure(server, monkeypatch):
    monkeypatch.setattr(batches, "PADDING_BURSTS", 1)
    setups = replace(PADDING.setups, subject=shortened(PADDING.setups.reference))

    with pytest.raises(BenchError, match="shows no padding"):
        setups.take_turns(server, rounds=1, seconds=0.05)
