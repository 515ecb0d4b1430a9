"""Sequence models: one that shows a test what it was given, and ONNX models with implicit state."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support.repositories import FOREVER, onnx_model, python_model
from tests.support.server import wait_for

X = 'input { name: "X" data_type: TYPE_INT32 dims: [-1] }\n'


def controls(id_type="TYPE_UINT64"):
    return f"""
    control_input {{ name: "START" control {{ kind: CONTROL_SEQUENCE_START int32_false_true: [5, 7] }} }}
    control_input {{ name: "END" control {{ kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 0.5] }} }}
    control_input {{ name: "READY" control {{ kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] }} }}
    control_input {{ name: "ID" control {{ kind: CONTROL_SEQUENCE_CORRID data_type: {id_type} }} }}
    """


def step(server, model, id, *values, start=False, end=False, request_id="", outputs=(), batched=True, **parameters):
    parameters |= {"sequence_id": id, "sequence_start": start, "sequence_end": end}
    tensor = ("X", "INT32", [1] * batched + [len(values)], values)
    return server.infer(model, tensor, id=request_id, parameters=parameters, outputs=list(outputs))


def later(call, *arguments, **options):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(call, *arguments, **options)
    pool.shutdown(wait=False)
    return future


# A request whose id starts with "hold" waits for the file ID.go, and then dies if its id ends with "exit".
_PROBE = """
import pathlib

HERE = pathlib.Path(__file__).parents[1]


def describe(request):
    inputs = {tensor.name(): tensor.as_numpy().tolist() for tensor in request.inputs()}
    return {**inputs, "id": request.correlation_id(), "flags": request.flags()}


class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_instance_name"]

    def execute(self, requests):
        for name in [request.request_id() for request in requests]:
            if name.startswith("hold"):
                (HERE / f"{name}.runs").touch()
                while not (HERE / f"{name}.go").exists():
                    time.sleep(0.005)
                if name.endswith("exit"):
                    os._exit(3)
        batch = [describe(request) for request in requests]
        views = [{"instance": self.name, "row": row, "batch": batch} for row in range(len(requests))]
        texts = [np.array([[json.dumps(view, default=bytes.decode)]], dtype=object) for view in views]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("SEEN", text)]) for text in texts]

    def sequence_expired(self, sequence_id):
        with open(HERE / "expired", "a") as expired:
            print(json.dumps(sequence_id), file=expired)
"""


class Probe:
    def __init__(self, repository, name, batching, rows=4, instances=1):
        config = f"""max_batch_size: {rows} {X} output {{ name: "SEEN" data_type: TYPE_STRING dims: [1] }}
        instance_group {{ count: {instances} kind: KIND_CPU }} sequence_batching {{ {batching} }}"""
        self.name = name
        self.folder = python_model(repository, name, config, _PROBE)
        (self.folder / "expired").touch()
        self.server = None

    def step(self, id, *values, **options):
        return step(self.server, self.name, id, *(values or [0]), **options)

    def seen(self, id, *values, **options):
        return seen(self.step(id, *values, **options))

    def hold(self, name, id, **options):
        """Returns the future reply once the request is in the model."""
        future = later(self.step, id, request_id=name, **options)
        self.wait_until_running(name)
        return future

    def wait_until_running(self, name):
        wait_for((self.folder / f"{name}.runs").exists, f"{name} to run")

    def enqueue(self, id, *values, **options):
        before = self.server.waiting(self.name)
        future = later(self.step, id, *values, **options)
        wait_for(lambda: self.server.waiting(self.name) > before, "the request to be queued")
        return future

    def release(self, name):
        (self.folder / f"{name}.go").touch()

    def expired(self):
        return [json.loads(line) for line in (self.folder / "expired").read_text().splitlines()]


def seen(reply):
    return json.loads(reply.data("SEEN")[0])


def write_onnx_sum(repository, name, strategy):
    """SUM is 100 and all of the sequence's X so far."""
    config = f"""backend: "onnxruntime" max_batch_size: 4 instance_group {{ count: 1 kind: KIND_CPU }}
    input {{ name: "X" data_type: TYPE_INT32 dims: [1] }} output {{ name: "SUM" data_type: TYPE_INT32 dims: [1] }}
    sequence_batching {{ {FOREVER} {strategy}
        state {{ input_name: "OLD" output_name: "NEW" data_type: TYPE_INT32 dims: [1]
                 initial_state {{ name: "first" data_type: TYPE_INT32 dims: [1] data_file: "hundred" }} }} }}"""
    graph = """g (int32[N, 1] X, int32[N, 1] OLD) => (int32[N, 1] SUM, int32[N, 1] NEW)
        { NEW = Add(X, OLD) SUM = Identity(NEW) }"""
    folder = onnx_model(repository, name, config, graph)
    (folder / "initial_state").mkdir()
    np.int32([100]).tofile(folder / "initial_state" / "hundred")


def write_onnx_scalar_sum(repository, name, rows):
    """As `write_onnx_sum`, with a state that has `dims: []`: one number a row, or a scalar if `rows` is 0."""
    config = f"""backend: "onnxruntime" max_batch_size: {rows} instance_group {{ count: 1 kind: KIND_CPU }}
    input {{ name: "X" data_type: TYPE_INT32 dims: [1] }} output {{ name: "SUM" data_type: TYPE_INT32 dims: [1] }}
    sequence_batching {{ {FOREVER} oldest {{ max_candidate_sequences: 4 }}
        state {{ input_name: "OLD" output_name: "NEW" data_type: TYPE_INT32 dims: []
                 initial_state {{ name: "first" data_type: TYPE_INT32 dims: [] data_file: "hundred" }} }} }}"""
    tensor, state = ("int32[N, 1]", "int32[N]") if rows else ("int32[1]", "int32")
    graph = f"""g ({tensor} X, {state} OLD) => ({tensor} SUM, {state} NEW) <int64[1] last = {{-1}}>
        {{ x = Squeeze(X, last) NEW = Add(x, OLD) SUM = Unsqueeze(NEW, last) }}"""
    folder = onnx_model(repository, name, config, graph)
    (folder / "initial_state").mkdir()
    np.int32([100]).tofile(folder / "initial_state" / "hundred")


def write_onnx_history(repository, name):
    """ALL is a state that grows, and an output too."""
    config = f"""backend: "onnxruntime" max_batch_size: 4 instance_group {{ count: 1 kind: KIND_CPU }} {X}
    output {{ name: "ALL" data_type: TYPE_INT32 dims: [-1] }}
    sequence_batching {{ {FOREVER}
        state {{ input_name: "OLD" output_name: "ALL" data_type: TYPE_INT32 dims: [-1]
                 initial_state {{ name: "first" data_type: TYPE_INT32 dims: [1] zero_data: true }} }} }}"""
    graph = "g (int32[N, A] X, int32[N, B] OLD) => (int32[N, C] ALL) { ALL = Concat <axis = 1> (OLD, X) }"
    onnx_model(repository, name, config, graph)
