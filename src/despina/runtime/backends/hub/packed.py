"""Runs the layers of a BERT, RoBERTa or XLM-RoBERTa on a batch's real tokens alone, with no padding."""

import functools
import itertools
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")


def pack(model: Any) -> bool:
    """Replaces the `forward` of a transformers model's base, if it is of a known type. Returns whether it was."""
    if model is None or model.config.model_type not in _MODEL_TYPES or model.config.is_decoder:
        return False
    if not type(model).__module__.startswith("transformers."):  # its own code may differ in what a few texts can't show
        return False
    is_classifier = type(model).__name__.endswith("ForSequenceClassification")
    model.base_model.forward = functools.partial(_forward, model.base_model, is_classifier)
    for layer in model.base_model.encoder.modules():
        if type(layer) is torch.nn.Linear:  # MKL multiplies sooner by a weight that is stored by columns
            layer.weight.data = layer.weight.data.t().contiguous().t()
    return True


def unpack(model: Any) -> None:
    del model.base_model.forward


def _forward(
    base: Any,
    first_token_only: bool,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    token_type_ids: torch.Tensor | None = None,
    **_: object,
) -> Any:
    """Takes and returns padded tensors. With `first_token_only`, the last layer drops the others after attention."""
    is_real, lengths = attention_mask.bool(), attention_mask.sum(1)
    padded = base.embeddings(input_ids=input_ids, token_type_ids=token_type_ids)
    hidden = padded[is_real]
    runs = [(len([*same]), length) for length, same in itertools.groupby(lengths.tolist())]
    for layer in base.encoder.layer:
        attended = _attend(layer.attention.self, hidden, runs)
        if first_token_only and layer is base.encoder.layer[-1]:
            starts = lengths.cumsum(0) - lengths
            attended, hidden = attended[starts], hidden[starts]
        hidden = layer.feed_forward_chunk(layer.attention.output(attended, hidden))
    if first_token_only:
        padded = hidden[:, None]
    else:
        padded[is_real] = hidden
    pooled = base.pooler(padded) if base.pooler else None
    return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=padded, pooler_output=pooled)


def _attend(attention: Any, hidden: torch.Tensor, runs: list[tuple[int, int]]) -> torch.Tensor:
    """Lets each text attend to itself. `runs` gives the count and the length of neighbours that are equally long."""
    sizes = [count * length for count, length in runs]
    projections = (project(hidden).split(sizes) for project in (attention.query, attention.key, attention.value))
    results = []
    for (count, length), *parts in zip(runs, *projections, strict=True):
        query, key, value = (
            part.view(count, length, attention.num_attention_heads, -1).transpose(1, 2) for part in parts
        )
        result = torch.nn.functional.scaled_dot_product_attention(query, key, value)
        results.append(result.transpose(1, 2).reshape(count * length, -1))
    return torch.cat(results)
