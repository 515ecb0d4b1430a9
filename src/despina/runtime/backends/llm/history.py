"""Checks a chat's messages, and rewrites its tools, calls and results for a chat template that lacks them."""

import hashlib
import json
from typing import Any

from despina.core.errors import invalid, quote
from despina.runtime.backends.llm.parameters import parse_json
from despina.runtime.backends.llm.tools import Json

_SHOWN = ("name", "description", "parameters")
_HOW_TO_CALL = """To call a function, reply in exactly this form:
<tool_call>
{"name": "function name", "arguments": {"parameter name": "value"}}
</tool_call>
When you have its result, or need no function, answer in plain words."""
# Without this exchange, a small model seldom makes a call, and answers a result with another call.
_EXAMPLE: list[Json] = [
    {"role": "user", "content": "What is the population of Oslo?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "find_population", "arguments": {"place": "Oslo"}}}],
    },
    {"role": "tool", "name": "find_population", "content": "700000"},
    {"role": "assistant", "content": "The population of Oslo is 700000."},
]


def read_messages(text: str) -> list[Json]:
    """Returns the messages in the form that chat templates take: with arguments as objects, and no null content."""
    messages = parse_json("messages", text, list)
    names: dict[str, str] = {}  # of the function of each call
    for message in messages or [None]:
        if isinstance(message, dict) and (calls := message.get("tool_calls")):
            message["tool_calls"] = [*map(_read_call, calls if isinstance(calls, list) else [calls])]
            message["content"] = message.get("content") or ""
            names |= {each["id"]: each["function"]["name"] for each in message["tool_calls"]}
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise invalid(f"messages must be objects with the strings role and content, got {quote(text)}")
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)  # some templates ask only whether the key is there
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
    return list(messages)


def _read_call(call: Any) -> Json:
    match call:
        case {"function": {"name": str(name), **rest}}:
            arguments = rest.get("arguments") or {}
        case _:
            raise invalid(f"each of a message's tool_calls needs a function with a name, got {quote(call)}")
    if not isinstance(arguments, dict):
        arguments = parse_json(f"'arguments' in the call of {quote(name)}", str(arguments), dict)
    return {"id": str(call.get("id", "")), "type": "function", "function": {"name": name, "arguments": arguments}}


def shorten_ids(messages: list[Json]) -> None:
    """Replaces the id of each call by one of nine letters and digits, which Mistral's templates insist on."""
    for message in messages:
        for holder, key in [(message, "tool_call_id"), *((each, "id") for each in message.get("tool_calls", ()))]:
            if key in holder:
                holder[key] = hashlib.sha256(ascii(holder[key]).encode()).hexdigest()[:9]


def with_single_calls(messages: list[Json]) -> list[Json]:
    """Returns the messages with parallel calls as one turn each, followed by its result, as Llama 3 needs."""
    rewritten: list[Json] = []
    waiting: dict[str, Json] = {}
    for message in messages:
        if message["role"] != "tool":
            rewritten += waiting.values()
            waiting = {}
        elif turn := waiting.pop(str(message.get("tool_call_id")), None):
            rewritten.append(turn)
        calls = message.get("tool_calls", ())
        if len({each["id"] for each in calls}) == len(calls) > 1:
            waiting = {each["id"]: message | {"tool_calls": [each]} for each in calls}
        else:
            rewritten.append(message)
    return [*rewritten, *waiting.values()]


def with_calls_as_text(messages: list[Json]) -> list[Json]:
    """Returns the messages with each call as the assistant's text, and the results as a turn of the user."""
    turns: list[tuple[Json, list[str]]] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        calls = [json.dumps(each["function"], ensure_ascii=False) for each in message.get("tool_calls", ())]
        lines = [message["content"], *(f"<tool_call>\n{each}\n</tool_call>" for each in calls)]
        if is_result:
            lines = [f"The function {message.get('name', 'that you called')} returned: {message['content']}"]
        if follows_result and (is_result or message["role"] == "user"):  # many templates want roles to alternate
            turns[-1][1].extend(lines)
        else:
            turns.append(({"role": "user"} if is_result else {"role": message["role"]} if calls else message, lines))
        follows_result = is_result
    return [message | {"content": "\n".join(filter(None, lines))} for message, lines in turns]


def with_tool_instructions(messages: list[Json], functions: list[Json], has_system_role: bool) -> list[Json]:
    """Returns the messages with how to call a function at their start, and with any `functions` and an example."""
    system, rest = (messages[0], messages[1:]) if messages[0]["role"] == "system" else (None, messages)
    text = _HOW_TO_CALL
    if functions:
        listed = [
            json.dumps({key: each[key] for key in _SHOWN if each.get(key)}, ensure_ascii=False) for each in functions
        ]
        text = "\n".join(["You can call these functions:", *listed, "", text])
        rest = with_calls_as_text(_EXAMPLE) + rest
    if system:
        return [system | {"content": f"{system['content']}\n\n{text}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": text}, *rest]
    return [rest[0] | {"content": f"{text}\n\n{rest[0]['content']}"}, *rest[1:]]
