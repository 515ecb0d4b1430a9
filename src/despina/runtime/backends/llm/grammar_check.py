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


def _compile(parts: list[dict[str, Any]]) -> tuple[str, str]:
    """Returns the grammar, with any GBNF turned into Lark, and what is wrong with it or an empty string."""
    from llguidance import _lib

    def problem_in(some: list[dict[str, Any]]) -> str:
        limits = _lib.LLParserLimits(verbose_errors=False)
        is_bad, messages = _lib.LLMatcher.validate_grammar_with_warnings(json.dumps({"grammars": some}), limits=limits)
        return str(messages[0]) if is_bad else ""

    try:
        for part in parts:
            if "text" in part:
                from llguidance.gbnf_to_lark import any_to_lark

                part["lark_grammar"] = any_to_lark(part.pop("text"))
    except Exception as error:
        return "", f"it is neither Lark nor GBNF: {error}"
    subjects = [part.pop("subject", "") for part in parts]
    if not (problem := problem_in(parts)):
        return json.dumps({"grammars": parts}), ""
    alone = (
        f"{subject}: {its}"
        for subject, part in zip(subjects, parts, strict=True)
        if subject and (its := problem_in([part]))
    )
    return "", next(alone, problem)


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
