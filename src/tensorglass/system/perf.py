"""Reads Linux's performance counters, and writes the symbol map from which `perf` names generated code."""

import contextlib
import ctypes
import math
import os
import struct
import sys
from collections.abc import Iterable, Mapping

from tensorglass.system.platform import architecture

# Each is a type and a config of `perf_event_attr`.
HARDWARE = {"cycles": (0, 0), "instructions": (0, 1), "cache misses": (0, 3)}
_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
# Flag bits of `perf_event_attr`.
_INHERIT = 1 << 1
_EXCLUDE_KERNEL = 1 << 5
_EXCLUDE_HYPERVISOR = 1 << 6
_WITH_TIMES = 3  # PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING
_CLOSE_ON_EXEC = 8  # PERF_FLAG_FD_CLOEXEC


class PerfCounters:
    """A set of `perf_event_open` counters that count `events` in user space, over all of this process's threads.

    Creating one raises `OSError` where that is not allowed.
    """

    def __init__(self, events: Mapping[str, tuple[int, int]]) -> None:
        if sys.platform != "linux":
            raise OSError(0, "this is not Linux")
        self._files: list[list[int]] = [[] for _ in events]
        syscall = ctypes.CDLL(None, use_errno=True).syscall
        for files, (kind, config) in zip(self._files, events.values(), strict=True):
            flags = _INHERIT | _EXCLUDE_KERNEL | _EXCLUDE_HYPERVISOR
            attributes = struct.pack("IIQQQQQ16x", kind, 64, config, 0, 0, _WITH_TIMES, flags)
            for thread in os.listdir("/proc/self/task"):
                arguments = map(ctypes.c_long, (int(thread), -1, -1, _CLOSE_ON_EXEC))  # Any CPU, and no group.
                file = syscall(ctypes.c_long(_PERF_EVENT_OPEN[architecture()]), attributes, *arguments)
                if file >= 0:
                    files.append(file)
                elif os.path.exists(f"/proc/self/task/{thread}"):
                    code = ctypes.get_errno()
                    self.close()
                    raise OSError(code, os.strerror(code))

    def read(self) -> list[float]:
        """Return each event's total so far.

        A counter that is multiplexed with others gives an estimate, or NaN if it has never had the hardware.
        """
        totals = []
        for files in self._files:
            readings = [struct.unpack("3Q", os.read(file, 24)) for file in files]
            counted = [count * enabled / running for count, enabled, running in readings if running]
            never_scheduled = not counted and any(enabled for _, enabled, _ in readings)
            totals.append(math.nan if never_scheduled else sum(counted))
        return totals

    def close(self) -> None:
        for files in self._files:
            while files:
                os.close(files.pop())


def add_to_perf_map(symbols: Iterable[tuple[str, int, int]]) -> None:
    """Append (name, address, size) symbols to this process's perf map, so that `perf` can name generated code.

    The map is in /tmp because `perf` looks nowhere else.
    """
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    with contextlib.suppress(OSError), open(os.open(f"/tmp/perf-{os.getpid()}.map", flags, 0o600), "w") as file:
        file.write("".join(f"{address:x} {size:x} {name}\n" for name, address, size in symbols))
