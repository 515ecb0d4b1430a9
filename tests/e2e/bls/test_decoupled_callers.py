"""Calls that outlive the batch that made them, and waits that are hard to see."""

import contextlib
import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.bls.bls_models import FLOATS, SCRIPTED, SCRIPTED_CONFIG, run, write_pipeline
from tests.support.repositories import python_model

DECOUPLED = FLOATS + "model_transaction_policy { decoupled: true }"
HELPERS = SCRIPTED.partition("class TritonPythonModel")[0] + "import threading\nHERE = os.path.dirname(__file__)\n"
FINAL = "pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL"

ASYNC_RELAY = f"""
class TritonPythonModel:
    async def execute(self, requests):
        sender, wish = requests[0].get_response_sender(), requests[0].request_id()
        if wish == "self":
            sender.send(request("async_relay", [1]).exec(), {FINAL})
        else:
            sender.send(await request("scribbler", [1], request_id=wish).async_exec(), {FINAL})
        if wish == "linger":
            while not os.path.exists(HERE + "/go"):
                await asyncio.sleep(0.005)
            print("coroutine ends")

    def finalize(self):
        print("finalize runs")
"""
THREAD_RELAY = f"""
class TritonPythonModel:
    def execute(self, requests):
        sender, wish = requests[0].get_response_sender(), requests[0].request_id()
        if wish == "cycle":
            cycle = [sender]
            cycle.append(cycle)
        elif wish == "leave":
            print("running until cancelled")
            while not sender.is_cancelled():
                time.sleep(0.005)
            open(HERE + "/go", "w").close()
        else:
            threading.Thread(target=self.relay, args=(request("counter", [1000]).exec(True), sender)).start()

    def relay(self, responses, sender):
        print("relaying")
        while not os.path.exists(HERE + "/go"):
            time.sleep(0.005)
        sender.send(list(responses)[-2], {FINAL})
"""


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_pipeline(repository)
    python_model(repository, "async_relay", DECOUPLED, HELPERS + ASYNC_RELAY)
    python_model(repository, "thread_relay", DECOUPLED, HELPERS + THREAD_RELAY)
    ordered = "dynamic_batching { preserve_ordering: true } instance_group [{ count: 2 }]"
    python_model(repository, "ordered", SCRIPTED_CONFIG + ordered, SCRIPTED)
    return serve_for_module(repository)


def infer(server, model, request_id):
    return server.infer(model, ("X", "FP32", [1], [1]), id=request_id)


def hang_up(server, model, request_id, once_logged):
    body = {"id": request_id, "inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}]}
    with contextlib.closing(http.client.HTTPConnection(server.http_address)) as connection:
        connection.request("POST", f"/v2/models/{model}/infer", json.dumps(body))
        server.wait_for_log(once_logged)


def test_cancellation_passes_through_a_coroutine(server):
    hang_up(server, "async_relay", "wait", r"\[scribbler:1\] waiting")
    server.wait_for_log("saw the cancellation")
    assert infer(server, "async_relay", "").data("Y") == [2]


def test_a_client_that_hangs_up_cancels_no_call_of_an_earlier_request(server):
    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(infer, server, "thread_relay", "")
        server.wait_for_log("relaying")
        hang_up(server, "thread_relay", "leave", "running until cancelled")
        assert earlier.result().data("Y") == [999]


def test_a_coroutine_that_blocks_its_own_loop_is_told_the_cycle(server):
    assert "async_relay -> async_relay" in infer(server, "async_relay", "self").error


def test_a_sender_that_is_dropped_in_a_reference_cycle_ends_its_stream(server):
    assert "dropped a response sender" in infer(server, "thread_relay", "cycle").error


def test_a_call_is_not_held_behind_its_own_caller_by_preserve_ordering(server):
    assert run(server, "return told(script('ordered', 'return 7'))", model="ordered") == 7


def test_an_unread_stream_does_not_block_a_call_that_needs_its_model_by_another_way(server):
    code = """
    unread = request('counter', [2000]).exec(decoupled=True)
    next(unread)
    return told(script('other', "return y(request('counter', [1]).exec()).item()")), len(list(unread))
    """
    assert run(server, code) == [0, 2000]


def test_a_streamed_call_takes_its_input_as_it_was(server):
    code = """
    x, streams = y(request('negate', np.zeros(20_000)).exec()), []
    for n in range(3):
        x[0] = n
        streams.append(request('negate', x).exec(decoupled=True))
    return [y(next(stream))[0].item() for stream in streams]
    """
    assert run(server, code) == [0, -1, -2]


def test_finalize_waits_for_coroutines(serve, tmp_path):
    write_pipeline(tmp_path)
    folder = python_model(tmp_path, "async_relay", DECOUPLED, HELPERS + ASYNC_RELAY)
    server = serve(tmp_path)
    assert infer(server, "async_relay", "linger").status == 200
    others = [worker for worker in server.workers() if "async_relay:1" not in worker.cmdline()]
    server.process.terminate()
    for worker in others:
        worker.wait(30)
    (folder / "1" / "go").touch()
    assert server.process.wait(30) == 0
    assert server.log.index("coroutine ends") < server.log.index("finalize runs")
