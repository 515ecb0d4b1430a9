"""Fuzzes the parsers with atheris, one target after another. A finding belongs in findings.py once it is mended."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz.catalog import NAMES, load

_GRACE_SECONDS = 300  # for importing, and for reading a corpus that has grown


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(NAMES)}; by default all")
    parser.add_argument("--seconds", type=int, default=60, help="for each target (default: %(default)s)")
    parser.add_argument("--corpus", type=Path, help="a folder that keeps inputs between runs; by default a new one")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run this one input, without atheris")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(NAMES):
        parser.error(f"no target is named {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    if arguments.seconds < 1:
        parser.error("--seconds must be at least 1")
    if arguments.replay:
        if len(arguments.targets) != 1:
            parser.error("--replay needs one target")
        load(arguments.targets[0]).check(arguments.replay.read_bytes())
        return 0
    root = (arguments.corpus or Path(tempfile.mkdtemp(prefix="despina-fuzz-"))).resolve()
    print(f"Inputs and logs are in {root}", flush=True)
    results = [_fuzz(name, root / name, arguments.seconds) for name in arguments.targets or NAMES]
    return 0 if all(results) else 1


def _fuzz(name, folder, seconds):
    """False after a finding. Each target has a process of its own, since libFuzzer ends the one that it runs in."""
    folder.mkdir(parents=True, exist_ok=True)
    log_file = folder / "log"
    command = [sys.executable, "-m", "tests.fuzz.driver", name, str(folder), str(seconds)]
    with log_file.open("wb") as log:
        try:
            status = subprocess.run(command, stdout=log, stderr=log, timeout=seconds + _GRACE_SECONDS).returncode
        except subprocess.TimeoutExpired:
            status = 1
    log = log_file.read_text(errors="replace")
    runs, edges = (re.findall(pattern, log) or ["0"] for pattern in (r"executed_units: (\d+)", r" cov: (\d+)"))
    print(f"{name:14} {int(runs[-1]):9,} runs {int(edges[-1]):6,} edges  {'FAILED' if status else 'ok'}", flush=True)
    if status:
        print(*(line[:200] for line in log.splitlines()[-40:]), sep="\n")
        for file in re.findall(r"Test unit written to (.+)", log):
            print(f"To see it again: python -m tests.fuzz {name} --replay {file}", flush=True)
    return not status


if __name__ == "__main__":
    sys.exit(main())
