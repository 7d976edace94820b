"""PyTorch's symbolic sizes and tensor types, as ours."""

import functools
from typing import Any

import torch
from torch import Tensor

from tensorglass.frontends.pytorch.tensors import DTYPES
from tensorglass.ir import sizes
from tensorglass.ir.sizes import Size, Symbol
from tensorglass.ir.types import TensorType


class Unsupported(Exception):
    """No native code does this. The message is the reason that the report gives."""


_FUNCTIONS: dict[str, Any] = {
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


class Symbols:
    """The symbols that the arguments decide. Any other depends on the data."""

    def __init__(self) -> None:
        self._known: dict[Any, Symbol] = {}

    def declare(self, size: Any) -> None:
        """Take note of the symbols in an argument's size."""
        if not isinstance(size, torch.SymInt):
            return
        environment = size.node.shape_env
        for symbol in size.node.expr.free_symbols - self._known.keys():
            bounds = environment.var_to_range[symbol]
            # PyTorch traces as if every size were at least 2, and holds the graph good for 0 and 1 as well.
            low = int(bounds.lower) if bounds.lower.is_Integer and bounds.lower > 2 else 0
            hints = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
            high = int(bounds.upper) if bounds.upper.is_Integer else None
            if not bounds.lower.is_Integer or bounds.lower < 0:
                continue  # An integer argument that may be negative is no size.
            self._known[symbol] = Symbol(str(symbol), low, high, int(hints.get(symbol, 64)))

    def size(self, size: Any) -> Size:
        return self._convert(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

    def _convert(self, expr: Any) -> Size:
        kind = type(expr).__name__
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            if expr not in self._known:
                raise Unsupported("a size depends on the data")
            return self._known[expr].expr
        if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] >= 0:
            return sizes.product([self._convert(expr.args[0])] * int(expr.args[1]))
        if kind in _FUNCTIONS or kind in _DIVISIONS:
            operands = [self._convert(operand) for operand in expr.args]
            if kind in _FUNCTIONS or sizes.at_least(operands[1], 0):
                result: Size = (_FUNCTIONS | _DIVISIONS)[kind](*operands)
                return result
        raise Unsupported(f"the size {expr} is not integer arithmetic")

    def type(self, x: Tensor) -> TensorType:
        if x.device.type != "cpu":
            raise Unsupported(f"a tensor is on {x.device}")
        if x.layout is not torch.strided or x.is_nested:
            raise Unsupported("a tensor is not dense")
        if x.dtype not in DTYPES:
            raise Unsupported(f"there are no kernels for {x.dtype}")
        return TensorType(tuple(map(self.size, x.shape)), DTYPES[x.dtype])
