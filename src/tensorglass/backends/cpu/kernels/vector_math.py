"""Functions of float32 vectors, and the 16-bit float formats.

tools/fit_polynomials.py prints the coefficients, and tests/test_vector_math.py holds each function to its bound.
"""

import math
from collections.abc import Sequence

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.ir.types import DType

F32, I32 = DType.F32, DType.I32

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH
# Adding this leaves no bits for a fraction, so the sum's low bits are the nearest integer.
ROUNDER = 1.5 * 2**23


def polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    result = b.constant(coefficients[-1], F32)
    for coefficient in reversed(coefficients[:-1]):
        result = b.fma(result, x, coefficient)
    return result


def _split_exp(b: Builder, x: Value) -> tuple[Value, Value]:
    """Return m and n with exp(x) = m * 2**n."""
    shifted = b.fma(x, 1 / math.log(2), ROUNDER)
    whole = shifted - ROUNDER
    r = b.fma(whole, -LN2_LOW, b.fma(whole, -LN2_HIGH, x))
    series = polynomial(b, r, (1, 1, 0.5, 0.16666578, 0.041666854, 0.008363141, 0.0013901285))
    return series, b.reinterpret(shifted, I32) - b.reinterpret(b.constant(ROUNDER, F32), I32)


def _power_of_two(b: Builder, n: Value) -> Value:
    return b.reinterpret((n + 127) << 23, F32)


def exp(b: Builder, x: Value) -> Value:
    """Within 2 ulp, subnormal results included."""
    # Rounding to zero by underflow is slow on Intel, and masked scores would all take that path.
    vanishes = x < -104
    series, n = _split_exp(b, b.minimum(89, b.where(vanishes, 0, x)))
    # Two factors, since 2**n alone may not be a normal number.
    return b.where(vanishes, 0, series * _power_of_two(b, n >> 1) * _power_of_two(b, n - (n >> 1)))


def softmax_exp(b: Builder, x: Value) -> Value:
    """`exp` for x <= 0, for weights that are summed beside a 1: within 2e-7 of that 1. Under 2**-100 it is zero."""
    shifted = b.fma(x, 1 / math.log(2), ROUNDER + 127)
    series = polynomial(
        b,
        b.fma(x, 1 / math.log(2), (ROUNDER + 127) - shifted),
        (1, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727),
    )
    return b.where(x < -69.5, 0, series * b.reinterpret(b.reinterpret(shifted, I32) << 23, F32))


def log(b: Builder, x: Value) -> Value:
    """Within 2 ulp."""
    subnormal = x < 2.0**-126
    bits = b.reinterpret(b.where(subnormal, x * 2.0**23, x), I32)
    exponent = (bits - b.reinterpret(b.constant(math.sqrt(0.5), F32), I32)) >> 23
    f = b.reinterpret(bits - (exponent << 23), F32) - 1  # 1 + f lies between the roots of a half and of two.
    n = b.convert(b.where(subnormal, exponent - 23, exponent), F32)
    s = f / (f + 2)
    # log(1 + f) = 2 atanh(s) = f - s * (f - tail), whose first term is exact.
    tail = s * s * polynomial(b, s * s, (0.66666687, 0.39988637, 0.29583985))
    result = b.fma(n, LN2_HIGH, f + b.fma(s, tail - f, n * LN2_LOW))
    special = b.where(b.equal(x, 0), -math.inf, b.where(x < 0, math.nan, x))
    return b.where((x > 0) & (x < math.inf), result, special)


def tanh(b: Builder, x: Value) -> Value:
    """Within 2 ulp."""
    size, square = b.intrinsic("fabs", x), x * x
    series = polynomial(b, square, (-0.33333328, 0.13332768, -0.0538508, 0.020996837, -0.0060963524))
    power, n = _split_exp(b, b.minimum(20, size + size))
    far = 1 - 2 / b.fma(power, _power_of_two(b, n), 1)
    return b.intrinsic("copysign", b.where(size < 0.625, b.fma(size * square, series, size), far), x)


def erf(b: Builder, x: Value) -> Value:
    """Within 8 ulp, never past 1, and exactly 1 from 3.92 on, where the true value rounds to it."""
    size = b.minimum(4, b.intrinsic("fabs", x))
    square = size * size
    top = polynomial(b, square, (1.1283791, 0.1904053, 0.052748557, 0.0037655646, 0.00028488127, 2.0500922e-06))
    bottom = polynomial(b, square, (1, 0.502075, 0.114108615, 0.0149691105, 0.0011625224, 3.809169e-05))
    return b.intrinsic("copysign", b.where(size >= 3.92, 1, b.minimum(1, size * top / bottom)), x)


def normal_cdf(b: Builder, x: Value) -> Value:
    """Within 2e-7, and within 1e-4 of its value down to -6, below which it is zero. `1 + erf` would cancel there."""
    size = b.minimum(6, b.intrinsic("fabs", x))
    exponent = polynomial(
        b,
        size,
        (
            -0.9999997,
            -1.1511215,
            -0.4590712,
            -0.05290995,
            0.007644169,
            -0.0005575436,
            -2.4832172e-05,
            8.314006e-06,
            -4.7348604e-07,
        ),
    )
    shifted = exponent + ROUNDER
    series = polynomial(
        b,
        exponent - (shifted - ROUNDER),
        (1, 0.6931472, 0.24022649, 0.055503573, 0.009618238, 0.0013390735, 0.00015403512),
    )
    # The low bits of `shifted` are the whole part, and shifting drops the others.
    tail = b.reinterpret(b.reinterpret(series, I32) + (b.reinterpret(shifted, I32) << 23), F32)
    return b.where(x < -6, 0, b.where(x < 0, tail, 1 - tail))


def widen(b: Builder, x: Value) -> Value:
    """A 16-bit float as float32."""
    bits = b.convert(b.reinterpret(x, DType.I16), I32)
    if x.dtype is DType.BF16:
        return b.reinterpret(bits << 16, F32)
    moved = (bits & 0x7FFF) << 13
    # Multiplying corrects the exponent's bias and normalizes subnormals at once.
    size = b.where(moved >= 0x7C00 << 13, b.reinterpret(moved | 0x7F800000, F32), b.reinterpret(moved, F32) * 2.0**112)
    return b.intrinsic("copysign", size, b.reinterpret(bits, F32))


def narrow(b: Builder, x: Value, dtype: DType) -> Value:
    """Round a float32 to the nearest 16-bit float, ties to even."""
    bits = b.reinterpret(x, I32)
    if dtype is DType.BF16:
        result = b.where(b.equal(x, x), (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
    else:
        size = b.intrinsic("fabs", x)
        normal = ((bits & 0x7FFFFFFF) - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
        subnormal = b.reinterpret(size + 0.5, I32) - 0x3F000000  # Beside 0.5, one ulp is float16's least value.
        finite = b.where(size < 2.0**-14, subnormal, b.where(size < 65520, normal, 0x7C00))
        result = b.where(b.equal(x, x), finite, 0x7E00) | ((bits >> 16) & 0x8000)
    return b.reinterpret(b.convert(result, DType.I16), dtype)
