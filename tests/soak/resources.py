"""What a server at rest holds, and how far that may move over a run. Linux only."""

import collections
import contextlib
import errno
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from despina.core.ipc.arena import _LEASE_BYTES
from despina.core.limits import MIB
from tests.soak.faults import hosted_by
from tests.soak.http_client import Http, infer_message
from tests.soak.ledger import Request
from tests.soak.models import MODELS, VETERAN, WORKERS
from tests.support.server import is_janitor

WARM_BYTES = 64 * MIB  # of freed arena blocks, which each process may keep
_BLOCK_SIZES = 10  # that the traffic uses: 32 KiB to 8 MiB, and the sweep's


@dataclass(frozen=True)
class Reading:
    value: float
    slack: float = 0  # by how much a later reading may be higher
    most: float | None = None  # in place of a comparison, where the first reading says nothing about later ones


def sweep_arena(server, ledger):
    """Frees one block as large as all that the server keeps warm, which pushes out the others.

    What the server's range of the arena then holds is that block and whatever has leaked, so it needs no tolerance.
    """
    x = np.arange(WARM_BYTES // 2 // 8 + 1024).reshape(1, -1)
    request = ledger.begin(Request("large tensor, HTTP", "large", x, MODELS["large"].answer(x)))
    request.id, id = "sweep", request.id  # of one length, as the body then is
    with contextlib.closing(Http(server.http_address)) as http:
        http.send(infer_message(request, binary=True))
        ending = http.read_answer(request)
    request.id = id
    ledger.end(request, ending)


def bytes_by_lease(file):
    """The pages of the sparse arena that take memory, by the range that they lie in. The first is the server's."""
    found, end = collections.Counter(), 0
    with open(file, "rb", buffering=0) as arena:
        while True:
            try:
                start = arena.seek(end, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                return found
            end = arena.seek(start, os.SEEK_HOLE)
            found[start // _LEASE_BYTES] += end - start


def _descriptors(process):
    """Those of the arena, which has one more for each window that is mapped; and the others."""
    arena, others = [], []
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            (arena if "despina-arena" in os.readlink(link) else others).append(link)
    return sorted(arena, key=lambda link: int(link.name)), others


def _private_mib(process):
    """Returns a process's memory, without the arena and the libraries."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / MIB


def measure(server):
    """Raises psutil.Error or OSError if a worker ends meanwhile."""
    main = psutil.Process(server.process.pid)
    workers = [each for each in main.children(recursive=True) if not is_janitor(each)]
    veterans = [worker for worker in workers if VETERAN in hosted_by(worker)]
    windows, others = _descriptors(main)
    used = bytes_by_lease(windows[0])
    own = used.pop(0, 0)
    leases = windows[0].stat().st_size // _LEASE_BYTES
    return {
        "worker processes": Reading(len(workers)),
        "server's descriptors": Reading(len(others), slack=1),  # the first restored folder starts a janitor
        "workers' descriptors": Reading(sum(len(_descriptors(worker)[1]) for worker in workers)),
        # asyncio starts the threads of its pool as they are needed, and keeps them.
        "server's threads": Reading(main.num_threads(), slack=min(32, os.cpu_count() + 4) - 1),
        # The three models that stream or await start up to two each, when they first have to wait.
        "workers' threads": Reading(sum(worker.num_threads() for worker in workers), slack=6),
        # The allocators keep the pages of their busiest moment, and each memo fills up to its bound.
        "server's memory, MiB": Reading(_private_mib(main), slack=32),
        "oldest worker's memory, MiB": Reading(sum(map(_private_mib, veterans)), slack=24),
        "workers' memory, MiB": Reading(sum(map(_private_mib, workers)), slack=12 * len(workers)),
        "server's arena, KiB": Reading(own / 1024),
        "a worker's arena, most MiB": Reading(max(used.values(), default=0) / MIB, most=WARM_BYTES / MIB),
        "workers' ranges with pages": Reading(len(used), most=len(workers)),
        # A range is used again once its worker has gone. A model may have three times its instances, old and new.
        "ranges ever leased": Reading(leases, most=4 * WORKERS),
        # A window stays mapped, for the next worker with that range.
        "server's arena windows": Reading(len(windows), most=(leases + 2) * _BLOCK_SIZES),
    }


def limit(first, last):
    return first.value + first.slack if last.most is None else last.most


def growth(before, after):
    for name, last in after.items():
        if last.value > (most := limit(before[name], last)):
            yield f"{name}: {before[name].value:g} at first, and now {last.value:g}, which is over {most:g}"
