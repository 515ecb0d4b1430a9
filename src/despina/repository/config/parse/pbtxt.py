"""Parses config.pbtxt into a config message, accepting what Triton's parser does."""

import re
from itertools import groupby
from pathlib import Path

from google.protobuf import text_format

from despina.core.system.text import NotText, decode
from despina.repository.config.faults import ConfigError, ConfigSource, Fault
from despina.repository.config.parse import syntax
from despina.repository.config.parse.outline import Token, build_outline, tokenize
from despina.schema import ConfigMessage, message_class

# A surrogate pair, or any other escape.
_ESCAPE = re.compile(r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})|\\.")


def new_config() -> ConfigMessage:
    return message_class("inference.ModelConfig")()


def read_config(file: Path) -> tuple[ConfigMessage, ConfigSource]:
    """Returns a file's config, and where its fields stand. Raises ConfigError, with the line of each syntax error."""
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ConfigError([Fault(file, None, f"cannot be read ({error.strerror}); make it a readable file")]) from None
    tokens = _decode_and_tokenize(file, data)
    outline = build_outline(tokens)
    config = new_config()
    # Triton refuses an unknown escape. Python's parser would keep the backslash, and issue a DeprecationWarning.
    findings = list(syntax.find_bad_escapes(tokens))
    if not findings:
        try:
            text_format.Parse(_respelled_text(tokens), config)
        except (text_format.ParseError, ValueError) as error:
            findings = syntax.explain(tokens, outline, config.DESCRIPTOR) or [_finding_from_parse_error(error, tokens)]
    if findings:
        raise ConfigError(Fault(file, line, text) for line, text in findings)
    return config, ConfigSource(file, outline)


def _decode_and_tokenize(file: Path, data: bytes) -> list[Token]:
    """Returns a config file's tokens. Refuses bytes that are not text, except in a comment, as Triton does."""
    try:
        return list(tokenize(decode(data)))
    except NotText as error:
        tokens = list(tokenize(decode(data, "replace")))
        if garbled := next((token for token in tokens if "\ufffd" in token.text or "\0" in token.text), None):
            raise ConfigError([Fault(file, garbled.line, str(error))]) from None
        return tokens


def _respelled_text(tokens: list[Token]) -> str:
    """Returns the text again, with each token on its original line and in a spelling that Python's parser takes."""
    by_line = {line: " ".join(map(_respell, group)) for line, group in groupby(tokens, lambda token: token.line)}
    return "\n".join(by_line.get(line, "") for line in range(1, max(by_line, default=0) + 1))


def _respell(token: Token) -> str:
    """Rewrites `- 1` and the escapes that Triton's C++ protobuf parser takes and Python's does not."""
    if token.kind == "string":
        return _ESCAPE.sub(_respell_escape, token.text)
    return "".join(token.text.split())


def _respell_escape(escape: re.Match[str]) -> str:
    if escape[1]:  # how json.dumps writes an emoji
        return bytes.fromhex(escape[1] + escape[2]).decode("utf-16-be")
    return "?" if escape[0] == "\\?" else escape[0]


def _finding_from_parse_error(error: Exception, tokens: list[Token]) -> syntax.Finding:
    line = error.GetLine() if isinstance(error, text_format.ParseError) else None
    reason = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error)).rstrip(".")[:200]
    return line or tokens[-1].line, f"this does not parse ({reason}); write fields as name: value, or name {{ ... }}"
