"""Generates the native code that reads the clock, and that writes a profile's timestamps."""

import time

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.ir.types import DType
from tensorglass.program.abi import Timestamp


def now(b: Builder) -> Value:
    """Read the monotonic clock, in nanoseconds."""
    timespec = b.stack_array(DType.I64, 2)
    b.call("clock_gettime", time.CLOCK_MONOTONIC, timespec)
    return timespec[0] * 10**9 + timespec[1]


def record_time(b: Builder, timestamps: Value, which: Timestamp) -> None:
    """Write the time to `timestamps[which]`, unless the address `timestamps` is zero."""
    with b.when(~b.equal(timestamps, 0), likely=False):
        b.pointer(timestamps)[which] = now(b)
