"""The eviction policy, on a clock that the tests set."""

import random
from dataclasses import replace

import pytest

from despina.scheduling.eviction import EvictionPolicy, MemoryUse, Resident, Verdict, residency_seconds

POLICY = EvictionPolicy(limit=1000, idle_seconds=60)
NOW = 100


def use_of(residents, **others):
    return MemoryUse(**{"fixed": 100, "resident": sum(each.size for each in residents), **others})


def keys(victims):
    return "".join(each.key for each in victims)


def plan(size, residents, held=(), least=None, **others):
    verdict, victims = POLICY.plan_load(least or size, size, use_of(residents, **others), residents, NOW, held)
    return verdict, keys(victims)


FULL = [Resident("a", 300, 3), Resident("b", 300, 1), Resident("c", 300, 2)]


def test_the_least_recently_used_make_just_enough_room():
    assert plan(300, FULL[:2]) == (Verdict.BEGIN, "")
    assert plan(300, FULL) == (Verdict.AWAIT_DRAINS, "b")
    assert plan(301, FULL) == (Verdict.AWAIT_DRAINS, "bc")


def test_loads_and_drains_in_progress_count():
    assert plan(300, FULL[:2], draining=300) == (Verdict.AWAIT_DRAINS, "")
    assert plan(300, FULL[:2], loading=300) == (Verdict.AWAIT_DRAINS, "b")


@pytest.mark.parametrize("reason", [{"is_busy": True}, {"stays_until": NOW + 1}])
def test_nothing_is_unloaded_for_a_load_that_has_to_wait_anyway(reason):
    residents = [FULL[0], replace(FULL[1], **reason), FULL[2]]
    assert plan(300, residents) == (Verdict.AWAIT_DRAINS, "c")
    assert plan(700, residents) == (Verdict.WAIT, "")


def test_what_cannot_fit_unloads_nothing():
    assert plan(901, FULL) == (Verdict.CANNOT_FIT, "")
    assert plan(601, [*FULL[:2], replace(FULL[2], is_pinned=True)]) == (Verdict.CANNOT_FIT, "")
    assert plan(601, [*FULL, Resident("e", 0, 9, needs=["a"])], held=["e"]) == (Verdict.CANNOT_FIT, "")


def test_a_guess_alone_refuses_no_load():
    assert plan(2000, [], least=10) == (Verdict.BEGIN, "")


def test_an_ensemble_goes_before_its_steps_and_only_with_one():
    assert plan(300, [*FULL, Resident("e", 0, 1.5, needs=["b"])]) == (Verdict.AWAIT_DRAINS, "eb")
    assert plan(300, [*FULL, Resident("e", 0, 0, needs=["a"])]) == (Verdict.AWAIT_DRAINS, "b")
    assert plan(300, [*FULL, Resident("e", 0, 0, is_busy=True, needs=["b"])]) == (Verdict.AWAIT_DRAINS, "c")


def test_a_model_that_has_outgrown_the_limit_goes_alone():
    residents = [*FULL[1:], Resident("a", 950, 3)]
    assert keys(POLICY.over_limit(use_of(residents), residents, NOW)) == "a"


def test_only_small_models_go_for_spare_room():
    residents = [Resident("a", 880, 1), Resident("b", 15, 2)]
    assert keys(POLICY.over_limit(use_of(residents), residents, NOW)) == "b"


def test_idle_models_go_unless_an_ensemble_in_use_needs_them():
    residents = [*FULL, Resident("d", 1, 41), Resident("e", 0, 50, needs=["a"])]
    assert keys(POLICY.idle(residents, NOW)) == "bc"
    assert EvictionPolicy(1000).idle(residents, NOW) == []


@pytest.mark.parametrize("seed", range(20))
def test_a_random_history_stays_within_the_limit_and_spares_what_must_stay(seed):
    rng, now, loaded, draining, loads = random.Random(seed), 0.0, {}, 0, 0
    sizes = {str(number): rng.choice([10, 50, 200, 400, 950]) for number in range(30)}
    for _ in range(500):
        now += rng.expovariate(2)
        draining *= rng.random() < 0.5
        loaded = {key: replace(each, is_busy=rng.random() < 0.2) for key, each in loaded.items()}
        residents = list(loaded.values())
        use = use_of(residents, draining=draining)
        assert use.total <= POLICY.limit
        if (key := rng.choice(list(sizes))) in loaded:
            loaded[key] = replace(loaded[key], last_used=now)
            verdict, victims = None, POLICY.idle(residents, now) if rng.random() < 0.5 else []
            victims = victims or POLICY.over_limit(use, residents, now)
        else:
            verdict, victims = POLICY.plan_load(sizes[key], sizes[key], use, residents, now)
            assert not victims or verdict is Verdict.AWAIT_DRAINS
            assert verdict is Verdict.CANNOT_FIT or sizes[key] < 950
        for victim in victims:
            assert not (victim.is_pinned or victim.is_busy or now < victim.stays_until)
            assert not any(victim.key in each.needs for each in loaded.values())
            draining += loaded.pop(victim.key).size
        if verdict in (Verdict.BEGIN, Verdict.AWAIT_DRAINS):
            draining *= verdict is Verdict.BEGIN
            loads += 1
            loaded[key] = Resident(key, sizes[key], now, now + residency_seconds(0.1), is_pinned=key == "0")
            if rng.random() < 0.2:
                steps = rng.sample(list(loaded), min(2, len(loaded)))
                loaded[f"e{loads}"] = Resident(f"e{loads}", 0, now, needs=steps)
    assert loads > 20


def test_a_template_goes_first_once_no_model_needs_it():
    unused, used = Resident("t", 300, 0), Resident("u", 300, 0)
    fork = Resident("a", 300, 5, needs=["u"])
    assert plan(300, [fork, used, unused]) == (Verdict.AWAIT_DRAINS, "t")
    assert plan(900, [fork, used, unused]) == (Verdict.AWAIT_DRAINS, "tau")
    assert plan(601, [replace(fork, is_pinned=True, size=1), used]) == (Verdict.CANNOT_FIT, "")


def test_a_model_that_has_outgrown_the_limit_goes_before_older_forks():
    residents = [Resident("t", 50, 0), Resident("a", 200, 1, needs=["t"]), Resident("b", 901, 2, needs=["t"])]
    assert keys(POLICY.over_limit(use_of(residents), residents, NOW)) == "b"
