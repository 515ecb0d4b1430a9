"""Random requests in one padded batch. Each must get what the model would give it alone, with no padding."""

import asyncio
import math
import random
import struct
import types

import numpy as np
import pytest

from despina.core.config import ModelConfig
from despina.core.datatypes import BY_CONFIG_NAME
from despina.core.ipc.headers import WorkHeader
from despina.core.requests import NO_PARAMETERS
from despina.core.tensors import TensorSpec
from despina.runtime.backend import Batch, WorkerRequest, to_array
from despina.runtime.execution.padding import with_padding
from despina.runtime.execution.stacking import StackedInstance

MOST_ROWS = 8
# The type of the array, the padding as a config writes it and as it is held, and the values that requests have.
TYPES = {
    "TYPE_INT64": (np.int64, "-100", -100, [0, 1, 2**40]),
    "TYPE_UINT8": (np.uint8, "255", 255, [0, 1, 7]),
    "TYPE_FP16": (np.float16, "-inf", -math.inf, [0, 1.5, -2]),
    "TYPE_FP64": (np.float64, "0.1", 0.1, [0, 1e300, -2]),
    "TYPE_BF16": (np.uint16, "1", 0x3F80, [0, 0x4000, 0xC000]),
    "TYPE_BOOL": (np.bool_, "false", False, [True]),
    "TYPE_STRING": (object, "[PAD]", b"[PAD]", [b"", b"a", b"\0long"]),
}
INT64 = BY_CONFIG_NAME["TYPE_INT64"]


def encoded(array):
    if array.dtype != object:
        return array.tobytes()
    return b"".join(struct.pack("<I", len(each)) + each for each in array.flat)


class Case:
    """A model with up to two padded inputs, and one that is not."""

    def __init__(self, rng):
        self.rng, self.batches = rng, rng.random() < 0.9
        self.padded = ["A", "B"][: rng.choice([0, 1, 1, 2, 2]) if self.batches else 1]
        self.dims = {name: rng.choice([[-1], [-1], [-1, 2], [3, -1], [-1, -1], [-1, 2, -1]]) for name in self.padded}
        self.dims["plain"] = [2]
        self.kinds = {name: rng.choice([*TYPES]) for name in self.dims}
        self.lengths = rng.choice([[], [], [4], [2, 5, 9]]) if self.padded else []
        self.batch_sizes = rng.choice([[], [MOST_ROWS], [1, 3, MOST_ROWS]][not self.padded :]) if self.batches else []
        self.seen = []  # the shapes of each run's inputs

    def config(self):
        inputs = [{"name": name, "data_type": self.kinds[name], "dims": dims} for name, dims in self.dims.items()]
        outputs = [each | {"name": f"{each['name']}_same"} for each in inputs]
        outputs += [{"name": f"{name}_count", "data_type": "TYPE_INT64", "dims": [1]} for name in self.padded]
        trimmed = [f"{name}_same:{name}" for name in self.padded]
        if self.dims.get("A") == [-1]:
            outputs.append({"name": "square", "data_type": "TYPE_INT64", "dims": [-1, -1]})
            trimmed.append("square")
        self.outputs = [each["name"] for each in outputs]
        pads = [f"{name}:{TYPES[self.kinds[name]][1]}" for name in self.padded]
        lists = {"pad_inputs": pads, "trim_outputs": trimmed, "pad_to": self.lengths, "pad_batch_to": self.batch_sizes}
        values = {key: {"string_value": ",".join(map(str, entries))} for key, entries in lists.items() if entries}
        config = {"name": "m", "max_batch_size": MOST_ROWS * self.batches, "input": inputs, "output": outputs}
        return ModelConfig.from_json(config | {"parameters": values})

    def model(self, inputs):
        """Ignores the positions that hold the padding's value, as a model with a mask does."""
        outputs = [(f"{name}_same", BY_CONFIG_NAME[self.kinds[name]], array) for name, array in inputs.items()]
        for name in self.padded:
            is_real = (inputs[name] != TYPES[self.kinds[name]][2]).astype(np.int64)
            total = np.asarray(is_real.sum(axis=tuple(range(self.batches, is_real.ndim))))
            outputs.append((f"{name}_count", INT64, total[..., None]))
            if name == "A" and "square" in self.outputs:
                outputs.append(("square", INT64, is_real.cumsum(-1)[..., None] * is_real[..., None, :]))
        return outputs

    def run(self, inputs, wanted):
        self.seen.append({name: array.shape for name, array in inputs.items()})
        return [output for output in self.model(inputs) if output[0] in wanted]

    def draw_inputs(self, rows):
        inputs = {}
        for name in self.rng.sample([*self.dims], len(self.dims)):
            shape = [rows] * self.batches + [self.rng.randrange(8) if size < 0 else size for size in self.dims[name]]
            dtype, _, _, values = TYPES[self.kinds[name]]
            inputs[name] = np.array(self.rng.choices(values, k=math.prod(shape)), dtype).reshape(shape)
        return inputs

    def request(self, inputs, rows):
        specs = [TensorSpec(name, BY_CONFIG_NAME[self.kinds[name]], array.shape) for name, array in inputs.items()]
        wanted = set(self.rng.sample(self.outputs, self.rng.randint(1, len(self.outputs))))
        hold = self.rng.choice([bytes, lambda data: memoryview(bytearray(data))])
        buffers = [hold(encoded(array)) for array in inputs.values()]
        return WorkerRequest(WorkHeader(specs, wanted, rows, False), b"", NO_PARAMETERS, buffers)

    def expected_shapes(self, batch, rows):
        def rounded(size, sizes):
            return min([each for each in sizes if each >= size], default=size)

        shapes = {}
        for name, dims in self.dims.items():
            longest = np.max([inputs[name].shape[self.batches :] for inputs in batch], axis=0)
            sizes = [rounded(size, self.lengths) if dim < 0 else dim for dim, size in zip(dims, longest, strict=True)]
            shapes[name] = (*[rounded(rows, self.batch_sizes)] * self.batches, *sizes)
        return shapes


def by_request(case):
    """An instance that takes its requests one by one and stacks them itself, as a Python model does."""

    def execute(batch):
        each = [
            {spec.name: to_array(spec, data) for spec, data in zip(request.header.inputs, request.inputs, strict=True)}
            for request in batch.requests
        ]
        case.run({name: np.concatenate([inputs[name] for inputs in each]) for name in case.dims}, [])
        return [(case.model(inputs), None) for inputs in each]

    async def execute_on_loop(batch):
        return execute(batch)

    flags = {"hooks": {}, "close": None, "needs_own_thread": False, "keeps_outputs": False}
    return types.SimpleNamespace(execute=execute, execute_on_loop=execute_on_loop, **flags)


def described(outputs, wanted):
    return {name: (kind, array.shape, encoded(array)) for name, kind, array in outputs if name in wanted}


def play(rng, way, loop):
    case = Case(rng)
    config = case.config()
    inner = StackedInstance(config, case.run, None, False, False) if way == "stacked" else by_request(case)
    instance = with_padding(inner, config)
    known = []  # requests come again beside others, so that what is remembered of their headers is put to use
    for _ in range(5):
        for rows in rng.choices([1, 1, 2], k=2):
            known.append((inputs := case.draw_inputs(rows), case.request(inputs, rows)))
        inputs, requests = zip(*rng.choices(known, k=rng.randint(1, 4) if case.batches else 1), strict=True)
        batch, case.seen = Batch([*requests], None), []
        outcomes = (
            loop.run_until_complete(instance.execute_on_loop(batch)) if way == "async" else instance.execute(batch)
        )
        assert case.seen[0] == case.expected_shapes(inputs, sum(request.header.rows for request in requests))
        assert not case.batch_sizes or all(shapes["plain"][0] in case.batch_sizes for shapes in case.seen)
        for own, request, outcome in zip(inputs, requests, outcomes, strict=True):
            assert isinstance(outcome, tuple), outcome
            assert described(outcome[0], request.header.outputs) == described(case.model(own), request.header.outputs)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("way", ["stacked", "by request", "async"])
def test_each_request_gets_what_it_would_get_alone(way, seed):
    rng, loop = random.Random(f"{way} {seed}"), asyncio.new_event_loop()
    try:
        for _ in range(25):
            play(rng, way, loop)
    finally:
        loop.close()
