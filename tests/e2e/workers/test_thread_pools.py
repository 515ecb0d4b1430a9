"""The limits on spinning reach every kind of worker, and leave the user's choices and an embedding program alone."""

import os
import subprocess
import sys

import pytest

from despina.core.system.machine import usable_cpus
from tests.e2e.environments.make_environments import in_environment, make_venv
from tests.support.evaluating import EVALUATES, PORTS, evaluate, shared_model
from tests.support.repositories import parameters, python_model
from tests.support.server import wait_for

LIMITS = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "1", "OPENBLAS_THREAD_TIMEOUT": "24"}
UNSET = {name: value for name, value in os.environ.items() if name not in (*LIMITS, "OMP_WAIT_POLICY", "KMP_LIBRARY")}
# A child inherits the variables that C libraries read, which `os.environ` need not show.
PRINT_VARIABLES = "__import__('subprocess').check_output('env', text=True)"
START_NATIVE_THREAD = (
    "(lambda c: c.CDLL(None).pthread_create((c.c_ulong * 1)(), None, c.CDLL(None).pause, 0))(__import__('ctypes'))"
)
# Multiplies for 0.1 s with all threads on one core, and returns how many OpenBLAS has had in each call so far.
CROWDS_OPENBLAS = """
    counts = []

    def multiply(self):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {min(os.sched_getaffinity(0))})
        began = time.monotonic()
        while time.monotonic() < began + 0.1:
            np.ones((256, 256)) @ np.ones((256, 256))
        numpy = __import__("ctypes").CDLL(np._core._multiarray_umath.__file__)
        self.counts.append(numpy.scipy_openblas_get_num_threads64_())
        return self.counts
"""
EMBEDS = f"""
import sys, despina
with despina.Server(model_repository=sys.argv[1], isolation="thread"):
    print({PRINT_VARIABLES})
"""


def limits_in(listing):
    pairs = (line.partition("=") for line in listing.splitlines())
    return {name: value for name, _, value in pairs if name in LIMITS}


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    repository, environments = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("environments")
    python_model(repository, "forked", PORTS, EVALUATES)
    python_model(repository, "grouped", PORTS + parameters(worker_group="g"), EVALUATES)
    shared_model(repository, "shared", "pass")
    for name, script in ("own", ""), ("chosen", "export OMP_WAIT_POLICY=ACTIVE OPENBLAS_THREAD_TIMEOUT=26"):
        make_venv(environments / name)
        (environments / name / "bin" / "activate").write_text(script)
        python_model(repository, name, PORTS + in_environment(environments / name), EVALUATES)
    return serve_for_module(repository, env=UNSET)


@pytest.fixture
def one_model(tmp_path):
    python_model(tmp_path, "m", PORTS, EVALUATES)
    return tmp_path


@pytest.mark.parametrize("model", ["forked", "grouped", "shared", "own"])
def test_a_worker_has_the_limits(server, model):
    assert limits_in(evaluate(server, model, PRINT_VARIABLES)) == LIMITS


def test_a_template_has_them_before_it_loads_a_library(server):
    started_with = [template.environ() for template in server.templates()]
    assert started_with
    assert all(LIMITS.items() <= variables.items() for variables in started_with)


def test_what_a_models_environment_sets_wins(server):
    assert limits_in(evaluate(server, "chosen", PRINT_VARIABLES)) == {"OPENBLAS_THREAD_TIMEOUT": "26"}


@pytest.mark.parametrize("isolation", ["process", "thread"])
def test_what_the_server_was_started_with_wins(serve, one_model, isolation):
    server = serve(one_model, f"--isolation={isolation}", env=UNSET | {"KMP_BLOCKTIME": "7"})
    assert limits_in(evaluate(server, "m", PRINT_VARIABLES)) == LIMITS | {"KMP_BLOCKTIME": "7"}


def test_an_embedding_program_keeps_its_environment(one_model):
    listing = subprocess.check_output([sys.executable, "-c", EMBEDS, one_model], env=UNSET, text=True, timeout=60)
    assert "PATH=" in listing
    assert limits_in(listing) == {}


@pytest.mark.parametrize("model", ["forked", "own"])
def test_a_librarys_threads_leave_batch_scheduling_and_pythons_keep_it(server, model):
    def policies():
        text = "(lambda os: [os.sched_getscheduler(int(t)) for t in os.listdir('/proc/self/task')])(__import__('os'))"
        return evaluate(server, model, text)

    evaluate(server, model, START_NATIVE_THREAD)
    wait_for(lambda: policies()[-1] == os.SCHED_OTHER, "the new thread to get the normal policy")
    assert policies()[0] == os.SCHED_BATCH


@pytest.mark.skipif(usable_cpus() < 2, reason="OpenBLAS has no pool on one core")
@pytest.mark.parametrize(("chosen", "threads"), [({}, 1), ({"OPENBLAS_NUM_THREADS": "2"}, 2)])
def test_openblas_gives_up_threads_that_lack_cores_unless_their_number_is_set(serve, tmp_path, chosen, threads):
    python_model(tmp_path, "m", PORTS, EVALUATES + CROWDS_OPENBLAS)
    server = serve(tmp_path, env=UNSET | {"OMP_NUM_THREADS": "2"} | chosen)
    # 25 calls span several of the worker's looks at its threads.
    *_, counts = (evaluate(server, "m", "self.multiply()") for _ in range(25))
    assert (counts[0], min(counts)) == (2, threads)
