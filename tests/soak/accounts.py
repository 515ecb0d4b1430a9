"""The server's own counts and its log, held against what the clients saw."""

import collections
import re
from typing import NamedTuple

from tests.soak.ledger import GIVEN_UP, KILLED, REFUSED, RIGHT
from tests.soak.models import GROUP, MODELS, reach

_IDLE_GAUGES = ("nv_inference_pending_request_count", "despina_pending_bytes", "despina_held_requests")
_SIGNS_OF_A_BUG = "Traceback|cannot handle a|cannot send a response|Exception in|Exception ignored|never retrieved"


class Counts(NamedTuple):
    successes: int = 0
    failures: int = 0


def samples(page, metric):
    """A metric's values by model, summed over its other labels. The server's own is under ""."""
    values = collections.Counter()
    for labels, value in re.findall(rf"^{metric}({{.*}})? (\S+)$", page, re.MULTILINE):
        values[model[1] if (model := re.search(r'model="(\w+)"', labels)) else ""] += float(value)
    return values


def counted(page):
    successes, failures = (samples(page, f"nv_inference_request_{word}") for word in ("success", "failure"))
    return {name: Counts(int(successes[name]), int(failures[name])) for name in MODELS}


def miscounts(before, after, seen):
    """`seen` has the outcomes of each model's requests between two counts. With no fault, they must match exactly."""
    for name in MODELS:
        successes, failures = (new - old for old, new in zip(before[name], after[name], strict=True))
        own = seen[name]
        callers = [caller for caller in MODELS for reached in reach(caller) if reached == name]
        every = sum((seen[caller] for caller in callers), collections.Counter())
        least = every[RIGHT]
        if name == GROUP[1] and every[KILLED] + every[GIVEN_UP]:
            least = 0  # direct calls are reported several at a time, and a kill loses those that were not
        # A caller's request may have failed before it came this far, or after.
        most = every[RIGHT] + every[GIVEN_UP] + every[KILLED] - own[KILLED]
        if not least <= successes <= most:
            yield f"'{name}' counts {successes} successes, where its clients saw {least} to {most}"
        least, most = own[REFUSED] + own[KILLED], every.total() - successes
        if not least <= failures <= most:
            yield f"'{name}' counts {failures} failures, where its clients saw {least} to {most}"


def leftovers(page, kills):
    """Yields what the metrics page of a server at rest should not show."""
    for gauge in _IDLE_GAUGES:
        if not (values := samples(page, gauge)):
            yield f"there is no {gauge}"
        yield from (f"{gauge} is {value:g} at rest ({name or 'server'})" for name, value in values.items() if value)
    for name, restarts in samples(page, "despina_worker_restarts_total").items():
        if restarts > (count := sum(name in kill.models for kill in kills)):
            yield f"'{name}' has had {restarts:g} restarts for {count} kills"


def signs_of_bugs(log):
    found = collections.Counter(re.findall(f"(?:{_SIGNS_OF_A_BUG}).*", log))
    return [f"the log has, {count} time(s): {text}" for text, count in found.items()]
