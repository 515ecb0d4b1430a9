import contextlib
import signal

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpcclient

from tests.support.gated import serve_gated
from tests.support.repositories import python_model
from tests.support.server import wait_for


def says_not_ready(server):
    with contextlib.suppress(ConnectionError):  # a connection that has sent nothing yet is closed as idle
        return server.get("/v2/health/ready").status == 400


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_running_and_waiting_requests_then_finalizes(serve, tmp_path, number):
    server, model = serve_gated(serve, tmp_path, m="")
    replies = [model.run("hold"), model.enqueue("a")]
    over_grpc = []
    tensor = grpcclient.InferInput("X", [1, 1], "INT32").set_data_from_numpy(np.zeros((1, 1), np.int32))
    server.client("grpc").async_infer("m", [tensor], lambda result, error: over_grpc.append(error))
    wait_for(lambda: server.waiting("m") == 2)
    workers = server.workers()

    # As systemd does, to every process at once.
    for process in (server.process, *workers):
        process.send_signal(number)
    wait_for(lambda: says_not_ready(server))
    assert not (model.folder / "finalized").exists()
    model.release("hold")

    assert [reply.result().status for reply in replies] == [200, 200]
    assert wait_for(lambda: over_grpc) == [None]
    assert server.process.wait(30) == 0
    assert (model.folder / "finalized").exists()
    assert not any(worker.is_running() for worker in workers)


def test_draining_does_not_wait_out_a_queue_delay(serve, tmp_path):
    server, model = serve_gated(serve, tmp_path, m="dynamic_batching { max_queue_delay_microseconds: 3600000000 }")
    reply = model.enqueue("a")
    assert server.stop() == 0
    assert reply.result().status == 200


@pytest.mark.parametrize("ending", ["timeout", "second signal"])
def test_a_hung_model_does_not_keep_the_server_and_its_requests_get_an_error(serve, tmp_path, ending):
    server, model = serve_gated(serve, tmp_path, f"--exit-timeout-secs={1 if ending == 'timeout' else 3600}", m="")
    replies = [model.run("hang"), model.enqueue("a")]
    (worker,) = server.workers()
    server.process.terminate()
    if ending == "second signal":
        server.wait_for_log("signal again")
        server.process.terminate()
    assert server.process.wait(30) == 0
    assert [reply.result().status for reply in replies] == [503, 503]
    assert not worker.is_running()


def test_a_signal_during_start_up_ends_the_server_and_its_workers(serve, tmp_path):
    source = "print('loading slowly'); time.sleep(3600)"
    python_model(tmp_path, "m", 'input [{ name: "X" data_type: TYPE_INT32 dims: [1] }]', source)
    server = serve(tmp_path, wait=False)
    server.wait_for_log("loading slowly")
    (worker,) = server.workers()
    assert server.stop() == 0
    assert not worker.is_running()


def test_an_idle_server_does_not_wake(serve, tmp_path):
    server, model = serve_gated(serve, tmp_path, m="dynamic_batching { max_queue_delay_microseconds: 100 }")
    assert model.call("a").status == 200
    processes = [psutil.Process(server.process.pid), *server.workers()]
    readings = []

    def still_for_a_while():
        readings.append([process.num_ctx_switches() for process in processes])
        return len(readings) > 100 and readings[-100] == readings[-1]

    assert wait_for(still_for_a_while, "the processes to sleep", seconds=20)
