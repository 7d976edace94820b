"""The functions of C's math library that need no approximation: `fmod`, `hypot` and `nextafter`."""

import math

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.backends.cpu.kernels.vector_math.floats import FORMATS, bits_of, copysign, fabs, has_fma, patch_rare


def fmod(b: Builder, x: Value, y: Value) -> Value:
    """Compute the exact remainder of x / y, which has the sign of `x`."""
    if not has_fma(b):
        return b.library_call("fmod", x, y)
    dividend = fabs(b, x)
    divisor = fabs(b, y)
    quotient = dividend / divisor
    is_ordinary = (quotient < 1 / FORMATS[x.dtype].epsilon) & (divisor < math.inf)
    rest = _remainder(b, dividend, divisor, quotient)
    (rest,) = patch_rare(b, ~is_ordinary, [rest], lambda: [_long_division(b, dividend, divisor)])
    return copysign(b, rest, x)


def _remainder(b: Builder, dividend: Value, divisor: Value, quotient: Value) -> Value:
    """Compute the remainder of positive floats, from a rounded quotient whose integer part the type can hold."""
    rest = b.intrinsic("fma", -b.intrinsic("trunc", quotient), divisor, dividend)
    return b.where(rest < 0, rest + divisor, rest)  # The quotient may have been rounded up to an integer.


def _long_division(b: Builder, dividend: Value, divisor: Value) -> Value:
    """Compute the remainder of any non-negative floats, nearly a significand of the quotient at a time."""
    dtype = dividend.dtype
    form = FORMATS[dtype]
    normal = b.where(divisor < form.least_normal, divisor * (1 / form.epsilon), divisor)
    significand = b.reinterpret(bits_of(b, normal) & form.fraction_mask | form.bias << form.fraction_bits, dtype)
    rest = b.variable(b.where((dividend < math.inf) & (divisor > 0), dividend, math.nan))
    with b.forever() as break_if:
        current = rest.value
        is_unfinished = current >= divisor
        break_if(~b.any(is_unfinished))
        # This is the divisor times a power of two, so it leaves the remainder as it is.
        magnitude = b.reinterpret(bits_of(b, current) & ~form.fraction_mask, dtype)
        multiple = b.maximum(magnitude * (4 * form.epsilon) * significand, divisor)
        rest.value = b.where(is_unfinished, _remainder(b, current, multiple, current / multiple), current)
    return rest.value


def hypot(b: Builder, x: Value, y: Value) -> Value:
    form = FORMATS[x.dtype]
    squares = b.fma(x, x, y * y)

    def rescaled() -> list[Value]:
        factor = 2.0 ** (form.bias * 3 // 4)
        is_large = squares > 1
        down = b.constant(1 / factor, x.dtype)
        scale = b.where(is_large, down, factor)
        small_x = x * scale
        small_y = y * scale
        result = b.intrinsic("sqrt", b.fma(small_x, small_x, small_y * small_y)) * b.where(is_large, factor, down)
        return [b.where(b.equal(fabs(b, x), math.inf) | b.equal(fabs(b, y), math.inf), math.inf, result)]

    is_in_range = (squares > form.least_normal / form.epsilon) & (squares < math.inf)
    (result,) = patch_rare(b, ~is_in_range, [b.intrinsic("sqrt", squares)], rescaled)
    return result


def nextafter(b: Builder, x: Value, y: Value) -> Value:
    bits = bits_of(b, x)
    moves_outwards = (x < y) ^ (bits < 0)
    neighbour = b.reinterpret(b.where(moves_outwards, bits + 1, bits - 1), x.dtype)
    least = b.reinterpret(b.constant(1, bits.dtype), x.dtype)
    neighbour = b.where(b.equal(x, 0), copysign(b, least, y), neighbour)
    return b.where((x < y) | (x > y), neighbour, b.where(b.equal(x, x), y, x))
