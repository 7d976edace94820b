"""The trigonometric functions and their inverses."""

import math

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.backends.cpu.kernels.vector_math.angles import reduce_angle
from tensorglass.backends.cpu.kernels.vector_math.coefficients import ASIN, ATAN, COS, HALF_PI, SIN
from tensorglass.backends.cpu.kernels.vector_math.floats import (
    FORMATS,
    bits_of,
    copysign,
    fabs,
    flip_sign,
    odd_series,
    polynomial,
)


def sin(b: Builder, x: Value) -> Value:
    r, quadrant = reduce_angle(b, fabs(b, x))
    return flip_sign(b, _sine_in_quadrant(b, r, quadrant), bits_of(b, x))


def cos(b: Builder, x: Value) -> Value:
    r, quadrant = reduce_angle(b, fabs(b, x))
    return _sine_in_quadrant(b, r, quadrant + 1)


def tan(b: Builder, x: Value) -> Value:
    r, quadrant = reduce_angle(b, fabs(b, x))
    sine, cosine = _sine_and_cosine(b, r)
    odd_as_sign = quadrant << (FORMATS[x.dtype].width - 1)
    is_odd = odd_as_sign < 0
    ratio = b.where(is_odd, cosine, sine) / b.where(is_odd, sine, cosine)
    return flip_sign(b, ratio, odd_as_sign ^ bits_of(b, x))


def _sine_and_cosine(b: Builder, r: Value) -> tuple[Value, Value]:
    square = r * r
    return odd_series(b, r, square, SIN[r.dtype]), polynomial(b, square, (1, -0.5, *COS[r.dtype]))


def _sine_in_quadrant(b: Builder, r: Value, quadrant: Value) -> Value:
    """Compute sin(r + quadrant * pi / 2)."""
    width = FORMATS[r.dtype].width
    sine, cosine = _sine_and_cosine(b, r)
    return flip_sign(b, b.where((quadrant << (width - 1)) < 0, cosine, sine), quadrant << (width - 2))


def _quarter_turns_minus(count: int, angle: Value) -> Value:
    """Compute count * pi / 2 - angle, with the bits of pi that one float lacks."""
    high, low, _ = HALF_PI[angle.dtype]
    return count * high - (angle - count * low)


def _reduced_arcsine(b: Builder, x: Value) -> tuple[Value, Value]:
    """Tell whether |x| is at most 1/2, and compute asin |x| where it is and acos |x| elsewhere."""
    magnitude = fabs(b, x)
    is_small = magnitude <= 0.5
    square = b.where(is_small, x * x, b.fma(magnitude, -0.5, 0.5))
    angle = odd_series(b, b.where(is_small, magnitude, b.intrinsic("sqrt", square)), square, ASIN[x.dtype])
    return is_small, b.where(is_small, angle, angle + angle)


def asin(b: Builder, x: Value) -> Value:
    is_small, angle = _reduced_arcsine(b, x)
    return copysign(b, b.where(is_small, angle, _quarter_turns_minus(1, angle)), x)


def acos(b: Builder, x: Value) -> Value:
    is_small, angle = _reduced_arcsine(b, x)
    near_an_end = b.where(x < 0, _quarter_turns_minus(2, angle), angle)
    return b.where(is_small, _quarter_turns_minus(1, copysign(b, angle, x)), near_an_end)


def _first_quadrant_angle(b: Builder, ratio: Value, is_steep: Value) -> Value:
    """Compute atan(ratio), or atan(1 / ratio) where `is_steep`, for a ratio between 0 and 1."""
    angle = odd_series(b, ratio, ratio * ratio, ATAN[ratio.dtype])
    return b.where(is_steep, _quarter_turns_minus(1, angle), angle)


def atan(b: Builder, x: Value) -> Value:
    magnitude = fabs(b, x)
    is_steep = magnitude > 1
    return copysign(b, _first_quadrant_angle(b, b.where(is_steep, 1 / magnitude, magnitude), is_steep), x)


def atan2(b: Builder, y: Value, x: Value) -> Value:
    rise = fabs(b, y)
    run = fabs(b, x)
    is_steep = rise > run
    angle = _first_quadrant_angle(b, b.where(is_steep, run, rise) / b.where(is_steep, rise, run), is_steep)
    # Two zeros or two infinities have no ratio.
    diagonal = b.where(b.equal(run, 0), run, math.pi / 4)
    angle = b.where(b.equal(rise, run), diagonal, angle)
    return copysign(b, b.where(bits_of(b, x) < 0, _quarter_turns_minus(2, angle), angle), y)
