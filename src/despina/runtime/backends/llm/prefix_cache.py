"""Keeps the key/value caches of finished sequences, and finds the one that shares most with a new prompt."""

import bisect
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class CachedPrefix:
    """A runner's cache, and the tokens whose keys and values it holds."""

    salt: str
    tokens: list[int]
    cache: Any
    size: int  # in tokens, as counted against the budget


def common_length(first: list[int], second: list[int]) -> int:
    """Returns how many tokens both lists begin with."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # comparing slices is far quicker than a loop over tokens
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def _sort_key(prefix: CachedPrefix) -> tuple[str, list[int]]:
    return prefix.salt, prefix.tokens


class PrefixCache:
    """The caches that no request uses now. None of them is a prefix of another with the same salt."""

    def __init__(self) -> None:
        self._sorted: list[CachedPrefix] = []  # so the best match for any tokens lies beside their place
        self._by_age: dict[CachedPrefix, None] = {}  # the least recently used first
        self.size = 0

    def find(self, salt: str, tokens: list[int]) -> tuple[int, CachedPrefix | None]:
        """Returns the most of `tokens` that one cache begins with, and that cache."""
        place = bisect.bisect_left(self._sorted, (salt, tokens), key=_sort_key)
        neighbours = [each for each in self._sorted[max(place - 1, 0) : place + 1] if each.salt == salt]
        matches = [(common_length(each.tokens, tokens), each) for each in neighbours]
        return max(matches, key=lambda match: match[0], default=(0, None))

    def add(self, prefix: CachedPrefix) -> None:
        """Keeps a cache, unless another has all its tokens. It replaces one that it continues."""
        length, best = self.find(prefix.salt, prefix.tokens)
        if best and length == len(prefix.tokens):
            self.mark_used(best)
            return
        place = bisect.bisect_left(self._sorted, _sort_key(prefix), key=_sort_key)
        self._sorted.insert(place, prefix)
        self._by_age[prefix] = None
        self.size += prefix.size
        if place and _sort_key(before := self._sorted[place - 1]) == (prefix.salt, prefix.tokens[: len(before.tokens)]):
            self._remove(before)

    def mark_used(self, prefix: CachedPrefix) -> None:
        self._by_age[prefix] = self._by_age.pop(prefix)

    def shrink_to(self, size: int) -> None:
        """Drops the least recently used caches, until the rest are within `size`."""
        while self.size > max(size, 0):
            self._remove(next(iter(self._by_age)))

    def _remove(self, prefix: CachedPrefix) -> None:
        del self._sorted[bisect.bisect_left(self._sorted, _sort_key(prefix), key=_sort_key)]
        del self._by_age[prefix]
        self.size -= prefix.size
