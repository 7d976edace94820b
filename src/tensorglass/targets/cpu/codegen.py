"""Compiles each distinct kernel once, to an object file of its own."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorglass.ir.sizes import Symbol
from tensorglass.ir.types import DType
from tensorglass.memory.booking import Booking, bookings_in
from tensorglass.memory.maps import Key
from tensorglass.program.program import Code
from tensorglass.schedule import kernels
from tensorglass.schedule.kernels import Kernel
from tensorglass.targets.cpu.attention import emit_attention
from tensorglass.targets.cpu.builder import Helper, Module
from tensorglass.targets.cpu.builder.machine import object_file
from tensorglass.targets.cpu.convolution import emit_convolution, emit_depthwise
from tensorglass.targets.cpu.frame import Frame, Needs
from tensorglass.targets.cpu.isa import Target
from tensorglass.targets.cpu.launcher import Launcher
from tensorglass.targets.cpu.loops import emit_loops, emit_scan
from tensorglass.targets.cpu.matmul import emit_matmul
from tensorglass.targets.cpu.recurrence import emit_recurrence
from tensorglass.targets.cpu.sorting import emit_sort

_EMITTERS: dict[type, Callable[[Frame, Any], Needs]] = {
    kernels.LoopKernel: emit_loops,
    kernels.MatMulKernel: emit_matmul,
    kernels.ConvolutionKernel: emit_convolution,
    kernels.DepthwiseKernel: emit_depthwise,
    kernels.AttentionKernel: emit_attention,
    kernels.ScanKernel: emit_scan,
    kernels.SortKernel: emit_sort,
    kernels.RecurrenceKernel: emit_recurrence,
}


@dataclass(frozen=True)
class CompiledKernel:
    code: Code
    helpers: tuple[Helper, ...]
    needs: Needs
    symbols: tuple[Symbol, ...]
    scratch: Mapping[Key, Booking]  # For each thread.


def kernel_module(kernel: Kernel, dtypes: tuple[DType, ...], target: Target) -> tuple[Module, str, Frame, Needs]:
    """`dtypes` are those of the kernel's buffers."""
    module = Module(target)
    with module.function("kernel", 4) as b:
        frame = Frame(b, dtypes)
        needs = _EMITTERS[type(kernel)](frame, kernel)
    kind = type(kernel).__name__.removesuffix("Kernel").lower()
    symbol = f"{kind}_{hashlib.sha256(module.text().encode()).hexdigest()[:16]}"
    module.rename("kernel", symbol)
    return module, symbol, frame, needs


def helper_module(helper: Helper, target: Target) -> Module:
    module = Module(target)
    helper.define(module)
    return module


# An object file is a few kilobytes, so this keeps some megabytes at most.
@functools.lru_cache(maxsize=1024)
def compile_kernel(kernel: Kernel, dtypes: tuple[DType, ...], target: Target) -> CompiledKernel:
    module, symbol, frame, needs = kernel_module(kernel, dtypes, target)
    code = Code(symbol, object_file(module))
    return CompiledKernel(code, tuple(module.helpers), needs, tuple(frame.symbols), bookings_in(frame.registry))


@functools.cache
def compile_helper(helper: Helper, target: Target) -> Code:
    return Code(helper.symbol, object_file(helper_module(helper, target)))


def compile_launcher(target: Target) -> Code:
    return compile_helper(Launcher(), target)
