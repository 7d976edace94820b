"""The pointwise operators, each defined once as a formula for a single element.

A formula is written against the `Math` protocol, which each backend implements, so one definition serves them all.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from tensorglass.ir.operators import Operator, ReductionKind
from tensorglass.ir.types import DType, TensorType

# A backend's scalar or vector value. It has a `dtype`, and Python's arithmetic, bitwise and ordering operators.
Number = Any


class Math(Protocol):
    """The primitives that a backend supplies to pointwise formulas, beyond Python's operators on its values."""

    def where(self, condition: Number, then: Number, otherwise: Number) -> Number: ...
    def equal(self, x: Number, y: Number) -> Number: ...
    def convert(self, x: Number, dtype: DType) -> Number: ...
    def reinterpret(self, x: Number, dtype: DType) -> Number: ...

    def quotient(self, x: Number, y: Number) -> Number:
        """Divide integers, rounding towards zero. A zero divisor is reported as the call's error."""

    def normal_cdf(self, x: Number) -> Number: ...
    def one_plus_exp(self, x: Number) -> Number: ...

    def function(self, name: str, *operands: Number) -> Number:
        """Compute the floating-point function that has this name in C's math library."""


@dataclass(frozen=True)
class Elementwise(Operator):
    """The base class of operators that compute each element from the operands' elements at the same index."""

    def scalar(self, m: Math, *operands: Number) -> Number:
        """Compute one element of the result, or one vector of them, with the backend's primitives `m`."""
        raise NotImplementedError

    @property
    def cost(self) -> int:
        """A rough count of the instructions that one element takes."""
        return 1

    @property
    def can_fail(self) -> bool:
        """Whether the operator may report an error at run time, as integer division by zero does."""
        return False


@dataclass(frozen=True)
class Copy(Elementwise):
    """Stores its operand's values contiguously, in the row-major order of this node's own shape.

    No pass drops it, since its purpose is to fix a memory layout.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return x

    def scalar(self, m: Math, *operands: Number) -> Number:
        return operands[0]


@dataclass(frozen=True)
class Cast(Elementwise):
    """Converts each element's value to `dtype`."""

    dtype: DType = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType(x.shape, self.dtype)

    def scalar(self, m: Math, *operands: Number) -> Number:
        return m.convert(operands[0], self.dtype)


@dataclass(frozen=True)
class Bitcast(Elementwise):
    """Reinterprets each element's bits as `dtype`, which must have the same width."""

    dtype: DType = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        self.require(x.dtype.size == self.dtype.size and DType.BOOL not in (x.dtype, self.dtype), "equal widths", [x])
        return TensorType(x.shape, self.dtype)

    def scalar(self, m: Math, *operands: Number) -> Number:
        return m.reinterpret(operands[0], self.dtype)


@dataclass(frozen=True)
class Where(Elementwise):
    """Selects, element by element, between two tensors: `x if condition else y`. Both are computed."""

    def infer(self, *operands: TensorType) -> TensorType:
        condition, x, y = operands
        self.require(x == y and condition == TensorType(x.shape, DType.BOOL), "a condition and equal types", operands)
        return x

    def scalar(self, m: Math, *operands: Number) -> Number:
        return m.where(*operands)


@dataclass(frozen=True)
class Formula(Elementwise):
    """A named pointwise function, such as `add` or `gelu`, whose `body(m, *operands)` computes one element.

    All operands have the same type, whose dtype must be in `domain`. The result has that type too, or is boolean if the
    formula `compares`. `instructions` is its cost, and `divides` marks one that may divide an integer by zero. Two
    formulas are equal if their names are.
    """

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
BITWISE = INTEGERS | {DType.BOOL}
NUMBERS = FLOATS | INTEGERS
ANY = FLOATS | BITWISE

# What an elementary function costs, in the units of `Elementwise.cost`.
TRANSCENDENTAL = 20


def _maximum(m: Math, x: Number, y: Number) -> Number:
    # Written so that, against a constant, it is one instruction.
    return m.where((x < y) | ~m.equal(y, y), y, x)


def _minimum(m: Math, x: Number, y: Number) -> Number:
    return m.where((x > y) | ~m.equal(y, y), y, x)


def _signs_differ(m: Math, remainder: Number, divisor: Number) -> Number:
    """Tell whether a remainder is nonzero and differs in sign from its divisor, so that truncation was not flooring."""
    return ~m.equal(remainder, 0) & ((remainder < 0) ^ (divisor < 0))


def _fmod(m: Math, x: Number, y: Number) -> Number:
    """Compute C's remainder, which has the sign of `x`."""
    return m.function("fmod", x, y) if x.dtype.is_float else x - m.quotient(x, y) * y


def _remainder(m: Math, x: Number, y: Number) -> Number:
    """Compute Python's remainder, which has the sign of `y`."""
    remainder = _fmod(m, x, y)
    return m.where(_signs_differ(m, remainder, y), remainder + y, remainder)


def _floor_divide(m: Math, x: Number, y: Number) -> Number:
    if not x.dtype.is_float:
        quotient = m.quotient(x, y)
        return m.where(_signs_differ(m, x - quotient * y, y), quotient - 1, quotient)
    # Python's method: flooring x / y would be off by one where the quotient rounds up to an integer.
    remainder = _fmod(m, x, y)
    quotient = (x - remainder) / y
    quotient = m.function("rint", m.where(_signs_differ(m, remainder, y), quotient - 1, quotient))
    quotient = m.where(m.equal(quotient, 0), m.function("copysign", quotient, x / y), quotient)
    return m.where(m.equal(y, 0), x / y, quotient)


def _truncate_divide(m: Math, x: Number, y: Number) -> Number:
    return m.function("trunc", x / y) if x.dtype.is_float else m.quotient(x, y)


def _absolute(m: Math, x: Number) -> Number:
    return m.function("fabs", x) if x.dtype.is_float else m.where(x < 0, -x, x)


def _shift_left(m: Math, x: Number, y: Number) -> Number:
    """Shift left. A count that is negative or at least the type's width gives 0."""
    fits = (y >= 0) & (y < 8 * x.dtype.size)
    return m.where(fits, x << m.where(fits, y, 0), 0)


def _shift_right(m: Math, x: Number, y: Number) -> Number:
    """Shift right. A count that is negative or at least the type's width shifts every bit out."""
    if x.dtype is DType.U8:
        return m.convert(_shift_right(m, m.convert(x, DType.I16), m.convert(y, DType.I16)), x.dtype)
    if not x.dtype.is_signed:
        # A backend's `>>` may copy the top bit, so that is shifted in alone, with a mask.
        halved = (x >> 1) & (x.dtype.limits[1] // 2)
        has_bits_left = (y > 0) & (y < 8 * x.dtype.size)
        return m.where(has_bits_left, halved >> m.where(has_bits_left, y - 1, 0), m.where(y > 0, 0, x))
    return x >> m.where((y >= 0) & (y < 8 * x.dtype.size), y, 8 * x.dtype.size - 1)


def _integer_power(m: Math, x: Number, y: Number) -> Number:
    """Raise an integer to an integer power by repeated squaring, once for each bit of the exponent."""
    result = m.where(m.equal(y & 1, 0), 1, x)
    square = x
    width = 8 * x.dtype.size
    value_bits = width - 1 if x.dtype.is_signed else width
    for bit in range(1, value_bits):
        square = square * square
        result = m.where(m.equal(y & (1 << bit), 0), result, result * square)
    return m.where((y < 0) & ~m.equal(_absolute(m, x), 1), 0, result)


def _splitmix(m: Math, seed: Number, position: Number) -> Number:
    """Compute the 64 random bits at `position` in the sequence that the SplitMix64 generator makes from `seed`."""

    def folded(z: Number, count: int) -> Number:
        return z ^ ((z >> count) & ((1 << 64 - count) - 1))  # The mask makes the shift a logical one.

    # The generator's constants are unsigned. Less 2**64, they are the int64 with the same bits.
    z = seed + (position + 1) * (0x9E3779B97F4A7C15 - 2**64)
    z = folded(z, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    z = folded(z, 27) * (0x94D049BB133111EB - 2**64)
    return folded(z, 31)


def _gelu(m: Math, x: Number) -> Number:
    return x * m.normal_cdf(x)


def _gelu_tanh(m: Math, x: Number) -> Number:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, which takes one exp and no branch.
    return x / m.one_plus_exp((x + 0.044715 * x * x * x) * (-2 * math.sqrt(2 / math.pi)))


def _libm_formula(name: str, instructions: int = TRANSCENDENTAL) -> Formula:
    """Make the formula for the function that C's math library calls `name`."""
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

AND = Formula("and", lambda m, x, y: x & y, BITWISE)
OR = Formula("or", lambda m, x, y: x | y, BITWISE)
XOR = Formula("xor", lambda m, x, y: x ^ y, BITWISE)
SHIFT_LEFT = Formula("shift_left", _shift_left, INTEGERS, 3)
SHIFT_RIGHT = Formula("shift_right", _shift_right, INTEGERS, 3)
NOT = Formula("not", lambda m, x: ~x, BITWISE)
SPLITMIX = Formula("splitmix", _splitmix, frozenset({DType.I64}), TRANSCENDENTAL)

EQUAL = Formula("equal", lambda m, x, y: m.equal(x, y), ANY, compares=True)
NOT_EQUAL = Formula("not_equal", lambda m, x, y: ~m.equal(x, y), ANY, compares=True)
LESS = Formula("less", lambda m, x, y: x < y, ANY, compares=True)
LESS_EQUAL = Formula("less_equal", lambda m, x, y: x <= y, ANY, compares=True)
GREATER = Formula("greater", lambda m, x, y: x > y, ANY, compares=True)
GREATER_EQUAL = Formula("greater_equal", lambda m, x, y: x >= y, ANY, compares=True)

RELU = Formula("relu", lambda m, x: m.where(x < 0, 0, x), NUMBERS)
RSQRT = Formula("rsqrt", lambda m, x: 1 / m.function("sqrt", x), FLOATS, 8)
SIGMOID = Formula("sigmoid", lambda m, x: 1 / m.one_plus_exp(-x), FLOATS, TRANSCENDENTAL)
SILU = Formula("silu", lambda m, x: x / m.one_plus_exp(-x), FLOATS, TRANSCENDENTAL)
GELU = Formula("gelu", _gelu, FLOATS, TRANSCENDENTAL)
GELU_TANH = Formula("gelu_tanh", _gelu_tanh, FLOATS, TRANSCENDENTAL)

INTEGER_POWER = Formula("integer_power", _integer_power, INTEGERS, 10 * TRANSCENDENTAL)
EXP = _libm_formula("exp")
LOG = _libm_formula("log")
SQRT = _libm_formula("sqrt", 4)
POW = _libm_formula("pow", 3 * TRANSCENDENTAL)
LGAMMA = _libm_formula("lgamma", 8 * TRANSCENDENTAL)
ROUNDINGS = {name: _libm_formula(name, 1) for name in ("floor", "ceil", "trunc", "rint")}
_GENERAL = ("erf", "erfc", "exp2", "expm1", "log2", "log10", "log1p", "hypot", "copysign", "nextafter")
_TRIGONOMETRIC = ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")
_HYPERBOLIC = ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
FUNCTIONS = {name: _libm_formula(name) for name in (*_GENERAL, *_TRIGONOMETRIC, *_HYPERBOLIC)}
FUNCTIONS |= {formula.name: formula for formula in (EXP, LOG, SQRT, LGAMMA)}

COMBINERS: dict[ReductionKind, Formula] = {"sum": ADD, "prod": MULTIPLY, "max": MAXIMUM, "min": MINIMUM}


def reduction_identity(combine: ReductionKind, dtype: DType) -> float:
    """Give the identity element of a reduction, which is its result over no elements."""
    low, high = dtype.limits
    return {"sum": 0, "prod": 1, "max": low, "min": high}[combine]


# Every formula by name, which is how a saved graph refers to one.
FORMULAS = {
    x.name: x for x in (*globals().values(), *ROUNDINGS.values(), *FUNCTIONS.values()) if isinstance(x, Formula)
}
