"""The logarithms. Each writes its argument as 2**n * (1 + f), and takes log(1 + f) from the series of atanh."""

import math

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.backends.cpu.kernels.vector_math.coefficients import LN2, LOG, LOG2_E, LOG10_2, LOG10_E
from tensorglass.backends.cpu.kernels.vector_math.floats import FORMATS, bits_of, copysign, patch_rare, polynomial
from tensorglass.ir.types import DType


def is_positive_normal(b: Builder, x: Value) -> Value:
    """Tell whether `x` is positive, finite and not subnormal, in one addition and one comparison."""
    one_exponent = 1 << FORMATS[x.dtype].fraction_bits
    return bits_of(b, x) + one_exponent >= 2 * one_exponent  # Infinity and NaN carry into the sign.


def _exponent_field(b: Builder, x: Value) -> Value:
    """Find the n that puts a normal x / 2**n between sqrt(1/2) and sqrt(2), shifted to the exponent's place."""
    return (bits_of(b, x) - bits_of(b, b.constant(math.sqrt(0.5), x.dtype))) & ~FORMATS[x.dtype].fraction_mask


def _decompose_normal(b: Builder, x: Value) -> tuple[Value, Value]:
    field = _exponent_field(b, x)
    # AVX2 can neither shift an int64 arithmetically nor convert it, so the upper word is taken first.
    lower_bits = FORMATS[x.dtype].width - 32
    n = b.convert(field >> lower_bits, DType.I32) >> (FORMATS[x.dtype].fraction_bits - lower_bits)
    return b.convert(n, x.dtype), b.reinterpret(bits_of(b, x) - field, x.dtype) - 1


def decompose(b: Builder, x: Value) -> list[Value]:
    """Return n and f with x = 2**n * (1 + f), where 1 + f lies between sqrt(1/2) and sqrt(2).

    Where the logarithm of `x` is infinite or NaN, so is n, and f is finite.
    """
    fraction_bits = FORMATS[x.dtype].fraction_bits

    def rare() -> tuple[Value, Value]:
        n, f = _decompose_normal(b, x * 2.0**fraction_bits)
        special = b.where(b.equal(x, 0), -math.inf, b.where(x < 0, math.nan, x))
        is_subnormal = (x > 0) & (x < 1)
        return b.where(is_subnormal, n - fraction_bits, special), f

    return patch_rare(b, ~is_positive_normal(b, x), _decompose_normal(b, x), rare)


def _log1p_factors(b: Builder, f: Value) -> tuple[Value, Value]:
    """Return two factors whose product is log(1 + f) - f.

    With s = f / (f + 2), log(1 + f) = 2 atanh(s) = f - s * (f - tail), whose first term is exact.
    """
    s = f / (f + 2)
    square = s * s
    return s, b.fma(square, polynomial(b, square, LOG[f.dtype]), -f)


def _natural_log(b: Builder, n: Value, f: Value) -> Value:
    high, low = LN2[f.dtype]
    return b.fma(n, high, f + b.fma(*_log1p_factors(b, f), n * low))


def log(b: Builder, x: Value) -> Value:
    return _natural_log(b, *decompose(b, x))


def log1p(b: Builder, x: Value) -> Value:
    total = x + 1
    n, f = decompose(b, total)
    # What the addition rounded away goes back into f, divided by 2**n.
    inverse_power = b.reinterpret(bits_of(b, b.constant(1, x.dtype)) - _exponent_field(b, total), x.dtype)
    corrected = b.fma(x - (total - 1), inverse_power, f)
    f = b.where(x < 1 / FORMATS[x.dtype].epsilon, corrected, f)
    return copysign(b, _natural_log(b, n, f), x)


def log2(b: Builder, x: Value) -> Value:
    n, f = decompose(b, x)
    return n + _scaled_log1p(b, f, *LOG2_E[x.dtype])


def log10(b: Builder, x: Value) -> Value:
    n, f = decompose(b, x)
    high, low = LOG10_2[x.dtype]
    return b.fma(n, high, b.fma(n, low, _scaled_log1p(b, f, *LOG10_E[x.dtype])))


def _scaled_log1p(b: Builder, f: Value, high: float, low: float) -> Value:
    """Compute log(1 + f) * (high + low)."""
    s, rest = _log1p_factors(b, f)
    return b.fma(f, high, b.fma(s * high, rest, f * low))
