"""Samples a process tree's PSS from a process of its own, so that it does not hold the GIL of a client that is timed.

As a program, it takes the root's id, samples until its input ends, and prints the peak.
"""

import os
import re
import select
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from bench.errors import BenchError

INTERVAL_S = 0.25
_NICENESS = 10
_PSS = re.compile(r"^Pss:\s+(\d+) kB", re.MULTILINE)


@contextmanager
def watching_pss(root: int) -> Iterator[Callable[[], int]]:
    """Yields a function that ends the sampling and returns the peak in bytes."""
    command = (sys.executable, "-m", __name__, str(root))
    checkout = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=checkout, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sampler:

        def finish() -> int:
            peak, _ = sampler.communicate()
            if sampler.returncode:
                raise BenchError("the server's memory could not be sampled")
            return int(peak)

        yield finish


def tree_pss_bytes(root: int) -> int:
    """Returns the PSS of a process and those below it, of which any may end meanwhile."""
    total = 0
    for pid in (root, *(child.pid for child in psutil.Process(root).children(recursive=True))):
        with suppress(FileNotFoundError, ProcessLookupError):
            total += sum(int(kib) << 10 for kib in _PSS.findall(Path(f"/proc/{pid}/smaps_rollup").read_text()))
    return total


def main() -> None:
    os.nice(_NICENESS)
    root = int(sys.argv[1])
    peak = tree_pss_bytes(root)
    while not select.select([sys.stdin], [], [], INTERVAL_S)[0]:
        peak = max(peak, tree_pss_bytes(root))
    print(peak)


if __name__ == "__main__":
    main()
