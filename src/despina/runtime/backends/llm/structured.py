"""Reads the format that an answer must have, from vLLM's parameters for structured outputs."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from despina.core.errors import invalid, listing, quote

_KINDS = {
    "json": "a JSON schema",
    "json_object": "true",
    "regex": "a string",
    "choice": "a list of one or more strings",
    "grammar": "a string",
}
_GROUPS = ("structured_outputs", "guided_decoding")
_WITHOUT_EFFECT = ("disable_any_whitespace", "disable_additional_properties", "disable_fallback", "backend")
NAMES = (*_GROUPS, "guided_json", "guided_regex", "guided_choice", "guided_grammar")


@dataclass(frozen=True)
class AnswerFormat:
    """A constraint on an answer's text."""

    kind: str  # json, regex, choice or grammar
    value: Any


def read_answer_format(given: Mapping[str, Any]) -> AnswerFormat | None:
    """Returns the format that the parameters in NAMES ask for, if any. Only one of them may."""
    asked = []
    for name, value in given.items():
        if name not in _GROUPS:
            asked.append((name, name.removeprefix("guided_"), value))
        elif isinstance(group := parse_if_json(value), dict):
            asked += [(f"{name}.{kind}", kind, each) for kind, each in group.items() if kind not in _WITHOUT_EFFECT]
        elif group is not None:
            raise invalid(f"{quote(name)} must be a JSON object, got {quote(value)}")
    formats = {
        name: _read(name, kind, value) for name, kind, value in asked if value is not None and value is not False
    }
    if len(formats) > 1:
        raise invalid(f"an answer can have only one format, got {listing(formats)}")
    return next(iter(formats.values()), None)


def _read(name: str, kind: str, given: Any) -> AnswerFormat:
    if kind not in _KINDS:
        raise invalid(f"{quote(name)} is not supported; use one of {listing(_KINDS)}")
    value = parse_if_json(given) if kind in ("json", "choice") else given
    match kind, value:
        case "json_object", True:
            return AnswerFormat("json", {"type": "object"})
        case ("json", dict()) | ("regex" | "grammar", str()):
            return AnswerFormat(kind, value)
        case "choice", [_, *_] if all(isinstance(each, str) for each in value):
            return AnswerFormat(kind, value)
    raise invalid(f"{quote(name)} must be {_KINDS[kind]}, got {quote(given)}")


def parse_if_json(value: Any) -> Any:
    """Parses a string that holds JSON, as request parameters carry lists and Triton's vLLM client quotes all values."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value
