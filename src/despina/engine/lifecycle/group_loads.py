"""Loads a worker group as one: when any member has to load, all members move to new workers."""

import asyncio
import collections
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from despina.core.errors import ServingError
from despina.engine.lifecycle.builder import AssignmentsByVersion, ModelBuilder
from despina.engine.lifecycle.registry import ModelRecord, ModelRegistry
from despina.engine.lifecycle.snapshot import ModelSnapshot
from despina.repository.overrides import LoadOverride

ReadMember = Callable[[ModelRecord, LoadOverride | None, str], Awaitable[ModelSnapshot]]  # the last is the group


@dataclass(frozen=True)
class GroupMemberLoad:
    """One member's part in a group's load: what it loads, and into which of the new workers."""

    snapshot: ModelSnapshot
    assignments: AssignmentsByVersion
    leader: ModelRecord  # the member that had to load
    leader_loaded: asyncio.Future[bool]

    async def abort(self) -> None:
        """Gives up the member's assignments, so that the workers can end without it."""
        await asyncio.gather(*(each.stop(0) for assignments in self.assignments.values() for each in assignments))


class GroupLoads:
    """Plans the loads of worker groups, and holds each member's part until that member's job takes it."""

    def __init__(self, registry: ModelRegistry, builder: ModelBuilder, read: ReadMember) -> None:
        self._registry = registry
        self._builder = builder
        self._read = read
        self._planning = asyncio.Lock()
        self._pending: dict[ModelRecord, collections.deque[GroupMemberLoad]] = {}  # that a job has yet to take
        # Each model's group when it was last read, so that a load on demand need not read the whole repository.
        self._last_groups: weakref.WeakKeyDictionary[ModelRecord, str] = weakref.WeakKeyDictionary()

    @property
    def is_planning(self) -> bool:
        return self._planning.locked()

    def take_pending(self, record: ModelRecord) -> GroupMemberLoad | None:
        loads = self._pending.get(record)
        if loads is None:
            return None
        if len(loads) == 1:
            del self._pending[record]
        return loads.popleft()

    async def plan(self, leader: ModelRecord, snapshot: ModelSnapshot) -> tuple[GroupMemberLoad, list[ModelRecord]]:
        """Assigns the whole group to new workers. Returns the part of `leader`, and the others that now have one.

        If another member has just planned a load, `leader` joins that one. Raises ServingError.
        """
        async with self._planning:
            if load := self.take_pending(leader):
                return load, []
            members = {leader: snapshot, **await self._read_other_members(leader, snapshot.draft.config.worker_group)}
            versions = [(each, version) for each in members.values() for version in each.draft.versions]
            assigned = iter(await self._builder.assign_workers(leader.namespace, versions))
            loaded = asyncio.get_running_loop().create_future()
            for record, each in members.items():
                assignments = {version: next(assigned) for version in each.draft.versions}
                load = GroupMemberLoad(each, assignments, leader, loaded)
                self._pending.setdefault(record, collections.deque()).append(load)
            own = self.take_pending(leader)
            assert own
            return own, list(members)[1:]

    async def close(self) -> None:
        loads, self._pending = self._pending, {}
        await asyncio.gather(*(load.abort() for queue in loads.values() for load in queue))

    async def _read_other_members(self, leader: ModelRecord, group: str) -> dict[ModelRecord, ModelSnapshot]:
        """Returns fresh snapshots of the group's other members, except those that were unloaded or cannot be read."""
        others = {}
        self._last_groups[leader] = group
        for record in self._registry:
            is_outside = record.snapshot and record.versions and record.snapshot.draft.config.worker_group != group
            if record is leader or record.namespace != leader.namespace or is_outside:
                continue
            if record.was_unloaded and not record.is_loading:
                continue
            if self._registry.is_offered(record) and self._last_groups.get(record, group) != group:
                continue  # if it has joined since, it brings the group along when it is loaded
            try:
                snapshot = await self._read(record, record.override, group)
            except ServingError:
                if not record.versions:
                    self._last_groups[record] = ""
                continue  # if it is asked to load, it says why it cannot
            self._last_groups[record] = snapshot.draft.config.worker_group
            if not snapshot.draft.is_ensemble and snapshot.draft.config.worker_group == group:
                others[record] = snapshot
        return others
