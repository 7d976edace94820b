"""Range reduction for the trigonometric functions: an angle less its nearest multiple of pi / 2."""

import math

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.kernels.vector_math.coefficients import HALF_PI, TURN_DIGITS
from tensorglass.backends.cpu.kernels.vector_math.floats import (
    FORMATS,
    bits_of,
    cancelling_fma,
    patch_rare,
    power_of_two,
    split_in_halves,
    two_product,
    two_sum,
)
from tensorglass.ir.types import DType

F32 = DType.F32
F64 = DType.F64
# Up to this angle, one multiplication finds the nearest multiple closely enough for the polynomials.
_MAX_MODERATE_ANGLE = {F32: 2.0**18, F64: 2.0**40}
_DIGIT_BITS = 24
# No float32 is within 2**-33 of a multiple of a quarter turn, and no float64 within 2**-64. These many digits of
# 1 / (2 pi) leave a full significand beyond that.
_DIGITS_NEEDED = {F32: 8, F64: 9}


def reduce_angle(b: Builder, x: Value) -> list[Value]:
    """Write a non-negative `x` as n * pi / 2 + r. Return r, and an integer that has the two lowest bits of n."""
    rounder = FORMATS[x.dtype].rounder
    shifted = b.fma(x, 2 / math.pi, rounder)
    n = shifted - rounder
    r = x
    for part in HALF_PI[x.dtype]:
        r = cancelling_fma(b, n, -part, r)
    return patch_rare(b, x > _MAX_MODERATE_ANGLE[x.dtype], [r, bits_of(b, shifted)], lambda: _reduce_huge(b, x))


def _reduce_huge(b: Builder, x: Value) -> tuple[Value, Value]:
    """Reduce an angle of any size, by Payne and Hanek's method.

    The angle is multiplied by each digit of 1 / (2 pi) in turn. Each product is exact, and its whole turns are dropped.
    """
    digits = b.constant_array("turn_digits", TURN_DIGITS, F64)
    r, quarters = _reduce_float32(b, x, digits) if x.dtype is F32 else _reduce_float64(b, x, digits)
    return b.convert(r, x.dtype), bits_of(b, b.convert(quarters, x.dtype) + FORMATS[x.dtype].rounder)


def _fraction(b: Builder, x: Value) -> Value:
    return x - b.intrinsic("rint", x)


def _reduce_float32(b: Builder, x: Value, digits: Pointer) -> tuple[Value, Value]:
    """Return the reduced angle and the number of quarter turns, both as float64."""
    scaled = b.variable(b.convert(x, F64))
    turns, quarters = (b.variable(b.constant(0, F64, x.lanes)) for _ in range(2))
    with b.loop(_DIGITS_NEEDED[F32]) as place:
        scaled.value *= 2.0**-_DIGIT_BITS
        total = turns.value + _fraction(b, scaled.value * digits[place])
        whole_quarters = b.intrinsic("rint", total * 4)
        turns.value = b.fma(whole_quarters, -0.25, total)
        quarters.value += whole_quarters
    return turns.value * math.tau, quarters.value


def _reduce_float64(b: Builder, x: Value, digits: Pointer) -> tuple[Value, Value]:
    """Do the same for float64, where each lane skips the digits that give it only whole turns."""
    form = FORMATS[F64]
    ulp_exponent = b.convert(bits_of(b, x) >> form.fraction_bits, DType.I32) - (form.bias + form.fraction_bits)
    first = b.convert(b.maximum(ulp_exponent, 0) // _DIGIT_BITS, DType.I64)
    halves = [b.variable(half) for half in split_in_halves(x * power_of_two(b, form.bias - first * _DIGIT_BITS, F64))]
    turns, turns_low, quarters = (b.variable(b.constant(0, F64, x.lanes)) for _ in range(3))
    with b.loop(_DIGITS_NEEDED[F64]) as place, b.vectors_of(x.lanes):
        digit = digits.gather(first + place) if x.lanes > 1 else digits[first + place]
        for half in halves:
            half.value *= 2.0**-_DIGIT_BITS
            total, error = two_sum(turns.value, _fraction(b, half.value * digit))
            whole_quarters = b.intrinsic("rint", total * 4)
            turns.value, turns_low.value = two_sum(b.fma(whole_quarters, -0.25, total), turns_low.value + error)
            quarters.value += whole_quarters
    tau, tau_low, _ = (4 * part for part in HALF_PI[F64])
    r, error = two_product(b, turns.value, tau)
    return r + b.fma(turns_low.value, tau, b.fma(turns.value, tau_low, error)), quarters.value
