"""A server that answers wrongly, or with errors, must get no figure."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from bench import h2load, servers
from bench.errors import BenchError
from bench.figures import Figure
from bench.loads import Replay, TritonClient, expecting_successes
from bench.models import CHAIN, HOPS, IMAGE, MLP, TINY, TOKENS
from bench.process import serving
from bench.protocols import GRPC, HTTP_BINARY, HTTP_JSON, SSE

LOADS = [Replay(HTTP_JSON, 2), Replay(HTTP_BINARY, 2), Replay(GRPC, 2), TritonClient("http"), TritonClient("grpc")]


@pytest.fixture(scope="module", params=servers.SERVERS)
def server(request):
    if not shutil.which("h2load"):
        pytest.skip(h2load.MISSING)
    if request.param == "triton" and subprocess.run([servers.PEERS / "tritonserver", "--is-installed"]).returncode:
        pytest.skip("Triton is not installed: run scripts/peers/tritonserver --install")
    with serving(servers.SERVERS[request.param](), [TINY, TOKENS]) as running:
        yield running


@pytest.mark.parametrize("model", [TINY, IMAGE, MLP, HOPS, CHAIN], ids=lambda model: model.name)
def test_only_the_right_answer_passes(model):
    one_value_off = model.expected.copy()
    one_value_off.flat[-1] += 1

    model.check_answer(model.expected.copy())
    for wrong in (one_value_off, model.expected[np.newaxis], model.expected.astype(np.float64), None):
        with pytest.raises(BenchError, match="wrong answer"):
            model.check_answer(wrong)


@pytest.mark.parametrize("load", LOADS, ids=repr)
def test_a_load_has_figures_only_if_the_answer_is_right(server, load):
    assert Figure.CPU in load.run(server, TINY, seconds=0.2)
    with pytest.raises(BenchError, match="wrong answer"):
        load.run(server, replace(TINY, expected=TINY.input), seconds=0.2)


def test_a_stream_must_have_every_token_in_order(server):
    answer = SSE.answer(server, SSE.encode(server, TOKENS))

    TOKENS.check_answer(answer)
    for wrong in (answer[:-1], answer[::-1]):
        with pytest.raises(BenchError, match="wrong answer"):
            TOKENS.check_answer(wrong)


def test_statistics_expose_grpc_errors_that_h2load_counts_as_successes(server):
    wrong_shape = GRPC.encode(server, replace(TINY, input=TINY.input[:, :3]))

    with pytest.raises(BenchError, match="statistics count 0 successes"), expecting_successes(server, TINY, 5):
        h2load.send(wrong_shape, clients=1, count=5, timeout_s=30)


def test_the_length_of_the_bodies_exposes_them_too(server):
    right, wrong_shape = GRPC.encode(server, TINY), GRPC.encode(server, replace(TINY, input=TINY.input[:, :3]))
    reply_bytes = len(GRPC.reply(server, right))

    assert h2load.send(right, clients=1, count=5, timeout_s=30, reply_bytes=reply_bytes) > 0
    with pytest.raises(BenchError, match="did not receive 5 bodies"):
        h2load.send(wrong_shape, clients=1, count=5, timeout_s=30, reply_bytes=reply_bytes)
