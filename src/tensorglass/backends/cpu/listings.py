"""A CPU kernel's LLVM IR and assembly, for people to read."""

import functools
import re
from collections.abc import Callable

from tensorglass.backends.cpu.builder import Module
from tensorglass.backends.cpu.builder.machine import assembly, llvm_ir
from tensorglass.backends.cpu.codegen import helper_module, kernel_module
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.backends.interface import Listing
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import Kernel

_DIRECTIVE = re.compile(r"\s+\.(file|section|text|p2align|globl|type|size)")
_LABEL_OF_CODE = re.compile(r"(?!\.?[lL]CPI)\w+:")


def listings_of(kernel: Kernel, dtypes: tuple[DType, ...], target: CpuTarget) -> list[Listing]:
    """Give a listing for each helper that the kernel calls, and then for the kernel."""
    module, symbol, *_ = kernel_module(kernel, dtypes, target)
    helpers = [_listing(x.symbol, functools.partial(helper_module, x, target)) for x in module.helpers]
    return [*helpers, _listing(symbol, lambda: module)]


def _listing(symbol: str, build: Callable[[], Module]) -> Listing:
    stages = {"LLVM IR": lambda: llvm_ir(build()), "assembly": lambda: assembly(build())}
    return Listing(symbol, stages, for_page=lambda: _instructions_first(assembly(build())))


def _instructions_first(listing: str) -> str:
    """Drop the directives and move the constant pool, with which LLVM starts, to the end."""
    lines = [line for line in listing.splitlines() if not _DIRECTIVE.match(line)]
    start = next((n for n, line in enumerate(lines) if _LABEL_OF_CODE.match(line)), 0)
    return "\n".join(lines[start:] + lines[:start])
