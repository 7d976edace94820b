"""The power function, as exp(y log x). The exponential magnifies the logarithm's error, so that takes extra bits."""

import math
from fractions import Fraction

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.backends.cpu.kernels.vector_math.coefficients import LN2, POW_EXP2, POW_LOG, POW_LOG2
from tensorglass.backends.cpu.kernels.vector_math.exponentials import exp_of_sum
from tensorglass.backends.cpu.kernels.vector_math.floats import (
    FORMATS,
    bits_of,
    cancelling_fma,
    clamp,
    copysign,
    fabs,
    fast_two_sum,
    patch_rare,
    polynomial,
    power_of_two,
    two_product,
)
from tensorglass.backends.cpu.kernels.vector_math.logarithms import decompose, is_positive_normal
from tensorglass.ir.types import DType

F64 = DType.F64
# To this power every float but 1 overflows or underflows, so a larger or an infinite exponent can be replaced by it.
_HUGE_EXPONENT = 2.0**70
_TWO_THIRDS_LOW = float(Fraction(2, 3) - Fraction(2 / 3))


def power(b: Builder, x: Value, y: Value) -> Value:
    """Compute x**y, with C's special cases. A result that the type can hold, such as 3**4, is exact."""
    y = clamp(b, y, -_HUGE_EXPONENT, _HUGE_EXPONENT)
    n, f = decompose(b, fabs(b, x))
    magnitude = _power_in_two_floats(b, n, f, y) if x.dtype is F64 else _power_in_float64(b, n, f, y)
    is_rare = ~is_positive_normal(b, x) | ~b.equal(y, y)
    (result,) = patch_rare(b, is_rare, [magnitude], lambda: [_special_cases(b, x, y, n, magnitude)])
    return result


def _special_cases(b: Builder, x: Value, y: Value, n: Value, magnitude: Value) -> Value:
    """Correct `magnitude`, which is |x|**y for a finite and nonzero x of exponent `n`, for every other case."""
    is_finite = fabs(b, n) < math.inf
    infinite_log = n * y
    magnitude = b.where(is_finite, magnitude, b.maximum(0, infinite_log))
    is_integer = b.equal(b.intrinsic("trunc", y), y)
    is_odd = is_integer & ~b.equal(b.intrinsic("trunc", y * 0.5), y * 0.5)
    result = b.where(is_odd, copysign(b, magnitude, x), magnitude)
    result = b.where((x < 0) & is_finite & ~is_integer, math.nan, result)
    return b.where(b.equal(x, 1) | b.equal(y, 0), 1, result)


def _power_in_float64(b: Builder, n: Value, f: Value, y: Value) -> Value:
    """Raise 2**n * (1 + f) to the power y, for float32 operands."""
    form = FORMATS[F64]
    dtype = y.dtype
    n, f, y = (b.convert(operand, F64) for operand in (n, f, y))
    s = f / (f + 2)
    log2 = b.fma(s, polynomial(b, s * s, POW_LOG2[F64]), n)
    exponent = clamp(b, y * log2, -200, 200)  # That is past float32's range, and well within float64's.
    rounder = form.rounder + form.bias
    shifted = exponent + rounder
    series = polynomial(b, exponent - (shifted - rounder), (1, *POW_EXP2[F64]))
    return b.convert(series * power_of_two(b, bits_of(b, shifted), F64), dtype)


def _power_in_two_floats(b: Builder, n: Value, f: Value, y: Value) -> Value:
    """Raise 2**n * (1 + f) to the power y, for float64 operands."""
    log_high, log_low = _log_in_two_floats(b, n, f)
    high, low = two_product(b, y, log_high)
    return exp_of_sum(b, high, b.fma(y, log_low, low))


def _log_in_two_floats(b: Builder, n: Value, f: Value) -> tuple[Value, Value]:
    """Compute log(2**n * (1 + f)) to 64 bits, as n ln 2 + 2 s + 2 s^3 / 3 + s^5 P(s^2), where s = f / (2 + f)."""
    divisor, divisor_low = fast_two_sum(2, f)
    inverse = 1 / divisor
    s = f * inverse
    s_low = b.fma(-s, divisor_low, cancelling_fma(b, -s, divisor, f)) * inverse

    square, square_low = two_product(b, s, s)
    cube, cube_low = two_product(b, square, s)
    cubic, cubic_low = two_product(b, cube, 2 / 3)
    cubic_low = b.fma(b.fma(square_low, s, cube_low), 2 / 3, b.fma(cube, _TWO_THIRDS_LOW, cubic_low))
    slope = polynomial(b, square, (2, 2, 2))  # The series' derivative, by which the low part of s counts.

    ln2_high, ln2_low = LN2[F64]
    series, series_low = fast_two_sum(s + s, cubic)
    high, low = fast_two_sum(n * ln2_high, series)
    low = b.fma(n, ln2_low, low) + b.fma(s_low, slope, series_low + cubic_low)
    return fast_two_sum(high, b.fma(cube * square, polynomial(b, square, POW_LOG[F64]), low))
