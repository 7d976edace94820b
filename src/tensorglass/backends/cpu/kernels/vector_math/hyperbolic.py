"""The hyperbolic functions and their inverses."""

import math

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.backends.cpu.kernels.vector_math.coefficients import SINH, TANH
from tensorglass.backends.cpu.kernels.vector_math.exponentials import moderate_expm1, moderate_one_plus_exp, scaled_exp
from tensorglass.backends.cpu.kernels.vector_math.floats import FORMATS, copysign, fabs, odd_series
from tensorglass.backends.cpu.kernels.vector_math.logarithms import log1p
from tensorglass.ir.types import DType


def sinh(b: Builder, x: Value) -> Value:
    magnitude = fabs(b, x)
    half = scaled_exp(b, magnitude, -1)
    near_zero = odd_series(b, magnitude, x * x, SINH[x.dtype])
    return copysign(b, b.where(magnitude < 1, near_zero, half - 0.25 / half), x)


def cosh(b: Builder, x: Value) -> Value:
    half = scaled_exp(b, fabs(b, x), -1)
    return half + 0.25 / half


def tanh(b: Builder, x: Value) -> Value:
    magnitude = fabs(b, x)
    doubled = b.minimum(40, magnitude + magnitude)  # From there on, the result rounds to 1.
    if x.dtype is DType.F64:  # Here a polynomial near zero would be as long as that of exp.
        growth = moderate_expm1(b, doubled)
        return copysign(b, growth / (growth + 2), x)
    near_zero = odd_series(b, magnitude, x * x, TANH[x.dtype])
    return copysign(b, b.where(magnitude < 0.625, near_zero, 1 - 2 / moderate_one_plus_exp(b, doubled)), x)


def asinh(b: Builder, x: Value) -> Value:
    magnitude = fabs(b, x)
    excess = magnitude + x * x / (1 + b.intrinsic("sqrt", b.fma(x, x, 1)))
    return copysign(b, _log1p_or_asymptote(b, magnitude, excess), x)


def acosh(b: Builder, x: Value) -> Value:
    t = b.where(x < 1, math.nan, x - 1)
    return _log1p_or_asymptote(b, x, t + b.intrinsic("sqrt", b.fma(t, t, t + t)))


def _log1p_or_asymptote(b: Builder, x: Value, excess: Value) -> Value:
    """Compute log(1 + excess). Where `x` is huge, `excess` may have overflowed, and the result is log(2 x)."""
    is_huge = x > 1 / FORMATS[x.dtype].epsilon
    result = log1p(b, b.where(is_huge, x, excess))
    return b.where(is_huge, result + math.log(2), result)


def atanh(b: Builder, x: Value) -> Value:
    magnitude = fabs(b, x)
    return copysign(b, log1p(b, (magnitude + magnitude) / (1 - magnitude)) * 0.5, x)
