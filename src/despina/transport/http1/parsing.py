"""The syntax of HTTP/1.1 requests.

A head's fields are split here, strictly, since the callbacks of httptools take a fifth of a small request's time.
httptools still validates each request line, and every head that is wrong or in any way unusual. It can refuse, but
never decides where a request ends: two parsers that could disagree on that are how requests get smuggled.
"""

import re
from typing import Any, Final
from urllib.parse import urlsplit

import httptools

from despina.core.compilation import mypyc_attr
from despina.core.errors import quote
from despina.core.limits import MAX_BODY_CHUNKS, MAX_HEADER_BYTES
from despina.core.memo import Memo

BLANK_LINE: Final = b"\r\n\r\n"

_CHUNK_FRAMING_BYTES: Final = 16
_CONTROLS_TO_NUL: Final = bytes(
    0 if (byte < 32 and byte not in b"\t\r\n") or byte == 127 else byte for byte in range(256)
)
_TOKEN: Final = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_UNUSUAL_NAMES: Final = frozenset({"transfer-encoding", "upgrade", "proxy-connection"})
_LONGEST_PLAIN_LENGTH: Final = 18  # digits
_RequestParser: Final[Any] = httptools.HttpRequestParser


class HttpError(Exception):
    """A fault at the level of HTTP, such as bad syntax or a body over the limit, with the status to answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message


@mypyc_attr(acyclic=True)
class RequestHead:
    """A parsed request line and header section."""

    __slots__ = (
        "content_length",
        "expects_continue",
        "headers",
        "is_http10",
        "keep_alive",
        "method",
        "path",
        "response_headers",
        "text",
    )

    def __init__(
        self, method: str, path: str, headers: dict[str, str], content_length: int | None, text: str = ""
    ) -> None:
        self.method = method
        self.path = path  # still percent-encoded
        self.headers = headers  # by lower-case name; repeated ones are joined by commas
        self.content_length = content_length  # None for a chunked body
        self.keep_alive = True
        self.is_http10 = self.expects_continue = False
        self.response_headers = b""  # field lines to add to any response to it; set while its route is found
        self.text = text  # the head as it was written, or "" if another server parsed it

    def fields_as_written(self) -> list[tuple[str, str]]:
        """Returns each header line's name, in the client's spelling, and its value."""
        fields = [line.partition(":") for line in self.text.split("\n")[1:-2]]
        return [(name, value.strip(" \t\r")) for name, _, value in fields]


class _HttptoolsHead:
    """The result of parsing a head, or the start of one, with httptools. Making one raises HttpError if it is bad."""

    def __init__(self, data: bytes) -> None:
        if data.startswith(b"PRI * HTTP/2"):
            raise HttpError(400, "this is the HTTP/1.1 port; gRPC is served on --grpc-port")
        if data.startswith(b"\x16\x03"):
            raise HttpError(400, "this port does not speak TLS; use http://")
        self.url = b""
        self.keep_alive = False
        self._parser: Any = None
        self._parser = parser = _RequestParser(self)
        try:
            parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            pass  # Java's client and `curl --http2` offer HTTP/2, and carry on without it
        except httptools.HttpParserError as error:
            raise HttpError(400, f"malformed HTTP request: {error}") from None
        finally:
            self._parser = None  # it refers to this object in turn
        self.method: str = parser.get_method().decode()
        self.version: str = parser.get_http_version()

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_headers_complete(self) -> None:
        self.keep_alive = self._parser.should_keep_alive()


class _RequestLine:
    """A parsed request line, kept in a memo. Making one raises HttpError if it is bad."""

    def __init__(self, line: str) -> None:
        parsed = _HttptoolsHead(line.encode("latin-1") + b"\n\r\n")
        self.method = parsed.method
        self.is_unusual = parsed.version != "1.1" or not parsed.keep_alive
        target = parsed.url.decode("latin-1")
        try:
            self.path = target.partition("?")[0] if target.startswith("/") else urlsplit(target).path
        except ValueError:
            raise HttpError(400, f"malformed request target {quote(target)}") from None


class _HeaderName:
    """A header field's name, lower-cased and classified, kept in a memo."""

    def __init__(self, written: str) -> None:
        self.key = written.lower()
        self.is_valid = _TOKEN.fullmatch(written) is not None
        self.is_unusual = self.key in _UNUSUAL_NAMES


_request_lines: Final[Memo[str, _RequestLine]] = Memo()
_names: Final[Memo[str, _HeaderName]] = Memo()


def check_head_start(data: bytes) -> None:
    """Raises HttpError if an unfinished head can never become valid, so that the server need not wait for its end."""
    if len(data) > MAX_HEADER_BYTES:
        raise HttpError(431, f"the request's headers exceed the limit of {MAX_HEADER_BYTES} bytes")
    _HttptoolsHead(data[:256])
    if data.count(b"\n") != data.count(b"\r\n"):  # the blank line that ends a head would never be found
        raise HttpError(400, "malformed HTTP request: each line must end with CR LF")


def parse_head(data: bytes) -> RequestHead:
    """Parses a request's head, from the request line to the first blank line. Raises HttpError."""
    text = data.translate(_CONTROLS_TO_NUL).decode("latin-1")
    if len(data) > MAX_HEADER_BYTES or "\0" in text:
        raise _malformed_error(data)
    lines = text.split("\n")
    first = lines[0]
    if first.find("\r") != len(first) - 1:
        raise _malformed_error(data)
    line = _request_lines.get(first) or _request_lines.remember(first, _RequestLine(first), len(first))
    is_unusual = line.is_unusual
    headers: dict[str, str] = {}
    for number in range(1, len(lines) - 2):
        field = lines[number]
        colon = field.find(":")
        written = field[:colon]
        name = _names.get(written) or _names.remember(written, _HeaderName(written), len(written))
        if colon < 0 or not name.is_valid or field.find("\r") != len(field) - 1:
            raise _malformed_error(data)
        value = field[colon + 1 :].strip(" \t\r")
        headers[name.key] = f"{headers[name.key]}, {value}" if name.key in headers else value
        is_unusual = is_unusual or name.is_unusual

    length = headers.get("content-length", "0")
    if not (length.isdigit() and length.isascii()):
        raise _malformed_error(data)
    head = RequestHead(line.method, line.path, headers, 0, text)
    if is_unusual or len(length) > _LONGEST_PLAIN_LENGTH or headers.get("connection", "keep-alive") != "keep-alive":
        _read_framing(head, _HttptoolsHead(data))
    else:
        head.content_length = int(length)
    head.expects_continue = "expect" in headers and headers["expect"].lower() == "100-continue" and not head.is_http10
    return head


def _read_framing(head: RequestHead, parsed: _HttptoolsHead) -> None:
    """Sets the body length, version and keep-alive of a head that is not plain HTTP/1.1 with a Content-Length."""
    coding = head.headers.get("transfer-encoding")
    if coding is not None and coding.lower() != "chunked":
        raise HttpError(501, f"Transfer-Encoding {quote(coding)} is not supported; use Content-Length or chunked")
    head.content_length = None if coding else int(head.headers.get("content-length", "").lstrip("0") or "0")
    head.is_http10 = parsed.version == "1.0"
    head.keep_alive = parsed.keep_alive and not (coding and head.is_http10)  # a 1.0 proxy would misframe chunks


def _malformed_error(data: bytes) -> HttpError:
    """Returns the error for a head that is refused here, in httptools' words where it has some."""
    try:
        if len(data) <= MAX_HEADER_BYTES:
            _HttptoolsHead(data)
        check_head_start(data)
    except HttpError as error:
        return error
    return HttpError(400, "malformed HTTP request: each header must be one line of a name, a colon and a value")


class ChunkedBody:
    """Gathers a body with `Transfer-Encoding: chunked`."""

    def __init__(self) -> None:
        self.size = 0
        self.complete = False
        self._pieces = bytearray()
        self._chunks = 0
        self._received = 0
        self._parser = _RequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked" + BLANK_LINE)

    def on_chunk_header(self) -> None:
        self._chunks += 1

    def on_body(self, piece: bytes) -> None:
        self._pieces += piece
        self.size += len(piece)

    def on_message_complete(self) -> None:
        self.complete = True

    def feed(self, data: bytes) -> int:
        """Decodes the next input, and returns how many bytes of `data` belong to this body."""
        position = 0
        while position < len(data) and not self.complete:
            # httptools does not tell where a message ended, so it is fed up to each place where one could:
            # after a blank line, which may have begun in the last read.
            found = data.find(BLANK_LINE, position - 3) if position >= 3 else position - 3
            end = found + 4 if found >= 0 or position < 3 else len(data)
            try:
                self._parser.feed_data(data[position:end])
            except httptools.HttpParserError as error:
                raise HttpError(400, f"malformed chunked body: {error}") from None
            position = end
        self._received += position
        if self._chunks > MAX_BODY_CHUNKS + 1:
            raise HttpError(400, f"the body has more than {MAX_BODY_CHUNKS} chunks; send larger ones")
        if self._received - self.size > MAX_HEADER_BYTES + self._chunks * _CHUNK_FRAMING_BYTES:
            raise HttpError(431, f"the body's chunk extensions and trailers exceed {MAX_HEADER_BYTES} bytes")
        return position

    def take_content(self) -> memoryview:
        pieces, self._pieces = self._pieces, bytearray()
        return memoryview(pieces)
