"""The models under soak, and what each must answer. All take the INT64 tensor X and give Y."""

from dataclasses import dataclass

import numpy as np

from tests.support.repositories import onnx_model, parameters, python_model, write_model


@dataclass(frozen=True)
class Model:
    answer: object  # from X to the list of responses. A sequence's client knows its own.
    calls: tuple = ()  # the models that get one request for each of its own
    instances: int = 1
    rows: tuple = (1, 1, 2, 3)  # that its clients choose from


def _tokens(x):
    """X is the first token, how many there are, and the elements of each."""
    first, count, width = x.ravel()
    return [np.full((1, width), first + position) for position in range(count)]


def _relayed(x):
    return [2 * (3 * x + 1) - x]


def _with_sum(x):
    """Another value than 0 as padding would change the sum."""
    return [x + x.sum(axis=1, keepdims=True)]


def _routed(x):
    return _with_sum(x if x.shape[1] % 2 else ~x)


def fold(state, x):
    """A step of a sequence. One that is lost, repeated or out of order changes every later answer."""
    return state * 31 + x


_MANY_ROWS = (1, 3, 8, 9, 21, 50)

MODELS = {
    "batched": Model(lambda x: [3 * x + 1], instances=2),
    "native": Model(lambda x: [2 * x], instances=2),
    "large": Model(lambda x: [~x]),
    "relay": Model(_relayed, ("batched", "native")),
    "veteran": Model(_relayed, ("batched", "native")),
    "member": Model(lambda x: [~x]),
    "leader": Model(lambda x: [~x - x], ("member",)),
    "pipeline": Model(lambda x: [2 * (3 * x + 1)], ("batched", "native"), instances=0),
    "tokens": Model(_tokens),
    "reader": Model(lambda x: [sum(_tokens(x))], ("tokens",)),
    "implicit": Model(None),
    "keeper": Model(None),
    "splitter": Model(lambda x: [3 * x + 1], instances=2, rows=_MANY_ROWS),
    "padded": Model(_with_sum),
    "waiter": Model(_relayed, ("batched", "native")),
    "combined": Model(_with_sum, rows=_MANY_ROWS),
    "switch": Model(None),
    "router": Model(_routed, ("switch", "padded"), instances=0),
    # Each request makes three parts, and each part takes one of the two branches.
    "split_router": Model(_routed, ("switch", "combined") * 3, instances=0, rows=(17, 21, 24)),
}
GROUP = ("leader", "member")
VETERAN = "veteran"  # is never killed or reloaded, so that a leak in a worker has the whole run to grow
WORKERS = 17


def reach(name):
    """The model, and all that its requests go on to."""
    return [name, *MODELS[name].calls]


_TENSORS = """max_batch_size: 8
input { name: "X" data_type: TYPE_INT64 dims: [-1] }
output { name: "Y" data_type: TYPE_INT64 dims: [-1] }
"""
_BATCHING = "dynamic_batching { max_queue_delay_microseconds: 1000 }"
_IN_GROUP = 'parameters { key: "worker_group" value { string_value: "pair" } }'
# No sequence idles out, so one that the server loses track of keeps its slot and its worker, and shows.
_SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 86400000000 %s }"
_STATE = 'state { input_name: "OLD" output_name: "NEW" data_type: TYPE_INT64 dims: [-1] }'
_STEP = """step {{ model_name: "{}" model_version: -1
    input_map {{ key: "X" value: "{}" }} output_map {{ key: "Y" value: "{}" }} }}"""
_SWITCH_STEP = """step { model_name: "switch" model_version: -1 input_map { key: "X" value: "X" }
    output_map { key: "Y" value: "odd" } output_map { key: "Z" value: "even" } }"""
_SPLITTING = parameters(split_batches="true")
_PADDING = parameters(pad_inputs="X:0", pad_to="6,16", pad_batch_to="2,8")
_OVERLAPPING = parameters(max_concurrent_batches=3)

_COMMON = """
import asyncio, threading


def read(request, name="X"):
    return pb_utils.get_input_tensor_by_name(request, name).as_numpy()


def reply(y, **others):
    return pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in {"Y": y, **others}.items()])


def ask(model, x):
    return pb_utils.InferenceRequest(model_name=model, inputs=[pb_utils.Tensor("X", x)], requested_output_names=["Y"])


def result(response):
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return response.output_tensors()[0].as_numpy()


class Base:
    def execute(self, requests):
        time.sleep(0.001)  # so that faults find requests under way
        return [self.attempt(request) for request in requests]

    def attempt(self, request):
        try:
            return self.answer(request, read(request))
        except pb_utils.TritonModelException as error:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))

"""

_BATCHED = """
class TritonPythonModel(Base):
    def answer(self, request, x):
        if x.min() < 0:
            raise pb_utils.TritonModelException(f"refused {x.min()}.")
        return reply(3 * x + 1)
"""

# In place, which would spoil the answer of a caller that shared the memory.
_INVERT = """
class TritonPythonModel(Base):
    def answer(self, request, x):
        return reply(np.invert(x, out=x))
"""

_RELAY = """
class TritonPythonModel(Base):
    def answer(self, request, x):
        return reply(result(ask("native", result(ask("batched", x).exec())).exec()) - x)
"""

_ASYNC_RELAY = """
class TritonPythonModel:
    async def execute(self, requests):
        return await asyncio.gather(*map(self.answer, requests))

    async def answer(self, request):
        try:
            middle = result(await ask("batched", read(request)).async_exec())
            return reply(result(await ask("native", middle).async_exec()) - read(request))
        except pb_utils.TritonModelException as error:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))
"""

_LEADER = """
class TritonPythonModel(Base):
    def answer(self, request, x):
        return reply(result(ask("member", x).exec()) - x)
"""

_TOKENS = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            threading.Thread(target=self.send, args=(request.get_response_sender(), *read(request).ravel())).start()

    def send(self, sender, first, count, width):
        for position in range(count):
            if sender.is_cancelled():
                break
            if position < 4:
                time.sleep(0.001)
            sender.send(reply(np.full((1, width), first + position)))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""

_READER = """
class TritonPythonModel(Base):
    def answer(self, request, x):
        responses = ask("tokens", x).exec(decoupled=True)
        tokens = (result(each) for each in responses if each.has_error() or each.output_tensors())
        return reply(sum(tokens, np.zeros((1, x[0, 2]), np.int64)))
"""

_IMPLICIT = """
class TritonPythonModel(Base):
    def answer(self, request, x):
        state = read(request, "OLD") * 31 + x
        return reply(state, NEW=state)
"""

_KEEPER = """
class TritonPythonModel(Base):
    def initialize(self, args):
        self.states = {}

    def answer(self, request, x):
        id, flags = request.correlation_id(), request.flags()
        state = (0 if flags & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START else self.states.pop(id)) * 31 + x
        if not flags & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            self.states[id] = state
        return reply(state)

    def sequence_expired(self, sequence_id):
        self.states.pop(sequence_id, None)
"""

_COMBINED = """
class TritonPythonModel:
    running = 0

    async def execute(self, requests):
        self.running += 1
        await asyncio.sleep(0.002)
        self.running -= 1
        batch = np.concatenate([*map(read, requests)])
        assert self.running < 3 and len(batch) in (2, 8) and batch.shape[1] >= 6
        return [reply(x + x.sum(axis=1, keepdims=True)) for x in map(read, requests)]
"""

_SWITCH = """
class TritonPythonModel(Base):
    def answer(self, request, x):
        return reply(x) if x.shape[1] % 2 else pb_utils.InferenceResponse([pb_utils.Tensor("Z", ~x)])
"""

_PYTHON = {
    "batched": (_BATCHING, _BATCHED),
    "large": ("", _INVERT),
    "relay": (_BATCHING, _ASYNC_RELAY),
    "veteran": (_BATCHING, _RELAY),
    "member": (_IN_GROUP, _INVERT),
    "leader": (_IN_GROUP, _LEADER),
    "tokens": ("model_transaction_policy { decoupled: true }", _TOKENS),
    "reader": ("", _READER),
    "implicit": (_SEQUENCES % _STATE, _IMPLICIT),
    # Fewer slots than there are clients, so that the backlog is used.
    "keeper": (_SEQUENCES % "oldest { max_candidate_sequences: 2 }", _KEEPER),
    "splitter": (_BATCHING + _SPLITTING, _BATCHED),
    "waiter": (_OVERLAPPING, _ASYNC_RELAY),
    "combined": (_BATCHING + _SPLITTING + _PADDING + _OVERLAPPING + parameters(trim_outputs="Y"), _COMBINED),
    "switch": ('output { name: "Z" data_type: TYPE_INT64 dims: [-1] }', _SWITCH),
}


def _config(name, rest):
    return f"{_TENSORS}instance_group {{ count: {MODELS[name].instances} kind: KIND_CPU }}\n{rest}\n"


def _ensemble(repository, name, steps, rest=""):
    write_model(repository, name, f'platform: "ensemble" {_TENSORS} {rest} ensemble_scheduling {{ {steps} }}', {})


def write_repository(repository):
    for name, (config, source) in _PYTHON.items():
        python_model(repository, name, _config(name, config), _COMMON + source)
    graph = "g (int64[N, M] X) => (int64[N, M] Y) { Y = Add(X, X) }"
    onnx_model(repository, "native", _config("native", _BATCHING), graph)
    nodes = "axis = Constant<value_ints=[1]>() total = ReduceSum(X, axis) Y = Add(X, total)"
    graph = f"g (int64[N, M] X) => (int64[N, M] Y) {{ {nodes} }}"
    onnx_model(repository, "padded", _config("padded", _BATCHING + _PADDING), graph)
    _ensemble(repository, "pipeline", _STEP.format("batched", "X", "middle") + _STEP.format("native", "middle", "Y"))
    for name, model, config in ("router", "padded", ""), ("split_router", "combined", _SPLITTING):
        steps = _SWITCH_STEP + _STEP.format(model, "odd", "Y") + _STEP.format(model, "even", "Y")
        _ensemble(repository, name, steps, config + parameters(branching="true"))
    return repository
