"""Text in, text out: tokenizes, and calls T5's three ONNX models by BLS."""

from pathlib import Path

import numpy as np
from greedy import Arrays, generate
from tokenizers import Tokenizer

import triton_python_backend_utils as pb_utils

# What T5 was trained on. Attention's memory grows with the square of the length.
MAX_INPUT_TOKENS = 512


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        return [self.respond(request) for request in requests]

    def respond(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        (text,) = pb_utils.get_input_tensor_by_name(request, "text_input").as_numpy()
        ids = self.tokenizer.encode(text.decode(errors="replace")).ids
        if len(ids) > MAX_INPUT_TOKENS:
            message = f"the text has {len(ids)} tokens; send at most {MAX_INPUT_TOKENS}"
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG))
        answer = self.tokenizer.decode(generate(call, np.array([ids], np.int64)))
        return pb_utils.InferenceResponse([pb_utils.Tensor("text_output", np.array([answer.encode()], dtype=object))])


def call(model: str, inputs: Arrays, output_names: list[str]) -> Arrays:
    tensors = [pb_utils.Tensor(name, array) for name, array in inputs.items()]
    response = pb_utils.InferenceRequest(model_name=model, inputs=tensors, requested_output_names=output_names).exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}
