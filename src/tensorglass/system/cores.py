"""Finds how many CPU cores this process may use."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from tensorglass.system.cgroups import cgroup_folders, read_text
from tensorglass.system.openmp import before_binding


def usable_cpus() -> set[int]:
    """List the CPUs in this thread's affinity mask, as that was before OpenMP bound the thread, if it has."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return before_binding(set(os.sched_getaffinity(0)))


def available_cores(root: Path = Path("/")) -> int:
    """Count the physical cores of the usable CPUs, capped by the tightest cgroup quota that applies.

    The hardware threads of a core share its vector units and caches, so a second one gains a kernel nothing.
    """
    cores = len({_core_of(cpu, root) for cpu in usable_cpus()})
    # Round down, since a thread pool that spins past its quota is throttled as a whole.
    return max(1, min([cores, *(math.floor(quota) for quota in _quotas(root))]))


@functools.cache
def _core_of(cpu: int, root: Path) -> str:
    """Name a CPU's physical core by the CPUs that share it. Where the system does not say, it is a core of its own."""
    return read_text(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)


def _quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quota, in cores, of each cgroup (v1 or v2) that holds this process and sets one."""
    for folder, version in cgroup_folders("cpu", root):
        if version == 1:
            words = [read_text(folder / "cpu.cfs_quota_us"), read_text(folder / "cpu.cfs_period_us")]
        else:
            words = read_text(folder / "cpu.max").split()
        if len(words) == 2 and all(word.isdigit() and int(word) > 0 for word in words):
            yield int(words[0]) / int(words[1])
