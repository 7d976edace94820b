"""Converts PyTorch's symbolic sizes, which are SymPy expressions, and its tensor types to ours."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir import sizes
from tensorglass.ir.graph import Node
from tensorglass.ir.sizes import Size, Symbol
from tensorglass.ir.types import TensorType
from tensorglass.program.formulas import FUNCTIONS, Computed, SizeFormula
from tensorglass.runtime.pytorch.tensors import DTYPES

# The SymPy functions that our own sizes can express, by class name.
_POLYNOMIAL: dict[str, Any] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: sizes.product(factors),
    "Max": lambda *values: functools.reduce(sizes.maximum, values),
    "Min": lambda *values: functools.reduce(sizes.minimum, values),
    "Identity": lambda value: value,
}
_DIVISIONS: dict[str, Any] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda x, y: x // y),
    **dict.fromkeys(("Mod", "PythonMod"), lambda x, y: x % y),
}
# For a function of `SizeFormula`, the SymPy classes that mean it. Any other goes by its class name in lower case.
_SYMPY_NAMES = {
    "+": "Add Identity",
    "*": "Mul",
    "/": "FloatTrueDiv IntTrueDiv",
    "//": "FloorDiv CleanDiv",
    "%": "Mod PythonMod",
    "**": "Pow PowByNatural FloatPow",
    "==": "Equality",
    "!=": "Unequality",
    "<": "StrictLessThan",
    "<=": "LessThan",
    ">": "StrictGreaterThan",
    ">=": "GreaterThan",
    "float": "ToFloat",
    "ceil": "CeilToInt ceiling",
    "floor": "FloorToInt floor",
    "trunc": "TruncToInt TruncToFloat",
    "round": "RoundToInt RoundDecimal",
}
_FORMULA_FUNCTIONS = {name: function for function, names in _SYMPY_NAMES.items() for name in names.split()}
_INT64_MIN = -(2**63)


@dataclass(frozen=True)
class LateCondition:
    """A comparison of late sizes, which holds when `slack` is not negative."""

    slack: Size


class Symbols:
    """A converter of PyTorch's sizes and types to ours, which holds the symbols of one graph.

    A symbol is declared by an argument, derived from those that are, or bound to a late size that a kernel computes.
    Any other comes from a fallback, and converting it raises `Unsupported`.
    """

    def __init__(self, stated_minimums: Mapping[Any, int], device: str = "cpu") -> None:
        self.device = device  # The type of device on which kernels hold their tensors.
        self._minimums = stated_minimums
        self._known: dict[Any, Symbol] = {}
        # The sizes that no polynomial expresses. Python computes them once for each shape.
        self.derived: dict[SizeFormula, Symbol] = {}
        # The values of PyTorch's unbacked symbols, which are those that the data decides.
        self.late: dict[Any, Size] = {}

    def declare(self, size: Any, label: str) -> None:
        """Create a symbol for each new SymPy symbol in an argument's size. `label` is a name such as `x.shape[0]`."""
        if not isinstance(size, torch.SymInt):
            return
        environment = size.node.shape_env
        for symbol in sorted(size.node.expr.free_symbols - self._known.keys(), key=str):
            bounds = environment.var_to_range[symbol]
            if not bounds.lower.is_Integer or bounds.lower < 0:
                continue  # An integer argument that may be negative is no size.
            dim_name = _dim_name(environment, symbol)
            # PyTorch traces as if every size were at least 2, and holds the graph good for 0 and 1 as well.
            stated_low = self._minimums.get(dim_name, self._minimums.get(symbol, 0))
            low = int(bounds.lower) if bounds.lower > 2 else stated_low
            high = int(bounds.upper) if bounds.upper.is_Integer else None
            hints = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
            # The label describes the symbol only if the size is nothing but that symbol.
            candidates = (dim_name, label if size.node.expr.is_Symbol else "", str(symbol))
            taken = {known.text for known in self._known.values()}
            name = next(name for name in candidates if name and name not in taken)
            self._known[symbol] = Symbol(name, low, high, int(hints.get(symbol, 64)))

    def bind(self, fake: Any, value: Any) -> None:
        """Give the new unbacked symbols of a fake tensor or a `SymInt` their sizes in `value`, which it became."""
        if isinstance(fake, Tensor) and isinstance(value, Node) and fake.dim() == value.rank:
            for size, extent in zip(fake.shape, value.shape, strict=True):
                self.bind(size, extent)
        elif isinstance(fake, torch.SymInt) and isinstance(value, Size):
            self._bind_symbol(fake, value)

    def _bind_symbol(self, fake: torch.SymInt, value: Size) -> None:
        expr = fake.node.expr
        if expr.is_Symbol and fake.node.shape_env.is_unbacked_symint(expr) and expr not in self._known:
            self.late.setdefault(expr, value)

    def has_unbound_size(self, x: Tensor) -> bool:
        """Tell whether a fake tensor's shape has a symbol that only the lowering which makes it can give a value."""
        symbolic: list[Any] = [size for size in x.shape if isinstance(size, torch.SymInt)]
        used = {symbol for size in symbolic for symbol in size.node.expr.free_symbols}
        return any(symbol not in self._known and symbol not in self.late for symbol in used)

    def is_late(self, expr: Any) -> bool:
        return not expr.free_symbols.isdisjoint(self.late)

    def size(self, size: Any) -> Size:
        """Convert an int or a `SymInt` to a `Size`."""
        return self._convert(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

    def number(self, x: Any) -> Any:
        """Convert a `SymInt` to a size, and a `SymFloat` or a `SymBool` to a constant or a `Computed`.

        A `SymBool` about late sizes becomes a `LateCondition`.
        """
        if isinstance(x, torch.SymInt):
            return self.size(x)
        kind = float if isinstance(x, torch.SymFloat) else bool
        if not x.node.expr.free_symbols:
            return kind(x.node.expr)
        if kind is bool and self.is_late(x.node.expr):
            return LateCondition(self._slack(x.node.expr))
        conversion = "float" if kind is float else "or"  # With one operand, `or` converts to bool.
        formula = SizeFormula(conversion, (self.formula(x.node.expr),))
        return Computed(formula, self._derive(formula, _INT64_MIN), kind)

    def formula(self, expr: Any) -> Any:
        """Convert a SymPy expression to a `SizeFormula`, or to a number or a size if it is a constant or a symbol."""
        if not expr.free_symbols:
            if expr.is_Boolean:
                return bool(expr)
            return int(expr) if expr.is_Integer else float(expr)
        if self.is_late(expr):
            raise Unsupported("it is arithmetic on a size that depends on the data")
        if expr.is_Symbol:
            return self._convert(expr)
        kind = type(expr).__name__
        function = _FORMULA_FUNCTIONS.get(kind, kind.removeprefix("OpaqueUnaryFn_").lower())
        if function not in FUNCTIONS:
            raise Unsupported(f"the size {expr} is beyond Tensorglass's arithmetic")
        return SizeFormula(function, tuple(map(self.formula, expr.args)))

    def _slack(self, condition: Any) -> Size:
        """Convert a SymPy condition on integers to a size that is negative exactly when it is false."""
        kind = type(condition).__name__
        if kind in ("And", "Or"):
            return functools.reduce(sizes.minimum if kind == "And" else sizes.maximum, map(self._slack, condition.args))
        if kind == "Not":
            return -self._slack(*condition.args) - 1
        if not condition.is_Relational or not all(side.is_integer for side in condition.args):
            raise Unsupported("it is arithmetic on a size that depends on the data")
        excess = self._convert(condition.lhs) - self._convert(condition.rhs)
        distance = sizes.maximum(excess, -excess)
        slacks = {">=": excess, ">": excess - 1, "<=": -excess, "<": -excess - 1, "==": -distance, "!=": distance - 1}
        return slacks[condition.rel_op]

    def _derive(self, formula: SizeFormula, low: int) -> Symbol:
        """Return the derived symbol for the value of `formula`, creating it with the lower bound `low` if need be."""
        if formula not in self.derived:
            hint = formula.word({symbol: symbol.hint for symbol in formula.symbols()})
            self.derived[formula] = Symbol(f"{{{formula}}}", min(low, hint), hint=hint)
        return self.derived[formula]

    def _convert(self, expr: Any) -> Size:
        """Convert an integer SymPy expression to a `Size`. What a `Size` can't express becomes a derived symbol."""
        kind = type(expr).__name__
        if expr.is_Integer:
            return int(expr)
        if expr in self.late:
            return self.late[expr]
        if expr.is_Symbol:
            if expr not in self._known:
                raise Unsupported("a size depends on the data")
            return self._known[expr].expr
        if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] >= 0:
            return sizes.product([self._convert(expr.args[0])] * int(expr.args[1]))
        if (kind in _POLYNOMIAL or kind in _DIVISIONS) and all(x.is_integer is not False for x in expr.args):
            operands = [self._convert(operand) for operand in expr.args]
            if kind in _POLYNOMIAL or sizes.at_least(operands[1], 0):
                result: Size = (_POLYNOMIAL | _DIVISIONS)[kind](*operands)
                return result
        formula = SizeFormula("trunc", (self.formula(expr),))
        return self._derive(formula, 0 if _never_negative(formula) else _INT64_MIN).expr

    def type(self, x: Tensor) -> TensorType:
        """Convert a tensor's shape and dtype. Raises `Unsupported` if kernels can't hold such a tensor."""
        if x.device.type != self.device and not (x.is_cpu and x.dim() == 0):
            raise Unsupported(f"a tensor is on {x.device}")
        if x.layout is not torch.strided or x.is_nested:
            raise Unsupported("a tensor is not dense")
        if x.dtype not in DTYPES:
            raise Unsupported(f"there are no kernels for {x.dtype}")
        return TensorType(tuple(map(self.size, x.shape)), DTYPES[x.dtype])


def _dim_name(environment: Any, symbol: Any) -> str:
    """Return the name of the `Dim` that the user gave this symbol, or an empty string."""
    for source in environment.var_to_sources.get(symbol, ()):
        source_name = source.name() if callable(source.name) else source.name
        name = str(environment.source_name_to_debug_name.get(source_name, ""))
        if name.isidentifier():
            return name
    return ""


def _never_negative(x: Any) -> bool:
    """Whether a formula, a size or a number is known to be at least 0."""
    if isinstance(x, SizeFormula):
        return x.function not in ("log", "log2", "sin", "cos") and all(map(_never_negative, x.operands))
    return bool(x >= 0 if isinstance(x, float) else sizes.at_least(x, 0))
