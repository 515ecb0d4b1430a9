"""What `execute` receives, and what becomes of what it returns."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.array_calls import A_MINUTE, assert_same, infer, infer_together, lines, tensor
from tests.support.repositories import python_model
from tests.support.server import wait_for

X = ("X", "INT32", [1], [0])
IO = tensor("input", "X", "INT32", [1]) + tensor("output", "Y", "INT32", [1])

# One worker stands for many models: a request's parameter is the expression that `execute` returns.
EVALUATOR = """
import asyncio
from triton_python_backend_utils import InferenceResponse, Tensor, TritonError, TritonModelException

def answer(array, name="Y"):
    return [InferenceResponse([Tensor(name, array)])]

def throw(error):
    raise error

def send_in_two_calls(sender):
    sender.send(*answer(np.int32([5])))
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    print("both calls worked")

class TritonPythonModel:
    def execute(self, requests):
        return eval(json.loads(requests[0].parameters())["code"])
"""
ASYNC = """
import asyncio

class TritonPythonModel:
    async def execute(self, requests):
        return await asyncio.gather(*map(self.one, requests))

    async def one(self, request):
        await asyncio.sleep(0)
        value = 12 // int(request.inputs()[0].as_numpy()[0])
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.int32([value]))])
"""
SLOPPY = """
class TritonPythonModel:
    def execute(self, requests):
        print("answered by", os.getpid())
        sum(range(200_000))  # long enough for requests to overlap
        outputs = {"SHAPE": np.int32([[1, 2, 3]]), "TYPE": np.float64([0.5]), "EXTRA": np.int32([9])}
        return [pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in outputs.items()])]
"""
TEXT = """
class TritonPythonModel:
    def execute(self, requests):
        array = requests[0].inputs()[0].as_numpy()
        kinds = [f"{array.dtype} {type(element).__name__} é" for element in array]
        outputs = {"SAME": array, "OBJECTS": np.array(kinds, object), "UNICODE": np.array(kinds)}
        return [pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in outputs.items()])]
"""
KEEPER = """
class TritonPythonModel:
    kept = {}

    def execute(self, requests):
        array = requests[0].inputs()[0].as_numpy()
        array += 1
        kept = self.kept.setdefault(array.size, [])
        kept.append(array[:])
        return [pb_utils.InferenceResponse([pb_utils.Tensor("ALL", np.stack(kept))])]
"""
PICKY = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.one(request.inputs()[0].as_numpy()) for request in requests]

    def one(self, x):
        if x.item() < 0:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("negative", pb_utils.TritonError.INVALID_ARG))
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)]) if x.item() else None
"""
REUSER = """
class TritonPythonModel:
    text, table = np.empty((1, 1), object), np.empty((1, 4), np.int32)

    def execute(self, requests):
        return [self.one(request.inputs()[0].as_numpy().item()) for request in requests]

    def one(self, x):
        self.text[:], self.table[:] = str(x), x
        outputs = {"TEXT": self.text, "STRIDED": self.table[:, ::2]}
        return pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in outputs.items()])
"""


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    python_model(root, "evaluator", IO, EVALUATOR)
    python_model(root, "async", IO, ASYNC)
    outputs = tensor("output", "SHAPE", "INT32", [3]) + tensor("output", "TYPE", "FP32", [1])
    python_model(root, "sloppy", tensor("input", "X", "INT32", [1]) + outputs + "instance_group { count: 2 }", SLOPPY)
    outputs = "".join(tensor("output", name, "STRING", [-1]) for name in ("SAME", "OBJECTS", "UNICODE"))
    python_model(root, "text", tensor("input", "S", "STRING", [-1]) + outputs, TEXT)
    python_model(
        root, "keeper", tensor("input", "X", "INT32", [-1]) + tensor("output", "ALL", "INT32", [-1, -1]), KEEPER
    )
    python_model(root, "picky", IO + f"max_batch_size: 3 dynamic_batching {{ {A_MINUTE} }}", PICKY)
    reused = tensor("output", "TEXT", "STRING", [1]) + tensor("output", "STRIDED", "INT32", [2])
    python_model(root, "reuser", IO + reused + f"max_batch_size: 2 dynamic_batching {{ {A_MINUTE} }}", REUSER)
    return serve_for_module(root)


def returning(server, code):
    return server.infer("evaluator", X, parameters={"code": code})


def test_the_final_flag_may_follow_the_one_response(server):
    assert returning(server, "send_in_two_calls(requests[0].get_response_sender())").data("Y") == [5]
    server.wait_for_log("both calls worked")


def test_execute_may_be_a_coroutine(server):
    assert [server.infer("async", ("X", "INT32", [1], [x])).data("Y") for x in (3, 4)] == [[4], [3]]


def test_an_exception_in_a_coroutine_names_the_models_line(server):
    reply = server.infer("async", X)
    assert reply.status == 500
    assert "ZeroDivisionError" in reply.error
    assert reply.error.endswith("(model.py, line 14)")
    assert not lines(server, "[async:1]", "base_events.py")


def test_outputs_pass_as_they_are_with_one_warning_each_across_instances(server, protocol):
    def both_instances_answered():
        list(pool.map(lambda _: server.infer("sloppy", X), range(4)))
        return len({line.split()[-1] for line in lines(server, "[sloppy:1] answered by")}) == 2

    with ThreadPoolExecutor(4) as pool:
        wait_for(both_instances_answered)
    answer = infer(server, "sloppy", {"X": np.int32([0])}, protocol)
    assert_same(answer, {"SHAPE": np.int32([[1, 2, 3]]), "TYPE": np.float64([0.5])})
    fixes = {"SHAPE": "set dims: [-1, 3]", "TYPE": "Set data_type: TYPE_FP64", "EXTRA": "add it to `output`"}
    for name, fix in fixes.items():
        (warning,) = lines(server, "model 'sloppy'", f"output '{name}'")
        assert warning.startswith("W")
        assert fix in warning


def test_outputs_that_were_not_asked_for_are_left_out(server):
    assert infer(server, "sloppy", {"X": np.int32([0])}, outputs=["TYPE"]).keys() == {"TYPE"}


def test_bytes_arrive_as_an_object_array_and_str_may_be_returned(server, protocol):
    strings = np.array([b"\xff\0", b"", b"plain"], object)
    kinds = np.array(["object bytes é".encode()] * 3, object)
    assert_same(infer(server, "text", {"S": strings}, protocol), {"SAME": strings, "OBJECTS": kinds, "UNICODE": kinds})


@pytest.mark.parametrize("size", [4, 8_192, 200_000])
def test_inputs_are_writable_and_stay_intact_when_kept_over_later_requests(server, protocol, size):
    sent = np.random.default_rng(size).integers(0, 10**6, (6, size + (protocol == "http")), np.int32)
    for count, row in enumerate(sent, start=1):
        assert_same(infer(server, "keeper", {"X": row}, protocol), {"ALL": sent[:count] + 1})


@pytest.mark.parametrize(
    ("code", "http", "grpc"),
    [
        ("UNKNOWN", 400, "UNKNOWN"),
        ("INTERNAL", 500, "INTERNAL"),
        ("NOT_FOUND", 404, "NOT_FOUND"),
        ("INVALID_ARG", 400, "INVALID_ARGUMENT"),
        ("UNAVAILABLE", 503, "UNAVAILABLE"),
        ("UNSUPPORTED", 501, "UNIMPLEMENTED"),
        ("ALREADY_EXISTS", 400, "ALREADY_EXISTS"),
        ("CANCELLED", 400, "CANCELLED"),
    ],
)
def test_a_returned_error_keeps_its_message_and_code(server, code, http, grpc):
    source = f"[InferenceResponse(error=TritonError('é 100%', TritonError.{code}))]"
    reply = returning(server, source)
    assert (reply.status, reply.error) == (http, "é 100%")
    with pytest.raises(InferenceServerException) as raised:
        infer(server, "evaluator", {"X": np.int32([0])}, parameters={"code": source})
    assert (raised.value.status(), raised.value.message()) == (f"StatusCode.{grpc}", "é 100%")


def test_strings_and_strided_arrays_may_be_reused_for_the_next_request_of_a_batch(server):
    answers = infer_together(server, "reuser", [{"X": np.int32([[x]])} for x in (1, 2)])
    for x, answer in zip((1, 2), answers, strict=True):
        assert_same(answer, {"TEXT": np.array([[b"%d" % x]], object), "STRIDED": np.int32([[x, x]])})


def test_an_error_or_a_none_in_the_list_fails_only_its_own_request(server):
    refused, forgotten, answered = infer_together(server, "picky", [{"X": np.int32([[x]])} for x in (-1, 0, 5)])
    assert refused.message() == "negative"
    assert "returned None in place of a response" in forgotten.message()
    assert_same(answered, {"Y": np.int32([[5]])})


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("None", "returned None; it must return a list with one pb_utils.InferenceResponse for each request"),
        ("[]", "returned 0 responses to 1 requests"),
        ("answer(np.int32([1])) * 2", "returned 2 responses to 1 requests"),
        ("answer(np.int32([1]))[0]", "returned a value of type InferenceResponse"),
        ("[np.int32([1])]", "returned a value of type ndarray in place of a response"),
        ("[InferenceResponse([np.int32([1])])]", "output_tensors must be a list of pb_utils.Tensor"),
        ("answer([1])", "tensor 'Y' needs a NumPy array, got list"),
        ("answer(np.complex64([1]))", "tensor 'Y' has the dtype complex64"),
        ("answer(np.array(['\\ud800'], object))", "gave an unusable output: UnicodeEncodeError"),
        ("throw(TritonModelException('no such user'))", "TritonModelException: no such user (model.py, line 13)"),
        ("throw(OSError('half \\ud800'))", "OSError: half "),
        ("throw(type('Odd', (Exception,), {'__str__': None})())", "Odd"),
        ("throw(asyncio.CancelledError())", "CancelledError"),
        ("requests[0].exec()", "make an InferenceRequest with its model_name"),
    ],
)
def test_a_models_mistake_is_explained_and_its_worker_carries_on(server, code, message):
    pid = returning(server, "answer(np.int32([os.getpid()]))").data("Y")
    reply = returning(server, code)
    assert reply.status == 500
    assert message in reply.error
    assert "tensors.py" not in reply.error
    assert returning(server, "answer(np.int32([os.getpid()]))").data("Y") == pid


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        ("np.int32(7)", np.array(7, np.int32)),
        ("np.array([1, 2], '>i4')", np.int32([1, 2])),
        ("np.arange(6, dtype=np.int32).reshape(2, 3).T", np.int32([[0, 3], [1, 4], [2, 5]])),
        ("np.arange(40_000, dtype=np.int32)[::-2]", np.arange(40_000, dtype=np.int32)[::-2]),
        ("np.zeros((0, 3), np.int32)", np.zeros((0, 3), np.int32)),
        ("np.array([b'a', b'bc'])", np.array([b"a", b"bc"], object)),
    ],
)
def test_an_output_may_have_any_layout(server, protocol, array, expected):
    answer = infer(server, "evaluator", {"X": np.int32([0])}, protocol, parameters={"code": f"answer({array})"})
    assert_same(answer, {"Y": expected})
