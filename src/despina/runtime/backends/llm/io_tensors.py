"""A language model's inputs and outputs: those of Triton's vLLM backend, and of TensorRT-LLM's LLM API."""

from despina.runtime.pb_utils.model_config import ModelConfig

# Each of these outputs is sent if the input `return_NAME` is true, or the request names it.
EXTRAS = {
    "finish_reason": "STRING",
    "stop_reason": "STRING",
    "cumulative_logprob": "FP32",
    "logprobs": "STRING",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
    "num_cached_tokens": "UINT32",
    "reasoning": "STRING",
    "tool_calls": "STRING",
}
_OUTPUTS = {"text_output": "STRING", **EXTRAS}

LISTS = {
    **dict.fromkeys(("input_ids", "stop_token_ids"), "INT32"),
    **dict.fromkeys(("stop", "stop_words", "sampling_param_stop", "guided_choice"), "STRING"),
}
_SINGLES = {
    "STRING": "text_input messages sampling_parameters tools tool_choice chat_template_kwargs structured_outputs "
    "guided_json",
    "BOOL": "stream streaming exclude_input_in_output sampling_param_exclude_input_from_output "
    "parallel_tool_calls tokenize "
    f"sampling_param_return_perf_metrics {' '.join(f'return_{name}' for name in EXTRAS)}",
    "INT32": "sampling_param_max_tokens sampling_param_top_k sampling_param_best_of",
    "UINT64": "sampling_param_seed",
    "FP32": "sampling_param_temperature sampling_param_top_p sampling_param_frequency_penalty "
    "sampling_param_presence_penalty",
}


def complete_config(config: ModelConfig) -> ModelConfig:
    """Adds the backend's inputs and outputs to a config, and makes it decoupled. Declared tensors stay as they are."""
    declared = {(role, each["name"]) for role in ("input", "output") for each in config.as_dict()[role]}
    singles = [(name, kind, 1) for kind, names in _SINGLES.items() for name in names.split()]
    for name, kind, size in (*singles, *((name, kind, -1) for name, kind in LISTS.items())):
        if ("input", name) not in declared:
            config.add_input({"name": name, "data_type": f"TYPE_{kind}", "dims": [size], "optional": True})
    for name, kind in _OUTPUTS.items():
        if ("output", name) not in declared:
            config.add_output({"name": name, "data_type": f"TYPE_{kind}", "dims": [-1]})
    config.set_model_transaction_policy({"decoupled": True})
    return config
