"""Averages a model's time slices into the figures that the advice rules and the report use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from despina.engine.explain.recorder import Sums, TimeSlice
from despina.engine.stats.distributions import bin_middle_ns
from despina.engine.stats.timings import LATENCY_GROWTH
from despina.scheduling.dynamic_batching.close_reasons import NONE_WAITING

_WINDOW_NS = 30 * 10**9
_ENOUGH_REQUESTS = 20


def latest_activity(slices: Sequence[TimeSlice]) -> list[TimeSlice]:
    """Returns the slices of the last half minute in which the model had work, or more if that holds few requests."""
    chosen: list[TimeSlice] = []
    requests = 0
    for each in reversed(slices):
        if slices[-1].end_ns - each.end_ns > _WINDOW_NS and requests >= _ENOUGH_REQUESTS:
            break
        chosen.append(each)
        requests += each.sums["requests"]
    return chosen[::-1]


@dataclass(frozen=True)
class CalleeUse:
    """The calls that an average request makes to one other model, or in one step of an ensemble."""

    model: str
    count: float
    seconds: float  # of one call
    share: float  # of the caller's compute time. Calls that overlap add up to more than 1.
    is_direct: bool  # most stayed within the worker
    is_blocking: bool  # most were a plain `exec`, which alone can stay there
    step: int = 0  # its number, in an ensemble


class ActivityWindow:
    """A model's measurements over some slices. Durations are in seconds, and are the mean for a request."""

    def __init__(self, slices: Sequence[TimeSlice], streams: bool = False, steps: Mapping[int, str] = {}) -> None:
        """`streams` is for a decoupled model, whose requests outlive their batches. `steps` has steps' models."""
        self.sums = sums = Sums()
        for each in slices:
            sums.update(each.sums)
        self._streams = streams
        self._steps = steps
        self.span = max((slices[-1].end_ns - slices[0].start_ns) / 1e9, 1.0) if slices else 1.0
        self.requests, self.batches = sums["requests"], sums["batches"]
        self.rows_per_batch = _ratio(sums["rows"], self.batches)
        # In a batch, each part of a split request is a request. All but its last fill a batch by themselves.
        self.requests_per_batch = _ratio(self.requests + sums["extra_parts"] - sums["cache_hits"], self.batches)
        self.parts_per_request = 1 + _ratio(sums["extra_parts"], self.requests)
        self.full_parts_share = min(_ratio(sums["extra_parts"], self.batches), 1.0)  # of the batches
        # The mean number of batches that were running, while the model had work.
        self.busy_slots = _ratio(sums["occupied_ns"], sum(each.end_ns - each.start_ns for each in slices))
        # The cores that a running batch used or waited for. None until the CPU has been sampled.
        sampled_ns = sum(each.sums["occupied_ns"] for each in slices if each.sums["cpu_span_ns"])
        self.cpu_per_busy_slot = (sums["ran_ns"] + sums["waited_ns"]) / sampled_ns if sampled_ns else None
        self.loop_share = _ratio(sums["loop_ns"], sums["loop_span_ns"])  # of the time that the event loop was busy

        self.receiving = _ratio(sums["receiving_ns"], self.requests + sums["failures"]) / 1e9
        self.cache = self._mean_seconds("cache_hit_ns")
        self.queue = self._mean_seconds("queue_ns")
        self.compute = self._mean_seconds("compute_infer_ns")  # including the calls that the model makes
        self.sending = self._mean_seconds("sending_ns", "late_sending_ns")
        self.latency = self.receiving + self._mean_seconds("request_ns", "late_sending_ns")
        # What no other part explains: the trip to the worker and back, and making the batch and outputs.
        self.copies = max(self.latency - self.receiving - self.queue - self.compute - self.cache - self.sending, 0.0)
        self.service = self.compute + self.copies  # for which a request's batch occupies its instance

    def _mean_seconds(self, *keys: str) -> float:
        return _ratio(sum(self.sums[key] for key in keys), self.requests) / 1e9

    def percentile(self, share: float) -> float:
        """Returns the latency that `share` of the requests stay within. Only the mean of receiving is known."""
        seen = 0
        for number, count in sorted(self.family("latency").items()):
            seen += count
            if seen >= share * self.requests:
                in_engine = bin_middle_ns(number, LATENCY_GROWTH) / 1e9
                return in_engine + self.receiving + self._mean_seconds("late_sending_ns")
        return 0.0

    @cached_property
    def closed_by(self) -> dict[str, float]:
        """The share of batches that closed for each reason. One that went straight to an instance is NONE_WAITING."""
        counts = self.family("closed")
        counts[NONE_WAITING] = counts.get(NONE_WAITING, 0) + max(self.batches - sum(counts.values()), 0)
        total = sum(counts.values())
        return {reason: count / total for reason, count in sorted(counts.items(), key=lambda c: -c[1]) if count}

    @cached_property
    def calls(self) -> list[CalleeUse]:
        """The use of each callee, the longest first. Each request of a batch waits for the calls of all."""
        sums = self.sums
        computed_ns = sums["compute_infer_ns" if self._streams else "batch_infer_ns"]
        made = [
            CalleeUse(
                self._steps.get(name, name),
                count / self.requests,
                sums["call_ns", name] / count / 1e9,
                _ratio(sums["call_ns", name], computed_ns),
                2 * sums["direct_calls", name] > count,
                2 * sums["blocking_calls", name] > count,
                name if name in self._steps else 0,
            )
            for name, count in self.family("calls").items()
            if self.requests and (isinstance(name, str) or name in self._steps)
        ]
        return sorted(made, key=lambda each: -each.share)

    @property
    def call_share(self) -> float:
        return sum(each.share for each in self.calls)

    def seconds_in(self, calls: CalleeUse) -> float:
        """Returns a request's time in those calls. Calls that overlap split the time between them."""
        if self._steps and self.sums["extra_parts"]:  # its compute time has both the requests and their parts
            return self.compute * _ratio(calls.share, self.call_share)
        return self.compute * calls.share / max(self.call_share, 1.0)

    def mean_cpu(self, key: str) -> float:
        """Returns the mean of a CPU counter, such as "ran" (in cores) or "threads", over the time that was sampled."""
        return _ratio(self.sums[f"{key}_ns"], self.sums["cpu_span_ns"])

    def family(self, name: str) -> dict[Any, int]:
        """Returns the sums whose keys are (`name`, member), by member."""
        return {key[1]: count for key, count in self.sums.items() if isinstance(key, tuple) and key[0] == name}


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
