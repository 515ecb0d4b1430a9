"""The targets. Each is a module with:

check(data)        raises on a finding
seeds()            inputs to start from
mutate(data, rng)  a similar input of sound structure, or None
WORDS              for the fuzzer to insert
"""

import importlib
from pathlib import Path

NAMES = sorted(file.stem for file in Path(__file__).with_name("targets").glob("*.py"))


def load(name):
    return importlib.import_module(f"tests.fuzz.targets.{name}")
