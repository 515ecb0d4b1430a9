"""Reads all of a large table of weights for each request, and says which process answered."""

import os
from pathlib import Path

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.table = np.load(Path(__file__).with_name("table.npy"))

    def execute(self, requests):
        return [self.answer(pb_utils.get_input_tensor_by_name(request, "X").as_numpy()) for request in requests]

    def answer(self, x):
        pid = pb_utils.Tensor("PID", np.array([os.getpid()], np.int64))
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", x * self.table.max(axis=1)), pid])
