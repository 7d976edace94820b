"""Generates the code that finds the default thread count, by the rule of `system/cores.py`."""

import os

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.builder.symbols import constant_text
from tensorglass.export.runtime.functions import GeneratedFunction, call_for_int, is_set, is_zero, return_if
from tensorglass.export.runtime.messages import TEXT_BYTES, append_number, append_text
from tensorglass.ir.types import DType
from tensorglass.program.abi import MAX_THREADS

_MAX_CPUS = 8192  # As many as Linux can be built for.
_LINE_BYTES = 64


@GeneratedFunction
def available_cores(b: Builder) -> Value:
    """Count the physical cores of the CPUs that this thread may use, capped by its container's quota."""
    mask = b.stack_array(DType.I64, _MAX_CPUS // 64)
    return_if(b, call_for_int(b, "sched_getaffinity", 0, _MAX_CPUS // 8, mask) < 0, 1)
    is_counted = b.stack_array(DType.BOOL, _MAX_CPUS)
    b.call("memset", is_counted, 0, _MAX_CPUS)
    cores = b.variable(0)
    with b.loop(_MAX_CPUS) as cpu, b.when(is_set(b, (mask[cpu // 64] >> cpu % 64) & 1)):
        core = _core_of(b, cpu) % _MAX_CPUS
        cores.value += b.convert(~is_counted[core], DType.I64)
        is_counted[core] = True
    return b.maximum(b.minimum(cores.value, _quota(b)), 1)


def _core_of(b: Builder, cpu: Value) -> Value:
    """Name a CPU's physical core by its first hardware thread. Where the system does not say, that is the CPU."""
    path = b.stack_array(DType.U8, TEXT_BYTES)
    end = append_text(b, path, 0, constant_text(b, "/sys/devices/system/cpu/cpu"))
    end = append_number(b, path, end, cpu)
    append_text(b, path, end, constant_text(b, "/topology/thread_siblings_list"))
    siblings = b.stack_array(DType.I64, 2)
    siblings[0] = cpu
    _read_two_numbers(b, path, siblings)
    return siblings[0]


def _quota(b: Builder) -> Value:
    """Give the whole cores in the quota of the cgroup that is mounted as the root, which a container's is."""
    numbers = b.stack_array(DType.I64, 3)  # The quota, the period, and room for the second number of a file.
    numbers[0] = 0
    numbers[1] = 0
    _read_two_numbers(b, constant_text(b, "/sys/fs/cgroup/cpu.max"), numbers)
    with b.when(is_zero(b, numbers[0])):
        _read_two_numbers(b, constant_text(b, "/sys/fs/cgroup/cpu/cpu.cfs_quota_us"), numbers)
        _read_two_numbers(b, constant_text(b, "/sys/fs/cgroup/cpu/cpu.cfs_period_us"), numbers + 1)
    has_quota = (numbers[0] > 0) & (numbers[1] > 0)
    return b.where(has_quota, b.minimum(numbers[0] // numbers[1], MAX_THREADS), MAX_THREADS)


@GeneratedFunction
def _read_two_numbers(b: Builder, path: Value, numbers: Pointer) -> None:
    """Read the numbers with which a file starts. A word counts as zero, and a missing file changes nothing."""
    file = call_for_int(b, "open", path, os.O_RDONLY | os.O_CLOEXEC)
    return_if(b, file < 0)
    line = b.stack_array(DType.U8, _LINE_BYTES)
    length = b.call("read", file, line, _LINE_BYTES - 1)
    b.call("close", file)
    return_if(b, length <= 0)
    line[length] = 0
    rest = b.stack_array(DType.I64, 1)
    numbers[0] = b.call("strtol", line, rest, 10)
    numbers[1] = b.call("strtol", rest[0], rest, 10)
