"""The scheduler's sharing of prefixes. Here a cache is the list of (salt, token) that has been computed into it."""

import random

import pytest

from despina.runtime.backends.llm.prefix_cache import CachedPrefix, PrefixCache
from despina.runtime.backends.llm.scheduler import StepLimits, StepScheduler, TokenSequence

SYSTEM = list(range(100))


def make_scheduler(budget=10_000, step_tokens=64, sequences=8):
    return StepScheduler(StepLimits(sequences, step_tokens, budget, 1000, shares_prefixes=True))


def add(scheduler, prompt, answer=3, salt=""):
    sequence = TokenSequence(list(prompt), [], cache_salt=salt)
    sequence.last = len(prompt) + answer
    scheduler.waiting.append(sequence)
    return sequence


def step(scheduler):
    """Runs one step as a runner and the engine would, and returns how many tokens it computed."""
    plan = scheduler.plan()
    for sequence, count in plan:
        if sequence.cache is None:
            sequence.cache, sequence.prefix = (sequence.prefix or [])[: sequence.done], None
        own = [(sequence.cache_salt, token) for token in sequence.tokens]
        assert count > 0 and sequence.cache == own[: sequence.done]
        sequence.done += count
        sequence.cache = own[: sequence.done]
        if sequence.done == len(sequence.tokens):
            sequence.tokens.append(sum(sequence.tokens) % 3)
        if len(sequence.tokens) == sequence.last:
            scheduler.remove(sequence)
    return sum(count for _, count in plan)


def finish(scheduler):
    return sum(iter(lambda: step(scheduler), 0))


def test_a_second_turn_computes_only_what_is_new_and_replaces_the_first():
    scheduler = make_scheduler()
    first = add(scheduler, SYSTEM)
    finish(scheduler)
    second = add(scheduler, [*first.tokens, 7, 8, 9], answer=1)
    assert (finish(scheduler), first.cached_tokens, second.cached_tokens) == (4, 0, 102)
    assert scheduler.prefixes.size == 128


def test_choices_that_arrive_together_compute_their_prompt_once():
    scheduler = make_scheduler()
    choices = [add(scheduler, SYSTEM, answer=1) for _ in range(4)]
    assert finish(scheduler) == 100 + 3
    assert [each.cached_tokens for each in choices] == [0, 99, 99, 99]


def test_a_request_shares_with_one_that_is_still_generating():
    scheduler = make_scheduler()
    add(scheduler, [*SYSTEM, 1], answer=50)
    step(scheduler), step(scheduler)
    late = add(scheduler, [*SYSTEM, 2, 2])
    assert (step(scheduler), late.cached_tokens) == (1 + 2, 100)


def test_another_salt_neither_shares_nor_waits():
    scheduler = make_scheduler(step_tokens=1000)
    sequences = [add(scheduler, SYSTEM, salt=salt) for salt in ("a", "b", "")]
    assert step(scheduler) == 300
    finish(scheduler)
    sequences += [add(scheduler, SYSTEM, salt=salt) for salt in ("c", "a")]
    finish(scheduler)
    assert [each.cached_tokens for each in sequences] == [0, 0, 0, 0, 99]


def test_the_least_recently_used_cache_makes_room_and_no_request_waits_for_it():
    scheduler = make_scheduler(budget=3 * 128)

    def cached(first):
        sequence = add(scheduler, [first, *SYSTEM])
        finish(scheduler)
        return sequence.cached_tokens

    assert [*map(cached, (1, 2, 1, 3, 4, 3, 2))] == [0, 0, 100, 0, 0, 100, 0]
    assert not scheduler.preemptions


@pytest.mark.parametrize("seed", range(5))
def test_under_random_traffic_every_cache_is_right_and_the_budget_holds(seed):
    rng, shared, preemptions = random.Random(seed), 0, 0
    for budget in (192, 256, 256, 4096):
        scheduler, seen = make_scheduler(budget, rng.choice([5, 64]), rng.randint(2, 6)), []
        for _ in range(500):
            if rng.random() < 0.08:
                start = rng.choice([[], *(each.tokens for each in seen[-5:])])[: rng.randint(0, 120)]
                prompt = start + rng.choices(range(3), k=rng.choice([0, 1, 40]) or not start)
                seen.append(add(scheduler, prompt, rng.randint(1, 99), rng.choice(["", "", "x"])))
            if scheduler.running and rng.random() < 0.01:
                scheduler.remove(rng.choice(scheduler.running))
            is_busy = bool(scheduler.running or scheduler.waiting)
            assert bool(step(scheduler)) == is_busy
            assert scheduler.prefixes.size + scheduler.cached_tokens <= budget + 32 * 6  # each may just have grown
        finish(scheduler)
        assert scheduler.prefixes.size <= budget
        shared, preemptions = shared + sum(each.cached_tokens for each in seen), preemptions + scheduler.preemptions
    assert shared and preemptions


def shared_by(first, second):
    return max(count for count in range(len(first) + 1) if first[:count] == second[:count])


def test_the_longest_match_is_found_among_many():
    rng, cache, added = random.Random(0), PrefixCache(), []
    for _ in range(400):
        salt, tokens = rng.choice("ab"), rng.choices(range(2), k=rng.randint(1, 10))
        longest = max((shared_by(tokens, each) for its, each in added if its == salt), default=0)
        assert cache.find(salt, tokens)[0] == longest
        cache.add(CachedPrefix(salt, tokens, None, 1))
        added.append((salt, tokens))
    distinct = {(salt, *tokens) for salt, tokens in added}
    assert cache.size == sum(not any(other != each == other[: len(each)] for other in distinct) for each in distinct)
