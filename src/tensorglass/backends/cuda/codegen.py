"""Generates a kernel's code for a GPU: the source of a Triton module, or the description of a cuBLAS or cuDNN call."""

import hashlib
from collections.abc import Callable
from typing import Any

from tensorglass.backends.cuda.kernels.attention import emit_attention
from tensorglass.backends.cuda.kernels.bags import emit_bags
from tensorglass.backends.cuda.kernels.helpers import helper_sources
from tensorglass.backends.cuda.kernels.loops import emit_loops
from tensorglass.backends.cuda.kernels.matmul import emit_matmul
from tensorglass.backends.cuda.kernels.recurrence import emit_recurrence
from tensorglass.backends.cuda.kernels.scan import emit_scan
from tensorglass.backends.cuda.kernels.searching import emit_search
from tensorglass.backends.cuda.kernels.sort import emit_merge, emit_sort
from tensorglass.backends.cuda.kernels.terms import block_rank
from tensorglass.backends.cuda.kernels.writer import TritonWriter
from tensorglass.backends.cuda.library_calls import LibraryCall, write_call
from tensorglass.backends.interface import CompiledKernel
from tensorglass.errors import UnsupportedOperator
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.ir.sizes import Size, Symbol, variables
from tensorglass.ir.types import DType
from tensorglass.program.program import Code
from tensorglass.schedule import kernels

_EMITTERS: dict[type, Callable[[TritonWriter, Any], Size]] = {
    kernels.MatMulKernel: emit_matmul,
    kernels.AttentionKernel: emit_attention,
    kernels.ScanKernel: emit_scan,
    kernels.SortKernel: emit_sort,
    kernels.MergeKernel: emit_merge,
    kernels.SearchKernel: emit_search,
    kernels.BagKernel: emit_bags,
    kernels.RecurrenceKernel: emit_recurrence,
}
_IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice"


@tracing.span(Kind.COMPILE, "generate a kernel")
def generate_kernel(kernel: kernels.Kernel, dtypes: tuple[DType, ...], deterministic: bool) -> CompiledKernel:
    """Generate the GPU code for `kernel`, whose buffers have the types `dtypes`, and work out its launch grid."""
    if isinstance(kernel, kernels.LibraryKernel):
        return _describe_library_call(kernel, dtypes[0])
    if isinstance(kernel, kernels.LoopKernel):
        w = TritonWriter(dtypes, block_rank(kernel.store, kernel.row, kernel.column))
        programs = emit_loops(w, kernel, deterministic)
    elif type(kernel) in _EMITTERS:
        w = TritonWriter(dtypes)
        programs = _EMITTERS[type(kernel)](w, kernel)
    else:
        raise UnsupportedOperator(f"There is no {kernel.kind} kernel for CUDA.")
    code = _triton_module(w, kernel.kind)
    return CompiledKernel(code, helpers=(), tasks=programs, work=0, sizes=tuple(x.expr for x in w.symbols), scratch={})


def _triton_module(w: TritonWriter, kind: str) -> Code:
    """Wrap the statements that `w` collected in a Triton function, in a module with the helpers that it uses.

    The function takes a pointer to each buffer, one to the step's fault record, and then the symbolic sizes.
    """
    buffer_names = [f"b{n}" for n in range(len(w.dtypes))]
    size_names = [str(value) for value in w.symbols.values()]
    size_parameters = [f"{name}: tl.int64" for name in size_names]
    parameters = ", ".join([*buffer_names, "fault", *size_parameters])
    body = "".join(f"\n    {line}" for line in w.lines)
    digest = _digest(f"{w.dtypes}{parameters}{body}".encode())
    symbol = f"{kind}_{digest}"
    function = f"@triton.jit(do_not_specialize={size_names})\ndef {symbol}({parameters}):{body}\n"
    source = "\n\n\n".join([_IMPORTS, *helper_sources(w.helpers), function])
    return Code(symbol, source.encode())


def _describe_library_call(kernel: kernels.LibraryKernel, dtype: DType) -> CompiledKernel:
    """Serialize a cuBLAS or cuDNN call as a step's code, and list the symbolic sizes that it needs at run time."""
    sizes: list[Size] = []
    for tensor in kernel.tensors:
        sizes += [*tensor.shape, *tensor.strides, tensor.offset]
    for axis_settings in kernel.settings:
        sizes += axis_settings
    symbols = tuple(x.expr for x in sorted(variables(*sizes)) if isinstance(x, Symbol))
    call = LibraryCall.of(kernel)
    image = write_call(call, dtype)
    code = Code(f"{call.library}_{_digest(image)}", image)
    return CompiledKernel(code, helpers=(), tasks=1, work=0, sizes=symbols, scratch={}, library=call.library)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
