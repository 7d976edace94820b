"""The exponential functions. Each writes its result as 2**n times a polynomial in a small remainder."""

import math

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.backends.cpu.kernels.vector_math.coefficients import EXP, EXP2, LN2, SOFTMAX_EXP2
from tensorglass.backends.cpu.kernels.vector_math.floats import (
    FORMATS,
    bits_of,
    clamp,
    fabs,
    fast_two_sum,
    polynomial,
    power_of_two,
)
from tensorglass.ir.types import DType

# Below this exp(x) rounds to zero, and above the next even half of it overflows.
_UNDERFLOW = {DType.F32: -104, DType.F64: -746}
_OVERFLOW = {DType.F32: 90, DType.F64: 711}


def _nearest_exponent(b: Builder, x: Value, bias: int) -> tuple[Value, Value]:
    """Find the integer n nearest to x / ln 2. Return it as a float, and an integer with n + bias in its low bits."""
    rounder = FORMATS[x.dtype].rounder + bias
    shifted = b.fma(x, 1 / math.log(2), rounder)
    return shifted - rounder, bits_of(b, shifted)


def _reduce(b: Builder, x: Value, bias: int) -> tuple[Value, Value]:
    """Write x as n ln 2 + r. Return r, and an integer with n + bias in its low bits."""
    n, biased = _nearest_exponent(b, x, bias)
    high, low = LN2[x.dtype]
    return b.fma(n, -low, b.fma(n, -high, x)), biased


def _exp_near_zero(b: Builder, r: Value) -> Value:
    return polynomial(b, r, (1, 1, *EXP[r.dtype]))


def _scale(b: Builder, x: Value, twice_biased: Value) -> Value:
    """Multiply `x` by 2**n, given n plus twice the bias. It takes two factors, since 2**n may not be normal."""
    fraction_bits = FORMATS[x.dtype].fraction_bits
    half = (twice_biased >> 1) << fraction_bits
    rest = (twice_biased << fraction_bits) - half
    return x * b.reinterpret(half, x.dtype) * b.reinterpret(rest, x.dtype)


def exp(b: Builder, x: Value) -> Value:
    # Rounding to zero by underflow is slow on Intel, and masked scores would all take that path.
    underflows = x < _UNDERFLOW[x.dtype]
    return b.where(underflows, 0, scaled_exp(b, b.where(underflows, 0, x), 0))


def scaled_exp(b: Builder, x: Value, exponent: int) -> Value:
    """Compute exp(x) * 2**exponent, for an exponent of 0 or -1, and an `x` at which that does not round to zero."""
    r, biased = _reduce(b, b.minimum(_OVERFLOW[x.dtype], x), 2 * FORMATS[x.dtype].bias + exponent)
    return _scale(b, _exp_near_zero(b, r), biased)


def exp2(b: Builder, x: Value) -> Value:
    form = FORMATS[x.dtype]
    underflows = x < -(form.bias + form.fraction_bits)
    x = b.minimum(form.bias + 1, b.where(underflows, 0, x))
    rounder = form.rounder + 2 * form.bias
    shifted = x + rounder
    series = polynomial(b, x - (shifted - rounder), (1, *EXP2[x.dtype]))
    return b.where(underflows, 0, _scale(b, series, bits_of(b, shifted)))


def expm1(b: Builder, x: Value) -> Value:
    form = FORMATS[x.dtype]
    # Half of the result is computed, since 2**n overflows a little before the result does.
    highest = (form.bias + 1.25) * math.log(2)
    r, biased = _reduce(b, clamp(b, x, -form.fraction_bits, highest), form.bias - 1)
    half_power = power_of_two(b, biased, x.dtype)
    half = b.fma(_expm1_near_zero(b, r), half_power, half_power - 0.5)
    return b.where(fabs(b, x) < form.epsilon / 4, x, half + half)


def moderate_expm1(b: Builder, x: Value) -> Value:
    """Compute exp(x) - 1 where exp(x) is far from overflow and underflow. A zero loses its sign."""
    r, biased = _reduce(b, x, FORMATS[x.dtype].bias)
    power = power_of_two(b, biased, x.dtype)
    return b.fma(_expm1_near_zero(b, r), power, power - 1)


def _expm1_near_zero(b: Builder, r: Value) -> Value:
    return b.fma(r * r, polynomial(b, r, EXP[r.dtype]), r)


def exp_of_sum(b: Builder, high: Value, low: Value, factor: Value | None = None) -> Value:
    """Compute exp(high + low), where `low` is a rounding error of `high`, and multiply it by any `factor`.

    Without a factor, the error before the last rounding is under half an ulp, so a representable result is exact.
    """
    dtype = high.dtype
    clamped = clamp(b, high, _UNDERFLOW[dtype], _OVERFLOW[dtype])
    low = b.where(b.equal(clamped, high), low, 0)
    n, biased = _nearest_exponent(b, clamped, 2 * FORMATS[dtype].bias)
    ln2_high, ln2_low = LN2[dtype]
    r_high = b.fma(n, -ln2_high, clamped)
    r_low = b.fma(n, -ln2_low, low)
    r = r_high + r_low
    if factor is not None:
        return _scale(b, b.fma(_expm1_near_zero(b, r), factor, factor), biased)
    head, error = fast_two_sum(1, r_high)
    return _scale(b, head + b.fma(r * r, polynomial(b, r, EXP[dtype]), error + r_low), biased)


def one_plus_exp(b: Builder, x: Value) -> Value:
    """Compute 1 + exp(x), the denominator of a sigmoid, in two thirds of the instructions that `exp` takes.

    Beside the 1, no tiny result matters. From 2**(bias + 0.5) on, where a sigmoid is subnormal, the result is infinite.
    """
    form = FORMATS[x.dtype]
    return moderate_one_plus_exp(b, clamp(b, x, -form.fraction_bits, (form.bias + 1.25) * math.log(2)))


def moderate_one_plus_exp(b: Builder, x: Value) -> Value:
    """Compute 1 + exp(x) where exp(x) is far from overflow and underflow."""
    r, biased = _reduce(b, x, FORMATS[x.dtype].bias)
    return b.fma(_exp_near_zero(b, r), power_of_two(b, biased, x.dtype), 1)


def softmax_shift(b: Builder, row_max: Value) -> Value:
    """Choose what to subtract from a softmax's scores: their maximum, unless that is -inf and would give NaN."""
    return b.where(b.equal(row_max, -math.inf), 0, row_max)


def softmax_exp(b: Builder, x: Value) -> Value:
    """Compute a cheaper exp(x) for a float32 x <= 0, with an absolute error under 2e-7.

    Results under 2**-100 become zero. That suits a softmax whose row max has been subtracted, since its weights are
    summed beside a 1.
    """
    form = FORMATS[x.dtype]
    biased_rounder = form.rounder + form.bias  # Leaves the result's biased exponent in the low bits of `shifted`.
    shifted = b.fma(x, 1 / math.log(2), biased_rounder)
    fraction = b.fma(x, 1 / math.log(2), biased_rounder - shifted)
    series = polynomial(b, fraction, (1, *SOFTMAX_EXP2[x.dtype]))
    is_negligible = x < -69.5
    return b.where(is_negligible, 0, series * power_of_two(b, bits_of(b, shifted), x.dtype))
