"""Runs the tokens of many sequences in one pass, so that the weights are read once for all of them.

Everything in a model but attention treats each token alone. So the model's own code runs on all tokens side by side
and without padding, and only attention is replaced, through transformers' AttentionInterface: ours keeps a key/value
cache for each sequence, and lets each attend to its own.
"""

import itertools
import sys
import threading
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_outputs import BaseModelOutput

from despina.core.log import logger
from despina.runtime.backends.llm.attention import append_to_cache, attend_each, open_caches
from despina.runtime.backends.llm.runner import LogitsCheck, Step, StepRunner, UnsupportedOptimization, flatten_step

_NAME = "despina"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_OTHER_ATTENTIONS = ("softcap", "s_aux", "alibi")  # arguments that change what is computed

_current = threading.local()  # `attend`, during a pass


def _attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> tuple[torch.Tensor, None]:
    """Computes attention for transformers with this thread's `attend` function, or with plain SDPA if there is none."""
    attend = getattr(_current, "attend", None)
    if attend is None:  # an encoder
        return sdpa_attention_forward(module, query, key, value, mask, **options)  # type: ignore[no-any-return]
    if unknown := [name for name in _OTHER_ATTENTIONS if options.get(name) is not None]:
        raise UnsupportedOptimization(f"its attention has {unknown[0]}")
    return attend(module, query, key, value, options), None


AttentionInterface.register(_NAME, _attention)


def _forward(model: Any, attend: Any, **inputs: Any) -> torch.Tensor:
    """Runs the model with `attend` as its attention, and returns the logits."""
    _current.attend = attend
    try:
        logits: torch.Tensor = model(**inputs, use_cache=False).logits
        return logits
    finally:
        _current.attend = None


class _DecoderRunner:
    """The batched runner of decoder-only models. Prompt chunks and each answer's newest token make one unpadded row."""

    longest_chunk = sys.maxsize
    shares_prefixes = True

    def __init__(self, model: Any) -> None:
        self._model = model
        self.saw_window = False

    def groups(self, step: Step) -> list[Step]:
        return [step]

    def run(self, group: Step) -> torch.Tensor:
        model, layers, (ids, positions, lasts) = self._model, itertools.count(), flatten_step(group)
        open_caches(group)

        def attend(module: Any, query: Any, key: Any, value: Any, options: dict[str, Any]) -> torch.Tensor:
            window = options.get("sliding_window")
            self.saw_window |= bool(window)
            return attend_each(group, next(layers), query, key, value, window, options.get("scaling"))

        return _forward(
            model,
            attend,
            input_ids=torch.tensor([ids], device=model.device),
            position_ids=torch.tensor([positions], device=model.device),
            logits_to_keep=torch.tensor(lasts, device=model.device),
        )[0]


class _T5Runner:
    """The batched runner of T5-like models. Each sequence is a row of one token, which needs relative positions."""

    longest_chunk = 1
    shares_prefixes = False

    def __init__(self, model: Any) -> None:
        self._model = model

    def groups(self, step: Step) -> list[Step]:
        """Groups all running sequences. A first token runs alone, since its pass makes the cross-attention keys."""
        running = [each for each in step if each[0].done]
        return [running] * bool(running) + [[each] for each in step if not each[0].done]

    def run(self, group: Step) -> torch.Tensor:
        model, sequences, layers = self._model, [each for each, _ in group], itertools.count()
        if sequences[0].done:
            encoded = torch.zeros(len(group), 1, model.config.d_model, dtype=model.dtype, device=model.device)
        else:
            sequences[0].cache = {}
            encoded = model.get_encoder()(input_ids=torch.tensor([sequences[0].source], device=model.device))[0]
        biases: list[Any] = [None] * len(group)

        def attend(module: Any, query: Any, key: Any, value: Any, options: dict[str, Any]) -> torch.Tensor:
            layer, results = next(layers), []
            pieces = zip(sequences, *(each.split(1) for each in (query, key, value)), strict=True)
            for row, (sequence, q, k, v) in enumerate(pieces):
                if layer % 2:  # over the source
                    (keys, values), bias = sequence.cache.setdefault(layer, (k, v)), None
                else:
                    if module.has_relative_attention_bias:
                        biases[row] = module.compute_bias(1, sequence.done + 1, past_seen_tokens=sequence.done)
                    (keys, values), bias = append_to_cache(sequence, layer, k, v), biases[row]
                results.append(scaled_dot_product_attention(q, keys, values, bias, scale=options.get("scaling")))
            return torch.cat(results).transpose(1, 2).contiguous()

        ids = torch.tensor([[each.tokens[each.done]] for each in sequences], device=model.device)
        return _forward(model, attend, decoder_input_ids=ids, encoder_outputs=BaseModelOutput(encoded))[:, 0]


def batched_runner(model: Any, plain: StepRunner, logits_check: LogitsCheck) -> StepRunner:
    """Returns a runner that batches sequences if it gives the same logits as `plain`; else `plain`, with a warning."""
    original = model.config._attn_implementation
    try:
        runner = _make_batched_runner(model)
        _use_attention(model, _NAME)
        logits_check.check(runner)
        saw_no_window = isinstance(runner, _DecoderRunner) and not runner.saw_window
        if saw_no_window and _has_sliding_window(model.config.get_text_config()):
            raise UnsupportedOptimization("its attention is not told of its sliding window")
    except Exception as error:
        _use_attention(model, original)
        why = error if isinstance(error, UnsupportedOptimization) else repr(error)
        logger.warning(
            "this model's requests take turns at each step, and so gain nothing from running together: %s", why
        )
        return plain
    return runner


def _make_batched_runner(model: Any) -> StepRunner:
    """Returns the batched runner for the model's architecture, or raises UnsupportedOptimization."""
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        if not any(hasattr(module, "compute_bias") for module in model.modules()):
            raise UnsupportedOptimization("its decoder cannot be given a position for each row")
        return _T5Runner(model)
    if not model.is_backend_compatible():
        raise UnsupportedOptimization("its attention cannot be replaced")
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedOptimization(f"it has layers of the type {min(others)}")
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        raise UnsupportedOptimization("its positions are scaled by the longest sequence")
    return _DecoderRunner(model)


def _has_sliding_window(config: Any) -> bool:
    layer_types = getattr(config, "layer_types", None)
    return "sliding_attention" in layer_types if layer_types else bool(getattr(config, "sliding_window", None))


def _use_attention(model: Any, name: str) -> None:
    """Sets the attention implementation in every submodel, since an encoder and a decoder may each have a config."""
    for module in model.modules():
        if hasattr(module, "set_attn_implementation"):
            module.config._attn_implementation = name
