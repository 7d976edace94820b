"""The pointwise operators. Each is one formula, which every target runs over its own `Math`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from tensorglass.ir.operators import Combine, Operator
from tensorglass.ir.types import DType, TensorType

# A target's element or vector. It has a `dtype`, and Python's arithmetic, bitwise and ordering operators.
Number = Any


class Math(Protocol):
    """What formulas need beyond Python's operators."""

    def where(self, condition: Number, then: Number, otherwise: Number) -> Number: ...
    def equal(self, x: Number, y: Number) -> Number: ...
    def convert(self, x: Number, dtype: DType) -> Number: ...
    def reinterpret(self, x: Number, dtype: DType) -> Number: ...

    def quotient(self, x: Number, y: Number) -> Number:
        """Integer division towards zero. A zero divisor is reported as the call's error."""

    def normal_cdf(self, x: Number) -> Number: ...

    def function(self, name: str, *operands: Number) -> Number:
        """A function of floats, by its name in C's math library."""


@dataclass(frozen=True)
class Elementwise(Operator):
    def scalar(self, m: Math, *operands: Number) -> Number:
        raise NotImplementedError

    @property
    def cost(self) -> int:
        """Roughly how many instructions one result takes."""
        return 1

    @property
    def can_fail(self) -> bool:
        return False


@dataclass(frozen=True)
class Copy(Elementwise):
    """The same values, stored in the order of this node's own axes. No pass drops it: it decides a layout."""

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return x

    def scalar(self, m: Math, *operands: Number) -> Number:
        return operands[0]


@dataclass(frozen=True)
class Cast(Elementwise):
    dtype: DType = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType(x.shape, self.dtype)

    def scalar(self, m: Math, *operands: Number) -> Number:
        return m.convert(operands[0], self.dtype)


@dataclass(frozen=True)
class Bitcast(Elementwise):
    dtype: DType = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        self.require(x.dtype.size == self.dtype.size and DType.BOOL not in (x.dtype, self.dtype), "equal widths", [x])
        return TensorType(x.shape, self.dtype)

    def scalar(self, m: Math, *operands: Number) -> Number:
        return m.reinterpret(operands[0], self.dtype)


@dataclass(frozen=True)
class Where(Elementwise):
    def infer(self, *operands: TensorType) -> TensorType:
        condition, x, y = operands
        self.require(x == y and condition == TensorType(x.shape, DType.BOOL), "a condition and equal types", operands)
        return x

    def scalar(self, m: Math, *operands: Number) -> Number:
        return m.where(*operands)


@dataclass(frozen=True)
class Formula(Elementwise):
    """A function of operands of one type, which must be among `domain`. Its name identifies it."""

    name: str = field(repr=False)
    body: Callable[..., Number] = field(repr=False, compare=False)
    domain: frozenset[DType] = field(repr=False, compare=False)
    instructions: int = field(default=1, repr=False, compare=False)
    compares: bool = field(default=False, repr=False, compare=False)
    divides: bool = field(default=False, repr=False, compare=False)

    @property
    def label(self) -> str:
        return self.name

    @property
    def cost(self) -> int:
        return self.instructions

    @property
    def can_fail(self) -> bool:
        return self.divides

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(set(operands)) == 1 and operands[0].dtype in self.domain, "equal, fitting types", operands)
        return TensorType(operands[0].shape, DType.BOOL) if self.compares else operands[0]

    def scalar(self, m: Math, *operands: Number) -> Number:
        return self.body(m, *operands)


FLOATS = frozenset({DType.F32, DType.F64})
INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
BITS = INTEGERS | {DType.BOOL}
NUMBERS = FLOATS | INTEGERS
ANY = FLOATS | BITS

# What a polynomial or a library call costs, in the units of `Elementwise.cost`.
TRANSCENDENTAL = 20


def _maximum(m: Math, x: Number, y: Number) -> Number:
    # Written so that, against a constant, it is one instruction.
    return m.where((x < y) | ~m.equal(y, y), y, x)


def _minimum(m: Math, x: Number, y: Number) -> Number:
    return m.where((x > y) | ~m.equal(y, y), y, x)


def _signs_differ(m: Math, rest: Number, divisor: Number) -> Number:
    return ~m.equal(rest, 0) & ((rest < 0) ^ (divisor < 0))


def _fmod(m: Math, x: Number, y: Number) -> Number:
    return m.function("fmod", x, y) if x.dtype.is_float else x - m.quotient(x, y) * y


def _remainder(m: Math, x: Number, y: Number) -> Number:
    rest = _fmod(m, x, y)
    return m.where(_signs_differ(m, rest, y), rest + y, rest)


def _floor_divide(m: Math, x: Number, y: Number) -> Number:
    rest = _fmod(m, x, y)
    if not x.dtype.is_float:
        whole = m.quotient(x, y)
        return m.where(_signs_differ(m, rest, y), whole - 1, whole)
    # Python's method: flooring x / y would be off by one where the quotient rounds up to a whole number.
    whole = (x - rest) / y
    whole = m.function("rint", m.where(_signs_differ(m, rest, y), whole - 1, whole))
    whole = m.where(m.equal(whole, 0), m.function("copysign", whole, x / y), whole)
    return m.where(m.equal(y, 0), x / y, whole)


def _truncate_divide(m: Math, x: Number, y: Number) -> Number:
    return m.function("trunc", x / y) if x.dtype.is_float else m.quotient(x, y)


def _absolute(m: Math, x: Number) -> Number:
    return m.function("fabs", x) if x.dtype.is_float else m.where(x < 0, -x, x)


def _shift_left(m: Math, x: Number, y: Number) -> Number:
    fits = (y >= 0) & (y < 8 * x.dtype.size)
    return m.where(fits, x << m.where(fits, y, 0), 0)


def _shift_right(m: Math, x: Number, y: Number) -> Number:
    if not x.dtype.is_signed:
        return m.convert(_shift_right(m, m.convert(x, DType.I16), m.convert(y, DType.I16)), x.dtype)
    return x >> m.where((y >= 0) & (y < 8 * x.dtype.size), y, 8 * x.dtype.size - 1)


def _integer_power(m: Math, x: Number, y: Number) -> Number:
    """By squaring, once for each bit of the exponent."""
    result, square = m.where(m.equal(y & 1, 0), 1, x), x
    for bit in range(1, 8 * x.dtype.size - x.dtype.is_signed):
        square = square * square
        result = m.where(m.equal(y & (1 << bit), 0), result, result * square)
    return m.where((y < 0) & ~m.equal(_absolute(m, x), 1), 0, result)


def _gelu(m: Math, x: Number) -> Number:
    return x * m.normal_cdf(x)


def _gelu_tanh(m: Math, x: Number) -> Number:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, which takes one exp and no branch.
    return x / (1 + m.function("exp", (x + 0.044715 * x * x * x) * (-2 * math.sqrt(2 / math.pi))))


def _library(name: str, instructions: int = TRANSCENDENTAL) -> Formula:
    return Formula(name, lambda m, *operands: m.function(name, *operands), FLOATS, instructions)


ADD = Formula("add", lambda m, x, y: x | y if x.dtype is DType.BOOL else x + y, ANY)
SUBTRACT = Formula("subtract", lambda m, x, y: x - y, NUMBERS)
MULTIPLY = Formula("multiply", lambda m, x, y: x * y, ANY)
DIVIDE = Formula("divide", lambda m, x, y: x / y, FLOATS, 4)
NEGATE = Formula("negate", lambda m, x: -x, NUMBERS)
ABSOLUTE = Formula("absolute", _absolute, NUMBERS)
MAXIMUM = Formula("maximum", _maximum, ANY)
MINIMUM = Formula("minimum", _minimum, ANY)
FLOOR_DIVIDE = Formula("floor_divide", _floor_divide, NUMBERS, TRANSCENDENTAL, divides=True)
TRUNCATE_DIVIDE = Formula("truncate_divide", _truncate_divide, NUMBERS, TRANSCENDENTAL, divides=True)
REMAINDER = Formula("remainder", _remainder, NUMBERS, TRANSCENDENTAL, divides=True)
FMOD = Formula("fmod", _fmod, NUMBERS, TRANSCENDENTAL, divides=True)

AND = Formula("and", lambda m, x, y: x & y, BITS)
OR = Formula("or", lambda m, x, y: x | y, BITS)
XOR = Formula("xor", lambda m, x, y: x ^ y, BITS)
SHIFT_LEFT = Formula("shift_left", _shift_left, INTEGERS, 3)
SHIFT_RIGHT = Formula("shift_right", _shift_right, INTEGERS, 3)
NOT = Formula("not", lambda m, x: ~x, BITS)

EQUAL = Formula("equal", lambda m, x, y: m.equal(x, y), ANY, compares=True)
NOT_EQUAL = Formula("not_equal", lambda m, x, y: ~m.equal(x, y), ANY, compares=True)
LESS = Formula("less", lambda m, x, y: x < y, ANY, compares=True)
LESS_EQUAL = Formula("less_equal", lambda m, x, y: x <= y, ANY, compares=True)
GREATER = Formula("greater", lambda m, x, y: x > y, ANY, compares=True)
GREATER_EQUAL = Formula("greater_equal", lambda m, x, y: x >= y, ANY, compares=True)

RELU = Formula("relu", lambda m, x: m.where(x < 0, 0, x), NUMBERS)
RSQRT = Formula("rsqrt", lambda m, x: 1 / m.function("sqrt", x), FLOATS, 8)
SIGMOID = Formula("sigmoid", lambda m, x: 1 / (1 + m.function("exp", -x)), FLOATS, TRANSCENDENTAL)
SILU = Formula("silu", lambda m, x: x / (1 + m.function("exp", -x)), FLOATS, TRANSCENDENTAL)
GELU = Formula("gelu", _gelu, FLOATS, TRANSCENDENTAL)
GELU_TANH = Formula("gelu_tanh", _gelu_tanh, FLOATS, TRANSCENDENTAL)

INTEGER_POWER = Formula("integer_power", _integer_power, INTEGERS, 10 * TRANSCENDENTAL)
EXP, LOG, SQRT, POW = _library("exp"), _library("log"), _library("sqrt", 4), _library("pow")
ROUNDINGS = {name: _library(name, 1) for name in ("floor", "ceil", "trunc", "rint")}
FUNCTIONS = {
    name: _library(name)
    for names in (
        ("erf", "erfc", "exp2", "expm1", "log2", "log10", "log1p", "hypot", "copysign", "nextafter", "lgamma"),
        ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    )
    for name in names
} | {formula.name: formula for formula in (EXP, LOG, SQRT)}

COMBINERS: dict[Combine, Formula] = {"sum": ADD, "prod": MULTIPLY, "max": MAXIMUM, "min": MINIMUM}


def neutral(combine: Combine, dtype: DType) -> float:
    """The result of combining no elements."""
    low, high = dtype.limits
    return {"sum": 0, "prod": 1, "max": low, "min": high}[combine]


FORMULAS = {
    x.name: x for x in (*globals().values(), *ROUNDINGS.values(), *FUNCTIONS.values()) if isinstance(x, Formula)
}
