"""Finds how many CPU cores this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from tensorglass.system.openmp import before_binding


def usable_cpus() -> set[int]:
    """List the CPUs in this thread's affinity mask, as that was before OpenMP bound the thread, if it has."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return before_binding(set(os.sched_getaffinity(0)))


def available_cores(root: Path = Path("/")) -> int:
    """Count the usable CPUs, capped by the tightest cgroup quota that applies."""
    cores = len(usable_cpus())
    # Round down, since a thread pool that spins past its quota is throttled as a whole.
    return max(1, min([cores, *(math.floor(quota) for quota in _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quota, in cores, of each cgroup (v1 or v2) that holds this process and sets one."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        relative = Path(group.lstrip("/"))
        for folder in (mount / part for part in (relative, *relative.parents)):
            if controllers:
                words = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
            else:
                words = _read(folder / "cpu.max").split()
            if len(words) == 2 and all(word.isdigit() and int(word) > 0 for word in words):
                yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    """Return a file's stripped text, or an empty string if it can't be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
