"""The dynamic batchers beside references, under random configs and histories. Each decision must be the same."""

import itertools
import random
from dataclasses import dataclass

import pytest

from despina.core.config import ModelConfig
from despina.scheduling.dynamic_batching.batcher import DynamicBatcher
from despina.scheduling.dynamic_batching.by_length import BATCHES_SEARCHED, FIRST_OVERHEAD, LengthBatcher
from despina.scheduling.dynamic_batching.close_reasons import LENGTHS, BatchCloseReasons
from despina.scheduling.dynamic_batching.policy import BatchPolicy, SchedulingParams
from tests.unit.scheduling.dynamic_batching.reference import ReferenceByLength, ReferenceQueue


@dataclass(eq=False)
class Item:
    scheduling: SchedulingParams
    arrival_ns: int


def draw_batching(rng, most):
    in_order = rng.random() < 0.25
    levels = 0 if in_order else rng.choice([0, 1, 3])

    def queue_policy():
        return {
            "max_queue_size": rng.choice([0, 0, 2, 6]),
            "default_timeout_microseconds": rng.choice([0, 15, 60]),
            "allow_timeout_override": rng.random() < 0.5,
            "timeout_action": "REJECT" if in_order else rng.choice(["REJECT", "DELAY"]),
        }

    return {
        "preferred_batch_size": rng.sample(range(1, most + 1), min(most, rng.choice([0, 1, 2]))),
        "max_queue_delay_microseconds": rng.choice([0, 8, 40]),
        "preserve_ordering": in_order,
        "priority_levels": levels,
        "default_priority_level": levels and rng.randint(1, levels),
        "default_queue_policy": queue_policy(),
        "priority_queue_policy": {str(level): queue_policy() for level in range(1, levels + 1) if rng.random() < 0.5},
    }


def in_ns(time):
    return None if time is None else time * 1000


def policy_of(most, batching):
    return BatchPolicy.from_config(ModelConfig.from_json({"max_batch_size": most, "dynamic_batching": batching}))


def draw_sizes(rng, ranks):
    return tuple(tuple(rng.choice([0, 1, 3, 4, 4, 5, 9, 30, 200]) for _ in range(rank)) for rank in ranks)


def draw_overhead(rng):
    return rng.choice([None, 0, 1, 6, 50, 10**9])


def play(rng, by_length):
    most = rng.choice([2, 4, 8, 12] if by_length else [0, 1, 4, 8, 8, 12])
    batching = draw_batching(rng, most)
    policy, reasons = policy_of(most, batching), BatchCloseReasons()
    batcher, reference = DynamicBatcher(policy), ReferenceQueue(most, batching)
    if by_length:
        batcher = LengthBatcher(policy, reasons)
        reference = ReferenceByLength(most, batching, BATCHES_SEARCHED, FIRST_OVERHEAD)
        ranks = rng.choice([[1], [1], [2], [1, 1], [1, 2]])
    shapes, weights = rng.choice(["s", "sst", "stu"]), [rng.choice([10, 30]), 15, 2, 0.3, 0.1]
    items, now = [], 0
    for event in rng.choices(["add", "take", "cancel", "empty", "stop"], weights, k=150):
        now += rng.choice([1, 1, 1, 2, 9])
        assert batcher.expire(in_ns(now)) == reference.expire(now)
        if event == "add":
            rows = min(rng.choice([1, 1, 1, 2, 3, 7]), most or 1)
            request = (rows, rng.choice(shapes), rng.randrange(5), rng.choice([0, 5, 30, 99]))
            sizes = draw_sizes(rng, ranks) if by_length else ()
            items.append(Item(policy.scheduling_params(*request, sizes), in_ns(now)))
            if by_length:
                reference.sizes[items[-1]] = sizes
            assert batcher.add(items[-1]) == reference.add(items[-1], now, *request)
        elif event == "take":
            if by_length:
                batcher.overhead.positions = reference.overhead = draw_overhead(rng)
            batch, until = reference.take(now)
            assert batcher.take_batch(in_ns(now)) == batch
            assert batch or batcher.next_batch_ns() == in_ns(until)
        elif event == "cancel" and items:
            item = rng.choice(items[-6:])
            is_waiting = any(entry.item is item for entry in reference.entries)
            assert (item in batcher, batcher.remove(item)) == (is_waiting, is_waiting)
            reference.remove(item)
        elif event == "empty":
            reference.remove(*batcher.remove_all())
            assert not reference.entries
        elif event == "stop":
            batcher.stop_gathering()
            reference.delay = 0
        assert (batcher.waiting, batcher.next_timeout_ns()) == (len(reference.entries), in_ns(reference.next_timeout()))
        ahead = [entry for entry in reference.entries if (entry.level, entry.is_delayed) <= (2, False)]
        assert batcher.waiting_up_to(2) == (len(ahead), sum(entry.rows for entry in ahead))
    if by_length:
        assert reasons.counts[LENGTHS] == reference.shortened
        assert min(reasons.counts.values()) >= 0


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("by_length", [False, True])
def test_every_decision_is_the_references(seed, by_length):
    rng = random.Random(seed)
    for _ in range(15 if by_length else 30):
        play(rng, by_length)


@pytest.mark.parametrize("seed", range(10))
def test_a_request_of_an_odd_length_waits_for_no_more_batches_than_it_found_requests(seed):
    rng = random.Random(seed)
    policy = policy_of(8, {"preferred_batch_size": rng.sample(range(1, 9), rng.randrange(3))})
    batcher, last_turns, arrivals = LengthBatcher(policy), {}, itertools.count(1)
    for turn in range(200):
        while len(last_turns) < 50:
            length = 10 if rng.random() < 0.9 else rng.randrange(1000)
            item = Item(policy.scheduling_params(rng.choice([1, 1, 3]), "s", extents=((length,),)), next(arrivals))
            last_turns[item] = turn + len(last_turns)
            batcher.add(item)
        batcher.overhead.positions = draw_overhead(rng)
        for item in batcher.take_batch(next(arrivals)):
            del last_turns[item]
        assert min(last_turns.values()) > turn
