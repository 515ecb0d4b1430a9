"""Adapts a worker's threads to the other work on its host.

Python's threads run under SCHED_BATCH, so that a worker woken by a batch does not take the core of the server's loop.
The threads of a library's pool inherit that, and must lose it: they are woken for each operation, and on a busy host
each would wait for the end of another process's time slice.
"""

import contextlib
import math
import os
import sys
import threading
from time import monotonic

from despina.core.system.openblas import Throttle
from despina.core.system.thread_times import ThreadTimes, read_threads, use_between

_CHECK_SECONDS = 1.0

_check_due = math.inf  # never, in a process whose policy is not ours
_times: ThreadTimes = {}  # at the last check
_throttle = Throttle()


def use_batch_scheduling() -> None:
    """Switches the calling thread, and all that it starts, to SCHED_BATCH, unless the user has chosen a policy."""
    global _check_due
    with contextlib.suppress(OSError):  # musl has these calls, but they only fail
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            _check_due = 0.0


def adjust_thread_pools() -> None:
    """Gives the threads that libraries have started the normal policy, and throttles OpenBLAS, once a second."""
    global _check_due
    if (now := monotonic()) < _check_due:
        return
    _check_due = now + _CHECK_SECONDS
    with contextlib.suppress(OSError):  # as when a thread has just ended
        pythons = {os.getpid(), *(each.native_id for each in threading.enumerate())}
        helpers = [each for each in os.listdir("/proc/self/task") if int(each) not in pythons]
        for thread in map(int, helpers):
            if os.sched_getscheduler(thread) == os.SCHED_BATCH:
                os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))
        # Also without helpers, once there have been some: OpenBLAS ends its threads when the model forks.
        if (helpers or _times) and not os.environ.get("OPENBLAS_NUM_THREADS"):
            _throttle_openblas(now, helpers)


def _throttle_openblas(now: float, helpers: list[str]) -> None:
    global _times
    before, _times = _times, read_threads(os.getpid())
    if before:  # the first reading includes the load
        span_ns = int(_CHECK_SECONDS * 1e9)
        helped = use_between(before, {each: _times[each] for each in helpers if each in _times}, span_ns)
        _throttle.update(now, use_between(before, _times, span_ns), have_helpers_run=helped.threads > 0)
