"""What `despina explain` prints, who may ask, and what measuring leaves behind."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

from despina.cli.explain import main
from tests.support.gated import Gated
from tests.support.queues import TENSOR, crowd
from tests.support.raw_grpc import connect, raw_call
from tests.support.repositories import python_model
from tests.support.server import request, wait_for
from tests.support.timed import BATCHES
from tests.support.tools import despina
from tests.unit.engine.explain.steps import kinds


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    crowded, *_ = (Gated(repository, name) for name in ("crowded", "idle", "plain", "steady", "fragile"))
    python_model(repository, "broken", BATCHES, "raise ValueError('[bold]\\x1b[2J after 5 \\xb5s of work')")
    crowded.server = server = serve_for_module(repository, "--exit-on-error=false")

    def gets_advice():
        crowd(crowded)
        return "batching" in kinds(server.get("/v2/explain").json()["advice"])

    wait_for(gets_advice, "advice")
    return server


@pytest.fixture
def explain(capsys):
    """Runs the command in this process, which is quicker."""

    def run(*arguments):
        return subprocess.CompletedProcess(arguments, main(arguments), *capsys.readouterr())

    return run


def described(server, name):
    (model,) = server.get(f"/v2/models/{name}/explain").json()["models"]
    return model


def test_plain_text_in_a_pipe(server):
    result = despina("explain", "--url", server.http_address)
    assert result.returncode == 0 and "\x1b" not in result.stdout
    for words in (
        "crowded version 1 (python; 1 on CPU; pid ",
        "goes to waiting in the queue",
        ". crowded: Turn on dynamic batching",
        "\n     dynamic_batching { }\n",
        "ValueError: [bold]",
        "idle",
    ):
        assert words in result.stdout


def test_exit_codes(server, explain):
    url = f"--url=http://{server.http_address}/"
    result = despina("explain", "crowded", url, "--json", "--fail-on-advice")
    assert result.returncode == 3 and "batching" in kinds(json.loads(result.stdout)["advice"])
    result = explain("idle", url, "--fail-on-advice")
    assert (result.returncode, "Send it traffic" in result.stdout) == (0, True)
    assert "no model is loaded" in explain("broken", url).stdout


def test_every_part_of_a_requests_time_is_measured(server):
    model = described(server, "crowded")
    parts = {part["part"]: part["seconds"] for part in model["measured"]["time"]}
    assert all(parts[name] > 0 for name in ("receiving", "queue", "compute", "copies", "sending"))
    assert sum(parts.values()) == pytest.approx(model["measured"]["latency_seconds"]["mean"], rel=0.01)
    (instance,) = model["instances"]
    assert instance["kind"] == "CPU" and instance["pid"] in [worker.pid for worker in server.workers()]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how long threads run")
def test_a_workers_use_of_the_cpu_is_measured(server):
    def cpu():
        assert server.infer("steady", TENSOR).status == 200
        return described(server, "steady")["measured"]["cpu"]

    assert wait_for(cpu, "two readings of the worker's threads")["cores_used"] > 0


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
    assert plain.returncode == 0 and " 5 us of work" in plain.stdout


def test_a_wrong_model_or_address(server, explain):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        closed = f"127.0.0.1:{listener.getsockname()[1]}"
    for model, url, words in (
        ("crouded", server.http_address, "did you mean 'crowded'"),
        ("", server.grpc_address, "needs Despina's HTTP port"),
        ("", server.metrics_address, "needs Despina's HTTP port"),
        ("", closed, "no answer from"),
        ("", f"https://{server.http_address}", "no answer from"),
        ("", "127.0.0.1:port", "cannot use the URL"),
        ("", f"grpc://{server.grpc_address}", "expected HOST:PORT"),
    ):
        result = explain(model, "--url", url, "--json")
        assert result.returncode == 1 and words in result.stderr and words in json.loads(result.stdout)["error"]


def test_failures_and_restarts_are_counted(server, explain):
    assert server.infer("fragile", TENSOR, id="os._exit").status == 500
    wait_for(lambda: described(server, "fragile")["restarts"] == 1)
    printed = explain("fragile", "--url", server.http_address).stdout
    assert "Every request failed" in printed and "restarted 1 time;" in printed and "No advice yet" in printed


def test_a_slow_sender_shows_as_receiving(server):
    def receiving():
        measured = described(server, "plain")["measured"]
        return measured["time"][0]["seconds"] * measured["requests"]

    def pause():
        """Returns how long some other requests have taken."""
        began = time.monotonic()
        for _ in range(10):
            server.get("/v2/health/live")
        return time.monotonic() - began

    body = json.dumps({"inputs": [{"name": "X", "datatype": "INT32", "shape": [1, 1], "data": [0]}]}).encode()
    with connect(server.http_address) as connection:
        connection.sendall(b"POST /v2/models/plain/infer HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n")
        connection.sendall(b"Content-Length: %d\r\n\r\n" % len(body))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        server.get("/v2/health/live")  # the server notes the time after it has sent that
        paused = pause()
        connection.sendall(body)
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
    assert (before := receiving()) >= paused

    with raw_call(server, "plain") as call:
        call.begin()
        paused = pause()
        assert call.finish() == (0, "")
    assert receiving() - before >= paused


def test_access_rules_hold(serve, tmp_path, explain, monkeypatch):
    Gated(tmp_path, "open")
    Gated(tmp_path, "secret", "nonsense")
    restrictions = ("--http-restricted-api=model-config:reader=r", "--http-restricted-api=model-repository:admin=a")
    server = serve(tmp_path, "--api-key=sesame", "--exit-on-error=false", *restrictions)

    url = f"--url={server.http_address}"
    monkeypatch.setenv("DESPINA_API_KEY", "")
    assert "set DESPINA_API_KEY" in explain(url).stderr
    monkeypatch.setenv("DESPINA_API_KEY", "sesame")
    assert "expecting header 'reader'" in explain(url).stderr
    assert "secret" not in (printed := explain(url, "-H", "reader:r").stdout) and "open" in printed
    assert "nonsense" in explain(url, "-H", "reader:r", "-H", "Admin: a").stdout
    for headers, status in (({}, 401), ({"x-api-key": "sesame"}, 403), ({"x-api-key": "sesame", "reader": "r"}, 200)):
        assert [request(server.http_address, "GET", p, None, headers).status for p in ("/ui", "/v2/explain")] == [
            status
        ] * 2
    assert server.post("/ui").status == 405
