"""PyTriton's `RemoteTriton.bind`, which uploads a proxy model that calls a function in the binding program."""

import contextlib
import os
import queue
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc

from tests.compat.harness import launcher
from tests.support.array_calls import infer
from tests.support.server import wait_for

PROGRAM = Path(__file__).with_name("pytriton_program.py")
EXPLICIT = "--model-control-mode=explicit"


@pytest.fixture(scope="module")
def peer():
    """The variables that the Triton peer runs with. They lead to its Python, which has PyTriton."""
    lines = subprocess.check_output([launcher("tritonserver"), "--print-command"], text=True).splitlines()
    return dict(line.split("=", 1) for line in lines if "=" in line)


@pytest.fixture(scope="module")
def with_pyzmq(peer, tmp_path_factory):
    """The server's variables. The proxy model imports pyzmq, which the peer lends it."""
    folder = tmp_path_factory.mktemp("pyzmq")
    for package in Path(peer["PYTHONPATH"].split(os.pathsep)[0]).glob("*zmq*"):
        (folder / package.name).symlink_to(package)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@contextlib.contextmanager
def binding(peer, url, log_file):
    # A short path, since it holds Unix sockets.
    with tempfile.TemporaryDirectory() as folder, log_file.open("wb") as log:
        command = ["python", PROGRAM, url, f"{folder}/workspace"]
        with subprocess.Popen(command, env=os.environ | peer, stdin=subprocess.PIPE, stdout=log, stderr=log) as program:
            try:
                wait_for(lambda: "bound\n" in log_file.read_text() or program.poll() is not None, "bind", 120)
                yield program
                program.stdin.close()
                program.wait(60)
            finally:
                program.kill()
                print(log_file.read_text(), file=sys.stderr)


def test_bound_functions_are_served_until_their_program_ends(serve, peer, with_pyzmq, tmp_path, protocol):
    (tmp_path / "models").mkdir()
    server = serve(tmp_path / "models", EXPLICIT, "--allow-model-upload=true", env=with_pyzmq)
    rows = np.float32([[1, 2, 3], [4, 5, 6]])
    with binding(peer, f"{protocol}://{getattr(server, f'{protocol}_address')}", tmp_path / "log") as program:
        assert program.poll() is None
        assert infer(server, "double", {"X": rows}, protocol)["Y"].tolist() == (rows * 2).tolist()

        client, results = server.client("grpc"), queue.Queue()
        client.start_stream(lambda result, error: results.put(error or result.as_numpy("Y").tolist()))
        client.async_stream_infer(
            "count", [tritonclient.grpc.InferInput("X", [2, 3], "FP32").set_data_from_numpy(rows)]
        )
        assert [results.get(timeout=60) for _ in range(3)] == [(rows + step).tolist() for step in range(3)]
        client.stop_stream()
    assert program.returncode == 0
    assert server.get("/v2/models/double/ready").status != 200


def test_without_uploads_the_program_is_told_the_flag(serve, peer, tmp_path):
    (tmp_path / "models").mkdir()
    server = serve(tmp_path / "models", EXPLICIT)
    with binding(peer, server.http_address, tmp_path / "log") as program:
        assert program.poll()
    assert "--allow-model-upload" in (tmp_path / "log").read_text()
