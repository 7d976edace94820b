"""The core count and the supported systems."""

import os
import sys

import pytest

import tensorglass as tg
from tensorglass.system import platform
from tensorglass.system.cores import available_cores


def _siblings(of_cpu):
    return {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": of_cpu(cpu) for cpu in range(16)}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        (_siblings(lambda cpu: f"{cpu % 8},{cpu % 8 + 8}"), 8),
        (_siblings(lambda cpu: f"{cpu},{cpu + 16}"), 16),  # The affinity has one thread of each core.
        (_siblings(lambda cpu: f"{cpu & ~1}-{cpu | 1}" if cpu < 12 else str(cpu)), 10),  # Small cores have one.
        (
            _siblings(lambda cpu: f"{cpu & ~1}-{cpu | 1}")
            | {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "6 1"},
            6,
        ),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 16),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "350000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "800000 100000",
            },
            3,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "3:memory:/x\n2:cpu,cpuacct:/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            4,
        ),
        (
            {
                "proc/self/cgroup": "2:cpu:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            16,
        ),
    ],
)
def test_cores_follow_the_topology_the_affinity_and_the_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_cores(tmp_path) == cores


def test_other_systems_are_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(tg.UnsupportedSystem, match="not on win32"):
        platform.architecture()
