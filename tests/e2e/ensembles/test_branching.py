"""The parameter branching."""

import pytest

from tests.e2e.ensembles.step_models import count, ensemble, function, ints, negate, ports, tensors
from tests.e2e.streaming.clients import Events
from tests.support.repositories import onnx_model, parameters

BRANCHES = parameters(branching="true")
ROUTE = "route X=X > A=a B=b"


@pytest.fixture(scope="module")
def server(tmp_path_factory, serve_for_module):
    root = tmp_path_factory.mktemp("models")
    # The bits of X say which outputs there are.
    function(root, "route", ports("X", "A B"), 'return {name: X for bit, name in enumerate("AB") if X[0] >> bit & 1}')
    function(root, "add", ports("X Z?", "Y"), 'return {"Y": X + (100 if Z is None else Z)}')
    function(
        root,
        "find",
        ports("X", "") + tensors("output", "Y", dims="[-1, 2]"),
        'return {"Y": np.ones((X[0], 2), np.int32)}',
    )
    rows = "g (int32[N, M] X) => (int32[N, M] Y) { Y = Neg(X) }"
    onnx_model(root, "rows", "max_batch_size: 2\n" + ports("X", "Y", dims="[2]") + parameters(split_batches=1), rows)
    negate(root), negate(root, "second"), count(root), count(root, "recount"), count(root, "last")

    head = ports("X", "Y") + BRANCHES
    ensemble(root, "either", head, ROUTE, "negate X=a > Y=Y", "add X=b > Y=c", "second X=c > Y=Y")
    ensemble(root, "merged", head, ROUTE, "negate X=a > Y=c", "second X=b > Y=c", "add X=c > Y=Y")
    ensemble(root, "early", head, "route X=X > A=Y B=b", "negate X=b > Y=Y")
    ensemble(root, "optional", head, ROUTE, "add X=a Z=b > Y=Y")
    ensemble(root, "nested", head, "either X=X > Y=a", "add X=a > Y=Y")
    ensemble(root, "chosen", ports("X? Z?", "Y") + BRANCHES, "negate X=X > Y=Y", "add X=Z > Y=Y")
    ensemble(root, "stream_or_exit", head, "route X=X > A=Y B=b", "count X=b > Y=c", "negate X=c > Y=Y")
    ensemble(root, "two_streams", head, ROUTE, "count X=a > Y=Y", "recount X=b > Y=Y")
    ensemble(root, "exit_twice", head, "route X=X > A=Y B=b", "count X=b > Y=Y", "recount X=b > Y=Y")
    ensemble(root, "each_token", head, "count X=X > Y=c", "route X=c > A=a B=b", "recount X=a > Y=Y", "last X=b > Y=Y")
    ensemble(root, "filtered", head, "count X=X > Y=c", "route X=c > A=Y")
    detects = ports("X", "") + tensors("output", "Y", dims="[-1, 2]")
    for name, more in ("detect", BRANCHES), ("detect_plainly", ""):
        ensemble(root, name, detects + more, "find X=X > Y=a", "rows X=a > Y=b", "rows X=b > Y=Y")
    function(root, "any_width", "max_batch_size: 2\n" + ports("X", "Y"), 'return {"Y": X}')
    pairs = tensors("input", "X", dims="[-1, 2]")
    function(root, "total", pairs + tensors("output", "Y"), 'return {"Y": X.sum(0, X.dtype)}')
    steps = "find X=X > Y=a", "any_width X=a > Y=Y", "total X=Y > Y=Z"
    ensemble(root, "summed", detects + tensors("output", "Z") + BRANCHES, *steps)
    ensemble(root, "plain", ports("X", "Y"), "route X=X > A=a", "negate X=a > Y=Y")
    return serve_for_module(root)


def outputs(reply):
    assert reply.status == 200, reply.body
    return {each["name"]: each["data"] for each in reply.json()["outputs"]}


@pytest.mark.parametrize(
    ("model", "answers"),
    [
        ("either", [None, -1, -102]),
        ("merged", [None, 99, 98]),
        ("early", [None, 1, -2]),
        ("optional", [None, 101, None, 6]),
        ("nested", [None, 99, -2]),
    ],
)
def test_a_step_without_its_inputs_is_skipped(server, model, answers):
    for value, answer in [*enumerate(answers)] * 2:
        assert outputs(server.infer(model, ints("X", [value]))) == ({} if answer is None else {"Y": [answer]})


def test_a_skipped_step_gets_no_request(server):
    before = server.statistics("second")["inference_stats"]
    assert server.infer("either", ints("X", [1])).data("Y") == [-1]
    assert server.statistics("second")["inference_stats"] == before


def test_a_client_chooses_the_branch_by_its_optional_inputs(server):
    assert [server.infer("chosen", ints(name, [1])).data("Y") for name in "XZ"] == [[-1], [101]]


@pytest.mark.parametrize(
    ("model", "writers"),
    [
        ("either", "step 2 (model 'negate') and step 4 (model 'second') have both written the tensor 'Y'"),
        ("merged", "step 2 (model 'negate') and step 3 (model 'second') have both written the tensor 'c'"),
    ],
)
def test_two_writers_are_an_error_that_names_both(server, model, writers):
    reply = server.infer(model, ints("X", [3]))
    assert reply.status == 500 and writers in reply.error


@pytest.mark.parametrize("found", [0, 1, 5])
def test_zero_rows_pass_the_steps_that_batch(server, found):
    (output,) = server.infer("detect", ints("X", [found])).json()["outputs"]
    assert (output["shape"], output["data"]) == ([found, 2], [1] * 2 * found)


def test_zero_rows_take_the_sizes_that_their_readers_fix(server):
    reply = server.infer("summed", ints("X", [0]))
    assert outputs(reply) == {"Y": [], "Z": [0, 0]}
    assert reply.json()["outputs"][0]["shape"] == [0, 2]


@pytest.mark.parametrize("model", ["plain", "detect_plainly"])
def test_the_error_without_the_parameter_names_it(server, model):
    assert 'parameter branching to "true"' in server.infer(model, ints("X", [0])).error


@pytest.mark.parametrize(
    ("model", "value", "expected"),
    [
        ("stream_or_exit", 0, []),
        ("stream_or_exit", 1, [1]),
        ("stream_or_exit", 2, [0, -1]),
        ("two_streams", 1, [0]),
        ("two_streams", 2, [0, 1]),
        ("exit_twice", 1, [1]),
        ("filtered", 6, [1, 3, 5]),
    ],
)
def test_streams_branch_too(server, model, value, expected):
    events = Events(server.http_address, model, {"X": value})
    assert [event["Y"] for event in events] == expected
    events.close()


def test_each_response_takes_its_own_stream(server):
    events = Events(server.http_address, "each_token", {"X": 3})
    assert sorted(event["Y"] for event in events) == [0, 0, 1]  # the inner streams may interleave
    events.close()


def test_two_streams_that_write_one_output_are_an_error(server):
    events = Events(server.http_address, "two_streams", {"X": 3})
    assert "have both written the tensor 'Y'" in list(events)[-1]["error"]
    events.close()
