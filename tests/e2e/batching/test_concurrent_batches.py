"""The parameter max_concurrent_batches."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.ensembles.step_models import function, grpc_inputs, ints, ports
from tests.support.repositories import parameters, python_model
from tests.support.server import wait_for
from tests.support.tools import despina

# A request's id says what it does. The answer is X and the number of batches that were running when it began.
SOURCE = """
import asyncio, pathlib, sys
HERE = pathlib.Path(__file__).parents[1]

class TritonPythonModel:
    running = 0

    def initialize(self, args):
        self.is_decoupled = args["model_name"].startswith("streams")

    async def execute(self, requests):
        (request,), self.running = requests, self.running + 1
        try:
            response = await self.answer(request, request.request_id(), self.running)
        finally:
            self.running -= 1
        return request.get_response_sender().send(response, 1) if self.is_decoupled else [response]

    async def answer(self, request, id, running):
        (HERE / f"{id}.began").touch()
        while id.startswith("hold") and not (HERE / f"{id}.go").exists():
            if request.is_cancelled():
                (HERE / f"{id}.cancelled").touch()
                break
            await asyncio.sleep(0.005)
        if id == "raise":
            raise ValueError("only this one")
        if id == "exit":
            sys.exit(3)
        if id.startswith(("await", "block", "thread")):
            _, callee, *rest = id.split("-", 2)
            call = pb_utils.InferenceRequest(
                "".join(rest), inputs=request.inputs(), requested_output_names=["Y"], model_name=callee
            )
            if id.startswith("thread"):
                return await asyncio.to_thread(call.exec)
            return await call.async_exec() if id.startswith("await") else call.exec()
        x = request.inputs()[0].as_numpy().item()
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.int32([x, running]))])
"""
BATCH = """
class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.int32([[len(requests)]]))]) for _ in requests]
"""
# Three batches wake at once, and each returns the same array.
REUSES = """
import asyncio

class TritonPythonModel:
    def initialize(self, args):
        self.array, self.arrived, self.all_here = np.zeros(1, np.int32), 0, asyncio.Event()

    async def execute(self, requests):
        if requests[0].request_id() == "unawaited":
            return asyncio.gather()
        self.arrived += 1
        if self.arrived == 3:
            self.all_here.set()
        await self.all_here.wait()
        self.array[:] = requests[0].inputs()[0].as_numpy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", self.array)])]
"""
DECOUPLED = "model_transaction_policy { decoupled: true }"
THREE = parameters(max_concurrent_batches=3)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    python_model(root, "waits", ports("X", "Y") + THREE, SOURCE)
    python_model(root, "streams", ports("X", "Y") + THREE + DECOUPLED, SOURCE)
    python_model(root, "streams_singly", ports("X", "Y") + parameters(max_concurrent_batches=1) + DECOUPLED, SOURCE)
    python_model(root, "reuses", ports("X", "Y") + THREE, REUSES)
    python_model(root, "wrapper", ports("X", "Y", dims="[1, 1]") + THREE, SOURCE)
    gathers = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 3600000000 }\n"
    python_model(root, "batch", gathers + ports("X", "Y"), BATCH)
    function(root, "plain", ports("X", "Y") + THREE, "return {}")
    both = REUSES + "\n    def execute_stacked(self, inputs):\n        return {}\n"
    python_model(root, "stacked", ports("X", "Y") + THREE, both)
    python_model(root, "stacked_streams", ports("X", "Y") + THREE + DECOUPLED, both)
    return root


@pytest.fixture(scope="module", params=["process", "thread"])
def server(repository, serve_for_module, request):
    for file in repository.glob("*/hold*"):
        file.unlink()
    return serve_for_module(repository, "--exit-on-error=false", f"--isolation={request.param}")


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def hold(pool, server, folder, id, value=0):
    future = pool.submit(server.infer, folder.name, ints("X", [value]), id=id)
    wait_for((folder / f"{id}.began").exists, f"{id} to begin")
    return future


@pytest.mark.parametrize("model", ["waits", "streams"])
def test_one_instance_runs_that_many_and_they_end_in_any_order(server, repository, pool, model):
    folder = repository / model
    replies = [hold(pool, server, folder, f"hold{number}", number) for number in range(3)]
    fourth = pool.submit(server.infer, model, ints("X", [3]))
    wait_for(lambda: server.waiting(model) == 1, "the fourth to wait")
    (folder / "hold1.go").touch()
    assert (replies[1].result().data("Y"), fourth.result().data("Y")) == ([1, 2], [3, 3])
    assert "only this one" in server.infer(model, ints("X", [0]), id="raise").error
    for number in 2, 0:
        (folder / f"hold{number}.go").touch()
        assert replies[number].result().data("Y") == [number, number + 1]
    assert len(server.get(f"/v2/models/{model}/explain").json()["models"][0]["instances"]) == 1


def test_a_limit_of_one_holds_for_a_model_that_streams(server, repository, pool):
    folder = repository / "streams_singly"
    first = hold(pool, server, folder, "hold")
    second = pool.submit(server.infer, folder.name, ints("X", [1]))
    try:
        wait_for(lambda: second.done() or server.waiting(folder.name) == 1, "the second to wait")
    finally:
        (folder / "hold.go").touch()
    assert (first.result().data("Y"), second.result().data("Y")) == ([0, 1], [1, 1])


def test_outputs_are_copied_before_another_batch_can_write_to_their_arrays(server, pool):
    replies = pool.map(lambda value: server.infer("reuses", ints("X", [value])), range(3))
    assert [reply.data("Y") for reply in replies] == [[0], [1], [2]]


def test_a_result_that_was_not_awaited_is_a_wrong_result(server):
    assert "Future; it must return a list" in server.infer("reuses", ints("X", [0]), id="unawaited").error


def test_a_cancellation_reaches_only_its_batch(server, repository, pool):
    folder = repository / "waits"
    call = server.client("grpc").async_infer(
        "waits", grpc_inputs(X=[0]), lambda result, error: None, request_id="holda"
    )
    wait_for((folder / "holda.began").exists, "it to begin")
    other = hold(pool, server, folder, "holdb")
    call.cancel()
    wait_for((folder / "holda.cancelled").exists, "the cancellation")
    (folder / "holdb.go").touch()
    assert other.result().status == 200 and not (folder / "holdb.cancelled").exists()


def test_the_calls_of_several_batches_meet_in_the_callees_batch(server, pool):
    replies = pool.map(lambda _: server.infer("wrapper", ints("X", [[0]]), id="await-batch"), range(3))
    assert [reply.data("Y") for reply in replies] == [[3]] * 3


def test_a_model_can_await_itself_until_its_slots_run_out(server):
    assert server.infer("waits", ints("X", [7]), id="await-waits-" * 2).data("Y") == [7, 3]
    for id in "await-waits-" * 3, "block-waits":
        assert "can never be served" in server.infer("waits", ints("X", [7]), id=id).error


@pytest.mark.parametrize("server", ["process"], indirect=True)  # once, since it takes five seconds
def test_a_cycle_of_calls_from_threads_is_found(server):
    assert "can never be served" in server.infer("waits", ints("X", [7]), id="thread-waits-" * 3).error


def test_a_plain_execute_is_refused(server):
    assert "'max_concurrent_batches' needs `async def execute`" in server.log


def test_execute_stacked_is_refused_by_name_unless_the_model_streams(server, repository):
    assert "'max_concurrent_batches' cannot go with execute_stacked" in server.log
    assert server.get("/v2/models/stacked_streams/ready").status == 200
    report = despina("check", repository).stdout
    assert "max_concurrent_batches cannot go with execute_stacked" in report and "stacked_streams/" not in report


def test_an_exit_fails_the_running_batches_and_the_new_worker_has_all_slots(server, repository, pool):
    running = hold(pool, server, repository / "waits", "holdc")
    assert server.infer("waits", ints("X", [0]), id="exit").status == running.result().status == 500
    assert server.infer("waits", ints("X", [7]), id="await-waits-" * 2).data("Y") == [7, 3]
