"""A script that tries to compile a client's grammar, so that one that overflows the stack or never ends harms nobody.

It takes llguidance's folder as its argument, reads a JSON array of named grammars, and prints the JSON of `_compile`.
A request waits for it, so it imports as little as it can.
"""

import contextlib
import json
import resource
import signal
import sys
import threading
import types
from typing import Any

_CPU_SECONDS = 1
_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than any thread has that compiles the grammar again
# Even when lenient, llguidance refuses a regex that Rust lacks, and a bound at the end of its type's range.
_NOT_ALWAYS_ENFORCEABLE = ("pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def _compile(parts: list[dict[str, Any]]) -> tuple[str, str]:
    """Returns the grammar, with any GBNF turned into Lark, and what is wrong with it or an empty string."""
    try:
        for part in parts:
            if "text" in part:
                from llguidance.gbnf_to_lark import any_to_lark

                part["lark_grammar"] = any_to_lark(part.pop("text"))
    except Exception as error:
        return "", f"it is neither Lark nor GBNF: {error}"
    subjects = [part.pop("subject", "") for part in parts]
    problem = _problem_in(parts)
    if problem and any([*map(_drop_unenforceable, parts)]):
        problem = _problem_in(parts)
    if not problem:
        return json.dumps({"grammars": parts}), ""
    alone = (
        f"{subject}: {its}"
        for subject, part in zip(subjects, parts, strict=True)
        if subject and (its := _problem_in([part]))
    )
    return "", next(alone, problem)


def _problem_in(parts: list[dict[str, Any]]) -> str:
    from llguidance import _lib

    limits = _lib.LLParserLimits(verbose_errors=False)
    is_bad, messages = _lib.LLMatcher.validate_grammar_with_warnings(json.dumps({"grammars": parts}), limits=limits)
    return str(messages[0]) if is_bad else ""


def _drop_unenforceable(part: dict[str, Any]) -> bool:
    """Removes the patterns and bounds that llguidance refuses from a lenient schema. Returns whether there were any."""
    schema = part.get("json_schema")
    if not (schema and schema["x-guidance"].get("lenient") and _problem_in([part])):
        return False
    refused = [
        (each, keyword)
        for each in subschemas(schema)
        for keyword in _NOT_ALWAYS_ENFORCEABLE
        if keyword in each and _problem_in([{"json_schema": {key: each[key] for key in {"type", keyword} & {*each}}}])
    ]
    for each, keyword in refused:
        del each[keyword]
    return bool(refused)


def subschemas(schema: Any) -> list[dict[str, Any]]:
    """Returns a schema and all those in it."""
    if isinstance(schema, list):
        return [found for each in schema for found in subschemas(each)]
    if not isinstance(schema, dict):
        return []
    if not isinstance(schema.get("allOf", []), list):
        raise ValueError("allOf must be an array")
    inner = [schema.get(key) for key in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")]
    named = [schema.get(key) for key in ("properties", "patternProperties", "$defs", "definitions")]
    return [schema, *subschemas(inner + [[*each.values()] for each in named if isinstance(each, dict)])]


if __name__ == "__main__":
    sys.modules["llguidance"] = package = types.ModuleType("llguidance")  # its __init__ would take most of the time
    package.__path__ = [sys.argv[1]]
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: json.dump(_compile(json.load(sys.stdin)), sys.stdout)).start()
