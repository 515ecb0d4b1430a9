"""Given a size and a count, returns that many bytes of an array of that size, which it makes only once."""

import functools

import numpy as np

import triton_python_backend_utils as pb_utils


@functools.lru_cache(1)
def pattern(size):
    return np.tile(np.arange(251, dtype=np.uint8), size // 251 + 1)[:size]


class TritonPythonModel:
    def execute(self, requests):
        inputs = (pb_utils.get_input_tensor_by_name(r, "X").as_numpy().tolist() for r in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", pattern(size)[:count])]) for size, count in inputs]
