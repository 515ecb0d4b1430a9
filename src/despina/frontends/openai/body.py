"""Reads the JSON body of an OpenAI call."""

from collections.abc import Mapping
from typing import Any

import msgspec

from despina.core.buffers import Buffer
from despina.core.errors import invalid, quote
from despina.core.limits import MAX_DESCRIPTION_BYTES
from despina.core.spelling import spelling_hint
from despina.frontends.http.json import numbers
from despina.frontends.http.json import text as json_text
from despina.frontends.openai.errors import BadParameter

_OBJECT = numbers.decoder(dict[str, Any])
_RAW_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_CONTENT = ("prompt", "messages", "input", "content", "query", "documents")
_NOUNS = {bool: "true or false", int: "a whole number", str: "a string", list: "an array", dict: "an object"}
# Accepted and ignored: they serve OpenAI's own accounting and caching, and change no answer.
_WITHOUT_EFFECT = (
    *("user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)


class OpenAiBody:
    """The parameters of one call. Handlers take those that they support, and the rest is refused by name."""

    def __init__(self, data: Buffer) -> None:
        text = bytes(data)
        if len(text) > MAX_DESCRIPTION_BYTES:
            _check_size_of_parameters(text)
        members = json_text.decode(text, _OBJECT)
        self._untaken = {name: value for name, value in members.items() if value is not None}
        self._known: list[str] = []
        self.size = len(text)

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        """Removes and returns a parameter, or `default`. It must be of one of `kinds`, if any are given."""
        self._known.append(name)
        value = self._untaken.pop(name, None)
        if value is not None and kinds and type(value) not in kinds:
            expected = " or ".join(_NOUNS[kind] for kind in kinds)
            raise BadParameter(name, f"{quote(name)} must be {expected}, got {quote(value)}")
        return default if value is None else value

    def require(self, name: str, *kinds: type) -> Any:
        """Takes a parameter that must be there."""
        if (value := self.take(name, *kinds)) is None:
            raise BadParameter(name, f"{quote(name)} is required")
        return value

    def take_int(self, name: str, lowest: int, highest: int) -> int | None:
        value: int | None = self.take(name, int)
        if value is not None and not lowest <= value <= highest:
            raise BadParameter(name, f"{quote(name)} must be from {lowest} to {highest}, got {value}")
        return value

    def refuse_rest(self, neutral: Mapping[str, tuple[object, ...]] = {}) -> None:
        """Refuses the call if a parameter was not taken, unless its value is in `neutral`, and so asks for nothing."""
        for name, value in self._untaken.items():
            if name not in _WITHOUT_EFFECT and value not in neutral.get(name, ()):
                hint = spelling_hint(name, self._known) or "; leave it out"
                raise BadParameter(name, f"the parameter {quote(name)} is not supported{hint}")


def _check_size_of_parameters(text: bytes) -> None:
    members = json_text.decode(text, _RAW_MEMBERS)
    size = len(text) - sum(len(members.get(name, b"")) for name in _CONTENT)
    if size > MAX_DESCRIPTION_BYTES:
        raise invalid(f"apart from its prompt, the request has {size} bytes; the limit is {MAX_DESCRIPTION_BYTES}")
