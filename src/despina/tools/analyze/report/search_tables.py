"""What the search covered: how each config stands to the recommendation, and which values of each setting ran."""

from dataclasses import dataclass

from despina.core.errors import counted
from despina.tools.analyze.conclusion import Conclusion
from despina.tools.analyze.records import AnalysisResults, Changes, ConfigTrial, TrialMeasurement
from despina.tools.analyze.report import wording
from despina.tools.analyze.search.paired_comparison import LEAST_ROUNDS, comparison_for
from despina.tools.analyze.search.space import Knob, SearchSpace

_RECOMMENDED, _COMPARED, _SEARCHED, _BEYOND_LIMITS, _FAILED = range(5)


@dataclass(frozen=True)
class RankedConfig:
    """One config that was tried, with the firmest figures that there are of it."""

    changes: Changes
    group: int  # figures compare only within a group, since turns and trials ran at different times
    verdict: str
    measurement: TrialMeasurement | None  # None if it failed
    evidence: str  # such as "6 turns" or "2 trials"


def rank_configs(results: AnalysisResults, conclusion: Conclusion) -> list[RankedConfig]:
    """Returns every config that was tried: the recommended one, those that took turns, and then the others."""
    tried = {repr(trial.changes): trial.changes for trial in results.trials_for("search")}
    configs = [_rank_config(changes, results, conclusion) for changes in tried.values()]
    return sorted(configs, key=lambda each: (each.group, -each.measurement.throughput if each.measurement else 0))


def tried_values(results: AnalysisResults, space: SearchSpace) -> dict[Knob, list[int]]:
    """Returns, for each knob, the values other than its default that some trial had."""
    points = [space.to_point(trial.changes) for trial in results.trials_for("search")]
    return {knob: sorted({each[index] for each in points} - {knob.default}) for index, knob in enumerate(space.knobs)}


def _rank_config(changes: Changes, results: AnalysisResults, conclusion: Conclusion) -> RankedConfig:
    limits, trials = results.limits, results.trials_of(changes)
    evidence = counted(len(trials), "trial")
    is_recommended = conclusion.recommended is not None and changes == conclusion.changes
    if not is_recommended and (failure := next((trial.failure for trial in trials if trial.failure), None)):
        return RankedConfig(changes, _FAILED, wording.FAILURES[failure.kind], None, evidence)

    paired = comparison_for(changes, results) if changes else conclusion.comparison
    side = paired and (paired.rival if changes else paired.default)
    if side and side.typical and len(side.turns) >= LEAST_ROUNDS and (changes or side.typical == conclusion.default):
        group, best, evidence = _COMPARED, side.typical, counted(len(side.turns), "turn")
    else:
        group, best = _SEARCHED, limits.best_of(ConfigTrial.typical_by_load(trials))

    if is_recommended:
        return RankedConfig(changes, _RECOMMENDED, "recommended", best, evidence)
    if limits.worst_ratio(best) > 1:
        return RankedConfig(changes, _BEYOND_LIMITS, "beyond the limits", best, evidence)
    if not changes:
        return RankedConfig(changes, group, "the baseline", best, evidence)
    verdict = f"{paired.verdict}: {paired.gain.span}" if paired and paired.gain else "not confirmed in turns"
    return RankedConfig(changes, group, verdict, best, evidence)
