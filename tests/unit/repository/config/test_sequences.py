"""The defaults and the faults of sequence_batching."""

import pytest

from tests.unit.repository.model_folder import ModelFolder

HEAD = 'max_batch_size: 4 input { name: "X" data_type: TYPE_INT32 dims: [1] }\nsequence_batching {\n'


def control(name='name: "S"', kind="START", values="int32_false_true: [0, 1]"):
    return f"control_input {{ {name} control {{ kind: CONTROL_SEQUENCE_{kind} {values} }} }}"


def state(rest="", datatype="data_type: TYPE_INT32", dims="dims: [2]"):
    return f'state {{ input_name: "OLD" output_name: "NEW" {datatype} {dims} {rest} }}'


def initial(rest):
    return state(f"initial_state {{ data_type: TYPE_INT32 {rest} }}")


def graph(**shapes):
    tensors = {"X": [-1, 1], "S": [-1, 1], "OLD": [-1, 2], "NEW": [-1, 2], **shapes}
    described = [{"name": name, "datatype": "INT32", "shape": shape} for name, shape in tensors.items() if shape]
    return {"inputs": described[:-1], "outputs": described[-1:]}


@pytest.fixture
def model(tmp_path):
    return ModelFolder(tmp_path / "m")


def test_defaults(model):
    batching = model.write(HEAD + "oldest {} }").define().config.json["sequence_batching"]

    assert (batching["max_sequence_idle_microseconds"], batching["oldest"]["preferred_batch_size"]) == (10**6, [4])


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("direct { minimum_slot_utilization: 1.5 }", "from 0 to 1"),
        ("oldest { preferred_batch_size: [5] }", "more than max_batch_size 4"),
        ("oldest { max_candidate_sequences: -1 }", "negative"),
        ('control_input { name: "S" control {} control {} }', "2 controls"),
        (control(name=""), "has no name"),
        (control('name: "OLD"') + state(), "give each a name of its own"),
        (control() + control('name: "T"'), "a second CONTROL_SEQUENCE_START"),
        (control(values="int32_false_true: [0]"), "needs 2 values"),
        (control(values=""), "exactly one of"),
        (control(kind="CORRID"), "remove int32_false_true"),
        ('control_input { name: "I" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32 } }', "TYPE_UINT64"),
        (state(dims="dims: -2"), "write -1 where a size varies"),
        (state(datatype=""), "no data_type"),
        (state("initial_state { data_type: TYPE_FP32 dims: [2] zero_data: true }"), "write data_type: TYPE_INT32"),
        (initial("dims: [3] zero_data: true"), "write dims: [2]"),
        (initial("dims: [2]"), "has no data"),
        (initial('dims: [2] data_file: "absent"'), "does not exist"),
        (initial('dims: [2] data_file: "../config.pbtxt"'), "move the file there"),
        (initial('dims: [2] data_file: "short"'), "has 3 bytes"),
    ],
)
def test_a_fault_has_its_line_and_its_fix(model, text, phrase):
    model.write(f"{HEAD}{text}\n}}", {"1/model.py": "", "initial_state/short": "abc"})

    model.assert_fault(3, phrase)


@pytest.mark.parametrize(
    ("text", "phrase", "counts"),
    [
        (control('name: "X"'), "remove it from input", (1, 0)),
        ('control_input { name: "T" }' + control(), "has no control", (1, 0)),
        (state() + state(), "only the first counts", (0, 1)),
    ],
)
def test_what_triton_lets_pass_gets_a_warning(model, text, phrase, counts):
    definition = model.write(f"{HEAD}{text}\n}}").define()

    assert [phrase in warning for warning in definition.warnings] == [True]
    assert (len(definition.config.control_inputs), len(definition.config.states)) == counts


def test_auto_complete_does_not_ask_clients_for_controls_or_state(model):
    config = model.write(f"sequence_batching {{ {control()} {state()} }}", ["1/model.onnx"]).define(graph()).config.json

    assert [tensor["name"] for tensor in config["input"]] == ["X"]
    assert "dynamic_batching" not in config


@pytest.mark.parametrize(
    ("findings", "phrase"),
    [(graph(S=None), "has no input 'S'"), (graph(OLD=[-1, 3]), "[-1, 2] here, but [-1, 3] in the ONNX file")],
)
def test_controls_and_state_are_held_to_the_onnx_graph(model, findings, phrase):
    model.write(f"{HEAD}{control()} {state()}\n}}", ["1/model.onnx"])

    model.assert_fault(3, phrase, findings=findings)


def test_a_warm_up_of_an_onnx_model_has_to_give_the_controls(model):
    sample = (
        'model_warmup { batch_size: 1 inputs { key: "X" value { data_type: TYPE_INT32 dims: 1 zero_data: true } } }'
    )
    model.write(f"{HEAD}{control()} }}\n{sample}", ["1/model.onnx"])

    model.assert_fault(4, "lacks 'S'", findings=graph(OLD=None))
