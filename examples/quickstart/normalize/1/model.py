"""Scales vectors to length 1, as is done to embeddings before a cosine search."""

# Triton adds the classes to pb_utils only after it has imported this file.
from __future__ import annotations

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        return [normalize(request) for request in requests]


def normalize(request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
    vectors = pb_utils.get_input_tensor_by_name(request, "VECTOR").as_numpy()
    # In double precision, where the square of a 32-bit float can neither overflow nor vanish.
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    if not lengths.all():
        # Returning an error fails this request alone. Raising would fail its whole batch.
        error = pb_utils.TritonError("a vector of zeros has no direction", pb_utils.TritonError.INVALID_ARG)
        return pb_utils.InferenceResponse(error=error)
    return pb_utils.InferenceResponse([pb_utils.Tensor("UNIT_VECTOR", (vectors / lengths).astype(np.float32))])
