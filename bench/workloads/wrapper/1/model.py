"""Stands for a wrapper around a database or a remote model: it waits 10 ms, and computes next to nothing."""

import asyncio

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    async def execute(self, requests):
        await asyncio.sleep(0.01)
        inputs = (pb_utils.get_input_tensor_by_name(r, "X").as_numpy() for r in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x * 2)]) for x in inputs]
