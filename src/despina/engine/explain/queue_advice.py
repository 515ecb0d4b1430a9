"""Advice rules for the time that requests spend in the queue. Each yields its advice only if it applies."""

import math
from collections.abc import Iterator, Sequence

from despina.core.config import InstanceGroup
from despina.core.durations import format_duration
from despina.core.errors import counted
from despina.core.parameters import MAX_QUEUE_SECONDS, PAD_BATCH_TO
from despina.engine.explain.case import (
    BUSY,
    LIKELY,
    MOST,
    UNSURE,
    Advice,
    AdviceCase,
    Needs,
    instance_group_pbtxt,
    parameter_pbtxt,
    power_of_two,
)
from despina.repository.config.proposals import padded_batch_sizes
from despina.scheduling.dynamic_batching.close_reasons import DELAY, FULL, PREFERRED_SIZE
from despina.scheduling.sequence_batching.policy import SequencePolicy

_NEARLY_ALL = 0.8
_MOST_GROWTH = 4  # in one step; then it is time to measure again
_LARGEST_FIRST_BATCH = 64


def advise_dynamic_batching(case: AdviceCase) -> Iterator[Advice]:
    """Advises dynamic batching where requests queue up and run one at a time."""
    window, limit = case.window, case.config.max_batch_size
    if not case.backlog or case.batching is not None or case.config.has_sequences or window.full_parts_share >= MOST:
        return
    waiting = case.requests_per_slot
    size = power_of_two(min(max(waiting, 2), _LARGEST_FIRST_BATCH) * max(window.rows_per_batch, 1))
    lines = _max_batch_size_lines(case, size) * (limit < 2 * window.rows_per_batch) + ["dynamic_batching { }"]
    why = f"{case.describe_backlog()} They run {'one at a time' if case.slots == case.instances else 'one to a batch'}"
    each = waiting * case.config.max_concurrent_batches
    why += "." if case.refused_share else f", though about {each:.0f} wait for each instance."
    if case.may_loop_over_requests:
        why += " It helps only if `execute` computes its requests together, as `execute_stacked` does."
    title = "Turn on dynamic batching"
    if not limit and all(tensor.dims[:1] == (-1,) for tensor in (*case.config.input, *case.config.output)):
        title += ", which limits its clients' shapes"
        why += f" A request whose first dimension is over {size}, or differs between its inputs, is then refused."
        lines.append("# and take the first -1 out of each `dims`, if that is the batch dimension")
    elif not limit:
        title += ", which changes its clients' shapes"
        why += " Every input and output gains a batch dimension before its `dims`, so the model and all its clients "
        why += "have to change: requests in today's shapes are refused."
    yield _batching_advice(case, "batching", title, why, case.backlog, "\n".join(lines))


def advise_larger_batches(case: AdviceCase) -> Iterator[Advice]:
    """Advises larger batches where requests queue up, and most batches are full or stop at a preferred size."""
    if not case.backlog:
        return
    closed_by, limit = case.window.closed_by if case.batching is not None else {}, case.config.max_batch_size
    if (full := max(closed_by.get(FULL, 0), case.window.full_parts_share)) >= MOST:
        if not (lines := "\n".join(_max_batch_size_lines(case, 2 * limit))):
            return
        why = f"{case.describe_backlog()} {full:.0%} of the batches were full. "
        why += "It helps if twice the batch takes less than twice the time, and fits in memory."
        if case.batching is not None and case.batching.preferred_batch_size not in ((), (limit,)):
            lines += "\n# and take preferred_batch_size out of dynamic_batching"
        yield _batching_advice(case, "batch_size", "Allow larger batches", why, case.backlog / 2, lines)
    elif closed_by.get(PREFERRED_SIZE, 0) >= MOST:
        why = f"{case.describe_backlog()} {closed_by[PREFERRED_SIZE]:.0%} of the batches stopped at a preferred size."
        lines = f"dynamic_batching {{ preferred_batch_size: [{limit}] }}"
        yield _batching_advice(case, "preferred_size", f"Let batches grow to {limit}", why, case.backlog / 2, lines)


def advise_no_queue_delay(case: AdviceCase) -> Iterator[Advice]:
    """Advises removing a queue delay that forms no batches, or keeps idle instances waiting."""
    window = case.window
    if not case.queue_delay or case.backlog or window.closed_by.get(DELAY, 0) < _NEARLY_ALL:
        return
    # A delay that forms batches is worth its time, unless the instances could take each request by itself.
    is_in_vain = window.requests_per_batch < 1.2
    if not (is_in_vain or case.busy_share * window.requests_per_batch < 0.5):
        return
    why = f"{window.closed_by[DELAY]:.0%} of the batches waited out the delay of {format_duration(case.queue_delay)}"
    why += f", and held {window.requests_per_batch:.1f} requests on average. "
    why += f"The instances were busy {case.busy_share:.0%} of the time. With no delay, batches still form under load."
    title = "Remove the queue delay: it " + ("gathers no batch" if is_in_vain else "keeps idle instances waiting")
    lines = "{ max_queue_delay_microseconds: 0 }"
    strategy = case.sequence_strategy
    lines = f"sequence_batching {{ {strategy} {lines} }}" if strategy else f"dynamic_batching {lines}"
    yield Advice("delay", title, why, min(window.queue, case.queue_delay), [(case.name, lines)])


def advise_more_instances(case: AdviceCase) -> Iterator[Advice]:
    """Advises more instances where all are busy and requests queue up, or more machines if no core is spare."""
    window = case.window
    callees = filter(None, (case.callee(each.model) for each in window.calls if each.share > 0.25))
    if not case.backlog or case.busy_share < BUSY or any(callee.backlog for callee in callees):
        return  # they wait for something else: a rate limit, their own sequence, or another model
    growth, likelihood = min(case.requests_per_slot, _MOST_GROWTH), UNSURE
    why = f"{case.describe_backlog()} The instances were busy {case.busy_share:.0%} of the time"
    if case.is_on_gpu:
        growth, why = 2, f"{why}. It helps if they leave the GPU idle in between, and each takes its memory."
    elif not window.sums["cpu_span_ns"]:
        growth, why = 2, f"{why}. It helps if the machine has cores to spare."
    else:
        own = window.mean_cpu("ran") + window.mean_cpu("waited") * (window.mean_cpu("ran") > 0.1)
        spare = case.cores - window.mean_cpu("demand") - window.loop_share
        growth, likelihood = min(growth, 1 + max(spare, 0) / max(own, 1e-3)), LIKELY
        why += f", and used {window.mean_cpu('ran'):.1f} of the {case.cores} cores."
    groups = case.config.instance_group
    grown = _scale_counts(groups, growth)
    if (after := _active_instance_count(grown)) > (before := _active_instance_count(groups)):
        title, at_stake = f"Run {after} instances, not {before}", case.backlog * (1 - before / after)
        yield Advice(
            "instances", title, why, at_stake, [(case.name, instance_group_pbtxt(grown))], likelihood=likelihood
        )
        return
    why += " The rest are taken, so more instances would not help."
    config = []
    if not case.refused_share:
        why += " Meanwhile, a limit refuses what would wait long."
        seconds = max(case.queue_delay + 4 * window.service, 0.1)
        config = [(case.name, parameter_pbtxt(MAX_QUEUE_SECONDS, f"{seconds:.2g}"))]
    yield Advice("capacity", "Add cores or replicas", why, case.backlog / 3, config, needs="hardware")


def advise_more_sequence_slots(case: AdviceCase) -> Iterator[Advice]:
    """Advises more slots where sequences wait for one while the instances are not busy."""
    slotless, rows = case.window.sums["slotless"], case.config.max_batch_size
    if not (slotless and case.backlog) or case.busy_share >= BUSY:
        return
    each = SequencePolicy.from_config(case.config).slots
    why = (
        f"{counted(slotless, 'request')} found no free slot for their sequence, while the instances were busy "
        f"{case.busy_share:.0%} of the time. Each instance holds {counted(each, 'sequence')}, and one keeps its slot "
        "until a request ends it or max_sequence_idle_microseconds have passed."
    )
    if case.sequence_strategy == "oldest":
        lines = f"sequence_batching {{ oldest {{ max_candidate_sequences: {_MOST_GROWTH * each} }} }}"
    elif rows:
        lines = f"max_batch_size: {_MOST_GROWTH * each}"
    else:
        lines = instance_group_pbtxt(_scale_counts(case.config.instance_group, 2))
    yield Advice("slots", "Make room for more sequences", why, case.backlog, [(case.name, lines)])


def _batching_advice(case: AdviceCase, kind: str, title: str, why: str, at_stake: float, lines: str) -> Advice:
    """Returns advice for larger batches, which can save only the part of a batch's time that is fixed."""
    if (fixed := case.fixed_share) is not None:
        why += f" Going by batches of other sizes, {1 - fixed:.0%} of a batch's time grows with its rows."
        at_stake *= fixed
    needs: Needs = "config" if case.config.max_batch_size else "clients"
    return Advice(kind, title, why, at_stake, [(case.name, lines)], needs=needs, likelihood=case.batching_likelihood)


def _scale_counts(groups: Sequence[InstanceGroup], factor: float) -> list[InstanceGroup]:
    return [each if each.passive else each._replace(count=math.floor(each.count * factor + 0.25)) for each in groups]


def _active_instance_count(groups: Sequence[InstanceGroup]) -> int:
    return sum(each.count * max(len(each.gpus), 1) for each in groups if not each.passive)


def _max_batch_size_lines(case: AdviceCase, size: int) -> list[str]:
    """Returns the lines that set max_batch_size, or none if the model's file fixes the size of a batch."""
    if case.config.max_batch_size and any(
        each.shape and not each.can_batch for each in case.graph.get("input", {}).values()
    ):
        return []
    padded = padded_batch_sizes(case.config, size)
    return [f"max_batch_size: {size}", *[parameter_pbtxt(PAD_BATCH_TO, padded)] * bool(padded)]
