"""Remembers work that repeats from one request to the next."""

from typing import TypeVar

from despina.core.limits import KIB, MIB

K = TypeVar("K")
V = TypeVar("V")

_LARGEST_ENTRY = 16 * KIB
_ENTRY_OVERHEAD = 256
_BUDGET = 1 * MIB


class Memo(dict[K, V]):
    """A cache whose hits cost one `dict.get`. Clients choose its keys, so it starts afresh when it is full."""

    __slots__ = ("_spent",)

    def __init__(self) -> None:
        self._spent = 0

    def remember(self, key: K, value: V, size: int) -> V:
        """Keeps and returns `value`. `size` is the length of the text that the entry was made from."""
        if size <= _LARGEST_ENTRY:
            if self._spent > _BUDGET:
                self.clear()
                self._spent = 0
            self._spent += size + _ENTRY_OVERHEAD
            self[key] = value
        return value
