"""Dot-product instructions, such as VNNI's, which multiply and sum the narrow elements within each 32-bit lane.

A "word" is one such lane. It packs 1, 2 or 4 elements that are consecutive along K, and that count is the pack factor.
"""

from tensorglass.backends.cpu.builder.halves import widen
from tensorglass.backends.cpu.builder.llvm_values import BFLOAT, LlvmValue, integer_type, llvm_type, vector_type
from tensorglass.backends.cpu.builder.pointers import Pointer
from tensorglass.backends.cpu.builder.values import Arithmetic, Value
from tensorglass.ir.types import DType

I16 = DType.I16
I32 = DType.I32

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
# The bits of a float64's fraction that a float32 lacks.
_LOST_BITS = (1 << 29) - 1
_BYTE_PAIR_INSTRUCTIONS = {"avx512": "x86.avx512.pmaddubs.w.512", "avx2": "x86.avx2.pmadd.ub.sw"}


def pack_factor(operand: DType) -> int:
    """Return how many elements of type `operand` one 32-bit word holds. A float64 is a word by itself."""
    return max(4 // operand.size, 1)


def load_words(b: Arithmetic, weights: Pointer, operand: DType) -> Value:
    """Load one word of weights into each lane, widening the weights to the size of the activation type `operand`."""
    if operand is DType.F64:
        return weights.load(0)
    elements = b.lanes * pack_factor(operand)
    stored = weights.dtype
    raw = b.ir.load(llvm_type(stored, elements), weights.raw)
    if stored is DType.F16:
        return b.reinterpret(widen(b, Value(b, raw, stored, elements)), I32)
    if stored.is_integer and operand is DType.F32:
        return b.reinterpret(b.convert(b.convert(Value(b, raw, stored, elements), I32), operand), I32)
    if stored.size < operand.size:
        extend = "zext" if stored.is_float else "sext"
        raw = b.ir.cast(extend, raw, vector_type(integer_type(8 * operand.size), elements))
    words = Value(b, b.ir.bitcast(raw, llvm_type(I32, b.lanes)), I32, b.lanes)
    if stored is DType.BF16 and operand is DType.F32:
        return words << 16  # A bfloat16 is the upper half of a float32.
    return words


def add_dot(b: Arithmetic, accumulator: Value, activations: Value, weights: Value, operand: DType) -> Value:
    """Return `accumulator` plus, in each lane, the dot product of a word of `activations` and a word of `weights`.

    `operand` is the activations' type. If the machine has no instruction for it, the dot product is emulated.
    """
    if operand in (DType.F32, DType.F64):
        return b.fma(b.reinterpret(activations, operand), b.reinterpret(weights, operand), accumulator)
    if operand is I16:
        return pinned(b, accumulator + multiply_pairs(b, activations, weights))
    name = _native(b, _INSTRUCTIONS.get((operand, b.target.isa.name)))
    if not b.target.has_dot or name is None:
        return _add_emulated_dot(b, accumulator, activations, weights, operand)

    element = BFLOAT if operand is DType.BF16 else llvm_type(operand)
    packed = vector_type(element, b.lanes * pack_factor(operand))
    operands = [b.ir.bitcast(x.raw, packed) for x in (activations, weights)]
    return Value(b, b.call_raw(name, accumulator.raw.type, [accumulator.raw, *operands]), accumulator.dtype, b.lanes)


def _add_emulated_dot(b: Arithmetic, accumulator: Value, activations: Value, weights: Value, operand: DType) -> Value:
    """Do what `add_dot` does with shifts, multiplications and additions."""
    weight_type = DType.I8 if operand is DType.U8 else operand
    products = [
        _extract(b, activations, index, operand) * _extract(b, weights, index, weight_type)
        for index in range(pack_factor(operand))
    ]
    if operand is DType.BF16 and b.target.isa.name == "neon":
        return _add_rounding_to_odd(b, accumulator, _add_rounding_to_odd(b, *products))
    return sum(products, accumulator)


def _add_rounding_to_odd(b: Arithmetic, x: Value, y: Value) -> Value:
    """Add two float32 as Arm's `bfdot` does: truncate the sum, and set its last bit if that lost anything."""
    bits = b.reinterpret(b.convert(x, DType.F64) + b.convert(y, DType.F64), DType.I64)
    lost = bits & _LOST_BITS
    truncated = bits - lost
    rounded = b.where(b.equal(lost, 0), truncated, truncated | (_LOST_BITS + 1))
    return b.convert(b.reinterpret(rounded, DType.F64), DType.F32)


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

    def shift(count: int) -> LlvmValue:
        return b.constant(count, DType.I16, 2 * b.lanes).raw

    halves = b.ir.bitcast(words.raw, llvm_type(DType.I16, 2 * b.lanes))
    at_top = b.ir.binary("shl", halves, shift(16 - bits * (index + 1)))
    sign_extended = b.ir.binary("ashr", at_top, shift(16 - bits))
    return Value(b, b.ir.bitcast(sign_extended, words.raw.type), I32, b.lanes)


def split_words(b: Arithmetic, x: Value, dtype: DType) -> Value:
    """Reinterpret a vector's bits as elements of another width, so that the number of lanes changes."""
    lanes = x.lanes * x.dtype.size // dtype.size
    return Value(b, b.ir.bitcast(x.raw, llvm_type(dtype, lanes)), dtype, lanes)


def pinned(b: Arithmetic, accumulator: Value) -> Value:
    """Keep LLVM from moving or reassociating an accumulator's update across steps of K, until registers spill."""
    if b.target.machine is not b.target.isa:
        return accumulator  # The vector may be wider than a register.
    constraint = "=w,0" if b.target.architecture == "aarch64" else "=v,0"
    raw = accumulator.raw
    same = b.ir.empty_assembly(constraint, raw.type, [raw], has_side_effects=True)
    return Value(b, same, accumulator.dtype, accumulator.lanes)


def multiply_pairs(b: Arithmetic, x: Value, y: Value) -> Value:
    """Multiply two vectors as int16, and add each word's two products in int32, as `pmaddwd` does."""
    halves = [split_words(b, operand, I16) for operand in (x, y)]
    if name := _native(b, _INSTRUCTIONS.get((I16, b.target.isa.name))):
        return Value(b, b.call_raw(name, llvm_type(I32, b.lanes), [half.raw for half in halves]), I32, b.lanes)
    even, odd = _deinterleave(b, b.convert(halves[0], I32) * b.convert(halves[1], I32))
    return even + odd


def add_pair_products(b: Arithmetic, accumulator: Value, x: Value, y: Value) -> Value:
    """Add `multiply_pairs` to `accumulator`, which wraps around. With VNNI this is one instruction, `vpdpwssd`."""
    if b.target.dot != "vnni" or not b.target.has_dot:
        return pinned(b, accumulator + multiply_pairs(b, x, y))
    operands = [accumulator.raw, split_words(b, x, I16).raw, split_words(b, y, I16).raw]
    return Value(
        b, b.call_raw(f"llvm.x86.avx512.vpdpwssd.{32 * b.lanes}", accumulator.raw.type, operands), I32, b.lanes
    )


def has_byte_pairs(b: Arithmetic) -> bool:
    """Tell whether the ISA has an instruction for `multiply_byte_pairs`."""
    return b.target.isa.name in _BYTE_PAIR_INSTRUCTIONS


def multiply_byte_pairs(b: Arithmetic, unsigned: Value, signed: Value) -> Value:
    """Multiply uint8 by int8, and add each two products in int16 with saturation, as `pmaddubsw` does."""
    x = split_words(b, unsigned, DType.U8)
    y = split_words(b, signed, DType.I8)
    if name := _native(b, _BYTE_PAIR_INSTRUCTIONS.get(b.target.isa.name)):
        return Value(b, b.call_raw(name, llvm_type(I16, 2 * b.lanes), [x.raw, y.raw]), I16, 2 * b.lanes)
    return b.intrinsic("sadd.sat", *_deinterleave(b, b.convert(x, I16) * b.convert(y, I16)))


def _native(b: Arithmetic, instruction: str | None) -> str | None:
    """Name the intrinsic of one of the ISA's instructions, unless the ISA is being imitated on another machine."""
    return f"llvm.{instruction}" if instruction and b.target.machine is b.target.isa else None


def _deinterleave(b: Arithmetic, x: Value) -> tuple[Value, Value]:
    return b.shuffle(x, None, range(0, x.lanes, 2)), b.shuffle(x, None, range(1, x.lanes, 2))
