"""From a kernel's source to a function that Triton launches, or to a cubin."""

import functools
import linecache
import os
from collections.abc import Sequence
from typing import Any

from tensorglass.backends.cuda.kernels.writer import stored_as
from tensorglass.errors import UnsupportedSystem
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.ir.types import DType
from tensorglass.program.program import Code

# Triton keeps each function's binaries, so this bounds those that no engine holds.
MAX_IDLE_FUNCTIONS = 1024
# Fused, `x * scale - max(x * scale)` is not zero at the maximum, which makes a masked softmax NaN. Subnormals are kept.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")


def require_triton() -> None:
    try:
        import triton  # noqa: F401
    except ModuleNotFoundError:
        raise UnsupportedSystem("CUDA needs Triton 3.6 or later. Install Tensorglass's extra 'cuda'.") from None


@functools.lru_cache(maxsize=MAX_IDLE_FUNCTIONS)
def load_function(code: Code) -> Any:
    require_triton()
    source, file = code.image.decode(), f"<tensorglass {code.symbol}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # Triton reads its source back.
    try:
        exec(compile(source, file, "exec"), names := {"__name__": f"tensorglass_{code.symbol}"})
    finally:
        if not is_interpreting():  # The interpreter reads it on each first launch.
            del linecache.cache[file]
    if is_interpreting():
        from tensorglass.backends.cuda.interpreting import STAND_INS

        names.update(STAND_INS)
    return names[code.symbol]


@tracing.span(Kind.COMPILE, "compile a cubin")
def compile_cubin(code: Code, dtypes: Sequence[DType], capability: int) -> Any:
    """Triton's compiled kernel, for buffers on 16-byte boundaries. It needs no GPU."""
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    function = load_function(code)
    pointers = ["*" + getattr(tl, stored_as(x).label).mangle() for x in (*dtypes, DType.I64)]
    signature = dict(zip(function.arg_names, pointers + ["i64"] * len(function.arg_names), strict=False))
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(pointers))}
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(triton.compiler.ASTSource(function, signature, attrs=aligned), target=target, options=OPTIONS)
