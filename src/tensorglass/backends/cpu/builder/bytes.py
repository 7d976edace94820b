"""Operations on runs of bytes and on the bits of a mask."""

from llvmlite import ir

from tensorglass.backends.cpu.builder.pointers import Pointer
from tensorglass.backends.cpu.builder.values import Arithmetic, Integer, Value, llvm_type
from tensorglass.ir.types import DType

_FALSE = ir.Constant(ir.IntType(1), 0)


def copy_bytes(b: Arithmetic, to: Pointer, source: Pointer, count: Integer) -> None:
    """Emit C's `memcpy`, which LLVM inlines if `count` is a small constant."""
    b.call_raw("llvm.memcpy.p0.p0.i64", ir.VoidType(), [to.raw, source.raw, b.value(count).raw, _FALSE])


def fill_bytes(b: Arithmetic, to: Pointer, byte: Value, count: Integer) -> None:
    """Emit C's `memset`, which LLVM inlines if `count` is a small constant."""
    b.call_raw("llvm.memset.p0.i64", ir.VoidType(), [to.raw, byte.raw, b.value(count).raw, _FALSE])


def mask_bits(b: Arithmetic, mask: Value) -> Value:
    """Turn a mask of up to 64 lanes into an integer, whose lowest bit is the first lane."""
    bits = b.ir.bitcast(mask.raw, ir.IntType(mask.lanes))
    return Value(b, b.ir.zext(bits, llvm_type(DType.I64)), DType.I64)


def lowest_bit(b: Arithmetic, bits: Value) -> Value:
    """Find the position of the lowest bit that is set in a 64-bit integer."""
    return Value(b, b.call_raw("llvm.cttz.i64", llvm_type(DType.I64), [bits.raw, _FALSE]), DType.I64)
