"""What clients of a real server see of overload. When a request is refused is tested on a fake clock."""

import contextlib
import http.client

import grpc
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support.gated import Gated, serve_gated
from tests.support.queues import TENSOR, pipeline, standing_queue
from tests.support.raw_grpc import connect, raw_call
from tests.support.repositories import FOREVER
from tests.support.server import wait_for
from tests.support.timed import parameter

SCHEDULERS = {
    "plain": "",
    "dynamic": "dynamic_batching {}",
    "direct": f"sequence_batching {{ {FOREVER} }}",
    "oldest": f"sequence_batching {{ {FOREVER} oldest {{ max_candidate_sequences: 4 }} }}",
}
RESOURCE = 'instance_group { rate_limiter { resources { name: "R" count: 1 } } }'
NO_WAIT = parameter("max_queue_seconds", 0.000001)  # any queue is longer
WHOLE = {"sequence_start": True, "sequence_end": True}


@pytest.fixture(scope="module")
def models(serve_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    pipeline(repository, "impatient", "echo", "step", NO_WAIT)
    configs = SCHEDULERS | {
        "step": "",
        "holder": RESOURCE,
        "limited": RESOURCE + parameter("max_queue_seconds", 0.01),
    }
    flags = "--rate-limit=execution_count", "--max-pending-bytes=1048576"
    _, *gated = serve_gated(serve_for_module, repository, *flags, **configs)
    return dict(zip(configs, gated, strict=True))


def grpc_inputs():
    return [tritonclient.grpc.InferInput("X", [1, 1], "INT32").set_data_from_numpy(np.zeros((1, 1), np.int32))]


def test_under_a_standing_queue_a_request_that_would_wait_too_long_is_refused_before_any_step(models):
    server = models["step"].server
    with standing_queue(models["step"]):
        reply = server.infer("impatient", TENSOR)
        assert reply.status == 503 and "step 2" in reply.error and "would wait" in reply.error
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*cannot answer in time: this request would"):
            server.client("grpc").infer("impatient", grpc_inputs())
    assert server.statistics("echo")["inference_count"] == 0


def test_under_a_standing_queue_a_grpc_call_that_would_miss_its_deadline_is_refused_at_once(models):
    with standing_queue(models["step"]), raw_call(models["step"].server, "step", {"grpc-timeout": "1n"}) as call:
        status, message = call.finish()
    assert status == grpc.StatusCode.UNAVAILABLE.value[0] and "cannot answer in time: this request needs" in message


def test_with_the_budget_full_a_hopeless_request_is_refused_without_being_read(models):
    address = models["step"].server.http_address
    head = b"POST /v2/models/impatient/infer HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n"
    head += b"Content-Length: 600000\r\n\r\n"
    with standing_queue(models["step"]), connect(address) as first, connect(address) as second:
        first.sendall(head)
        assert first.recv(100).startswith(b"HTTP/1.1 100")
        second.sendall(head)
        with contextlib.closing(http.client.HTTPResponse(second)) as reply:
            reply.begin()
            assert (reply.status, b"would wait" in reply.read()) == (503, True)


def test_a_request_that_is_dropped_at_the_limit_is_told_when_to_try_again(models):
    holder, model = models["holder"], models["limited"]
    held = holder.run("hold")
    reply = model.call("late")
    holder.release("hold")
    assert (reply.status, held.result().status) == (503, 200)
    assert int(reply.headers["Retry-After"]) >= 1 and "max_queue_seconds allows no more" in reply.error
    wait_for(lambda: model.call("next").status == 200)
    assert model.batches() == [["next"]]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_request_whose_deadline_passes_behind_a_stuck_one_never_runs(models, name):
    model, client = models[name], models[name].server.client("grpc")
    assert client.is_server_live()  # so that no time goes to connecting
    held = model.run("hold", sequence_id=1, **WHOLE)
    with pytest.raises(InferenceServerException, match=r"deadline|Deadline"):
        client.infer(name, grpc_inputs(), sequence_id=2, sequence_start=True, client_timeout=0.02)
    assert client.is_server_live()  # so the server has read that call
    wait_for(lambda: model.server.waiting(name) == 0)
    model.release("hold")
    assert (held.result().status, model.call("next", sequence_id=3, **WHOLE).status) == (200, 200)
    assert model.batches() == [["hold"], ["next"]]


def test_a_wrong_limit_fails_the_model_and_a_misspelt_one_is_pointed_out(serve, tmp_path):
    Gated(tmp_path, "wrong", parameter("max_queue_seconds", "500ms"))
    Gated(tmp_path, "misspelt", parameter("max_queue_second", 1))
    log = serve(tmp_path, "--exit-on-error=false").log
    assert "the parameter max_queue_seconds is '500ms'; expected seconds" in log
    assert "did you mean 'max_queue_seconds'?" in log
