"""Starts native threads, on the cores that they may use and in their creator's floating-point mode."""

import ctypes
import struct
import sys
import threading
from typing import Any

from tensorglass.system.cores import usable_cpus
from tensorglass.system.platform import libc

_ThreadRoutine = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Larger than `fenv_t` on every supported system.
_FENV_BYTES = 64

# This is made from its bits, since arithmetic would give zero if the importing thread flushed subnormals.
(_SMALLEST_SUBNORMAL,) = struct.unpack("<d", struct.pack("<Q", 1))
_SMALLEST_NORMAL = sys.float_info.min
_MOST_OF_AN_ULP = 0.75 * sys.float_info.epsilon
_pack_results = struct.Struct("4d").pack


def float_mode() -> bytes:
    """Identify this thread's floating-point mode: how it rounds, and whether it flushes subnormals to zero.

    Python's floats obey the same control register as kernels do, which is MXCSR on x86-64 and FPCR on Arm. So a few
    results tell the modes apart on both, in less time than a call of `fegetenv` takes.
    """
    return _pack_results(
        _SMALLEST_SUBNORMAL * 2.0**100,  # Zero if operands are flushed.
        _SMALLEST_NORMAL * 0.5,  # Zero if results are.
        1.0 + _MOST_OF_AN_ULP,
        -1.0 - _MOST_OF_AN_ULP,
    )


def start_native_thread(function: int, argument: int) -> bool:
    """Run native code that never returns on a new thread, in this thread's floating-point mode.

    Returns False if the system refuses.
    """
    thread = ctypes.c_void_p()
    started = threading.Event()
    # Linux has a new thread inherit the mode, and macOS does not promise that.
    is_linux = sys.platform == "linux"
    routine = ctypes.c_void_p(function) if is_linux else _in_this_float_mode(function, started)
    if libc().pthread_create(ctypes.byref(thread), None, routine, ctypes.c_void_p(argument)):
        return False
    if is_linux:
        _set_affinity(thread, usable_cpus())
    else:
        started.wait()  # It must be done with Python before the interpreter can shut down.
    libc().pthread_detach(thread)
    return True


def _in_this_float_mode(function: int, started: threading.Event) -> Any:
    """Wrap a native thread routine so that it first takes on the present floating-point mode, and sets `started`."""
    environment = ctypes.create_string_buffer(_FENV_BYTES)
    libc().fegetenv(environment)

    def enter(argument: int) -> None:
        libc().fesetenv(environment)
        started.set()
        _ThreadRoutine(function)(argument)

    routine = _ThreadRoutine(enter)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(routine))  # The thread stays inside it for good.
    return routine


def _set_affinity(thread: ctypes.c_void_p, cpus: set[int]) -> None:
    """Let a thread run on `cpus`. It would otherwise inherit the core to which OpenMP has bound its creator."""
    words = max(cpus) // 64 + 1
    mask = sum(1 << cpu for cpu in cpus).to_bytes(8 * words, "little")
    libc().pthread_setaffinity_np(thread, ctypes.c_size_t(len(mask)), mask)


def init_mutex_and_condition(mutex: int, condition: int) -> None:
    """Initialize a pthread mutex and a condition variable at these addresses."""
    libc().pthread_mutex_init(ctypes.c_void_p(mutex), None)
    libc().pthread_cond_init(ctypes.c_void_p(condition), None)
