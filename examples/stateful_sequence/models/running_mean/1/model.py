import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    """Answers each value with the mean of its sequence so far."""

    def initialize(self, args):
        self.totals = {}  # a sum and a count, by the sequence's id

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        sequence_id, flags = request.correlation_id(), request.flags()
        total, count = (
            (0.0, 0) if flags & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START else self.totals[sequence_id]
        )
        total += pb_utils.get_input_tensor_by_name(request, "VALUE").as_numpy().item()
        count += 1
        self.totals[sequence_id] = total, count
        if flags & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            del self.totals[sequence_id]
        return pb_utils.InferenceResponse([pb_utils.Tensor("MEAN", np.float32([[total / count]]))])

    def sequence_expired(self, sequence_id):
        """Without this, each client that leaves before its last request would leave its totals here for good."""
        self.totals.pop(sequence_id, None)
        pb_utils.Logger.log_info(f"forgot sequence {sequence_id!r}")
