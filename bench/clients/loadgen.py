"""Runs loadgen.c, which sends requests that all differ, and checks the answers that it keeps."""

import atexit
import functools
import os
import shutil
import struct
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import hpack
from hpack.huffman_constants import REQUEST_CODES, REQUEST_CODES_LENGTH

from bench.clients.protocols import Post, Transport
from bench.clients.traffic import VariedTraffic
from bench.errors import BenchError
from bench.serving.servers import LOOPBACK

MISSING = "the load generator needs a C compiler as `cc`. On Debian or Ubuntu: apt-get install gcc libc6-dev"
MAX_SECONDS = 120
MAX_COUNT = 1 << 30
# Prime, so that the sample falls on every client.
KEEP_EVERY = 251

_LENGTH = struct.Struct("=I")
_PIECE_HEAD = struct.Struct("=4I")
_HUFFMAN_BITS = [f"{code:0{length}b}" for code, length in zip(REQUEST_CODES, REQUEST_CODES_LENGTH, strict=True)]
_NEVER_INDEXED = b"\x10"
_SAME_IN_EVERY_REQUEST = ("content-type", "te")


class LoadgenRun(NamedTuple):
    """The number of answers that one run of the load generator got, and how long it took."""

    answers: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.answers / self.seconds


class LoadGenerator:
    """Sends traffic to a port on loopback. Each run goes on from the request at which the last one stopped.

    A run raises BenchError if any answer is an error, or if one of those that it samples is wrong.
    """

    def __init__(self, traffic: VariedTraffic, port: int, clients: int) -> None:
        self._traffic, self._port, self._clients = traffic, port, clients
        self._program, self._requests = _compile(), _write_requests(traffic)
        self._sent = 0

    def send_for(self, seconds: float) -> LoadgenRun:
        return self._run(seconds, MAX_COUNT, KEEP_EVERY)

    def send(self, count: int) -> LoadgenRun:
        return self._run(MAX_SECONDS, count, KEEP_EVERY)

    def probe(self) -> LoadgenRun:
        """Sends a request from each client, and at least four, and checks every answer with its headers."""
        return self._run(MAX_SECONDS, max(self._clients, 4), keep_every=1)

    def _run(self, seconds: float, count: int, keep_every: int) -> LoadgenRun:
        """Runs loadgen.c until `seconds` or `count` is reached, and checks one answer in every `keep_every`."""
        transport = self._traffic.protocol.transport
        arguments = (transport.value, self._port, self._clients, seconds, count, self._sent, keep_every)
        with self._requests.open("rb") as requests:
            result = subprocess.run([self._program, *map(str, arguments)], stdin=requests, capture_output=True)
        if result.returncode:
            raise BenchError(f"the load generator failed: {result.stderr.decode().strip() or result.returncode}")
        summary, _, pieces = result.stdout.partition(b"\n")
        for number, answer in _read_answers(pieces, transport, are_all_kept=keep_every == 1).items():
            if answer.error or answer.headers.get("grpc-status", "0") != "0":
                problem = answer.error or "grpc-status is not 0"
                raise BenchError(
                    f"{self._traffic.model_of(number).name}: {problem}: {answer.headers} {answer.body[:500]!r}"
                )
            self._traffic.check_answer(number, answer.headers, answer.body)
        answers, elapsed = summary.split()
        self._sent += int(answers)
        return LoadgenRun(int(answers), float(elapsed))


class _PieceKind(IntEnum):
    """The kind of a record in loadgen.c's output. The values match its enum `Piece`."""

    HEAD = 0
    BODY = 1
    ERROR = 2


@dataclass
class _KeptAnswer:
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    error: str = ""


def _read_answers(pieces: bytes, transport: Transport, are_all_kept: bool) -> dict[int, _KeptAnswer]:
    """Parses the kept answers, by request number. HPACK headers need all earlier ones, so only if all are kept."""
    answers: dict[int, _KeptAnswer] = defaultdict(_KeptAnswer)
    decoders: dict[int, hpack.Decoder] = defaultdict(hpack.Decoder)
    at = 0
    while at < len(pieces):
        client, number, piece, length = _PIECE_HEAD.unpack_from(pieces, at)
        at += _PIECE_HEAD.size + length
        answer, content = answers[number], pieces[at - length : at]
        if piece == _PieceKind.BODY:
            answer.body += content
        elif piece == _PieceKind.ERROR:
            answer.error = content.decode()
        elif transport is Transport.HTTP1:
            status, *lines = content.decode("latin-1").split("\r\n")
            fields = (line.partition(":") for line in lines)
            answer.headers = {":status": status.split()[1]} | {name.lower(): text.strip() for name, _, text in fields}
        elif are_all_kept:
            answer.headers |= {str(name): str(value) for name, value in decoders[client].decode(content)}
    return answers


@functools.cache
def _scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="despina-bench-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@functools.cache
def _compile() -> Path:
    if not shutil.which("cc"):
        raise BenchError(MISSING)
    program = _scratch_folder() / "loadgen"
    command = ["cc", "-O2", str(Path(__file__).with_suffix(".c")), "-o", str(program)]
    compiler = subprocess.run(command, capture_output=True, text=True)
    if compiler.returncode:
        raise BenchError(f"the load generator could not be compiled: {compiler.stderr}")
    return program


@functools.cache
def _write_requests(traffic: VariedTraffic) -> Path:
    """Writes the file that loadgen.c sends from. It lasts until this process ends."""
    with tempfile.NamedTemporaryFile(dir=_scratch_folder(), delete=False) as file:
        for part in _file_parts(traffic):
            file.write(_LENGTH.pack(len(part)) + part)
        # Now, or the kernel would write it out during some later load.
        file.flush()
        os.fsync(file)
    return Path(file.name)


def _file_parts(traffic: VariedTraffic) -> Iterator[bytes]:
    """Yields how a connection's first request starts, how its later ones do, then each request's headers and body."""
    over_http1 = traffic.protocol.transport is Transport.HTTP1
    yield from [b"", b""] if over_http1 else _http2_head_prefixes(traffic.post(0))
    for number in range(traffic.model.distinct_requests):
        post = traffic.post(number)
        yield _http1_head(post) if over_http1 else _http2_fields(post.headers)
        yield post.body


def _http1_head(post: Post) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in post.headers.items())
    return f"POST {post.path} HTTP/1.1\r\nhost: {LOOPBACK}\r\n{lines}content-length: {len(post.body)}\r\n\r\n".encode()


def _http2_head_prefixes(post: Post) -> list[bytes]:
    """Encodes the constant headers twice: as additions to the HPACK table, and as references to it."""
    fields = {":method": "POST", ":scheme": "http", ":path": post.path, ":authority": LOOPBACK}
    fields |= {name: value for name, value in post.headers.items() if name in _SAME_IN_EVERY_REQUEST}
    encoder = hpack.Encoder()
    return [encoder.encode(fields.items()), encoder.encode(fields.items())]


def _http2_fields(headers: Mapping[str, str]) -> bytes:
    """Encodes the varying headers as literals that leave the HPACK table alone, so any connection can send them."""
    own = (item for item in headers.items() if item[0] not in _SAME_IN_EVERY_REQUEST)
    return b"".join(_NEVER_INDEXED + _huffman_string(name) + _huffman_string(value) for name, value in own)


@functools.lru_cache(64)
def _huffman_string(text: str) -> bytes:
    """Encodes an HPACK string of under 127 bytes. The `hpack` library would take minutes over a run's requests."""
    bits = text.translate(_HUFFMAN_BITS)
    length = (len(bits) + 7) // 8
    assert length < 127, text
    return bytes([0x80 | length]) + int(bits.ljust(8 * length, "1"), 2).to_bytes(length)
