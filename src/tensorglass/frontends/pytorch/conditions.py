"""The conditions on a call's sizes under which the traced graph is the model, and reads nothing out of bounds."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorglass.frontends.pytorch.symbols import Symbols, Unsupported
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, compose
from tensorglass.ir.operators import Indexed, Reduce, Scatter, View
from tensorglass.ir.sizes import Size, Symbol, at_least, axes_in, product, variables
from tensorglass.ir.types import DType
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


def at_least_zero(margin: Size, otherwise: str, unless_empty: Size = 1) -> Condition:
    return Condition(Formula("or", (Formula(">=", (margin, 0)), Formula("==", (unless_empty, 0)))), otherwise)


def bounds_conditions(nodes: Sequence[Node]) -> Iterator[Condition]:
    """Tracing takes every dynamic size to be at least 2 without saying so. These catch what breaks below that."""
    seen: set[tuple[Size, Size]] = set()
    for node in nodes:
        for margin, count in _margins(node):
            if (margin, count) not in seen and not at_least(margin, 0):
                seen.add((margin, count))
                yield at_least_zero(margin, f"a dimension is too short for {node.sources[0]}", count)


def _margins(node: Node) -> Iterator[tuple[Size, Size]]:
    """Sizes that may not be negative, each with the number of elements that depend on it."""
    yield from ((extent, 1) for extent in node.shape if not isinstance(extent, int))
    op = node.op
    if isinstance(op, View | Indexed):
        yield from _corners(op.index, node.inputs[1].shape if isinstance(op, Scatter) else node.shape, node.inputs[0])
    if isinstance(op, Reduce) and op.combine in ("max", "min") and node.dtype is not DType.BOOL:
        yield node.inputs[0].shape[-1] - 1, 1


def _corners(index: Index, shape: Shape, table: Node) -> Iterator[tuple[Size, Size]]:
    if any(isinstance(variable, Symbol) for variable in variables(*index, *shape, *table.shape)):
        for corner in ((0,) * len(shape), tuple(extent - 1 for extent in shape)):
            for position, extent in zip(compose(index, shape, corner), table.shape, strict=True):
                if not axes_in(position):  # Kernels check a lookup themselves.
                    yield from ((position, product(shape)), (extent - 1 - position, product(shape)))
