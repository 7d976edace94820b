"""Lowers NonZero, Compress and Unique, whose results have as many elements as the data says."""

from tensorglass.frontends.onnx.lowering import OnnxLowering, axis_in
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.shared.builder import at_least_1d
from tensorglass.frontends.shared.compaction import nonzero_coordinates, take, true_positions
from tensorglass.frontends.shared.control import BodyResults, build_loop
from tensorglass.frontends.shared.selection import along_axis, ranked
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Scan, Scatter
from tensorglass.ir.sizes import Size, maximum, minimum, product
from tensorglass.ir.types import DType


@lowers("NonZero")
def nonzero(g: OnnxLowering, x: Node) -> Node:
    """List the positions of the elements that are not zero. As in ONNX Runtime, a scalar counts as a vector."""
    return g.concat([g.reshape(row, (1, *row.shape)) for row in nonzero_coordinates(g, at_least_1d(g, x))], 0)


def _along(g: OnnxLowering, x: Node, axis: int | None) -> tuple[Node, int]:
    """Resolve an axis of `x`, where None stands for the only axis of its flat form."""
    return (g.reshape(x, (x.type.count,)), 0) if axis is None else (x, axis_in(axis, x.rank))


@lowers("Compress")
def compress(g: OnnxLowering, x: Node, condition: Node, *, axis: int | None = None) -> Node:
    """Keep the slices for which `condition` is true. It may be shorter or longer than the axis."""
    x, axis = _along(g, x, axis)
    flat = g.reshape(condition, (condition.type.count,))
    return take(g, x, axis, true_positions(g, g.slice(flat, 0, 0, minimum(flat.shape[0], x.shape[axis]))))


@lowers("Unique")
def unique(g: OnnxLowering, x: Node, *, axis: int | None = None, sorted: int = 1) -> list[Node]:
    """Find the distinct slices, where each first occurs, which of them each slice is, and how often each occurs."""
    x, axis = _along(g, x, axis)
    slices = g.move_axis(x, axis, 0)
    total = slices.shape[0]
    rows = g.reshape(g.cast(slices, x.dtype.arithmetic), (total, product(slices.shape[1:])))
    order = _lexicographic_order(g, rows)
    starts_run = _differs_from_previous(g, take(g, rows, 0, order))
    starts = true_positions(g, starts_run)
    (count,) = starts.shape
    ends = g.slice(g.concat([starts, g.size_vector([total])], 0), 0, 1, count)
    counts = g.apply(pw.SUBTRACT, ends, starts)
    firsts = take(g, order, 0, starts)  # The sort is stable.
    runs = g.apply(pw.SUBTRACT, g.add(Scan("sum"), g.cast(starts_run, DType.I64)), 1)
    inverse = take(g, runs, 0, _inverse_permutation(g, order))
    if not sorted:
        firsts, by_occurrence = ranked(g, firsts, 0, descending=False)
        counts = take(g, counts, 0, by_occurrence)
        inverse = take(g, _inverse_permutation(g, by_occurrence), 0, inverse)
    return [take(g, x, axis, firsts), firsts, inverse, counts]


def _lexicographic_order(g: OnnxLowering, rows: Node) -> Node:
    """Argsort the rows of a matrix, by a stable sort on each column from the last to the first."""
    height, width = rows.shape

    def by_column(order: Node, column: Size) -> Node:
        keys = take(g, g.view(rows, (height,), (*identity((height,)), column)), 0, order)
        return take(g, order, 0, ranked(g, keys, 0, descending=False)[1])

    def iterate(number: Size, carried: list[Node]) -> BodyResults:
        return BodyResults(None, [by_column(carried[0], width - 1 - number)])

    unsorted = g.positions((height,), 0)
    if height == 0 or width == 0:
        return unsorted
    return by_column(unsorted, 0) if width == 1 else build_loop(g, iterate, [unsorted], None, width).values[0]


def _differs_from_previous(g: OnnxLowering, rows: Node) -> Node:
    """Tell for each row whether it is the first, or differs from the one before it."""
    row, column = identity(rows.shape)
    previous = g.view(rows, rows.shape, (maximum(row - 1, 0), column))
    differs = g.reshape(g.reduce("max", g.apply(pw.NOT_EQUAL, rows, previous), [1]), rows.shape[:1])
    return g.apply(pw.OR, differs, g.apply(pw.EQUAL, g.positions(differs.shape, 0), 0))


def _inverse_permutation(g: OnnxLowering, order: Node) -> Node:
    if order.shape == (0,):
        return order
    table = g.full(order.shape, 0, DType.I64)
    _, index, lookups, indices = along_axis(g, table, 0, order)
    return g.add(Scatter(index, lookups, wraps=False), table, g.positions(order.shape, 0), *indices)
