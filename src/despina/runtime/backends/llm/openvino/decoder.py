"""The description of a Llama-like decoder, whichever format it was read from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from despina.core.tensors import Array


class Matrix(NamedTuple):
    """Weights by rows: floats, or whole numbers in groups, each of which stands for `(value - zero) * scale`."""

    values: Array  # if quantized, [rows, groups, bytes]; with 4 bits, a byte's low half comes first
    scale: Array | None = None  # [rows, groups, 1]
    zero: Array | None = None  # likewise, for values of uint8; those of int8 have none, and multiply a little quicker
    bits: int = 0

    @property
    def arrays(self) -> list[Array]:
        return [each for each in (self.values, self.scale, self.zero) if each is not None]

    @property
    def layout(self) -> tuple[object, ...]:
        """What two matrices must have in common to be stacked."""
        return self.bits, self.values.shape[1:], *(each.dtype for each in self.arrays)

    def with_arrays(self, arrays: Iterable[Array]) -> "Matrix":
        return self._replace(**dict(zip(self._fields, arrays, strict=False)))  # type: ignore[arg-type]

    def take_rows(self, rows: Array) -> "Matrix":
        return self.with_arrays(each[rows] for each in self.arrays)


def stack(parts: Sequence[Matrix]) -> Matrix:
    """Returns the rows of all `parts`, which have the same layout."""
    return parts[0].with_arrays(map(np.concatenate, zip(*(each.arrays for each in parts), strict=True)))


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
