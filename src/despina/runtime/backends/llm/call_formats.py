"""The forms in which models write tool calls: how to recognise, constrain and parse each."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CallFormat:
    """One form of tool calls. Its grammar is in Lark, and may use the rules `opener` and `marker`."""

    sign: str  # a regex for how a chat template writes a call of the function `probe`
    field: dict[str, Any]  # `tool_calls` in a response template of transformers
    opener: str = ""  # what begins the calls; without one, they are the whole answer
    marker: str = ""  # another delimiter that may be a special token
    call: str = ""  # the grammar of a call, with NAME and ARGUMENTS; empty if the arguments are not JSON
    head: str = ""  # without an opener: the text before the arguments, with NAME
    separator: str = ""  # between calls; empty if there can be only one
    calls: str = "CALLS"  # all that follows the opener


_SPACE = r"\s{0,8}"
# Looks behind for a place outside JSON's strings, and for only whole strings since: an argument may hold a delimiter.
_NOT_IN_STRING = r'(?<=(?:\n|\[ARGS\]|\{"\w+")(?:[^"\\\n]|"(?:[^"\\\n]|\\.)*")*?)'
_WHOLE = {"type": "function", "function": "{content}"}
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}

# Also the form that a model without one of its own is asked for.
HERMES = CallFormat(
    r'<tool_call>\s*\{\s*"name"',
    {
        "open_pattern": f"{_SPACE}<tool_call>",
        "close_pattern": f"</tool_call>{_NOT_IN_STRING}",
        "content": "json",
        "transform": _WHOLE,
    },
    opener="<tool_call>",
    marker="</tool_call>",
    call=r'"\n{\"name\": \"NAME\", \"arguments\": " ARGUMENTS "}\n" marker',
    separator=r'"\n" opener',
)
_QWEN_XML = CallFormat(
    r"<tool_call>\s*<function=probe>",
    {
        "open_pattern": rf"{_SPACE}<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": _NAMED,
    },
)
_LLAMA = CallFormat(
    r'\{"name": "probe", "parameters": ',
    {
        "open_pattern": r'\A\{"name": "(?P<name>[^"]+)", "parameters": ',
        "close_pattern": r"\}\Z",
        "content": "json",
        "transform": _NAMED,
    },
    head='{"name": "NAME", "parameters": ',
    # In the pieces that JSON has, or the lexer could not tell a call from an answer in JSON.
    call=r'"{" "\"name\"" ": " "\"NAME\"" ", " "\"parameters\"" ": " ARGUMENTS "}"',
)
_MISTRAL_LIST = CallFormat(
    r"\[TOOL_CALLS\] ?\[",
    {
        "open_pattern": rf"{_SPACE}\[TOOL_CALLS\]",
        "content": "json",
        "transform_each": True,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
    },
    opener="[TOOL_CALLS]",
    call=r'"{\"name\": \"NAME\", \"arguments\": " ARGUMENTS /, "id": "[A-Za-z0-9]{9}"/? "}"',
    separator='", "',
    calls='" "? "[" CALLS "]"',
)
_MISTRAL = CallFormat(
    r"\[TOOL_CALLS\]probe",
    {
        "open_pattern": rf"{_SPACE}\[TOOL_CALLS\](?P<name>[^\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": rf"(?=\[TOOL_CALLS\]{_NOT_IN_STRING})",
        "content": "json",
        "transform": _NAMED,
    },
    opener="[TOOL_CALLS]",
    marker="[ARGS]",
    call='"NAME" marker ARGUMENTS',
    separator="opener",
)
FORMATS = (_QWEN_XML, HERMES, _MISTRAL_LIST, _MISTRAL, _LLAMA)
