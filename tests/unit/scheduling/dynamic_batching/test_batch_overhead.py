"""A batch's fixed cost, as measured from times whose true line is known."""

import random

import pytest

from despina.scheduling.dynamic_batching import by_length
from despina.scheduling.dynamic_batching.by_length import BatchOverhead

NS_A_POSITION = 20_000
SIZES = range(20, 400)
SETTLED = 8 * by_length._MEMORY  # batches, after which earlier ones are forgotten


@pytest.fixture(params=range(5))
def rng(request):
    return random.Random(request.param)


def line(fixed):
    """The times of a model whose fixed cost is worth that many positions."""
    return lambda size: (fixed + size) * NS_A_POSITION


def feed(overhead, rng, time_of, count=SETTLED, sizes=SIZES):
    """Returns the estimate after each batch."""
    estimates = []
    for size in rng.choices(sizes, k=count):
        overhead.record(size, round(time_of(size)))
        estimates.append(overhead.positions)
    return estimates


@pytest.mark.parametrize("fixed", [0, 30, 500])
def test_a_cpus_line_gives_its_fixed_cost(rng, fixed):
    assert feed(BatchOverhead(), rng, line(fixed))[-1] == pytest.approx(fixed, abs=2)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_gpus_flat_time_allows_more_padding_than_any_batch_has_but_not_without_limit(rng, noise):
    estimates = feed(BatchOverhead(), rng, lambda size: 3e6 * rng.uniform(1 - noise, 1 + noise))[SETTLED // 2 :]
    assert max(SIZES) < min(estimates) <= max(estimates) <= by_length._MOST_OVERHEAD * max(SIZES)


def test_noise_keeps_it_within_a_factor_of_two(rng):
    estimates = feed(BatchOverhead(), rng, lambda size: line(100)(size) * rng.uniform(0.7, 1.3))[SETTLED // 2 :]
    assert 50 < min(estimates) <= max(estimates) < 200


def test_a_rare_stall_keeps_it_within_a_factor_of_two(rng):
    overhead = BatchOverhead()
    for _ in range(4):
        feed(overhead, rng, line(100), 2 * by_length._MEMORY)
        assert 50 < feed(overhead, rng, lambda size: 10e9, 1)[-1] < 200


@pytest.mark.parametrize("instances", [1, 2, 4])
def test_a_cold_start_leaves_no_trace(rng, instances):
    overhead = BatchOverhead()
    assert feed(overhead, rng, lambda size: 5e9, instances) == [None] * instances
    estimates = feed(overhead, rng, line(100), 4 * by_length._FEWEST_SAMPLES)
    assert estimates[0] is None
    assert {each for each in estimates if each is not None} <= {*range(90, 111)}
    assert estimates[-1] is not None


def test_a_stall_among_the_first_batches_is_soon_forgotten(rng):
    overhead = BatchOverhead()
    feed(overhead, rng, line(100), by_length._FEWEST_SAMPLES // 2)
    feed(overhead, rng, lambda size: 10e9, 1)
    assert 50 < feed(overhead, rng, line(100), 2 * by_length._MEMORY)[-1] < 200


@pytest.mark.parametrize("size", [0, 128])
def test_sizes_that_never_vary_give_no_estimate(rng, size):
    assert set(feed(BatchOverhead(), rng, lambda size: rng.uniform(1e6, 2e6), sizes=[size])) == {None}


def test_sizes_that_stop_varying_keep_the_last_estimate(rng):
    overhead = BatchOverhead()
    feed(overhead, rng, line(100))
    assert 50 < feed(overhead, rng, lambda size: line(100)(size) * rng.uniform(0.7, 1.3), sizes=[200])[-1] < 200


def test_it_follows_a_model_whose_cost_changes(rng):
    overhead = BatchOverhead()
    for fixed in (20, 2000, 20):
        assert feed(overhead, rng, line(fixed))[-1] == pytest.approx(fixed, rel=0.2)
