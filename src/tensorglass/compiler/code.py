"""Code by way of the cache, so that each distinct kernel is compiled once, whichever model it is from."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence

from tensorglass.backends.interface import Backend, CompiledKernel, HelperCache
from tensorglass.compiler import progress
from tensorglass.compiler.cache import digest, shared_cache
from tensorglass.compiler.keys import machine_parts
from tensorglass.ir.types import DType
from tensorglass.program.encoding import encode, reflected
from tensorglass.program.program import Code
from tensorglass.schedule.kernels import Kernel

logger = logging.getLogger("tensorglass")

# With fewer distinct kernels, a second thread saves no more than some hundredths of a second.
MIN_KERNELS_AHEAD = 8

_CACHED_TYPES = (reflected(Code), reflected(CompiledKernel))


def compile_kernel(kernel: Kernel, dtypes: tuple[DType, ...], backend: Backend) -> CompiledKernel:
    """Find a kernel's code in the cache, or else have the backend generate it. `dtypes` are those of its buffers."""

    def generate() -> CompiledKernel:
        compiled = backend.generate_kernel(kernel, dtypes, helper_cache(backend))
        logger.debug("Generated %s.", compiled.code.symbol)
        progress.kernel_generated()
        return compiled

    key = {
        "kernel": kernel.kind,
        "dtypes": " ".join(map(str, dtypes)),
        "attributes": digest(encode(kernel)),
        **machine_parts(backend),
    }
    return shared_cache().get(key, _CACHED_TYPES, generate)


@contextlib.contextmanager
def compiling_ahead(kernels: Sequence[tuple[Kernel, tuple[DType, ...]]], backend: Backend) -> Iterator[None]:
    """Compile `kernels` into the cache on a second thread, from the last to the first, during a `with` block.

    LLVM generates code without the GIL, so each thread can go on while the other's kernel is being compiled.
    """
    is_over = threading.Event()

    def compile_backwards() -> None:
        with contextlib.suppress(Exception):  # The caller gets to that kernel too, and raises the error.
            for kernel, dtypes in reversed(kernels):
                if is_over.is_set():
                    return
                compile_kernel(kernel, dtypes, backend)

    thread = threading.Thread(target=compile_backwards, name="tensorglass compiler", daemon=True)
    try:
        if len(kernels) >= MIN_KERNELS_AHEAD:
            with contextlib.suppress(RuntimeError):  # The process may be allowed no more threads.
                thread.start()
        yield
    finally:
        is_over.set()
        if thread.is_alive():
            thread.join()


def helper_cache(backend: Backend) -> HelperCache:
    """Give the function through which a backend keeps its helpers, such as microkernels, in the cache."""

    def get(symbol: str, generate: Callable[[], Code]) -> Code:
        return shared_cache().get({"helper": symbol, **machine_parts(backend)}, _CACHED_TYPES, generate)

    return get
