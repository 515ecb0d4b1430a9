"""What the trials add up to: the config to use, and what can honestly be claimed for it."""

from dataclasses import dataclass
from typing import Literal

from despina.tools.analyze.records import AnalysisResults, Changes, ConfigTrial, Limits, TrialFailure, TrialMeasurement
from despina.tools.analyze.report import wording
from despina.tools.analyze.search.optimizer import ConfigOptimizer
from despina.tools.analyze.search.paired_comparison import (
    LEAST_GAIN,
    LEAST_ROUNDS,
    NOTABLE_GAIN,
    PairedComparison,
    all_comparisons,
)
from despina.tools.analyze.search.space import SearchSpace

OutcomeKind = Literal["gain", "meets_limits", "no_gain", "unconfirmed", "nothing_fits"]

_MORE_TIME = "Run the command again with a larger --time-budget, and it goes on from here."
LESS_NOISE = "For firmer figures, stop other work on the machine, and run again with --fresh and a longer --window."


@dataclass(frozen=True)
class Conclusion:
    """The recommendation, the measurements behind it, and the two sentences that tell it to the user."""

    outcome: OutcomeKind
    changes: Changes  # of the recommended config
    default: TrialMeasurement | None  # None if it does not run
    recommended: TrialMeasurement | None  # None if there is nothing to recommend
    comparison: PairedComparison | None  # the one that decided
    headline: str
    reason: str


def conclude(results: AnalysisResults, space: SearchSpace) -> Conclusion:
    """Decides from the trials so far which config to recommend. Only a paired comparison can displace the default."""
    limits = results.limits
    compared = [paired for paired in all_comparisons(results) if len(paired.rival.turns) >= LEAST_ROUNDS]
    failure = next((trial.failure for trial in results.trials_of({}) if trial.failure), None)
    typicals = ConfigTrial.typical_by_load(results.trials_of({}))
    default = limits.best_of(typicals) if typicals and not failure else None
    default_fits = default is not None and limits.worst_ratio(default) <= 1

    if default_fits:  # then a rival's own turns say nothing without the default's
        compared = [paired for paired in compared if paired.gain or paired.is_over]
        if won := [paired for paired in compared if paired.is_gain_confirmed]:
            return _conclude_gain(max(won, key=lambda paired: paired.gain.low if paired.gain else 0))
    elif within := [paired for paired in compared if paired.rival.is_within_limits]:
        paired = max(within, key=lambda paired: paired.rival.typical.throughput if paired.rival.typical else 0)
        headline = "This config works within the limits, and the default does not."
        turns = f"This one kept to the limits over {len(paired.rival.turns)} further measurements."
        reason = f"{_default_fault(limits, default, failure)} {turns}"
        return Conclusion("meets_limits", paired.changes, default, paired.rival.typical, paired, headline, reason)

    def unconfirmed(reason: str) -> Conclusion:
        kept = default if default_fits else None
        headline = "No gain is confirmed yet: keep the default config." if kept else "No config is confirmed yet."
        return Conclusion("unconfirmed", {}, default, kept, None, headline, f"{reason} {_MORE_TIME}")

    untested = None if compared else next(map(space.to_changes, ConfigOptimizer(space, results).finalists()), None)
    if untested and not any(trial.failure for trial in results.trials_of(untested)):
        favourite = wording.config(untested)
        return unconfirmed(f"The search favoured {favourite}, but the time ran out before that could be confirmed.")
    is_only_default = not compared and space.knobs and len(results.trials_for("search")) == 1
    if not (default and default_fits):
        headline = f"No config that was tried works{' within the limits' * (limits != Limits())}."
        fault = _default_fault(limits, default, failure)
        is_cut_short = default and is_only_default
        reason = f"{fault} No other was tried. {_MORE_TIME}" if is_cut_short else _nothing_fits_reason(results, fault)
        return Conclusion("nothing_fits", {}, default, None, None, headline, reason)
    if is_only_default:
        return unconfirmed("Only the default config was measured.")
    return _conclude_default(results, space, default, compared)


def _conclude_default(
    results: AnalysisResults, space: SearchSpace, default: TrialMeasurement, compared: list[PairedComparison]
) -> Conclusion:
    """Keeps the default, and says whether the others were shown to be no better, or only not shown to be better."""
    closest = max(
        compared, key=lambda each: (each.is_inconclusive, each.gain.estimate if each.gain else -1), default=None
    )
    if closest and closest.default.typical and closest.default.is_within_limits:
        default = closest.default.typical  # which alone compares with the rival's figures

    def keep(outcome: OutcomeKind, headline: str, *sentences: str) -> Conclusion:
        return Conclusion(outcome, {}, default, default, closest, headline, " ".join(filter(None, sentences)))

    inconclusive = "The result is inconclusive: keep the default config for now."
    if closest and closest.is_inconclusive:
        measured = f"In {closest.rounds} turns with the default, {wording.config(closest.changes)} gave {closest.gain}."
        noise = "The measurements are too noisy to tell which is faster."
        return keep("unconfirmed", inconclusive, measured, noise, "" if closest.is_over else _MORE_TIME, LESS_NOISE)
    reason = _no_gain_reason(closest, space)
    if closest and not closest.is_over and closest.gain and closest.gain.estimate >= LEAST_GAIN:
        return keep("unconfirmed", "No gain is confirmed yet: keep the default config.", reason, _MORE_TIME)
    if lead := _describe_untested_lead(results, compared):
        return keep("unconfirmed", inconclusive, reason if closest else "", lead, _MORE_TIME, LESS_NOISE)
    return keep("no_gain", "Keep the default config.", reason)


def _describe_untested_lead(results: AnalysisResults, compared: list[PairedComparison]) -> str:
    """Returns a sentence on the config that looked notably faster in the search but took no turns, or ""."""
    limits, decided = results.limits, [{}, *(paired.changes for paired in compared)]

    def throughput(changes: Changes) -> float:
        """Returns the config's throughput over all its trials, or 0 if it failed or broke a limit."""
        trials = results.trials_of(changes)
        if any(trial.failure for trial in trials):
            return 0.0
        best = limits.best_of(ConfigTrial.typical_by_load(trials))
        return best.throughput if limits.worst_ratio(best) <= 1 else 0.0

    others = (trial.changes for trial in results.trials_for("search") if trial.changes not in decided)
    fastest = max(others, key=throughput, default={})
    if (lead := throughput(fastest) / throughput({}) - 1) < NOTABLE_GAIN:
        return ""
    looked = f"In the search, {wording.config(fastest)} looked {lead:.0%} faster than the default"
    return f"{looked}, but that may be noise, and it has not been confirmed in turns."


def _conclude_gain(paired: PairedComparison) -> Conclusion:
    gain = paired.gain
    assert gain
    amount = f"{1 + gain.estimate:.1f} times the" if gain.estimate >= 1 else f"{gain.estimate:.0%} more"
    headline = f"The recommended config gives {amount} throughput {'of' if gain.estimate >= 1 else 'than'} the default."
    reason = f"That held when the two took {paired.rounds} turns each, apart from the search: {gain}."
    return Conclusion("gain", paired.changes, paired.default.typical, paired.rival.typical, paired, headline, reason)


def _no_gain_reason(paired: PairedComparison | None, space: SearchSpace) -> str:
    if not space.knobs:
        return "These models have no setting that the search can vary."
    if not (paired and paired.gain):
        return "No other config that was tried, and that works, did better by enough to be worth a change."
    subject = f"The search favoured {wording.config(paired.changes)}, but in {paired.rounds} turns with the default"
    if not paired.rival.is_within_limits:
        failure = paired.rival.failure
        return f"{subject} it {wording.FAILURES[failure.kind] if failure else 'broke a limit'}."
    if paired.gain.low > 0:
        return f"{subject} its gain was too small to be worth a change: {paired.gain}."
    return f"{subject} {'it was slower' if paired.gain.high < 0 else 'no gain held'}: {paired.gain}."


def _default_fault(limits: Limits, default: TrialMeasurement | None, failure: TrialFailure | None) -> str:
    """Says why the default config is not usable."""
    if default is None:
        return f"The default config {wording.FAILURES[failure.kind] if failure else 'was not measured'}."
    return f"The default config breaks a limit, with {wording.format_breaches(limits, default)}."


def _nothing_fits_reason(results: AnalysisResults, fault: str) -> str:
    """Adds to the default config's `fault` which config came nearest to the limits."""
    limits = results.limits
    ran = [(each, trial) for trial in results.trials_for("search") if not trial.failure for each in trial.measurements]
    beyond = [(each, trial) for each, trial in ran if limits.worst_ratio(each) > 1]
    if not beyond:
        return fault
    nearest, trial = min(beyond, key=lambda pair: limits.worst_ratio(pair[0]))
    if not trial.changes:
        return f"{fault} No other came nearer. Raise the limit."
    breach = wording.format_breaches(limits, nearest)
    return f"{fault} The nearest was {wording.config(trial.changes)}, with {breach}. Raise the limit."
