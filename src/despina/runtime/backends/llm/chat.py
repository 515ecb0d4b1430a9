"""Turns a chat into a prompt with the model's template, and says what form the reply will have."""

import functools
import inspect
import re
from dataclasses import dataclass
from typing import Any

import jinja2
from transformers.utils.chat_parsing import ResponseParser

from despina.core.errors import ServingError, invalid, quote
from despina.core.log import logger
from despina.runtime.backends.llm import history
from despina.runtime.backends.llm.call_formats import FORMATS, HERMES, CallFormat
from despina.runtime.backends.llm.reply import REASONING_FIELDS, ReplyPlan
from despina.runtime.backends.llm.structured import AnswerFormat
from despina.runtime.backends.llm.tools import Json, ToolUse

_USER = {"role": "user", "content": "Hello"}
_PROBE_SCHEMA = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key"}},
    "required": ["key"],
}
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": "probe", "description": "A test", "parameters": _PROBE_SCHEMA}}
]


@dataclass(frozen=True)
class _TemplateSupport:
    """What a chat template does with tools, as seen from its output."""

    shows_tools: bool
    shows_calls: bool  # and their results
    shows_parallel_calls: bool
    has_system_role: bool
    call_format: CallFormat | None


class ChatTemplate:
    """A model's chat template. Where that ignores tools, calls or results, they are put into the messages' text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._response_template: Json | None = _response_template_of(tokenizer)
        self._response_fields: Json = (self._response_template or {}).get("fields", {})
        # These names would be taken for arguments of the call, or replace what the server gives the template.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        self._reserved |= {"self", "messages", "conversations", *tokenizer.special_tokens_map}

    def render(self, messages_json: str, tools: ToolUse | None, variables: Json, opens_reply: bool) -> str:
        """Returns the prompt for a chat. `variables` are the request's chat_template_kwargs."""
        return str(self._render(messages_json, tools, variables, opens_reply, {"tokenize": False}))

    def tokenize(self, messages_json: str, tools: ToolUse | None, variables: Json, opens_reply: bool) -> list[int]:
        """Returns the tokens of `render`'s prompt, of which only those that the template writes are special."""
        how = {"tokenize": True, "return_dict": False, "sanitize_control_tokens": True}
        # Otherwise it would also spell out plain added tokens, such as the <tool_call> of our own instructions.
        self._tokenizer.chat_control_tokens = self._tokenizer.chat_control_tokens or []
        return list(self._render(messages_json, tools, variables, opens_reply, how))

    def _render(self, messages_json: str, tools: ToolUse | None, variables: Json, opens_reply: bool, how: Json) -> Any:
        if not self._tokenizer.chat_template:
            fix = "send it a plain prompt, or set chat_template in its model.yaml"
            raise invalid(f"this model has no chat template; {fix}")
        if reserved := sorted(self._reserved & variables.keys()):
            raise invalid(f"chat_template_kwargs cannot set {quote(reserved[0])}; leave it out")
        messages = history.read_messages(messages_json)
        instructs = tools is not None and not self._knows_how_to_call(tools)
        if any(each["role"] == "tool" or "tool_calls" in each for each in messages):
            support = self._support
            uses_other_template = not tools and isinstance(self._tokenizer.chat_template, dict)  # than for tools
            if instructs or uses_other_template or not support.shows_calls:
                messages = history.with_calls_as_text(messages)
            elif not support.shows_parallel_calls:
                messages = history.with_single_calls(messages)
            if support.call_format and support.call_format.opener == "[TOOL_CALLS]":
                history.shorten_ids(messages)
        shown = tools.shown if tools and self._support.shows_tools else None
        if tools and instructs:
            unshown = [] if shown else [*tools.callable.values()]
            messages = history.with_tool_instructions(messages, unshown, self._support.has_system_role)
        arguments = variables | how | {"add_generation_prompt": opens_reply}
        try:
            return self._apply(messages, shown, arguments)
        except ServingError:
            if not shown:
                raise
        # Many templates need the members of a function that OpenAI's API lets a client leave out.
        return self._apply(messages, [*map(_with_all_members, shown)], arguments)

    def plan_reply(self, prompt: str, answer: AnswerFormat | None, tools: ToolUse | None, reasons: bool) -> ReplyPlan:
        """Returns the form of the reply to `prompt`. With `reasons`, its reasoning is kept apart from its content."""
        form, own = None, self._response_template if reasons or tools else None
        if tools:
            answer = None if tools.is_required else answer
            form = self._support.call_format
            is_forced = bool(tools.is_required or answer)
            if not self._knows_how_to_call(tools) or (is_forced and not (form and form.call)):
                form, own = HERMES, None
            own = own if "tool_calls" in self._response_fields else None
        delimiters = self._reasoning_delimiters if reasons or tools else None
        ending = prompt[-100:].rstrip()
        if delimiters and ending.endswith(delimiters[1].strip()):  # the template has turned reasoning off
            delimiters = None
        is_reasoning = delimiters is not None and ending.endswith(delimiters[0].strip())
        return ReplyPlan(answer, tools, form, delimiters, is_reasoning, None if answer else own)

    def _knows_how_to_call(self, tools: ToolUse) -> bool:
        """Returns whether the template alone leads to calls that can be parsed."""
        support = self._support
        return support.shows_tools and bool(
            tools.is_required or support.call_format or "tool_calls" in self._response_fields
        )

    def _apply(self, messages: list[Json], tools: list[Json] | None, arguments: Json) -> Any:
        try:
            prompt = self._tokenizer.apply_chat_template(messages, tools=tools, **arguments)
            str(prompt).encode()
        except (jinja2.TemplateError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
            raise invalid(f"the model's chat template does not take these messages: {error}") from None
        return prompt

    @functools.cached_property
    def _reasoning_delimiters(self) -> tuple[str, str] | None:
        for name in REASONING_FIELDS:
            match self._response_fields.get(name):
                case {"open": str(opener), "close": str(closer)}:
                    return opener, closer
        template = str(self._tokenizer.chat_template)
        if found := re.search(r"</?((?:\w+[:|])?think)>", template):
            return f"<{found[1]}>", f"</{found[1]}>"
        return ("[THINK]", "[/THINK]") if "[/THINK]" in template else None

    @functools.cached_property
    def _support(self) -> _TemplateSupport:
        def rendered(*messages: Json) -> str:
            try:
                return str(self._apply([*messages], _PROBE_TOOLS, {"tokenize": False, "add_generation_prompt": True}))
            except ServingError:
                return ""

        def with_calls(count: int) -> tuple[str, bool]:
            ids = [f"probe{number:04}" for number in range(count)]
            calls = [
                {"id": id, "type": "function", "function": {"name": "probe", "arguments": {"key": f"in-{id}"}}}
                for id in ids
            ]
            results = [{"role": "tool", "name": "probe", "tool_call_id": id, "content": f"out-{id}"} for id in ids]
            text = rendered(_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results)
            return text, all(f"in-{id}" in text and f"out-{id}" in text for id in ids)

        opening, (text, shows_calls) = rendered(_USER), with_calls(1)
        form = next((each for each in FORMATS if re.search(each.sign, text or opening)), None)
        has_system_role = "Be brief" in rendered({"role": "system", "content": "Be brief"}, _USER)
        return _TemplateSupport("probe" in opening, shows_calls, with_calls(2)[1], has_system_role, form)


def _with_all_members(tool: Json) -> Json:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, "required": [], **(function.get("parameters") or {})}
    return tool | {"function": function | {"description": function.get("description") or "", "parameters": parameters}}


def _response_template_of(tokenizer: Any) -> Json | None:
    """Returns the tokenizer's response template, if it has one that this version of transformers can read."""
    template: Json | None = getattr(tokenizer, "response_template", None)
    try:
        return template if template and ResponseParser(template, "") else None
    except ValueError as error:
        logger.warning("ignoring the tokenizer's response_template: %s", error)
        return None
