"""Implicit state, iterative sequences and decoupled sequence models."""

import os
import queue
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc

from tests.e2e.sequences.sequence_models import (
    X,
    controls,
    later,
    step,
    write_onnx_history,
    write_onnx_scalar_sum,
    write_onnx_sum,
)
from tests.support.repositories import FOREVER, python_model
from tests.support.server import wait_for

Y = 'output { name: "Y" data_type: TYPE_INT32 dims: [-1] }\n'
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
OWN_START = 'input { name: "START" data_type: TYPE_INT32 dims: [1] optional: true }'
STATE = 'state {{ input_name: "OLD" output_name: "NEW" data_type: TYPE_INT32 dims: [{}] }}'

# Its state is large enough for the arena. It writes into it, and then fails if X is negative.
IN_PLACE = """
class TritonPythonModel:
    def execute(self, requests):
        x, state = (pb_utils.get_input_tensor_by_name(requests[0], name).as_numpy() for name in ("X", "OLD"))
        state += x[0]
        if x[0] < 0:
            raise ValueError("negative")
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", state[-1:]), pb_utils.Tensor("NEW", state)])]
"""

# Y is the state's number of dimensions, and the sum.
SCALAR = """
class TritonPythonModel:
    def execute(self, requests):
        x, old = (pb_utils.get_input_tensor_by_name(requests[0], name).as_numpy() for name in ("X", "OLD"))
        outputs = {"Y": np.int32([old.ndim, old + x[0]]), "NEW": np.array(old + x[0])}
        return [pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in outputs.items()])]
"""

# Answers from a thread, after `execute` has returned: first X, and then the sum, which is its state.
LATE_SUM = """
import threading

def answer(sender, x, total):
    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)]))
    time.sleep(0.01)
    last = pb_utils.InferenceResponse([pb_utils.Tensor("Y", total), pb_utils.Tensor("NEW", total)])
    sender.send(last, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            x, old = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("X", "OLD"))
            threading.Thread(target=answer, args=(request.get_response_sender(), x, x + old)).start()
"""

# Counts down from X, a number an iteration. Y is that number, the START control, and the size of the batch.
COUNTDOWN = """
import pathlib

class TritonPythonModel:
    left = {}

    def execute(self, requests):
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
            x, start, id = inputs["X"], inputs["START"], inputs["ID"]
            self.left[id] = left = x if start == 7 else self.left[id] - 1
            response = pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.int32([[left, start, len(requests)]]))])
            request.get_response_sender().send(response, 0 if left else pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            if left:
                request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)

    def sequence_expired(self, sequence_id):
        del self.left[sequence_id]
        (pathlib.Path(__file__).parent / "expired").touch()
"""

# Runs a whole sequence on the model `direct`, a request for each number in X.
CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        values = requests[0].inputs()[0].as_numpy()
        for n, value in enumerate(values):
            flags = (n == 0) + 2 * (n == len(values) - 1)
            inputs = [pb_utils.Tensor("X", np.int32([[value]]))]
            options = {"model_name": "direct", "requested_output_names": ["SUM"], "correlation_id": "c"}
            response = pb_utils.InferenceRequest(inputs=inputs, flags=flags, **options).exec()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", response.output_tensors()[0].as_numpy()[0])])]
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_onnx_sum(root, "direct", "direct {}")
    write_onnx_sum(root, "oldest", "oldest { max_candidate_sequences: 6 }")
    write_onnx_history(root, "history")
    write_onnx_scalar_sum(root, "number_a_row", rows=4)
    write_onnx_scalar_sum(root, "scalar", rows=0)
    python_model(root, "python_scalar", f"{X}{Y} sequence_batching {{ {FOREVER} {STATE.format('')} }}", SCALAR)
    python_model(root, "in_place", f"{X}{Y} sequence_batching {{ {FOREVER} {STATE.format(2**18)} }}", IN_PLACE)
    batched = f"max_batch_size: 4 {X}{Y}{DECOUPLED}"
    python_model(root, "late_sum", f"{batched} sequence_batching {{ {FOREVER} {STATE.format(1)} }}", LATE_SUM)
    iterative = f"iterative_sequence: true oldest {{ max_candidate_sequences: 2 }} {controls()}"
    python_model(root, "countdown", f"{batched}{OWN_START} sequence_batching {{ {iterative} }}", COUNTDOWN)
    python_model(root, "caller", X + Y, CALLER)
    return root


@pytest.fixture(scope="module")
def server(repository, serve_for_module):
    return serve_for_module(repository)


class Stream:
    def __init__(self, server):
        self._results = queue.Queue()
        self.client = server.client("grpc")
        self.client.start_stream(lambda result, error: self._results.put(error or result))

    def send(self, model, value, **options):
        tensor = tritonclient.grpc.InferInput("X", [1, 1], "INT32").set_data_from_numpy(np.int32([[value]]))
        self.client.async_stream_infer(model, [tensor], **options)

    def take(self, count):
        """The next responses' Y, by the id of their request."""
        found = {}
        for _ in range(count):
            result = self._results.get(timeout=30)
            assert [output.name for output in result.get_response().outputs] == ["Y"]
            found.setdefault(result.get_response().id, []).append(result.as_numpy("Y")[0].tolist())
        return found


@pytest.mark.parametrize("model", ["direct", "oldest", "number_a_row"])
def test_each_of_more_sequences_than_slots_has_its_own_state(server, model):
    def run(id):
        return [step(server, model, id, id, start=n == 0, end=n == 9).data("SUM")[0] for n in range(10)]

    futures = {id: later(run, id) for id in range(1, 10)}

    for id, future in futures.items():
        assert future.result() == [100 + id * n for n in range(1, 11)]


def test_the_state_is_hidden_from_clients_and_a_second_start_resets_it(server):
    step(server, "direct", 1, 5, start=True)

    assert "unexpected inference output 'NEW'" in step(server, "direct", 1, 5, outputs=[{"name": "NEW"}]).error
    outputs = step(server, "direct", 1, 2, start=True, end=True).json()["outputs"]
    assert [(output["name"], output["data"]) for output in outputs] == [("SUM", [102])]


@pytest.mark.parametrize(
    ("model", "output", "answers"), [("scalar", "SUM", [[103], [107]]), ("python_scalar", "Y", [[0, 3], [0, 7]])]
)
def test_without_batching_a_state_without_dims_is_a_scalar(server, model, output, answers):
    replies = [step(server, model, 1, x, start=x == 3, end=x == 4, batched=False) for x in (3, 4)]

    assert [reply.data(output) for reply in replies] == answers


def test_a_model_can_run_a_sequence_on_another(server):
    assert server.infer("caller", ("X", "INT32", [3], [1, 2, 3])).data("Y") == [106]


def test_states_of_different_shapes_are_not_stacked(server):
    def run(id):
        return [step(server, "history", id, *[id] * id, start=n == 0, end=n == 4) for n in range(5)][-1].data("ALL")

    futures = {id: later(run, id) for id in range(1, 5)}

    assert {id: future.result() for id, future in futures.items()} == {id: [0] + [id] * 5 * id for id in futures}


def test_a_state_that_the_client_wants_as_classes_stays_numbers(server):
    classes = [{"name": "ALL", "parameters": {"classification": 1}}]

    assert step(server, "history", 1, 8, 3, start=True, outputs=classes).data("ALL") == ["8:1"]
    assert step(server, "history", 1, 4, end=True).data("ALL") == [0, 8, 3, 4]


def test_a_request_that_fails_leaves_the_state_as_it_was(server):
    assert step(server, "in_place", 1, 3, start=True, batched=False).data("Y") == [3]
    assert "negative" in step(server, "in_place", 1, -50, batched=False).error
    assert step(server, "in_place", 1, 4, end=True, batched=False).data("Y") == [7]


def test_the_state_of_ended_sequences_leaves_the_arena(server):
    descriptors = Path(f"/proc/{server.process.pid}/fd").iterdir()
    arena = next(path for path in descriptors if "despina-arena" in os.path.realpath(path))

    for id in range(1, 41):
        assert step(server, "in_place", id, 1, start=True, batched=False).data("Y") == [1]
        assert step(server, "in_place", id, 1, end=True, batched=False).data("Y") == [2]

    assert arena.stat().st_blocks * 512 < 20 * 2**20  # a state is 1 MiB


def test_a_decoupled_model_gets_the_next_request_once_its_sender_has_brought_the_state(server):
    stream = Stream(server)
    for n in (1, 2, 3):
        for id in (1, 2):
            flags = {"sequence_start": n == 1, "sequence_end": n == 3}
            stream.send("late_sum", n * id, request_id=str(id), sequence_id=id, **flags)

    assert stream.take(12) == {"1": [[1], [1], [2], [3], [3], [6]], "2": [[2], [2], [4], [6], [6], [12]]}
    assert server.statistics("late_sum")["inference_stats"]["fail"]["count"] == 0


def test_a_control_takes_the_place_of_a_clients_input_in_every_iteration(server):
    stream = Stream(server)
    inputs = [
        tritonclient.grpc.InferInput(name, [1, 1], "INT32").set_data_from_numpy(np.int32([[value]]))
        for name, value in (("START", 99), ("X", 2))
    ]
    stream.client.async_stream_infer("countdown", inputs)

    assert stream.take(3) == {"": [[2, 7, 1], [1, 5, 1], [0, 5, 1]]}


def test_iterative_requests_need_no_id_and_share_batches_until_one_is_cancelled(server, repository):
    endless, stream = Stream(server), Stream(server)
    endless.send("countdown", 10**9)
    endless.take(1)
    for name in "abc":  # one slot is left, so each has to give it up
        stream.send("countdown", 2, request_id=name)

    found = stream.take(9)

    assert {name: [row[:2] for row in rows] for name, rows in found.items()} == {
        name: [[2, 7], [1, 5], [0, 5]] for name in "abc"
    }
    assert 2 in {row[2] for rows in found.values() for row in rows}
    expired = repository / "countdown" / "1" / "expired"
    assert not expired.exists()
    endless.client.stop_stream(cancel_requests=True)
    wait_for(expired.exists, "the model to be told")
    assert server.waiting("countdown") == 0
