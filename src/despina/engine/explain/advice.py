"""Which advice is worth giving, and in what order."""

from despina.engine.explain import queue_advice, work_advice
from despina.engine.explain.case import Advice, Case

FEWEST_REQUESTS = 10
_LEAST_SHARE = 0.15  # of a request's time
_LEAST_SECONDS = 0.0002

_QUEUE_RULES = (
    queue_advice.batching,
    queue_advice.shapes,
    queue_advice.delay,
    queue_advice.batch_size,
    queue_advice.instances,
    queue_advice.slots,
)
_WORK_RULES = (
    work_advice.stuck,
    work_advice.worker_group,
    work_advice.serial_calls,
    work_advice.threads,
    work_advice.transfer,
    work_advice.event_loop,
)


def advise(case: Case) -> list[Advice]:
    """What could save the most comes first."""
    if case.window.requests < FEWEST_REQUESTS:
        return []
    least = max(_LEAST_SHARE * case.window.latency, _LEAST_SECONDS)
    # Where requests are refused, more is at stake than the time of the others.
    found = [each for rule in _QUEUE_RULES for each in rule(case) if each.at_stake >= least or case.refused_share]
    found += [each for rule in _WORK_RULES for each in rule(case) if each.at_stake >= least]
    if any(advice.kind == "threads" for advice in found):  # the cores only seem to be taken
        found = [advice for advice in found if advice.kind not in ("instances", "capacity")]
    return sorted(found, key=lambda advice: -advice.at_stake)
