"""Reads a GGUF model of Llama's family. Its quantized weights keep their values and, as far as possible, their size."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import gguf
import numpy as np

from despina.core.errors import quote
from despina.core.tensors import Array
from despina.runtime.backends.llm.gguf_model import GgufModel
from despina.runtime.backends.llm.openvino.decoder import Decoder, Matrix
from despina.runtime.backends.llm.runner import UnsupportedOptimization

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_KNOWN_TENSOR = re.compile(
    r"(token_embd|output|output_norm|rope_freqs)\.weight"
    r"|blk\.\d+\.((attn|attn_q|attn_k|ffn)_norm\.weight|(attn_(q|k|v|output)|ffn_(gate|up|down))\.(weight|bias))"
)


class _BlockFormat(NamedTuple):
    """A type of block in which each group of weights has evenly spaced levels."""

    levels: slice  # the bytes that say which level each weight has
    group: int
    bits: int
    zero: int | None  # the level that means 0, if all groups have the same


_FORMATS = {
    "Q4_0": _BlockFormat(slice(2, None), 32, 4, 8),
    "Q4_1": _BlockFormat(slice(4, None), 32, 4, None),
    "Q5_0": _BlockFormat(slice(2, None), 32, 5, 16),
    "Q5_1": _BlockFormat(slice(4, None), 32, 5, None),
    "Q2_K": _BlockFormat(slice(16, 80), 16, 2, None),
    "Q3_K": _BlockFormat(slice(0, 96), 16, 3, 4),
    "Q4_K": _BlockFormat(slice(16, None), 32, 4, None),
    "Q5_K": _BlockFormat(slice(16, None), 32, 5, None),
    "Q6_K": _BlockFormat(slice(0, 192), 16, 6, 32),
}


def read_gguf_decoder(model: GgufModel) -> Decoder:
    """Describes a GGUF model, or raises UnsupportedOptimization if it has anything that `Decoder` cannot say."""
    tensors, setting = model.tensors, model.setting
    if model.architecture not in _ARCHITECTURES:
        raise UnsupportedOptimization(f"its architecture is {quote(model.architecture)}")
    if unknown := [name for name in tensors if not _KNOWN_TENSOR.fullmatch(name)]:
        raise UnsupportedOptimization(f"it has the tensor {quote(unknown[0])}")
    heads = setting("attention.head_count")
    size = setting("attention.key_length") or setting("embedding_length") // heads
    if setting("rope.dimension_count", size) != size:
        raise UnsupportedOptimization("its rotary embedding covers only a part of each head")

    def natural_order(name: str, count: int) -> Array | None:
        """Returns how to reorder a tensor's rows if its heads have their rotary pairs side by side, as Llama's do."""
        is_paired = model.architecture == "llama" and re.search(r"\.attn_[qk]\.", name)
        return np.arange(count).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel() if is_paired else None

    def matrix(name: str) -> Matrix | None:
        if name not in tensors:
            return None
        found = read_matrix(tensors[name].data, tensors[name].tensor_type)
        return found if (order := natural_order(name, len(found.values))) is None else found.take_rows(order)

    def vector(name: str) -> Array | None:
        if name not in tensors:
            return None
        found = np.array(gguf.dequantize(tensors[name].data, tensors[name].tensor_type), np.float32)
        return found if (order := natural_order(name, len(found))) is None else found[order]

    frequencies, rotary_scale = _rotary_embedding(model, size)
    divisors = vector("rope_freqs.weight")  # Llama 3's scaling
    return Decoder(
        heads,
        setting("attention.head_count_kv", heads),
        size,
        [0] * setting("block_count"),
        setting("attention.layer_norm_rms_epsilon"),
        frequencies if divisors is None else frequencies / divisors,
        rotary_scale,
        matrix,
        vector,
    )


def _rotary_embedding(model: GgufModel, size: int) -> tuple[Array, float]:
    """Returns the frequencies and the scale that transformers computes from the file's settings."""
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    setting, (kind, factor) = model.setting, model.position_scaling
    scalings: Mapping[str, dict[str, Any]] = {
        "none": {"rope_type": "default"},
        "linear": {"rope_type": "linear", "factor": factor},
        "yarn": {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": setting("rope.scaling.original_context_length", model.context),
            "attention_factor": setting("rope.scaling.yarn_attn_factor"),
            "beta_fast": setting("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": setting("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": setting("rope.scaling.yarn_truncate", True),
        },
    }
    if kind not in scalings or setting("rope.scaling.attn_factor", 1) != 1:
        raise UnsupportedOptimization(f"its positions are scaled by {quote(kind)}")
    parameters = {"rope_theta": setting("rope.freq_base", 10000.0), **scalings[kind]}
    config = LlamaConfig(head_dim=size, max_position_embeddings=model.context, rope_parameters=parameters)
    rotary = LlamaRotaryEmbedding(config)
    return rotary.inv_freq.numpy(), rotary.attention_scaling


def read_matrix(data: Array, kind: Any) -> Matrix:
    """Returns a copy of a GGUF tensor's weights. Those of a type without even levels become floats."""
    rows, block_bytes = len(data), gguf.GGML_QUANT_SIZES[kind][1]
    if kind.name == "Q8_0":
        blocks = data.reshape(rows, -1, block_bytes)
        scale: Array = blocks[..., :2].copy().view(np.float16).astype(np.float32)
        return Matrix(blocks[..., 2:].astype(np.int8), scale, None, 8)
    if not (form := _FORMATS.get(kind.name)):
        return Matrix(np.array(data if kind.name == "F16" else gguf.dequantize(data, kind)))

    def level(byte: int) -> Array:
        """Returns each group's lowest or highest level. The library decodes it, so it alone knows where bits lie."""
        blocks = data.reshape(rows, -1, block_bytes).copy()
        blocks[..., form.levels] = byte
        return np.array(gguf.dequantize(blocks.reshape(data.shape), kind).reshape(rows, -1, form.group)[..., :1])

    weights, lowest = gguf.dequantize(data, kind).reshape(rows, -1, form.group), level(0)
    zero: Array
    if form.zero:
        scale, zero = lowest / -form.zero, np.full(lowest.shape, form.zero, np.uint8)
    else:
        scale = (level(255) - lowest) / (2**form.bits - 1)
        scale = np.where(scale == 0, lowest, scale)  # all of its levels are the same
        zero = -lowest / np.where(scale == 0, 1, scale)
    values = np.rint((weights - lowest) / np.where(scale == 0, 1, scale)).astype(np.uint8)
    if form.bits > 4:
        return Matrix(values, scale, zero, 8)
    return Matrix(values[..., ::2] | values[..., 1::2] << 4, scale, zero, 4)
