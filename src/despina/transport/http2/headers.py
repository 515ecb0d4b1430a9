"""From header blocks to checked request headers (RFC 9113, section 8), at little cost when they repeat."""

import functools
import re
from collections.abc import Mapping

from despina.core.limits import KIB, MAX_HEADER_BYTES
from despina.transport.http2.compression import FIELD_OVERHEAD, Decoder, Field
from despina.transport.http2.frames import ErrorCode, StreamError

# Includes the pseudo-headers. The values of a repeated name are joined by commas.
Headers = Mapping[str, str]

_REQUIRED = frozenset({":method", ":scheme", ":path"})
_PSEUDO = _REQUIRED | {":authority"}
_HOP_BY_HOP = frozenset({"connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade"})
_NAME = re.compile(r"[!-9;-@\[-~]+")  # visible ASCII, without capitals or a colon
_REMEMBERED_BLOCKS = 16
_LARGEST_REMEMBERED = 4 * KIB


class HeaderReader:
    """Reads the header blocks of one connection. A StreamError leaves it in step with the peer."""

    __slots__ = ("_decoder", "_requests")

    def __init__(self) -> None:
        self._decoder = Decoder()
        self._requests: dict[bytes, Headers] = {}  # good for as long as the dynamic table does not change

    def request(self, block: bytes) -> Headers:
        """The headers that open a stream. Streams with the same block share one mapping."""
        headers = self._requests.get(block)
        if headers is not None:
            return headers
        fields, repeatable = self._decode(block)
        headers, size = _checked(fields)
        if repeatable and max(size, len(block)) <= _LARGEST_REMEMBERED:
            if len(self._requests) == _REMEMBERED_BLOCKS:
                self._requests.clear()
            self._requests[block] = headers
        return headers

    def skip(self, block: bytes) -> bool:
        """Reads a block that nobody wants, and tells whether it is fit to be trailers."""
        fields, _ = self._decode(block)
        return not any(name.startswith(":") for name, _ in fields)

    def _decode(self, block: bytes) -> tuple[list[Field], bool]:
        version = self._decoder.version
        fields = self._decoder.decode(block)
        repeatable = self._decoder.version == version
        if not repeatable:
            self._requests.clear()
        return fields, repeatable


def _checked(fields: list[Field]) -> tuple[Headers, int]:
    """The fields as a mapping, and their size as SETTINGS_MAX_HEADER_LIST_SIZE counts it."""
    headers = dict(fields)
    if len(headers) == len(fields):
        size = _check_names(tuple(headers))
    else:
        # Measured before joining: one byte of a block can repeat a whole table entry.
        _check_size(sum(len(name) + len(value) + FIELD_OVERHEAD for name, value in fields))
        size = _check_names(tuple(name for name, _ in fields))
        headers = _join_repeats(fields)
    # Spaces around a value pass, against the RFC: gRPC's clients send them and its servers accept them.
    values = "".join(headers.values())
    size += len(values)
    _check_size(size)
    if "\0" in values or "\r" in values or "\n" in values:
        raise StreamError("a header's value has a NUL or a line break")
    if not headers[":path"] or headers.get("te", "trailers") != "trailers":
        raise StreamError("the path is empty, or te is not 'trailers'")
    return headers, size


@functools.lru_cache(maxsize=64)
def _check_names(names: tuple[str, ...]) -> int:
    """Returns what the names add to the size of the header list."""
    size = sum(map(len, names)) + FIELD_OVERHEAD * len(names)
    _check_size(size)
    pseudo = _PSEUDO.intersection(names)
    if not pseudo >= _REQUIRED:
        raise StreamError("a pseudo-header is missing")
    # If one is unknown, repeated or late, some name with a colon falls among the ordinary ones.
    for name in names[len(pseudo) :]:
        if name in _HOP_BY_HOP or not _NAME.fullmatch(name):
            raise StreamError("a header's name is invalid or out of place")
    return size


def _check_size(size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise StreamError(f"the headers decode to more than {MAX_HEADER_BYTES} bytes", ErrorCode.ENHANCE_YOUR_CALM)


def _join_repeats(fields: list[Field]) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    for name, value in fields:
        values.setdefault(name, []).append(value)
    return {name: ("; " if name == "cookie" else ",").join(repeats) for name, repeats in values.items()}
