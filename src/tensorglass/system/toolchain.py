"""Finds the C compiler with which Triton builds its launchers. Nothing on a CPU needs one."""

import os
import shutil
import sysconfig
from pathlib import Path

from tensorglass.errors import UnsupportedSystem


def find_c_compiler() -> str:
    """Give the path of the compiler that Triton would use. Raises if it, or Python's headers, are missing."""
    chosen = os.environ.get("CC")
    compiler = shutil.which(chosen) if chosen else shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        problem = f"CC is {chosen!r}, which is no program" if chosen else "there is no gcc or clang"
        raise UnsupportedSystem(f"Triton needs a C compiler to launch kernels on a GPU, and {problem}.")
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.exists():
        raise UnsupportedSystem(f"Triton needs Python's headers to launch kernels on a GPU, and there is no {header}.")
    return compiler
