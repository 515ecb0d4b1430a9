"""An ONNX model's config: completed from its graph, and checked against it."""

import pytest

from tests.support.installing import CHECKOUT

FILES = ["1/model.onnx"]


def value(name, shape, datatype="FP32", optional=False):
    return {"name": name, "datatype": datatype, "shape": shape, "optional": optional}


def graph(x, y=(-1, 2), inputs=(), outputs=()):
    return {
        "inputs": [value("X", None if x is None else list(x)), *inputs],
        "outputs": [value("Y", None if y is None else list(y)), *outputs],
    }


def declared(x, y="dims: 2", max_batch_size=8, name="X", datatype="FP32"):
    """The input is on line 2, and the output on line 3."""
    return (
        f"max_batch_size: {max_batch_size}\n"
        f'input {{ name: "{name}" data_type: TYPE_{datatype} {x} }}\n'
        f'output {{ name: "Y" data_type: TYPE_FP32 {y} }}\n'
    )


def shapes(config):
    return [(item["name"], item["dims"], item.get("reshape")) for item in config["input"] + config["output"]]


def test_a_graph_that_can_batch_needs_no_config(model):
    config = model.write(None, FILES).define(graph([-1, 3, -1], [-1], [value("S", [-1, 1], "BYTES")])).config.json
    assert shapes(config) == [("X", [3, -1], None), ("S", [1], None), ("Y", [1], {"shape": []})]
    assert config["input"][1]["data_type"] == "TYPE_STRING"
    assert (config["platform"], config["max_batch_size"]) == ("onnxruntime_onnx", 4)
    assert config["dynamic_batching"]["preferred_batch_size"] == [4]
    assert [(group["name"], group["kind"], group["count"]) for group in config["instance_group"]] == [
        ("m", "KIND_CPU", 2)
    ]


@pytest.mark.parametrize(("shape", "dims"), [([1, 3], [1, 3]), ([], [1]), (None, [-1])])
def test_one_tensor_that_cannot_batch_keeps_batching_off(model, shape, dims):
    config = model.write(None, FILES).define(graph(shape)).config.json
    assert shapes(config) == [("X", dims, None), ("Y", [-1, 2], None)]
    assert config["max_batch_size"] == 0
    assert "dynamic_batching" not in config


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"": {"default-max-batch-size": "16"}}, 16),
        ({"": {"default-max-batch-size": "16"}, "onnxruntime": {"default-max-batch-size": "1"}}, 1),
        ({"onnxruntime": {"default-max-batch-size": "0"}}, 0),
    ],
)
def test_default_max_batch_size(model, settings, size):
    config = model.write(None, FILES).define(graph([-1, 3]), backend_settings=settings).config.json
    assert (config["max_batch_size"], "dynamic_batching" in config) == (size, size > 1)
    assert config["input"][0]["dims"] == ([3] if size else [-1, 3])


def test_default_max_batch_size_has_to_be_a_number(model):
    settings = {"": {"default-max-batch-size": "many"}}
    model.write(None, FILES).assert_fault(None, "'many'", findings=graph([-1, 3]), backend_settings=settings)


def test_nothing_is_completed_when_inputs_and_outputs_are_declared(model):
    config = model.write(declared("dims: 3"), FILES).define(graph([-1, 3], outputs=[value("Z", [-1])])).config.json
    assert shapes(config) == [("X", [3], None), ("Y", [2], None)]
    assert "dynamic_batching" not in config


@pytest.mark.parametrize(("dims", "size", "completed"), [("[3]", 4, [2]), ("[-1, 3]", 0, [-1, 2])])
def test_declared_inputs_decide_whether_completed_outputs_batch(model, dims, size, completed):
    model.write(f'input {{ name: "X" data_type: TYPE_FP32 dims: {dims} }}', FILES)
    config = model.define(graph([-1, 3])).config.json
    assert (config["max_batch_size"], config["output"][0]["dims"]) == (size, completed)


def test_initializers_and_values_that_are_no_tensors_are_left_out(model):
    findings = graph([-1, 3], inputs=[value("W", [3], optional=True)], outputs=[value("P", None, "tensor(complex64)")])
    definition = model.write(None, FILES).define(findings)
    assert shapes(definition.config.json) == [("X", [3], None), ("Y", [2], None)]
    assert "output 'P' is not served" in definition.warnings[0]
    model.write(declared("dims: 3") + 'output { name: "P" data_type: TYPE_FP32 dims: 1 }', FILES)
    model.assert_fault(4, "the protocol cannot carry", findings=findings)


@pytest.mark.parametrize(
    ("config", "findings"),
    [
        (declared("dims: 5"), graph([-1, -1])),
        (declared("dims: 6 reshape { shape: [2, 3] }", "dims: 1 reshape {}"), graph([-1, 2, 3], [-1])),
        (declared("dims: 3", "dims: -1"), graph([-1, 3])),
        (declared("dims: 3", "dims: 2"), graph([-1, 3], [-1, -1])),
        (declared("dims: [1, 1]", "dims: 1", 0), graph([], [])),
        (declared("dims: [7, 7]"), graph(None, None)),
        (declared("dims: [-1, 4] allow_ragged_batch: true"), graph([-1])),
        (declared("dims: 3") + 'batch_output { target_name: "Y" source_input: "X" }', graph([-1, 3], [-1])),
        (
            declared("dims: -1 allow_ragged_batch: true")
            + 'batch_input { target_name: "N" data_type: TYPE_FP32 source_input: "X" }',
            graph([-1], inputs=[value("N", [-1])]),
        ),
        (
            declared("dims: 3", "dims: 2", 0) + 'input { name: "W" data_type: TYPE_FP32 dims: 3 optional: true }',
            graph([3], [2], [value("W", [3], optional=True)]),
        ),
    ],
)
def test_configs_that_fit_their_graph(model, config, findings):
    assert model.write(config, FILES).define(findings).warnings == ()


def test_a_scalar_in_a_model_that_batches_loads_with_a_warning(model):
    [warning] = model.write(declared("dims: 1"), FILES).define(graph([])).warnings
    assert "set max_batch_size: 0" in warning


@pytest.mark.parametrize(
    ("config", "findings", "line", "phrase"),
    [
        (declared("dims: [-1, 3, 8]"), graph([-1, 3, 8]), 2, "already adds the first dimension, so write dims: [3, 8]"),
        (declared("dims: [1, 3, 8]"), graph([-1, 3, -1]), 2, "write dims: [3, 8]"),
        (declared("dims: [-1]"), graph([-1]), 2, "write dims: [1] reshape { shape: [] }"),
        (declared("dims: [3, 8]", "dims: [-1, 2]", 0), graph([-1, 3, 8]), 2, "so write dims: [-1, 3, 8], or set"),
        (declared("dims: 3"), graph([1, 3]), 2, "set max_batch_size: 0 and dims: [1, 3]"),
        (declared("dims: -1"), graph([-1, 3]), 2, "write dims: [3]"),
        (declared("dims: 3", "dims: 5"), graph([-1, 3]), 3, "write dims: [2]"),
        (declared("dims: 6 reshape { shape: [3, 2] }"), graph([-1, 2, 3]), 2, "reshape { shape: [2, 3] }"),
        (declared("dims: 2", "dims: 2", 0), graph([], [2]), 2, "write dims: [1]"),
        (declared("dims: 3", datatype="INT64"), graph([-1, 3]), 2, "write data_type: TYPE_FP32"),
        (declared("dims: 3", name="x"), graph([-1, 3]), 2, "no input 'x'; choose from 'X'"),
        (declared("dims: 3 optional: true"), graph([-1, 3]), 2, "cannot run without it"),
        (declared("dims: 3 allow_ragged_batch: true"), graph([-1, 3]), 2, "flattened"),
        (
            declared("dims: 3"),
            graph([-1, 3], inputs=[value("M", [-1, 3], "INT64")]),
            2,
            'add input { name: "M" data_type: TYPE_INT64 dims: [3] }',
        ),
        (
            declared("dims: 3")
            + 'batch_input { kind: BATCH_ITEM_SHAPE target_name: "N" data_type: TYPE_FP32 source_input: "X" }',
            graph([-1, 3], inputs=[value("N", [-1])]),
            4,
            "has rank 2",
        ),
        ("max_batch_size: 8", graph([1, 3]), 1, "comes from the ONNX file"),
    ],
)
def test_configs_that_do_not(model, config, findings, line, phrase):
    model.write(config, FILES).assert_fault(line, phrase, findings=findings)


def test_without_auto_complete_nothing_is_filled_in(model):
    faults = model.write("", FILES).faults(graph([-1, 3]), auto_complete=False)
    assert ["dims: [-1, 3]" in faults[0].text, "no output" in faults[1].text] == [True, True]


def test_the_manuals_config_and_its_fault(model):
    manual = (CHECKOUT / "docs/reference/config.md").read_text()
    config = manual.partition("```protobuf\n")[2].partition("```")[0]
    findings = {"inputs": [value("image", [-1, 3, 224, 224])], "outputs": [value("scores", [-1, 1000])]}
    assert model.write(config, FILES).define(findings).warnings == ()
    [fault] = model.write(config.replace("[3,", "[-1, 3,"), FILES).faults(findings)
    assert f"config.pbtxt:{fault.line}: {fault.text}\n" in manual
