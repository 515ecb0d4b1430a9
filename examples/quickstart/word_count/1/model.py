"""Counts the words in some texts, commonest first."""

# Triton adds the classes to pb_utils only after it has imported this file.
from __future__ import annotations

import re
from collections import Counter

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        return [count_words(request) for request in requests]


def count_words(request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
    # A string tensor arrives as an array of `bytes`.
    text = b" ".join(pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()).decode(errors="replace")
    ranking = Counter(re.findall(r"\w+", text.casefold())).most_common()
    words = np.array([word.encode() for word, _ in ranking], dtype=object)
    counts = np.array([count for _, count in ranking], dtype=np.int32)
    return pb_utils.InferenceResponse([pb_utils.Tensor("WORDS", words), pb_utils.Tensor("COUNTS", counts)])
