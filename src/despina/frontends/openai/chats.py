"""Reads the messages and tools of a chat, and the format that an answer must have."""

import json
from collections.abc import Collection
from typing import Any

from despina.core.errors import listing, quote
from despina.frontends.openai.body import OpenAiBody
from despina.frontends.openai.errors import BadParameter

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# What a message of a role may have beside its role, content and name.
_MEMBERS = {"assistant": ("tool_calls", "reasoning", "reasoning_content"), "tool": ("tool_call_id",)}
_ECHOED = ("parsed", "annotations")  # clients send back what they have added to a reply
GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


def read_chat(body: OpenAiBody, inputs: Collection[str]) -> dict[str, Any]:
    """Returns the values that a chat gives to a model's `inputs`. Raises BadParameter if it lacks one of them."""
    chat: dict[str, Any] = {"messages": json.dumps([*map(_read_message, body.require("messages", list))])}
    tools, choice = body.take("tools", list), body.take("tool_choice", str, dict)
    is_parallel = body.take("parallel_tool_calls", bool, default=True)
    if tools:
        chat["tools"] = json.dumps(tools)
    if choice not in (None, "auto") and (tools or choice != "none"):
        chat["tool_choice"] = choice if isinstance(choice, str) else json.dumps(choice)
    if tools and not is_parallel:
        chat["parallel_tool_calls"] = False
    effort = body.take("reasoning_effort", str)
    # Chat templates that can vary their reasoning read one of these.
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    if variables := variables | body.take("chat_template_kwargs", dict, default={}):
        chat["chat_template_kwargs"] = json.dumps(variables)
    if lacking := [name for name in chat if name != "messages" and name not in inputs]:
        name = "reasoning_effort" if effort and lacking[0] == "chat_template_kwargs" else lacking[0]
        problem = f"the parameter {quote(name)} is not supported by this model, which has no input {quote(lacking[0])}"
        raise BadParameter(name, f"{problem}; leave it out")
    return chat


def read_format(body: OpenAiBody) -> tuple[str, dict[str, Any]] | None:
    """Returns the parameter that constrains the answer, if one does, and its value as vLLM's `structured_outputs`."""
    asked = {name: {name.removeprefix("guided_"): value} for name in GUIDED if (value := body.take(name)) is not None}
    if outputs := body.take("structured_outputs", dict):
        asked["structured_outputs"] = outputs
    match body.take("response_format", dict):
        case None | {"type": "text"}:
            pass
        case {"type": "json_object"}:
            asked["response_format"] = {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            asked["response_format"] = {"json": schema}
        case other:
            forms = "text, json_object, or json_schema with the schema in json_schema.schema"
            raise BadParameter("response_format", f"the type of 'response_format' must be {forms}; got {quote(other)}")
    if len(asked) > 1:
        raise BadParameter(next(iter(asked)), f"an answer can have only one format, got {listing(asked)}")
    return next(iter(asked.items()), None)


def _read_message(message: object) -> dict[str, Any]:
    """Checks a chat message, and returns it with a plain role and its text parts joined."""
    if not (isinstance(message, dict) and isinstance(role := message.get("role"), str) and role in _ROLES):
        raise BadParameter("messages", f"a message needs a role, one of {', '.join(_ROLES)}; got {quote(message)}")
    members = {
        key: value for key, value in message.items() if value and key not in ("role", "content", "name", *_ECHOED)
    }
    if extra := [key for key in members if key not in _MEMBERS.get(role, ())]:
        raise BadParameter("messages", f"a {role} message's {quote(extra[0])} is not supported; leave it out")
    if role == "tool" and not isinstance(members.get("tool_call_id"), str):
        raise BadParameter("messages", "a tool message needs the tool_call_id of the call that it answers")
    content = "" if message.get("content") is None and role == "assistant" else message.get("content")
    parts: list[Any] = content if isinstance(content, list) else [{"type": "text", "text": content}]
    for part in parts:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise BadParameter("messages", f"only text is supported as a message's content, got {quote(part)}")
    name = {"name": str(message["name"])} if message.get("name") else {}
    return {"role": _ROLES[role], "content": "\n".join(part["text"] for part in parts), **name, **members}
