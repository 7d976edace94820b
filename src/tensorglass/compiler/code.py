"""Machine code by way of the cache, so that each distinct kernel is compiled once, whichever model it is from."""

import logging

from tensorglass.backends.compiled import CompiledKernel
from tensorglass.backends.cpu import codegen
from tensorglass.backends.cpu.builder import Helper
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.backends.cpu.launcher import Launcher
from tensorglass.backends.cuda import codegen as cuda_codegen
from tensorglass.backends.cuda.target import CudaTarget
from tensorglass.compiler.cache import digest, shared_cache
from tensorglass.compiler.keys import machine_parts
from tensorglass.compiler.targets import AnyTarget
from tensorglass.ir.types import DType
from tensorglass.program.encoding import encode, reflected
from tensorglass.program.program import Code
from tensorglass.schedule.kernels import Kernel

logger = logging.getLogger("tensorglass")
_SCHEMA = (reflected(Code), reflected(CompiledKernel))


def compile_kernel(kernel: Kernel, dtypes: tuple[DType, ...], target: AnyTarget) -> CompiledKernel:
    def generate() -> CompiledKernel:
        if isinstance(target, CudaTarget):
            compiled = cuda_codegen.generate_kernel(kernel, dtypes, target)
        else:
            compiled = codegen.generate_kernel(kernel, dtypes, target, compile_helper)
        logger.debug("Generated %s.", compiled.code.symbol)
        return compiled

    key = {
        "kernel": kernel.kind,
        "dtypes": " ".join(map(str, dtypes)),
        "attributes": digest(encode(kernel)),
        **machine_parts(target),
    }
    return shared_cache().get(key, _SCHEMA, generate)


def compile_helper(helper: Helper, target: CpuTarget) -> Code:
    key = {"helper": helper.symbol, **machine_parts(target)}
    return shared_cache().get(key, _SCHEMA, lambda: codegen.generate_helper(helper, target))


def compile_launcher(target: AnyTarget) -> Code:
    return Code("", b"") if isinstance(target, CudaTarget) else compile_helper(Launcher(), target)
