"""Reads the memory of the server's process tree from /proc, a few processes at a time."""

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from despina.core.limits import MIB

_PSS = re.compile(rb"^Pss: +(\d+) kB", re.MULTILINE)
_PRIVATE = re.compile(rb"^Private_(?:Clean|Dirty): +(\d+) kB", re.MULTILINE)
MOST_DRIFT = 8 * MIB
# Reading one worker takes about a millisecond, and a large one more.
_ROTATION_SECONDS = 0.02
_IDLE_REREAD_SECONDS = 10.0  # an idle worker's share of common pages changes as others come and go


class MemoryMeter:
    """Keeps each process's last proportional set size (PSS), which counts a shared page once over all who share it.

    A process that comes or goes changes the others' shares by as much as its own. So all are read anew once the sum
    of the shares has drifted. It blocks, and is used from one thread. Without /proc it finds nothing.
    """

    def __init__(self, root: int, proc: Path = Path("/proc")) -> None:
        self._root = root
        self._proc = proc
        self._parents: dict[int, int] = {}  # of all the machine's processes, so that only new ones are looked up
        self._readings: dict[int, tuple[float, int]] = {}  # when, and how many bytes
        self._shares: dict[int, int] = {}  # the part of each reading that is for pages which others have too
        self._all_shares = 0  # their sum when all were last read together

    def measure(
        self, workers: Mapping[int, float], only: Collection[int] | None = None, forks: Mapping[int, int] = {}
    ) -> dict[int, int]:
        """Returns the bytes of each worker with its descendants, and those of each other process of the tree, by pid.

        `workers` has the time at which each last worked. New processes are read, and so are the workers in `only`.
        Without `only`, those that are no workers are read, and then the workers that are due, for a limited time.
        `forks` has the template of each worker. The pages that they share count as the template's.
        """
        owners = self._owners(workers)
        readings = self._readings = {pid: reading for pid, reading in self._readings.items() if pid in owners}
        shares = self._shares = {pid: share for pid, share in self._shares.items() if pid in owners}
        due = {
            pid
            for pid, owner in owners.items()
            if pid not in readings or (owner not in workers if only is None else owner in only)
        }
        self._read_with_shares(due)
        if abs(sum(shares.values()) - self._all_shares) > MOST_DRIFT:
            self._read_with_shares(owners.keys() - due)
            self._all_shares = sum(shares.values())
        elif only is None:
            self._rotate({pid: workers[owner] for pid, owner in owners.items() if owner in workers})
        sizes: Counter[int] = Counter()
        for pid, owner in owners.items():
            sizes[owner] += readings[pid][1]
        for pid, template in forks.items():
            if common := min(shares.get(pid, 0), shares.get(template, 0), sizes[pid]):
                sizes[pid] -= common
                sizes[template] += common
        return dict(sizes)

    def _read_with_shares(self, pids: Collection[int]) -> None:
        for pid in pids:
            text = _read_maps(self._proc, pid)
            self._readings[pid] = time.monotonic(), (pss := _total(_PSS, text))
            self._shares[pid] = max(pss - _total(_PRIVATE, text), 0)

    def _rotate(self, worked: dict[int, float]) -> None:
        """Reads the processes that have worked since their last reading, or have an old one. The oldest come first."""
        began = time.monotonic()
        for pid in sorted(worked, key=self._readings.__getitem__):
            if self._readings[pid][0] <= max(worked[pid], began - _IDLE_REREAD_SECONDS):
                self._read(pid)
                if time.monotonic() - began > _ROTATION_SECONDS:
                    return

    def _read(self, pid: int) -> None:
        self._readings[pid] = time.monotonic(), read_pss(pid, self._proc)

    def _owners(self, workers: Collection[int]) -> dict[int, int]:
        """Returns each process of the tree, with the worker that it is or descends from, or else itself."""
        known, pids = self._parents, set[int]()
        with contextlib.suppress(OSError):
            pids = {int(name) for name in os.listdir(self._proc) if name.isdigit()}
        # A process whose parent has ended has another now.
        self._parents = {pid: known[pid] if known.get(pid) in pids else self._parent_of(pid) for pid in pids}
        children: dict[int, list[int]] = {}
        for pid, parent in self._parents.items():
            children.setdefault(parent, []).append(pid)
        found = [self._root] if self._root in pids else []
        owners = {pid: pid for pid in found}
        for parent in found:  # grows as it goes
            for pid in children.pop(parent, ()):
                owners[pid] = owners[parent] if owners[parent] in workers and pid not in workers else pid
                found.append(pid)
        return owners

    def _parent_of(self, pid: int) -> int:
        fields = _read_file(self._proc, pid, "stat").rpartition(b")")[2].split()
        return int(fields[1]) if fields else 0


def read_pss(pid: int, proc: Path = Path("/proc")) -> int:
    """Returns a process's proportional set size in bytes, or 0 if it has ended or there is no /proc."""
    return _total(_PSS, _read_maps(proc, pid))


def _total(figure: re.Pattern[bytes], maps: bytes) -> int:
    return 1024 * sum(map(int, figure.findall(maps)))


def _read_maps(proc: Path, pid: int) -> bytes:
    return _read_file(proc, pid, "smaps_rollup") or _read_file(proc, pid, "smaps")  # gVisor has only the second


def _read_file(proc: Path, pid: int, name: str) -> bytes:
    try:
        with open(f"{proc}/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:  # it has ended
        return b""
