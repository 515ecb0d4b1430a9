"""Explains why a config does not parse. Protobuf stops at the first fault, and words it for those who know protobuf."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from google.protobuf import text_format

from despina.core.errors import listing, quote
from despina.core.spelling import spelling_hint
from despina.repository.config.fields import is_map
from despina.repository.config.parse.outline import OutlineNode, Token

Finding = tuple[int, str]  # a line, and what is wrong there

_CLOSERS = {"{": "}", "[": "]", "<": ">"}
_PUNCTUATION = frozenset("{}[]<>:,;")
_STRAY_MARKS = {
    "\"'": "opens a string that does not end on its line; close it, and write \\n for a line break",
    "=": "does not assign here; write ':' between a field and its value",
    "/": "is outside a string; put paths in quotes, and start comments with #",
    "$": "starts a placeholder that was never filled in; put the value in its place",
    "()": "does not make a list; use [ and ]",
}
_ESCAPE = re.compile(r"""\\(?:[abfnrtv\\?'"0-3]|[4-7](?![0-7]{2})|x[0-9a-fA-F]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|(.))""")
_FIELD_ALIASES = {
    "shape": "dims",
    **dict.fromkeys(("dtype", "type"), "data_type"),
    **dict.fromkeys(("batch_size", "max_batch"), "max_batch_size"),
    **dict.fromkeys(("model", "name"), "model_name"),
    "model_name": "name",
    "version": "model_version",
    "model_filename": "default_model_filename",
    "params": "parameters",
    "is_optional": "optional",
    "max_queue_delay_us": "max_queue_delay_microseconds",
}
_MICROSECONDS_IN = {"ms": 1000, "millis": 1000, "milliseconds": 1000, "s": 10**6, "sec": 10**6, "seconds": 10**6}
_ENUM_ALIASES = {
    "BYTES": "STRING",
    "STR": "STRING",
    "OBJECT": "STRING",
    "HALF": "FP16",
    "FLOAT16": "FP16",
    "FLOAT": "FP32",
    "FLOAT32": "FP32",
    "DOUBLE": "FP64",
    "FLOAT64": "FP64",
    "BFLOAT16": "BF16",
    "INT": "INT32",
    "LONG": "INT64",
    "CUDA": "GPU",
}


def find_bad_escapes(tokens: list[Token]) -> Iterator[Finding]:
    for token in tokens:
        if token.kind == "string" and any(match[1] for match in _ESCAPE.finditer(token.text)):
            yield token.line, "a backslash in this string starts no escape; write \\\\ for it, or / in a path"


def explain(tokens: list[Token], outline: OutlineNode, descriptor: Any) -> list[Finding]:
    """Returns every syntax error that is certain. Each stage runs only if those before found nothing."""
    if tokens and tokens[0].text == "{":
        return [(tokens[0].line, 'this looks like JSON; write protobuf text: no outer braces, and name: "value"')]
    return (
        list(_find_stray_characters(tokens))
        or list(_find_unbalanced_brackets(tokens))
        or list(_find_misplaced_punctuation(tokens))
        or list(_find_schema_errors(outline, descriptor))
    )


def guess_enum_name(written: str, enum: Any) -> str | None:
    """Returns the enum's name for a value that is spelt otherwise elsewhere, such as TYPE_FP32 for float32."""
    bare = written.upper().removeprefix("TYPE_").removeprefix("KIND_")
    bare = _ENUM_ALIASES.get(bare, bare)
    return next((name for name in _enum_names(enum) if name == bare or name.endswith("_" + bare)), None)


def enum_hint(written: str, enum: Any) -> str:
    """Returns the fix to suggest for a name that is not one of an enum's."""
    if meant := guess_enum_name(written, enum):
        return f"write {meant}"
    names = _enum_names(enum)
    return f"write one of {', '.join(names)}{spelling_hint(written, names)}"


def _enum_names(enum: Any) -> list[str]:
    return [name for name in enum.values_by_name if name != "TYPE_INVALID"]


def _find_stray_characters(tokens: list[Token]) -> Iterator[Finding]:
    reported = 0
    for token in tokens:
        if token.kind == "mark" and token.text not in _PUNCTUATION and token.line != reported:
            reported = token.line
            advice = next((text for marks, text in _STRAY_MARKS.items() if token.text in marks), None)
            if not token.text.isascii():
                advice = f"(U+{ord(token.text):04X}) is not ASCII; retype it as a plain character, or remove it"
            yield token.line, f"{quote(token.text)} {advice or 'is outside a string; remove it, or add quotes'}"


def _find_unbalanced_brackets(tokens: list[Token]) -> Iterator[Finding]:
    opened: list[Token] = []
    for token in tokens:
        if token.text in _CLOSERS:
            opened.append(token)
        elif token.text in _CLOSERS.values():
            if not opened:
                yield token.line, f"this '{token.text}' closes nothing; remove it"
                return
            opener = opened.pop()
            if token.text != _CLOSERS[opener.text]:
                fix = f"add '{_CLOSERS[opener.text]}' before it, or remove it"
                yield token.line, f"'{token.text}' comes while the '{opener.text}' of line {opener.line} is open; {fix}"
                return
    if opened:
        yield opened[-1].line, f"this '{opened[-1].text}' is never closed; add its '{_CLOSERS[opened[-1].text]}'"


def _find_misplaced_punctuation(tokens: list[Token]) -> Iterator[Finding]:
    opened: list[str] = []
    for token, following in pairwise(tokens):
        if token.text in _CLOSERS:
            opened.append(token.text)
        elif token.text in _CLOSERS.values():
            opened.pop()
        in_list = opened[-1:] == ["["]
        if in_list and (token.text, following.text) == (",", "]"):
            yield token.line, "a list cannot end in a comma; remove the one before ']'"
        elif in_list and (token.text == "}" or token.kind == "word") and following.text not in (",", "]", ":"):
            yield token.line, f"the items of a list need commas between them; add one after {quote(token.text)}"
        elif in_list and following.text == ":":
            yield token.line, f"the field {quote(token.text)} stands directly in a list; put each item in {{ }}"
        elif token.kind == "string" and following.text == ":":
            yield token.line, f"the field name {token.text} is in quotes, as in JSON; remove them"
        elif token.text == ":" and following.text in (",", ";", "}", "]"):
            yield token.line, "a value is missing after ':'; add it, or remove the field"


def _find_schema_errors(block: OutlineNode, descriptor: Any) -> Iterator[Finding]:
    """Yields the fields of a block, at any depth, that are unknown, repeated, exclusive or have a wrong value."""
    seen: dict[str, OutlineNode] = {}  # by field, or by the oneof that the field is in
    for node in block.children:
        field = descriptor.fields_by_name.get(node.name)
        if field is None:
            if seen.setdefault(node.name, node) is node:
                yield node.name_line or node.line, _explain_unknown_field(node.name, block, descriptor)
            continue
        first = seen.setdefault(field.containing_oneof.name if field.containing_oneof else field.name, node)
        if node.in_list and not field.is_repeated:
            if first is node:
                yield node.line, f"{node.name} takes one value, not a list; remove the [ ]"
        elif first.name != node.name:
            yield node.line, f"{node.name} cannot stand with {first.name} (line {first.line}); keep one of them"
        elif first is not node and not field.is_repeated:
            yield node.line, f"{node.name} is already set on line {first.line}; keep one of the two"
        elif field.message_type and node.scalar is None:
            yield from _find_schema_errors(node, field.message_type)
        elif problem := _value_problem(node, field):
            yield node.line, problem


def _explain_unknown_field(name: str, block: OutlineNode, descriptor: Any) -> str:
    """Returns the message for a field that `block` cannot have, with the likeliest fix: rename, move or remove it."""
    known = list(descriptor.fields_by_name)
    problem = f"{block.name or 'a config'} has no field {quote(name)}"
    if known == ["key", "value"] or (block.name == "value" and known == ["string_value"]):
        value = '{ string_value: "TEXT" }' if known == ["string_value"] else "..."
        return f'{problem}; write each item as {{ key: "NAME" value: {value} }}'
    if _FIELD_ALIASES.get(name) in known:
        return f"{problem}; write {_FIELD_ALIASES[name]}"
    stem, _, unit = name.lower().rpartition("_")
    if f"{stem}_microseconds" in known and unit in _MICROSECONDS_IN:
        return f"{problem}; write {stem}_microseconds, with {_MICROSECONDS_IN[unit]:,} times the value"
    if close := spelling_hint(name, known):
        return f"{problem}; correct the name{close}"
    blocks = [field for field in descriptor.fields if field.message_type and name in field.message_type.fields_by_name]
    if blocks and name not in ("type", "kind"):
        return f"{problem}; move it inside " + " or ".join(f"{field.name} {{ }}" for field in blocks)
    if block.name and name in descriptor.file.message_types_by_name["ModelConfig"].fields_by_name:
        return f"{problem}; move it out of {block.name} {{ }}, to the top level"
    return f"{problem}; remove it, or use one of {listing(known)}"


def _value_problem(node: OutlineNode, field: Any) -> str | None:
    """Returns why a value does not suit its field's type, and the fix; or None if it does."""
    if node.scalar is None:
        form = "[a, b]" if field.is_repeated else "VALUE"
        return f"{node.name} takes a plain value, not a block; write {node.name}: {form}"
    text, quoted = node.scalar.text, node.scalar.kind == "string"
    bare = text[1:-1] if quoted else text
    if field.message_type:
        inner = "key" if is_map(field) else next(iter(field.message_type.fields_by_name), "")
        return f"{node.name} takes a block, not {quote(bare)}; write {node.name} {{ {inner and inner + ': ... '}}}"
    if field.type == field.TYPE_STRING:
        return None if quoted else f'{node.name} takes text in quotes; write {node.name}: "{bare}"'
    parse, hint = _parser_and_hint(bare, field)
    try:
        parse()
    except ValueError:
        return f"{quote(bare)} is not a valid {node.name}; {hint}"
    return f"{node.name} is written without quotes; write {bare}" if quoted else None


def _parser_and_hint(text: str, field: Any) -> tuple[Callable[[], object], str]:
    """Returns a call that parses `text` as the field's type, and the fix to suggest if that raises ValueError."""
    if field.enum_type:
        return partial(text_format.ParseEnum, field, text), enum_hint(text, field.enum_type)
    if field.type == field.TYPE_BOOL:
        return partial(text_format.ParseBool, text), "write true or false"
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return partial(text_format.ParseFloat, text), "write a number"
    is_signed = field.type in (field.TYPE_INT32, field.TYPE_INT64)
    is_long = field.type in (field.TYPE_INT64, field.TYPE_UINT64)
    parse = partial(text_format.ParseInteger, text.replace(" ", ""), is_signed, is_long)
    if field.name in ("dims", "shape"):
        return parse, "write a whole number, or -1 for a size that varies"
    most = 2 ** ((64 if is_long else 32) - is_signed) - 1
    return parse, f"write a whole number from 0 to {most}, in digits alone"
