"""`t5` as it is often written: torch tensors by DLPack both ways, and a log line for each tensor that passes."""

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

import triton_python_backend_utils as pb_utils

EOS, MAX_TOKENS, LAYERS = 1, 128, 6


def cache_names(*parts):
    return [f"present.{i}.{part}.{kv}" for i in range(LAYERS) for part in parts for kv in ("key", "value")]


def to_torch(tensor):
    value = from_dlpack(tensor.to_dlpack())
    pb_utils.Logger.log_info(f"received {tensor.name()}: {value.shape}")
    return value


def from_torch(name, value):
    pb_utils.Logger.log_info(f"sending {name}: {value.shape}")
    return pb_utils.Tensor.from_dlpack(name, to_dlpack(value))


def call(model, inputs, output_names):
    tensors = [from_torch(name, value) for name, value in inputs.items()]
    response = pb_utils.InferenceRequest(model_name=model, inputs=tensors, requested_output_names=output_names).exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return {name: to_torch(pb_utils.get_output_tensor_by_name(response, name)) for name in output_names}


def generate(input_ids):
    mask = torch.ones_like(input_ids)
    hidden = call("t5_encoder", {"input_ids": input_ids, "attention_mask": mask}, ["last_hidden_state"])
    feed = {"encoder_attention_mask": mask, "input_ids": torch.zeros((1, 1), dtype=torch.int64)}
    first = {**feed, "encoder_hidden_states": hidden["last_hidden_state"]}
    outputs = call("t5_decoder", first, ["logits", *cache_names("decoder", "encoder")])
    tokens = []
    while True:
        tokens.append(int(outputs.pop("logits")[0, -1].argmax()))
        if tokens[-1] == EOS or len(tokens) == MAX_TOKENS:
            return torch.tensor(tokens)
        feed.update({name.replace("present", "past_key_values"): value for name, value in outputs.items()})
        feed["input_ids"] = torch.tensor([tokens[-1:]])
        outputs = call("t5_decoder_with_past", feed, ["logits", *cache_names("decoder")])


class TritonPythonModel:
    def execute(self, requests):
        prompts = (to_torch(pb_utils.get_input_tensor_by_name(r, "input_ids")) for r in requests)
        return [pb_utils.InferenceResponse([from_torch("output_ids", generate(p))]) for p in prompts]
