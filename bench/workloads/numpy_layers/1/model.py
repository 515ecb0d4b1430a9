"""Many short NumPy products, each on all of OpenBLAS's threads."""

from pathlib import Path

import numpy as np

import triton_python_backend_utils as pb_utils

TOKENS = 64


class TritonPythonModel:
    def initialize(self, args):
        self.layers = np.load(Path(__file__).with_name("layers.npy"))

    def execute(self, requests):
        return [self.answer(pb_utils.get_input_tensor_by_name(r, "X").as_numpy()) for r in requests]

    def answer(self, row):
        hidden = x = row.repeat(TOKENS, 0)
        for weights in self.layers:
            hidden = np.tanh(x + hidden @ weights)
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", hidden[:1])])
