"""Compiles a client's grammar in a process of its own, where one that overflows the stack or never ends harms nobody.

That process runs this file as a script, so the file imports nothing from Despina.
"""

import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

_CPU_SECONDS = 1
_WALL_SECONDS = 30  # for a busy host
_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than any thread has that compiles the grammar again


def checked_grammar(parts: str) -> str:
    """Returns llguidance's grammar for a JSON array of named grammars. Raises ValueError if it is bad."""
    import llguidance

    command = [sys.executable, "-I", "-S", __file__, str(Path(llguidance.__file__).parents[1])]
    done = subprocess.run(command, input=parts.encode(), capture_output=True, timeout=_WALL_SECONDS, check=False)
    if done.returncode < 0:
        raise ValueError("it is too large or too deeply nested to compile; simplify it")
    if done.returncode or not done.stdout:
        raise RuntimeError(f"cannot check a grammar: {done.stderr.decode(errors='replace')[-1000:]}")
    grammar, problem = json.loads(done.stdout)
    if problem:
        raise ValueError(problem)
    return str(grammar)


def _compile(parts: list[dict[str, Any]]) -> tuple[str, str]:
    """Returns the grammar, with any GBNF turned into Lark, and what is wrong with it or an empty string."""
    import llguidance
    from llguidance.gbnf_to_lark import any_to_lark

    def problem_in(some: list[dict[str, Any]]) -> str:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        is_bad, messages = llguidance.LLMatcher.validate_grammar_with_warnings(
            json.dumps({"grammars": some}), limits=limits
        )
        return str(messages[0]) if is_bad else ""

    try:
        for part in parts:
            if "text" in part:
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
    sys.path.append(sys.argv[1])
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: json.dump(_compile(json.load(sys.stdin)), sys.stdout)).start()
