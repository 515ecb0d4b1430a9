"""Gives OpenBLAS fewer threads while the process waits for cores, and gives them back afterwards.

OpenBLAS's caller spins until its helpers have finished, and no setting limits that. So if a helper has no core, a
product of microseconds costs a whole time slice.
"""

import contextlib
import ctypes
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path

from despina.core.system.thread_times import CpuUse

_LIBRARY = re.compile(rb"/.*/lib\w*openblas[^/\n]*$", re.MULTILINE)
# Wheels rename the functions, so that several copies can share a process.
_SPELLINGS = tuple(itertools.product(("", "scipy_"), ("", "64_")))
_OWN_POOL = 1  # of openblas_get_parallel. A build on OpenMP waits as OpenMP does.
_CRASHING_RELEASE = b"OpenBLAS 0.3.28"  # when it gets threads back after a fork

_WAITING_SHARE = 0.25  # of the time that the threads ran, above which they lack cores
_SHORTEST_HOLD_SECONDS, _LONGEST_HOLD_SECONDS = 2.0, 60.0


class _Pool:
    """The thread pool of one copy of OpenBLAS."""

    def __init__(self, get_threads: Callable[[], int], set_threads: Callable[[int], object]) -> None:
        self._get, self._set = get_threads, set_threads
        self._most = self._chosen = 0

    def scale(self, factor: float) -> bool:
        """Multiplies the number of threads, up to the model's own. Returns whether it is now below that."""
        if (threads := self._get()) != self._chosen:  # the default, or what the model has set since
            if threads < self._most and (factor > 1 or threads == 1):  # perhaps only for a block, as threadpoolctl does
                return self._chosen < self._most
            self._most = threads
        self._chosen = min(max(int(threads * factor), 1), self._most)
        if self._chosen != threads:
            self._set(self._chosen)
        return self._chosen < self._most


_pools: dict[bytes, _Pool | None] = {}  # by the library's path


def scale_threads(factor: float) -> bool:
    """Multiplies the threads of each OpenBLAS in this process. Returns whether any now has fewer than at first."""
    if factor < 1:
        with contextlib.suppress(OSError):
            for path in {*_LIBRARY.findall(Path("/proc/self/maps").read_bytes())} - _pools.keys():
                _pools[path] = _find_pool(path)
    are_lowered = [pool.scale(factor) for pool in _pools.values() if pool]
    return any(are_lowered)


def _find_pool(path: bytes) -> _Pool | None:
    for prefix, suffix in _SPELLINGS:
        with contextlib.suppress(AttributeError, OSError):
            library = ctypes.PyDLL(os.fsdecode(path), os.RTLD_NOLOAD)
            parallel, config, get_threads, set_threads = (
                library[f"{prefix}openblas_{name}{suffix}"]
                for name in ("get_parallel", "get_config", "get_num_threads", "set_num_threads")
            )
            config.restype = ctypes.c_char_p
            is_safe = parallel() == _OWN_POOL and not config().startswith(_CRASHING_RELEASE)
            return _Pool(get_threads, set_threads) if is_safe else None
    return None


class Throttle:
    """Halves the threads whenever they have lacked cores, and doubles them once they have not for a while.

    Only a try shows whether the cores are free again. Each try that fails doubles the time until the next.
    """

    def __init__(self, scale: Callable[[float], bool] = scale_threads) -> None:
        self._scale = scale
        self._is_lowered = self._is_trying = False
        self._hold_seconds = _SHORTEST_HOLD_SECONDS
        self._held_until = 0.0

    def update(self, now: float, use: CpuUse, have_helpers_run: bool) -> None:
        """Acts on the process's `use` of the CPU since the last call."""
        lacks_cores = use.waited_ns > _WAITING_SHARE * use.ran_ns
        if have_helpers_run and self._is_trying:
            longer = min(2 * self._hold_seconds, _LONGEST_HOLD_SECONDS)
            self._hold_seconds, self._is_trying = longer if lacks_cores else _SHORTEST_HOLD_SECONDS, False
        if lacks_cores:
            self._held_until = now + self._hold_seconds
            if have_helpers_run:
                self._is_lowered = self._scale(0.5)
        elif self._is_lowered and now >= self._held_until:
            self._is_lowered, self._is_trying = self._scale(2), True
