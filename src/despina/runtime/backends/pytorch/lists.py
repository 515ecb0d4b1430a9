"""Converts between a batch's rows and the lists of tensors or strings that a model takes and returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Column:
    """The tensors that one output has in a result's list, one from each of its items."""

    tensors: list[torch.Tensor]

    @property
    def is_ragged(self) -> bool:
        return len({tensor.shape for tensor in self.tensors}) > 1

    def stack(self, rank: int) -> torch.Tensor:
        """Returns one tensor, padded with zeros. A lone item that has the config's `rank` already gets no new axis."""
        tensors = self.tensors
        if len(tensors) == 1 and tensors[0].ndim == rank:
            return tensors[0]
        if not self.is_ragged or len({tensor.ndim for tensor in tensors}) > 1:
            return torch.stack(tensors)
        stacked = tensors[0].new_zeros([len(tensors), *map(max, zip(*(each.shape for each in tensors), strict=True))])
        for row, tensor in zip(stacked, tensors, strict=True):
            row[tuple(map(slice, tensor.shape))] = tensor
        return stacked


def is_one_item(dims: Sequence[int], batches: bool) -> bool:
    """Returns whether an input is the only item of its List[Tensor]: a vector or an image, with no axis of rows."""
    return not batches and (len(dims) < 2 or (len(dims) == 3 and dims[0] > 0))


def to_columns(result: Any, tensor_lists: bool) -> Any:
    """Turns each list of dicts in a result into a dict of Columns, and with `tensor_lists` each list of tensors too."""
    if isinstance(result, Mapping):
        return {key: to_columns(value, tensor_lists) for key, value in result.items()}
    if isinstance(result, tuple):
        return tuple(to_columns(value, tensor_lists) for value in result)
    if isinstance(result, list) and result and (tensor_lists or isinstance(result[0], Mapping)):
        return _transpose(result)
    return result


def _transpose(items: list[Any]) -> Any:
    """Turns a list of values with one structure into that structure of Columns. Leaves any other list as it is."""
    first = items[0]
    if all(isinstance(each, torch.Tensor) for each in items):
        return Column(items)
    if all(isinstance(each, Mapping) and each.keys() == first.keys() for each in items):
        return {key: _transpose([each[key] for each in items]) for key in first}
    if all(isinstance(each, tuple) and len(each) == len(first) for each in items):
        return tuple(_transpose(list(part)) for part in zip(*items, strict=True))
    return items


def fit_shape(count: int, shape: Sequence[int]) -> list[int] | None:
    """Returns `shape` with its variable size filled in, if `count` elements fit it in just one way."""
    fixed, variable = math.prod(size for size in shape if size >= 0), shape.count(-1)
    if variable == 1 and fixed and count % fixed == 0:
        return [count // fixed if size < 0 else size for size in shape]
    return list(shape) if not variable and count == fixed else None
