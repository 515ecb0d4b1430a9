"""Which knobs a model gets, and the text of the configs that come out."""

import copy
import itertools

import pytest
from google.protobuf import text_format

from despina.repository.config.parse.pbtxt import new_config
from despina.repository.definition import ConfigOptions, read_model
from despina.repository.layout import ModelDirectory
from despina.tools.analyze.search.space import BATCH, DELAY, INSTANCES, THREADS, batch_limit, build_space
from despina.tools.analyze.sources import UserRepository
from tests.support.repositories import parameters, python_model, write_model

TENSORS = (
    'input { name: "X" data_type: TYPE_FP32 dims: [1] }\noutput { name: "X_OUT" data_type: TYPE_FP32 dims: [1] }\n'
)
FILES = {"onnxruntime": "model.onnx", "pytorch": "model.pt", "openvino": "model.xml", "fil": "xgboost.model"}
FILES["tensorflow"] = "model.graphdef"
ENSEMBLE = f"""platform: "ensemble" max_batch_size: 16 {TENSORS}
ensemble_scheduling {{ step {{ model_name: "m" model_version: -1
  input_map {{ key: "X" value: "X" }} output_map {{ key: "X_OUT" value: "X_OUT" }} }} }}"""


class Tuner:
    """Builds a search space without a server, so only for configs that need no auto-complete."""

    def __init__(self, repository, target="m", pad_values=None):
        self.repository, self.target = repository, target
        self.sources = UserRepository(repository, ConfigOptions(), [target])
        self.served = {name: self.sources[name].draft for name in self.sources.needed_by([target])}
        self.space = build_space(self.served, [], 4, 1, pad_values)

    def text(self, **knobs):
        return self.sources.config_texts(["m"], {"m": knobs}, self.space, self.served, {self.target: 1})["m"]

    def config(self, **knobs):
        written = text_format.Parse(self.text(**knobs), new_config())
        return read_model(ModelDirectory("m", self.repository / "m"), ConfigOptions(), written).config


def tuner(repository, config, backend="onnxruntime"):
    write_model(repository, "m", f'backend: "{backend}"\n{TENSORS}{config}', {FILES.get(backend, "model.py"): ""})
    return Tuner(repository)


@pytest.mark.parametrize(
    ("backend", "config", "knobs", "note"),
    [
        ("onnxruntime", "max_batch_size: 8", [BATCH, DELAY, INSTANCES, THREADS], ""),
        ("onnxruntime", "", [INSTANCES, THREADS], "max_batch_size 0"),
        ("python", "max_batch_size: 8", [BATCH, DELAY, INSTANCES], "no parameter for threads"),
        ("onnxruntime", "max_batch_size: 8 sequence_batching {}", [INSTANCES, THREADS], "has sequences"),
    ],
)
def test_only_knobs_that_suit_the_model_are_varied(tmp_path, backend, config, knobs, note):
    space = tuner(tmp_path, config, backend).space
    assert [knob.name for knob in space.knobs] == knobs
    assert note in " ".join(space.notes)


@pytest.mark.parametrize(
    ("backend", "parameter", "default"),
    [
        ("onnxruntime", "intra_op_thread_count", "3"),
        ("pytorch", "INTRA_OP_THREAD_COUNT", "2"),
        ("openvino", "INFERENCE_NUM_THREADS", "4"),
        ("tensorflow", "TF_NUM_INTRA_THREADS", "4"),
        ("fil", "cpu_nthread", "3"),
    ],
)
def test_threads_go_into_each_backends_own_parameter(tmp_path, backend, parameter, default):
    model = tuner(tmp_path, "instance_group { count: 2 }", backend)
    assert model.config(threads=1).json["parameters"] == {parameter: {"string_value": "1"}}
    assert model.config(instances=4).json["parameters"] == {parameter: {"string_value": default}}


def test_all_else_in_a_config_stays_as_it_was_written(tmp_path):
    config = """\
# max_batch_size: 2 was too few
max_batch_size :8  # agreed with the clients
parameters: [{ key: "note" value: { string_value: "a } # {" " dynamic_batching" } }];
dynamic_batching <
  # never more than this
  default_queue_policy { max_queue_size: 99 }
  preferred_batch_size: [2, 8]
>
instance_group [ { kind: KIND_CPU, name: "é" } ]
version_policy { all {} }
instance_group { kind: KIND_CPU passive: true count: 5 }
# the end"""
    text = tuner(tmp_path, config).text(batch_size=4, queue_delay_us=500, instances=3, threads=1)
    assert text.removeprefix(f'backend: "onnxruntime"\n{TENSORS}').splitlines() == [
        "# max_batch_size: 2 was too few",
        "max_batch_size: 4  # agreed with the clients",
        'parameters: [{ key: "note" value: { string_value: "a } # {" " dynamic_batching" } }];',
        "# never more than this",
        "dynamic_batching { preferred_batch_size: [2, 4] max_queue_delay_microseconds: 500"
        " default_queue_policy { max_queue_size: 99 } }",
        'instance_group { name: "é" count: 3 kind: KIND_CPU }',
        "instance_group { count: 5 kind: KIND_CPU passive: true }",
        "version_policy { all {} }",
        "# the end",
        'parameters { key: "intra_op_thread_count" value { string_value: "1" } }',
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_windows(tmp_path, encoding):
    tuner(tmp_path, "")
    file = tmp_path / "m" / "config.pbtxt"
    file.write_bytes(f"{file.read_text()}max_batch_size: 8 # größe\n".replace("\n", "\r\n").encode(encoding))
    assert "max_batch_size: 16 # größe\n" in Tuner(tmp_path).text(batch_size=16)


@pytest.mark.parametrize(
    "config",
    [
        "max_batch_size: 8",
        'max_batch_size: 8 dynamic_batching { preferred_batch_size: 6 } parameters { key: "NUM_THREADS" value {} }',
        'max_batch_size: 8 dynamic_batching {} model_warmup { name: "w" batch_size: 8 inputs { key: "X" value {'
        " data_type: TYPE_FP32 dims: [1] zero_data: true } } }",
    ],
)
def test_every_config_of_the_grid_is_valid_and_has_its_values(tmp_path, config):
    model = tuner(tmp_path, config, "pytorch")
    original = copy.deepcopy(model.served["m"])
    for point in itertools.islice(itertools.product(*(knob.values for knob in model.space.knobs)), 0, None, 13):
        point = model.space.normalize(point)
        result = model.config(**model.space.to_changes(point).get("m", {}))
        assert build_space({"m": result}, [], 4, 1).default == point
        assert all(result.json[key] == original.json[key] for key in ("input", "model_warmup"))


def test_a_step_still_takes_all_that_its_ensemble_does(tmp_path):
    tuner(tmp_path, "max_batch_size: 32 dynamic_batching {}")
    write_model(tmp_path, "all", ENSEMBLE, {})
    model = Tuner(tmp_path, "all")
    assert {knob.models for knob in model.space.knobs} == {("m",)}
    small = model.config(batch_size=4)
    assert (small.max_batch_size, batch_limit(small)) == (16, 4)


def test_callees_and_worker_groups_are_found_and_other_models_are_left_alone(tmp_path):
    group = 'parameters { key: "worker_group" value { string_value: "g" } }'
    python_model(tmp_path, "m", TENSORS + group, "def call(): pb_utils.InferenceRequest(model_name='callee')")
    python_model(tmp_path, "callee", TENSORS, "LABEL = 'other'")
    python_model(tmp_path, "mate", TENSORS + group)
    python_model(tmp_path, "other", "this does not parse")
    model = Tuner(tmp_path)
    assert list(model.served) == ["m", "callee", "mate"]
    assert [knob.models for knob in model.space.knobs] == [("m", "mate"), ("callee",)]


def test_padding_is_written_and_taken_out(tmp_path):
    own = {"pad_inputs": "X:7", "trim_outputs": "X_OUT", "pad_to": "5", "pad_batch_to": "2,8"}
    config = f"max_batch_size: 8 dynamic_batching {{}} {TENSORS.replace('[1]', '[-1]')}{parameters(**own)}"
    python_model(tmp_path, "m", config)
    tuned = Tuner(tmp_path, pad_values={"m": "X:7"})
    assert tuned.config(padding=0).parameters == {"pad_batch_to": "2,8"}
    assert tuned.config(padding=1).parameters.keys() == own.keys() - {"pad_to"}
    assert tuned.config(padding=2).parameters["pad_to"].startswith("8,12,16,24,32,")
    assert [tuned.config(batch_size=size).parameters["pad_batch_to"] for size in (4, 16)] == ["2,4", "2,8,16"]
