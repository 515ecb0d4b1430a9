"""Both front ends from their bytes inwards, with no socket, before an engine that only echoes."""

import itertools
import json
import math
import re
from types import SimpleNamespace
from typing import NamedTuple

from despina.core.budgets.pending_requests import RequestBudget
from despina.core.errors import invalid
from despina.core.limits import MIB
from despina.core.requests import ResponseHeader
from despina.core.tensors import unpack_strings
from despina.engine.inference.access import Authenticator
from despina.engine.inference.access_rules import PortAccess
from despina.engine.models.model import LoadedModel
from despina.frontends.grpc import service as grpc_service
from despina.frontends.http import routes
from despina.transport.http1.connection import HttpConnection
from despina.transport.listener import ConnectionSet
from tests.fuzz.harness import turns
from tests.unit.transport import http2_peer
from tests.unit.transport.grpc_echo import lazy_memory

_AUTHENTICATOR = Authenticator("", PortAccess())
_MOST_TURNS = 50
_GRPC_INFER = http2_peer.block(
    [
        (":method", "POST"),
        (":scheme", "http"),
        (":path", "/inference.GRPCInferenceService/ModelInfer"),
        ("content-type", "application/grpc"),
    ]
)
_HEADER_FIELDS = ("model_name", "model_version", "outputs", "class_counts", "regions")
_PARAMETER_FIELDS = ("priority", "timeout_us", "correlation_id", "flags", "wants_empty_final")


class Seen(NamedTuple):
    """A request as the engine got it."""

    id: str
    inputs: list  # each with its name, datatype and shape
    buffers: list
    terms: dict

    def __eq__(self, other):
        """Compares by text, since 1, 1.0 and True are different parameters, and NaN is the same one."""
        return repr(self) == repr(other)


class _Model(LoadedModel):
    def __init__(self, signature):
        if signature:
            self.signature = signature


class EchoEngine:
    """Each input comes back as the output of its name."""

    shared_memory = on_demand = None
    allocate = staticmethod(lazy_memory)
    count_late_sending = staticmethod(lambda *arguments: None)
    tracer = SimpleNamespace(continues_traces=False)

    def __init__(self, signature=None):
        self.seen = None
        self.budget = RequestBudget(1 << 40)
        self._model = _Model(signature)

    def find(self, *arguments):
        return self._model

    def infer(self, request):
        header, buffers = request.header, [bytes(buffer) for buffer in request.buffers]
        inputs = [(name, datatype.name, list(shape)) for name, datatype, shape in header.inputs]
        terms = {field: getattr(header, field) for field in _HEADER_FIELDS}
        terms |= {field: getattr(request.parameters, field) for field in _PARAMETER_FIELDS}
        terms["parameters"] = request.parameters.for_model
        self.seen = Seen(request.id.decode(), inputs, buffers, terms)
        if header.regions or not all(map(_has_its_size, header.inputs, buffers)):
            request.fail(invalid("this cannot be echoed"))
        else:
            request.succeed(ResponseHeader("m", "1", header.inputs, request.parameters.for_model), buffers)


def _has_its_size(spec, buffer):
    if spec.datatype.size:
        return len(buffer) == math.prod(spec.shape) * spec.datatype.size
    try:
        unpack_strings(buffer, spec)
    except Exception:
        return False
    return True


class Response(NamedTuple):
    status: int
    head: bytes
    body: bytes

    def parts(self):
        """Its JSON, and the binary tensors after it."""
        length = re.search(rb"Inference-Header-Content-Length: (\d+)", self.head)
        at = int(length[1]) if length else len(self.body)
        return json.loads(self.body[:at].decode(errors="surrogateescape")), self.body[at:]


class Http1Wire:
    """The transport of one connection, and the client at its other end."""

    def __init__(self, service):
        self.written = bytearray()
        self.ended = False
        self._reading = True
        self._connection = HttpConnection(service, ConnectionSet())
        self._connection.connection_made(self)

    async def send(self, *pieces):
        for piece in pieces:
            while piece:
                if not self._reading:
                    await self.settle()
                    assert self._reading, "the server reads no more, and has nothing left to answer"
                buffer = self._connection.get_buffer(-1)
                size = min(len(buffer), len(piece))
                buffer[:size], piece = piece[:size], piece[size:]
                self._connection.buffer_updated(size)

    async def settle(self):
        before = None
        while before != len(self.written):
            before = len(self.written)
            await turns()

    def take_responses(self):
        found, rest = [], bytes(self.written)
        self.written.clear()
        while rest:
            head, _, rest = rest.partition(b"\r\n\r\n")
            size = int(length[1]) if (length := re.search(rb"\nContent-Length: (\d+)", head)) else 0
            assert head.startswith(b"HTTP/1.1 ") and size <= len(rest)
            found.append(Response(int(head[9:12]), head, rest[:size]))
            rest = rest[size:]
        return found

    def hang_up(self):
        self._connection.connection_lost(None)

    def write(self, data):
        assert not self.ended
        self.written += data

    def writelines(self, parts):
        self.write(b"".join(parts))

    def close(self):
        self.ended = True

    write_eof = abort = close

    def can_write_eof(self):
        return True

    def get_write_buffer_size(self):
        return 0

    def get_extra_info(self, name, default=None):
        return default

    def is_closing(self):
        return False

    def pause_reading(self):
        self._reading = False

    def resume_reading(self):
        self._reading = True


class HttpClient:
    """Has a server of its own, which remembers only this client's requests."""

    def __init__(self, signature=None):
        self._engine = EchoEngine(signature)
        self._wire = Http1Wire(routes.kserve_service(self._engine, _AUTHENTICATOR, 8 * MIB))

    async def post(self, route, body, headers=b""):
        """What the engine saw, if anything, and the response."""
        self._engine.seen = None
        head = b"POST /v2/models/m/%b HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n" % (route, headers, len(body))
        await self._wire.send(head + body)
        await _until(lambda: self._wire.written)
        (response,) = self._wire.take_responses()
        return self._engine.seen, response

    async def infer(self, text, binary=None, headers=b""):
        if binary is not None:
            headers += b"Inference-Header-Content-Length: %d\r\n" % len(text)
        return await self.post(b"infer", text + (binary or b""), headers)


class GrpcClient:
    """Has a server of its own, which remembers only this client's requests."""

    def __init__(self):
        self._engine = EchoEngine()
        service = grpc_service.kserve_service(self._engine, _AUTHENTICATOR, 8 * MIB, False)
        opening = http2_peer.OPENING + http2_peer.WIDE_OPEN
        self._peer = http2_peer.Peer(SimpleNamespace(service=service), step=1 << 16, opening=opening)
        self._streams = itertools.count(1, 2)

    async def infer(self, message):
        """What the engine saw, if anything, the status, and the response's message."""
        peer, stream, f = self._peer, next(self._streams), http2_peer.f
        self._engine.seen = None
        peer.frames.clear()
        peer.send(
            http2_peer.frame(f.HEADERS, f.END_HEADERS, stream, _GRPC_INFER),
            http2_peer.data(stream, http2_peer.message(message), end=True),
        )
        await _until(lambda: peer.read() or any(each.flags & f.END_STREAM for each in peer.of(f.HEADERS, stream)))
        return self._engine.seen, peer.status(stream), peer.body(stream)[5:]


async def _until(condition):
    for _ in range(_MOST_TURNS):
        if condition():
            return
        await turns(1)
    raise AssertionError("the request was never answered")
