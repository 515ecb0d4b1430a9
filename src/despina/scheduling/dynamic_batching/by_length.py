"""Batching for a model with `pad_inputs`: a batch is its most urgent request, and those nearest to that in length.

Padding is work, and so is each batch's fixed cost. Their sum is least where the two are about equal, but the sum rises
faster with too much padding than with too little. So a batch may have half the padding that its fixed cost is worth.
`BatchOverhead` measures that cost.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Final

from despina.scheduling.dynamic_batching.batcher import DynamicBatcher, ShapeGroup, T
from despina.scheduling.dynamic_batching.close_reasons import LENGTHS, BatchCloseReasons
from despina.scheduling.dynamic_batching.policy import BatchPolicy, Extents, SchedulingParams

FIRST_OVERHEAD: Final = 64  # in positions, until one is measured; or the first request's length, if that is more
BATCHES_SEARCHED: Final = 4  # the requests that are compared fill this many, so a long queue costs no more

_FEWEST_SAMPLES: Final = 16
_MEMORY: Final = 128  # in batches
_LEAST_SPREAD: Final = 0.2  # of the batches' sizes over their mean; with less, their times show no slope
_MOST_OVERHEAD: Final = 16  # times the mean size, since the line says little far beyond its samples
_MOST_SURPRISE: Final = 3  # times the usual time; a stall counts as no more


def length_of(extents: Extents) -> int:
    """Returns the positions, such as tokens or pixels, in one row of the largest padded input."""
    return max(map(math.prod, extents), default=0)


def widest(first: Extents, second: Extents) -> Extents:
    if first == second:
        return first
    return tuple([tuple(map(max, ours, theirs)) for ours, theirs in zip(first, second, strict=True)])


def padded_size(batch: Sequence[SchedulingParams]) -> int:
    """Returns the positions of a batch once it is padded."""
    extents, rows = batch[0].extents, 0
    for each in batch:
        extents, rows = widest(extents, each.extents), rows + each.rows
    return rows * length_of(extents)


class BatchOverhead:
    """Fits `time = fixed + slope * positions` to recent batches, and gives the fixed cost in positions."""

    def __init__(self) -> None:
        self.positions: int | None = None  # the last estimate that the samples could support
        self._count = -2  # the first batches are cold
        self._size = self._ns = self._variance = self._covariance = 0.0  # moving averages

    def record(self, size: int, ns: int) -> None:
        self._count += 1
        if self._count < 1:
            return
        if self._count < _FEWEST_SAMPLES and _MOST_SURPRISE * ns * max(self._size / max(size, 1), 1.0) < self._ns:
            self._count = 1  # those before were cold too, as each instance's first batch is
        weight, is_known = 1 / min(self._count, _MEMORY), self._count >= _FEWEST_SAMPLES
        usual_ns = self._ns * max(size / max(self._size, 1.0), 1.0)
        size_off, ns_off = size - self._size, (min(ns, _MOST_SURPRISE * usual_ns) if self._count > 1 else ns) - self._ns
        self._size += weight * size_off
        self._ns += weight * ns_off
        self._variance = (1 - weight) * (self._variance + weight * size_off * size_off)
        self._covariance = (1 - weight) * (self._covariance + weight * size_off * ns_off)
        if is_known and self._variance > (_LEAST_SPREAD * self._size) ** 2:
            most, slope = _MOST_OVERHEAD * self._size, self._covariance / self._variance
            self.positions = round(min(max(self._ns / slope - self._size, 0.0), most) if slope > 0 else most)


class LengthBatcher(DynamicBatcher[T]):
    """A DynamicBatcher that decides as usual when a batch leaves and how large it may be, but fills it by length."""

    def __init__(self, policy: BatchPolicy, close_reasons: BatchCloseReasons | None = None) -> None:
        super().__init__(policy, close_reasons)
        self.overhead = BatchOverhead()

    def _take(self, group: ShapeGroup[T], count: int) -> list[T]:
        policy = self._policy
        searched = count if policy.preserve_ordering else max(count, BATCHES_SEARCHED * policy.max_rows)
        line = list(itertools.islice(group.in_order(), searched))
        if len(line) == 1:
            return super()._take(group, count)
        usual_rows = sum([item.scheduling.rows for item in line[:count]])
        batch = self._choose(line, max(usual_rows, self._largest_preferred))
        if usual_rows in policy.preferred_sizes:
            totals = itertools.accumulate([item.scheduling.rows for item in batch])
            preferred_counts = [at for at, rows in enumerate(totals, 1) if rows in policy.preferred_sizes]
            batch = batch[: max(preferred_counts, default=len(batch))]
        if len(batch) < count:
            self._close_reasons.counts[self._last_reason] -= 1
            self._close_reasons.counts[LENGTHS] += 1
        for item in batch:
            self.remove(item)
        return batch

    def _choose(self, line: list[T], max_rows: int) -> list[T]:
        """Returns the first of the line, and the others by priority and nearness while rows and padding allow."""
        first, in_order = line[0], self._policy.preserve_ordering
        extents, rows = first.scheduling.extents, first.scheduling.rows
        length = length_of(extents)
        allowed = max(FIRST_OVERHEAD, length) if self.overhead.positions is None else self.overhead.positions // 2
        others = line[1:]
        if not in_order:
            others.sort(key=lambda item: (self._lane_of(item), abs(length_of(item.scheduling.extents) - length)))
        batch, used = [first], rows * length
        for item in others:
            own = item.scheduling
            wider, more_used = widest(extents, own.extents), used + own.rows * length_of(own.extents)
            if rows + own.rows <= max_rows and (rows + own.rows) * length_of(wider) - more_used <= allowed:
                batch.append(item)
                extents, rows, used = wider, rows + own.rows, more_used
            elif in_order:
                break
        return batch
