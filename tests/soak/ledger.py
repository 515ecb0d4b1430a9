"""Every request and every fault of a run, and the judgement of each ending."""

import collections
import itertools
import math
import re
import threading
import time
from dataclasses import dataclass, field

import numpy as np

from tests.soak.models import reach

PATIENCE_SECONDS = 60  # past this, it is a hang
RIGHT, REFUSED, KILLED, GIVEN_UP, WRONG = OUTCOMES = ("right", "refused", "killed", "given up", "wrong")

_BY_A_KILL = "was killed by SIGKILL|is still restarting"
# The model that remembered why the sequence ended may have been replaced since.
_BY_A_KILL_IN_A_SEQUENCE = _BY_A_KILL + "|must specify the START flag"


@dataclass
class Request:
    kind: str
    model: str
    x: np.ndarray
    expected: list  # its responses
    parameters: dict = field(default_factory=dict)
    refusal: str = ""  # the error that it must get
    excuse: str = ""  # a pattern for the errors that its own client has provoked
    alternatives: tuple = ()  # to `expected`, where the client cannot know how far a sequence got
    since: float = field(default_factory=time.monotonic)  # a step's is that of its sequence
    id: str = ""


@dataclass
class Ending:
    responses: list = field(default_factory=list)
    error: str | None = None
    given_up: bool = False  # by the client


@dataclass
class Kill:
    models: frozenset
    at: float = field(default_factory=time.monotonic)
    until: float = math.inf  # when they served again


class Ledger:
    def __init__(self):
        self.by_kind = collections.defaultdict(collections.Counter)
        self.by_model = collections.defaultdict(collections.Counter)
        self.faults = collections.Counter()
        self.kills = []
        self.violations = []
        self._open = {}
        self._numbers = itertools.count(1)
        self._lock = threading.RLock()

    def begin(self, request):
        with self._lock:
            request.id = f"r{next(self._numbers)}"
            self._open[request.id] = request
        return request

    def end(self, request, ending):
        """Returns the outcome."""
        outcome, problem = self._judge(request, ending)
        with self._lock:
            if self._open.pop(request.id, None) is None:
                outcome, problem = WRONG, "a second ending"
            self.by_kind[request.kind][outcome] += 1
            self.by_model[request.model][outcome] += 1
        if problem:
            self.violate(f"{_name(request)}: {problem}")
        return outcome

    def fault(self, name):
        with self._lock:
            self.faults[name] += 1

    def violate(self, problem):
        self.violations.append(f"{time.strftime('%H:%M:%S')} {problem}")

    def check_all_ended(self):
        with self._lock:
            while self._open:
                self.violate(f"{_name(self._open.popitem()[1])}: no ending")

    def total(self, *outcomes):
        with self._lock:
            return sum(counts[outcome] for counts in self.by_kind.values() for outcome in outcomes or OUTCOMES)

    def was_killed(self, model, since):
        """Whether a worker that the model needs has been down at any time `since`."""
        return any(kill.until >= since and not kill.models.isdisjoint(reach(model)) for kill in self.kills)

    def _judge(self, request, ending):
        responses, error = ending.responses, ending.error
        problems = [_difference(responses, expected) for expected in (request.expected, *request.alternatives)]
        if all(problems):
            return WRONG, problems[0]
        if ending.given_up:
            return GIVEN_UP, None
        if error is None:
            if request.refusal:
                return WRONG, f"it was not refused with {request.refusal!r}"
            if len(responses) < len(request.expected):
                return WRONG, f"it ended after {len(responses)} of {len(request.expected)} responses, with no error"
            return RIGHT, None
        if request.refusal and request.refusal in error:
            return REFUSED, None
        if request.excuse and re.search(request.excuse, error):
            return GIVEN_UP, None
        signs = _BY_A_KILL_IN_A_SEQUENCE if "sequence_id" in request.parameters else _BY_A_KILL
        if re.search(signs, error) and self.was_killed(request.model, request.since):
            return KILLED, None
        return WRONG, f"no fault explains the error {error!r}"


def _difference(responses, expected):
    """Why `responses` is not the start of `expected`, if it is not."""
    if len(responses) > len(expected):
        return f"{len(responses)} responses in place of {len(expected)}"
    for position, (got, wanted) in enumerate(zip(responses, expected, strict=False)):
        if got.shape != wanted.shape:
            return f"response {position} has the shape {got.shape}, not {wanted.shape}"
        if not np.array_equal(got, wanted):
            at = np.flatnonzero(got != wanted)[0]
            return f"response {position} has {got.flat[at]} at element {at} of {got.size}, not {wanted.flat[at]}"
    return None


def _name(request):
    return f"{request.kind}, request {request.id} to '{request.model}'"
