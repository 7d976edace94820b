"""Dot-product instructions, such as VNNI's, which multiply and sum the narrow elements within each 32-bit lane.

A "word" is one such lane. It packs 1, 2 or 4 elements that are consecutive along K, and that count is the pack factor.
"""

from typing import Any

from llvmlite import ir

from tensorglass.backends.cpu.builder.pointers import Pointer
from tensorglass.backends.cpu.builder.values import Arithmetic, Value, llvm_type
from tensorglass.ir.types import DType

I32 = DType.I32


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat` type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


# LLVM's dot-product intrinsics, by the activations' type and the ISA.
_INSTRUCTIONS = {
    (DType.I16, "avx512"): "x86.avx512.pmaddw.d.512",
    (DType.I16, "avx2"): "x86.avx2.pmadd.wd",
    (DType.U8, "avx512"): "x86.avx512.vpdpbusd.512",
    (DType.U8, "avx2"): "x86.avx512.vpdpbusd.256",
    (DType.I8, "neon"): "aarch64.neon.sdot.v4i32.v16i8",
    (DType.BF16, "avx512"): "x86.avx512bf16.dpbf16ps.512",
    (DType.BF16, "neon"): "aarch64.neon.bfdot.v4f32.v8bf16",
}


def pack_factor(operand: DType) -> int:
    """Return how many elements of type `operand` one 32-bit word holds."""
    return 4 // operand.size


def load_words(b: Arithmetic, weights: Pointer, operand: DType) -> Value:
    """Load one word of weights into each lane, widening the weights to the size of the activation type `operand`."""
    elements = b.lanes * pack_factor(operand)
    stored = weights.dtype
    raw = b.ir.load(weights.raw, align=1, typ=llvm_type(stored, elements))
    if stored.size < operand.size:
        widen = b.ir.zext if stored.is_float else b.ir.sext
        raw = widen(raw, ir.VectorType(ir.IntType(8 * operand.size), elements))
    words = Value(b, b.ir.bitcast(raw, llvm_type(I32, b.lanes)), I32, b.lanes)
    if stored is DType.BF16 and operand is DType.F32:
        return words << 16  # A bfloat16 is the upper half of a float32.
    return words


def add_dot(b: Arithmetic, accumulator: Value, activations: Value, weights: Value, operand: DType) -> Value:
    """Return `accumulator` plus, in each lane, the dot product of a word of `activations` and a word of `weights`.

    `operand` is the activations' type. If the machine has no instruction for it, the dot product is emulated.
    """
    if operand is DType.F32:
        return b.fma(b.reinterpret(activations, operand), b.reinterpret(weights, operand), accumulator)
    target = b.target
    is_native = target.machine is target.isa and (target.has_dot or operand is DType.I16)
    name = _INSTRUCTIONS.get((operand, target.isa.name))
    if not is_native or name is None:
        return _add_emulated_dot(b, accumulator, activations, weights, operand)

    element: Any = _BFloat() if operand is DType.BF16 else llvm_type(operand)
    vector_type = ir.VectorType(element, b.lanes * pack_factor(operand))
    operands = [b.ir.bitcast(x.raw, vector_type) for x in (activations, weights)]
    result_type = accumulator.raw.type
    if operand is DType.I16:  # `pmaddwd` takes no accumulator.
        dot = Value(b, b.call_raw(f"llvm.{name}", result_type, operands), I32, b.lanes)
        added = (accumulator + dot).raw
        # LLVM may reassociate integer additions, and would do so across steps of K until the accumulators spill.
        pinned = b.ir.asm(ir.FunctionType(added.type, [added.type]), "", "=v,0", [added], side_effect=True)
        return Value(b, pinned, I32, b.lanes)
    return Value(b, b.call_raw(f"llvm.{name}", result_type, [accumulator.raw, *operands]), accumulator.dtype, b.lanes)


def _add_emulated_dot(b: Arithmetic, accumulator: Value, activations: Value, weights: Value, operand: DType) -> Value:
    """Do what `add_dot` does with shifts, multiplications and additions."""
    weight_type = DType.I8 if operand is DType.U8 else operand
    for index in range(pack_factor(operand)):
        accumulator += _extract(b, activations, index, operand) * _extract(b, weights, index, weight_type)
    return accumulator


def _extract(b: Arithmetic, words: Value, index: int, dtype: DType) -> Value:
    """Extract element `index` of each word, widened from `dtype` to int32 or float32."""
    bits = 8 * dtype.size
    at_top = words << (32 - bits * (index + 1))
    if dtype.is_float:
        return b.reinterpret(at_top & -(1 << 16), DType.F32)
    sign_extended = at_top >> (32 - bits)
    return sign_extended if dtype.is_signed else sign_extended & 0xFF


def unpack_field_pairs(b: Arithmetic, words: Value, index: int, bits: int) -> Value:
    """Unpack two quantized weights from each word, as a pair of int16.

    Each 16-bit half of a word holds fields that are `bits` wide, and is replaced by field `index`, sign-extended.
    """

    def shift(count: int) -> Any:
        return b.constant(count, DType.I16, 2 * b.lanes).raw

    halves = b.ir.bitcast(words.raw, llvm_type(DType.I16, 2 * b.lanes))
    at_top = b.ir.shl(halves, shift(16 - bits * (index + 1)))
    sign_extended = b.ir.ashr(at_top, shift(16 - bits))
    return Value(b, b.ir.bitcast(sign_extended, words.raw.type), I32, b.lanes)
