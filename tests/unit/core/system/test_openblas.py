"""When OpenBLAS's threads are halved and doubled."""

import subprocess
import sys

from despina.core.system.openblas import Throttle, _Pool
from despina.core.system.thread_times import CpuUse

FORKS_WHILE_LOWERED = """
import ctypes, os, numpy as np
from despina.core.system.openblas import scale_threads
numpy = ctypes.CDLL(np._core._multiarray_umath.__file__)
numpy.scipy_openblas_set_num_threads64_(4)
for factor in (0.5, 0.5, 2, 2):
    scale_threads(factor)
    os.waitpid(os.fork() or os._exit(0), 0)
    print(numpy.scipy_openblas_get_num_threads64_(), (np.ones((300, 300)) @ np.ones((300, 300))).mean())
"""


class Host:
    """A host with some free cores, and on it a pool of 8 threads that works all the time."""

    def __init__(self):
        self.now, self.threads = 0, 8
        self._throttle = Throttle(_Pool(lambda: self.threads, lambda count: setattr(self, "threads", count)).scale)

    def run(self, seconds, free_cores):
        """Returns the number of threads after each second."""
        counts = []
        for _ in range(seconds):
            self.now += 1
            ran = min(self.threads, free_cores)
            self._throttle.update(self.now, CpuUse(ran * 100, (self.threads - ran) * 100, 1), self.threads > 1)
            counts.append(self.threads)
        return counts


def test_a_pool_that_has_its_cores_or_nearly_keeps_its_threads():
    assert {*Host().run(100, free_cores=8), *Host().run(100, free_cores=7)} == {8}


def test_the_threads_are_halved_until_they_fit_and_return_with_the_cores():
    host = Host()
    assert host.run(3, free_cores=2) == [4, 2, 2]
    assert host.run(4, free_cores=8) == [4, 8, 8, 8]


def test_tries_that_fail_grow_rare_and_one_that_succeeds_makes_them_frequent_again():
    host = Host()
    host.run(200, free_cores=1)
    assert host.run(610, free_cores=1).count(2) == 10
    assert host.run(70, free_cores=8)[-1] == 8
    host.run(1, free_cores=4)
    assert host.run(2, free_cores=8) == [4, 8]


def test_a_number_that_the_model_sets_meanwhile_is_never_exceeded():
    host = Host()
    host.run(1, free_cores=4)
    host.threads = 3
    assert set(host.run(20, free_cores=8)) == {3}


def test_waiting_while_no_helper_works_changes_nothing():
    factors = []
    Throttle(factors.append).update(1, CpuUse(100, 900, 1), have_helpers_run=False)
    assert factors == []


def test_a_limit_that_the_model_sets_for_a_block_does_not_keep_the_threads_low():
    host = Host()
    host.run(1, free_cores=4)
    before, host.threads = host.threads, 1
    host.run(10, free_cores=8)
    host.threads = before
    assert host.run(1, free_cores=8) == [8]


def test_numpys_own_pool_shrinks_and_grows_again_across_forks():
    lines = subprocess.check_output([sys.executable, "-c", FORKS_WHILE_LOWERED], text=True, timeout=60).splitlines()
    assert lines == [f"{threads} 300.0" for threads in (2, 1, 2, 4)]
