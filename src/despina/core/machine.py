"""Which CPUs, how many of them and how much memory this process may really use."""

import math
import os
from pathlib import Path


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The smaller of the affinity mask and the cgroup's quota: a container sees all of its host's cores."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_read(cgroups / group / "cpu.max").split() for group in _groups(membership)]
    quotas.append([_read(cgroups / "cpu" / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")])
    limits = [math.ceil(int(quota[0]) / int(quota[1])) for quota in quotas if quota and all(map(str.isdigit, quota))]
    return max(1, min([visible, *limits]))


def usable_memory(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The smaller of the machine's bytes and the cgroup's limit."""
    files = [
        *(cgroups / group / "memory.max" for group in _groups(membership)),
        cgroups / "memory/memory.limit_in_bytes",
    ]
    limits = [int(text) for file in files if (text := _read(file).strip()).isdigit()]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def has_intel_cpu(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    return "GenuineIntel" in _read(cpuinfo)


def _groups(membership: Path) -> list[Path]:
    """This process's cgroup, and those above it."""
    unified = next((line[3:] for line in _read(membership).splitlines() if line.startswith("0::")), "/")
    own = Path(unified.lstrip("/"))
    return [own, *own.parents]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
