"""Code by way of the cache, so that each distinct kernel is compiled once, whichever model it is from."""

import logging
from collections.abc import Callable

from tensorglass.backends.interface import Backend, CompiledKernel, HelperCache
from tensorglass.compiler import progress
from tensorglass.compiler.cache import digest, shared_cache
from tensorglass.compiler.keys import machine_parts
from tensorglass.ir.types import DType
from tensorglass.program.encoding import encode, reflected
from tensorglass.program.program import Code
from tensorglass.schedule.kernels import Kernel

logger = logging.getLogger("tensorglass")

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


def helper_cache(backend: Backend) -> HelperCache:
    """Give the function through which a backend keeps its helpers, such as microkernels, in the cache."""

    def get(symbol: str, generate: Callable[[], Code]) -> Code:
        return shared_cache().get({"helper": symbol, **machine_parts(backend)}, _CACHED_TYPES, generate)

    return get
