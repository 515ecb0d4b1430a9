"""Recognizes the models whose layers are Llama's, apart from biases, norms of heads and sliding windows."""

from typing import Any

from despina.core.errors import quote

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def why_not_llama(model: Any) -> str:
    """Returns what sets one of transformers' models apart from that family, or nothing if it belongs."""
    config = model.config
    if config.model_type not in MODEL_TYPES:
        return f"this one's is {quote(config.model_type)}"
    if not type(model).__module__.startswith("transformers.models."):
        return "this one has code of its own"
    if getattr(config, "quantization_config", None):
        return "this one is quantized already"
    if config.hidden_act != "silu":
        return f"this one has the activation {quote(config.hidden_act)}"
    if config.rope_parameters["rope_type"] == "longrope":
        return "this one scales its positions by the length of the text"
    return ""


def sliding_windows(model: Any) -> list[int | None]:
    """Returns each layer's sliding window."""
    everywhere = model.config.sliding_window if model.config.model_type == "mistral" else None
    return [getattr(layer.self_attn, "sliding_window", everywhere) for layer in model.model.layers]
