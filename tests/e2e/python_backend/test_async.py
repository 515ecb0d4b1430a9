"""The event loop of an `async def execute`: its tasks between requests, its calls, and rescheduling."""

import contextlib
import http.client
import json

import pytest

from tests.e2e.bls.bls_models import FLOATS, SCRIBBLER, SCRIPTED, SCRIPTED_CONFIG, run
from tests.e2e.python_backend.async_models import (
    DECOUPLED,
    FOUR_STREAMS,
    LEAVE_A_TASK,
    write_async_models,
)
from tests.support.repositories import python_model
from tests.support.server import wait_for

# Sends one number in each run, until it has counted to its input's first element.
RESCHEDULING = """
import asyncio

class TritonPythonModel:
    runs = {}

    async def execute(self, requests):
        (request,) = requests
        x, sender = request.inputs()[0].as_numpy(), request.get_response_sender()
        run = self.runs[request.request_id()] = self.runs.get(request.request_id(), 0) + 1
        if "late" in request.request_id():
            await asyncio.sleep(0.01)
        if run < x[0]:
            request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
        if "late" in request.request_id():
            await asyncio.sleep(0.01)
        assert "raise" not in request.request_id()
        response = pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.float32([run, x[-1]]))])
        sender.send(response, 0 if run < x[0] else pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""

FINALIZING = """
    def finalize(self):
        coroutine = asyncio.sleep(0, "the loop still runs")
        print(asyncio.run_coroutine_threadsafe(coroutine, asyncio.get_event_loop()).result())
"""


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_async_models(repository)
    python_model(repository, "scribbler", FLOATS, SCRIBBLER)
    python_model(repository, "rescheduling", DECOUPLED, RESCHEDULING)
    python_model(repository, "iterative", DECOUPLED + "sequence_batching { iterative_sequence: true }", RESCHEDULING)
    python_model(repository, "sequence", DECOUPLED + "sequence_batching {}", RESCHEDULING)
    python_model(repository, "finalizing", SCRIPTED_CONFIG, SCRIPTED + FINALIZING)
    return serve_for_module(repository, "--model-control-mode=explicit", "--load-model=*")


def test_a_task_runs_and_calls_between_requests(server, tmp_path):
    run(server, LEAVE_A_TASK.replace("FOLDER", str(tmp_path)))
    (tmp_path / "go").touch()
    wait_for((tmp_path / "done").exists)
    assert (tmp_path / "done").read_text() == "1.0"


def test_a_task_may_call_its_own_model_once_its_batch_has_ended(server, tmp_path):
    code = f"""
    async def later():
        while not os.path.exists("{tmp_path}/go"):
            await asyncio.sleep(0.005)
        inputs = [pb_utils.Tensor("CODE", np.array(["await asyncio.sleep(0.05); return 7"], object))]
        calls = [pb_utils.InferenceRequest(model_name="caller", inputs=inputs).async_exec() for _ in range(2)]
        print("told", [told(await call) for call in calls])
    globals()["task"] = asyncio.create_task(later())
    """
    run(server, code)
    (tmp_path / "go").touch()
    assert server.wait_for_log(r"\[caller:1\] told (.*)")[1] == "[7, 7]"


def test_a_client_that_hangs_up_cancels_no_call_of_an_earlier_requests_task(server):
    code = """
    async def later():
        await globals().setdefault("go", asyncio.Event()).wait()
        call = request("barrier", [2]).async_exec()
        print("the task has called")
        return y(await call).item()
    globals()["task"] = asyncio.create_task(later())
    """
    run(server, code)
    code = "go.set(); await request('scribbler', [1], request_id='wait').async_exec()"
    body = {"inputs": [{"name": "CODE", "datatype": "BYTES", "shape": [1], "data": [code]}]}
    with contextlib.closing(http.client.HTTPConnection(server.http_address)) as connection:
        connection.request("POST", "/v2/models/caller/infer", json.dumps(body))
        server.wait_for_log("the task has called")
        server.wait_for_log(r"\[scribbler:1\] waiting")
    server.wait_for_log("saw the cancellation")
    assert run(server, "await request('barrier', [2]).async_exec(); return await task") == 2


def test_streams_that_are_read_with_a_plain_for_overlap(server):
    assert run(server, FOUR_STREAMS) == [[4]] * 4


def test_a_call_serves_as_a_future_and_as_a_coroutine(server):
    code = """
    done, _ = await asyncio.wait([request("scribbler", [1]).async_exec()])
    task = asyncio.create_task(request("scribbler", [2]).async_exec(), name="named")
    return [y(response).item() for response in (done.pop().result(), await task)]
    """
    assert run(server, code) == [2, 4]


@pytest.mark.parametrize(
    "mischief",
    [
        "asyncio.get_running_loop().stop()",
        "asyncio.get_running_loop().call_soon(__import__('sys').exit)",
        "[task.cancel() for task in asyncio.all_tasks()]; await asyncio.sleep(0)",
    ],
)
def test_the_loop_outlasts_what_a_model_does_to_it(server, mischief):
    pid = run(server, "return os.getpid()")
    server.infer("caller", ("CODE", "BYTES", [1], [mischief]))
    assert run(server, "return os.getpid()") == pid


def test_finalize_has_the_loop_and_the_tasks_are_then_cancelled(server):
    code = """
    async def forever():
        try:
            await asyncio.Event().wait()
        finally:
            print("the task is cancelled")
    globals()["task"] = asyncio.create_task(forever())
    """
    run(server, code, "finalizing")
    server.post("/v2/repository/models/finalizing/unload")
    server.wait_for_log("(?s)the loop still runs.*the task is cancelled")


def stream(server, model, id, x, **parameters):
    reply = server.post(f"/v2/models/{model}/generate_stream", {"id": id, "X": x, **parameters})
    events = [json.loads(line.removeprefix(b"data: ")) for line in reply.body.splitlines() if line]
    return [event.get("Y") or event["error"] for event in events]


@pytest.mark.parametrize("model", ["rescheduling", "iterative"])
@pytest.mark.parametrize(("id", "runs", "size"), [("at once", 50, 2), ("late", 3, 2), ("late and large", 3, 50_000)])
def test_a_coroutine_reschedules_its_request(server, model, id, runs, size):
    assert stream(server, model, id, [runs, *range(1, size)]) == [[run + 1, size - 1] for run in range(runs)]


@pytest.mark.parametrize("model", ["rescheduling", "iterative"])
def test_a_coroutine_that_raises_reschedules_nothing(server, model):
    (error,) = stream(server, model, "raise", [3])
    assert "AssertionError" in error


def test_a_coroutine_is_told_that_a_sequence_has_to_be_iterative_to_reschedule(server):
    (error,) = stream(server, "sequence", "", [3], sequence_id=1, sequence_start=True, sequence_end=True)
    assert "iterative_sequence: true" in error


def test_a_stream_is_read_again_only_if_it_was_short(server):
    code = """
    streams = [request("rescheduling", [n], request_id=str(n)).exec(decoupled=True) for n in (3, 300)]
    return [[len(list(responses)), len(list(responses))] for responses in streams]
    """
    assert run(server, code) == [[3, 3], [300, 0]]


def test_a_model_name_may_be_an_element_of_a_string_input(server):
    code = """
    from c_python_backend_utils import Tensor
    name = pb_utils.np.array([b"scribbler"], object)[0]
    return y(request(name, Tensor(b"X", np.float32([2])), request_id=b"id").exec()).item()
    """
    assert run(server, code) == 4
