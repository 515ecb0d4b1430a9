"""The dynamic batcher's rules as docs/how-to/batching.md gives them, on one flat list and with no care for speed."""

import itertools
import math
from dataclasses import dataclass


@dataclass(eq=False)
class Entry:
    item: object
    rows: int
    shape: object
    level: int
    arrival: int
    deadline: int | None
    is_delayed: bool = False


class ReferenceQueue:
    """Takes a config's own terms, so it shares no code with the batcher. Times are in microseconds."""

    def __init__(self, max_batch_size, batching):
        self._most = max_batch_size
        self._batching = batching
        self._preferred = batching.get("preferred_batch_size") or [max_batch_size]
        self.delay = batching.get("max_queue_delay_microseconds", 0)
        self.entries = []

    def add(self, item, arrival, rows, shape, priority=0, timeout=0):
        levels = range(1, self._batching.get("priority_levels", 0) + 1)
        level = priority if priority in levels else self._batching.get("default_priority_level", 0)
        policy = self._policy(level)
        if 0 < policy.get("max_queue_size", 0) <= sum(entry.level == level for entry in self.entries):
            return False
        wait = policy.get("default_timeout_microseconds", 0)
        if policy.get("allow_timeout_override") and timeout:
            wait = min(wait, timeout)
        self.entries.append(Entry(item, rows, shape, level, arrival, arrival + wait if wait else None))
        return True

    def remove(self, *items):
        self.entries = [entry for entry in self.entries if entry.item not in items]

    def next_timeout(self):
        return min((entry.deadline for entry in self.entries if entry.deadline is not None), default=None)

    def expire(self, now):
        refused = []
        while (deadline := self.next_timeout()) is not None and deadline <= now:
            entry = next(entry for entry in self.entries if entry.deadline == deadline)
            self.entries.remove(entry)
            if self._policy(entry.level).get("timeout_action") == "DELAY":
                entry.deadline, entry.is_delayed = None, True
                self.entries.append(entry)
            else:
                refused.append(entry.item)
        return refused

    def take(self, now):
        """The batch; or none, and when to ask again."""
        line = sorted(self.entries, key=lambda entry: (entry.level, entry.is_delayed))
        lines = [line] if line else []
        if self._most and not self._batching.get("preserve_ordering"):
            lines = [[entry for entry in line if entry.shape == shape] for shape in {entry.shape for entry in line}]
            lines.sort(key=lambda line: (line[0].level, line[0].is_delayed, line[0].arrival))
        for line in lines:
            if batch := [entry.item for entry in self._batch_from(line, now)]:
                self.remove(*batch)
                return batch, None
        return [], min((entry.arrival + self.delay for entry in self.entries), default=None)

    def _batch_from(self, line, now):
        if not self._most:
            return line[:1]
        alike = list(itertools.takewhile(lambda entry: entry.shape == line[0].shape, line))
        starts = [alike[:count] for count in range(1, len(alike) + 1) if _rows(alike[:count]) <= self._most]
        longest = starts[-1]
        if self.delay and now >= min(entry.arrival for entry in longest) + self.delay:
            return longest
        if preferred := [start for start in starts if _rows(start) in self._preferred]:
            return preferred[-1]
        if _rows(line) > max(self._preferred):  # waiting could not make a preferred size, so stay below the largest
            return [line[:1], *(start for start in starts if _rows(start) < max(self._preferred))][-1]
        return longest if not self.delay or longest != line else []

    def _policy(self, level):
        default = self._batching.get("default_queue_policy", {})
        return self._batching.get("priority_queue_policy", {}).get(str(level), default)


class ReferenceByLength(ReferenceQueue):
    """With `pad_inputs`, a batch leaves when the usual one would, but holds the requests nearest to its first."""

    def __init__(self, max_batch_size, batching, batches_searched, first_overhead):
        super().__init__(max_batch_size, batching)
        self._searched, self._first_overhead = batches_searched * max_batch_size, first_overhead
        self.sizes = {}  # by item: for each padded input, those of its variable axes
        self.overhead = None
        self.shortened = 0  # batches with fewer requests than the usual one

    def _batch_from(self, line, now):
        if not (usual := super()._batch_from(line, now)):
            return []
        batch, in_order = line[:1], self._batching.get("preserve_ordering")
        length = self._length(batch)

        def turn(entry):
            return entry.level, entry.is_delayed, abs(self._length([entry]) - length)

        allowed = max(self._first_overhead, length) if self.overhead is None else self.overhead // 2
        for entry in usual[1:] if in_order else sorted(line[1 : max(self._searched, len(usual))], key=turn):
            grown = [*batch, entry]
            if _rows(grown) <= max(_rows(usual), *self._preferred) and self._padding(grown) <= allowed:
                batch = grown
            elif in_order:
                break
        if _rows(usual) in self._preferred:
            starts = [batch[:count] for count in range(len(batch), 0, -1)]
            batch = next((start for start in starts if _rows(start) in self._preferred), batch)
        self.shortened += len(batch) < len(usual)
        return batch

    def _length(self, entries):
        """The positions in a row of the largest input, once these are padded to one shape."""
        by_input = zip(*(self.sizes[entry.item] for entry in entries), strict=True)
        return max(math.prod(max(axis) for axis in zip(*shapes, strict=True)) for shapes in by_input)

    def _padding(self, entries):
        return sum(entry.rows * (self._length(entries) - self._length([entry])) for entry in entries)


def _rows(entries):
    return sum(entry.rows for entry in entries)
