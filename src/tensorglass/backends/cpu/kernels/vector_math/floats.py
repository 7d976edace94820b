"""What the elementary functions are built from: the float formats, polynomials and error-free transformations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.backends.cpu.builder.values import Operand
from tensorglass.backends.cpu.isa import GENERIC
from tensorglass.ir.types import DType

# A longer polynomial is evaluated as two chains. For shorter ones, that gains whole models 1% at most.
MAX_HORNER_TERMS = 9


@dataclass(frozen=True)
class FloatFormat:
    """The layout of an IEEE 754 float. `integer` is the signed type of the same width."""

    integer: DType
    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this leaves no bits for a fraction, so the sum's low bits are the nearest integer."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def epsilon(self) -> float:
        return 2.0**-self.fraction_bits

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def fraction_mask(self) -> int:
        return (1 << self.fraction_bits) - 1

    @property
    def width(self) -> int:
        return 8 * self.integer.size


FORMATS = {DType.F32: FloatFormat(DType.I32, 23, 127), DType.F64: FloatFormat(DType.I64, 52, 1023)}


def bits_of(b: Builder, x: Value) -> Value:
    return b.reinterpret(x, FORMATS[x.dtype].integer)


def fabs(b: Builder, x: Value) -> Value:
    return b.intrinsic("fabs", x)


def copysign(b: Builder, magnitude: Operand, sign: Value) -> Value:
    return b.intrinsic("copysign", magnitude, sign)


def flip_sign(b: Builder, x: Value, bits: Value) -> Value:
    """Negate `x` where the integer `bits` is negative."""
    return b.reinterpret(bits_of(b, x) ^ (bits & bits.dtype.limits[0]), x.dtype)


def clamp(b: Builder, x: Value, low: float, high: float) -> Value:
    """Limit `x` to a range. NaN stays."""
    return b.minimum(high, b.maximum(low, x))


def power_of_two(b: Builder, biased: Value, dtype: DType) -> Value:
    """Make the power of two whose biased exponent is in the low bits of the integer `biased`."""
    return b.reinterpret(biased << FORMATS[dtype].fraction_bits, dtype)


def polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial, whose coefficients start with the lowest power."""
    if len(coefficients) <= MAX_HORNER_TERMS:
        return horner(b, x, coefficients)
    # The first terms decide the rounding error, so they stay in one chain.
    first, rest = coefficients[:3], coefficients[3:]
    square = x * x
    tail = b.fma(horner(b, square, rest[1::2]), x, horner(b, square, rest[::2]))
    return horner(b, x, [*first, tail])


def horner(b: Builder, x: Value, coefficients: Sequence[Operand]) -> Value:
    result = b.value(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = b.fma(result, x, coefficient)
    return result


def rational(b: Builder, x: Value, coefficients: Sequence[Sequence[float]]) -> Value:
    numerator, denominator = coefficients
    return horner(b, x, numerator) / horner(b, x, denominator)


def odd_series(b: Builder, x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate `x + x^3 P(x^2)`, whose first term is exact."""
    return b.fma(x * square, polynomial(b, square, coefficients), x)


def patch_rare(
    b: Builder, is_rare: Value, usual: Sequence[Value], emit: Callable[[], Sequence[Operand]]
) -> list[Value]:
    """Replace the rare lanes of the values `usual` with what `emit` computes, in a branch that most vectors skip."""
    slots = [b.variable(x) for x in usual]
    with b.when(b.any(is_rare), likely=False):
        for slot, old, new in zip(slots, usual, emit(), strict=True):
            slot.value = b.where(is_rare, new, old)
    return [slot.value for slot in slots]


def has_fma(b: Builder) -> bool:
    return b.target.machine is not GENERIC


def fast_two_sum(larger: Operand, smaller: Value) -> tuple[Value, Value]:
    """Return a sum and its rounding error. `larger` must be zero or have the larger exponent."""
    total = larger + smaller
    return total, smaller - (total - larger)


def two_sum(x: Value, y: Value) -> tuple[Value, Value]:
    """Return a sum and its rounding error, for operands of any size (Knuth)."""
    total = x + y
    y_part = total - x
    return total, (x - (total - y_part)) + (y - y_part)


def split_in_halves(x: Value) -> tuple[Value, Value]:
    """Split `x` into two floats that each have half of its significant bits (Veltkamp)."""
    scaled = x * (2.0 ** (FORMATS[x.dtype].fraction_bits // 2 + 1) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def two_product(b: Builder, x: Value, y: Operand) -> tuple[Value, Value]:
    """Return a product and its rounding error. Without a fused multiply-add, this takes Dekker's method."""
    product = x * y
    if has_fma(b):
        return product, b.intrinsic("fma", x, y, -product)
    (x_high, x_low), (y_high, y_low) = (split_in_halves(factor) for factor in b.unify(x, y))
    return product, (x_high * y_high - product) + x_high * y_low + x_low * y_high + x_low * y_low


def cancelling_fma(b: Builder, x: Value, y: Operand, z: Value) -> Value:
    """Compute `x * y + z` so that no bit of the product is lost where the sum cancels, on any machine."""
    if has_fma(b):
        return b.intrinsic("fma", x, y, z)
    product, error = two_product(b, x, y)
    return (z + product) + error
