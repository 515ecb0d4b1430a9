"""Lays out a model's weights once for the CPU, as `torch.compile` would, but without needing a compiler.

With the few rows of a step, PyTorch's usual matrix product spends much of its time rearranging the weights anew, and
the rest reading them from memory.
"""

import functools
from typing import Any

import torch

from despina.core.log import logger
from despina.core.system.machine import has_intel_cpu
from despina.runtime.backends.llm.runner import LogitsCheck, StepRunner

_USUAL_ROWS = 16
_HALF_ERROR = 2**-25  # half of FP16's smallest step, between which only the tiniest of BF16's values fall


def _pack_column_major(layer: torch.nn.Linear) -> None:
    """Stores the weight by columns, so that MKL reads it in place."""
    # On Intel that takes oneDNN's time for many rows, and 0.7 of it for one.
    _set_weight(layer, layer.weight.t().contiguous().t())


def _pack_for_onednn(layer: torch.nn.Linear) -> None:
    _set_weight(layer, torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _USUAL_ROWS))
    vars(layer)["forward"] = functools.partial(_onednn_linear, layer.weight, layer.bias)


def _pack_in_16_bits(layer: torch.nn.Linear) -> None:
    """Stores the weight as FP16, which FBGEMM widens as it multiplies in FP32. That halves what each step reads."""
    packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    vars(layer).update(packed=packed, forward=lambda rows: multiply(rows, packed))
    _set_weight(layer, layer.weight.new_empty(0))


def _has_16_bits(weight: torch.Tensor) -> bool:
    """Returns whether FP16 holds an FP32 weight, as it does one that was saved as FP16 or BF16."""
    return all((rows.half() - rows).abs().max() <= _HALF_ERROR for rows in torch.split(weight, 256))


def prepack_weights(model: Any, runner: StepRunner, logits_check: LogitsCheck) -> None:
    """Repacks an FP32 model's linear layers for the CPU. Undoes it if PyTorch cannot, or if the logits would change."""
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    layout = _pack_column_major if has_intel_cpu() else _pack_for_onednn
    layers = [module for module in model.modules() if type(module) is torch.nn.Linear]
    try:
        for layer in layers:
            (_pack_in_16_bits if has_fbgemm and _has_16_bits(layer.weight) else layout)(layer)
        logits_check.check(runner)
    except Exception as error:
        logger.debug("the weights keep their usual layout: %r", error)
        for layer in layers:
            vars(layer).pop("forward", None)
            packed = vars(layer).pop("packed", None)
            weight = layer.weight if packed is None else torch.ops.quantized.linear_unpack_fp16(packed)[0]
            _set_weight(layer, weight.to_dense().contiguous())


def _set_weight(layer: torch.nn.Linear, weight: torch.Tensor) -> None:
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)


def _onednn_linear(weight: torch.Tensor, bias: torch.Tensor | None, rows: torch.Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
