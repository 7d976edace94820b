"""Applies pointwise operators to symbolic sizes, for the evaluator of shape arithmetic.

A bool is the size 0 or 1, and a float is a size or a `Ratio`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Protocol

from tensorglass.ir import pointwise as pw
from tensorglass.ir.control import is_late
from tensorglass.ir.sizes import Expr, Size, at_least, binary_atoms_in, maximum, minimum, substitute, variables
from tensorglass.ir.types import DType

# Below this, a numerator leaves float32 two spare bits, so rounding errors can't carry a quotient past an integer.
MAX_NUMERATOR = 1 << 22
# A constant such as 0.7 has a far larger denominator than this, and 0.375 a smaller one.
MAX_DENOMINATOR = 1 << 10


class SizeOracle(Protocol):
    """A source of answers about symbolic sizes."""

    def non_negative(self, size: Size) -> bool:
        """Tell whether `size` is at least 0."""

    def specialize(self, size: Size) -> int:
        """Give the integer that `size` is to be taken for."""


@dataclass(frozen=True)
class Ratio:
    """A float that is a size divided by a positive integer. If it `is_exact`, no rounding has happened to it."""

    numerator: Size
    denominator: int
    is_exact: bool = True


def keeps_its_sign(size: Size) -> bool:
    """Tell whether `size` is likely to have one sign in most calls, so that a shape guard may fix that sign.

    A late size changes with the data, and a remainder such as `n % 4 - 1` from one length to the next.
    """
    if at_least(size, 0) or at_least(-1, size):
        return True
    divisors = [x.right for x in binary_atoms_in(size) if x.function == "div" and isinstance(x.right, int)]
    period = math.lcm(*divisors)
    is_periodic = bool(divisors) and substitute(size, {x: x.expr + period for x in variables(size)}) == size
    return not (is_periodic or is_late(size))


def larger(oracle: SizeOracle, x: Size, y: Size) -> Size:
    """Take the larger of two sizes: by a shape guard if their order seldom changes, since that keeps sizes simple."""
    if not keeps_its_sign(x - y):
        return maximum(x, y)
    return x if oracle.non_negative(x - y) else y


def smaller(oracle: SizeOracle, x: Size, y: Size) -> Size:
    """Take the smaller of two sizes, as `larger` does."""
    if not keeps_its_sign(y - x):
        return minimum(x, y)
    return x if oracle.non_negative(y - x) else y


def _at_least(oracle: SizeOracle, x: Size, y: Size) -> Size:
    return int(oracle.non_negative(x - y)) if keeps_its_sign(x - y) else minimum(maximum(x - y + 1, 0), 1)


def _equal(oracle: SizeOracle, x: Size, y: Size) -> Size:
    distance = larger(oracle, x - y, y - x)
    return 1 - _at_least(oracle, distance, 1)


def _truncated(oracle: SizeOracle, x: Size, divisor: Size) -> Size:
    """Divide by a positive divisor, and round towards zero."""
    return x // divisor if (sign := _at_least(oracle, x, 0)) == 1 else (x + (1 - sign) * (divisor - 1)) // divisor


# Pointwise formulas, by name, on sizes.
_ON_SIZES: dict[str, Callable[..., Size]] = {
    "add": lambda oracle, x, y: x + y,
    "subtract": lambda oracle, x, y: x - y,
    "multiply": lambda oracle, x, y: x * y,
    "negate": lambda oracle, x: -x,
    "absolute": lambda oracle, x: larger(oracle, x, -x),
    "relu": lambda oracle, x: larger(oracle, x, 0),
    "maximum": larger,
    "minimum": smaller,
    "less": lambda oracle, x, y: _at_least(oracle, y - 1, x),
    "less_equal": lambda oracle, x, y: _at_least(oracle, y, x),
    "greater": lambda oracle, x, y: _at_least(oracle, x - 1, y),
    "greater_equal": _at_least,
    "equal": _equal,
    "not_equal": lambda oracle, x, y: 1 - _equal(oracle, x, y),
    pw.Where().label: lambda oracle, condition, x, y: y + condition * (x - y),
    **dict.fromkeys((pw.Copy().label, *pw.ROUNDINGS), lambda oracle, x: x),
}
_ON_BOOLS: dict[str, Callable[..., Size]] = {
    "and": lambda x, y: x * y,
    "or": lambda x, y: x + y - x * y,
    "xor": lambda x, y: x + y - 2 * x * y,
    "not": lambda x: 1 - x,
}
# These need a positive divisor.
_DIVISIONS: dict[str, Callable[..., Size]] = {
    "truncate_divide": _truncated,
    "remainder": lambda oracle, x, y: x % y,
    "fmod": lambda oracle, x, y: x - y * _truncated(oracle, x, y),
}
# Each takes a numerator and a denominator.
_ROUNDINGS: dict[str, Callable[..., Size]] = {
    "floor": lambda oracle, x, y: x // y,
    "ceil": lambda oracle, x, y: (x + y - 1) // y,
    "trunc": _truncated,
}


def is_size_arithmetic(op: pw.Elementwise) -> bool:
    """Tell whether `op` can take symbolic integers."""
    return isinstance(op, pw.Cast) or any(op.label in table for table in (_ON_SIZES, _ON_BOOLS, _DIVISIONS))


def apply_symbolically(
    oracle: SizeOracle, op: pw.Elementwise, dtype: DType, row: tuple[Any, ...]
) -> Size | Ratio | None:
    """Compute one element of type `dtype` from one element of each operand. Returns None if no size expresses it."""
    ratios = [*filter(None, map(_as_ratio, row))]
    is_narrow = dtype.size < 4 and dtype is not DType.BOOL  # A size would overflow it.
    if len(ratios) < len(row) or is_narrow:
        return None
    if op.label == "divide" or any(x.denominator > 1 for x in ratios):
        return _on_ratios(oracle, op, dtype, ratios)
    sizes = [x.numerator for x in ratios]
    if isinstance(op, pw.Cast):
        return 1 - _equal(oracle, sizes[0], 0) if dtype is DType.BOOL else sizes[0]
    if op.label in _ON_SIZES:
        return _ON_SIZES[op.label](oracle, *sizes)
    if op.label in _ON_BOOLS and dtype is DType.BOOL:
        return _ON_BOOLS[op.label](*sizes)
    if op.label in _DIVISIONS and oracle.non_negative(sizes[1] - 1):
        return _DIVISIONS[op.label](oracle, *sizes)
    return None


def _as_ratio(x: Any) -> Ratio | None:
    if isinstance(x, Ratio):
        return x
    if isinstance(x, Expr):
        return Ratio(x, 1)
    if not math.isfinite(x) or (fraction := Fraction(x)).denominator > MAX_DENOMINATOR:
        return None
    return Ratio(fraction.numerator, fraction.denominator)


def _on_ratios(oracle: SizeOracle, op: pw.Elementwise, dtype: DType, row: list[Ratio]) -> Size | Ratio | None:
    """Do float arithmetic in fractions, wherever rounding the result to an integer gives what floats would."""
    name = "trunc" if isinstance(op, pw.Cast) and dtype.is_integer else op.label
    x = row[0]
    y = row[-1]
    if not all(oracle.non_negative(MAX_NUMERATOR - sign * x.numerator * y.denominator) for sign in (1, -1)):
        return None
    if name in _ROUNDINGS:
        return _ROUNDINGS[name](oracle, x.numerator, x.denominator)
    if name == pw.Copy().label or (isinstance(op, pw.Cast) and dtype.is_float):
        return x
    if name == "maximum" and y == Ratio(0, 1):
        return Ratio(larger(oracle, x.numerator, 0), x.denominator, x.is_exact)
    if name == "negate":
        return Ratio(-x.numerator, x.denominator, x.is_exact)
    is_exact = x.is_exact and y.is_exact
    if name in ("add", "subtract") and (is_exact or 1 in (x.denominator, y.denominator)):
        sign = 1 if name == "add" else -1
        numerator = x.numerator * y.denominator + sign * y.numerator * x.denominator
        return _ratio(numerator, x.denominator * y.denominator, is_exact)
    if name == "multiply" and is_exact:
        return _ratio(x.numerator * y.numerator, x.denominator * y.denominator, is_exact)
    if name == "divide" and is_exact and isinstance(y.numerator, int) and y.numerator > 0:
        is_power_of_two = y.numerator.bit_count() == 1
        return _ratio(x.numerator * y.denominator, x.denominator * y.numerator, is_power_of_two)
    return None


def _ratio(numerator: Size, denominator: int, is_exact: bool) -> Size | Ratio:
    """Make a fraction, or a size if the division leaves no remainder."""
    return numerator // denominator if numerator % denominator == 0 else Ratio(numerator, denominator, is_exact)
