"""Despina and the real Triton run the same sequences.

Implicit state is not compared: Triton has none for Python models, and this build of it has no ONNX backend.
"""

import contextlib
import json

import pytest

from tests.compat import harness
from tests.e2e.sequences.sequence_models import Probe, controls
from tests.support.repositories import FOREVER

pytestmark = pytest.mark.timeout(300)

START, END = {"sequence_start": True}, {"sequence_end": True}
OWN_START = {"name": "START", "datatype": "INT32", "shape": [1, 1], "data": [99]}

# A model, and its requests in order: an id, X, parameters, and any other inputs.
CASES = {
    "controls and fillers": ("numbered", [(1, [1], START), (2, [2, 3], START), (1, [4], END), (2, [5], END)]),
    "a second start": ("numbered", [(1, [1], START), (1, [2], START), (1, [3], END), (1, [4], {})]),
    "no id or no start": ("numbered", [(0, [1], START), (9, [1], {}), (9, [1], END)]),
    "string ids": ("named", [("a", [1], START), ("b", [2], START), ("b", [3], END), ("a", [4], END)]),
    "a long id": ("named", [("a" * 128, [1], START | END), ("a" * 129, [1], START | END)]),
    "the largest id of its control": ("narrow", [(2**31 - 1, [1], START | END)]),
    "a control that is an input too": ("declared", [(1, [1], START), (1, [2], END, OWN_START)]),
    "a timeout in the backlog": ("narrow", [(1, [1], START), (2, [1], START | {"timeout": 1000}), (1, [1], END)]),
}


@pytest.fixture(scope="module")
def clients(tmp_path_factory, serve_for_module):
    """Despina's, then Triton's."""
    root = tmp_path_factory.mktemp("repository")
    Probe(root, "numbered", FOREVER + controls())
    Probe(root, "named", FOREVER + " oldest { max_candidate_sequences: 4 }")  # Triton garbles a string control
    Probe(root, "narrow", FOREVER + controls("TYPE_INT32"), rows=1)
    declared = Probe(root, "declared", FOREVER + controls() + ' control_input { name: "NONE" }', rows=1)
    with (declared.folder / "config.pbtxt").open("a") as config:
        config.write('input { name: "START" data_type: TYPE_INT32 dims: 1 optional: true }')
    with harness.triton(root, tmp_path_factory.mktemp("triton") / "log") as theirs, contextlib.ExitStack() as stack:
        server = serve_for_module(root)
        ours = server.http_address, server.grpc_address, server.metrics_address
        yield [stack.enter_context(contextlib.closing(harness.Client(*addresses))) for addresses in (ours, theirs)]


def seen(client, model, id, values, parameters, *others):
    """What the model was given, or the status of an error."""
    tensor = {"name": "X", "datatype": "INT32", "shape": [1, len(values)], "data": values}
    reply = client.post_infer(model, {"inputs": [*others, tensor], "parameters": {"sequence_id": id, **parameters}})
    if isinstance(reply, int):
        return reply
    view = json.loads(reply["outputs"][0]["data"][0])
    for row in view["batch"]:
        if not row["id"]:
            row["X"] = len(row["X"][0])  # Triton leaves a filler's memory as it finds it
    return view


@pytest.mark.parametrize("case", CASES)
def test_same_answers(clients, case):
    model, requests = CASES[case]

    ours, theirs = ([seen(client, model, *request) for request in requests] for client in clients)

    assert ours == theirs


def test_only_triton_cuts_an_id_that_is_too_large_for_its_control(clients):
    ours, theirs = (seen(client, "narrow", 2**32 + 5, [1], START | END) for client in clients)

    assert (ours, theirs["batch"][0]["ID"]) == (400, [[5]])


@pytest.mark.parametrize("model", ["numbered", "named"])
def test_same_config(clients, model):
    ours, theirs = (client.get(f"/v2/models/{model}/config") for client in clients)

    assert ours == theirs
