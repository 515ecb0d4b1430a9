"""What Linux tells of a process's threads, and what is made of two such readings."""

import os
import subprocess
import sys

import pytest

from despina.core.system.thread_times import CpuUse, read_threads, use_between
from tests.support.server import wait_for

# Hashing lets go of the GIL, so all three threads want the one core.
CROWDED = """
import hashlib, os, threading
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
def work():
    while True:
        hashlib.sha256(bytes(1 << 20))
for _ in range(2):
    threading.Thread(target=work).start()
work()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how long threads wait")
def test_threads_that_share_a_core_are_seen_to_wait_longer_than_they_run():
    def is_crowded():
        threads = read_threads(process.pid)
        return len(threads) == 3 and all(0 < ran < waited for ran, waited in threads.values())

    with subprocess.Popen([sys.executable, "-c", CROWDED]) as process:
        try:
            wait_for(is_crowded, "three threads that wait")
            assert set(read_threads(process.pid)) == set(os.listdir(f"/proc/{process.pid}/task"))
        finally:
            process.kill()
    assert read_threads(process.pid) == {}


def test_only_threads_that_had_work_between_two_readings_count():
    before = {"busy": (100, 100), "idle": (500, 0), "ended": (900, 900)}
    after = {"busy": (400, 600), "idle": (505, 0), "new": (50, 0)}
    assert use_between(before, after, 1000) == CpuUse(ran_ns=355, waited_ns=500, threads=2)
