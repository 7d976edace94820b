"""Derives the shape guards under which a graph reads nothing out of bounds."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.ir.branches import branch_paths
from tensorglass.ir.control import ReadSize, is_late
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import Index, Shape, compose
from tensorglass.ir.operators import Indexed, Reduce, Scatter, ViewOp
from tensorglass.ir.sizes import Size, Symbol, at_least, axes_in, minimum, product, variables
from tensorglass.ir.types import DType
from tensorglass.program.formulas import ShapeGuard, SizeFormula


def non_negative_guard(size: Size, otherwise: str, unless_empty: Size = 1) -> ShapeGuard:
    """Build the guard `size >= 0 or unless_empty == 0`, whose message on failure is `otherwise`."""
    is_non_negative = SizeFormula(">=", (size, 0))
    is_empty = SizeFormula("==", (unless_empty, 0))
    return ShapeGuard(SizeFormula("or", (is_non_negative, is_empty)), otherwise)


def bounds_guards(nodes: Sequence[Node], fixed_too: bool = False) -> Iterator[ShapeGuard]:
    """Yield the guards that keep every size of `nodes` non-negative and every view of theirs in bounds.

    Tracing takes every dynamic size to be at least 2 without saying so, and these catch what breaks below that.
    With `fixed_too`, they also cover what has no dynamic size, for a graph that nothing else has checked.
    Late sizes are left to `check_late_bounds`.
    """
    seen: set[tuple[Size, Size]] = set()
    for node in nodes:
        for size, count in _non_negative_sizes(node, fixed_too):
            if (size, count) not in seen and not at_least(size, 0) and not (is_late(size) or is_late(count)):
                seen.add((size, count))
                yield non_negative_guard(size, f"a dimension is too short for {node.sources[0]}", count)


def check_late_bounds(graph: Graph) -> Graph:
    """Put a `CheckSize` before each node that a late size could make read out of bounds, in that node's branch."""
    if not any(isinstance(node.op, ReadSize) for node in graph.nodes):
        return graph
    needed = replace(graph, nodes=graph.needed_by(graph.results()))
    paths = branch_paths(needed)
    checks = SizedBuilder(has_control=True)
    nodes = []
    is_needed = set(needed.nodes)
    for node in graph.nodes:
        checks.sources = node.sources
        checks.path = paths.get(node, ())
        for size, count in _non_negative_sizes(node, fixed_too=False) if node in is_needed else ():
            if (is_late(size) or is_late(count)) and not _holds_unless_empty(size, count, node.shape):
                checks.check(size * minimum(count, 1), "a dimension is too short")
        nodes += [*checks.nodes, node]
        checks.nodes.clear()
    return replace(graph, nodes=nodes)


def _holds_unless_empty(size: Size, count: Size, shape: Shape) -> bool:
    """Tell whether `size` is evidently not negative as long as `count`, which is 1 or that of `shape`, is not zero."""
    return at_least(size, 0) or (count == product(shape) and any(at_least(size, extent - 1) for extent in shape))


def _non_negative_sizes(node: Node, fixed_too: bool) -> Iterator[tuple[Size, Size]]:
    """Yield the expressions that `node` needs to be non-negative, each with how many elements depend on it."""
    yield from ((extent, 1) for extent in node.shape if fixed_too or not isinstance(extent, int))
    op = node.op
    if isinstance(op, ViewOp | Indexed):
        shape = node.inputs[1].shape if isinstance(op, Scatter) else node.shape
        table = node.inputs[0]
        if fixed_too or any(isinstance(x, Symbol) for x in variables(*op.index, *shape, *table.shape)):
            yield from _corner_bounds(op.index, shape, table.shape)
    if isinstance(op, Reduce) and op.combine in ("max", "min") and node.dtype is not DType.BOOL:
        yield node.inputs[0].shape[-1] - 1, 1


@functools.lru_cache(maxsize=1024)
def _corner_bounds(index: Index, shape: Shape, table: Shape) -> list[tuple[Size, Size]]:
    """List the distances to both edges of `table` from where `index` puts the first and last element of `shape`."""
    count = product(shape)
    bounds = []
    for corner in ((0,) * len(shape), tuple(extent - 1 for extent in shape)):
        for position, extent in zip(compose(index, shape, corner), table, strict=True):
            if not axes_in(position):  # Kernels check a lookup themselves.
                bounds += [(position, count), (extent - 1 - position, count)]
    return bounds
