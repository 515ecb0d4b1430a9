"""Decides which tokens run in the next step. It touches no tensor and no clock."""

import collections
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from despina.runtime.backends.llm.prefix_cache import CachedPrefix, PrefixCache, common_length

CACHE_BLOCK_TOKENS = 32  # a cache grows by this many tokens at a time


@dataclass(frozen=True)
class StepLimits:
    """The scheduler's limits on sequences, on tokens in a step, and on tokens in the key/value caches."""

    sequences: int  # that run together
    step_tokens: int
    cached_tokens: int  # in all
    chunk: int  # the most tokens of one sequence in a step
    splits_prompts: bool = True
    shares_prefixes: bool = False  # the runner can start a sequence from a part of another's cache


@dataclass(eq=False)
class TokenSequence:
    """One request's tokens and key/value cache, as the scheduler and the runners see it."""

    tokens: list[int]  # all that the decoder has to see: its prompt, and what it has generated
    source: list[int]  # what an encoder reads, all at once
    done: int = 0  # how many of `tokens` are in the cache
    cache: Any = None  # the runner's
    prefix: Any = None  # until its first run: another's cache, from which the runner copies the first `done` tokens
    cache_salt: str = ""  # only sequences with the same one share a prefix
    cached_tokens: int = 0  # of its prompt, which another request had computed
    was_preempted: bool = False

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

    When it runs out, the newest sequence gives up its cache and waits, to compute it again later. Memory that running
    sequences do not need holds the caches of finished ones, for prompts that begin with the same tokens.
    """

    def __init__(self, limits: StepLimits) -> None:
        self._limits = limits
        self.budget = limits.cached_tokens  # it may change between steps
        self.waiting: collections.deque[S] = collections.deque()
        self.running: list[S] = []  # oldest first
        self.preemptions = 0
        self.prefixes = PrefixCache()

    @property
    def cached_tokens(self) -> int:
        return sum(each.reserved_tokens for each in self.running)

    def remove(self, sequence: S) -> None:
        """Takes out a sequence that has ended, and keeps what it has computed."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        if self._limits.shares_prefixes and sequence.done and sequence.cache is not None:
            tokens = sequence.tokens[: sequence.done]
            self.prefixes.add(CachedPrefix(sequence.cache_salt, tokens, sequence.cache, sequence.capacity))
        sequence.cache = sequence.prefix = None

    def plan(self) -> list[tuple[S, int]]:
        """Returns the sequences of the next step, each with its number of tokens. The caller adds that to `done`."""
        self._preempt_and_admit()
        # Those that are generating always go on. Prompts share what is left, and at least one token.
        steps = [(each, 1) for each in self.running if each.done and len(each.tokens) - each.done == 1]
        left = max(self._limits.step_tokens - len(steps), 1)
        generating = {each for each, _ in steps}
        for sequence in self.running:
            if left > 0 and sequence not in generating and self._find_prefix(sequence):
                count = min(len(sequence.tokens) - sequence.done, self._limits.chunk)
                count = min(count, left) if self._limits.splits_prompts else count
                steps.append((sequence, count))
                left -= count + (0 if sequence.done else len(sequence.source))
        self.prefixes.shrink_to(self.budget - self.cached_tokens)
        return steps

    def _find_prefix(self, sequence: S) -> bool:
        """Starts a new sequence from the cache that has the most of its tokens. Returns False if it should wait.

        It waits while an older one is computing at least a block more of its tokens, as for one of `n` choices.
        """
        if sequence.done or not self._limits.shares_prefixes:
            return True
        wanted = sequence.tokens[:-1]  # the last has to run, for its logits
        length, found = self.prefixes.find(sequence.cache_salt, wanted)
        cache, coming = found and found.cache, 0
        for other in self.running[: self.running.index(sequence)]:
            if other.cache_salt == sequence.cache_salt:
                common = common_length(other.tokens, wanted)
                coming = max(coming, common)
                if other.cache is not None and min(common, other.done) > length:
                    length, cache, found = min(common, other.done), other.cache, None
        if coming >= length + CACHE_BLOCK_TOKENS:
            return False
        if length:
            sequence.done, sequence.prefix = length, cache
            sequence.cached_tokens = sequence.cached_tokens if sequence.was_preempted else length
            if found and 2 * length > len(found.tokens):  # or a template's first tokens would keep any cache
                self.prefixes.mark_used(found)
        return True

    def _preempt_and_admit(self) -> None:
        """Preempts the newest sequences while the caches exceed the budget, and then admits waiting ones that fit."""
        limits, used = self._limits, self.cached_tokens
        while used > self.budget and len(self.running) > 1:
            newest = self.running.pop()
            newest.done, newest.cache, newest.was_preempted = 0, None, True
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
