"""Whose the measured memory is: each loaded model's, a template's, a load's, or the server's own."""

import asyncio
import functools
import os
import time
from collections import Counter
from collections.abc import Collection, Hashable, KeysView
from dataclasses import dataclass, field

from despina.engine.background import ThreadPool
from despina.engine.models.model import LoadedModel
from despina.engine.models.states import ModelState
from despina.engine.on_demand.meter import MOST_DRIFT, MemoryMeter
from despina.scheduling.eviction import MemoryUse
from despina.workers.process_worker import ProcessWorker
from despina.workers.templates.pool import TemplatePool, WarmTemplate

_LEAVING = (ModelState.DRAINING, ModelState.STOPPING, ModelState.STOPPED)


@dataclass(eq=False)
class Claim:
    """The bytes that are set aside for one load, until its model has been measured."""

    templates: Collection[Hashable]  # the keys of those that it needs
    size: int = 0
    began: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Account:
    """The memory of one loaded copy of a model version."""

    size: int  # an estimate, for as long as no worker of it has been measured
    first_size: int = 0  # right after its load
    loaded_at: float = field(default_factory=time.monotonic)
    pids: dict[int, WarmTemplate | None] = field(default_factory=dict)  # each with what it was forked from


class MemoryLedger:
    """Has an account for each copy from its load until its workers have ended, and a claim for each load."""

    def __init__(self, pool: TemplatePool) -> None:
        self.accounts: dict[LoadedModel, Account] = {}
        self.claims: set[Claim] = set()
        self.templates: dict[WarmTemplate, int] = {}  # the bytes of each, with those that its forks share with it
        self._pool = pool
        self._meter = MemoryMeter(os.getpid())
        self._thread = ThreadPool(1, "memory")
        self._others: dict[int, tuple[float, int]] = {}  # the processes of no model: when first seen, and their bytes
        self._in_server = 0  # the part of the server's own bytes that its models on threads are taken to have

    def use(self, without: Claim | None = None) -> MemoryUse:
        """Returns the memory in use by the last measurements, leaving out one claim."""
        resident = sum(size for each, size in self.templates.items() if not each.is_closed)
        draining = sum(self.templates.values()) - resident
        for model, account in self.accounts.items():
            if model.state in _LEAVING:
                draining += account.size
            else:
                resident += account.size
        claims = [claim for claim in self.claims if claim is not without and claim.size]
        # A process that has appeared during a load is most likely that load's worker.
        since = min((claim.began for claim in claims), default=float("inf"))
        starting = sum(size for seen, size in self._others.values() if seen > since)
        fixed = sum(size for _, size in self._others.values()) - starting - self._in_server
        loading = max(starting, sum(claim.size for claim in claims))
        return MemoryUse(max(fixed, 0) + MOST_DRIFT, resident, loading, draining)  # the readings may be off by that

    @property
    def running_bytes(self) -> int:
        """The bytes in use, without those of the models that have ended since the last measurement."""
        ended = sum(each.size for model, each in self.accounts.items() if model.state is ModelState.STOPPED)
        return self.use().total - MOST_DRIFT - ended

    @property
    def has_ended(self) -> bool:
        """Whether a model or a template has ended, which frees nothing until a measurement shows how much."""
        stopped = any(model.state is ModelState.STOPPED for model in self.accounts)
        return stopped or any(each.is_closed and each.ended.is_set() for each in self.templates)

    async def measure(self, only: Collection[LoadedModel] | None = None) -> None:
        """Measures new processes and the workers of `only`, or else the server and the workers whose turn it is."""
        stopped = {model for model in self.accounts if model.state is ModelState.STOPPED}
        ended = {each for each in self.templates if each.ended.is_set()}
        self.templates = dict.fromkeys(self._pool.templates.values(), 0) | self.templates
        workers: dict[int, float] = {}
        forks: dict[int, int] = {}
        for model, account in self.accounts.items():
            if model in stopped:
                continue
            if only is None or model in only:
                self._find_workers(model, account)
            worked = last_used(model, account) if only is None else 0.0
            for pid, template in account.pids.items():
                workers[pid] = max(worked, workers.get(pid, 0.0))
                if template and template.pid:
                    forks[pid] = template.pid
        wanted = {pid for model in only or () for pid in self.accounts[model].pids}
        wanted |= {forks[pid] for pid in wanted if pid in forks}
        read = functools.partial(self._meter.measure, workers, None if only is None else wanted, forks)
        templates = {each: each.pid for each in self.templates}
        sizes = await asyncio.get_running_loop().run_in_executor(self._thread, read)
        self.accounts = {model: each for model, each in self.accounts.items() if model not in stopped}
        self.templates = {
            each: sizes.pop(templates.get(each) or each.pid or 0, 0) for each in self.templates if each not in ended
        }
        self._assign(sizes, workers.keys())

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _find_workers(self, model: LoadedModel, account: Account) -> None:
        pids = {
            worker.pid: worker.template if isinstance(worker.template, WarmTemplate) else None
            for assignment in model.assignments
            for worker in assignment.workers
            if isinstance(worker, ProcessWorker) and worker.pid
        }
        account.pids = pids or account.pids
        for pid in account.pids:
            self._others.pop(pid, None)

    def _assign(self, sizes: dict[int, int], workers: KeysView[int]) -> None:
        """Shares each worker's bytes out among its models."""
        accounts, now = self.accounts.values(), time.monotonic()
        sharers = Counter(pid for account in accounts for pid in account.pids)
        for account in accounts:
            if workers >= account.pids.keys():  # else it has loaded during this measurement
                account.size = sum(sizes.get(pid, 0) // sharers[pid] for pid in account.pids) or account.size
        self._in_server = sum(account.size for account in accounts if not account.pids)
        self._others = {
            pid: (self._others.get(pid, (now, 0))[0], size)
            for pid, size in sizes.items()
            if pid not in workers and pid not in sharers
        }


def last_used(model: LoadedModel, account: Account) -> float:
    """Returns when the model last had work, by the monotonic clock."""
    return time.monotonic() if model.is_busy else max(account.loaded_at, model.statistics.last_ended_ns / 1e9)
