"""Readings of CPU time and memory that are fine enough for one unit's share. psutil's come in ticks of 10 ms."""

import ctypes
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BenchError
from bench.serving.monitor import arena_bytes
from bench.serving.process import RunningServer

# The server's once-a-second bookkeeping goes on for a moment after its last request.
SETTLE_S = 2.5
IDLE_S = 2.0
PEAK_INTERVAL_S = 0.005
_ANONYMOUS = re.compile(r"^RssAnon:\s+(\d+) kB", re.MULTILINE)
_PROPORTIONAL = re.compile(r"^Pss_Anon:\s+(\d+) kB", re.MULTILINE)


@dataclass
class TimeSpent:
    """The wall time and CPU time of a `measuring_time` block, filled in when it ends."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0


@dataclass
class PeakMemory:
    """The most memory above idle that a `measuring_peak_memory` block has seen."""

    bytes_added: int = 0


@contextmanager
def measuring_time(pids: Sequence[int]) -> Iterator[TimeSpent]:
    clocks = [_cpu_clock(pid) for pid in pids]
    spent = TimeSpent()
    cpu_before, began = sum(map(time.clock_gettime, clocks)), time.perf_counter()
    yield spent
    spent.seconds = time.perf_counter() - began
    spent.cpu_seconds = sum(map(time.clock_gettime, clocks)) - cpu_before


def idle_cpu_us_per_s(server: RunningServer) -> float:
    time.sleep(SETTLE_S)
    with measuring_time(server.pids()) as spent:
        time.sleep(IDLE_S)
    return spent.cpu_seconds / spent.seconds * 1e6


def own_bytes(pids: Sequence[int]) -> int:
    """Returns anonymous memory plus the arena. Unlike PSS, that stays the same when another server maps our files."""
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(kib) << 10 for kib in _ANONYMOUS.findall(statuses)) + arena_bytes(pids[0])


def proportional_own_bytes(pids: Sequence[int]) -> int:
    """Does what `own_bytes` does, more slowly, but counts a page that forks share only once."""
    rollups = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(kib) << 10 for kib in _PROPORTIONAL.findall(rollups)) + arena_bytes(pids[0])


@contextmanager
def measuring_peak_memory(pids: Sequence[int], idle_bytes: int) -> Iterator[PeakMemory]:
    peak, done = PeakMemory(), threading.Event()

    def watch() -> None:
        while not done.wait(PEAK_INTERVAL_S):
            peak.bytes_added = max(peak.bytes_added, own_bytes(pids) - idle_bytes)

    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(watch)
        try:
            yield peak
        finally:
            done.set()
    watcher.result()


def _cpu_clock(pid: int) -> int:
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise BenchError(f"process {pid} has ended")
    return clock.value
