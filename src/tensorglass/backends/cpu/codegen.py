"""Dispatches each scheduled kernel to its emitter, and compiles it and its helpers to one object file each."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorglass.backends.cpu.builder import Helper, Module
from tensorglass.backends.cpu.builder.machine import ir_lock, object_file
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.backends.cpu.kernels.attention import emit_attention, emit_span_attention
from tensorglass.backends.cpu.kernels.bags import emit_bags
from tensorglass.backends.cpu.kernels.block_activations import emit_quantize_activations
from tensorglass.backends.cpu.kernels.block_matmul import emit_block_matmul
from tensorglass.backends.cpu.kernels.compaction import emit_compaction
from tensorglass.backends.cpu.kernels.convolution import emit_convolution
from tensorglass.backends.cpu.kernels.depthwise import emit_depthwise
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.fused_depthwise import emit_fused_depthwise
from tensorglass.backends.cpu.kernels.integer_convolution import emit_integer_convolution, emit_panel_sums
from tensorglass.backends.cpu.kernels.integer_depthwise import emit_integer_depthwise
from tensorglass.backends.cpu.kernels.loops import emit_loops
from tensorglass.backends.cpu.kernels.matmul import emit_matmul
from tensorglass.backends.cpu.kernels.paged_attention import emit_paged_attention
from tensorglass.backends.cpu.kernels.paired_matmul import emit_paired_matmul
from tensorglass.backends.cpu.kernels.paired_packing import emit_pack_rows, emit_pair_terms
from tensorglass.backends.cpu.kernels.planar_convolution import emit_planar_convolution
from tensorglass.backends.cpu.kernels.quantization import emit_quantize
from tensorglass.backends.cpu.kernels.recurrence import emit_recurrence
from tensorglass.backends.cpu.kernels.sampling import emit_sampling
from tensorglass.backends.cpu.kernels.scaled_block_matmul import emit_scaled_block_matmul
from tensorglass.backends.cpu.kernels.scans import emit_scan
from tensorglass.backends.cpu.kernels.searching import emit_search
from tensorglass.backends.cpu.kernels.sorting import emit_sort
from tensorglass.backends.cpu.kernels.suppression import emit_suppression
from tensorglass.backends.cpu.kernels.winograd import emit_winograd_input, emit_winograd_output
from tensorglass.backends.cpu.kernels.winograd_convolution import emit_winograd_convolution
from tensorglass.backends.cpu.kernels.winograd_line import emit_winograd_line
from tensorglass.backends.cpu.kernels.winograd_matmul import emit_winograd_matmul
from tensorglass.backends.interface import CompiledKernel, HelperCache
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.ir.types import DType
from tensorglass.memory.booking import bookings_in
from tensorglass.program.program import Code
from tensorglass.schedule import kernels
from tensorglass.schedule.kernels import Kernel

_EMITTERS: dict[type, Callable[[KernelFrame, Any], CpuWorkload]] = {
    kernels.LoopKernel: emit_loops,
    kernels.MatMulKernel: emit_matmul,
    kernels.PairedMatMulKernel: emit_paired_matmul,
    kernels.PackRowsKernel: emit_pack_rows,
    kernels.PairTermsKernel: emit_pair_terms,
    kernels.ConvolutionKernel: emit_convolution,
    kernels.DepthwiseKernel: emit_depthwise,
    kernels.FusedDepthwiseKernel: emit_fused_depthwise,
    kernels.PlanarConvolutionKernel: emit_planar_convolution,
    kernels.WinogradConvolutionKernel: emit_winograd_convolution,
    kernels.WinogradInputKernel: emit_winograd_input,
    kernels.WinogradMatMulKernel: emit_winograd_matmul,
    kernels.WinogradOutputKernel: emit_winograd_output,
    kernels.WinogradLineKernel: emit_winograd_line,
    kernels.AttentionKernel: emit_attention,
    kernels.SpanAttentionKernel: emit_span_attention,
    kernels.PagedAttentionKernel: emit_paged_attention,
    kernels.BlockMatMulKernel: emit_block_matmul,
    kernels.ScaledBlockMatMulKernel: emit_scaled_block_matmul,
    kernels.IntegerConvolutionKernel: emit_integer_convolution,
    kernels.IntegerDepthwiseKernel: emit_integer_depthwise,
    kernels.PanelSumsKernel: emit_panel_sums,
    kernels.QuantizeKernel: emit_quantize,
    kernels.QuantizeActivationsKernel: emit_quantize_activations,
    kernels.ScanKernel: emit_scan,
    kernels.SortKernel: emit_sort,
    kernels.SearchKernel: emit_search,
    kernels.CompactionKernel: emit_compaction,
    kernels.BagKernel: emit_bags,
    kernels.SamplingKernel: emit_sampling,
    kernels.SuppressionKernel: emit_suppression,
    kernels.RecurrenceKernel: emit_recurrence,
}


class CpuKernelModule(NamedTuple):
    """A kernel as LLVM IR, with the frame that recorded its size arguments and scratch space, and its workload."""

    module: Module
    symbol: str
    frame: KernelFrame
    workload: CpuWorkload


def kernel_module(kernel: Kernel, dtypes: tuple[DType, ...], target: CpuTarget) -> CpuKernelModule:
    """Emit the LLVM IR of a kernel whose buffers have `dtypes`. Its symbol is its kind and a hash of that IR."""
    module = Module(target)
    with module.function("kernel", 4) as b:
        frame = KernelFrame(b, dtypes)
        workload = _EMITTERS[type(kernel)](frame, kernel)
    digest = hashlib.sha256(module.text().encode()).hexdigest()
    symbol = f"{kernel.kind}_{digest[:16]}"
    module.rename("kernel", symbol)
    return CpuKernelModule(module, symbol, frame, workload)


def helper_module(helper: Helper, target: CpuTarget) -> Module:
    module = Module(target)
    helper.define(module)
    return module


@tracing.span(Kind.COMPILE, "generate a kernel")
def generate_kernel(kernel: Kernel, dtypes: tuple[DType, ...], target: CpuTarget, cache: HelperCache) -> CompiledKernel:
    """Compile a kernel to machine code, along with any helper that it calls and that `cache` lacks."""
    with ir_lock.held:
        module, symbol, frame, workload = kernel_module(kernel, dtypes, target)
    helpers = tuple(cached_helper(helper, target, cache) for helper in module.helpers)
    scratch = {tuple(map(str, key)): booking.size for key, booking in bookings_in(frame.registry).items()}
    return CompiledKernel(
        code=Code(symbol, object_file(module)),
        helpers=helpers,
        tasks=workload.tasks,
        work=workload.work,
        sizes=tuple(frame.sizes),
        scratch=scratch,
    )


def cached_helper(helper: Helper, target: CpuTarget, cache: HelperCache) -> Code:
    return cache(helper.symbol, lambda: generate_helper(helper, target))


@tracing.span(Kind.COMPILE, "generate a helper")
def generate_helper(helper: Helper, target: CpuTarget) -> Code:
    with ir_lock.held:
        module = helper_module(helper, target)
    return Code(helper.symbol, object_file(module))
