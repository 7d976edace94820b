"""Code by way of the cache, so that each distinct kernel is compiled once, whichever model it is from."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial

from tensorglass.backends.interface import Backend, CompiledKernel, HelperCache
from tensorglass.compiler import progress
from tensorglass.compiler.cache import digest, shared_cache
from tensorglass.compiler.keys import machine_parts
from tensorglass.ir.types import DType
from tensorglass.program.encoding import encode, reflected
from tensorglass.program.program import Code
from tensorglass.schedule.kernels import Kernel

logger = logging.getLogger("tensorglass")

# With fewer distinct kernels, other threads save no more than some hundredths of a second.
MIN_KERNELS_TOGETHER = 8
# A thread spends part of its time waiting for its turn to write IR, or for a helper that another is generating.
THREADS_PER_CORE = 2
# Threads take turns to write and parse IR, which is a fifth of the work, so more threads than this would only wait.
MAX_THREADS = 12

KernelRequest = tuple[Kernel, tuple[DType, ...], Backend]  # The arguments of `compile_kernel`.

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


def compile_together(kernels: Sequence[KernelRequest], cores: int) -> None:
    """Compile `kernels` and their launchers into the cache on several cores, unless there are too few of either.

    LLVM runs without the GIL, so one thread writes IR while the others' kernels are being compiled.
    """
    if cores == 1 or len(kernels) < MIN_KERNELS_TOGETHER:
        return
    backends = dict.fromkeys(backend for _, _, backend in kernels)
    pending: list[Callable[[], object]] = [partial(compile_kernel, *kernel) for kernel in kernels]
    pending += [partial(backend.generate_launcher, helper_cache(backend)) for backend in backends]

    def work() -> None:
        # This ends when nothing is pending. Any other error is raised again when a program asks for that kernel.
        with contextlib.suppress(Exception):
            while True:
                pending.pop()()

    others = min(THREADS_PER_CORE * cores, MAX_THREADS) - 1
    threads = [threading.Thread(target=work, name="tensorglass compiler", daemon=True) for _ in range(others)]
    try:
        with contextlib.suppress(RuntimeError):  # The process may be allowed no more threads.
            for thread in threads:
                thread.start()
        work()
    finally:
        pending.clear()
        for thread in threads:
            if thread.is_alive():
                thread.join()


def helper_cache(backend: Backend) -> HelperCache:
    """Give the function through which a backend keeps its helpers, such as microkernels, in the cache."""

    def get(symbol: str, generate: Callable[[], Code]) -> Code:
        return shared_cache().get({"helper": symbol, **machine_parts(backend)}, _CACHED_TYPES, generate)

    return get
