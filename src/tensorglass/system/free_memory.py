"""Finds how much more memory this process can use. Linux grants more than that, and kills the process that uses it."""

import math
import re
from pathlib import Path

from tensorglass.errors import OutOfMemory
from tensorglass.system.cgroups import cgroup_folders, read_text

# A smaller request is not worth reading the system's files for.
MIN_CHECKED_BYTES = 64 << 20
# For each version of cgroups: the file with the limit, and the line of `memory.stat` with what can't be reclaimed.
_CGROUP_NAMES = {1: ("memory.limit_in_bytes", "total_rss"), 2: ("memory.max", "anon")}


def require_memory(size: int, purpose: str) -> None:
    """Raise `OutOfMemory` if the system is known to lack `size` bytes. `purpose` says what they are needed to do."""
    if size >= MIN_CHECKED_BYTES and size > (available := available_memory()):
        raise OutOfMemory(
            f"There is not enough memory to {purpose}: that takes {size:,} bytes, and {available:,} are available. "
            "Free some memory, or choose a lower precision."
        )


def available_memory(root: Path = Path("/")) -> float:
    """Count the bytes that are free or can be reclaimed, swap included. It is infinite if the system does not say."""
    system = _counts(root / "proc/meminfo")
    rooms = [system.get("MemAvailable", math.inf) * 1024]
    for folder, version in cgroup_folders("memory", root):
        limit_file, used_line = _CGROUP_NAMES[version]
        limit = read_text(folder / limit_file)
        if limit.isdecimal():
            rooms.append(int(limit) - _counts(folder / "memory.stat").get(used_line, 0))
    return max(min(rooms), 0) + system.get("SwapFree", 0) * 1024


def _counts(path: Path) -> dict[str, int]:
    """Read a file that has a name and a number on each line."""
    return {name: int(count) for name, count in re.findall(r"^(\w+):?\s+(\d+)", read_text(path), re.MULTILINE)}
