import pytest

from despina.core.padding import Padding
from tests.e2e.ensembles.step_models import ports, step
from tests.support.repositories import parameters

TENSORS = (
    'input [{ name: "ids" data_type: TYPE_UINT8 dims: [-1] }, { name: "x:0" data_type: TYPE_FP16 dims: [-1, -1] },'
    ' { name: "n" data_type: TYPE_BOOL dims: [1] }] output [{ name: "y" data_type: TYPE_FP32 dims: [-1] }]'
)
BATCHES = "max_batch_size: 8 dynamic_batching {}"
PADS = {"pad_inputs": "ids:0", "trim_outputs": "y"}


def write(model, head, values):
    """The last parameter is on line 2."""
    return model.write(f'backend: "python" {head} {TENSORS}\n{parameters(**dict(reversed(values.items())))}')


@pytest.mark.parametrize(
    ("head", "values", "phrase"),
    [
        (BATCHES, {"split_batches": "8"}, "write true or false"),
        ("", {"split_batches": "true"}, "needs a batch dimension"),
        ("max_batch_size: 8 sequence_batching {}", {"split_batches": "true"}, "cannot go with sequence_batching"),
        (BATCHES + " model_transaction_policy { decoupled: true }", {"split_batches": "true"}, "streams its responses"),
        (BATCHES, {"branching": "true"}, "is for an ensemble"),
        *((BATCHES, {"max_concurrent_batches": text}, "from 1 to 1024") for text in ("0", "-1", "2.5", "", "1025")),
        (BATCHES, {"pad_inputs": "idz:0"}, "did you mean 'ids'"),
        (BATCHES, {"pad_inputs": ","}, "names no input"),
        (BATCHES, {"pad_inputs": "ids"}, 'as in "ids:0"'),
        (BATCHES, {"pad_inputs": "x:0"}, 'as in "x:0:0"'),
        (BATCHES, {"pad_inputs": "ids:0,ids:1"}, "twice"),
        (BATCHES, {"pad_inputs": "n:true"}, "no size that varies"),
        *(
            (BATCHES, {"pad_inputs": text}, "is no value of")
            for text in ("ids:-1", "ids:256", "ids:0.5", "ids:", "x:0:1e9")
        ),
        (BATCHES, {"pad_inputs": "ids:0"}, 'set the parameter trim_outputs to "y"'),
        (BATCHES, {"pad_inputs": "ids:0", "trim_outputs": "z"}, "no output of the model"),
        (BATCHES, {"pad_inputs": "ids:0", "trim_outputs": "y:n"}, "which is not padded"),
        (BATCHES, {"pad_inputs": "x:0:0", "trim_outputs": "y"}, "input 'x:0' has 2"),
        (BATCHES, {"pad_to": "8"}, "needs pad_inputs"),
        *((BATCHES, PADS | {"pad_to": text}, "whole numbers") for text in ("0,8", "8;16", "big")),
        (BATCHES, {"pad_batch_to": "2,4"}, "max_batch_size is 8"),
    ],
)
def test_a_wrong_value_is_reported_with_its_line(model, head, values, phrase):
    write(model, head, values).assert_fault(2, phrase)


def test_values_as_people_type_them(model):
    values = {"pad_inputs": " ids : 7 , x:0:-inf, ", "trim_outputs": "", "pad_to": "[64, 32]", "pad_batch_to": "8"}
    padding = Padding.from_config(write(model, BATCHES, values).define().config)
    assert {name: (each.value.item(), each.axes) for name, each in padding.inputs.items()} == {
        "ids": (7, (1,)),
        "x:0": (float("-inf"), (1, 2)),
    }
    assert padding[1:] == ((32, 64), (8,))


def test_padding_without_batches_gets_a_warning(model):
    (warning,) = write(model, "", PADS).define().warnings
    assert "pad_inputs has no effect" in warning


@pytest.mark.parametrize(
    ("steps", "values", "phrase"),
    [
        (["a X=X > Y=Y", "b X=X > Y=Y"], {}, 'set the parameter branching to "true"'),
        (["a X=X > Y=Y", "b X=Y > Y=Y"], {"branching": "true"}, "form a cycle"),
        (["a X=X > Y=Y Z=Y"], {"branching": "true"}, "step 1 makes it too"),
    ],
)
def test_who_may_write_an_ensembles_tensor(model, steps, values, phrase):
    config = f"{ports('X', 'Y')} ensemble_scheduling {{ {''.join(map(step, steps))} }} {parameters(**values)}"
    (fault,) = model.write(config, ["1/.keep"]).faults({"decoupled": False})
    assert phrase in fault.text
