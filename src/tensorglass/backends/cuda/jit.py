"""Turns a kernel's generated source into a function that Triton can launch, or compiles it to a cubin."""

import functools
import linecache
import os
from collections.abc import Sequence
from typing import Any

from tensorglass.backends.cuda.kernels.writer import storage_type
from tensorglass.errors import UnsupportedSystem
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.ir.types import DType
from tensorglass.program.program import Code

# Triton keeps each function's binaries, so this bounds those that no engine holds.
MAX_IDLE_FUNCTIONS = 1024
# With FMA contraction, `x * scale - max(x * scale)` is not zero at the maximum, which makes a masked softmax NaN.
# Subnormals are not flushed to zero.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def is_interpreting() -> bool:
    """Tell whether TRITON_INTERPRET is set, so that kernels run on the CPU in Triton's interpreter."""
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")


def require_triton() -> None:
    try:
        import triton  # noqa: F401
    except ImportError:
        raise UnsupportedSystem("CUDA needs Triton 3.6 or later. Install Tensorglass's extra 'cuda'.") from None


@functools.lru_cache(maxsize=MAX_IDLE_FUNCTIONS)
def load_function(code: Code) -> Any:
    """Execute a kernel's generated module, and return its `@triton.jit` function."""
    require_triton()
    source = code.image.decode()
    filename = f"<tensorglass {code.symbol}>"
    # Triton reads the function's source back.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": f"tensorglass_{code.symbol}"}
    try:
        exec(compile(source, filename, "exec"), namespace)
    finally:
        if not is_interpreting():  # The interpreter reads it on each first launch.
            del linecache.cache[filename]
    if is_interpreting():
        from tensorglass.backends.cuda.interpreting import INTERPRETER_GLOBALS

        namespace.update(INTERPRETER_GLOBALS)
    return namespace[code.symbol]


@tracing.span(Kind.COMPILE, "compile a cubin")
def compile_cubin(code: Code, dtypes: Sequence[DType], capability: int) -> Any:
    """Compile a kernel for a compute capability, which needs no GPU, and return Triton's compiled kernel.

    The code assumes that its buffers are aligned to 16 bytes.
    """
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    function = load_function(code)
    element_types = [getattr(tl, storage_type(x).label) for x in (*dtypes, DType.I64)]  # The fault record is last.
    pointer_types = ["*" + x.mangle() for x in element_types]
    size_types = ["i64"] * (len(function.arg_names) - len(pointer_types))
    signature = dict(zip(function.arg_names, pointer_types + size_types, strict=False))
    alignments = {(n,): [["tt.divisibility", 16]] for n in range(len(pointer_types))}
    source = triton.compiler.ASTSource(function, signature, attrs=alignments)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=OPTIONS)
