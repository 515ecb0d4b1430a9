"""How many CPUs this process may really use."""

import math
import os
from pathlib import Path


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The smaller of the affinity mask and the cgroup's quota: a container sees all of its host's cores."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    unified = next((line[3:] for line in _read(membership).splitlines() if line.startswith("0::")), "/")
    own = Path(unified.lstrip("/"))
    quotas = [_read(cgroups / group / "cpu.max").split() for group in (own, *own.parents)]
    quotas.append([_read(cgroups / "cpu" / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")])
    limits = [math.ceil(int(quota[0]) / int(quota[1])) for quota in quotas if quota and all(map(str.isdigit, quota))]
    return max(1, min([visible, *limits]))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
