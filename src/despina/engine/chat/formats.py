"""Tells from a model's inputs which kind of text model it is."""

import enum

from despina.core.signature import Signature


class TextFormat(enum.Enum):
    """The inputs by which a model takes a prompt and its sampling parameters."""

    VLLM = enum.auto()
    INFLIGHT_BATCHER = enum.auto()  # TensorRT-LLM's `ensemble` and `tensorrt_llm_bls`
    LLM_API = enum.auto()  # TensorRT-LLM's `llmapi`
    OWN = enum.auto()  # any other model from text_input to text_output


_MARKS = {
    TextFormat.VLLM: {"sampling_parameters", "exclude_input_in_output", "stream"},
    TextFormat.INFLIGHT_BATCHER: {"max_tokens", "stop_words", "bad_words"},
    TextFormat.LLM_API: {"streaming", "sampling_param_max_tokens"},
}


def text_format(signature: Signature) -> TextFormat | None:
    """Returns the format of a model that takes only plain prompts. None if it takes `messages`, or no text."""
    inputs = signature.inputs.keys()
    if "messages" in inputs or "text_input" not in inputs or "text_output" not in signature.outputs:
        return None
    if "input_ids" in inputs:  # no engine's model takes tokens
        return TextFormat.OWN
    return next((each for each, marks in _MARKS.items() if marks <= inputs), TextFormat.OWN)
