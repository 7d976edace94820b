"""The conditions on a call's sizes under which the traced graph is the model."""

from collections.abc import Iterable, Iterator
from typing import Any

from tensorglass.frontends.pytorch.symbols import Symbols
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.program.formulas import ShapeGuard, SizeFormula


def traced_guards(symbols: Symbols, assumed: Iterable[tuple[Any, str]]) -> Iterator[ShapeGuard]:
    """`assumed` are PyTorch's expressions, each with the place that asked."""
    for expr, place in assumed:
        try:
            holds = symbols.formula(expr)
        except Unsupported:
            continue  # It is about the data, and the graph asserts it.
        if isinstance(holds, SizeFormula):
            yield ShapeGuard(holds, f"the model was traced for sizes with {holds}{place}. Compile another for these")
