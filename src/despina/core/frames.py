"""The frames that pass between the server and a worker.

A frame is a kind, an instance number and a list of byte strings, its parts:

    prefix   the sizes of what follows
    lengths  the parts' lengths, written as a `struct` format so that one call splits them all
    loans    for each large part: which part it is, and where it lies in the arena
    returns  the other side's loans that this side no longer uses
    data     the small parts, one after another

The sender of a large part holds its block until the loan comes back, or the channel ends.
Both ends are always the same release of Despina, so the format has no version.
"""

import collections
import enum
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from despina.core.arena import Heap, Lease, locate
from despina.core.buffers import LARGE_BYTES, Buffer

_PREFIX = struct.Struct("<QBHIII")  # frame size, kind, instance, then the bytes of lengths, loans and returns
_LOAN = struct.Struct("<5Q")  # part, loan number, block address, start, size
_RETURN = struct.Struct("<Q")

TIMES = struct.Struct("<3q")  # nanoseconds spent on a batch's inputs, in the model, and on its outputs
POSITION = struct.Struct("<I")


class Kind(enum.IntEnum):
    CALL = 1  # to a worker: [JSON]
    REPLY = 2  # to the server: [JSON]
    BATCH = 3  # to a worker: [header, id, *tensors] for each request
    RESULTS = 4  # to the server: [header, *tensors] for each request of the batch, then [TIMES]
    CANCEL = 5  # to a worker: [POSITION] of a request in the running batch
    RETURNS = 6  # either way: no parts


class Frame(NamedTuple):
    kind: int
    instance: int
    parts: Sequence[Buffer]


class FrameCodec:
    """One end of a channel, without its I/O. Calls to `encode` must not overlap, nor those to `feed`."""

    def __init__(
        self, heap: Heap, their_lease: Lease | None = None, on_return_due: Callable[[], None] = lambda: None
    ) -> None:
        """`on_return_due` is called, on any thread, when a loan is ready to go back with the next frame."""
        self._heap = heap
        self._their_lease = their_lease
        self._on_return_due = on_return_due
        self._lent: dict[int, Buffer] = {}
        self._loan_numbers = itertools.count()
        self.returns_due: collections.deque[int] = collections.deque()
        self._partial = bytearray()

    def encode(self, kind: Kind, instance: int, parts: Sequence[Buffer]) -> bytes:
        lengths = tuple(map(len, parts))
        loans = returns = b""
        if lengths and max(lengths) >= LARGE_BYTES:
            parts, loans = self._lend_large(parts)
            lengths = tuple(map(len, parts))
        if self.returns_due:
            returns = b"".join([_RETURN.pack(self.returns_due.popleft()) for _ in range(len(self.returns_due))])
        table = b"%ds" * len(lengths) % lengths
        size = _PREFIX.size + len(table) + len(loans) + len(returns) + sum(lengths)
        prefix = _PREFIX.pack(size, kind, instance, len(table), len(loans), len(returns))
        return b"".join([prefix, table, loans, returns, *parts])

    def feed(self, data: Buffer) -> list[Frame]:
        """The frames that `data` completes. They keep no reference to it."""
        if not self._partial:
            frames, used = self._decode_all(data)
            if used < len(data):
                self._partial += data[used:]
        else:
            self._partial += data
            frames, used = self._decode_all(self._partial)
            del self._partial[:used]
        return frames

    def close(self) -> None:
        """The other end is gone: all that it borrowed is free, and so is its lease once we use no block of it."""
        self._lent.clear()
        self._their_lease = None

    def _lend_large(self, parts: Sequence[Buffer]) -> tuple[list[Buffer], bytes]:
        small = list(parts)
        loans = []
        for index, part in enumerate(parts):
            if len(part) >= LARGE_BYTES:
                while (place := locate(part)) is None:
                    copy = self._heap.allocate(len(part))
                    copy[:] = part
                    part = copy
                number = next(self._loan_numbers)
                loans.append((index, number, *place, len(part)))
                small[index] = part
        # Only now that nothing can fail is anything on loan.
        for index, number, *_ in loans:
            self._lent[number], small[index] = small[index], b""
        return small, b"".join([_LOAN.pack(*loan) for loan in loans])

    def _decode_all(self, data: Buffer | bytearray) -> tuple[list[Frame], int]:
        frames = []
        start, end = 0, len(data)
        while end - start >= _PREFIX.size:
            size, kind, instance, table_size, loans_size, returns_size = _PREFIX.unpack_from(data, start)
            if end - start < size:
                break
            loans_at = start + _PREFIX.size + table_size
            returns_at = loans_at + loans_size
            data_at = returns_at + returns_size
            parts: Sequence[Buffer] = struct.unpack_from(bytes(data[start + _PREFIX.size : loans_at]), data, data_at)
            if loans_size:
                parts = self._borrow(list(parts), bytes(data[loans_at:returns_at]))
            if returns_size:
                for (number,) in _RETURN.iter_unpack(bytes(data[returns_at:data_at])):
                    del self._lent[number]
            frames.append(Frame(kind, instance, parts))
            start += size
        return frames, start

    def _borrow(self, parts: list[Buffer], loans: bytes) -> list[Buffer]:
        for index, number, address, start, size in _LOAN.iter_unpack(loans):
            block = self._heap.arena.view(address, functools.partial(self._give_back, number, self._their_lease))
            parts[index] = block[start : start + size]
        return parts

    def _give_back(self, number: int, held_until_now: Lease | None) -> None:
        self.returns_due.append(number)
        self._on_return_due()
