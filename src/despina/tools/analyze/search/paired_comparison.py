"""Whether a config really beats the default. They take turns, so that a drift of the machine affects both alike.

The search's own figures play no part here: the best of many noisy figures is most often a lucky one.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from despina.tools.analyze.records import AnalysisResults, Changes, ConfigTrial, Limits, TrialFailure, TrialMeasurement

LEAST_ROUNDS, MOST_ROUNDS = 3, 12
LEAST_GAIN = 0.03
NOTABLE_GAIN = 0.1  # a comparison that can neither confirm nor rule out this much is inconclusive

# Student's t at 97.5% and at 99.95%, from 2 degrees of freedom on.
_T = (4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201)
_STRICT_T = (31.599, 12.924, 8.610, 6.869, 5.959, 5.408, 5.041, 4.781, 4.587, 4.437)


@dataclass(frozen=True)
class ComparisonSide:
    """One config's turns in a comparison, at the load that suited it best."""

    turns: list[TrialMeasurement]
    typical: TrialMeasurement | None  # None if it has not run
    failure: TrialFailure | None
    is_within_limits: bool


@dataclass(frozen=True)
class Gain:
    """A relative gain in throughput, where 0.1 is a tenth more, with its 95% confidence interval."""

    estimate: float
    low: float
    high: float

    @property
    def span(self) -> str:
        return f"{self.low:+,.0%} to {self.high:+,.0%}"

    def __str__(self) -> str:
        return f"{self.estimate:+,.0%}, with a 95% confidence interval from {self.span}"


@dataclass(frozen=True)
class PairedComparison:
    """The alternating measurements of the default config and a rival. A round is one turn of each."""

    changes: Changes
    default: ComparisonSide
    rival: ComparisonSide

    @property
    def rounds(self) -> int:
        return min(len(self.default.turns), len(self.rival.turns))

    @property
    def gain(self) -> Gain | None:
        return self._gain_with_interval(_T)

    @property
    def is_gain_confirmed(self) -> bool:
        """Whether the rival keeps to the limits, and its gain is both significant and worth a change."""
        gain = self.gain
        return bool(gain and self.rival.is_within_limits and gain.low > 0 and gain.estimate >= LEAST_GAIN)

    @property
    def is_inconclusive(self) -> bool:
        """Whether the turns are too few or too noisy to either confirm a gain or rule out a notable one."""
        gain = self.gain
        return bool(gain and self.rival.is_within_limits and gain.high >= NOTABLE_GAIN and not self.is_gain_confirmed)

    @property
    def verdict(self) -> str:
        """What the turns show of the rival, in a few words. --json has them too."""
        if not self.rival.is_within_limits:
            return "ruled out"
        if not self.gain or self.is_inconclusive:
            return "inconclusive"
        if self.is_gain_confirmed:
            return "faster"
        return "slower" if self.gain.high < 0 else "about the same"

    @property
    def is_over(self) -> bool:
        """Whether to stop. An early win needs far more evidence, or repeated looks would prove anything in time."""
        if self.rival.failure or self.default.failure:
            return bool(self.rival.failure) or len(self.rival.turns) >= LEAST_ROUNDS
        if not (strict := self._gain_with_interval(_STRICT_T)) or len(self.default.turns) != len(self.rival.turns):
            return False
        is_lost = not self.rival.is_within_limits or (strict.estimate < 0 and not self.is_inconclusive)
        return is_lost or strict.low > LEAST_GAIN or self.rounds >= MOST_ROUNDS

    @property
    def is_rivals_turn(self) -> bool:
        """Whether the rival runs next. The order is A B B A, so that a steady drift favours neither."""
        ours, theirs = len(self.rival.turns), len(self.default.turns)
        return bool(self.default.failure) or ours < theirs or (ours == theirs and ours % 2 == 0)

    def _gain_with_interval(self, t: Sequence[float]) -> Gain | None:
        """Estimates the gain from the rounds' log ratios, with a margin by Student's `t`. None if too few."""
        if self.rounds < LEAST_ROUNDS:
            return None
        pairs = zip(self.default.turns, self.rival.turns, strict=False)
        logs = [math.log(rival.throughput / default.throughput) for default, rival in pairs]
        mean = statistics.fmean(logs)
        margin = t[min(len(logs), MOST_ROUNDS) - LEAST_ROUNDS] * statistics.stdev(logs) / math.sqrt(len(logs))
        return Gain(math.expm1(mean), math.expm1(mean - margin), math.expm1(min(mean + margin, 100)))


def comparison_for(changes: Changes, results: AnalysisResults) -> PairedComparison:
    """Builds the comparison of the rival `changes` with the default, from all trials of a run."""
    turns = [trial for trial in results.trials_for("confirm") if trial.rival == changes]
    default, rival = ([turn for turn in turns if bool(turn.changes) == is_rival] for is_rival in (False, True))
    default += [trial for trial in results.trials_of({}) if trial.failure]
    return PairedComparison(changes, _build_side(default, results.limits), _build_side(rival, results.limits))


def all_comparisons(results: AnalysisResults) -> list[PairedComparison]:
    rivals = {repr(trial.rival): trial.rival for trial in results.trials_for("confirm")}
    return [comparison_for(rival, results) for rival in rivals.values()]


def _build_side(turns: Sequence[ConfigTrial], limits: Limits) -> ComparisonSide:
    failure = next((turn.failure for turn in turns if turn.failure), None)
    ran = [turn for turn in turns if not turn.failure]
    if not (typicals := ConfigTrial.typical_by_load(ran)):
        return ComparisonSide([], None, failure, False)
    within = [each for each in typicals if limits.worst_ratio(each) <= 1]
    best = max(within, key=lambda each: each.throughput) if within else limits.best_of(typicals)
    at_best = [each for turn in ran for each in turn.measurements if each.load == best.load]
    return ComparisonSide(at_best, best, failure, bool(within) and not failure)
