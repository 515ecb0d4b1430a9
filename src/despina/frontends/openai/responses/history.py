"""Turns the items of `input` into a chat's messages, and shortens a chat that is too long."""

from typing import Any, Literal, TypeVar

import msgspec

from despina.core.errors import quote
from despina.frontends.openai.completions import Json
from despina.frontends.openai.errors import BadParameter

T = TypeVar("T")

_TEXT_MEMBERS = {"input_text": "text", "output_text": "text", "reasoning_text": "text", "refusal": "refusal"}
_TEXT_MEMBERS["text"] = "text"  # a chat's part, which programs send here too
_DROPPED_SHARE = 0.25


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any]


class _FunctionCall(msgspec.Struct):
    call_id: str
    name: str
    arguments: str


class _FunctionCallOutput(msgspec.Struct):
    call_id: str
    output: str | list[Any]


class _Reasoning(msgspec.Struct):
    content: list[Any] | None = None


def convert(value: object, kind: type[T], parameter: str) -> T:
    """Returns a parameter's value as a `kind`. Raises BadParameter."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem = str(error)[:300].replace("`$", f"`{parameter}")
        raise BadParameter(parameter, f"{quote(parameter)} is not valid: {problem}; got {quote(value)}") from None


def read_messages(instructions: str | None, items: str | list[Any]) -> list[Json]:
    """Returns the messages for a call's `instructions` and `input`. Raises BadParameter."""
    history = _History(instructions)
    for index, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
        history.add(convert(item, Json, f"input[{index}]"), f"input[{index}]")
    if not history.messages:
        raise BadParameter("input", "'input' has no message; send a string, or at least one message")
    return history.messages


class _History:
    """Builds messages from items. An answer's reasoning, text and calls are several items, but one message."""

    def __init__(self, instructions: str | None) -> None:
        self.messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
        self._reasoning = ""  # for the answer that comes next
        self._call_ids: set[str] = set()

    def add(self, item: Json, where: str) -> None:
        kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
        if kind == "message":
            message = convert(item, _Message, where)
            self._add_message(message.role, _text(message.content, f"{where}.content"))
        elif kind == "function_call":
            call = convert(item, _FunctionCall, where)
            self._call_ids.add(call.call_id)
            function = {"name": call.name, "arguments": call.arguments}
            calls = self._answer(continues=True).setdefault("tool_calls", [])
            calls.append({"id": call.call_id, "type": "function", "function": function})
        elif kind == "function_call_output":
            self._add_output(convert(item, _FunctionCallOutput, where), where)
        elif kind == "reasoning":
            self._reasoning += _text(convert(item, _Reasoning, where).content or [], f"{where}.content")
        elif kind == "item_reference":
            raise BadParameter(where, f"{where} refers to a stored item, but nothing is stored; send the item itself")
        else:
            supported = "send only message, function_call, function_call_output and reasoning items"
            raise BadParameter(where, f"{where} has the type {quote(kind)}, which is not supported; {supported}")

    def _add_message(self, role: str, text: str) -> None:
        role = "system" if role == "developer" else role
        if role == "assistant":
            # Text after a call must not come between the call and its output.
            self._answer(continues=bool(self.messages) and "tool_calls" in self.messages[-1])["content"] += text
            return
        self._reasoning = ""
        if role == "system" and [each["role"] for each in self.messages[:2]] == ["system"]:
            self.messages[0]["content"] += f"\n\n{text}"  # many templates take only one system message
        else:
            self.messages.append({"role": role, "content": text})

    def _add_output(self, result: _FunctionCallOutput, where: str) -> None:
        if result.call_id not in self._call_ids:
            problem = f"{where} is the output of the call {quote(result.call_id)}, which no earlier item makes"
            raise BadParameter(where, f"{problem}; nothing is stored, so send the function_call item before it")
        content = _text(result.output, f"{where}.output")
        self.messages.append({"role": "tool", "tool_call_id": result.call_id, "content": content})

    def _answer(self, continues: bool) -> Json:
        """Returns the assistant's message to add to: the last one if it `continues` that, or else a new one."""
        if not (continues and self.messages and self.messages[-1]["role"] == "assistant"):
            self.messages.append({"role": "assistant", "content": ""})
        answer = self.messages[-1]
        if self._reasoning:
            answer["reasoning_content"], self._reasoning = answer.get("reasoning_content", "") + self._reasoning, ""
        return answer


def _text(content: str | list[Any], where: str) -> str:
    """Returns content as one text, with a line for each part, as in a chat."""
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        member = _TEXT_MEMBERS.get(kind) if isinstance(part, dict) and type(kind := part.get("type")) is str else None
        if member is None or not isinstance(part.get(member), str):
            problem = "only text is supported, not images, files or audio; send input_text or output_text parts"
            raise BadParameter(f"{where}[{index}]", f"{problem}, got {quote(part)}")
        texts.append(part[member])
    return "\n".join(texts)


def without_oldest(messages: list[Json]) -> list[Json]:
    """Returns a chat without its oldest quarter, or as much of that as can go.

    Whole turns go first, then the earlier steps of the last turn, so that a call never parts from its output. System
    messages, the last user message and the last step stay.
    """
    last_user = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=-1)
    groups: list[list[int]] = [[]]
    for index, message in enumerate(messages):
        if message["role"] == ("user" if index <= last_user else "assistant"):
            groups.append([])
        if message["role"] != "system" and index != last_user:
            groups[-1].append(index)
    sizes = [len(msgspec.json.encode(each)) for each in messages]
    surplus = sum(sizes) * _DROPPED_SHARE
    dropped: set[int] = set()
    for group in groups[:-1]:
        if surplus > 0:
            dropped.update(group)
            surplus -= sum(sizes[index] for index in group)
    return [each for index, each in enumerate(messages) if index not in dropped]
