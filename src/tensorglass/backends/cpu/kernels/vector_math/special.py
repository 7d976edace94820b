"""The error functions and the logarithm of the gamma function."""

import math

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.backends.cpu.kernels.vector_math.coefficients import (
    ERF,
    ERF_EXPONENT,
    ERFCX,
    EXP2,
    LGAMMA,
    NORMAL_TAIL,
    SIN_PI,
    STIRLING,
)
from tensorglass.backends.cpu.kernels.vector_math.exponentials import exp_of_sum, moderate_expm1
from tensorglass.backends.cpu.kernels.vector_math.floats import (
    FORMATS,
    bits_of,
    copysign,
    fabs,
    odd_series,
    patch_rare,
    polynomial,
    rational,
    two_product,
)
from tensorglass.backends.cpu.kernels.vector_math.logarithms import log
from tensorglass.ir.types import DType

F32 = DType.F32
F64 = DType.F64
# From here on, erfc rounds to zero.
_ERFC_UNDERFLOW = {F32: 10.1, F64: 27.3}


def erf(b: Builder, x: Value) -> Value:
    """Compute erf(x). The result is never past 1, and is exactly 1 where the true value rounds to it."""
    if x.dtype is F64:
        magnitude = b.minimum(6, fabs(b, x))
        log_erfc = -b.fma(magnitude, polynomial(b, magnitude, ERF_EXPONENT[F64]), magnitude)
        return copysign(b, moderate_expm1(b, log_erfc), x)
    magnitude = b.minimum(4, fabs(b, x))
    numerator, denominator = (polynomial(b, magnitude * magnitude, coefficients) for coefficients in ERF[F32])
    ratio = b.minimum(1, magnitude * numerator / denominator)
    return copysign(b, b.where(magnitude >= 3.92, 1, ratio), x)


def erfc(b: Builder, x: Value) -> Value:
    magnitude = b.minimum(_ERFC_UNDERFLOW[x.dtype], fabs(b, x))
    tail = exp_of_sum(b, *two_product(b, magnitude, -magnitude), factor=rational(b, magnitude, ERFCX[x.dtype]))
    return b.where(x < 0, 2 - tail, tail)


def normal_cdf(b: Builder, x: Value) -> Value:
    """Compute the standard normal CDF, for GELU. `1 + erf` would lose its negative tail to cancellation.

    In float32 the tail is 2 to the power of a polynomial in |x|. The absolute error is under 2e-7. The relative error
    is under 1e-4 down to -6, below which the result is zero.
    """
    if x.dtype is F64:
        return erfc(b, x * -math.sqrt(0.5)) * 0.5
    form = FORMATS[F32]
    log2_tail = polynomial(b, b.minimum(6, fabs(b, x)), NORMAL_TAIL[F32])
    shifted = log2_tail + form.rounder
    series = polynomial(b, log2_tail - (shifted - form.rounder), (1, *EXP2[F32]))
    # The low bits of `shifted` are the integer part, and shifting drops the others.
    tail = b.reinterpret(bits_of(b, series) + (bits_of(b, shifted) << form.fraction_bits), F32)
    return b.where(x < -6, 0, b.where(x < 0, tail, 1 - tail))


def lgamma(b: Builder, x: Value) -> Value:
    """Compute log |gamma(x)|. Float32 goes through float64, since the terms for a negative `x` cancel."""
    if x.dtype is F32:
        return b.convert(lgamma(b, b.convert(x, F64)), F32)
    a = fabs(b, x)
    log_a = log(b, a)
    # Below 1/2, the pole is taken out by gamma(a) = gamma(a + 1) / a.
    is_small = a < 0.5
    zeros = (a - 1) * b.where(is_small, a, a - 2)
    moderate = b.fma(zeros, rational(b, b.where(is_small, a + 1, a), LGAMMA[F64]), 0)  # The 0 makes lgamma(1) +0.
    inverse = 1 / a
    correction = b.fma(inverse, polynomial(b, inverse * inverse, STIRLING[F64]), (math.log(2 * math.pi) - 1) / 2)
    regular = b.where(a < 8, moderate, b.fma(a - 0.5, log_a - 1, correction))

    def reflected() -> list[Value]:
        """Apply gamma(-a) gamma(a + 1) = -pi / sin(pi a)."""
        distance = fabs(b, a - b.intrinsic("rint", a))
        sine = odd_series(b, distance, distance * distance, SIN_PI[F64])
        result = -log(b, b.where(is_small, sine, sine * a)) - regular
        return [b.where(distance > 0, result, math.inf)]

    (result,) = patch_rare(b, x < 0, [b.where(is_small, regular - log_a, regular)], reflected)
    return result
