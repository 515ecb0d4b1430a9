"""Keeps the targets working, and their findings mended, without atheris."""

import itertools
import random

import pytest

from tests.fuzz.catalog import NAMES, load
from tests.fuzz.findings import FINDINGS


@pytest.mark.parametrize("name", NAMES)
def test_seeds(name):
    target = load(name)
    for seed in target.seeds():
        target.check(seed)


@pytest.mark.parametrize("name", ["http1", "http2"])
def test_good_and_bad_input_means_the_same_byte_by_byte(name):
    target = load(name)
    for seed, step in itertools.product(target.seeds(), [1, 2, 3]):
        target.check(bytes([step - 1]) + seed[1:])


@pytest.mark.parametrize("name", NAMES)
def test_a_few_mutations(name):
    target, rng = load(name), random.Random(0)
    seeds = target.seeds()
    mutated = {target.mutate(seed, rng) for seed in rng.choices(seeds, k=40)} - {None, *seeds}
    assert len(mutated) > 20
    for data in sorted(mutated):
        target.check(data)


@pytest.mark.parametrize(("name", "finding"), [(name, finding) for name in FINDINGS for finding in FINDINGS[name]])
def test_finding(name, finding):
    load(name).check(FINDINGS[name][finding])
