"""Shuffles whose order is known only at run time."""

from tensorglass.backends.cpu.builder.values import Arithmetic, Value
from tensorglass.backends.cpu.isa import AVX2, AVX512
from tensorglass.ir.types import DType


def can_permute(b: Arithmetic, dtype: DType) -> bool:
    """Tell whether the machine has an instruction with which `permute` can shuffle vectors of `dtype`."""
    machine = b.target.machine
    return dtype is DType.F32 and machine in (AVX512, AVX2) and b.lanes == machine.lanes


def permute(b: Arithmetic, low: Value, high: Value, indices: Value) -> Value:
    """Make a vector of the lanes at the int32 `indices` in the concatenation of `low` and `high`."""

    def call(name: str, *operands: Value) -> Value:
        return Value(b, b.call_raw(f"llvm.x86.{name}", low.raw.type, [x.raw for x in operands]), low.dtype, b.lanes)

    if b.target.machine is AVX512:
        return call("avx512.vpermi2var.ps.512", low, indices, high)
    return b.where(indices < b.lanes, call("avx2.permps", low, indices), call("avx2.permps", high, indices))
