"""Asks the Python of a model's own environment what it makes of the model's files, without running any of them."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from despina.repository.config.faults import Fault
from despina.tools.check.python.files import PythonFiles
from despina.workers.environments.activation import run_command
from despina.workers.process import Interpreter

_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.util, json
with open(sys.argv[1]) as exchange:
    modules, files = json.load(exchange)
errors = []
for file in files:
    try:
        with open(file, "rb") as source:
            compile(source.read(), file, "exec", dont_inherit=True)
    except SyntaxError as error:
        errors.append([file, error.lineno, error.msg])
    except (OSError, ValueError, RecursionError, MemoryError):
        pass
found = [name for name in modules if name in sys.modules or importlib.util.find_spec(name)]
with open(sys.argv[1], "w") as exchange:
    json.dump([found, errors, "%d.%d" % sys.version_info[:2]], exchange)
"""


class EnvironmentFacts(NamedTuple):
    """What a model's own Python says about the files that the model needs."""

    installed: frozenset[str]  # of the modules that they import
    syntax_errors: dict[Path, Fault]


async def ask_environment(interpreter: Interpreter, files: PythonFiles) -> EnvironmentFacts | None:
    """Returns which imports the interpreter can find and which files it cannot compile, or None if it fails."""
    modules = sorted({module for _, _, module in files.required_imports()})
    with tempfile.TemporaryDirectory(prefix="despina-probe-") as folder:
        exchange = Path(folder, "facts.json")
        exchange.write_text(json.dumps([modules, [*map(str, files.needed)]]))
        if await run_command(interpreter.path, "-c", _PROBE, exchange, env=interpreter.variables):
            return None
        installed, errors, version = json.loads(exchange.read_bytes())
    fix = "correct it, or make the environment with the Python that it is written for"
    faults = [
        Fault(Path(file), line, f"SyntaxError in the environment's Python {version}: {problem}; {fix}")
        for file, line, problem in errors
    ]
    return EnvironmentFacts(frozenset(installed), {fault.file: fault for fault in faults})
