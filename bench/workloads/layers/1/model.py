"""Many short PyTorch operations, each on all threads, as in a small transformer."""

from pathlib import Path

import numpy as np
import torch

import triton_python_backend_utils as pb_utils

TOKENS = 64


class TritonPythonModel:
    def initialize(self, args):
        self.layers = torch.from_numpy(np.load(Path(__file__).with_name("layers.npy")))

    def execute(self, requests):
        return [self.answer(pb_utils.get_input_tensor_by_name(r, "X").as_numpy()) for r in requests]

    def answer(self, row):
        hidden = x = torch.tensor(row).repeat(TOKENS, 1)
        for weights in self.layers:
            hidden = torch.addmm(x, hidden, weights).tanh()
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", hidden[:1].numpy())])
