"""Streams a prompt's words back one at a time, as a language model streams its tokens."""

import json
import threading
import time

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        # Each request gets a thread, so that a long stream or a slow reader holds up no other.
        for request in requests:
            prompt = pb_utils.get_input_tensor_by_name(request, "text_input").as_numpy()[0]
            delay = float(json.loads(request.parameters()).get("delay", 0.1))
            threading.Thread(target=stream, args=(request.get_response_sender(), prompt, delay), daemon=True).start()


def stream(sender, prompt, delay):
    for word in prompt.split():
        time.sleep(delay)  # where a real model would compute
        if sender.is_cancelled():
            break
        token = pb_utils.Tensor("text_output", np.array([word], dtype=object))
        sender.send(pb_utils.InferenceResponse([token]))
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
