"""Attention for the PyTorch runners: each sequence of a pass has its own key/value cache, and attends only to that."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from despina.runtime.backends.llm.runner import Step


def open_caches(group: Step) -> None:
    """Gives each new sequence a cache, which has its prefix if it shares one. A cache has (keys, values) by layer."""
    for sequence, _ in group:
        if sequence.cache is None:  # these views are full, so the first append copies them
            shared, sequence.prefix = sequence.prefix or {}, None
            sequence.cache = {layer: [each[:, :, : sequence.done] for each in pair] for layer, pair in shared.items()}


def append_to_cache(sequence: Any, layer: int, key: torch.Tensor, value: torch.Tensor) -> tuple[Any, Any]:
    """Adds to a layer's cache, and returns all the sequence's keys and values. Each is [1, heads, tokens, size]."""
    start, end = sequence.done, sequence.done + key.shape[2]
    stores = sequence.cache.get(layer)
    if stores is None or stores[0].shape[2] < end:
        larger = [each.new_empty(1, each.shape[1], sequence.capacity, each.shape[3]) for each in (key, value)]
        for new, old in zip(larger, stores or (), strict=False):
            new[:, :, :start] = old[:, :, :start]
        stores = sequence.cache[layer] = larger
    stores[0].narrow(2, start, end - start).copy_(key)
    stores[1].narrow(2, start, end - start).copy_(value)
    return stores[0].narrow(2, 0, end), stores[1].narrow(2, 0, end)


def attend_each(
    group: Step, layer: int, query: Any, key: Any, value: Any, window: int | None, scale: float | None
) -> torch.Tensor:
    """Attends with a pass's tokens, each of [1, heads, tokens, size]. Returns [1, tokens, heads, size]."""
    if len(group) == 1:  # splitting and joining would take 3% of a small model's step
        result = _causal_attention(query, *append_to_cache(group[0][0], layer, key, value), window, scale)
    else:
        counts = [count for _, count in group]
        pieces = zip(group, *(each.split_with_sizes(counts, 2) for each in (query, key, value)), strict=True)
        result = torch.cat(
            [_causal_attention(q, *append_to_cache(each, layer, k, v), window, scale) for (each, _), q, k, v in pieces],
            2,
        )
    return result.transpose(1, 2).contiguous()


def _causal_attention(query: Any, keys: Any, values: Any, window: int | None, scale: float | None) -> torch.Tensor:
    """Attends causally with the queries of the last tokens, within `window`. Query heads may share a key head."""
    _, heads, count, size = query.shape
    if window and keys.shape[2] >= window + count:
        keys, values = keys[:, :, 1 - window - count :], values[:, :, 1 - window - count :]
    if count == 1:  # heads that share keys can pose as tokens, which saves copying the keys
        grouped = query.reshape(1, keys.shape[1], -1, size)
        return scaled_dot_product_attention(grouped, keys, values, scale=scale).reshape(1, heads, 1, -1)
    earlier = keys.shape[2] - count
    visible = torch.ones(count, keys.shape[2], dtype=torch.bool, device=query.device).tril(earlier)
    visible = visible.triu(earlier - window + 1) if window else visible
    return scaled_dot_product_attention(query, keys, values, visible, scale=scale, enable_gqa=heads != keys.shape[1])
