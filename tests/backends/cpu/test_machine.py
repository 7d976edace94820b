"""Running LLVM, and the constants that the builder writes for it."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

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


@pytest.mark.parametrize(("dtype", "bits"), [(DType.F32, DType.I32), (DType.F64, DType.I64)])
@pytest.mark.parametrize("number", [0.0, -0.0, 0.1, 1e-42, 1e300, -np.inf, np.nan])
def test_llvm_reads_a_float_constant_to_the_bit(number, dtype, bits):
    module = Module(select_target(None))
    with module.function("f", 0) as b:
        b.result = b.convert(b.reinterpret(b.lane(b.constant(number, dtype, b.lanes), 1), bits), DType.I64)
    with np.errstate(over="ignore"):
        expected = np.array(number).astype(dtype.numpy).view(bits.numpy)
    assert f"ret i64 {expected}\n" in machine.llvm_ir(module)


def test_llvm_refuses_a_value_that_is_used_outside_its_branch():
    module = Module(select_target(None))
    with module.function("f", 1) as b, b.when(b.parameters[0] > 0):
        b.result = b.pointer(b.parameters[0])[0]
    with pytest.raises(RuntimeError, match="does not dominate"):
        machine.object_file(module)


def test_a_modules_instructions_are_freed_without_a_collection():
    module = Module(select_target(None))
    with module.function("f", 1) as b, b.loop(b.parameters[0]) as n:
        b.pointer(n)[0] = n * 3
        block = weakref.ref(b.ir.block)
    del n
    gc.disable()
    try:
        assert "mul" in module.text()
        assert block() is None
    finally:
        gc.enable()
