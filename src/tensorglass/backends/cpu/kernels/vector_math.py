"""Vectorized float32 approximations of transcendental functions, and conversions to and from the 16-bit floats.

tools/fit_polynomials.py prints the coefficients.
tests/backends/cpu/test_vector_math.py holds each function to its bound.
"""

import math
from collections.abc import Sequence

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.backends.cpu.builder.dots import widen_float16
from tensorglass.ir.types import DType

F32 = DType.F32
I32 = DType.I32

# ln 2 in two parts (Cody and Waite). The first has so few bits that its product with any exponent is exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH
# Adding this leaves no bits for a fraction, so the sum's low bits are the nearest integer.
ROUNDER = 1.5 * 2**23
# pi / 2 in two float64 parts, likewise. `math.cos` gives what `math.pi / 2` lacks of the true value.
HALF_PI_HIGH = round(math.pi / 2 * 2**32) / 2**32
HALF_PI_LOW = math.pi / 2 - HALF_PI_HIGH + math.cos(math.pi / 2)
# Up to this angle, float32 finds the nearest multiple of pi / 2 closely enough for the polynomials.
MAX_REDUCED_ANGLE = 2.0**18


def polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The coefficients start with the lowest power."""
    # Estrin's scheme has a shorter chain of dependencies, but gains whole models 1% at most.
    result = b.constant(coefficients[-1], F32)
    for coefficient in reversed(coefficients[:-1]):
        result = b.fma(result, x, coefficient)
    return result


def _exp_mantissa(b: Builder, x: Value, n: Value) -> Value:
    """Compute exp(x) / 2**n by a polynomial, where the float `n` is the integer nearest to x / ln 2."""
    r = b.fma(n, -LN2_LOW, b.fma(n, -LN2_HIGH, x))
    return polynomial(b, r, (1, 1, 0.5, 0.16666578, 0.041666854, 0.008363141, 0.0013901285))


def _split_exp(b: Builder, x: Value) -> tuple[Value, Value]:
    """Return a float m and an integer n with exp(x) = m * 2**n, by range reduction and a polynomial."""
    shifted = b.fma(x, 1 / math.log(2), ROUNDER)
    series = _exp_mantissa(b, x, shifted - ROUNDER)
    return series, b.reinterpret(shifted, I32) - b.reinterpret(b.constant(ROUNDER, F32), I32)


def _power_of_two(b: Builder, n: Value) -> Value:
    return b.reinterpret((n + 127) << 23, F32)


def exp(b: Builder, x: Value) -> Value:
    """Compute exp(x) to within 2 ulp, subnormal results included."""
    # Rounding to zero by underflow is slow on Intel, and masked scores would all take that path.
    underflows = x < -104
    series, n = _split_exp(b, b.minimum(89, b.where(underflows, 0, x)))
    # Two factors, since 2**n alone may not be a normal number.
    return b.where(underflows, 0, series * _power_of_two(b, n >> 1) * _power_of_two(b, n - (n >> 1)))


def one_plus_exp(b: Builder, x: Value) -> Value:
    """Compute 1 + exp(x), the denominator of a sigmoid, in two thirds of the instructions that `exp` takes.

    Beside the 1, no tiny result matters. From 2**127.5 on, where a sigmoid is subnormal, the result is infinite.
    """
    clamped = b.minimum(89, b.maximum(-20, x))
    biased_rounder = ROUNDER + 127  # Leaves the result's biased exponent in the low bits of `shifted`.
    shifted = b.fma(clamped, 1 / math.log(2), biased_rounder)
    power_of_two = b.reinterpret(b.reinterpret(shifted, I32) << 23, F32)
    return b.fma(_exp_mantissa(b, clamped, shifted - biased_rounder), power_of_two, 1)


def softmax_exp(b: Builder, x: Value) -> Value:
    """Compute a cheaper exp(x) for x <= 0, with an absolute error under 2e-7. Results under 2**-100 become zero.

    That suits a softmax whose row max has been subtracted, since its weights are summed beside a 1.
    """
    biased_rounder = ROUNDER + 127  # Leaves the result's biased exponent in the low bits of `shifted`.
    shifted = b.fma(x, 1 / math.log(2), biased_rounder)
    fraction = b.fma(x, 1 / math.log(2), biased_rounder - shifted)
    series = polynomial(b, fraction, (1, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727))
    is_negligible = x < -69.5
    power_of_two = b.reinterpret(b.reinterpret(shifted, I32) << 23, F32)
    return b.where(is_negligible, 0, series * power_of_two)


def log(b: Builder, x: Value) -> Value:
    """Compute the natural logarithm to within 2 ulp."""
    subnormal = x < 2.0**-126
    bits = b.reinterpret(b.where(subnormal, x * 2.0**23, x), I32)
    exponent = (bits - b.reinterpret(b.constant(math.sqrt(0.5), F32), I32)) >> 23
    f = b.reinterpret(bits - (exponent << 23), F32) - 1  # 1 + f lies between sqrt(1/2) and sqrt(2).
    n = b.convert(b.where(subnormal, exponent - 23, exponent), F32)
    s = f / (f + 2)
    # log(1 + f) = 2 atanh(s) = f - s * (f - tail), whose first term is exact.
    tail = s * s * polynomial(b, s * s, (0.66666687, 0.39988637, 0.29583985))
    result = b.fma(n, LN2_HIGH, f + b.fma(s, tail - f, n * LN2_LOW))
    special = b.where(b.equal(x, 0), -math.inf, b.where(x < 0, math.nan, x))
    return b.where((x > 0) & (x < math.inf), result, special)


def tanh(b: Builder, x: Value) -> Value:
    """Compute tanh(x) to within 2 ulp: by a polynomial near zero, and from exp(2|x|) elsewhere."""
    magnitude = b.intrinsic("fabs", x)
    square = x * x
    series = polynomial(b, square, (-0.33333328, 0.13332768, -0.0538508, 0.020996837, -0.0060963524))
    mantissa, n = _split_exp(b, b.minimum(20, magnitude + magnitude))
    far = 1 - 2 / b.fma(mantissa, _power_of_two(b, n), 1)
    is_near_zero = magnitude < 0.625
    near = b.fma(magnitude * square, series, magnitude)
    return b.intrinsic("copysign", b.where(is_near_zero, near, far), x)


def sin(b: Builder, x: Value) -> Value:
    """Compute sin(x) to within 2 ulp."""
    magnitude = _shifted_sine(b, b.intrinsic("fabs", x), quarter_turns=0)
    sign = b.reinterpret(x, I32) & -(2**31)
    return _exact_where_large(b, "sin", x, b.reinterpret(b.reinterpret(magnitude, I32) ^ sign, F32))


def cos(b: Builder, x: Value) -> Value:
    """Compute cos(x) to within 2 ulp."""
    return _exact_where_large(b, "cos", x, _shifted_sine(b, x, quarter_turns=1))


def _shifted_sine(b: Builder, x: Value, quarter_turns: int) -> Value:
    """Compute sin(x + quarter_turns * pi / 2), for |x| up to `MAX_REDUCED_ANGLE`.

    The nearest multiple of pi / 2 is subtracted in float64, since near a zero nearly all the digits cancel.
    """
    shifted = b.fma(x, 2 / math.pi, ROUNDER)
    n = b.convert(shifted - ROUNDER, DType.F64)
    r = b.convert(b.fma(n, -HALF_PI_LOW, b.fma(n, -HALF_PI_HIGH, b.convert(x, DType.F64))), F32)
    square = r * r
    sine = b.fma(r * square, polynomial(b, square, (-0.16666664, 0.008332745, -0.00019587323)), r)
    cosine = polynomial(b, square, (1, -0.5, 0.041666668, -0.0013888137, 2.4497003e-05))
    quadrant = b.reinterpret(shifted, I32) + quarter_turns
    unsigned = b.where((quadrant << 31) < 0, cosine, sine)
    return b.reinterpret(b.reinterpret(unsigned, I32) ^ ((quadrant & 2) << 30), F32)


def _exact_where_large(b: Builder, name: str, x: Value, approximation: Value) -> Value:
    """Replace the lanes of `approximation` whose angle `x` is too large to reduce with the C library's `name`."""
    is_large = b.intrinsic("fabs", x) > MAX_REDUCED_ANGLE
    result = b.variable(approximation)
    with b.when(b.any(is_large), likely=False):
        result.value = b.where(is_large, b.library_call(name, x), approximation)
    return result.value


def erf(b: Builder, x: Value) -> Value:
    """Compute erf(x) to within 8 ulp, by a rational function.

    The result is never past 1, and is exactly 1 from 3.92 on, where the true value rounds to it.
    """
    magnitude = b.minimum(4, b.intrinsic("fabs", x))
    square = magnitude * magnitude
    numerator = polynomial(b, square, (1.1283791, 0.1904053, 0.052748557, 0.0037655646, 0.00028488127, 2.0500922e-06))
    denominator = polynomial(b, square, (1, 0.502075, 0.114108615, 0.0149691105, 0.0011625224, 3.809169e-05))
    is_saturated = magnitude >= 3.92
    ratio = b.minimum(1, magnitude * numerator / denominator)
    return b.intrinsic("copysign", b.where(is_saturated, 1, ratio), x)


def normal_cdf(b: Builder, x: Value) -> Value:
    """Compute the standard normal CDF, for GELU, as 2 to the power of a polynomial in |x|.

    The absolute error is under 2e-7. The relative error is under 1e-4 down to -6, below which the result is zero.
    `1 + erf` would lose that negative tail to cancellation.
    """
    magnitude = b.minimum(6, b.intrinsic("fabs", x))
    log2_coefficients = (
        -0.9999997,
        -1.1511215,
        -0.4590712,
        -0.05290995,
        0.007644169,
        -0.0005575436,
        -2.4832172e-05,
        8.314006e-06,
        -4.7348604e-07,
    )
    log2_tail = polynomial(b, magnitude, log2_coefficients)
    shifted = log2_tail + ROUNDER
    fraction = log2_tail - (shifted - ROUNDER)
    series = polynomial(b, fraction, (1, 0.6931472, 0.24022649, 0.055503573, 0.009618238, 0.0013390735, 0.00015403512))
    # The low bits of `shifted` are the integer part, and shifting drops the others.
    tail = b.reinterpret(b.reinterpret(series, I32) + (b.reinterpret(shifted, I32) << 23), F32)
    return b.where(x < -6, 0, b.where(x < 0, tail, 1 - tail))


def widen(b: Builder, x: Value) -> Value:
    """Convert a float16 or a bfloat16 to float32."""
    if x.dtype is DType.F16:
        return widen_float16(b, x)
    return b.reinterpret(b.convert(b.reinterpret(x, DType.I16), I32) << 16, F32)


def narrow(b: Builder, x: Value, dtype: DType) -> Value:
    """Round a float32 to the nearest 16-bit float, ties to even."""
    bits = b.reinterpret(x, I32)
    if dtype is DType.BF16:
        is_number = b.equal(x, x)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = b.where(is_number, rounded, 0x7FC0)
    else:
        magnitude = b.intrinsic("fabs", x)
        normal = ((bits & 0x7FFFFFFF) - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
        subnormal = b.reinterpret(magnitude + 0.5, I32) - 0x3F000000  # Beside 0.5, one ulp is float16's least value.
        rounded = b.where(magnitude < 2.0**-14, subnormal, b.where(magnitude < 65520, normal, 0x7C00))
        unsigned = b.where(b.equal(x, x), rounded, 0x7E00)
        result = unsigned | ((bits >> 16) & 0x8000)
    return b.reinterpret(b.convert(result, DType.I16), dtype)
