"""The search of padding, on real servers: it is recommended where it helps, and only if the answers stay the same."""

import json

import pytest

from despina.tools import perf
from despina.tools.analyze.search.optimizer import ConfigOptimizer
from despina.tools.analyze.trials.padding_check import PaddingCheck
from despina.tools.analyze.trials.traffic import Workload
from tests.integrations.analyze.single_trials import runner_for
from tests.support.repositories import parameters, python_model, write_model
from tests.support.tools import despina

# A batch takes as long as one request, and no second instance loads. So only larger batches can gain.
SUMS = """
class TritonPythonModel:
    def initialize(self, args):
        assert json.loads(args["model_config"])["instance_group"][0]["count"] == 1

    def execute(self, requests):
        time.sleep(0.02)
        rows = [request.inputs()[0].as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x.cumsum(1) + x.sum())]) for x in rows]
"""
LENGTHS = """
class TritonPythonModel:
    def execute(self, requests):
        texts = [request.inputs()[0].as_numpy().item() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("X", np.ones((1, len(t)), np.int64))]) for t in texts]
"""
X, Y = (f'{{ name: "{name}" data_type: TYPE_INT64 dims: [-1] }}' for name in "XY")
TEXT = '{ name: "TEXT" data_type: TYPE_STRING dims: [1] }'
STEPS = """ensemble_scheduling { step [
  { model_name: "words" model_version: -1 input_map { key: "TEXT" value: "TEXT" } output_map { key: "X" value: "X" } },
  { model_name: "sums" model_version: -1 input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" } }
] }"""
PADDED = parameters(pad_inputs="X:0", trim_outputs="Y")


def write_models(folder, model="sums", config=""):
    """Writes the repository, and returns a file of requests to `model` whose lengths vary."""
    root = folder / "models"
    python_model(root, "sums", f"max_batch_size: 16 input {X} output {Y} dynamic_batching {{}}\n{config}", SUMS)
    python_model(root, "words", f"max_batch_size: 16 input {TEXT} output {X}", LENGTHS)
    write_model(root, "both", f'platform: "ensemble" max_batch_size: 16 input {TEXT} output {Y} {STEPS}', {})
    data = [{"X": [1] * length} if model == "sums" else {"TEXT": ["a" * length]} for length in range(9, 17)]
    (file := folder / "data.json").write_text(json.dumps({"data": data}))
    return file


@pytest.fixture
def analyze(tmp_path):
    def run(*flags, model="sums"):
        write_models(tmp_path, model)
        quick = "--window=0.1", "--max-concurrency=8", "--time-budget=1h", "--max-trials=2", "--json"
        done = despina("analyze", "models", model, *flags, *quick, cwd=tmp_path)
        stored = json.loads((tmp_path / "despina-analysis" / "results.json").read_text())
        return json.loads(done.stdout), [trial for trial in stored["trials"] if trial["purpose"] == "search"]

    return run


def test_padding_that_keeps_the_answers_is_recommended(analyze, tmp_path):
    assert "names 'Z', which is no input" in analyze("--input-data=data.json", "--pad-inputs=Z:0")[0]["error"]
    answer, _ = analyze("--input-data=data.json", "--pad-inputs=X:0")
    assert (answer["outcome"], answer["changes"]) == ("gain", {"sums": {"padding": 1}})
    assert (tmp_path / "despina-analysis/configs/sums/config.pbtxt").read_text().endswith(PADDED)
    assert "padding to the longest" in (tmp_path / "despina-analysis/report.html").read_text()
    assert "this has changed: --pad-inputs" in analyze("--input-data=data.json", "--pad-inputs=X:1")[0]["error"]


def test_padding_that_changes_an_ensembles_answers_is_ruled_out(analyze):
    answer, (_, padded) = analyze("--input-data=data.json", "--pad-inputs=sums=X:1", model="both")
    assert (answer["changes"], padded["changes"], padded["measurements"]) == ({}, {"sums": {"padding": 1}}, [])
    assert "ruled out: with this padding of sums, both's output 'Y' has other values" in " ".join(answer["notes"])


def test_a_padded_model_is_tried_without_padding_and_with_pad_to(tmp_path):
    workload = Workload(perf.Inputs(files=[write_models(tmp_path, config=PADDED)]), window=0.05)
    with runner_for(tmp_path, ["sums"], workload=workload) as trials:
        trials.run({})
        for _ in range(2):
            space = trials.runner.space
            trials.run(space.to_changes(ConfigOptimizer(space, trials.results).next_point()))
    tried = [(trial.changes.get("sums"), trial.failure) for trial in trials.results.trials]
    assert tried == [(None, None), ({"padding": 0}, None), ({"padding": 3}, None)]


def test_padding_needs_values_and_lengths_that_vary(tmp_path):
    workload = Workload(perf.Inputs(files=[write_models(tmp_path)]), window=0.05)
    with runner_for(tmp_path, ["sums"], workload=workload) as trials:
        trials.run({})
        space = trials.runner.space
    assert not space.pad_values and "give them with --pad-inputs" in " ".join(space.notes)
    check = PaddingCheck(trials.results, Workload(perf.Inputs(shapes={"X": [9]}), pad_inputs=("X:0",)))
    assert not check.values and "do not vary" in " ".join(check.notes)
