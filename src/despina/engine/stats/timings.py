"""What `explain` needs to know of a model version, beyond Triton's statistics."""

from typing import Final

from despina.engine.stats.distributions import LogHistogram
from despina.scheduling.dynamic_batching.close_reasons import BatchCloseReasons

_MOST_CALLEES = 64  # a model may take its callees' names from its clients
LATENCY_GROWTH: Final = 1.05  # so the middle of a bin of `latencies` is within 2.5% of all that is in it


class Timings:
    """A version's times since its start, in nanoseconds. They only grow, so two readings give what happened between."""

    def __init__(self) -> None:
        self.receiving_ns = 0  # from a request's first bytes until it entered the engine
        self.sending_ns = 0  # from a batch's results until its responses were written, for each of its requests
        self.late_sending_ns = 0  # in a thread, after the request was counted
        self.occupied_ns = 0  # of instances, from a batch's leaving until its results came
        self.first_arrival_ns = 0  # of the requests counted since this was last set to 0
        self.extra_parts = 0  # of the split requests that succeeded, beyond the one that counts as the request
        self.oversized = 0  # requests that were refused for their rows, and that split_batches would have served
        self.oversized_rows = 0  # of the latest
        self.unskipped: dict[str, int] = {}  # by a step's model: its failures where branching would have skipped it
        self.latencies = LogHistogram(LATENCY_GROWTH)
        self.close_reasons = BatchCloseReasons()
        # By callee: how many, their time, how many stayed in the worker, and how many were a plain `exec`.
        self.calls: dict[str, list[int]] = {}
        self.steps: dict[int, list[int]] = {}  # of an ensemble, by number: how often it has run, and its time

    def calls_to(self, callee: str) -> list[int]:
        """Returns the four counters in `calls` for one callee, for the caller to add to."""
        if callee not in self.calls and len(self.calls) >= _MOST_CALLEES:
            callee = "(others)"
        return self.calls.setdefault(callee, [0, 0, 0, 0])

    def count_oversized(self, rows: int) -> None:
        self.oversized += 1
        self.oversized_rows = rows

    def count_unskipped(self, step: str) -> None:
        self.unskipped[step] = self.unskipped.get(step, 0) + 1

    def note_arrival(self, arrival_ns: int) -> None:
        self.first_arrival_ns = min(self.first_arrival_ns or arrival_ns, arrival_ns)
