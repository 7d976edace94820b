"""The conditions on a call's sizes under which the traced graph is the model."""

from collections.abc import Iterable, Iterator
from typing import Any

from tensorglass.frontends.pytorch.symbols import Symbols
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.program.formulas import Condition, Formula


def traced_conditions(symbols: Symbols, assumed: Iterable[tuple[Any, str]]) -> Iterator[Condition]:
    """`assumed` are PyTorch's expressions, each with the place that asked."""
    for expr, place in assumed:
        try:
            holds = symbols.formula(expr)
        except Unsupported:
            continue  # It is about the data, and the graph asserts it.
        if isinstance(holds, Formula):
            yield Condition(holds, f"the model was traced for sizes with {holds}{place}. Compile another for these")
