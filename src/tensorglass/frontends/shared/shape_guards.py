"""The conditions on a call's sizes under which a graph reads nothing out of bounds."""

from collections.abc import Iterator, Sequence

from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, compose
from tensorglass.ir.operators import Indexed, Reduce, Scatter, ViewOp
from tensorglass.ir.sizes import Size, Symbol, at_least, axes_in, product, variables
from tensorglass.ir.types import DType
from tensorglass.program.formulas import ShapeGuard, SizeFormula


def non_negative_guard(margin: Size, otherwise: str, unless_empty: Size = 1) -> ShapeGuard:
    return ShapeGuard(
        SizeFormula("or", (SizeFormula(">=", (margin, 0)), SizeFormula("==", (unless_empty, 0)))), otherwise
    )


def bounds_guards(nodes: Sequence[Node], fixed_too: bool = False) -> Iterator[ShapeGuard]:
    """Tracing takes every dynamic size to be at least 2 without saying so. These catch what breaks below that.

    With `fixed_too`, they also cover what has no dynamic size, for a graph that nothing else has checked.
    """
    seen: set[tuple[Size, Size]] = set()
    for node in nodes:
        for margin, count in _margins(node, fixed_too):
            if (margin, count) not in seen and not at_least(margin, 0):
                seen.add((margin, count))
                yield non_negative_guard(margin, f"a dimension is too short for {node.sources[0]}", count)


def _margins(node: Node, fixed_too: bool) -> Iterator[tuple[Size, Size]]:
    """Sizes that may not be negative, each with the number of elements that depend on it."""
    yield from ((extent, 1) for extent in node.shape if fixed_too or not isinstance(extent, int))
    op = node.op
    if isinstance(op, ViewOp | Indexed):
        shape, table = node.inputs[1].shape if isinstance(op, Scatter) else node.shape, node.inputs[0]
        if fixed_too or any(isinstance(x, Symbol) for x in variables(*op.index, *shape, *table.shape)):
            yield from _corners(op.index, shape, table)
    if isinstance(op, Reduce) and op.combine in ("max", "min") and node.dtype is not DType.BOOL:
        yield node.inputs[0].shape[-1] - 1, 1


def _corners(index: Index, shape: Shape, table: Node) -> Iterator[tuple[Size, Size]]:
    for corner in ((0,) * len(shape), tuple(extent - 1 for extent in shape)):
        for position, extent in zip(compose(index, shape, corner), table.shape, strict=True):
            if not axes_in(position):  # Kernels check a lookup themselves.
                yield from ((position, product(shape)), (extent - 1 - position, product(shape)))
