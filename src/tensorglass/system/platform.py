"""Identifies the operating system and the processor, and opens the C library."""

import contextlib
import ctypes
import functools
import itertools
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


@functools.cache
def cpu_features() -> frozenset[str]:
    """Return the host CPU's ISA features, as Linux names them, or else as LLVM does.

    LLVM is asked last, since importing it takes longer than loading an engine.
    """
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("flags" if architecture() == "x86_64" else "Features"):
                return frozenset(line.replace("bmi1", "bmi").split())
    if sys.platform == "darwin":
        return frozenset({"dotprod"})  # Every Apple processor has it, and LLVM lists none of their features.
    from llvmlite import binding as llvm

    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


@functools.cache
def processor_name() -> str:
    """Return text that identifies the CPU model, from /proc/cpuinfo, or else just the platform and architecture."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        first_processor = itertools.takewhile(str.strip, lines)
        fields = (line.partition(":") for line in first_processor)
        return " ".join(
            value.strip() for name, _, value in fields if name.startswith(("model", "cpu family", "CPU part"))
        )
    return f"{sys.platform} {architecture()}"


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
