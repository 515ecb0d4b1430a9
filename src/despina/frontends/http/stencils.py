"""Shortcuts for the commonest request: the same body as an earlier one, but for its tensors' values."""

import itertools
from collections.abc import Callable, Sequence

from despina.core.buffers import Buffer
from despina.core.limits import KIB

_LONGEST_TEXT = 2 * KIB  # apart from the numbers
_CLOSE = ord("]")

# From a flat JSON array to a tensor's bytes. None if the text is anything else.
FlatDecoder = Callable[[Buffer], bytes | None]


class JsonStencil:
    """The text of a request that was read in full, with a hole for each input's `data`."""

    __slots__ = ("_end", "_holes")

    def __init__(self, holes: Sequence[tuple[bytes, FlatDecoder]], end: bytes) -> None:
        self._holes = holes  # each with the text before it
        self._end = end

    @staticmethod
    def cut(text: bytes, data: Sequence[bytes], decoders: Sequence[FlatDecoder]) -> "JsonStencil | None":
        """`data` is the text of each input's array. None unless each is flat, and found in just one place."""
        holes = []
        for array, decode in zip(data, decoders, strict=True):
            if text.count(array) != 1 or decode(array) is None:
                return None
            before, _, text = text.partition(array)
            holes.append((before, decode))
        is_short = len(text) + sum(len(before) for before, _ in holes) <= _LONGEST_TEXT
        return JsonStencil(holes, text) if is_short else None

    def read(self, text: bytes) -> list[Buffer] | None:
        """The inputs, or None if the text does not fit."""
        buffers: list[Buffer] = []
        end = 0
        for before, decode in self._holes:
            if not text.startswith(before, end):
                return None
            start = end + len(before)
            end = text.find(_CLOSE, start) + 1
            buffer = decode(text[start:end])
            if buffer is None:
                return None
            buffers.append(buffer)
        return buffers if text[end:] == self._end else None


class BinaryStencil:
    """The JSON of a request that was read in full, and where each input lies behind it."""

    __slots__ = ("_places", "_size", "_text")

    def __init__(self, text: bytes, sizes: Sequence[int]) -> None:
        bounds = list(itertools.accumulate([len(text), *sizes]))
        self._text = text
        self._places = list(map(slice, bounds, bounds[1:]))
        self._size = bounds[-1]

    @staticmethod
    def cut(text: bytes, sizes: Sequence[int]) -> "BinaryStencil | None":
        return BinaryStencil(text, sizes) if len(text) <= _LONGEST_TEXT else None

    def read(self, body: bytes) -> list[Buffer] | None:
        """The inputs, or None if the body does not fit."""
        if len(body) != self._size or not body.startswith(self._text):
            return None
        buffers: list[Buffer] = []
        for place in self._places:
            buffers.append(body[place])
        return buffers


Stencil = JsonStencil | BinaryStencil
