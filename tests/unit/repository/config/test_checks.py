"""The rules that a config has to meet, whatever its backend."""

import re

import pytest

from despina.repository.config.checks import support
from tests.support.installing import CHECKOUT

TENSORS = (
    'input { name: "X" data_type: TYPE_FP32 dims: [-1, 2] }\noutput { name: "Y" data_type: TYPE_FP32 dims: [2] }\n'
)
HEAD = TENSORS + "max_batch_size: 8\n"  # so what a test adds is on line 4
DELAY = "{ timeout_action: DELAY default_timeout_microseconds: 5 }"


def tensor(fields):
    return f'input {{ name: "Z" data_type: TYPE_INT8 {fields} }}'


def warmup(data="zero_data: true", batch_size=1, name="X", datatype="FP32", dims=(3, 2)):
    value = f"data_type: TYPE_{datatype} dims: {list(dims)} {data}"
    return f'model_warmup {{ batch_size: {batch_size} inputs {{ key: "{name}" value {{ {value} }} }} }}'


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ('name: "other"', "rename the folder"),
        ("input { data_type: TYPE_INT8 dims: 1 }", "has no name"),
        ('input { name: "Z" dims: 1 }', "has no data_type"),
        (tensor("dims: []"), "reshape { shape: [] }"),
        (tensor("dims: [0, 3]"), "write [-1, 3]"),
        (tensor(f"dims: {[1] * 32}"), "33 dimensions"),
        (tensor("dims: 4 reshape { shape: [-2] }"), "at least 1"),
        (tensor("dims: 4 reshape { shape: [3] }"), "equal products"),
        (tensor("dims: 4 reshape {}"), "equal products"),
        (tensor("dims: [2, -1] reshape { shape: [-1, 2] }"), "as many -1"),
        (tensor("dims: 4 format: FORMAT_NCHW"), "3 dims"),
        (tensor("dims: 4 is_shape_tensor: true"), "TensorRT"),
        ("dynamic_batching { preferred_batch_size: [4, 16] }", "max_batch_size: 16"),
        ("dynamic_batching { preferred_batch_size: 0 }", "not positive"),
        ("dynamic_batching { priority_levels: 2 }", "default_priority_level is not set"),
        ("dynamic_batching { priority_levels: 2 default_priority_level: 3 }", "to 2"),
        (
            "dynamic_batching { priority_levels: 1 default_priority_level: 1 priority_queue_policy { key: 2 } }",
            "level 2",
        ),
        ("dynamic_batching { priority_levels: 2 default_priority_level: 1 preserve_ordering: true }", "reorders"),
        (f"dynamic_batching {{ preserve_ordering: true default_queue_policy {DELAY} }}", "write REJECT"),
        ('batch_input { target_name: "N" data_type: TYPE_INT64 source_input: "X" }', "TYPE_INT32 or TYPE_FP32"),
        ('batch_input { target_name: "N" data_type: TYPE_INT32 }', "0 source inputs"),
        ('batch_input { target_name: "N" data_type: TYPE_INT32 source_input: "Q" }', "not one of the inputs"),
        ('batch_output { target_name: "Q" source_input: "X" }', "not one of the outputs"),
        ('batch_output { target_name: ["Y", "Y"] source_input: "X" }', "twice"),
        ("instance_group { kind: KIND_GPU }", "write kind: KIND_CPU"),
        ("instance_group { gpus: 0 }", "and remove gpus"),
        ("instance_group { kind: KIND_MODEL gpus: 0 }", "remove gpus"),
        ('instance_group { profile: "0" }', "TensorRT"),
        ('output { name: "Z" data_type: TYPE_FP32 dims: 1 label_filename: "no.txt" }', "no.txt"),
        ('output { name: "Z" data_type: TYPE_FP32 dims: 1 label_filename: "../x" }', "must be a path inside"),
        (warmup(batch_size=9), "write batch_size: 8"),
        (warmup(name="other"), "lacks the input 'X'"),
        (warmup(datatype="FP16"), "write data_type: TYPE_FP32"),
        (warmup(dims=[-1, 2]), "write the sizes"),
        (warmup(dims=[1, 3, 2]), "write dims: [3, 2]"),
        (warmup(""), "has no data;"),
        (warmup('input_data_file: "x"'), "does not exist"),
        (warmup('input_data_file: "../config.pbtxt"'), "must be a path inside"),
    ],
)
def test_refused(model, text, phrase):
    model.write(HEAD + text).assert_fault(4, phrase)


@pytest.mark.parametrize(
    "text",
    [
        tensor("dims: 1 reshape {}"),
        tensor("dims: [2, 4, -1, 6] reshape { shape: [8, -1, 1, 6] }"),
        tensor("dims: [3, 8, 8] format: FORMAT_NCHW optional: true") + warmup(batch_size=8),
        "dynamic_batching { preserve_ordering: true default_queue_policy { timeout_action: DELAY } }",
        'model_repository_agents { agents { name: "checksum" } }',
        "model_transaction_policy { decoupled: false } response_cache { enable: false }",
    ],
)
def test_accepted_without_a_word(model, text):
    assert model.write(HEAD + text).define().warnings == ()


def test_rules_that_depend_on_max_batch_size(model):
    model.write(tensor("dims: 1 reshape {}")).assert_fault(1, "remove reshape")
    model.write("dynamic_batching { preferred_batch_size: 2 }").assert_fault(1, "max_batch_size: 2")
    model.write("max_batch_size: -1").assert_fault(1, "negative")


def test_faults_come_together_each_on_the_line_of_its_field_or_else_its_parent(model):
    model.write(
        """name: "wrong"
        input [
          { name: "A" data_type: TYPE_FP32 dims: 1 },
          {
            name: "B"
            dims: [0]
          }
        ]
        input {
          name: "C" data_type: TYPE_FP32
        }
        dynamic_batching {
          priority_levels: 1 default_priority_level: 1
          priority_queue_policy { key: 1 value {} }
          priority_queue_policy {
            key: 3
          }
        }"""
    )
    assert [fault.line for fault in model.faults(auto_complete=False)] == [1, 4, 6, 9, 15]


def test_instance_groups_on_a_machine_with_gpus(model):
    groups = model.write("instance_group [{}, { gpus: 1 count: 3 }]").draft(gpus=(0, 1)).config.json["instance_group"]
    assert [(group["name"], group["kind"], group["count"], group["gpus"]) for group in groups] == [
        ("m_0", "KIND_GPU", 1, [0, 1]),
        ("m_1", "KIND_GPU", 3, [1]),
    ]
    model.write("instance_group { gpus: 2 }").assert_fault(1, "choose from 0, 1", gpus=(0, 1))


def test_each_idle_field_is_warned_of_once(model):
    text = "instance_group [{ host_policy: 'a' }, { host_policy: 'b' }]\noptimization { eager_batching: true }"
    warnings = model.write(HEAD + text).define().warnings
    assert [warning.partition(" has no effect")[0] for warning in warnings] == [
        f"{model.path}/config.pbtxt:4: instance_group.host_policy",
        f"{model.path}/config.pbtxt:5: optimization.eager_batching",
    ]


@pytest.mark.parametrize(("file", "warnings"), [("model.onnx", 0), ("model.xml", 2), ("model.py", 2)])
def test_accelerators_and_graph_levels_are_for_onnx_runtime(model, file, warnings):
    text = 'optimization { graph { level: 1 } execution_accelerators { cpu_execution_accelerator { name: "a" } } }'
    found = model.write(HEAD + text, [f"1/{file}"]).define().warnings
    assert ["only ONNX Runtime and TensorFlow use it" in warning for warning in found] == [True] * warnings


def test_a_plan_may_have_shape_tensors_unless_it_batches_and_has_no_other_formats(model):
    shape = tensor("dims: 2 is_shape_tensor: true")
    assert model.write(TENSORS + shape, ["1/model.plan"]).define(gpus=(0,)).warnings == ()
    model.write(HEAD + shape, []).assert_fault(4, "is_shape_tensor", "set max_batch_size: 0", gpus=(0,))
    model.write(HEAD + tensor("dims: 2 is_non_linear_format_io: true"), []).assert_fault(4, "linear", gpus=(0,))


def test_of_two_tensors_with_one_name_the_first_counts(model):
    definition = model.write(HEAD + 'input { name: "X" data_type: TYPE_INT8 dims: 1 }').define()
    assert [item["data_type"] for item in definition.config.json["input"]] == ["TYPE_FP32"]
    assert ":4: input 'X' is declared again" in definition.warnings[0]


def test_warmup_files(model):
    model.write(HEAD + warmup('input_data_file: "x"'), {"1/model.py": b"", "warmup/x": bytes(24)})
    assert model.define().warmup_files == {"x": model.path / "warmup/x"}
    model.write(None, {"warmup/x": bytes(23)}).assert_fault(4, "has 23 bytes", "takes 24")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_labels(model, encoding):
    text = "tench\r\n\r\ncafé, au lait\r\n\r\n"
    config = 'output { name: "Y" data_type: TYPE_FP32 dims: 3 label_filename: "labels.txt" }'
    definition = model.write(config, {"1/model.py": b"", "labels.txt": text.encode(encoding)}).define()
    is_garbled = encoding == "cp1252"
    assert definition.labels == {"Y": ("tench", "", "caf\ufffd, au lait" if is_garbled else "café, au lait")}
    assert ["labels.txt:3: this line is not UTF-8" in str(each) for each in definition.warnings] == [True] * is_garbled


def test_the_manual_names_every_field_that_is_refused_or_idle():
    manual = (CHECKOUT / "docs/reference/config.md").read_text()
    words = set(re.findall(r"\w+", manual))
    tables = [table for name, table in vars(support).items() if name.startswith(("REFUSED", "NO_EFFECT"))]
    assert {re.split("[ .]", name)[-1] for table in tables for name in table} - words == set()
