"""Advice rules for requests that fail for want of a parameter. They hold even if no request has succeeded."""

from collections.abc import Iterator

from despina.core.errors import counted, listing
from despina.core.parameters import BRANCHING, SPLIT_BATCHES
from despina.engine.explain.case import Advice, AdviceCase, parameter_pbtxt
from despina.repository.config.proposals import can_have


def advise_splitting(case: AdviceCase) -> Iterator[Advice]:
    """Advises split_batches where requests were refused for having more rows than max_batch_size."""
    refused = case.window.sums["oversized"]
    if not (refused and can_have(case.config, SPLIT_BATCHES)) or _has_sequence_steps(case):
        return
    why = (
        f"{counted(refused, 'request')} had more rows than the max_batch_size of {case.config.max_batch_size}, and "
        f"failed. The latest had {case.oversized_rows}. With this parameter, such a request runs in parts, whose "
        "outputs are joined. Each output needs one row for each input row, and no row may depend on the others."
    )
    config = [(case.name, parameter_pbtxt(SPLIT_BATCHES, "true"))]
    yield Advice("splitting", "Split the requests that have too many rows", why, 0.0, config, refused)


def advise_branching(case: AdviceCase) -> Iterator[Advice]:
    """Advises branching where an ensemble's requests failed at steps that it would have skipped."""
    steps = case.window.family("unskipped")
    if not (failed := sum(steps.values())):
        return
    why = (
        f"{counted(failed, 'request')} failed since {listing(steps)} lacked an input, or got zero rows. If that is "
        "meant, as for an early exit or when nothing was found, this parameter skips the step and those that need it. "
        "Their outputs are then absent, or have zero rows."
    )
    config = [(case.name, parameter_pbtxt(BRANCHING, "true"))]
    yield Advice("branching", "Skip the steps that have nothing to work on", why, 0.0, config, failed)


def _has_sequence_steps(case: AdviceCase) -> bool:
    steps = filter(None, map(case.callee, case.config.step_models))
    return any(step.config.has_sequences or _has_sequence_steps(step) for step in steps)
