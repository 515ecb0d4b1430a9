"""Turns an engine's responses into those that a model of the `llm` backend would give."""

import codecs
import contextlib
import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from despina.core.errors import ServingError
from despina.engine.chat.tokenizer import TokenizerProcess
from despina.frontends.openai.adapters.guided_calls import GuidedCall
from despina.frontends.openai.exchange import Outputs
from despina.runtime.backends.llm.stops import StopFinder

Json = dict[str, Any]

_PIECE = 256  # characters for a StopFinder, whose time grows with the square of what it is given


@dataclass(frozen=True)
class ReplyRules:
    """How to read the responses of one call."""

    tokenizer: TokenizerProcess | None
    max_tokens: int
    repeats_text: bool  # each response has all the text so far
    stops: Sequence[str]  # that the engine may leave in its text
    guided_call: GuidedCall | None
    parse: Callable[..., Awaitable[Json]] | None
    prompt_tokens: dict[str, int] = field(default_factory=dict)  # of each prompt that has been counted


class ReplyReader:
    """The reader of one choice's responses."""

    def __init__(self, rules: ReplyRules, choice: int, prompt: str) -> None:
        self._rules, self._prompt = rules, prompt
        self._parse = rules.parse and functools.partial(rules.parse, choice)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._stops = StopFinder(rules.stops, False)
        self._written = self._kept = self._latest = ""
        self._reason = ""
        self._tokens: int | None = None

    @property
    def has_stopped(self) -> bool:
        """Whether the text has reached a stop string."""
        return bool(self._stops.found)

    async def read(self, outputs: Outputs, is_last: bool) -> Outputs:
        values = {name: array.ravel().tolist() for name, array in outputs.items()}
        text = self._until_stop(self._new_text(values.get("text_output", []), is_last), is_last)
        earlier, self._kept = self._kept, self._kept + text
        self._reason = next(
            (each for each in ("length", "stop") if each.encode() in values.get("finish_reason", ())), self._reason
        )
        if "num_output_tokens" in values:
            self._tokens = (self._tokens or 0) + sum(values["num_output_tokens"])
        made: Json = await self._count() if is_last and self._tokens is None else {}
        reason = self._finish_reason() if is_last else None
        if call := self._rules.guided_call:
            found = call.read(self._kept) if reason == "stop" else None
            is_content = is_last and not found and (call.answer or reason == "stop")  # a cut-off call is left out
            text, made["tool_calls"] = self._kept if is_content else "", json.dumps([found] if found else [])
        elif self._parse and (text or is_last):
            parts = await self._parse(earlier, text, reason)
            text = parts["text"]
            made |= {"reasoning": parts["reasoning"], "tool_calls": json.dumps(parts["tool_calls"])}
        made |= {"text_output": text.encode(), "finish_reason": str(reason).encode()}
        return outputs | {name: np.array([value], object) for name, value in made.items()}

    def _new_text(self, pieces: list[bytes], is_last: bool) -> str:
        if not self._rules.repeats_text:
            new = self._decode(b"".join(pieces), is_last)
        else:
            self._latest = b"".join(pieces).decode(errors="replace") if pieces else self._latest
            whole = self._latest if is_last else self._latest.rstrip("\ufffd")  # the next token may complete that
            new = whole[len(self._written) :]
        self._written += new
        return new

    def _until_stop(self, text: str, is_last: bool) -> str:
        stops = self._stops
        if not self._rules.stops:
            return text
        kept = "".join(stops.add(text[at : at + _PIECE]) for at in range(0, len(text), _PIECE) if not stops.found)
        return kept + (stops.flush() if is_last else "")

    async def _count(self) -> Json:
        """Returns the token counts of a model that gives none, if its tokenizer works."""
        if tokenizer := self._rules.tokenizer:
            with contextlib.suppress(ServingError):
                if self._prompt not in (counts := self._rules.prompt_tokens):
                    counts[self._prompt] = await tokenizer.count(self._prompt, is_prompt=True)
                counted = await tokenizer.count(self._kept)
                is_cut_off = self._reason == "length" and not self.has_stopped
                self._tokens = self._rules.max_tokens if is_cut_off else counted
                return {"num_input_tokens": counts[self._prompt], "num_output_tokens": self._tokens}
        return {}

    def _finish_reason(self) -> str:
        if self.has_stopped:
            return "stop"
        return self._reason or ("length" if (self._tokens or 0) >= self._rules.max_tokens else "stop")
