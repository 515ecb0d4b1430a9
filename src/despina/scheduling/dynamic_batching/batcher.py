"""The dynamic batcher: which waiting requests run next, and together.

It follows Triton's rules for priorities, preferred sizes, delay and queue policies, with one
difference. Triton ends a batch at the first request of another shape; here each shape gathers a
batch of its own, unless `preserve_ordering` forbids overtaking.

No operation's cost grows with the length of the queue, only with the logarithm of the number of shapes.
"""

import bisect
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable
from typing import Final, Generic, Protocol, TypeVar

from despina.core.compilation import mypyc_attr
from despina.scheduling.dynamic_batching.close_reasons import (
    DELAY,
    FULL,
    NONE_WAITING,
    PREFERRED_SIZE,
    SHAPES,
    BatchCloseReasons,
)
from despina.scheduling.dynamic_batching.policy import BatchPolicy, SchedulingParams
from despina.scheduling.timeouts import Timeouts


class Schedulable(Hashable, Protocol):
    """What a batcher needs to know of a request."""

    scheduling: SchedulingParams
    arrival_ns: int


T = TypeVar("T", bound=Schedulable)

_SHAPES_KEPT: Final = 8
_LANES_COUNTED: Final = 64  # a client may give each request a priority of its own


class ShapeGroup(Generic[T]):
    """The requests of one shape, by lane. No lane is empty.

    A priority level has two lanes: 2 * level, and behind it 2 * level + 1 for those whose timeout has passed under the
    DELAY action.
    """

    def __init__(self, key: Hashable, serial: int) -> None:
        self.key = key
        self.serial = serial
        self.lanes: dict[int, OrderedDict[T, None]] = {}
        self.numbers: list[int] = []  # of the lanes, ascending
        self.rows = 0
        self.is_ranked = False  # by the batcher, since it last changed
        self.oldest_ns = 0  # the earliest arrival, while it gathers and none has left it

    def in_order(self) -> Iterable[T]:
        if len(self.numbers) == 1:
            return self.lanes[self.numbers[0]]
        return itertools.chain.from_iterable(map(self.lanes.__getitem__, self.numbers))

    def first(self) -> T:
        return next(iter(self.lanes[self.numbers[0]]))

    def rank(self) -> int:
        """Returns a number that is lowest for the group that goes first: by lane, then by arrival."""
        return self.numbers[0] << 128 | self.first().arrival_ns << 64 | self.serial


@mypyc_attr(allow_interpreted_subclasses=True)
class DynamicBatcher(Generic[T]):
    """A queue of requests that yields batches. Its user calls `add`, `expire`, and `take_batch` for a free instance.

    Requests are grouped by shape. A group is *gathering* while it waits out the queue delay for a fuller batch.
    """

    def __init__(self, policy: BatchPolicy, close_reasons: BatchCloseReasons | None = None) -> None:
        self._policy = policy
        self._close_reasons = close_reasons or BatchCloseReasons()
        self._last_reason = NONE_WAITING
        self._by_shape = policy.max_rows > 0 and not policy.preserve_ordering
        self._largest_preferred = max(policy.preferred_sizes, default=policy.max_rows)
        self._smallest_preferred = min([*policy.preferred_sizes, policy.max_rows])
        self._delay_ns = policy.max_delay_ns
        self._groups: dict[Hashable, ShapeGroup[T]] = {}
        self._groups_made = 0
        # Each group is in one of these three. They are ranked only when there are several.
        self._changed: dict[ShapeGroup[T], None] = {}
        self._ranked: Timeouts[ShapeGroup[T]] = Timeouts()
        self._gathering: Timeouts[ShapeGroup[T]] = Timeouts()  # by when their delay ends
        self._lane_loads: dict[int, tuple[int, int]] = {}  # requests and rows; only with priorities
        self._level_sizes: dict[int, int] = defaultdict(int)  # only of levels with a limit
        self._timeouts: Timeouts[T] = Timeouts()
        self._gathering_until: int | None = None
        self.waiting = self.rows = 0
        self.newest: T | None = None  # the item that came last, while it waits
        self.may_reorder = not policy.preserve_ordering

    def add(self, item: T) -> bool:
        """Queues an item. Returns False if its queue is full."""
        scheduling = item.scheduling
        if scheduling.queue.max_size:
            if self._level_sizes[scheduling.level] >= scheduling.queue.max_size:
                return False
            self._level_sizes[scheduling.level] += 1
        if scheduling.timeout_ns:
            self._timeouts.add(item, item.arrival_ns + scheduling.timeout_ns)
        self._append(item, 2 * scheduling.level)
        self.waiting += 1
        self.newest = item
        return True

    def put_back(self, items: list[T]) -> None:
        """Returns items that were just removed from the front to their old places."""
        newest = self.newest
        for item in reversed(items):
            self.add(item)
            self._groups[self._group_key(item)].lanes[2 * item.scheduling.level].move_to_end(item, last=False)
        self.newest = newest

    def __contains__(self, item: T) -> bool:
        return self._lane_of(item) is not None

    def first(self) -> T | None:
        """Returns the most urgent item, leaving out those that are known to be gathering."""
        group = self._first_group()
        return None if group is None else group.first()

    def next_rows(self) -> int:
        """Returns about how many rows the batch of the `first` item would have."""
        group = self._first_group()
        if group is None:
            return 0
        return min(group.rows, self._largest_preferred) if self._policy.max_rows else group.first().scheduling.rows

    def waiting_up_to(self, level: int) -> tuple[int, int]:
        """Returns how many requests, and how many rows, would at least go before a new item of that level."""
        if not self._policy.priority_levels:
            return self.waiting, self.rows
        loads = [load for lane, load in itertools.islice(self._lane_loads.items(), _LANES_COUNTED) if lane <= 2 * level]
        return sum(load[0] for load in loads), sum(load[1] for load in loads)

    def remove(self, item: T) -> bool:
        """Takes an item out. Returns False if it is not waiting."""
        lane = self._lane_of(item)
        if lane is not None:
            self._unlink(item, lane)
            self._forget([item])
        return lane is not None

    def remove_all(self) -> list[T]:
        items = [item for group in self._groups.values() for item in group.in_order()]
        for item in items:
            self.remove(item)
        return items

    def expire(self, now_ns: int) -> list[T]:
        """Applies the timeouts that have passed, and returns the items that are to be refused."""
        refused = []
        for item in self._timeouts.pop_due(now_ns):
            if item.scheduling.queue.delay_on_timeout:
                self._unlink(item, 2 * item.scheduling.level)
                self._append(item, 2 * item.scheduling.level + 1)
            else:
                self.remove(item)
                refused.append(item)
        return refused

    def take_batch(self, now_ns: int) -> list[T]:
        """Removes and returns the batch for an instance that is free now. It is empty if it is better to wait."""
        self._gathering_until = None
        if self._gathering:
            for due in self._gathering.pop_due(now_ns):
                self._invalidate_rank(due)
        while (group := self._first_group()) is not None:
            if count := self._batch_length(group, now_ns):
                return self._take(group, count)
            if len(self._groups) == 1:
                self._gathering_until = group.oldest_ns + self._delay_ns
                return []
            self._ranked.discard(group)
            self._gathering.add(group, group.oldest_ns + self._delay_ns)
        self._gathering_until = self._gathering.earliest()
        return []

    def next_timeout_ns(self) -> int | None:
        """Returns when `expire` next has work."""
        return self._timeouts.earliest()

    def next_batch_ns(self) -> int | None:
        """Returns when to try again after an empty `take_batch`, if nothing else arrives."""
        return self._gathering_until if self.waiting else None

    def stop_gathering(self) -> None:
        """Drops the queue delay, since no more requests will come."""
        self._delay_ns = 0
        for group in self._groups.values():
            self._invalidate_rank(group)

    def _first_group(self) -> ShapeGroup[T] | None:
        """Returns the most urgent group that is not known to be gathering, after ranking those that have changed."""
        if len(self._groups) == 1 and self._changed:
            return next(iter(self._changed))
        for group in self._changed:
            group.is_ranked = True
            self._ranked.add(group, group.rank())
        self._changed.clear()
        return self._ranked.first()

    def _invalidate_rank(self, group: ShapeGroup[T]) -> None:
        if group.is_ranked:
            group.is_ranked = False
            self._ranked.discard(group)
            self._gathering.discard(group)
            self._changed[group] = None

    def _batch_length(self, group: ShapeGroup[T], now_ns: int) -> int:
        """Returns how many of the group's requests to run now, or 0 to wait, and counts why the batch is no larger."""
        max_rows, preferred_sizes = self._policy.max_rows, self._policy.preferred_sizes
        if not max_rows or (self.waiting == 1 and not self._delay_ns):
            return 1
        if self._by_shape and group.rows < self._smallest_preferred:  # the usual case: fewer than any size asks for
            if not self._delay_ns and len(self._groups) == 1:
                self._count_reason(self._close_reason(group.rows, is_due=False))
                return self.waiting
            if self._delay_ns and group.oldest_ns and now_ns < group.oldest_ns + self._delay_ns:
                return 0
        count = rows = preferred_count = 0
        oldest_ns = now_ns
        shape_key = None
        closed_by = ""
        for item in group.in_order():
            scheduling = item.scheduling
            if count:
                if not preferred_count and rows + scheduling.rows > self._largest_preferred:
                    preferred_count = count
                if rows + scheduling.rows > max_rows:
                    closed_by = FULL
                    break
                if not (self._by_shape or scheduling.shape_key == shape_key):
                    closed_by, self._close_reasons.shapes = SHAPES, (shape_key, scheduling.shape_key)
                    break
            shape_key = scheduling.shape_key
            count += 1
            rows += scheduling.rows
            if rows in preferred_sizes:
                preferred_count = count
            if item.arrival_ns < oldest_ns:
                oldest_ns = item.arrival_ns

        due_ns = oldest_ns + self._delay_ns
        is_due = self._delay_ns and now_ns >= due_ns
        if preferred_count and not is_due:
            if preferred_count < count:
                closed_by = PREFERRED_SIZE
            count = preferred_count
        elif self._delay_ns and not (is_due or closed_by or rows >= self._largest_preferred):
            group.oldest_ns = oldest_ns
            return 0
        self._count_reason(closed_by or self._close_reason(rows, bool(is_due)))
        return count

    def _count_reason(self, reason: str) -> None:
        self._close_reasons.counts[reason] += 1
        self._last_reason = reason

    def _close_reason(self, rows: int, is_due: bool) -> str:
        """Returns the close reason of a batch that takes all the requests of its shape."""
        if rows == self._policy.max_rows:
            return FULL
        if len(self._groups) > 1:
            self._close_reasons.shapes = (*itertools.islice(self._groups, _SHAPES_KEPT),)
            return SHAPES
        return DELAY if is_due else PREFERRED_SIZE if self._delay_ns else NONE_WAITING

    def _take(self, group: ShapeGroup[T], count: int) -> list[T]:
        if count == self.waiting and not self._lane_loads:
            batch = list(group.in_order())
            self.rows = 0
            self._drop_group(group)
        else:
            batch = []
            for _ in range(count):
                batch.append(item := group.first())
                self._unlink(item, group.numbers[0])
        self._forget(batch)
        return batch

    def _group_key(self, item: T) -> Hashable:
        return item.scheduling.shape_key if self._by_shape else None

    def _lane_of(self, item: T) -> int | None:
        group, level = self._groups.get(self._group_key(item)), item.scheduling.level
        if group is not None:
            for number in (2 * level, 2 * level + 1):
                if number in group.lanes and item in group.lanes[number]:
                    return number
        return None

    def _append(self, item: T, number: int) -> None:
        key = self._group_key(item)
        group = self._groups.get(key)
        if group is None:
            self._groups_made += 1
            group = self._groups[key] = ShapeGroup(key, self._groups_made)
            self._changed[group] = None
        lane = group.lanes.get(number)
        if lane is None:
            lane = group.lanes[number] = OrderedDict()
            bisect.insort(group.numbers, number)
        lane[item] = None
        if item.arrival_ns < group.oldest_ns:
            group.oldest_ns = item.arrival_ns
        self._update_counts(group, number, 1, item.scheduling.rows)

    def _unlink(self, item: T, number: int) -> None:
        group = self._groups[self._group_key(item)]
        lane = group.lanes[number]
        del lane[item]
        group.oldest_ns = 0
        self._update_counts(group, number, -1, -item.scheduling.rows)
        if not lane:
            del group.lanes[number], group.numbers[bisect.bisect_left(group.numbers, number)]
            if not group.lanes:
                self._drop_group(group)

    def _update_counts(self, group: ShapeGroup[T], lane: int, requests: int, rows: int) -> None:
        self._invalidate_rank(group)
        group.rows += rows
        self.rows += rows
        if self._policy.priority_levels:
            before = self._lane_loads.pop(lane, (0, 0))
            if before[0] + requests:
                self._lane_loads[lane] = before[0] + requests, before[1] + rows

    def _drop_group(self, group: ShapeGroup[T]) -> None:
        self._invalidate_rank(group)
        del self._groups[group.key], self._changed[group]

    def _forget(self, items: list[T]) -> None:
        """Drops the counts and timeouts of items that have left their lanes for good."""
        self.waiting -= len(items)
        if self.newest in items:
            self.newest = None
        if self._level_sizes or self._timeouts:
            for item in items:
                self._timeouts.discard(item)
                if item.scheduling.queue.max_size:
                    self._level_sizes[item.scheduling.level] -= 1
                    if not self._level_sizes[item.scheduling.level]:
                        del self._level_sizes[item.scheduling.level]
