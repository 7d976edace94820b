"""Which system this is, and the few functions of its C library that the runtime needs."""

import contextlib
import ctypes
import functools
import os
import sys

from tensorglass.errors import UnsupportedSystem

_ARCHITECTURES = {("linux", "x86_64"): "x86_64", ("linux", "aarch64"): "aarch64", ("darwin", "arm64"): "aarch64"}


def architecture() -> str:
    """Return "x86_64" or "aarch64", and refuse the systems that the runtime is not written for."""
    system = (sys.platform, os.uname().machine if hasattr(os, "uname") else "any processor")
    if system not in _ARCHITECTURES:
        raise UnsupportedSystem(
            f"Tensorglass runs on Linux (x86-64 or Arm) and on macOS (Arm), not on {system[0]} ({system[1]})."
        )
    return _ARCHITECTURES[system]


def x86_features() -> set[str]:
    """By LLVM's names. LLVM itself is asked only if Linux won't say, since importing it takes longer than a load."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("flags"):
                return set(line.replace("bmi1", "bmi").split())
    from llvmlite import binding as llvm

    return {name for name, present in llvm.get_host_cpu_features().items() if present}


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def start_native_thread(function: int, argument: int) -> bool:
    """Run native code on a new thread that Python knows nothing of. Return False if the system refuses."""
    thread = ctypes.c_void_p()
    if libc().pthread_create(ctypes.byref(thread), None, ctypes.c_void_p(function), ctypes.c_void_p(argument)):
        return False
    libc().pthread_detach(thread)
    return True


def init_mutex_and_condition(mutex: int, condition: int) -> None:
    libc().pthread_mutex_init(ctypes.c_void_p(mutex), None)
    libc().pthread_cond_init(ctypes.c_void_p(condition), None)
