"""The memory that a process can still use, as Linux states it."""

import math

import pytest

from tensorglass.system.free_memory import available_memory

MEMINFO = {"proc/meminfo": "MemTotal:  100 kB\nMemAvailable:   8 kB\nSwapFree:  1 kB\n"}
VERSION_1 = {"proc/self/cgroup": "4:memory:/a", "sys/fs/cgroup/memory/a/memory.limit_in_bytes": "3000"}
VERSION_2 = {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/memory.max": "max", "sys/fs/cgroup/a/memory.max": "5000"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        (MEMINFO, 9 * 1024),
        (MEMINFO | VERSION_1 | {"sys/fs/cgroup/memory/a/memory.stat": "cache 7\ntotal_rss 1000"}, 2000 + 1024),
        (MEMINFO | VERSION_2 | {"sys/fs/cgroup/a/memory.stat": "anon 1000\nfile 3000"}, 4000 + 1024),
    ],
    ids=["unknown", "system", "cgroup v1", "cgroup v2"],
)
def test_the_tightest_limit_counts_and_cached_files_do_not(files, expected, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == expected
