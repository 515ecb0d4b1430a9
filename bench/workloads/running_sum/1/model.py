"""Adds its input to the sequence's state, which the server keeps."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            x, past = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("X", "PAST"))
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("Y", past + x)]))
        return responses
