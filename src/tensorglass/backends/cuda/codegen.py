"""A kernel as the source of a Triton module, or for a library as a description of the call."""

import hashlib
from collections.abc import Callable
from typing import Any

from tensorglass.backends.cuda.kernels.arithmetic import COMBINERS
from tensorglass.backends.cuda.kernels.elements import depth_of
from tensorglass.backends.cuda.kernels.loops import emit_loops
from tensorglass.backends.cuda.kernels.matmul import emit_attention, emit_matmul
from tensorglass.backends.cuda.kernels.sequences import emit_recurrence, emit_scan, emit_sort
from tensorglass.backends.cuda.kernels.writer import Writer
from tensorglass.backends.cuda.library_calls import LibraryCall, write_call
from tensorglass.backends.interface import CompiledKernel
from tensorglass.errors import UnsupportedOperator
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.ir.sizes import Size, Symbol, variables
from tensorglass.ir.types import DType
from tensorglass.program.program import Code
from tensorglass.schedule import kernels

_EMITTERS: dict[type, Callable[[Writer, Any], Size]] = {
    kernels.MatMulKernel: emit_matmul,
    kernels.AttentionKernel: emit_attention,
    kernels.ScanKernel: emit_scan,
    kernels.SortKernel: emit_sort,
    kernels.RecurrenceKernel: emit_recurrence,
}
_HELPERS = {f"_{name}": f"(x, y):\n    return {text}" for name, text in COMBINERS.items()} | {
    "_dot_bfloat16": "(a, b, c):\n    return tl.dot(a.to(tl.bfloat16, bitcast=True), "
    "b.to(tl.bfloat16, bitcast=True), c)"
}
_IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice"


@tracing.span(Kind.COMPILE, "generate a kernel")
def generate_kernel(kernel: kernels.Kernel, dtypes: tuple[DType, ...], deterministic: bool) -> CompiledKernel:
    """The function takes each buffer, the step's record of faults, and then the sizes."""
    if isinstance(kernel, kernels.LibraryKernel):
        sizes = [
            *(size for x in kernel.tensors for size in (*x.shape, *x.strides, x.offset)),
            *sum(kernel.settings, ()),
        ]
        symbols = tuple(sorted(x for x in variables(*sizes) if isinstance(x, Symbol)))
        call = LibraryCall.of(kernel)
        image = write_call(call, dtypes[0])
        code = Code(f"{call.library}_{_digest(image)}", image)
        return CompiledKernel(code, helpers=(), tasks=1, work=0, symbols=symbols, scratch={}, library=call.library)
    if isinstance(kernel, kernels.LoopKernel):
        w = Writer(dtypes, 1 + depth_of(kernel.store, kernel.row, kernel.column))
        tasks = emit_loops(w, kernel, deterministic)
    elif type(kernel) in _EMITTERS:
        tasks = _EMITTERS[type(kernel)](w := Writer(dtypes), kernel)
    else:
        raise UnsupportedOperator(f"There is no {kernel.kind} kernel for CUDA.")
    body, names = "".join(f"\n    {line}" for line in w.lines), [*map(str, w.symbols.values())]
    parameters = ", ".join([*(f"b{n}" for n in range(len(dtypes))), "fault", *(f"{name}: tl.int64" for name in names)])
    symbol = f"{kernel.kind}_{_digest(f'{dtypes}{parameters}{body}'.encode())}"
    helpers = [f"@triton.jit\ndef {name}{rest}" for name, rest in _HELPERS.items() if f" {name}" in body]
    function = f"@triton.jit(do_not_specialize={names})\ndef {symbol}({parameters}):{body}\n"
    source = "\n\n\n".join([_IMPORTS, *helpers, function])
    return CompiledKernel(Code(symbol, source.encode()), (), tasks, 0, tuple(w.symbols), {})


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
