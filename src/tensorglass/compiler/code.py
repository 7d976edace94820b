"""Machine code by way of the cache, so that each distinct kernel is compiled once, whichever model it is from."""

import logging

from tensorglass.compiler.cache import digest, shared_cache
from tensorglass.compiler.keys import machine_parts
from tensorglass.ir.types import DType
from tensorglass.program.encoding import encode, readers
from tensorglass.program.program import Code
from tensorglass.schedule.kernels import Kernel
from tensorglass.targets.cpu import codegen
from tensorglass.targets.cpu.builder import Helper
from tensorglass.targets.cpu.codegen import CompiledKernel
from tensorglass.targets.cpu.isa import Target
from tensorglass.targets.cpu.launcher import Launcher

logger = logging.getLogger("tensorglass")
_READERS = readers((Code, CompiledKernel))


def compile_kernel(kernel: Kernel, dtypes: tuple[DType, ...], target: Target) -> CompiledKernel:
    def generate() -> CompiledKernel:
        compiled = codegen.generate_kernel(kernel, dtypes, target, compile_helper)
        logger.debug("Generated %s.", compiled.code.symbol)
        return compiled

    key = {
        "kernel": codegen.kind_of(kernel),
        "dtypes": " ".join(map(str, dtypes)),
        "attributes": digest(encode(kernel)),
        **machine_parts(target),
    }
    return shared_cache().get(key, _READERS, generate)


def compile_helper(helper: Helper, target: Target) -> Code:
    key = {"helper": helper.symbol, **machine_parts(target)}
    return shared_cache().get(key, _READERS, lambda: codegen.generate_helper(helper, target))


def compile_launcher(target: Target) -> Code:
    return compile_helper(Launcher(), target)
