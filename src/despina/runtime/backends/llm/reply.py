"""Splits a chat model's text into its content, its reasoning and its tool calls, with transformers' response parser."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from despina.runtime.backends.llm.call_formats import CallFormat
from despina.runtime.backends.llm.structured import AnswerFormat
from despina.runtime.backends.llm.tools import Json, ToolUse

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class ReplyPlan:
    """What a reply may consist of, for its grammar and its parser."""

    answer: AnswerFormat | None = None
    tools: ToolUse | None = None
    call_format: CallFormat | None = None  # None if only `own_template` knows the form
    reasoning: tuple[str, str] | None = None  # the delimiters, if it may begin with reasoning
    is_reasoning: bool = False  # the prompt has opened it
    own_template: Json | None = None  # the tokenizer's response template, if that is to parse it

    @property
    def is_constrained(self) -> bool:
        return bool(self.answer or (self.call_format and self.call_format.call))

    def response_template(self) -> Json | None:
        """Returns the response template that parses the reply, or None if it is all content."""
        if own := self.own_template:
            return own | {
                "fields": {name: each for name, each in own["fields"].items() if self.tools or name != "tool_calls"}
            }
        fields: Json = {}
        if self.reasoning:
            opener, closer = self.reasoning
            fields["reasoning"] = {"open_pattern": rf"\A\s{{0,8}}{re.escape(opener)}", "close": closer}
        if form := self.call_format:
            fields["tool_calls"] = calls = form.field | {"repeats": True}
            if self.answer and form.opener:  # in such an answer, the opener is just text
                ends = [r"\A", *map(re.escape, filter(None, [form.marker, *(self.reasoning or ())]))]
                calls["open_pattern"] = rf"(?<=(?:{'|'.join(ends)}|\}})\s{{0,8}}){calls['open_pattern']}"
        return {"start_anchor_pattern": r"\A", "fields": fields | {"content": {}}} if fields else None


@dataclass
class ReplyParts:
    """The parts of a reply that have not been sent yet."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)  # each has a name, and its arguments as JSON text


class ReplyParser:
    """The parser of one reply. It gives each call once it is whole, and text that is no valid call as content."""

    def __init__(self, plan: ReplyPlan, template: Json, prompt: str, special_tokens: dict[int, str]) -> None:
        from transformers.utils.chat_parsing import ResponseParser  # a model's own environment may lack it

        opened = plan.reasoning[0] if plan.reasoning and plan.is_reasoning else ""
        self._tools = plan.tools
        # Given the tools, it casts strings to the parameters' types, which would spoil JSON that fits them already.
        tools = plan.tools.shown if plan.tools and not plan.is_constrained else None
        self._parser: Any = ResponseParser(template, prompt if plan.own_template else opened, tools=tools)
        written = json.dumps(template, ensure_ascii=False).replace("\\", "")
        # The special tokens that the parser has to see, though they are not text.
        self.delimiters = {token: text for token, text in special_tokens.items() if text in written}
        self._calls_left = plan.tools.most_calls if plan.tools else -1
        self._is_required = bool(plan.tools and plan.tools.is_required)
        self._unparsed = ""  # what has come since the last part
        self._is_in_call = self._skips_space = False

    @property
    def is_complete(self) -> bool:
        """Whether it has as many calls as it may."""
        return not self._calls_left

    def add(self, text: str, parts: ReplyParts, finish_reason: str | None) -> None:
        """Parses more of the reply into `parts`."""
        self._unparsed += text
        try:
            if self._parser:
                self._read_events(self._parser.feed(text), parts)
            if self._parser and finish_reason == "length" and (self._is_in_call or self._is_required):
                self._parser, self._unparsed = None, ""  # its arguments may parse, and yet be incomplete
            if self._parser and finish_reason:
                self._read_events(self._parser.finalize()[1], parts)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._parser = None
        if not self._parser:
            parts.text += self._unparsed
            self._unparsed = ""

    def _read_events(self, events: list[Json], parts: ReplyParts) -> None:
        for event in events:
            kind, name = event["type"], event["field"]
            if kind != "region_chunk":
                self._skips_space |= name != "content"
                self._is_in_call = name == "tool_calls" and kind == "region_open"
                if name == "tool_calls" and kind == "region_close":
                    self._add_calls(event["value"], parts)
                if name != "content" and kind == "region_close":
                    self._unparsed = ""
            elif name != "tool_calls":
                self._unparsed = self._unparsed.partition(event["text"])[2]
                text = event["text"].lstrip() if self._skips_space else event["text"]
                self._skips_space &= not text
                if name in REASONING_FIELDS:
                    parts.reasoning += text
                else:
                    parts.text += text

    def _add_calls(self, value: Any, parts: ReplyParts) -> None:
        """Adds the call or calls that a region held. Raises ValueError for anything but a call of a given tool."""
        calls = []
        for each in value if isinstance(value, list) else [value]:
            match each:
                case {"function": {"name": str(name), **rest}} if self._tools and name in self._tools.callable:
                    arguments = rest.get("arguments") or {}
                case _:
                    raise ValueError
            text = (
                arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            )
            calls.append({"name": name, "arguments": text.encode(errors="backslashreplace").decode()})
        parts.tool_calls += calls[: self._calls_left]
        self._calls_left = max(self._calls_left - len(calls), 0)
