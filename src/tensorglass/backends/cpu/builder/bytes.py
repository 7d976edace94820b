"""Operations on runs of bytes and on the bits of a mask, and the narrowing of floats to bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tensorglass.backends.cpu.builder.control import StructuredControl
from tensorglass.backends.cpu.builder.dots import split_words
from tensorglass.backends.cpu.builder.llvm_values import VOID, integer_type, llvm_type, splat
from tensorglass.backends.cpu.builder.pointers import Pointer
from tensorglass.backends.cpu.builder.values import Arithmetic, Integer, Value
from tensorglass.ir.types import DType

_FALSE = splat(False, DType.BOOL)


class _Packs(NamedTuple):
    """The names of an ISA's intrinsics that narrow with saturation."""

    to_int16: str
    to_int8: str
    to_uint8: str


_PACKS = {
    "avx512": _Packs("x86.avx512.packssdw.512", "x86.avx512.packsswb.512", "x86.avx512.packuswb.512"),
    "avx2": _Packs("x86.avx2.packssdw", "x86.avx2.packsswb", "x86.avx2.packuswb"),
}


def copy_bytes(b: Arithmetic, to: Pointer, source: Pointer, count: Integer) -> None:
    """Emit C's `memcpy`, which LLVM inlines if `count` is a small constant."""
    b.call_raw("llvm.memcpy.p0.p0.i64", VOID, [to.raw, source.raw, b.value(count).raw, _FALSE])


def fill_bytes(b: Arithmetic, to: Pointer, byte: Value, count: Integer) -> None:
    """Emit C's `memset`, which LLVM inlines if `count` is a small constant."""
    b.call_raw("llvm.memset.p0.i64", VOID, [to.raw, byte.raw, b.value(count).raw, _FALSE])


def can_pack_bytes(b: Arithmetic, x: Value) -> bool:
    """Tell whether `pack_bytes` takes `x`: the ISA has the instructions, and `x` is two or four whole registers."""
    isa = b.target.isa
    is_native = b.target.machine is isa and isa.name in _PACKS
    return is_native and x.lanes in (2 * isa.lanes, 4 * isa.lanes)


def pack_bytes(b: Arithmetic, x: Value, zero: Value) -> Value:
    """Round floats to the nearest integers, add the scalar byte `zero`, and saturate to its type. NaN is the lowest."""
    lanes = b.target.isa.lanes
    packs = _PACKS[b.target.isa.name]

    def pack(name: str, dtype: DType, left: Value, right: Value) -> Value:
        raw = b.call_raw(f"llvm.{name}", llvm_type(dtype, 2 * left.lanes), [left.raw, right.raw])
        return Value(b, raw, dtype, 2 * left.lanes)

    # NaN and all that is out of range convert to the lowest int32, so only the top needs a clamp, which keeps NaN.
    clamped = b.minimum(float(DType.I16.limits[1]), x)
    words = [_rounded(b, b.shuffle(clamped, None, range(at, at + lanes))) for at in range(0, x.lanes, lanes)]
    pairs = (words[:2], words[-2:])
    offset = b.convert(zero, DType.I16)
    halves = [b.intrinsic("sadd.sat", pack(packs.to_int16, DType.I16, *pair), offset) for pair in pairs]
    packed = pack(packs.to_int8 if zero.dtype.is_signed else packs.to_uint8, zero.dtype, *halves)
    # Each 128 bits of the result have four lanes of each register in turn.
    order = [quarter * 4 + register for register in range(4) for quarter in range(lanes // 4)]
    in_order = split_words(b, b.shuffle(split_words(b, packed, DType.I32), None, order), zero.dtype)
    return b.shuffle(in_order, None, range(x.lanes))


def _rounded(b: Arithmetic, x: Value) -> Value:
    """Convert one x86 register of floats to int32 in the current rounding mode, as `cvtps2dq` does."""
    result = llvm_type(DType.I32, x.lanes)
    if b.target.isa.name == "avx2":
        return Value(b, b.call_raw("llvm.x86.avx.cvt.ps2dq.256", result, [x.raw]), DType.I32, x.lanes)
    unused = b.constant(0, DType.I32, x.lanes)
    all_lanes = b.constant(-1, DType.I16)
    current_mode = b.constant(4, DType.I32)
    arguments = [operand.raw for operand in (x, unused, all_lanes, current_mode)]
    return Value(b, b.call_raw("llvm.x86.avx512.mask.cvtps2dq.512", result, arguments), DType.I32, x.lanes)


def mask_bits(b: Arithmetic, mask: Value) -> Value:
    """Turn a mask of up to 64 lanes into an integer, whose lowest bit is the first lane."""
    bits = b.ir.bitcast(mask.raw, integer_type(mask.lanes))
    return Value(b, b.ir.cast("zext", bits, llvm_type(DType.I64)), DType.I64)


def lowest_bit(b: Arithmetic, bits: Value) -> Value:
    """Find the position of the lowest bit that is set in a 64-bit integer."""
    return Value(b, b.call_raw("llvm.cttz.i64", llvm_type(DType.I64), [bits.raw, _FALSE]), DType.I64)


def bit_length(b: Arithmetic, bits: Value) -> Value:
    """Count the bits of a 64-bit integer, taken as unsigned, up to the highest one that is set."""
    return 64 - Value(b, b.call_raw("llvm.ctlz.i64", llvm_type(DType.I64), [bits.raw, _FALSE]), DType.I64)


@contextmanager
def set_bits(b: StructuredControl, bits: Value) -> Iterator[Value]:
    """Emit the `with` body as a loop over the bits that are set in a 64-bit integer, and give it their positions."""
    left = b.variable(bits)
    with b.forever() as break_if:
        break_if(b.equal(left.value, 0))
        yield lowest_bit(b, left.value)
        left.value &= left.value - 1
