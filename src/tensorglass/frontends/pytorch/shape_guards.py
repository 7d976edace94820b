"""Converts the guards from PyTorch's tracing into the shape guards that an engine checks on each call."""

from collections.abc import Iterable, Iterator
from typing import Any

from tensorglass.frontends.pytorch.symbols import Symbols
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.program.formulas import ShapeGuard, SizeFormula


def traced_guards(symbols: Symbols, guards: Iterable[tuple[Any, str]]) -> Iterator[ShapeGuard]:
    """Yield a `ShapeGuard` for each SymPy expression that depends on the arguments' sizes and nothing else.

    Each expression comes with a clause for the error message that says where it arose.
    """
    for expr, origin in guards:
        try:
            holds = symbols.formula(expr)
        except Unsupported:
            continue  # It is about the data, and the graph asserts it.
        if isinstance(holds, SizeFormula):
            yield ShapeGuard(holds, f"the model was traced for sizes with {holds}{origin}. Compile another for these")
