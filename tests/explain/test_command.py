"""What `despina explain` prints, who may ask, and what measuring leaves behind."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.grpc

from despina import Server
from tests.explain import stage
from tests.support.server import request, wait_for
from tests.support.tools import despina


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    stage.sleeper(repository, "patient", 0, "dynamic_batching { max_queue_delay_microseconds: 40000 }")
    for name in ("idle", "wide", "fragile"):
        stage.sleeper(repository, name, 0)
    stage.sleeper(repository, "broken", 0)
    (repository / "broken/1/model.py").write_text("raise ValueError('[bold]\\x1b[2J')")
    server = serve_for_module(repository, "--exit-on-error=false")
    stage.send(server, "patient")
    return server


def test_plain_text_in_a_pipe(server):
    result = despina("explain", "--url", server.http_address)
    assert result.returncode == 0 and "\x1b" not in result.stdout
    for words in (
        "patient version 1 (python; 1 on CPU; pid ",
        "goes to waiting in the queue",
        "100% waited out the delay",
        "1. patient: Remove the queue delay",
        "\n     dynamic_batching { max_queue_delay_microseconds: 0 }\n",
        "ValueError: [bold]",
        "idle",
    ):
        assert words in result.stdout


def test_exit_codes(server):
    url = f"--url=http://{server.http_address}/"
    assert despina("explain", "patient", url, "--fail-on-advice").returncode == 3
    result = despina("explain", "idle", url, "--fail-on-advice")
    assert (result.returncode, "Send it traffic" in result.stdout) == (0, True)
    assert "no model is loaded" in despina("explain", "broken", url).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
def test_output_that_is_full_closed_or_only_ascii(server):
    command = [sys.executable, "-m", "despina", "explain", "--url", server.http_address, "--json"]
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full, open(writer, "w") as closed:
        ended = [subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True) for out in (full, closed)]
    assert [(each.returncode, each.stderr) for each in ended] == [
        (1, "despina: cannot write the output: No space left on device\n"),
        (1, ""),
    ]
    plain = despina(*command[3:-1], env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert plain.returncode == 0 and " us " in plain.stdout


def test_a_wrong_model_or_address(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        closed = f"127.0.0.1:{listener.getsockname()[1]}"
    for model, url, words in (
        ("patiemt", server.http_address, "did you mean 'patient'"),
        ("", server.grpc_address, "needs Despina's HTTP port"),
        ("", server.metrics_address, "needs Despina's HTTP port"),
        ("", closed, "no answer from"),
        ("", f"https://{server.http_address}", "no answer from"),
        ("", "127.0.0.1:port", "cannot use the URL"),
        ("", f"grpc://{server.grpc_address}", "expected HOST:PORT"),
    ):
        result = despina("explain", model, "--url", url, "--json")
        assert result.returncode == 1 and words in result.stderr and words in json.loads(result.stdout)["error"]


def test_failures_and_restarts_are_counted(server):
    assert server.infer("fragile", ("X", "FP32", [1, 1], [0]), id="crash").status == 500
    wait_for(lambda: server.get("/v2/models/fragile/explain").json()["models"][0]["restarts"] == 1)
    printed = despina("explain", "fragile", "--url", server.http_address).stdout
    assert "Every request failed" in printed and "restarted 1 time;" in printed and "No advice yet" in printed


def test_a_slow_sender_shows_as_receiving(server):
    def receiving():
        (model,) = server.get("/v2/models/wide/explain").json()["models"]
        return model["measured"]["time"][0]["seconds"] * model["measured"]["requests"]

    body = json.dumps({"inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [0]}]}).encode()
    host, port = server.http_address.split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(b"POST /v2/models/wide/infer HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n")
        connection.sendall(b"Content-Length: %d\r\n\r\n" % len(body))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        stage.send(server, "patient", each=2)  # which takes 80 ms at least
        connection.sendall(body)
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
    assert (before := receiving()) >= 0.08

    tensor = tritonclient.grpc.InferInput("X", [1, 5_000_000], "FP32")
    server.client("grpc").infer("wide", [tensor.set_data_from_numpy(np.zeros((1, 5_000_000), np.float32))])
    assert receiving() - before > 0.001  # no machine takes in 20 MB sooner


def test_access_rules_hold(serve, tmp_path):
    stage.sleeper(tmp_path, "open", 0)
    stage.sleeper(tmp_path, "secret", 0, "nonsense")
    restrictions = ("--http-restricted-api=model-config:reader=r", "--http-restricted-api=model-repository:admin=a")
    server = serve(tmp_path, "--api-key=sesame", "--exit-on-error=false", *restrictions)

    def explain(*flags, key="sesame"):
        return despina("explain", "--url", server.http_address, *flags, env=os.environ | {"DESPINA_API_KEY": key})

    assert "set DESPINA_API_KEY" in explain(key="").stderr
    assert "expecting header 'reader'" in explain().stderr
    assert "secret" not in (printed := explain("-H", "reader:r").stdout) and "open" in printed
    assert "nonsense" in explain("-H", "reader:r", "-H", "Admin: a").stdout
    for headers, status in (({}, 401), ({"x-api-key": "sesame"}, 403), ({"x-api-key": "sesame", "reader": "r"}, 200)):
        assert [request(server.http_address, "GET", p, None, headers).status for p in ("/ui", "/v2/explain")] == [
            status
        ] * 2
    assert server.post("/ui").status == 405


def test_the_recorder_sleeps_between_requests_and_misses_none(tmp_path):
    stage.sleeper(tmp_path, "m", 0)
    with Server(model_repository=tmp_path) as server:
        host = server._host
        for requests in (1, 2):
            assert host.engine.recorder.sleeps
            server.model("m").predict({"X": [[0]]})
            wait_for(lambda: host.engine.recorder.sleeps, "the recorder to sleep")
            slices = host.run(host.engine.recorder.slices, host.engine.catalog.find("m", ""))
            assert [each.sums["requests"] for each in slices] == [1] * requests
