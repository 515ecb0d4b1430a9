"""Doubles 1,024 floats. In JSON, nearly all the work is then the event loop's."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        inputs = (pb_utils.get_input_tensor_by_name(r, "X").as_numpy() for r in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x * 2)]) for x in inputs]
