"""The search, the concurrency sweep and the confirmation, on a simulated server whose best config is known."""

import itertools
import math
import random
import statistics

import msgspec
import pytest

from despina.core.config import ModelConfig
from despina.tools.analyze.conclusion import conclude
from despina.tools.analyze.records import (
    AnalysisError,
    AnalysisResults,
    Device,
    Limits,
    ModelFigures,
    OutOfTime,
    TrialFailed,
    TrialMeasurement,
)
from despina.tools.analyze.search import colocation
from despina.tools.analyze.search.concurrency_sweep import levels_up_to, sweep_concurrency
from despina.tools.analyze.search.paired_comparison import all_comparisons
from despina.tools.analyze.search.plan import SearchBudget, TrialPlan
from despina.tools.analyze.search.space import BATCH, DELAY, INSTANCES, THREADS, build_space

CPUS = 8
MIB = 1 << 20
LEVELS = levels_up_to(256)
ONNX = {
    "backend": "onnxruntime",
    "max_batch_size": 32,
    "instance_group": [{"kind": "KIND_CPU", "count": 1, "passive": False}],
}


def queueing(values, clients, overhead=0.008, per_row=0.001, scaling=0.6):
    """Throughput and p99 of a closed loop: batches pay off the overhead, threads scale badly, and CPUs run out."""
    instances, threads = values[INSTANCES], values[THREADS]
    rows = max(1, min(values[BATCH], clients / instances))
    running = min(instances, clients)
    crowding = max(1, running * threads / CPUS) ** 1.2
    seconds = (overhead + per_row * rows * (1 + rows / 100)) / threads**scaling * crowding
    if rows < values[BATCH]:
        seconds += values[DELAY] / 1e6
    throughput = min(running * rows, clients) / seconds
    return throughput, 1300 * clients / throughput


def flat(values, clients):
    return 100.0, 10.0 * clients


class Simulation:
    """Stands in for the trial runner. Its machine drifts by a fifth, and each figure has noise besides."""

    def __init__(self, surface=queueing, limits=None, seed=0, noise=0.07, models=("m",), breaks=lambda *_: None):
        self.space = build_space(dict.fromkeys(models, ModelConfig.from_json(ONNX)), [], CPUS, 1)
        self.results = AnalysisResults(
            setting={},
            repository="models",
            models=list(models),
            limits=limits or Limits(),
            cpus=CPUS,
            devices=[Device("RAM", 64_000 * MIB)],
            members={model: [model] for model in models},
        )
        self.surface, self.noise, self.breaks = surface, noise, breaks
        self.random = random.Random(seed)
        self.phase = self.random.uniform(0, 7)
        self.now = 0.0
        self.interrupt_after = math.inf

    def spent(self):
        return self.now

    def truth(self, changes, load, speed=1.0):
        models, memory = {}, 0
        for model, clients in load.items():
            values = self.space.values_for(self.space.to_point(changes), model)
            throughput, p99 = self.surface(values, clients)
            models[model] = ModelFigures(clients, throughput * speed, p99 / speed / 1.3, p99 / speed, 100)
            memory += (100 + 200 * values[INSTANCES] + values[BATCH]) * MIB
        return TrialMeasurement(models, memory)

    def run(self, planned, drive, until):
        if len(self.results.trials) >= self.interrupt_after:
            raise KeyboardInterrupt
        changes, began, measurements, failure = planned.changes, self.now, [], None

        def measure(load):
            self.take(1, until)
            self.breaks(self.space.values_for(self.space.to_point(changes), next(iter(load))), load)
            drift = 0.2 * math.sin(self.now / 15 + self.phase) * bool(self.noise)
            measurements.append(self.truth(changes, load, math.exp(drift + self.random.gauss(0, self.noise))))
            return measurements[-1]

        self.take(2, until)
        try:
            drive(measure)
        except TrialFailed as error:
            failure = error.failure
        times = {"began": began, "seconds": self.now - began, "start_seconds": 2}
        trial = msgspec.structs.replace(planned, measurements=measurements, failure=failure, **times)
        self.results.trials.append(trial)
        return trial

    def take(self, seconds, until):
        if self.now + seconds > until:
            raise OutOfTime
        self.now += seconds

    def analyze(self, seconds=300):
        TrialPlan(self.results, self, SearchBudget(seconds, 0, 200, 256)).carry_out()
        return conclude(self.results, self.space)

    def true_best(self, changes):
        loads = [self.truth(changes, {"m": clients}) for clients in LEVELS]
        return max((each.throughput for each in loads if self.results.limits.worst_ratio(each) <= 1), default=0)

    def grid_best(self):
        points = itertools.product(*(knob.values for knob in self.space.knobs))
        return max(self.true_best(self.space.to_changes(point)) for point in points)


@pytest.mark.parametrize("limits", [Limits(), Limits(p99_ms=25), Limits(ram_bytes=800 * MIB)])
def test_a_few_noisy_trials_come_near_the_best_of_the_full_grid(limits):
    best, shares = Simulation(limits=limits).grid_best(), []
    for seed in range(3):
        simulation = Simulation(limits=limits, seed=seed)
        conclusion = simulation.analyze(240)
        assert conclusion.outcome == "gain"
        assert simulation.now <= 240
        assert len(simulation.results.trials_for("search")) < simulation.space.size / 20
        shares.append(simulation.true_best(conclusion.changes) / best)
    assert statistics.mean(shares) > 0.85 and min(shares) > 0.7, shares


def test_noise_and_drift_alone_are_seldom_taken_for_a_gain():
    conclusions = [Simulation(flat, seed=seed, noise=0.1).analyze(100) for seed in range(20)]
    kept = [each for each in conclusions if each.outcome in ("no_gain", "unconfirmed")]
    assert len(kept) >= 19
    assert all(each.changes == {} and each.recommended == each.default for each in kept)
    assert any(each.comparison for each in kept)  # so the search was fooled, and the turns were not


def test_a_noisy_comparison_goes_on_though_the_rival_is_behind():
    simulations = [Simulation(flat, seed=seed, noise=0.3) for seed in range(3)]
    for simulation in simulations:
        simulation.analyze(300)
    compared = [paired for each in simulations for paired in all_comparisons(each.results) if paired.is_inconclusive]
    assert compared and all(paired.rounds == 12 or not paired.is_over for paired in compared)


def test_the_first_sweep_is_patient_until_the_batches_that_its_server_reports_are_full():
    class FirstRun(Simulation):
        """Has no knobs until a server has started, as the real runner has none."""

        def take(self, seconds, until):
            self.space = build_space({"m": ModelConfig.from_json(ONNX | {"dynamic_batching": {}})}, [], CPUS, 1)
            super().take(seconds, until)

    simulation = FirstRun(flat, noise=0)
    simulation.space = build_space({}, [], CPUS, 1)
    simulation.analyze(10)
    assert [each.load["m"] for each in simulation.results.trials[0].measurements] == [1, 2, 4, 8]


def test_the_default_and_its_rival_take_turns():
    simulation = Simulation()
    simulation.analyze(100)
    order = "".join("B" if trial.changes else "A" for trial in simulation.results.trials_for("confirm"))
    assert order.startswith("BAABBA")


def test_under_a_latency_limit_neither_side_is_denied_the_others_clients():
    simulation = Simulation(limits=Limits(p99_ms=25))
    rival = simulation.analyze(150).changes
    turns = [trial for trial in simulation.results.trials_for("confirm") if trial.rival == rival]
    most = {bool(trial.changes): max(each.load["m"] for each in trial.measurements) for trial in turns}
    assert most[False] == most[True]


@pytest.mark.parametrize(("batch", "clients", "felt"), [(1, 1, True), (8, 1, False), (8, 6, True), (16, 6, False)])
def test_a_batch_size_that_the_clients_cannot_fill_is_not_worth_a_trial(batch, clients, felt):
    space = Simulation().space
    assert space.is_distinguishable_by(space.with_values(space.default, "m", {BATCH: batch}), clients) == felt


def test_a_config_that_fails_is_a_result_and_is_not_tried_further():
    def breaks(values, load):
        if values[INSTANCES] > 2:
            raise TrialFailed("memory", "no more")

    simulation = Simulation(breaks=breaks)
    conclusion = simulation.analyze(150)
    assert 1 <= sum(bool(trial.failure) for trial in simulation.results.trials) <= 5
    assert conclusion.outcome == "gain" and conclusion.changes["m"].get(INSTANCES, 1) <= 2


def test_a_finalist_has_to_survive_full_batches_though_the_latency_limit_keeps_them_away():
    def gains_from_batching(values, clients):
        return 100.0 * min(values[BATCH], 16), 6.0 * clients

    def breaks(values, load):
        if min(values[BATCH], load["m"]) > 8:
            raise TrialFailed("crash", "too many rows")

    simulation = Simulation(gains_from_batching, Limits(p99_ms=10), breaks=breaks)
    conclusion = simulation.analyze(150)
    assert {trial.purpose for trial in simulation.results.trials if trial.failure} == {"sweep"}
    assert conclusion.changes.get("m", {}).get(BATCH, 1) <= 8


def test_a_default_that_breaks_a_limit_gives_way_to_a_slower_config_that_does_not():
    def calmer_with_instances(values, clients):
        return (50.0, 5.0) if values[INSTANCES] > 1 else (100.0, 30.0)

    conclusion = Simulation(calmer_with_instances, Limits(p99_ms=10)).analyze(100)
    assert conclusion.outcome == "meets_limits"
    assert conclusion.changes["m"][INSTANCES] > 1 and "breaks a limit" in conclusion.reason


def test_limits_that_nothing_meets():
    conclusion = Simulation(limits=Limits(p99_ms=0.1)).analyze(100)
    assert (conclusion.outcome, conclusion.recommended) == ("nothing_fits", None)
    assert "Raise the limit" in conclusion.reason


def test_a_limit_is_not_blamed_if_the_time_allowed_only_the_default():
    conclusion = Simulation(limits=Limits(p99_ms=0.1)).analyze(12)
    assert "No other was tried" in conclusion.reason and "--time-budget" in conclusion.reason


def test_a_short_budget_claims_nothing_and_a_longer_one_goes_on():
    simulation = Simulation()
    with pytest.raises(AnalysisError, match="larger --time-budget"):
        simulation.analyze(3)
    assert simulation.analyze(25).outcome == "unconfirmed" and simulation.now <= 25
    before = list(simulation.results.trials)
    assert simulation.analyze(200).outcome == "gain"
    assert simulation.results.trials[: len(before)] == before


def test_a_duel_that_is_cut_off_after_any_turn_is_not_taken_for_a_loss():
    simulation = Simulation()
    assert simulation.analyze().outcome == "gain"
    trials = simulation.results.trials
    while trials.pop().purpose == "confirm":
        assert conclude(simulation.results, simulation.space).outcome in ("gain", "unconfirmed")


def test_an_analysis_that_is_interrupted_after_every_trial_runs_the_same_trials():
    whole, broken = Simulation(), Simulation()
    whole.analyze(120)
    for count in range(1, len(whole.results.trials)):
        broken.interrupt_after = count
        with pytest.raises(KeyboardInterrupt):
            broken.analyze(120)
    broken.interrupt_after = math.inf
    broken.analyze(120)
    broken.analyze(120)
    assert broken.results.trials == whole.results.trials


def climbed(limits, start, surfaces):
    seen = []

    def measure(load):
        figures = {model: surfaces[model](clients) for model, clients in load.items()}
        seen.append(
            TrialMeasurement({m: ModelFigures(load[m], rate, p99, p99, 1) for m, (rate, p99) in figures.items()}, 0)
        )
        return seen[-1]

    sweep_concurrency(measure, start, limits, LEVELS, 1, 2)
    return limits.best_of(seen).load, len(seen)


def saturating_at(clients):
    return lambda given: (100.0 * min(given, clients), 10.0 * max(1, given / clients))


def test_a_model_that_broke_its_limit_with_one_client_stays_at_one():
    def measure(load):
        p99 = 200.0 if load["busy"] > 4 else 10.0  # the busy model slows both
        return TrialMeasurement({m: ModelFigures(n, 100.0 * n, p99, p99, 1) for m, n in load.items()}, 0)

    loads = sweep_concurrency(measure, {"quiet": 1, "busy": 8}, Limits(p99_ms=50), LEVELS, 1, 2)
    assert len(loads) > 2 and {load["quiet"] for load in loads} == {1}


def test_the_load_stops_where_throughput_levels_off():
    assert climbed(Limits(), {"m": 1}, {"m": saturating_at(8)}) == ({"m": 8}, 5)


@pytest.mark.parametrize("start", [1, 16, 256])
def test_the_load_finds_the_latency_limit_from_either_side(start):
    load, _ = climbed(Limits(p99_ms=25), {"m": start}, {"m": lambda clients: (clients**0.5, 2.0 * clients)})
    assert load == {"m": 12}


def test_each_of_several_models_gets_its_own_load():
    surfaces = {"slow": saturating_at(1), "fast": saturating_at(16)}
    assert climbed(Limits(p99_ms=25), dict.fromkeys(surfaces, 1), surfaces)[0] == {"slow": 2, "fast": 16}


def test_several_models_are_tuned_together_and_measured_alone():
    simulation = Simulation(models=("a", "b"))
    conclusion = simulation.analyze(150)
    assert conclusion.outcome == "gain" and set(conclusion.changes) == {"a", "b"}
    assert set(colocation.solo_measurements(simulation.results, conclusion)) == {"a", "b"}
    (ram,) = colocation.device_fits(simulation.results, conclusion)
    assert ram.fits and ram.groups == [["a", "b"]]


def test_models_that_do_not_fit_together_are_put_in_groups():
    simulation = Simulation(limits=Limits(ram_bytes=700 * MIB), models=("a", "b", "c"))
    conclusion = simulation.analyze(150)
    (ram,) = colocation.device_fits(simulation.results, conclusion)
    assert conclusion.outcome == "nothing_fits"
    assert not ram.fits and ram.groups == [["a", "b"], ["c"]]
    assert "more than 700 MiB" in str(ram)
