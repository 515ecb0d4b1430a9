"""The memory of each model's workers, measured in a thread, and only while somebody asks for it."""

import asyncio
import collections
import os
import time
from collections.abc import Collection, Sequence

from despina.core.system.gpus import Gpu
from despina.engine.background import spawn
from despina.engine.models.model import LoadedModel
from despina.engine.on_demand.meter import read_pss
from despina.workers.gpus.nvml import memory_by_process

_SHORTEST_PAUSE_SECONDS = 4.0
_CPU_SHARE = 0.02  # of a core; the kernel walks all pages of a process for each reading

Place = tuple[int, Gpu | None]  # a process, and a GPU or None for main memory


class MemoryMeter:
    """Keeps the latest reading of each worker. Models that share a worker each get an equal part of it."""

    def __init__(self) -> None:
        self._bytes: dict[Place, int | None] = {}
        self._users: collections.Counter[Place] = collections.Counter()
        self._is_measuring = False
        self._due = 0.0

    def refresh(self, models: Sequence[LoadedModel]) -> None:
        """Begins to measure all workers if that is due, and otherwise only the new ones. It does not wait."""
        self._users = collections.Counter(place for model in models for place in _places(model))
        self._bytes = {place: size for place, size in self._bytes.items() if place in self._users}
        is_due = time.monotonic() >= self._due
        wanted = [place for place in self._users if is_due or place not in self._bytes]
        if wanted and not self._is_measuring:
            self._is_measuring = True
            spawn(self._measure(wanted, is_due), lambda error: None)  # which has been logged

    def describe(self, model: LoadedModel) -> dict[str, int | None]:
        """Returns `memory_bytes` and `gpu_memory_bytes`, each None if it is not known."""

        def total(places: list[Place]) -> int | None:
            parts = [size // self._users[each] for each in places if (size := self._bytes.get(each))]
            return sum(parts) if parts else None

        places = _places(model)
        return {
            "memory_bytes": total([each for each in places if not each[1]]),
            "gpu_memory_bytes": total([each for each in places if each[1]]),
        }

    async def _measure(self, places: Collection[Place], is_all: bool) -> None:
        try:
            sizes, cpu_seconds = await asyncio.to_thread(_read, places)
        finally:
            self._is_measuring = False
        self._bytes |= {place: size for place, size in sizes.items() if place in self._users}
        if is_all:
            self._due = time.monotonic() + max(_SHORTEST_PAUSE_SECONDS, cpu_seconds / _CPU_SHARE)


def _places(model: LoadedModel) -> set[Place]:
    """Returns where the model holds memory. That of a worker within the server cannot be told from the server's."""
    workers = [(each.worker.pid, each.spec.gpu) for each in model.instances]
    workers += [(worker.pid, None) for each in model.assignments for worker in each.workers]  # shared weights too
    return {(pid, device) for pid, gpu in workers if pid and pid != os.getpid() for device in (None, gpu)}


def _read(places: Collection[Place]) -> tuple[dict[Place, int | None], float]:
    """Returns the bytes in each place, and the CPU time that reading them took."""
    began = time.thread_time()
    on_gpus = {gpu: memory_by_process(gpu) for gpu in {gpu for _, gpu in places} if gpu}
    sizes = {(pid, gpu): on_gpus[gpu].get(pid) if gpu else read_pss(pid) for pid, gpu in places}
    return sizes, time.thread_time() - began
