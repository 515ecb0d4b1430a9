"""Runs Llama and its close relatives on a CPU with fewer and larger operations than transformers' own code has.

For a small model, that code's many little operations take longer than its matrix products.
"""

import sys
from typing import Any

import torch
from torch.nn.functional import rms_norm, silu

from despina.core.log import logger
from despina.runtime.backends.llm.attention import attend_each, open_caches
from despina.runtime.backends.llm.llama_family import sliding_windows, why_not_llama
from despina.runtime.backends.llm.runner import LogitsCheck, Step, StepRunner, flatten_step

_QKV, _GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


class _FusedLayer:
    """One decoder layer, with one matrix product for queries, keys and values, and one for the gate and its input."""

    def __init__(self, layer: Any, number: int, window: int | None, config: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        # As members of the model, so that `prepack_weights` finds them.
        attention.qkv_proj, mlp.gate_up_proj = _join(attention, _QKV), _join(mlp, _GATE_UP)
        self._linears = attention.qkv_proj, attention.o_proj, mlp.gate_up_proj, mlp.down_proj
        self._norms = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        self._number, self._epsilon, self._scale = number, config.rms_norm_eps, attention.scaling
        self._heads, self._size = [config.num_attention_heads, config.num_key_value_heads], attention.head_dim
        self._window = window
        self._head_norms = None
        if hasattr(attention, "q_norm"):
            norms = zip((attention.q_norm, attention.k_norm), self._heads, strict=True)
            self._head_norms = torch.cat([norm.weight.expand(heads, 1, -1) for norm, heads in norms])

    def run(self, group: Step, rows: torch.Tensor, cos: torch.Tensor, signed_sin: torch.Tensor) -> None:
        """Adds the layer's output to `rows`, which has one for each token."""
        qkv, output, gate_up, down = self._linears  # called by `forward`, which saves looking for hooks
        (count, width), heads, size, epsilon = rows.shape, self._heads, self._size, self._epsilon
        projected = qkv.forward(rms_norm(rows, (width,), self._norms[0], epsilon))
        rotated, value = projected.view(1, count, -1, size).transpose(1, 2).split_with_sizes([sum(heads), heads[1]], 1)
        if self._head_norms is not None:
            rotated = rms_norm(rotated, (size,), None, epsilon).mul_(self._head_norms)
        query, key = torch.addcmul(rotated * cos, rotated.roll(size // 2, 3), signed_sin).split_with_sizes(heads, 1)
        attended = attend_each(group, self._number, query, key, value, self._window, self._scale)
        rows += output.forward(attended.view(count, -1))
        gate, up = gate_up.forward(rms_norm(rows, (width,), self._norms[1], epsilon)).chunk(2, 1)
        rows += down.forward(silu(gate).mul_(up))


class _FusedRunner:
    """A batched runner that takes only the weights and the rotary embedding from transformers' model."""

    longest_chunk = sys.maxsize
    shares_prefixes = True

    def __init__(self, model: Any) -> None:
        self._model = model
        layers = enumerate(zip(model.model.layers, sliding_windows(model), strict=True))
        self._layers = [_FusedLayer(layer, number, window, model.config) for number, (layer, window) in layers]

    def groups(self, step: Step) -> list[Step]:
        return [step]

    def run(self, group: Step) -> torch.Tensor:
        decoder, (ids, positions, lasts) = self._model.model, flatten_step(group)
        open_caches(group)
        rows = decoder.embed_tokens(torch.tensor(ids))
        cos, sin = decoder.rotary_emb(rows, torch.tensor([positions]))
        sin[..., : sin.shape[-1] // 2].neg_()
        for layer in self._layers:
            layer.run(group, rows, cos, sin)
        logits: torch.Tensor = self._model.lm_head(decoder.norm(rows[lasts]))
        return logits


def fused_runner(model: Any, logits_check: LogitsCheck) -> StepRunner | None:
    """Returns a fused runner if the model suits one. The model's own `forward` then no longer works."""
    if why_not_llama(model):
        return None
    try:
        logits_check.check(runner := _FusedRunner(model))
    except Exception as error:
        logger.debug("the model's layers are not fused: %r", error)
        runner, unused = None, ["qkv_proj", "gate_up_proj"]
    else:
        unused = [*_QKV, *_GATE_UP]
    for module in [*model.modules()]:
        for name in unused:
            module._modules.pop(name, None)
    return runner


def _join(parent: Any, names: tuple[str, ...]) -> torch.nn.Linear:
    """Returns one linear layer with the outputs of several, whose weights become views of its own, to save memory."""
    parts = [getattr(parent, name) for name in names]
    joined = torch.nn.Linear(1, 1, bias=False, device="meta")
    joined.weight = torch.nn.Parameter(torch.cat([each.weight for each in parts]), requires_grad=False)
    if parts[0].bias is not None:
        joined.bias = torch.nn.Parameter(torch.cat([each.bias for each in parts]), requires_grad=False)
    for part, weight in zip(parts, torch.split(joined.weight, [each.out_features for each in parts]), strict=True):
        part.weight = torch.nn.Parameter(weight, requires_grad=False)
    return joined
