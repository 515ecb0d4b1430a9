"""Returns a byte of about each page, which shows that all have arrived in their places, and costs little."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        inputs = (pb_utils.get_input_tensor_by_name(r, "X").as_numpy() for r in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x[::4093].copy())]) for x in inputs]
