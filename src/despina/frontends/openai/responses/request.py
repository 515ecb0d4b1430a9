"""Reads a call to /v1/responses, and puts it in the terms of a chat."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from despina.core.errors import listing, quote
from despina.frontends.openai.body import OpenAiBody
from despina.frontends.openai.chats import GUIDED
from despina.frontends.openai.completions import Json
from despina.frontends.openai.errors import BadParameter
from despina.frontends.openai.prompts import SAMPLING
from despina.frontends.openai.responses.history import convert, read_messages

SEND_HISTORY = "send the earlier input and output items in 'input'"
OWN_NAMES = {  # of the parameters that a chat calls otherwise
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "include",
}

_NEEDS_STORAGE = {
    "previous_response_id": SEND_HISTORY,
    "conversation": SEND_HISTORY,
    "background": "leave it out, and wait for the response or stream it",
    "prompt": "send the prompt's text in 'instructions' and 'input'",
}
_AS_IN_A_CHAT = (*SAMPLING, *GUIDED, "structured_outputs", "seed", "cache_salt", "chat_template_kwargs")
# They concern storage, OpenAI's hosted tools or the padding of its events, and change no answer.
_WITHOUT_EFFECT = {"store": bool, "stream_options": dict, "max_tool_calls": int}
_LOGPROBS = "message.output_text.logprobs"
_MAX_LOGPROBS = 20


class _FunctionTool(msgspec.Struct):
    type: str
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _NamedTool(msgspec.Struct, tag="function"):
    name: str


class _AllowedTools(msgspec.Struct, tag="allowed_tools"):
    tools: list[_NamedTool]
    mode: Literal["auto", "required"] = "auto"


class _PlainText(msgspec.Struct, tag="text"):
    pass


class _JsonObject(msgspec.Struct, tag="json_object"):
    pass


class _JsonSchema(msgspec.Struct, tag="json_schema", omit_defaults=True):
    name: str
    schema: Json
    description: str | None = None
    strict: bool | None = None


class _Text(msgspec.Struct, forbid_unknown_fields=True):
    format: _PlainText | _JsonObject | _JsonSchema | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class _Reasoning(msgspec.Struct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


_ToolChoice = Literal["none", "auto", "required"] | _NamedTool | _AllowedTools


@dataclass(frozen=True)
class ResponseCall:
    """A call to /v1/responses, as the chat that answers it."""

    messages: list[Json]
    chat: Json  # the chat's other parameters
    echoed: Json  # the members of the response that repeat the call


def read_call(body: OpenAiBody) -> ResponseCall:
    """Reads a call's parameters. Raises BadParameter."""

    def take(name: str, kind: Any, default: object = None) -> Any:
        return default if (value := body.take(name)) is None else convert(value, kind, name)

    for name, fix in _NEEDS_STORAGE.items():
        if body.take(name):
            raise BadParameter(name, f"{quote(name)} is not supported, since this server stores nothing; {fix}")
    for name, kind in _WITHOUT_EFFECT.items():
        body.take(name, kind)

    tools = [_read_tool(each, f"tools[{index}]") for index, each in enumerate(body.take("tools", list, default=()))]
    choice, text = take("tool_choice", _ToolChoice, "auto"), take("text", _Text, _Text())
    same = {  # in the chat and in the response
        "model": body.require("model", str),
        "temperature": take("temperature", float),
        "top_p": take("top_p", float),
        "parallel_tool_calls": body.take("parallel_tool_calls", bool, default=True),
        "top_logprobs": body.take_int("top_logprobs", 0, _MAX_LOGPROBS),
    }
    effort = take("reasoning", _Reasoning, _Reasoning()).effort
    echoed: Json = same | {
        "instructions": body.take("instructions", str),
        "max_output_tokens": body.take_int("max_output_tokens", 1, 2**31 - 1),
        "metadata": take("metadata", dict[str, str], {}),
        "reasoning": {"effort": effort, "summary": None},
        "text": {"format": text.format or _PlainText()},
        "tools": tools,
        "tool_choice": choice,
        "truncation": take("truncation", Literal["auto", "disabled"], "disabled"),
    }
    streams = body.take("stream", bool, default=False)
    chat = same | {
        **{name: body.take(name) for name in _AS_IN_A_CHAT if name not in same},
        **_chat_tools(tools, choice),
        "response_format": _chat_format(text),
        "max_completion_tokens": echoed["max_output_tokens"],
        "reasoning_effort": effort,
        "logprobs": _LOGPROBS in take("include", list[str], ()) or bool(same["top_logprobs"]),
        "stream": streams,
        "stream_options": {"include_usage": True} if streams else None,
    }
    items = body.take("input", str, list)
    try:
        body.refuse_rest({"context_management": ([],)})
    except BadParameter as error:
        if error.name in OWN_NAMES:
            error.message = f"{quote(error.name)} is a chat's parameter; here it is {quote(OWN_NAMES[error.name])}"
        raise
    if items is None:
        raise BadParameter("input", "'input' is required")
    return ResponseCall(read_messages(echoed["instructions"], items), chat, echoed)


def _read_tool(tool: object, where: str) -> _FunctionTool:
    members = convert(tool, Json, where)
    if (kind := members.get("type")) != "function":
        fix = "declare it as a tool of the type 'function', and run it in your program"
        raise BadParameter(where, f"{where} has the type {quote(kind)}, which is not supported; {fix}")
    if "function" in members and "name" not in members:
        raise BadParameter(where, f"{where} has a chat's form; move the members of its 'function' up beside 'type'")
    return convert(members, _FunctionTool, where)


def _chat_tools(tools: list[_FunctionTool], choice: _ToolChoice) -> Json:
    """Returns a chat's `tools` and `tool_choice`. The model is shown only the tools that are allowed."""
    names = {each.name for each in tools}
    chosen = choice.tools if isinstance(choice, _AllowedTools) else [choice] if isinstance(choice, _NamedTool) else []
    for each in chosen:
        if each.name not in names:
            problem = f"'tool_choice' names {quote(each.name)}, but 'tools' has {listing(tool.name for tool in tools)}"
            raise BadParameter("tool_choice", problem)
    chat_choice: object = choice
    if isinstance(choice, _AllowedTools):
        names, chat_choice = {each.name for each in chosen}, choice.mode
    elif isinstance(choice, _NamedTool):
        chat_choice = {"type": "function", "function": {"name": choice.name}}
    shown = [{"type": "function", "function": _given_members(each)} for each in tools if each.name in names]
    return {"tools": shown, "tool_choice": chat_choice}


def _chat_format(text: _Text) -> object:
    """Returns a chat's `response_format`."""
    if text.verbosity not in (None, "medium"):
        raise BadParameter("text.verbosity", "'text.verbosity' is not supported; ask for it in 'instructions'")
    if isinstance(text.format, _JsonSchema):
        return {"type": "json_schema", "json_schema": _given_members(text.format)}
    return text.format


def _given_members(struct: msgspec.Struct) -> Json:
    """Returns the members that are not null, without the type, which a chat has one level up."""
    return {
        name: value for name, value in msgspec.structs.asdict(struct).items() if value is not None and name != "type"
    }
