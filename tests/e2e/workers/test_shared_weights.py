"""`share_weights`: `initialize` runs once, and the instances are forks of the process that ran it."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.evaluating import (
    EVALUATES,
    PORTS,
    SHARED,
    THREE,
    evaluate,
    events,
    from_each_instance,
    load,
    shared_model,
    unload,
)
from tests.support.repositories import onnx_bytes, onnx_model, parameters, python_model
from tests.support.server import wait_for

NEGATES = "g (float[1] X) => (float[1] Y) { Y = Neg(X) }"
WEIGHTS_BYTES = 40_000_000
ONNX_SESSION = (
    "import onnxruntime as ort; options = ort.SessionOptions(); options.intra_op_num_threads = 2; "
    f"self.session = ort.InferenceSession({onnx_bytes(NEGATES)}, options)"
)


def holder_of(server, model):
    return next((each for each in server.workers() if each.cmdline()[-1] == f"{model}:1(weights)"), None)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(serve_for_module, repository):
    python_model(repository, "plain", PORTS, EVALUATES)
    return serve_for_module(repository, "--model-control-mode=explicit", "--load-model=plain")


def test_the_life_of_shared_weights(server, repository):
    shared_model(repository, "m", f"self.weights = np.ones({WEIGHTS_BYTES}, np.uint8); np.eye(300) @ np.eye(300)")
    load(server, "m")
    answers = from_each_instance(server, "m", "[int(self.weights.sum()), (np.eye(300) @ np.eye(300)).sum()]")
    assert list(answers.values()) == [[WEIGHTS_BYTES, 300]] * 3
    assert all(psutil.Process(pid).memory_full_info().uss < WEIGHTS_BYTES / 2 for pid in answers)

    def memory_on_the_status_page():
        return next(row["memory_bytes"] for row in server.get("/v2/status").json()["models"] if row["name"] == "m")

    shown = wait_for(memory_on_the_status_page, "a measurement")
    assert shown > sum(psutil.Process(pid).memory_full_info().pss for pid in answers) + WEIGHTS_BYTES / 8  # the holder

    # A write stays in its instance, and a restart is forked from what `initialize` left.
    writer = evaluate(server, "m", "[self.weights.fill(2), os.getpid()]")[1]
    assert sorted(from_each_instance(server, "m", "int(self.weights[0])").values()) == [1, 1, 2]
    psutil.Process(writer).kill()
    server.wait_for_log("model 'm' version 1 is serving again")
    assert list(from_each_instance(server, "m", "int(self.weights[0])").values()) == [1, 1, 1]
    assert events(repository, "m") == ["initialize"]

    # The instances outlive the holder, which is replaced for those to come.
    before = from_each_instance(server, "m", "1")
    holder_of(server, "m").send_signal(signal.SIGKILL)
    psutil.Process(crashed := before.popitem()[0]).kill()
    wait_for(lambda: server.log.count("model 'm' version 1 is serving again") == 3, "both restarts")
    after = from_each_instance(server, "m", "1")
    assert before.keys() < after.keys() - {crashed}

    unload(server, "m")
    server.wait_for_log("model 'm' version 1 is unloaded")
    assert events(repository, "m") == ["initialize", "initialize", "finalize"]
    assert [each.cmdline()[-1] for each in server.workers()] == ["plain:1"]


def test_what_initialize_has_made_works_in_each_instance(server, repository):
    (repository / "text").write_text("abcdef")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        setup = (
            "import socket, tempfile",
            "self.file = open(self.folder + '/text', 'rb', buffering=0); self.file.read(1)",
            f"self.connection = socket.create_connection({listener.getsockname()})",
            "self.temporary = tempfile.TemporaryDirectory()",
            "self.count = pb_utils.MetricFamily('forked_total', 'help', pb_utils.MetricFamily.COUNTER).Metric()",
            "self.call = lambda: pb_utils.InferenceRequest(model_name='plain', requested_output_names=['Y'], "
            "inputs=[pb_utils.Tensor('X', np.array([b'7'], object))])"
            ".exec().output_tensors()[0].as_numpy()[0].decode()",
            "self.called = self.call(); np.random.random()",
        )
        shared_model(repository, "kept", "; ".join(setup))
        load(server, "kept")
        expression = "[self.file.read(2).decode(), self.connection.recv(1).decode(), self.called, self.call()]"
        assert list(from_each_instance(server, "kept", expression).values()) == [["bc", "", "7", "7"]] * 3
    assert "initialize has left 1 connection(s) open" in server.log
    assert len(set(from_each_instance(server, "kept", "np.random.random()").values())) == 3
    assert evaluate(server, "kept", "[self.count.increment(5), self.count.value()]")[1] == 5

    server.infer("kept", ("X", "BYTES", [1], ["sys.exit(3)"]))
    assert evaluate(server, "kept", "os.path.isdir(self.temporary.name)")
    assert events(repository, "kept") == ["initialize"]


def test_files_handlers_and_timeouts_of_initialize_do_not_break_an_instance(server, repository):
    (repository / "table").write_text("abcdef")
    setup = (
        "import signal, socket; socket.setdefaulttimeout(1e-6)",
        "self.table = open(self.folder + '/table', 'r+b', buffering=0)",
        "self.rows = open(self.folder + '/rows', 'w'); self.rows.write('head ')",
        "signal.signal(signal.SIGTERM, lambda *_: setattr(self, 'signalled', True))",
        # As huggingface_hub does with its connections.
        "left = [*socket.socketpair(), open(__file__)]",
        "os.register_at_fork(after_in_child=lambda: [each.close() for each in left])",
    )
    shared_model(repository, "habits", "; ".join(setup))
    load(server, "habits")
    expression = "[self.table.read(2).decode(), os.kill(os.getpid(), 15) or self.signalled]"
    assert list(from_each_instance(server, "habits", expression).values()) == [["ab", True]] * 3
    evaluate(server, "habits", "self.rows.write('row')")
    unload(server, "habits")
    server.wait_for_log("model 'habits' version 1 is unloaded")
    assert (repository / "rows").read_text() == "head row"
    assert events(repository, "habits") == ["initialize", "finalize"]


def test_an_async_model_runs_concurrent_batches_and_may_await_a_call_in_initialize(server, repository):
    setup = (
        "import asyncio; inputs = [pb_utils.Tensor('X', np.array([b'7'], object))]",
        "call = pb_utils.InferenceRequest(model_name='plain', requested_output_names=['Y'], inputs=inputs)",
        "async def ask(): return (await call.async_exec()).output_tensors()[0].as_numpy()[0].decode()",
        "self.called = asyncio.run(ask())",
    )
    shared_model(repository, "waits", "\n        ".join(setup), THREE + parameters(max_concurrent_batches="2"))
    source = repository / "waits" / "1" / "model.py"
    source.write_text(source.read_text().replace("def execute", "async def execute"))
    load(server, "waits")
    assert evaluate(server, "waits", "self.called") == "7"


def test_a_fork_that_hangs_holds_up_neither_other_loads_nor_the_unload(server, repository):
    hang = "lambda: [self.note('forking'), __import__('time').sleep(600)]"
    shared_model(repository, "stuck", f"os.register_at_fork(before={hang})")
    python_model(repository, "other", PORTS, EVALUATES)
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(server.post, "/v2/repository/models/stuck/load")
        wait_for(lambda: (repository / "stuck.events").exists() and "forking" in events(repository, "stuck"))
        load(server, "other")
        unload(server, "stuck")
        assert loading.result().status != 200
    wait_for(lambda: not holder_of(server, "stuck"), "the holder's end")


@pytest.mark.parametrize(
    ("name", "initialize", "reason"),
    [
        ("thread", "import threading; threading.Timer(600, print).start()", "the thread 'Thread-1' is running"),
        ("native", ONNX_SESSION, "a native thread (onnxruntime_pybind11_state"),
        ("child", "import subprocess; self.child = subprocess.Popen('cat', stdin=-1, stdout=-1)", "a pipe is open"),
        ("loop", "import asyncio; self.loop = asyncio.new_event_loop()", "an event loop is open"),
        ("scratch", "import tempfile; self.file = tempfile.TemporaryFile()", "a temporary file is open"),
        ("named", "import tempfile; self.file = tempfile.NamedTemporaryFile()", "a temporary file is open"),
        ("mapped", "import mmap; self.buffer = mmap.mmap(-1, 10)", "without MAP_PRIVATE"),
        ("raises", "raise ValueError('no weights')", "no weights"),
    ],
)
def test_a_load_that_cannot_share_says_why_and_leaves_no_process(server, repository, name, initialize, reason):
    shared_model(repository, name, initialize)
    assert reason in server.post(f"/v2/repository/models/{name}/load").error
    assert not [each for each in server.workers() if each.cmdline()[-1].startswith(name)]


@pytest.mark.parametrize(
    ("name", "config", "problem"),
    [
        ("grouped", parameters(worker_group="g"), "share_weights cannot go with worker_group"),
        ("anywhere", "instance_group { kind: KIND_MODEL }", "share_weights is for instances on the CPU"),
    ],
)
def test_a_config_that_cannot_share_is_refused(server, repository, name, config, problem):
    shared_model(repository, name, "pass", config)
    assert problem in server.post(f"/v2/repository/models/{name}/load").error


def test_a_load_that_runs_out_of_descriptors_keeps_none(serve, tmp_path):
    python_model(tmp_path / "models", "plain", PORTS, EVALUATES)
    shared_model(tmp_path / "models", "m", "pass")
    server = serve(tmp_path / "models", "--model-control-mode=explicit", "--load-model=plain")
    process = server.workers()[0].parent()
    before, (_, hard) = process.num_fds(), process.rlimit(psutil.RLIMIT_NOFILE)
    for room in (3, 4, 9):
        process.rlimit(psutil.RLIMIT_NOFILE, (before + room, hard))
        server.post("/v2/repository/models/m/load")
        unload(server, "m")
        wait_for(lambda: process.num_fds() <= before, "the descriptors to be closed", 5)
    assert "cannot start a worker: [Errno 24] Too many open files" in server.log


def test_another_backend_needs_no_such_parameter(server, repository):
    onnx_model(repository, "graph", SHARED, NEGATES)
    assert "share_weights is for a Python model" in server.post("/v2/repository/models/graph/load").error


def test_a_new_count_of_instances_is_a_reload(server, repository):
    shared_model(repository, "grows", "pass", "")
    load(server, "grows")
    config = server.get("/v2/models/grows/config").json() | {"instance_group": [{"count": 3, "kind": "KIND_CPU"}]}
    assert server.post("/v2/repository/models/grows/load", {"parameters": {"config": json.dumps(config)}}).status == 200
    assert len(from_each_instance(server, "grows", "1")) == 3
    wait_for(lambda: events(repository, "grows") == ["initialize", "initialize", "finalize"], "the old copy's end")
