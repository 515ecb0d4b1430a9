"""The log's warning that a model is overloaded, with advice on what to change."""

import asyncio
import math
from time import monotonic
from typing import Protocol

from despina.core.log import logger
from despina.engine.stats.statistics import Statistics
from despina.scheduling.latency import LatencyEstimator
from despina.workers.worker import InstanceHandle

_WATCH_SECONDS = 2.0
_QUIET_SECONDS = 30.0
_FEWEST_BATCHES_WAITING = 4
_SHORTEST_WAIT_SECONDS = 0.1
_MORE_SLOTS = "; if its batches mostly wait, raise max_concurrent_batches"


class MonitoredQueue(Protocol):
    """What OverloadLog reads of a dispatcher."""

    model_name: str
    latency: LatencyEstimator
    instances: list[InstanceHandle]

    @property
    def waiting(self) -> int: ...


class OverloadLog:
    """Warns that a model is overloaded. A burst may pass, so it first watches the model for two seconds."""

    def __init__(self, queue: MonitoredQueue, statistics: Statistics, advice: str) -> None:
        self._queue = queue
        self._statistics = statistics
        self._advice = advice
        self._next_watch = 0.0
        self._was_held = False

    def suspect_overload(self, held: bool = False) -> None:
        """Starts a watch, since a request waited long, was refused, or was `held` back by --max-pending-bytes."""
        self._was_held |= held
        if (now := monotonic()) >= self._next_watch:
            self._next_watch = math.inf  # until the report, whose timer may be late
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._report, now, *self._counts())

    def _counts(self) -> tuple[int, int, int]:
        """Returns how many requests have arrived so far, how many were refused, and the extra parts of split ones."""
        statistics, parts = self._statistics, self._statistics.timings.extra_parts
        return statistics.ended_requests + parts + self._queue.waiting, sum(statistics.refusals.values()), parts

    def _report(self, began: float, arrived_before: int, refused_before: int, parts_before: int) -> None:
        """Ends a watch, and logs the warning if the model is still overloaded."""
        queue, seconds = self._queue, monotonic() - began
        held, self._was_held, self._next_watch = self._was_held, False, 0.0
        arrived, refused, parts = self._counts()
        capacity = queue.latency.capacity(len(queue.instances))
        if not capacity:
            return
        wait = queue.waiting / capacity
        long_wait = max(_FEWEST_BATCHES_WAITING * queue.latency.usual_ns() / 1e9, _SHORTEST_WAIT_SECONDS)
        if wait < long_wait and not (queue.waiting and (held or refused > refused_before)):
            return
        self._next_watch = monotonic() + _QUIET_SECONDS
        instances = sum(not instance.is_extra_slot for instance in queue.instances)
        logger.warning(
            "model '%s' is overloaded: %.1f requests%s a second arrive%s, and its %d instance(s) serve %.1f; "
            "%d are waiting, the last for about %.2g s, and %.1f a second are refused. %s",
            queue.model_name,
            (arrived - arrived_before) / seconds,
            " or their parts" if parts > parts_before else "",
            " (more are held back by --max-pending-bytes)" if held else "",
            instances,
            capacity,
            queue.waiting,
            wait,
            (refused - refused_before) / seconds,
            self._advice + _MORE_SLOTS * (instances < len(queue.instances)),
        )


def overload_advice(batches: bool, bounds_wait: bool) -> str:
    advice = "Send less, or raise `count` in instance_group"
    if not batches:
        advice += ", or set max_batch_size and dynamic_batching (from 0, that changes the clients' shapes)"
    if not bounds_wait:
        advice += "; to refuse requests rather than queue them, give clients a deadline or set --max-queue-seconds"
    return advice
