"""Builds the grammar of a reply: its reasoning, and then an answer in a given format, or tool calls."""

import json
from collections.abc import Callable

import llguidance

from despina.core.errors import invalid, quote
from despina.runtime.backends.llm.call_formats import CallFormat
from despina.runtime.backends.llm.grammar_check import subschemas
from despina.runtime.backends.llm.reply import ReplyPlan
from despina.runtime.backends.llm.structured import AnswerFormat
from despina.runtime.backends.llm.tools import Json, ToolUse

# One space after each comma and colon, and no other whitespace, of which a model may otherwise write no end.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
# Forcing would look ahead through all the text that the grammar fixes, which a regex can make gigabytes long.
_PRELUDE = '%llguidance {"no_forcing": true}\nTEXT: /(?s:.*)/'
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
_OPENING = {"additionalProperties", "patternProperties", "minProperties"}


def build_grammar(plan: ReplyPlan, token_of: Callable[[str], int | None], drops_space: bool) -> str:
    """Returns the JSON array of a reply's named grammars, of which the first refers to the others.

    `token_of` gives the special token for a text, if it has one. With `drops_space`, decoding drops a leading space.
    """

    def literal(text: str) -> str:
        return json.dumps(text) if (token := token_of(text)) is None else f"<[{token}]>"

    def text_until(rule: str, end: str) -> str:
        return f"{rule}{'[lazy]' * (token_of(end) is None)}: TEXT {literal(end)}"

    rules, parts, branches = [_PRELUDE], [], []
    try:
        if plan.answer:
            parts.append({"name": "answer", **_answer_grammar(plan.answer)})
            branches.append("@answer")
        if (tools := plan.tools) and (form := plan.call_format):
            parts += [_arguments_grammar(number, each) for number, each in enumerate(tools.callable.values())]
            rules += _call_rules(tools, form)
            rules += [f"{rule}: {literal(text)}" for rule in ("opener", "marker") if (text := getattr(form, rule))]
            if tools.is_required or plan.answer:
                branches.append("opener calls" if form.opener else "calls")
            elif form.opener:
                rules.append(text_until("preamble", form.opener))
                branches += ["TEXT", "preamble calls"]
            else:
                rules += _call_or_text_rules(tools, form)
                branches += ["NO_CALL", "whole_call"]
        start = '" " ' * drops_space
        if plan.reasoning:
            opener, closer = plan.reasoning
            rules.append(text_until("thought", closer))
            thought = r"thought /\n{1,2}/?"
            start += thought if plan.is_reasoning else f"({literal(opener)} {thought})?"
        rules.append(f"start: {start} ({' | '.join(branches)})")
        return json.dumps([{"name": "reply", "lark_grammar": "\n".join(rules)}, *parts], allow_nan=False)
    except RecursionError:
        raise invalid("the schema is nested too deeply; simplify it") from None
    except ValueError as error:
        raise invalid(f"the schema or grammar is invalid: {error}") from None


def _answer_grammar(answer: AnswerFormat) -> Json:
    if answer.kind == "json":
        return {"json_schema": _json_schema(answer.value, _JSON_OPTIONS)}
    if answer.kind == "grammar":
        return {"text": answer.value}
    if answer.kind == "regex":
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(answer.value, 'dw') or '(?:)'}/"}
    choices = " | ".join(json.dumps(each, ensure_ascii=False).replace("\x7f", r"\u007f") for each in answer.value)
    return {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"}


def _arguments_grammar(number: int, function: Json) -> Json:
    """Returns the grammar of a function's arguments. Unless it is strict, what llguidance lacks is ignored."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    options = _JSON_OPTIONS | ({} if function.get("strict") else _LENIENT)
    subject = f"the parameters of {quote(function['name'])}"
    return {"name": f"arguments{number}", "subject": subject, "json_schema": _json_schema(schema, options)}


def _call_rules(tools: ToolUse, form: CallFormat) -> list[str]:
    each_call = [
        form.call.replace("ARGUMENTS", f"@arguments{number}").replace("NAME", name)
        for number, name in enumerate(tools.callable)
    ]
    more = f" ({form.separator} call){{0,{tools.most_calls - 1}}}" if form.separator and tools.most_calls > 1 else ""
    return [f"call: {' | '.join(each_call)}", f"calls: {form.calls.replace('CALLS', f'call{more}')}"]


def _call_or_text_rules(tools: ToolUse, form: CallFormat) -> list[str]:
    """Returns the rules for a form without an opener, in which any text that does not begin as a call is an answer."""
    heads = [json.dumps(form.head.replace("NAME", name)) for name in tools.callable]
    tail = form.call.partition("ARGUMENTS")[2]
    calls = [f"{head} @arguments{number} {tail}" for number, head in enumerate(heads)]
    return [f"NO_CALL: TEXT & ~(({' | '.join(heads)}) TEXT)", f"whole_call: {' | '.join(calls)}"]


def _json_schema(schema: Json, options: Json) -> Json:
    """Returns a schema for llguidance, whose objects have only the properties that they list unless they say otherwise.

    A small model would invent properties without end. A schema that merges objects is left as it is.
    """
    schema = json.loads(json.dumps(schema))
    every = subschemas(schema)
    if not any(
        len(each.get("allOf") or ()) > 1 or (_COMBINING & {*each} and {"properties", "required"} & {*each})
        for each in every
    ):
        for each in every:
            listed, required = each.get("properties"), each.get("required", [])
            if isinstance(listed, dict) and isinstance(required, list) and not _OPENING & {*each}:
                each["additionalProperties"] = not all(str(name) in listed for name in required)
    return {**schema, "x-guidance": options}
