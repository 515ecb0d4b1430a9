"""Reads a request's tools, and which of them the model may or must call."""

import re
from dataclasses import dataclass
from typing import Any

from despina.core.errors import invalid, listing, quote
from despina.runtime.backends.llm.parameters import parse_json

_MAX_TOOLS = 128
_MAX_CALLS = 16  # in one answer, since a small model may repeat a call for ever
_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")

Json = dict[str, Any]


@dataclass(frozen=True)
class ToolUse:
    """The tools of a request that may call some."""

    shown: list[Json]  # to the model, in OpenAI's form
    callable: dict[str, Json]  # the `function` of each by its name
    is_required: bool
    most_calls: int


def read_tool_use(tools_json: str, choice: str, is_parallel: bool) -> ToolUse | None:
    """Checks the inputs `tools` and `tool_choice`. Returns None if the model is to call nothing."""
    tools = parse_json("tools", tools_json, list)
    if len(tools) > _MAX_TOOLS:
        raise invalid(f"a request may have {_MAX_TOOLS} tools, got {len(tools)}")
    functions: dict[str, Json] = {}
    for function in map(_read_function, tools):
        if functions.setdefault(function["name"], function) is not function:
            raise invalid(f"tools has two functions named {quote(function['name'])}; rename one")

    def chosen(*named: Any) -> dict[str, Json]:
        names = [_read_function(each, "tool_choice")["name"] for each in named]
        if unknown := [name for name in names if name not in functions]:
            raise invalid(f"tool_choice names {quote(unknown[0])}, but tools has {listing(functions) or 'none'}")
        return {name: functions[name] for name in names}

    most = _MAX_CALLS if is_parallel else 1
    match parse_json("tool_choice", choice, dict) if choice.lstrip().startswith("{") else choice:
        case "none":
            return None
        case "auto" | "required" as mode:
            allowed = functions
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*named]}}:
            allowed = chosen(*named)
            tools = [each for each in tools if each["function"]["name"] in allowed]
        case {"type": "function"} as one:
            allowed, mode, most = chosen(one), "required", 1
        case _:
            raise invalid(f"tool_choice must be none, auto, required, a function or allowed_tools; got {quote(choice)}")
    if mode == "required" and not allowed:
        raise invalid("tool_choice requires a call, but there are no tools to call")
    return ToolUse(tools, allowed, mode == "required", most) if allowed else None


def _read_function(tool: Any, source: str = "tools") -> Json:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            function: Json = tool["function"]
        case _:
            form = '{"type": "function", "function": {"name": ...}}'
            raise invalid(f"{source} takes only functions, as {form}; got {quote(tool)}")
    if not _NAME.fullmatch(name):
        raise invalid(f"a function's name must be 1 to 128 letters, digits or any of _-.:, got {quote(name)}")
    parameters = function.get("parameters")
    if parameters is not None and not (isinstance(parameters, dict) and parameters.get("type", "object") == "object"):
        raise invalid(f"the parameters of {quote(name)} must be the JSON schema of an object, got {quote(parameters)}")
    return function
