"""Starts the real Triton, and reduces either server's replies to values that compare with `==`.

An error is reduced to its status, since the text is each server's own.
"""

import contextlib
import gzip
import json
import os
import signal
import subprocess
import zlib

import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.installing import CHECKOUT
from tests.support.server import free_ports, request, wait_for

LAUNCHERS = CHECKOUT / "scripts" / "peers"
HEADER_LENGTH = "Inference-Header-Content-Length"
DECOMPRESS = {None: bytes, "gzip": gzip.decompress, "deflate": zlib.decompress}


def launcher(peer):
    """The script that runs `peer`. Skips the test if it is not installed."""
    if subprocess.run([LAUNCHERS / peer, "--is-installed"]).returncode:
        pytest.skip(f"{peer} is not installed: scripts/peers/{peer} --install")
    return LAUNCHERS / peer


class Triton:
    """A running Triton. It keeps its ports when it is started again."""

    def __init__(self, repository, log_file, flags):
        ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
        self.addresses = [f"127.0.0.1:{port}" for port in ports.values()]
        self._command = [launcher("tritonserver"), f"--model-repository={repository}", *flags]
        self._command += [f"--{service}-port={port}" for service, port in ports.items()]
        # By default each instance takes 64 MB of /dev/shm, which is all that a container has.
        self._command.append("--backend-config=python,shm-default-byte-size=1048576")
        self._log_file = log_file

    @property
    def has_crashed(self):
        """Whether it has reported a fatal signal, after which it may exit or hang."""
        return any(b"Signal (%d) received" % each in self._log_file.read_bytes() for each in _FATAL_SIGNALS)

    def start(self):
        with self._log_file.open("wb") as log:
            self._process = process = subprocess.Popen(self._command, stdout=log, stderr=log, start_new_session=True)
        wait_for(lambda: b"Started Metrics" in self._log_file.read_bytes() or process.poll() is not None, "Triton", 200)
        assert process.poll() is None, self._log_file.read_text(errors="replace")

    def stop(self):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self.has_crashed else 40)
        # Its Python stubs outlive it when it crashes.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


_FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGABRT)
_running = []


def restart_crashed_tritons():
    """Starts again each Triton that has crashed, and returns whether there was one."""
    crashed = [each for each in _running if each.has_crashed]
    for peer in crashed:
        peer.stop()
        peer.start()
    return bool(crashed)


@contextlib.contextmanager
def triton(repository, log_file, *flags):
    """Yields the HTTP, gRPC and metrics addresses."""
    _running.append(peer := Triton(repository, log_file, flags))
    try:
        peer.start()
        yield peer.addresses
    finally:
        _running.remove(peer)
        peer.stop()


@contextlib.contextmanager
def both(serve, repository, log_file, *flags, our_flags=()):
    """Yields a client of Despina, and then one of Triton."""
    launcher("tritonserver")
    server = serve(repository, *flags, *our_flags, wait=False)
    with triton(repository, log_file, *flags) as theirs, contextlib.ExitStack() as stack:
        server.wait_until_serving()
        ours = server.http_address, server.grpc_address, server.metrics_address
        yield [stack.enter_context(contextlib.closing(Client(*addresses))) for addresses in (ours, theirs)]


def int_request(model, value, id="", shape=(1,), **parameters):
    """A gRPC request whose only input is the INT32 X."""
    message = service_pb2.ModelInferRequest(model_name=model, id=id)
    message.inputs.add(name="X", datatype="INT32", shape=shape).contents.int_contents.append(value)
    for name, setting in parameters.items():
        kind = {bool: "bool_param", int: "int64_param", str: "string_param"}[type(setting)]
        setattr(message.parameters[name], kind, setting)
    return message


class Client:
    """What a case is given. It speaks the bare protocols, so that it can send what tritonclient would not."""

    def __init__(self, http_address, grpc_address, metrics_address):
        self.http_address, self._metrics_address = http_address, metrics_address
        self.grpc_address = grpc_address
        self._channel = grpc.insecure_channel(grpc_address, [("grpc.max_receive_message_length", -1)])
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def close(self):
        self._channel.close()

    def http(self, method, path, body=None, headers=None):
        """The status, if that is all there is to compare. Otherwise the JSON, with any framing under "framing"."""
        reply = request(self.http_address, method, path, body, headers)
        if not reply.body or reply.status != 200:
            assert not reply.body or reply.error
            return reply.status
        encoding = reply.headers["Content-Encoding"]
        body = DECOMPRESS[encoding](reply.body)
        length = int(reply.headers.get(HEADER_LENGTH, len(body)))
        document = json.loads(body[:length])
        framing = {"type": reply.headers["Content-Type"], "encoding": encoding, "binary": body[length:]}
        if framing != {"type": "application/json", "encoding": None, "binary": b""}:
            document["framing"] = framing
        return document

    def get(self, path):
        return self.http("GET", path)

    def post_infer(self, model, body, headers=None):
        """`model` may be NAME/versions/N."""
        return self.http("POST", f"/v2/models/{model}/infer", body, headers)

    def rpc(self, method, compression=None, **fields):
        """The name of the status, or the response as a dict with raw contents as bytes."""
        message = getattr(service_pb2, f"{method}Request")(**fields)
        try:
            response = getattr(self.stub, method)(message, timeout=30, compression=compression)
        except grpc.RpcError as error:
            assert error.details()
            return error.code().name
        document = MessageToDict(response, preserving_proto_field_name=True)
        if "raw_output_contents" in document:
            document["raw_output_contents"] = list(response.raw_output_contents)
        return document

    def metrics(self):
        return request(self._metrics_address, "GET", "/metrics").body.decode()
