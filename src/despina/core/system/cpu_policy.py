"""Linux's scheduling policies for a worker's threads.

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

_CHECK_SECONDS = 1.0

_check_due = math.inf  # never, in a process whose policy is not ours


def use_batch_scheduling() -> None:
    """Switches the calling thread, and all that it starts, to SCHED_BATCH, unless the user has chosen a policy."""
    global _check_due
    with contextlib.suppress(OSError):  # musl has these calls, but they only fail
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            _check_due = 0.0


def let_pool_threads_preempt() -> None:
    """Gives the threads that libraries have started the normal policy. It looks for them at most once a second."""
    global _check_due
    if (now := monotonic()) < _check_due:
        return
    _check_due = now + _CHECK_SECONDS
    with contextlib.suppress(OSError):  # as when a thread has just ended
        threads = {*map(int, os.listdir("/proc/self/task"))} - {each.native_id for each in threading.enumerate()}
        for thread in threads - {os.getpid()}:
            if os.sched_getscheduler(thread) == os.SCHED_BATCH:
                os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))
