"""Decides which tokens run in the next step. It touches no tensor and no clock."""

import collections
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

CACHE_BLOCK_TOKENS = 32  # a cache grows by this many tokens at a time


@dataclass(frozen=True)
class StepLimits:
    """The scheduler's limits on sequences, on tokens in a step, and on tokens in the key/value caches."""

    sequences: int  # that run together
    step_tokens: int
    cached_tokens: int  # in all
    chunk: int  # the most tokens of one sequence in a step
    splits_prompts: bool = True


@dataclass(eq=False)
class TokenSequence:
    """One request's tokens and key/value cache, as the scheduler and the runners see it."""

    tokens: list[int]  # all that the decoder has to see: its prompt, and what it has generated
    source: list[int]  # what an encoder reads, all at once
    done: int = 0  # how many of `tokens` are in the cache
    cache: Any = None  # the runner's
    cache_salt: str = ""  # only sequences with the same one share a prefix
    cached_tokens: int = 0  # of its prompt, which another request had computed

    @property
    def capacity(self) -> int:
        """The decoder cache's size in tokens, rounded up to whole blocks, once it holds all of `tokens`."""
        return -(-len(self.tokens) // CACHE_BLOCK_TOKENS) * CACHE_BLOCK_TOKENS

    @property
    def reserved_tokens(self) -> int:
        """The tokens that it counts against the cache's budget, the encoder's included."""
        return len(self.source) + self.capacity


S = TypeVar("S", bound=TokenSequence)


class StepScheduler(Generic[S]):
    """A first-come, first-served scheduler. It takes cache memory as needed, since most answers end before their limit.

    When it runs out, the newest sequence gives up its cache and waits, to compute it again later.
    """

    def __init__(self, limits: StepLimits) -> None:
        self._limits = limits
        self.budget = limits.cached_tokens  # it may change between steps
        self.waiting: collections.deque[S] = collections.deque()
        self.running: list[S] = []  # oldest first
        self.preemptions = 0

    @property
    def cached_tokens(self) -> int:
        return sum(each.reserved_tokens for each in self.running)

    def remove(self, sequence: S) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        sequence.cache = None

    def plan(self) -> list[tuple[S, int]]:
        """Returns the sequences of the next step, each with its number of tokens. The caller adds that to `done`."""
        self._preempt_and_admit()
        # Those that are generating always go on. Prompts share what is left, and at least one token.
        steps = [(each, 1) for each in self.running if each.done and len(each.tokens) - each.done == 1]
        left = max(self._limits.step_tokens - len(steps), 1)
        generating = {each for each, _ in steps}
        for sequence in self.running:
            if left > 0 and sequence not in generating:
                count = min(len(sequence.tokens) - sequence.done, self._limits.chunk)
                count = min(count, left) if self._limits.splits_prompts else count
                steps.append((sequence, count))
                left -= count + (0 if sequence.done else len(sequence.source))
        return steps

    def _preempt_and_admit(self) -> None:
        """Preempts the newest sequences while the caches exceed the budget, and then admits waiting ones that fit."""
        limits, used = self._limits, self.cached_tokens
        while used > self.budget and len(self.running) > 1:
            newest = self.running.pop()
            newest.done, newest.cache = 0, None
            used -= newest.reserved_tokens
            self.waiting.appendleft(newest)
            self.preemptions += 1
        while self.waiting and len(self.running) < limits.sequences:
            # With room for each to grow once, or the newcomer would soon have to leave again.
            needed = used + self.waiting[0].reserved_tokens + CACHE_BLOCK_TOKENS * len(self.running)
            if self.running and needed > self.budget:
                break
            used += self.waiting[0].reserved_tokens
            self.running.append(self.waiting.popleft())
