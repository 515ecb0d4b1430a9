"""Decides which models to unload, and whether a load has room, under a memory limit. Times are in seconds."""

import enum
import heapq
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

_SPARE_SHARE = 0.02  # of the limit, kept free so that a small model need not wait for another's worker to end
_MIN_RESIDENCY_SECONDS = 1.0
_MAX_RESIDENCY_SECONDS = 10.0


@dataclass(frozen=True, eq=False, slots=True)
class Resident:
    """What is unloaded as one: a model with all its versions, a worker group, or a template of workers."""

    key: Hashable
    size: int  # bytes
    last_used: float
    stays_until: float = 0.0  # the end of its minimum residency
    is_pinned: bool = False
    is_busy: bool = False
    needs: Collection[Hashable] = ()  # the keys of an ensemble's steps, or of a model's templates


@dataclass(frozen=True)
class MemoryUse:
    """The bytes of the server's process tree, by what will become of them."""

    fixed: int = 0  # the server itself, and its processes that are no model's and no template
    resident: int = 0
    loading: int = 0  # set aside for loads in progress
    draining: int = 0  # of unloaded models whose workers have yet to end

    @property
    def lasting(self) -> int:
        return self.fixed + self.resident + self.loading

    @property
    def total(self) -> int:
        return self.lasting + self.draining


class Verdict(enum.Enum):
    """What a load that asks for room is to do."""

    BEGIN = enum.auto()
    AWAIT_DRAINS = enum.auto()  # the room is its own, once the unloaded models have ended
    WAIT = enum.auto()  # for busy or newly loaded models; nothing is unloaded for it yet
    CANNOT_FIT = enum.auto()


def residency_seconds(load_seconds: float) -> float:
    """Returns how long a model stays at least, so that models which take turns spend most of their time serving."""
    return min(max(2 * load_seconds, _MIN_RESIDENCY_SECONDS), _MAX_RESIDENCY_SECONDS)


@dataclass(frozen=True)
class EvictionPolicy:
    """Unloads the least recently used first. Each list of victims has an ensemble before its steps."""

    limit: int
    idle_seconds: float = 0.0  # 0 for never

    def has_room(self, size: int, use: MemoryUse) -> bool:
        return use.total + size <= self.limit

    def has_spare_room(self, use: MemoryUse) -> bool:
        return use.lasting <= self.limit * (1 - _SPARE_SHARE)

    def most_room(self, use: MemoryUse, residents: Sequence[Resident], held: Collection[Hashable] = ()) -> int:
        """Returns the bytes that would be free with only the pinned and `held` models, and their steps, left."""
        by_key = {each.key: each for each in residents}
        staying = {each for each in residents if each.is_pinned or each.key in held}
        while more := {by_key[key] for each in staying for key in each.needs if key in by_key} - staying:
            staying |= more
        return self.limit - use.fixed - sum(each.size for each in staying)

    def plan_load(
        self,
        least: int,
        likely: int,
        use: MemoryUse,
        residents: Sequence[Resident],
        now: float,
        held: Collection[Hashable] = (),
    ) -> tuple[Verdict, list[Resident]]:
        """Returns what a load of at `least` and `likely` so many bytes is to do, and whom to unload for it now.

        `held` are the keys of the models that cannot go before this load has ended.
        """
        room = self.most_room(use, residents, held)
        if least > room:
            return Verdict.CANNOT_FIT, []
        size = min(likely, room)
        if self.has_room(size, use):
            return Verdict.BEGIN, []
        excess = use.lasting + size - self.limit
        victims = _least_recently_used(residents, [each for each in residents if each.key not in held], excess, now)
        return (Verdict.AWAIT_DRAINS, victims) if sum(each.size for each in victims) >= excess else (Verdict.WAIT, [])

    def over_limit(self, use: MemoryUse, residents: Sequence[Resident], now: float) -> list[Resident]:
        """Returns whom to unload after a measurement, to come back under the limit and keep a little spare."""
        if (excess := use.lasting - self.limit) > 0:
            room = self.most_room(use, residents)
            # One that has outgrown the limit has to go in any case, and that may spare the others.
            outgrown = [each for each in residents if each.size > room or (each.needs and not each.size)]
            victims = _least_recently_used(residents, outgrown, excess, now)
            return victims if room > 0 and victims else _least_recently_used(residents, residents, excess, now)
        spare = int(self.limit * _SPARE_SHARE)
        return _least_recently_used(residents, [each for each in residents if each.size <= spare], excess + spare, now)

    def idle(self, residents: Sequence[Resident], now: float) -> list[Resident]:
        """Returns those that have not been used for `idle_seconds`."""
        unused = [each for each in residents if 0 < self.idle_seconds <= now - each.last_used]
        return _in_eviction_order(residents, unused, now)


def _least_recently_used(
    residents: Sequence[Resident], candidates: Sequence[Resident], excess: int, now: float
) -> list[Resident]:
    """Returns the first `candidates` that together free `excess` bytes, or else all that may go."""
    chosen = []
    for each in _in_eviction_order(residents, candidates, now) if excess > 0 else ():
        chosen.append(each)
        if (excess := excess - each.size) <= 0:
            break
    useful: dict[Hashable, Resident] = {}
    for each in reversed(chosen):  # an ensemble frees nothing, unless a step goes with it
        if each.size or any(key in useful for key in each.needs):
            useful[each.key] = each
    return list(reversed(useful.values()))


def _in_eviction_order(residents: Sequence[Resident], candidates: Sequence[Resident], now: float) -> list[Resident]:
    """Returns the `candidates` that may go now, least recently used first, but each after the ensembles above it."""
    users = Counter(key for each in residents for key in set(each.needs))
    free = [each for each in candidates if not (each.is_pinned or each.is_busy or now < each.stays_until)]
    entries = {each.key: (each.last_used, position, each) for position, each in enumerate(free)}
    ready = sorted(entry for key, entry in entries.items() if key not in users)  # which makes it a heap
    order = []
    while ready:
        order.append(heapq.heappop(ready)[2])
        for key in set(order[-1].needs):
            users[key] -= 1
            if not users[key] and key in entries:
                heapq.heappush(ready, entries[key])
    return order
