"""Linux's performance counters, and the map from which `perf` names generated code."""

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
_INHERIT, _EXCLUDE_KERNEL, _EXCLUDE_HYPERVISOR = 1 << 1, 1 << 5, 1 << 6
_WITH_TIMES, _CLOSE_ON_EXEC = 3, 8


class PerfCounters:
    """Counts in user space over all of this process's threads. Raises `OSError` where that is not allowed."""

    def __init__(self, events: Mapping[str, tuple[int, int]]) -> None:
        if sys.platform != "linux":
            raise OSError(0, "this is not Linux")
        self._files: list[list[int]] = [[] for _ in events]
        syscall = ctypes.CDLL(None, use_errno=True).syscall
        for files, (kind, config) in zip(self._files, events.values(), strict=True):
            flags = _INHERIT | _EXCLUDE_KERNEL | _EXCLUDE_HYPERVISOR
            attributes = struct.pack("IIQQQQQ16x", kind, 64, config, 0, 0, _WITH_TIMES, flags)
            for thread in os.listdir("/proc/self/task"):
                words = map(ctypes.c_long, (int(thread), -1, -1, _CLOSE_ON_EXEC))
                if (file := syscall(ctypes.c_long(_PERF_EVENT_OPEN[architecture()]), attributes, *words)) >= 0:
                    files.append(file)
                elif os.path.exists(f"/proc/self/task/{thread}"):
                    code = ctypes.get_errno()
                    self.close()
                    raise OSError(code, os.strerror(code))

    def read(self) -> list[float]:
        """The totals so far. Where the hardware is shared they are estimates, and NaN if it has never counted."""
        totals = []
        for files in self._files:
            readings = [struct.unpack("3Q", os.read(file, 24)) for file in files]
            counted = [count * enabled / running for count, enabled, running in readings if running]
            totals.append(sum(counted) if counted or not any(enabled for _, enabled, _ in readings) else math.nan)
        return totals

    def close(self) -> None:
        for files in self._files:
            while files:
                os.close(files.pop())


def add_to_perf_map(symbols: Iterable[tuple[str, int, int]]) -> None:
    """Each is a name, an address and a size. `perf` looks only in this one place."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    with contextlib.suppress(OSError), open(os.open(f"/tmp/perf-{os.getpid()}.map", flags, 0o600), "w") as file:
        file.write("".join(f"{address:x} {size:x} {name}\n" for name, address, size in symbols))
