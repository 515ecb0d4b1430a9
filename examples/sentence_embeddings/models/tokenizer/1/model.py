from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import triton_python_backend_utils as pb_utils

MOST_TOKENS = 256  # as sentence-transformers sets it for this model


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))
        self.tokenizer.enable_truncation(MOST_TOKENS)
        self.tokenizer.enable_padding()  # to the longest text of one request; the server pads across requests

    def execute(self, requests):
        return [self.tokenize(request) for request in requests]

    def tokenize(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy().ravel()
        encodings = self.tokenizer.encode_batch([text.decode(errors="replace") for text in texts])
        rows = {
            "IDS": [encoding.ids for encoding in encodings],
            "MASK": [encoding.attention_mask for encoding in encodings],
            "TYPES": [encoding.type_ids for encoding in encodings],
        }
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, np.array(rows[name], np.int64)) for name in rows])
