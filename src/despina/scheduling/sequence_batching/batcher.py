"""The sequence batcher: which instance holds each sequence, and when its next request may run.

A sequence waits in the backlog, then holds a slot of one instance until it ends. Its requests run in
order, one at a time. Unlike in Triton, it is idle only while none of its requests waits or runs, and
a new sequence with the id of one that has not finished waits for that one.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from despina.core.requests import SEQUENCE_END, SEQUENCE_START
from despina.scheduling.dynamic_batching.batcher import Schedulable
from despina.scheduling.dynamic_batching.close_reasons import BatchCloseReasons
from despina.scheduling.sequence_batching.policy import SequencePolicy
from despina.scheduling.sequence_batching.strategies import BatchStrategy, DirectBatcher, OldestBatcher
from despina.scheduling.timeouts import Timeouts

REMEMBERED_ENDINGS = 10_000

# Why the batcher itself ends a sequence.
EXPIRED = "expired"
TIMED_OUT = "timed out"

SequenceId = int | str


class SequenceRequest(Schedulable, Protocol):
    """One request of a sequence."""

    flags: int
    sequence: Any  # its SequenceRecord, which the batcher sets


T = TypeVar("T", bound=SequenceRequest)
K = TypeVar("K", bound=Hashable)  # an instance


class SequenceEnding(NamedTuple):
    """Why and when a sequence was ended without an END request."""

    reason: str
    when_ns: int


class QueueDepths:
    """A histogram of the queue lengths of an instance's sequences, so that predicting a wait need not visit each."""

    def __init__(self) -> None:
        self._queues: dict[int, int] = {}  # how many have each length; n requests make at most sqrt(2n) lengths

    def change(self, old: int, new: int) -> None:
        """Notes that one queue's length has gone from `old` to `new`."""
        queues = self._queues
        if old and (others := queues.pop(old) - 1):
            queues[old] = others
        if new:
            queues[new] = queues.get(new, 0) + 1

    def within(self, depth: int) -> int:
        """Returns how many requests are among the first `depth` of their queues."""
        return sum([min(length, depth) * count for length, count in self._queues.items()])


class InstanceSlots(Generic[K, T]):
    """One instance's slots, with the sequences in them and the strategy that batches their requests."""

    def __init__(self, instance: K, strategy: BatchStrategy[T]) -> None:
        self.instance = instance
        self.strategy = strategy
        self.retired = False  # it takes no new sequence
        self.sequences: dict[int, SequenceRecord[K, T]] = {}  # by slot
        self.free_slots: list[int] = []  # a heap, since low slots leave the fewest rows to fill
        self.depths = QueueDepths()  # of those sequences


class SequenceRecord(Generic[K, T]):
    """One sequence: its slot, its queued requests, and how far it is from closing."""

    def __init__(self, id: SequenceId) -> None:
        self.id = id
        self.state: Any = None  # for the batcher's user; dropped with the slot
        self.host: InstanceSlots[K, T] | None = None
        self.slot = 0
        self.queue: OrderedDict[T, None] = OrderedDict()
        self.offered = False  # the first queued request is with the instance's strategy
        self.running: T | None = None
        self.unanswered = 0
        self.accepts = True  # it takes further requests
        self.known_to_model = False  # it has seen a request, and the last was no END
        self.deadline_ns: int | None = None  # for getting a slot
        self.ending: SequenceEnding | None = None
        self.closed = False


class SequenceBatcher(Generic[K, T]):
    """Assigns sequences to slots, and forms each instance's batches of their next requests.

    A request goes through `add`, `take_batch`, and then both `release` and `mark_answered`, in either order.
    """

    def __init__(
        self,
        policy: SequencePolicy,
        prepare: Callable[[T], None] = lambda step: None,
        close_reasons: BatchCloseReasons | None = None,
    ) -> None:
        self._policy = policy
        self._prepare = prepare  # called when a request becomes its sequence's next; may change its `scheduling`
        self._close_reasons = close_reasons or BatchCloseReasons()
        self._hosts: dict[K, InstanceSlots[K, T]] = {}
        # Of those with one id, only the first has a place, and only the last may accept requests.
        self._by_id: dict[SequenceId, OrderedDict[SequenceRecord[K, T], None]] = {}
        self._backlog: OrderedDict[SequenceRecord[K, T], None] = OrderedDict()
        self._idle: OrderedDict[SequenceRecord[K, T], int] = OrderedDict()  # by when they expire
        self._timeouts: Timeouts[SequenceRecord[K, T]] = Timeouts()
        self._gathering = True
        self.endings: OrderedDict[SequenceId, SequenceEnding] = OrderedDict()
        self.abandoned: list[tuple[K, SequenceId]] = []  # ended without END; the dispatcher tells the model
        self.waiting = 0

    @property
    def instances(self) -> list[K]:
        return list(self._hosts)

    @property
    def has_sequences(self) -> bool:
        return bool(self._by_id)

    @property
    def expects_requests(self) -> bool:
        """Whether any sequence would accept another request."""
        return any(map(self.can_continue, self._by_id))

    def can_continue(self, id: SequenceId) -> bool:
        """Returns whether a request with this id and without START would be accepted."""
        return id in self._by_id and next(reversed(self._by_id[id])).accepts

    def hosts_sequences(self, instance: K) -> bool:
        return instance in self._hosts and bool(self._hosts[instance].sequences)

    def retire_instance(self, instance: K) -> None:
        if instance in self._hosts:
            self._hosts[instance].retired = True

    def add_instance(self, instance: K) -> None:
        oldest, reasons = self._policy.oldest, self._close_reasons
        strategy: BatchStrategy[T] = OldestBatcher(oldest, reasons) if oldest else DirectBatcher(self._policy, reasons)
        if not self._gathering:
            strategy.stop_gathering()
        self._hosts[instance] = InstanceSlots(instance, strategy)
        self._fill_slots()

    def remove_instance(self, instance: K, reason: str, now_ns: int) -> list[T]:
        """Removes an instance, ends its sequences, and returns their requests that were waiting."""
        host = self._hosts.pop(instance, None)
        sequences = list(host.sequences.values()) if host else []
        return [step for sequence in sequences for step in self.abort(sequence, reason, now_ns)]

    def add(self, step: T, id: SequenceId, timeout_ns: int = 0) -> bool:
        """Queues a request in its sequence. Returns False if it neither starts one nor has one to continue."""
        same_id = self._by_id.get(id)
        if same_id and (sequence := next(reversed(same_id))).accepts:
            self._idle.pop(sequence, None)
        elif step.flags & SEQUENCE_START:
            sequence = SequenceRecord(id)
            self.endings.pop(id, None)
            if not same_id:
                self._backlog[sequence] = None
            self._by_id.setdefault(id, OrderedDict())[sequence] = None
        else:
            return False
        step.sequence = sequence
        sequence.queue[step] = None
        sequence.unanswered += 1
        sequence.accepts = not (step.flags & SEQUENCE_END or self._policy.iterative)
        self._update_counts(sequence, 1)
        if sequence.host:
            self._offer_next(sequence)
            return True
        deadline_ns = step.arrival_ns + timeout_ns
        if timeout_ns and (sequence.deadline_ns is None or deadline_ns < sequence.deadline_ns):
            sequence.deadline_ns = deadline_ns
            self._timeouts.discard(sequence)
            self._timeouts.add(sequence, deadline_ns)
        self._fill_slots()
        self._close_reasons.slotless += sequence.host is None
        return True

    def take_batch(self, instance: K, now_ns: int) -> list[T | None]:
        """Returns a free instance's next batch, with None for an empty slot. Each request needs a `release` later."""
        host = self._hosts.get(instance)
        batch = list(host.strategy.take_batch(now_ns)) if host else []
        for step in batch:
            if step is not None:
                sequence = step.sequence
                sequence.running, sequence.offered = sequence.queue.popitem(last=False)[0], False
                sequence.known_to_model = not step.flags & SEQUENCE_END
                self._update_counts(sequence, -1)
        return batch

    def put_back(self, step: T) -> bool:
        """Queues a running request to run again, before the others. Returns False if its sequence was aborted."""
        if step.sequence.ending:
            return False
        step.sequence.queue[step] = None
        step.sequence.queue.move_to_end(step, last=False)
        self._update_counts(step.sequence, 1)
        return True

    def release(self, step: T, now_ns: int) -> None:
        """Lets a sequence go on to its next request, whether or not this one has had its answer."""
        if step.sequence.running is step:
            step.sequence.running = None
            self._advance(step.sequence, now_ns)

    def mark_answered(self, step: T, now_ns: int) -> None:
        """Notes, once for each added request, that it has had its answer. Only then can its sequence become idle."""
        step.sequence.unanswered -= 1
        self._advance(step.sequence, now_ns)

    def remove(self, step: T, now_ns: int) -> bool:
        """Takes out one request, and lets its sequence go on. False if it is not waiting."""
        sequence = step.sequence
        if step not in sequence.queue:
            return False
        self._withdraw_offer(sequence)
        del sequence.queue[step]
        self._update_counts(sequence, -1)
        self._advance(sequence, now_ns)
        return True

    def abort(self, sequence: SequenceRecord[K, T], reason: str, now_ns: int) -> list[T]:
        """Ends a sequence early, and returns its waiting requests. A running one keeps the slot until `release`."""
        if sequence.closed or sequence.ending:
            return []
        sequence.ending = SequenceEnding(reason, now_ns)
        if sequence.accepts:
            sequence.accepts = False
            self.endings[sequence.id] = sequence.ending
            if len(self.endings) > REMEMBERED_ENDINGS:
                self.endings.popitem(last=False)
        self._withdraw_offer(sequence)
        dropped = list(sequence.queue)
        sequence.queue.clear()
        self._update_counts(sequence, -len(dropped))
        self._advance(sequence, now_ns)
        return dropped

    def abort_by_id(self, id: SequenceId, reason: str, now_ns: int) -> list[T]:
        return [step for sequence in list(self._by_id.get(id, ())) for step in self.abort(sequence, reason, now_ns)]

    def abort_all(self, reason: str, now_ns: int) -> list[T]:
        sequences = [sequence for same_id in self._by_id.values() for sequence in same_id]
        return [step for sequence in sequences for step in self.abort(sequence, reason, now_ns)]

    def expire(self, now_ns: int) -> list[T]:
        """Ends the sequences that are idle or without a slot for too long. Returns the requests to refuse."""
        while self._idle:
            sequence, due_ns = next(iter(self._idle.items()))
            if due_ns > now_ns:
                break
            self.abort(sequence, EXPIRED, due_ns)
        if not self._timeouts:
            return []
        return [step for late in self._timeouts.pop_due(now_ns) for step in self.abort(late, TIMED_OUT, now_ns)]

    def next_expiry_ns(self) -> int | None:
        """Returns when `expire` next has work."""
        times = (next(iter(self._idle.values()), None), self._timeouts.earliest())
        return min((time for time in times if time is not None), default=None)

    def next_batch_ns(self, instance: K) -> int | None:
        """Returns when to try again after an empty `take_batch`, if nothing else arrives."""
        host = self._hosts.get(instance)
        return host.strategy.next_batch_ns() if host else None

    def stop_gathering(self) -> None:
        self._gathering = False
        for host in self._hosts.values():
            host.strategy.stop_gathering()

    def _update_counts(self, sequence: SequenceRecord[K, T], added: int) -> None:
        """Updates the counts of waiting requests, after a sequence's queue has grown by `added`."""
        self.waiting += added
        if sequence.host:
            sequence.host.depths.change(len(sequence.queue) - added, len(sequence.queue))

    def _advance(self, sequence: SequenceRecord[K, T], now_ns: int) -> None:
        """Moves a sequence on, if none of its requests runs: offers its next, closes it, or starts its idle time."""
        if sequence.running is not None or sequence.closed:
            return
        if sequence.queue:
            self._offer_next(sequence)
        elif not sequence.accepts:
            self._close(sequence)
        elif not sequence.unanswered and sequence not in self._idle:
            self._idle[sequence] = now_ns + self._policy.idle_ns

    def _offer_next(self, sequence: SequenceRecord[K, T]) -> None:
        if sequence.host and sequence.queue and sequence.running is None and not sequence.offered:
            sequence.offered = True
            step = next(iter(sequence.queue))
            self._prepare(step)
            sequence.host.strategy.offer(step, sequence.slot)

    def _withdraw_offer(self, sequence: SequenceRecord[K, T]) -> None:
        if sequence.host and sequence.offered:
            sequence.offered = False
            sequence.host.strategy.withdraw(next(iter(sequence.queue)))

    def _close(self, sequence: SequenceRecord[K, T]) -> None:
        """Frees a finished sequence's slot, and lets the next sequence with its id into the backlog."""
        host = sequence.host
        sequence.closed, sequence.host, sequence.state = True, None, None
        self._idle.pop(sequence, None)
        self._backlog.pop(sequence, None)
        self._timeouts.discard(sequence)
        if host:
            del host.sequences[sequence.slot]
            heapq.heappush(host.free_slots, sequence.slot)
            if sequence.ending and sequence.known_to_model and host.instance in self._hosts:
                self.abandoned.append((host.instance, sequence.id))
        same_id = self._by_id[sequence.id]
        was_first = next(iter(same_id)) is sequence
        del same_id[sequence]
        if not same_id:
            del self._by_id[sequence.id]
        elif was_first:
            self._backlog[next(iter(same_id))] = None
        self._fill_slots()

    def _fill_slots(self) -> None:
        """Moves sequences from the backlog to free slots, each on the instance that has the fewest."""
        while self._backlog and self._hosts:
            host = min(self._hosts.values(), key=lambda host: (host.retired, len(host.sequences)))
            if host.retired or len(host.sequences) == self._policy.slots:
                return
            sequence, _ = self._backlog.popitem(last=False)
            self._timeouts.discard(sequence)
            sequence.host = host
            sequence.slot = heapq.heappop(host.free_slots) if host.free_slots else len(host.sequences)
            host.sequences[sequence.slot] = sequence
            host.depths.change(0, len(sequence.queue))
            self._offer_next(sequence)
