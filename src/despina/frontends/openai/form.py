"""Reads the multipart/form-data body of an OpenAI call."""

import contextlib
import logging
import math
from collections.abc import Callable
from typing import Any

import msgspec

from despina.core.buffers import Buffer
from despina.core.errors import Code, ServingError, invalid, quote
from despina.core.limits import KIB, MIB
from despina.frontends.openai.body import OpenAiBody
from despina.frontends.openai.errors import BadParameter

_MAX_PARTS = 64
_MAX_FIELD_BYTES = 64 * KIB
_PIECE_BYTES = MIB  # the parser holds the GIL for one piece at a time

logging.getLogger("python_multipart").addHandler(logging.NullHandler())  # the client is told what is wrong


class OpenAiForm(OpenAiBody):
    """The parameters of a call that uploads a file. Fields named `NAME[]` make the array `NAME`."""

    def __init__(self, content_type: str, data: Buffer) -> None:
        self.file: bytes | None = None
        fields: dict[str, Any] = {}
        for written, content in _read_parts(content_type, data):
            name = written.removesuffix("[]")
            is_item = name != written
            if written == "file" and self.file is None:
                self.file = content
            elif name == "file" or (name in fields and not (is_item and isinstance(fields[name], list))):
                raise BadParameter(name, f"{quote(name)} is given twice; give it once")
            elif is_item:
                fields.setdefault(name, []).append(_read_field(name, content))
            elif content:  # a web page's form sends the fields that were left blank too
                fields[name] = _read_field(name, content)
        super().__init__(msgspec.json.encode(fields))


def _read_field(name: str, content: bytes) -> object:
    """Returns a field's text, or the number or truth value that it spells if the field takes one."""
    if len(content) > _MAX_FIELD_BYTES:
        problem = f"the field {quote(name)} has {len(content)} bytes; the limit is {_MAX_FIELD_BYTES}"
        raise BadParameter(name, f"{problem}, but for the upload, which must be named 'file'")
    try:
        text = content.decode()
    except UnicodeDecodeError:
        raise BadParameter(name, f"the field {quote(name)} must be UTF-8; an upload must be named 'file'") from None
    if name == "stream":
        return {"true": True, "false": False}.get(text.lower(), text)
    with contextlib.suppress(ValueError):
        if name == "temperature" and math.isfinite(number := float(text)):
            return number
    return text


def _read_parts(content_type: str, data: Buffer) -> list[tuple[str, bytes]]:
    """Returns the name and the content of each part. Raises ServingError unless the body is a whole form."""
    try:
        from python_multipart.exceptions import FormParserError
        from python_multipart.multipart import MultipartParser, parse_options_header
    except ModuleNotFoundError:
        problem = "this route needs python-multipart, which the server lacks: pip install 'despina[audio]'"
        raise ServingError(Code.UNSUPPORTED, problem) from None
    kind, options = parse_options_header(content_type)
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        fix = "send it as curl -F does, which also sets that header"
        raise invalid(f"the body must be multipart/form-data with a boundary, got {quote(content_type)}; {fix}")
    parts = _Parts(parse_options_header)
    try:
        parser = MultipartParser(options[b"boundary"], parts.callbacks())
        for start in range(0, len(data), _PIECE_BYTES):
            parser.write(bytes(data[start : start + _PIECE_BYTES]))
    except FormParserError as error:
        raise invalid(f"the body is not valid multipart/form-data: {error}") from None
    if not parts.is_whole:
        raise invalid("the body is not valid multipart/form-data: it ends before its closing boundary")
    return parts.finished


class _Parts:
    """Collects a form's parts from the callbacks of the parser."""

    def __init__(self, parse_header: Callable[[bytes], tuple[bytes, dict[bytes, bytes]]]) -> None:
        self.finished: list[tuple[str, bytes]] = []
        self.is_whole = False
        self._parse_header = parse_header
        self._name = b""
        self._header_name, self._header_value = bytearray(), bytearray()
        self._content: list[bytes] = []  # `join` copies them without the GIL

    def callbacks(self) -> Any:
        return {
            "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
            "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
            "on_part_data": lambda data, start, end: self._content.append(data[start:end]),
            "on_header_end": self._end_header,
            "on_part_end": self._end_part,
            "on_end": self._end_form,
        }

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._name = self._parse_header(bytes(self._header_value))[1].get(b"name", b"")
        self._header_name.clear()
        self._header_value.clear()

    def _end_part(self) -> None:
        if not self._name:
            raise invalid("a part of the form has no name; give one in its Content-Disposition")
        if len(self.finished) == _MAX_PARTS:
            raise invalid(f"the form has over {_MAX_PARTS} parts")
        self.finished.append((self._name.decode(errors="replace"), b"".join(self._content)))
        self._name = b""
        self._content.clear()

    def _end_form(self) -> None:
        self.is_whole = True
