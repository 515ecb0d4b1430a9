"""Whose the measured memory is: each loaded model's, a load's, or the server's own."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import KeysView
from dataclasses import dataclass, field

from despina.engine.background import ThreadPool
from despina.engine.models.model import LoadedModel
from despina.engine.models.states import ModelState
from despina.engine.on_demand.meter import MemoryMeter
from despina.scheduling.eviction import MemoryUse

_LEAVING = (ModelState.DRAINING, ModelState.STOPPING)


@dataclass(eq=False)
class Claim:
    """The bytes that are set aside for one load, until its model has been measured."""

    size: int = 0
    began: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Account:
    """The memory of one loaded copy of a model version."""

    size: int  # an estimate, for as long as no worker of it has been measured
    loaded_at: float = field(default_factory=time.monotonic)
    pids: frozenset[int] = frozenset()


class MemoryLedger:
    """Has an account for each copy from its load until its workers have ended, and a claim for each load."""

    def __init__(self) -> None:
        self.accounts: dict[LoadedModel, Account] = {}
        self.claims: set[Claim] = set()
        self._pid = os.getpid()
        self._meter = MemoryMeter(self._pid)
        self._thread = ThreadPool(1, "memory")
        self._others: dict[int, tuple[float, int]] = {}  # the processes of no model: when first seen, and their bytes
        self._in_server = 0  # the part of the server's own bytes that its models on threads are taken to have

    def use(self, without: Claim | None = None) -> MemoryUse:
        """Returns the memory in use by the last measurements, leaving out one claim."""
        resident = draining = 0
        for model, account in self.accounts.items():
            if model.state in _LEAVING:
                draining += account.size
            elif model.state is not ModelState.STOPPED:
                resident += account.size
        claims = [claim for claim in self.claims if claim is not without and claim.size]
        # A process that has appeared during a load is most likely that load's worker.
        since = min((claim.began for claim in claims), default=float("inf"))
        starting = sum(size for seen, size in self._others.values() if seen > since)
        fixed = sum(size for _, size in self._others.values()) - starting - self._in_server
        return MemoryUse(max(fixed, 0), resident, max(starting, sum(claim.size for claim in claims)), draining)

    async def measure(self, only: LoadedModel | None = None) -> None:
        """Measures the workers of one model, or else the server and the workers whose turn it is."""
        workers: dict[int, float] = {}
        for model, account in self.accounts.items():
            if only is None or model is only:
                pids = {each.worker.pid for assignment in model.assignments for each in assignment.instances}
                account.pids = frozenset(pid for pid in pids if pid and pid != self._pid) or account.pids
                for pid in account.pids:
                    self._others.pop(pid, None)
            worked = 0.0 if only else last_used(model, account)
            for pid in account.pids:
                workers[pid] = max(worked, workers.get(pid, 0.0))
        wanted = self.accounts[only].pids if only else None
        sizes = await asyncio.get_running_loop().run_in_executor(self._thread, self._meter.measure, workers, wanted)
        self._assign(sizes, workers.keys())

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _assign(self, sizes: dict[int, int], workers: KeysView[int]) -> None:
        """Shares each worker's bytes out among its models, and closes the accounts of those that have stopped."""
        accounts = {model: each for model, each in self.accounts.items() if model.state is not ModelState.STOPPED}
        sharers = Counter(pid for account in accounts.values() for pid in account.pids)
        for account in accounts.values():
            if workers >= account.pids:  # else it has loaded during this measurement
                account.size = sum(sizes.get(pid, 0) // sharers[pid] for pid in account.pids) or account.size
        self.accounts, now = accounts, time.monotonic()
        self._in_server = sum(account.size for account in accounts.values() if not account.pids)
        self._others = {
            pid: (self._others.get(pid, (now, 0))[0], size)
            for pid, size in sizes.items()
            if pid not in workers and pid not in sharers
        }


def last_used(model: LoadedModel, account: Account) -> float:
    """Returns when the model last had work, by the monotonic clock."""
    return time.monotonic() if model.is_busy else max(account.loaded_at, model.statistics.last_ended_ns / 1e9)
