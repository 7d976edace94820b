"""Dot products of the narrow elements in each 32-bit lane."""

from typing import Any

from llvmlite import ir

from tensorglass.backends.cpu.builder.pointers import Pointer
from tensorglass.backends.cpu.builder.values import Arithmetic, Value, llvm_type
from tensorglass.ir.types import DType

I32 = DType.I32


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite lacks it."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


# By the activations' type and the set.
_INSTRUCTIONS = {
    (DType.I16, "avx512"): "x86.avx512.pmaddw.d.512",
    (DType.I16, "avx2"): "x86.avx2.pmadd.wd",
    (DType.U8, "avx512"): "x86.avx512.vpdpbusd.512",
    (DType.U8, "avx2"): "x86.avx512.vpdpbusd.256",
    (DType.I8, "neon"): "aarch64.neon.sdot.v4i32.v16i8",
    (DType.BF16, "avx512"): "x86.avx512bf16.dpbf16ps.512",
    (DType.BF16, "neon"): "aarch64.neon.bfdot.v4f32.v8bf16",
}


def load_words(b: Arithmetic, weights: Pointer, operand: DType) -> Value:
    """One word of weights for each lane, widened to the size of the activations' type `operand`."""
    several, stored = 4 // operand.size, weights.dtype
    raw = b.ir.load(weights.raw, align=1, typ=llvm_type(stored, b.lanes * several))
    if stored.size < operand.size:
        widen = b.ir.zext if stored.is_float else b.ir.sext
        raw = widen(raw, ir.VectorType(ir.IntType(8 * operand.size), b.lanes * several))
    words = Value(b, b.ir.bitcast(raw, llvm_type(I32, b.lanes)), I32, b.lanes)
    return words << 16 if (stored, operand) == (DType.BF16, DType.F32) else words


def add_dot(b: Arithmetic, total: Value, activations: Value, weights: Value, operand: DType) -> Value:
    if operand is DType.F32:
        return b.fma(b.reinterpret(activations, operand), b.reinterpret(weights, operand), total)
    target = b.target
    is_native = target.machine is target.isa and (target.has_dot or operand is DType.I16)
    if not is_native or (name := _INSTRUCTIONS.get((operand, target.isa.name))) is None:
        for number in range(4 // operand.size):
            total += _element(b, activations, number, operand) * _element(
                b, weights, number, DType.I8 if operand is DType.U8 else operand
            )
        return total
    element: Any = _BFloat() if operand is DType.BF16 else llvm_type(operand)
    operands = [
        b.ir.bitcast(x.raw, ir.VectorType(element, b.lanes * 4 // operand.size)) for x in (activations, weights)
    ]
    if operand is DType.I16:
        added = (total + Value(b, b.call_raw(f"llvm.{name}", total.raw.type, operands), I32, b.lanes)).raw
        # Integer sums may be reordered, and LLVM would do that across steps until they no longer fit the registers.
        pinned = b.ir.asm(ir.FunctionType(added.type, [added.type]), "", "=v,0", [added], side_effect=True)
        return Value(b, pinned, I32, b.lanes)
    return Value(b, b.call_raw(f"llvm.{name}", total.raw.type, [total.raw, *operands]), total.dtype, b.lanes)


def _element(b: Arithmetic, words: Value, number: int, dtype: DType) -> Value:
    bits = 8 * dtype.size
    at_top = words << (32 - bits * (number + 1))
    if dtype.is_float:
        return b.reinterpret(at_top & -(1 << 16), DType.F32)
    return at_top >> (32 - bits) if dtype.is_signed else (at_top >> (32 - bits)) & 0xFF


def field_pairs(b: Arithmetic, words: Value, number: int, bits: int) -> Value:
    """Each half of each word replaced by the signed value of its field of that `number`."""

    def amount(count: int) -> Any:
        return b.constant(count, DType.I16, 2 * b.lanes).raw

    at_top = b.ir.shl(b.ir.bitcast(words.raw, llvm_type(DType.I16, 2 * b.lanes)), amount(16 - bits * (number + 1)))
    return Value(b, b.ir.bitcast(b.ir.ashr(at_top, amount(16 - bits)), words.raw.type), I32, b.lanes)
