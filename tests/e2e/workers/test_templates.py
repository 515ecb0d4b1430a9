"""Workers are forks of a warm template, and still each model lives, crashes and keeps its state alone."""

import os
import signal

import psutil
import pytest

from tests.support.evaluating import EVALUATES, PORTS, evaluate, load, unload
from tests.support.repositories import onnx_model, python_model
from tests.support.server import wait_for

RANDOM_GRAPH = "g (float[4] X) => (float[4] Y) { Y = RandomUniformLike(X) }"


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for name in ("a", "b", "late"):
        python_model(repository, name, PORTS, EVALUATES)
    for name in ("noise1", "noise2"):
        onnx_model(repository, name, "", RANDOM_GRAPH)
    names = [f"--load-model={name}" for name in ("a", "b", "noise1", "noise2")]
    return serve_for_module(repository, "--model-control-mode=explicit", *names)


def test_each_backend_has_one_template_and_its_workers_are_the_servers_named_children(server):
    assert len(server.templates()) == 2
    assert sorted(worker.cmdline() for worker in server.workers()) == [
        ["despina-worker", f"{name}:1"] for name in ("a", "b", "noise1", "noise2")
    ]
    assert evaluate(server, "a", "[os.getppid(), os.getsid(0) == os.getpid(), sys.argv[1:]]") == [
        server.process.pid,
        True,
        [],
    ]


def test_workers_share_most_of_their_memory(server):
    for worker in server.workers():
        memory = worker.memory_full_info()
        assert memory.uss < memory.rss / 2


def test_nothing_that_a_model_changes_reaches_one_that_loads_later(server):
    evaluate(server, "a", "[os.environ.update(LEAK='1'), setattr(np, 'leak', 1), os.open(__file__, 0), os.chdir('/')]")
    load(server, "late")
    leaks = "['LEAK' in os.environ, hasattr(np, 'leak'), os.getcwd() == '/', any('/a/' in each for each in sys.path)]"
    assert evaluate(server, "late", leaks) == [False] * 4
    processes = [psutil.Process(evaluate(server, name, "os.getpid()")) for name in ("b", "late")]
    assert [[file.path for file in each.open_files() if "/a/" in file.path] for each in processes] == [[], []]
    # Its channel is its only socket: it has neither the template's, nor another worker's.
    assert [len(each.net_connections("all")) for each in processes] == [1, 1]
    unload(server, "late")


def test_each_worker_has_its_own_random_numbers(server):
    first, second = (evaluate(server, name, "[random.random(), np.random.random()]") for name in "ab")
    assert not set(first) & set(second)
    first, second = (server.infer(name, ("X", "FP32", [4], [0] * 4)).data("Y") for name in ("noise1", "noise2"))
    assert first != second


def test_a_crash_is_reported_with_its_signal_and_costs_one_worker(server):
    other = evaluate(server, "b", "os.getpid()")
    assert "killed by SIGABRT" in server.infer("a", ("X", "BYTES", [1], ["os.abort()"])).error
    assert evaluate(server, "a", "1") == 1
    assert evaluate(server, "b", "os.getpid()") == other


def test_workers_outlive_their_template_and_the_next_gets_a_new_one(server):
    before = evaluate(server, "b", "os.getpid()")
    for template in server.templates():
        template.send_signal(signal.SIGKILL)
    load(server, "late")
    assert evaluate(server, "late", "1") == 1
    assert evaluate(server, "b", "os.getpid()") == before


def test_a_template_ends_after_its_last_worker(serve, tmp_path):
    python_model(tmp_path, "m", PORTS, EVALUATES)
    server = serve(tmp_path, "--model-control-mode=explicit", "--load-model=m")
    assert server.templates()
    unload(server, "m")
    wait_for(lambda: not server.templates() and not server.workers(), "all to end")


def test_templates_and_their_workers_die_with_the_server(serve, tmp_path):
    python_model(tmp_path, "m", PORTS, EVALUATES)
    server = serve(tmp_path)
    children = [*server.templates(), *server.workers()]
    assert len(children) == 2
    children[1].suspend()  # so that it cannot notice its channel's end
    server.process.kill()
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in children), "them to die")


def site_variables(tmp_path, code):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(code)
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])}


def test_where_every_interpreter_starts_a_thread_workers_are_not_forked(serve, tmp_path):
    code = "import threading; threading.Thread(target=threading.Event().wait, name='agent', daemon=True).start()"
    for name in "ab":
        python_model(tmp_path / "models", name, PORTS, EVALUATES)
    server = serve(tmp_path / "models", env=site_variables(tmp_path, code))
    for name in "ab":
        assert "agent" in evaluate(server, name, "[each.name for each in __import__('threading').enumerate()]")


def test_a_template_that_hangs_does_not_hold_up_the_load_timeout(serve, tmp_path):
    code = "import sys, time\nif 'template' in sys.orig_argv: time.sleep(600)"
    python_model(tmp_path / "models", "m", PORTS, EVALUATES)
    flags = "--model-control-mode=explicit", "--model-load-timeout-secs=1"
    server = serve(tmp_path / "models", *flags, env=site_variables(tmp_path, code))
    assert "timed out" in server.post("/v2/repository/models/m/load").error
