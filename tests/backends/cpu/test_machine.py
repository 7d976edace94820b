"""Running LLVM, and the constants that the builder shares between kernels."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

from tensorglass.backends.cpu.builder import Module, machine
from tensorglass.backends.cpu.codegen import helper_module
from tensorglass.backends.cpu.isa import select_target
from tensorglass.backends.cpu.kernels.microkernels import GemmMicrokernel
from tensorglass.ir.types import DType


def test_threads_that_generate_code_at_once_give_the_same_object_files():
    target = select_target(None)
    tile = target.isa.tile_for(1)
    modules = [helper_module(GemmMicrokernel(tile, strided=False, prefetches=n), target) for n in range(8)]
    one_by_one = [machine.object_file(module) for module in modules]
    machine._compilation.cache_clear()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(machine.object_file, modules)) == one_by_one


def test_shared_constants_tell_the_two_zeros_apart():
    with Module(select_target(None)).function("f", 0) as b:
        positive, negative = (b.constant(zero, DType.F32, b.lanes).raw for zero in (0.0, -0.0))
    assert str(positive) != str(negative)


def test_a_modules_instructions_are_freed_without_a_collection():
    module = Module(select_target(None))
    with module.function("f", 1) as b, b.loop(b.parameters[0]) as n:
        instruction = weakref.ref((n * 3).raw)
    gc.disable()
    try:
        assert "mul" in module.text()
        assert instruction() is None
    finally:
        gc.enable()
