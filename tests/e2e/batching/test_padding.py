"""The parameters pad_inputs, trim_outputs, pad_to and pad_batch_to."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.e2e.ensembles.step_models import function, ints, ports, tensors
from tests.support.repositories import onnx_model, parameters, python_model
from tests.support.tools import despina

# A batch leaves only when it has four rows.
FOUR = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 3600000000 }\n"
SEEN = tensors("output", "SEEN", dims="[1]", datatype="STRING")

# Returns each input, and as SEEN the inputs of its whole batch.
WITNESS = """
class TritonPythonModel:
    %sdef execute(self, requests):
        inputs = [tensor.as_numpy().tolist() for request in requests for tensor in request.inputs()]
        seen = json.dumps(inputs, default=bytes.decode)
        responses = []
        for request in requests:
            x = request.inputs()[0].as_numpy()
            made = {"Y": x, "SEEN": np.array([[seen]] * len(x), object), "OTHER": np.zeros(x.shape[:2], np.int32)}
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in made.items()]))
            if request.request_id() == "sender":
                request.get_response_sender().send(responses.pop(), 1)
                responses.append(None)
        return responses
"""
CALL = """call = pb_utils.InferenceRequest(model_name="rounded", inputs=request.inputs())
return {each.name(): each.as_numpy() for each in call.exec().output_tensors()}"""
# WIDTH has the length that the model saw. SIX has six columns by chance.
GRAPH = """g (int32[batch, length] X) => (int32[batch, %s] Y, int32[batch, 1] WIDTH, int32[batch, 6] SIX) {
    Y = Neg(X)
    one = Constant <value = int32 {1}> ()
    axes = Constant <value = int64[1] {1}> ()
    zeros = Sub(X, X)
    ones = Add(zeros, one)
    WIDTH = ReduceSum(ones, axes)
    six = Constant <value = int32[1, 6] {1, 1, 1, 1, 1, 1}> ()
    SIX = Mul(WIDTH, six) }"""
# Y is as long as B, and in SQUARE it has X's length twice. A computed shape keeps ONNX Runtime from seeing that.
SECOND = """g (int32[batch, n] A, int32[batch, %s] B) => (int32[batch, %s] Y) {
    s = Shape(B) t = Abs(s) Y = Reshape(B, t) }"""
SQUARE = """g (int32[batch, n] X) => (int32[batch, n, other] Y) {
    one = Constant <value = int64[1] {1}> ()
    two = Constant <value = int64[1] {2}> ()
    a = Unsqueeze(X, one) b = Unsqueeze(X, two) z = Mul(a, b) s = Shape(z) t = Abs(s) Y = Reshape(z, t) }"""
FIXED = """g (int32[4, 8] X) => (int32[4, 8] Y) {
    table = Constant <value = int32[10] {0, 10, 20, 30, 40, 50, 60, 70, 80, 90}> ()
    Y = Gather(table, X) }"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, serve_for_module):
    root = tmp_path_factory.mktemp("models")
    trimmed, plain, awaited = parameters(pad_inputs="X:-7", trim_outputs="Y"), WITNESS % "", WITNESS % "async "
    python_model(root, "python", FOUR + ports("X", "Y OTHER") + SEEN + trimmed, plain)
    python_model(root, "async", FOUR + ports("X", "Y") + SEEN + trimmed + parameters(max_concurrent_batches=2), awaited)
    python_model(root, "image", FOUR + ports("X", "Y", dims="[-1, 1, -1]") + SEEN + trimmed, plain)
    text = ports("X", "Y", datatype="STRING") + SEEN + parameters(pad_inputs="X:<pad>", trim_outputs="Y")
    python_model(root, "text", FOUR + text, plain)
    rounding = parameters(pad_to="8, 4", pad_batch_to="2,4", split_batches="true", worker_group="g")
    python_model(root, "rounded", "max_batch_size: 4\n" + ports("X", "Y") + SEEN + trimmed + rounding, plain)
    function(root, "caller", "max_batch_size: 4\n" + ports("X", "Y") + SEEN + parameters(worker_group="g"), CALL)
    masked = tensors("input", "MASK?") + parameters(pad_inputs="MASK:0,X:0", pad_to=4, trim_outputs="Y")
    python_model(root, "optional", "max_batch_size: 4\n" + ports("X", "Y") + SEEN + masked, plain)
    two = "max_batch_size: 4\n" + parameters(pad_inputs="A:0,B:0", pad_to="4,8")
    onnx_model(root, "second", two, SECOND % ("m", "other"))
    onnx_model(root, "alike", two, SECOND % ("n", "n"))
    one = "max_batch_size: 4\n" + parameters(pad_inputs="X:0", pad_to=4)
    onnx_model(root, "square", one, SQUARE)
    onnx_model(root, "square_listed", one + parameters(trim_outputs="Y:X"), SQUARE)
    python_model(root, "grid", one + ports("X", "Y", dims="[-1, -1]") + SEEN + parameters(trim_outputs="Y"), plain)
    onnx_model(root, "onnx", FOUR + parameters(pad_inputs="X:0"), GRAPH % "length")
    renamed = (GRAPH % "length").replace("Y = Neg(X)", "z = Neg(X) s = Shape(X) t = Abs(s) Y = Reshape(z, t)")
    onnx_model(root, "renamed", FOUR + parameters(pad_inputs="X:0"), renamed.replace("length] Y", "other] Y"))
    onnx_model(
        root,
        "fixed",
        FOUR + ports("X", "Y") + parameters(pad_inputs="X:0", pad_to=8, pad_batch_to=4, trim_outputs="Y"),
        FIXED,
    )
    return serve_for_module(root)


def together(server, model, inputs, **members):
    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(lambda each: server.infer(model, each, **members), inputs))


def output(reply, name):
    (shape,) = (each["shape"] for each in reply.json()["outputs"] if each["name"] == name)
    return np.reshape(reply.data(name), shape).tolist()


def seen(reply):
    return sorted(json.loads(reply.data("SEEN")[0]))


@pytest.mark.parametrize(("model", "request_id"), [("python", ""), ("python", "sender"), ("async", "")])
def test_lengths_share_a_batch_and_come_back_as_they_were(server, model, request_id):
    rows = [[[1, 2, 3]], [[4], [5]], [[]]]
    replies = together(server, model, [ints("X", each) for each in rows], id=request_id)
    assert [output(reply, "Y") for reply in replies] == rows
    assert seen(replies[0]) == [[[-7, -7, -7]], [[1, 2, 3]], [[4, -7, -7], [5, -7, -7]]]
    if model == "python":  # it is not listed, though it has the padded length
        assert output(replies[1], "OTHER") == [[0, 0, 0]] * 2


def test_each_variable_axis_is_padded(server):
    images = [np.arange(6).reshape(2, 3, 1, 1).tolist(), np.arange(4).reshape(2, 1, 1, 2).tolist()]
    replies = together(server, "image", [ints("X", each) for each in images])
    assert [output(reply, "Y") for reply in replies] == images
    assert np.shape(seen(replies[0])) == (2, 2, 3, 1, 2)


def test_strings_are_padded(server):
    replies = together(
        server, "text", [("X", "BYTES", [2, 1], ["a", "b"]), ("X", "BYTES", [2, 2], ["c", "", "e", "f"])]
    )
    assert [reply.data("Y") for reply in replies] == [["a", "b"], ["c", "", "e", "f"]]
    assert seen(replies[0])[0] == [["a", "<pad>"], ["b", "<pad>"]]


@pytest.mark.parametrize("model", ["rounded", "caller"])
@pytest.mark.parametrize(("shape", "rounded"), [((1, 1), (2, 4)), ((2, 4), (2, 4)), ((3, 5), (4, 8)), ((1, 9), (2, 9))])
def test_lengths_and_rows_are_rounded_up(server, model, shape, rounded):
    values = np.arange(np.prod(shape)).reshape(shape)
    reply = server.infer(model, ints("X", values))
    assert (output(reply, "Y"), len(reply.data("SEEN"))) == (values.tolist(), shape[0])
    assert np.shape(seen(reply)) == (1, *rounded)


def test_the_parts_of_a_split_request_are_padded(server):
    values = np.arange(27).reshape(9, 3)
    reply = server.infer("rounded", ints("X", values))
    assert output(reply, "Y") == values.tolist()
    assert json.loads(reply.data("SEEN")[-1]) == [[[24, 25, 26, -7]] * 2]


def test_an_onnx_file_tells_which_outputs_to_cut(server):
    rows = [[[1] * length] for length in (6, 2, 3, 4)]
    replies = together(server, "onnx", [ints("X", each) for each in rows])
    assert [output(reply, "Y") for reply in replies] == [np.negative(each).tolist() for each in rows]
    assert [reply.data("SIX") for reply in replies] == [[6] * 6] * 4


def test_an_output_that_may_be_padded_is_never_sent_so(server):
    assert "output 'Y' has a size that varies under another name" in server.log
    short, long = together(server, "renamed", [ints("X", [[1]] * 2), ints("X", [[1, 2]] * 2)])
    assert long.status == 200 and 'set the parameter trim_outputs to "Y"' in short.error


def test_an_output_follows_the_first_padded_input_that_the_request_has(server):
    assert output(server.infer("optional", ints("X", [[1, 2]])), "Y") == [[1, 2]]


def test_a_doubtful_size_is_compared_with_every_padded_one(server):
    assert "has the padded length" in server.infer("second", ints("A", [[1]]), ints("B", [[1] * 5])).error
    assert 'trim_outputs to "Y:X"' in server.infer("square", ints("X", [[1, 2]])).error
    assert output(server.infer("square_listed", ints("X", [[1, 2]])), "Y") == [[[1, 2], [2, 4]]]


def test_inputs_whose_sizes_have_one_name_may_differ(server):
    for length in (1, 5):
        assert server.infer("alike", ints("A", [[1]]), ints("B", [[2] * length])).data("Y") == [2] * length
    assert "cannot be told" in server.infer("alike", ints("A", [[1]]), ints("B", [[2] * 3])).error


def test_an_empty_input_cannot_grow_without_limit(server):
    assert server.infer("grid", ("X", "INT32", [1, 0, 3], [])).data("Y") == []
    reply = server.infer("grid", ("X", "INT32", [1, 0, 10**6], []))
    assert reply.status == 400 and "is empty" in reply.error


def test_the_errors_for_a_file_with_fixed_shapes_name_the_parameters(tmp_path):
    onnx_model(tmp_path, "rows", FOUR + ports("X", "Y"), FIXED)
    onnx_model(tmp_path, "length", FOUR + ports("X", "Y") + parameters(pad_batch_to=4), FIXED)
    report = despina("check", tmp_path).stdout
    assert "the parameter pad_batch_to to 4" in report and "the parameters pad_inputs and pad_to" in report


def test_an_input_of_the_padded_length_that_is_left_out_gets_a_warning(tmp_path):
    graph = "g (int32[N, M] A, int32[N, M] B, int32[N, K] C) => (int32[N, M] Y) { Y = Add(A, B) }"
    onnx_model(tmp_path, "some", FOUR + parameters(pad_inputs="A:0"), graph)
    onnx_model(tmp_path, "all", FOUR + parameters(pad_inputs="A:0,B:0"), graph)
    (warning,) = [line for line in despina("check", tmp_path).stdout.splitlines() if "warning:" in line]
    assert "some/config.pbtxt:2: warning: pad_inputs leaves out 'B', to which" in warning


def test_a_file_with_fixed_shapes_serves_any_and_a_bad_request_fails_alone(server):
    replies = together(server, "fixed", [ints("X", each) for each in ([[1, 2]], [[3], [4]], [[99]])])
    assert [output(reply, "Y") for reply in replies[:2]] == [[[10, 20]], [[30], [40]]]
    assert "out of data bounds" in replies[2].error
