"""Arithmetic on a call's sizes that polynomials can't express: floats, rounding and comparisons.

It runs once for each combination of shapes, and kernels get the results as further sizes. `FUNCTIONS` defines it, and
`formula_tape.py` turns it into instructions of a tape.
"""

import math
import operator
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorglass.ir.sizes import Expr, Size, Symbol, evaluate, variables

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *values: all(values),
    "or": lambda *values: any(values),
    "not": operator.not_,
    "where": lambda condition, then, otherwise: then if condition else otherwise,
    **{function.__name__: function for function in (abs, float, max, min, round)},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt", "exp", "log", "log2", "sin", "cos")},
}


def as_word(value: float) -> int:
    """Give an integer or a bool as it is, and a float as its bits."""
    return int(struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else value)


@dataclass(frozen=True)
class SizeFormula:
    """An expression tree over sizes. `function` is a key of `FUNCTIONS`."""

    function: str
    operands: tuple["SizeFormula | Size | float", ...]

    def compute(self, sizes: Mapping[Symbol, int]) -> Any:
        """Evaluate it for a call's sizes."""
        values = (
            x.compute(sizes) if isinstance(x, SizeFormula) else evaluate(x, sizes) if isinstance(x, Expr) else x
            for x in self.operands
        )
        return FUNCTIONS[self.function](*values)

    def word(self, sizes: Mapping[Symbol, int]) -> int:
        """Evaluate it as the 64-bit word that a kernel receives, which for a float is its bits."""
        return as_word(self.compute(sizes))

    def symbols(self) -> set[Symbol]:
        """Collect the symbolic sizes that it depends on."""
        inner = (
            x.symbols() if isinstance(x, SizeFormula) else variables(x)
            for x in self.operands
            if not isinstance(x, float)
        )
        return {symbol for found in inner for symbol in found if isinstance(symbol, Symbol)}

    def __str__(self) -> str:
        texts = [str(x) for x in self.operands]
        if self.function.isidentifier() and self.function not in ("and", "or"):
            return f"{self.function}({', '.join(texts)})"
        return f" {self.function} ".join(f"({text})" if " " in text else text for text in texts)


@dataclass(frozen=True)
class ShapeGuard:
    """A condition on the sizes of a call. A call that makes `holds` false is refused, with the reason `otherwise`."""

    holds: SizeFormula
    otherwise: str


@dataclass(frozen=True)
class Computed:
    """A Python float or bool that follows from the sizes. Kernels receive it as `symbol`."""

    formula: SizeFormula
    symbol: Symbol
    kind: type
