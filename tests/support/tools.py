"""Runs a `despina` command as a user would."""

import subprocess
import sys


def despina(*arguments, timeout=100, **options):
    command = [sys.executable, "-m", "despina", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
