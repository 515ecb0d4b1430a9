"""The description of a Llama-like decoder, whichever format it was read from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from despina.core.tensors import Array


class Matrix(NamedTuple):
    """Weights by rows: floats, or whole numbers in groups, each of which stands for `(value - zero) * scale`."""

    values: Array  # if quantized, uint8 of [rows, groups, bytes]; with 4 bits, a byte's low half comes first
    scale: Array | None = None  # [rows, groups, 1]
    zero: Array | None = None  # likewise
    bits: int = 0

    @property
    def layout(self) -> tuple[object, ...]:
        """What two matrices must have in common to be stacked."""
        return self.bits, self.values.shape[1:], *(each.dtype for each in self[:3] if isinstance(each, np.ndarray))

    def take_rows(self, rows: Array) -> "Matrix":
        if self.scale is None or self.zero is None:
            return Matrix(self.values[rows])
        return Matrix(self.values[rows], self.scale[rows], self.zero[rows], self.bits)


def stack(parts: Sequence[Matrix]) -> Matrix:
    """Returns the rows of all `parts`, which have the same layout."""
    values, *others = (np.concatenate([part[field] for part in parts]) for field in range(3 if parts[0].bits else 1))
    return Matrix(values, others[0], others[1], parts[0].bits) if others else Matrix(values)


@dataclass(frozen=True)
class Decoder:
    """A decoder's sizes, and its weights under GGUF's names, which are read when they are asked for."""

    heads: int
    key_heads: int
    head_size: int
    windows: Sequence[int]  # each layer's sliding window, or 0
    epsilon: float
    frequencies: Array  # of the rotary embedding, which pairs the first half of a head with the second
    rotary_scale: float
    matrix: Callable[[str], Matrix | None]
    vector: Callable[[str], Array | None]  # in FP32
