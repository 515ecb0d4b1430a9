"""A shortcut for the commonest JSON request: the same text as an earlier one, but for its numbers."""

from collections.abc import Callable, Sequence

from despina.core.buffers import Buffer
from despina.core.limits import KIB

_LONGEST_TEXT = 2 * KIB  # apart from the numbers
_CLOSE = ord("]")

# From a flat JSON array to a tensor's bytes. None if the text is anything else.
FlatDecoder = Callable[[Buffer], bytes | None]


class Stencil:
    """The text of a request that was read in full, with a hole for each input's `data`."""

    __slots__ = ("_end", "_holes")

    def __init__(self, holes: Sequence[tuple[bytes, FlatDecoder]], end: bytes) -> None:
        self._holes = holes  # each with the text before it
        self._end = end

    @staticmethod
    def cut(text: bytes, data: Sequence[bytes], decoders: Sequence[FlatDecoder]) -> "Stencil | None":
        """`data` is the text of each input's array. None unless each is flat, and found in just one place."""
        holes = []
        for array, decode in zip(data, decoders, strict=True):
            if text.count(array) != 1 or decode(array) is None:
                return None
            before, _, text = text.partition(array)
            holes.append((before, decode))
        return Stencil(holes, text) if len(text) + sum(len(before) for before, _ in holes) <= _LONGEST_TEXT else None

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
