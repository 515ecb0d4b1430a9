"""A real server process, and ways to talk to it."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil
import tritonclient.grpc
import tritonclient.http

DESPINA = (sys.executable, "-m", "despina", "serve")
LOOPBACK = ("--http-address=127.0.0.1", "--grpc-address=127.0.0.1")
FREE_PORTS = ("--http-port=0", "--grpc-port=0", "--metrics-port=0")
# So that any test can run with another setting, as with --io-workers in `make test-compiled`.
EXTRA_FLAGS = os.environ.get("DESPINA_TEST_FLAGS", "").split()


def wait_for(condition, what="the condition", seconds=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body[: int(self.headers.get("Inference-Header-Content-Length", len(self.body)))])

    @property
    def error(self):
        return self.json()["error"]

    def data(self, name):
        """An output's JSON data."""
        assert self.status == 200, self.body
        return next(output["data"] for output in self.json()["outputs"] if output["name"] == name)


def request(address, method, path, body=None, headers=None):
    """One HTTP request on a connection of its own. A dict is sent as JSON."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def _is_io_worker(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()[-1:] == ["despina I/O worker"]
    return False


def is_template(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()[2:3] == ["template"]
    return False


def is_janitor(process):
    """Whether it is the shell that removes scratch folders. The server adopts one that starts during a fork."""
    with contextlib.suppress(psutil.Error):
        return process.cmdline()[3:4] == ["despina-janitor"]
    return False


def _is_helper(process):
    """Whether a child of the server is no worker. One that has no command line is ending."""
    with contextlib.suppress(psutil.Error):
        return _is_io_worker(process) or is_template(process) or is_janitor(process) or not process.cmdline()
    return True


class Server:
    def __init__(self, log_file, *flags, command=DESPINA, **popen_arguments):
        self._log_file = log_file
        with log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [*map(str, command), *LOOPBACK, *FREE_PORTS, *EXTRA_FLAGS, *map(str, flags)],
                stdout=log,
                stderr=log,
                **popen_arguments,
            )
        self._clients = contextlib.ExitStack()

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    def wait_for_log(self, pattern):
        return wait_for(lambda: re.search(pattern, self.log), f"{pattern!r} in the log")

    def wait_until_serving(self):
        wait_for(lambda: " serving after " in self.log or self.process.poll() is not None, "the server to start")
        assert self.process.poll() is None, self.log
        addresses = dict(re.findall(r"(HTTP|gRPC|metrics) on ([^\s,]+)", self.log))
        self.http_address, self.grpc_address, self.metrics_address = map(addresses.get, ("HTTP", "gRPC", "metrics"))
        return self

    def workers(self):
        """Those of the models."""
        return [each for each in psutil.Process(self.process.pid).children() if not _is_helper(each)]

    def templates(self):
        return [*filter(is_template, psutil.Process(self.process.pid).children())]

    def io_workers(self):
        return [*filter(_is_io_worker, psutil.Process(self.process.pid).children())]

    def get(self, path):
        return request(self.http_address, "GET", path)

    def post(self, path, body=None, headers=None):
        return request(self.http_address, "POST", path, body, headers)

    def infer(self, model, *inputs, **members):
        """Sends a request as JSON. Each input is (name, datatype, shape, data)."""
        tensors = [dict(zip(("name", "datatype", "shape", "data"), tensor, strict=True)) for tensor in inputs]
        return self.post(f"/v2/models/{model}/infer", {"inputs": tensors, **members})

    def statistics(self, model):
        return self.get(f"/v2/models/{model}/stats").json()["model_stats"][0]

    def metrics(self):
        return request(self.metrics_address, "GET", "/metrics").body.decode()

    def waiting(self, model):
        """How many requests are in the model's queue."""
        return int(re.search(rf'pending_request_count{{.*model="{model}".*}} (\d+)', self.metrics())[1])

    def client(self, protocol):
        """A tritonclient for "http" or "grpc", closed with the server."""
        module = getattr(tritonclient, protocol)
        return self._clients.enter_context(module.InferenceServerClient(getattr(self, f"{protocol}_address")))

    def stop(self):
        self._clients.close()
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.3)
            if "waiting for the open sequences" in self.log:
                self.process.send_signal(signal.SIGTERM)
        try:
            return self.process.wait(15)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            raise AssertionError(f"the server did not stop:\n{self.log}") from None
