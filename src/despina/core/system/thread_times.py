"""How long a process's threads have run, and have waited for a core. Only Linux tells."""

import contextlib
import os
from typing import NamedTuple

_MOST_THREADS = 512  # each costs a read
_WORKING_SHARE = 0.01  # of the time; less is housekeeping

ThreadTimes = dict[str, tuple[int, int]]  # by thread: the nanoseconds that it has run, and waited


class CpuUse(NamedTuple):
    """How long a process's threads ran, and waited for a core, between two readings."""

    ran_ns: int
    waited_ns: int
    threads: int  # that had work


def read_threads(pid: int) -> ThreadTimes:
    """Returns how long each thread of a process has run and has waited for a core."""
    reading, tasks = {}, f"/proc/{pid}/task"
    with contextlib.suppress(OSError):
        for thread in os.listdir(tasks)[:_MOST_THREADS]:
            with contextlib.suppress(OSError, ValueError), open(f"{tasks}/{thread}/schedstat", "rb", 0) as file:
                ran, waited, _ = file.read(100).split()
                reading[thread] = int(ran), int(waited)
    return reading


def use_between(before: ThreadTimes, after: ThreadTimes, span_ns: int) -> CpuUse:
    """Returns the CPU use between two results of `read_threads`. A thread that has ended meanwhile is not counted."""
    ran_ns = waited_ns = threads = 0
    for thread, (ran, waited) in after.items():
        ran_before, waited_before = before.get(thread, (0, 0))
        ran, waited = max(ran - ran_before, 0), max(waited - waited_before, 0)
        ran_ns, waited_ns = ran_ns + ran, waited_ns + waited
        threads += ran + waited > _WORKING_SHARE * span_ns
    return CpuUse(ran_ns, waited_ns, threads)
