"""Each test runs through the engine, and again with all models in one worker group."""

import contextlib
import http.client
import json

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.e2e.bls.bls_models import GROUP, run, write_pipeline
from tests.support.server import wait_for

LARGE = 100_000


@pytest.fixture(scope="module", params=["separate", "grouped"])
def server(request, serve_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_pipeline(repository, GROUP if request.param == "grouped" else "")
    server = serve_for_module(repository)
    server.grouped = request.param == "grouped"
    return server


def test_a_call_is_answered_and_counted(server):
    before = server.statistics("negate")
    assert run(server, "return [y(request('negate', [1, n]).exec()).tolist() for n in (2, 3)]") == [[-1, -2], [-1, -3]]
    after = server.statistics("negate")
    for key in ("inference_count", "execution_count"):
        assert after[key] - before[key] == 2
    assert after["inference_stats"]["success"]["count"] - before["inference_stats"]["success"]["count"] == 2
    assert "no effect" not in server.log
    assert len(server.workers()) == (1 if server.grouped else 5)
    # Only a request that went through the engine has waited in its queue.
    assert (after["inference_stats"]["queue"]["ns"] == before["inference_stats"]["queue"]["ns"]) == server.grouped


def test_all_that_a_request_says_reaches_the_callee(server):
    code = """
    call = request('scribbler', [1], request_id='r', correlation_id='c', flags=1, timeout=9, model_version=1,
                   parameters={'p': 1.5}, preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU))
    seen = json.loads(call.exec().parameters())
    return seen.pop('pid') == os.getpid(), seen
    """
    assert run(server, code) == [server.grouped, {"p": 1.5, "id": "r", "timeout": 9, "correlation": "c", "flags": 1}]


@pytest.mark.parametrize(
    ("call", "code", "text"),
    [
        ("request('nobody', [1])", "NOT_FOUND", "unknown model: 'nobody'"),
        ("request('negate', [1], model_version=7)", "NOT_FOUND", "version 7"),
        ("request('negate', [[1]])", "INVALID_ARG", "input 'X' for model 'negate': expected [-1], got [1, 1]"),
        ("request('negate', pb_utils.Tensor('X', np.int8([1])))", "INVALID_ARG", "expected FP32, got INT8"),
        ("request('negate', [1], parameters={'triton_x': 1})", "INVALID_ARG", "reserved"),
        ("request('scribbler', [1], request_id='refuse')", "NOT_FOUND", "no"),
        ("request('scribbler', [1], request_id='raise')", "INTERNAL", "KeyError: 'broken'"),
        ("request('counter', [2])", "UNSUPPORTED", "more than one response"),
    ],
)
def test_an_error_comes_back_in_the_response(server, call, code, text):
    got_code, message = run(server, f"return told({call}.exec())")
    assert got_code == code
    assert text in message


def test_a_callees_traceback_is_logged_under_its_own_name(server):
    run(server, "request('scribbler', [1], request_id='raise').exec()")
    assert "[scribbler:1] KeyError: 'broken'" in server.log


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("request_id", ["", "by sender"])
def test_a_callee_that_writes_to_its_arrays_changes_nothing_that_its_caller_holds(server, size, request_id):
    code = f"""
    own = np.ones({size}, np.float32)
    first = y(request('scribbler', own, request_id={request_id!r}).exec())
    second = y(request('scribbler', first, request_id={request_id!r}).exec())
    second[0] = 4  # and a caller may write to what it gets
    return [np.unique(array).tolist() for array in (own, first, second)]
    """
    assert run(server, code) == [[1], [2], [4]]


@pytest.mark.parametrize(
    "handed_back",
    [
        "pb_utils.Tensor('X', output.as_numpy())",
        "pb_utils.Tensor('X', output.as_numpy()[10:])",
        "pb_utils.Tensor.from_dlpack('X', np.from_dlpack(output))",
        "pb_utils.Tensor.from_dlpack('X', output.to_dlpack())",
    ],
)
def test_an_output_that_is_handed_back_is_not_copied(server, handed_back):
    code = f"""
    from unittest import mock
    output = request('negate', np.ones({LARGE})).exec().output_tensors()[0]
    with mock.patch('despina.runtime.bls.calls.pack', side_effect=AssertionError('copied')):
        return np.unique(y(request('negate', {handed_back}).exec())).tolist()
    """
    assert run(server, code) == [1]


def test_async_calls_are_under_way_together(server):
    code = """
    calls = [request(model, [n]).async_exec() for n in range(10) for model in ('negate', 'scribbler')]
    return [y(response).item() for response in await asyncio.gather(*calls)][-4:]
    """
    assert run(server, code) == [-8, 16, -9, 18]


def test_calls_from_threads_each_get_their_own_answer(server):
    code = """
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda n: y(request('negate', [n]).exec()).item(), range(400)))
    """
    assert run(server, code) == [-n for n in range(400)]


@pytest.mark.parametrize(
    "responses",
    ["list(call.exec(decoupled=True))", "[response async for response in await call.async_exec(decoupled=True)]"],
)
def test_a_decoupled_callee_gives_all_its_responses_and_then_an_empty_one(server, responses):
    code = f"""
    call = request('counter', [1000])
    responses = {responses}
    return [y(response).item() for response in responses[:-1]], responses[-1].output_tensors()
    """
    assert run(server, code) == [list(range(1000)), []]


def test_a_plain_call_to_a_decoupled_model_and_a_decoupled_call_to_a_plain_one(server):
    code = "return y(request('counter', [1]).exec()).item(), [y(r).item() for r in request('negate', [1]).exec(True)]"
    assert run(server, code) == [0, [-1]]


def test_an_unread_stream_slows_its_model_and_cancelling_ends_it(server):
    code = """
    responses = request('counter', [1e9], request_id='endless').exec(decoupled=True)
    next(responses)
    for _ in range(2000):
        request('negate', [1]).exec()
    responses.cancel()
    return told(list(responses)[-1])[0]
    """
    assert run(server, code) == "CANCELLED"
    assert int(server.wait_for_log(r"sent (\d+) for endless")[1]) < 1000


def test_a_stream_that_is_let_go_is_cancelled(server):
    run(server, "next(request('counter', [1e9], request_id='dropped').exec(decoupled=True))")
    server.wait_for_log(r"sent \d+ for dropped")


def test_two_streams_of_one_instance_can_be_read_in_step(server):
    code = """
    streams = [request('counter', [600]).exec(decoupled=True) for _ in range(2)]
    return len(list(zip(*streams)))
    """
    assert run(server, code) == 601


def test_a_model_that_calls_itself_is_told_at_once(server):
    code, message = run(server, "return told(script('caller', 'return 1'))")
    assert code == "UNAVAILABLE"
    assert "can never be served" in message
    assert "caller -> caller" in message
    assert run(server, "return 2") == 2


def test_two_models_that_call_each_other_are_told_the_cycle(server):
    _, message = run(server, """return told(script('other', "return told(script('caller', 'return 1'))"))""")
    assert "can never be served" in message
    assert "other -> caller" in message or "caller -> other -> caller" in message
    assert run(server, "return told(script('other', 'return 5'))") == 5


def test_a_cycle_through_an_instance_with_many_calls_is_found_too(server):
    code = """
    inner = pb_utils.Tensor("CODE", np.array(["return told(script('caller', 'return 1'))"], dtype=object))
    call = pb_utils.InferenceRequest(model_name="other", inputs=[inner], requested_output_names=[])
    quick = pb_utils.Tensor("CODE", np.array(["return 0"], dtype=object))
    plain = pb_utils.InferenceRequest(model_name="other", inputs=[quick], requested_output_names=[])
    calls = [plain.async_exec(), call.async_exec(), *(plain.async_exec() for _ in range(200))]
    return [told(response) for response in await asyncio.gather(*calls)]
    """
    assert "can never be served" in str(run(server, code))
    assert run(server, "return told(script('other', 'return 5'))") == 5


def test_a_client_that_hangs_up_cancels_the_call_that_is_made_for_it(server):
    code = "request('scribbler', [1], request_id='wait').exec()"
    body = {"inputs": [{"name": "CODE", "datatype": "BYTES", "shape": [1], "data": [code]}]}
    with contextlib.closing(http.client.HTTPConnection(server.http_address)) as connection:
        connection.request("POST", "/v2/models/caller/infer", json.dumps(body))
        server.wait_for_log(r"\[scribbler:1\] waiting")
    server.wait_for_log("saw the cancellation")
    assert run(server, "return 1") == 1


def test_a_deadline_that_passes_cancels_the_call_that_is_made_for_it(server):
    seen = server.log.count("saw the cancellation")
    code = np.array(["request('scribbler', [1], request_id='wait').exec()"], dtype=object)
    tensor = tritonclient.grpc.InferInput("CODE", [1], "BYTES").set_data_from_numpy(code)
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        server.client("grpc").infer("caller", [tensor], client_timeout=2)
    wait_for(lambda: server.log.count("saw the cancellation") > seen, "the callee to be told")


def test_is_model_ready(server):
    code = "return [pb_utils.is_model_ready(*args) for args in (['negate'], ['negate', '1'], ['negate', 2], ['no'])]"
    assert run(server, code) == [True, True, False, False]


def test_a_callee_that_dies_fails_the_call_and_comes_back(server):
    code = "return told(request('scribbler', [1], request_id='die').exec())"
    reply = server.infer("caller", ("CODE", "BYTES", [1], [code]))
    assert "exited with code 3" in (reply.error if server.grouped else reply.data("RESULT")[0])
    wait_for(lambda: server.get("/v2/health/ready").status == 200)
    assert run(server, "return y(request('scribbler', [1]).exec()).item()") == 2
