"""Quantizes a model that transformers has loaded to 8 bits a weight."""

from typing import Any

import gguf
import torch

from despina.backend import BackendError
from despina.core.tensors import Array
from despina.runtime.backends.llm.llama_family import MODEL_TYPES, sliding_windows, why_not_llama
from despina.runtime.backends.llm.openvino.decoder import Decoder, Matrix


def quantize_checkpoint(model: Any) -> Decoder:
    """Describes `model` with 8-bit matrices, or raises BackendError if it is of another architecture."""
    if problem := why_not_llama(model):
        raise BackendError(
            f"`quantization: int8` is for unquantized models of the types {', '.join(MODEL_TYPES)}, but {problem}; "
            "leave it out"
        )
    config, rotary = model.config, model.model.rotary_emb
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)  # it has all of their tensors
    # A tied output matrix is listed only as the embedding.
    tensors = {names.get_name(name, (".weight", ".bias")): each.detach() for name, each in model.named_parameters()}

    def vector(name: str) -> Array | None:
        return tensors[name].float().numpy() if name in tensors else None

    return Decoder(
        config.num_attention_heads,
        config.num_key_value_heads,
        model.model.layers[0].self_attn.head_dim,
        [window or 0 for window in sliding_windows(model)],
        config.rms_norm_eps,
        rotary.inv_freq.float().numpy(),
        rotary.attention_scaling,
        lambda name: _quantize(tensors[name]) if name in tensors else None,
        vector,
    )


def _quantize(weight: torch.Tensor) -> Matrix:
    """Rounds each row to 255 levels around zero. Levels for smaller groups would make a step slower."""
    rows = weight.to(torch.float32, copy=True)[:, None]
    scale = (rows.abs().amax(2, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return Matrix(rows.div_(scale).round_().to(torch.int8).numpy(), scale.numpy(), None, 8)
