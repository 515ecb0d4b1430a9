"""Which config to try next, and which look best. Both follow from the trials alone, so a search can resume anywhere.

After a few educated guesses, the next config is the one near the leaders with the highest expected improvement.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from despina.tools.analyze.records import AnalysisResults, ConfigTrial
from despina.tools.analyze.search.padding import OFF, TO_LONGEST, TO_POWERS
from despina.tools.analyze.search.space import BATCH, DELAY, INSTANCES, PADDING, THREADS, Point, SearchSpace
from despina.tools.analyze.search.surrogate import Array, Surrogate, expected_gain, normal_cdf

_COST_OF_A_CHANGE = 0.025  # of the throughput; it keeps changes that do nothing out of the answer
_WORTH_A_TRIAL = 0.002
_MOST_REPEATS = 3
_DEFAULT_EVERY = 8  # trials; the same config at another time shows how the machine drifts
_SIMPLIFY_EVERY = 3
_LEADERS = 3
_MORE_CLIENTS = 2  # times as many as any config so far could serve
_FIRST_BATCH = 16
_MOST_CANDIDATES = 4000
_LEAST_WEIGHT = 0.1
_DOUBLINGS_A_STEP = 1.5
_GUESSED_FROM_WEIGHT = 0.6
_GUESSED_UNTIL = 12  # trials


class ConfigOptimizer:
    """A Bayesian search over a `SearchSpace`, built anew from the trials so far, which must include the default's."""

    def __init__(self, space: SearchSpace, results: AnalysisResults) -> None:
        limits, trials = results.limits, results.trials_for("search", "sweep")
        self._space, self._limits = space, limits
        self._history = [space.to_point(trial.changes) for trial in trials]
        pairs = list(zip(self._history, trials, strict=True))
        self._failed = {point for point, trial in pairs if trial.failure}
        self._ran = [(point, trial) for point, trial in pairs if trial.measurements and point not in self._failed]
        self._bests = [(point, limits.best_of(trial.measurements)) for point, trial in self._ran]
        self._weights = self._model_weights()
        if self._ran:
            features, times = self._features([point for point, _ in self._ran]), [trial.began for _, trial in self._ran]
            self._speed = Surrogate(features, [self._log_throughput(trial) for _, trial in self._ran], times)
            self._memory = None
            if limits.ram_bytes or limits.gpu_bytes:
                ratios = [limits.memory_ratio(best) for _, best in self._bests]
                self._memory = Surrogate(features, np.log(np.maximum(ratios, 1e-3)).tolist(), times)

    def finalists(self) -> list[Point]:
        """Returns the configs that ran within the limits, ranked by predicted score less one standard deviation."""
        points = list(dict.fromkeys(point for point, _ in self._ran))
        if not points:
            return []
        means, deviations = self._predict_scores(points)
        ranked = [points[index] for index in np.argsort(deviations - means, kind="stable")]
        return [point for point in ranked if self._is_within_limits(point)]

    def expected_lead(self) -> float:
        """Returns how much more throughput than the default the first finalist seems to have. 0.1 is a tenth."""
        if not (finalists := self.finalists()):
            return 0.0
        leader, default = self._predict_scores([finalists[0], self._space.default])[0]
        return math.expm1(leader - default)

    def next_point(self) -> Point | None:
        """Returns the config to try next, or None when no further trial is worth its time."""
        tried = Counter(self._history)
        if not self._space.knobs:
            return None
        if not self._ran:
            return next((point for point in self._fallback_points() if point not in tried), None)
        regions = self._failure_regions()

        def is_safe(point: Point) -> bool:
            return not any(all(sign * (point[i] - value) >= 0 for (i, sign), value in each.items()) for each in regions)

        if guess := next((point for point in self._heuristic_points() if point not in tried and is_safe(point)), None):
            return guess
        # One figure is too noisy to lead the search, or to be written off by.
        if unsure := next((point for point in self.finalists()[:_LEADERS] if tried[point] == 1), None):
            return unsure
        is_time_to_simplify = len(self._history) % _SIMPLIFY_EVERY == 0
        if is_time_to_simplify and (plain := self._simplified_leader()) not in tried and is_safe(plain):
            return plain
        clients = _MORE_CLIENTS * max(sum(best.load.values()) for _, best in self._bests)
        candidates = [
            point
            for point in self._candidates()
            if tried[point] < _MOST_REPEATS and is_safe(point) and self._space.is_distinguishable_by(point, clients)
        ]
        if not candidates:
            return None
        worth = self._expected_improvement(candidates, tried)
        if worth.max() < _WORTH_A_TRIAL:
            return None
        default = self._space.default
        if default not in self._failed and default not in self._history[-_DEFAULT_EVERY:]:
            return default
        return candidates[int(worth.argmax())]

    def _model_weights(self) -> dict[str, float]:
        """Weighs each model by its share of the compute time. One that takes little can gain little."""
        busy = next((trial.busy for _, trial in self._ran if any(trial.busy.values())), {})
        shares = {model: busy.get(model, 0.0) for knob in self._space.knobs for model in knob.models}
        most = max(shares.values(), default=0.0)
        return {model: max(math.sqrt(share / most), _LEAST_WEIGHT) if most else 1.0 for model, share in shares.items()}

    def _features(self, points: Sequence[Point]) -> Array:
        """Maps configs to the surrogate's coordinates, in which distance reflects how much they should differ."""
        knobs = self._space.knobs
        weights = [max(self._weights[model] for model in knob.models) for knob in knobs]
        values = np.array(points, np.float64).reshape(len(points), len(knobs))
        # To trade threads for instances changes less than to change either alone.
        totals = [
            weights[threads] * np.log2(values[:, instances] * values[:, threads]) / _DOUBLINGS_A_STEP
            for instances, threads in self._space.index_pairs(INSTANCES, THREADS)
        ]
        for index, knob in enumerate(knobs):
            positions = list(map(knob.position, knob.values))
            values[:, index] = weights[index] * np.interp(values[:, index], knob.values, positions)
        return np.column_stack([values, *totals])

    def _log_throughput(self, trial: ConfigTrial) -> float:
        """Scores a trial by its log throughput at the latency limit. One that never meets the limit is marked down."""
        best = self._limits.best_of(trial.measurements)
        if (lateness := self._limits.worst_latency_ratio(best)) > 1:
            return math.log(best.throughput / lateness) - 0.2
        # The loads are far apart, so whether one just meets the limit is luck. Read the curve at the limit itself.
        late = [each for each in trial.measurements if self._limits.worst_latency_ratio(each) > 1]
        beyond = min(late, key=self._limits.worst_latency_ratio, default=None)
        if not (beyond and lateness and beyond.throughput > best.throughput):
            return math.log(best.throughput)
        share = math.log(lateness) / math.log(lateness / self._limits.worst_latency_ratio(beyond))
        return math.log(best.throughput) + share * math.log(beyond.throughput / best.throughput)

    def _is_within_limits(self, point: Point) -> bool:
        """Whether at least half of the config's trials kept to the limits."""
        ratios = [self._limits.worst_ratio(best) for each, best in self._bests if each == point]
        return 2 * sum(ratio <= 1 for ratio in ratios) >= len(ratios)

    def _predict_scores(self, points: Sequence[Point]) -> tuple[Array, Array]:
        """Predicts each config's score, less a penalty for each changed knob, and its standard deviation."""
        means, deviations = self._speed.predict(self._features(points))
        changed = (np.array(points) != np.array(self._space.default)).sum(axis=1)
        return means - _COST_OF_A_CHANGE * changed, deviations

    def _leaders(self) -> list[Point]:
        """Returns the best few finalists or, if there is none, the configs nearest to the limits."""
        if finalists := self.finalists():
            return finalists[:_LEADERS]
        nearest = sorted(self._bests, key=lambda pair: self._limits.worst_ratio(pair[1]))
        return list(dict.fromkeys(point for point, _ in nearest))[:_LEADERS]

    def _expected_improvement(self, candidates: Sequence[Point], tried: Counter[Point]) -> Array:
        """Returns each candidate's expected gain over the leader, times its chance of fitting in memory."""
        means, deviations = self._predict_scores(candidates)
        to_beat = self._predict_scores(self._leaders()[:1])[0][0]
        worth = expected_gain(means - to_beat, deviations)
        if not self.finalists():  # then anything that may meet the limits is worth a look
            worth = (worth + 1) * [point not in tried for point in candidates]
        if self._memory:
            ratios, spreads = self._memory.predict(self._features(candidates))
            worth = worth * normal_cdf(-ratios / spreads)
        return worth

    def _heuristic_points(self) -> Iterator[Point]:
        """Yields the changes that most often help, for the models that take the time. Each builds on the leader."""
        space, leader = self._space, self._leaders()[0]
        if not self.finalists():
            yield self._smallest_point()
        for model in sorted(self._weights, key=lambda model: -self._weights[model]):
            if self._weights[model] < _GUESSED_FROM_WEIGHT:
                break
            now = space.values_for(space.default, model)
            wide = max(min(space.cpus, 2 * now.get(INSTANCES, 1), 8), 2)
            batched = {BATCH: _FIRST_BATCH} if now.get(BATCH, _FIRST_BATCH) < _FIRST_BATCH else {}
            paddings = (OFF, TO_LONGEST, TO_POWERS) if PADDING in now else ()
            for wanted in (
                batched,
                *({PADDING: each, **(batched if now[PADDING] == OFF else {})} for each in paddings),
                {INSTANCES: wide, THREADS: space.cpus // wide},
                {INSTANCES: 1, THREADS: space.cpus},
            ):
                point = space.with_values(leader, model, wanted)
                if not any(space.with_values(each, model, wanted) == each for each in self._history):
                    yield point
        # The light steps of a pipeline gain too little to show one by one.
        light = [model for model, weight in self._weights.items() if weight < _GUESSED_FROM_WEIGHT]
        unbatched = [model for model in light if space.values_for(space.default, model).get(BATCH) == 1]
        for point in [point for point in self._leaders()[:2] if len(self._history) < _GUESSED_UNTIL]:
            for model in unbatched:
                point = space.with_values(point, model, {BATCH: _FIRST_BATCH})
            yield point

    def _simplified_leader(self) -> Point:
        """Returns the leader, without the changes that seem to do nothing for it."""
        point, default = self._leaders()[0], self._space.default
        while True:
            plainer = [self._space.normalize((*point[:i], value, *point[i + 1 :])) for i, value in enumerate(default)]
            choices = [point, *(each for each in plainer if each != point)]
            if (best := choices[int(self._predict_scores(choices)[0].argmax())]) == point:
                return point
            point = best

    def _smallest_point(self) -> Point:
        """Returns the default config with the fewest instances and the shortest queue delay."""
        pairs = zip(self._space.knobs, self._space.default, strict=True)
        return tuple(knob.values[0] if knob.name in (INSTANCES, DELAY) else value for knob, value in pairs)

    def _fallback_points(self) -> Iterator[Point]:
        """Yields ever smaller configs, for when none has run at all."""
        point = self._smallest_point()
        yield point
        for size in (8, 1):
            for model in self._weights:
                current = self._space.values_for(point, model).get(BATCH, 1)
                point = self._space.with_values(point, model, {BATCH: min(size, current)})
            yield point

    def _failure_regions(self) -> list[dict[tuple[int, int], int]]:
        """Returns the moves that seem to make configs fail.

        Each region maps a knob's index and a direction to a value. A config that goes as far in all of them is taken to
        fail too.
        """
        points, found = [point for point, _ in self._ran], []
        for failed in self._failed:
            nearest = points[int(np.abs(self._features(points) - self._features([failed])).sum(axis=1).argmin())]
            moves = {(i, 1 if to > nearest[i] else -1): to for i, to in enumerate(failed) if to != nearest[i]}
            unproven = {
                (i, sign): value
                for (i, sign), value in moves.items()
                if all(sign * (value - point[i]) > 0 for point in points)
            }
            found.append((unproven or moves, unproven))
        # What two failures have in common, and no config that ran has had, is enough by itself.
        common = [
            {move: max(one[move], other[move], key=lambda value: move[1] * value) for move in one.keys() & other.keys()}
            for (_, one), (_, other) in itertools.combinations(found, 2)
        ]
        return [each for each in (*(moves for moves, _ in found), *common) if each]

    def _candidates(self) -> list[Point]:
        """Returns the configs one knob from any leader, or two from the first: instances and threads pay together."""
        leaders = self._leaders()
        near = [point for leader in leaders for point in (leader, *self._space.neighbours(leader))]
        further = [  # two different knobs, since to move one twice would get round the limit on its step
            second
            for first in self._space.neighbours(leaders[0])
            for second in self._space.neighbours(first)
            if sum(ours != theirs for ours, theirs in zip(second, leaders[0], strict=True)) == 2
        ]
        further = further[:: 1 + len(further) // _MOST_CANDIDATES]
        return list(dict.fromkeys([*near, *further]))
