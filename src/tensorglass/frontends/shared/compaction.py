"""Lowers the operators that keep only some of a tensor's elements, so that the data decides their results' sizes."""

from collections.abc import Sequence

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.frontends.shared.selection import advanced, along_axis
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import Gather, Scan, Scatter
from tensorglass.ir.sizes import Size, maximum, product
from tensorglass.ir.types import DType


def compacted_positions(g: SizedBuilder, mask: Node, count: Size) -> Node:
    """List the positions of the true elements in each row of `mask`, where no row has more than `count`.

    A row that has fewer ends in zeros.
    """
    rows = mask.shape[:-1]
    if count == 0 or 0 in mask.shape:
        return g.full((*rows, count), 0, DType.I64)
    ranks = g.apply(pw.SUBTRACT, g.add(Scan("sum"), g.cast(mask, DType.I64)), 1)
    # The false elements all go to one spare column.
    columns = g.apply(pw.Where(), mask, ranks, g.scalar(count, DType.I64))
    table = g.full((*rows, count + 1), 0, DType.I64)
    _, index, lookups, indices = along_axis(g, table, len(rows), columns)
    filled = g.add(Scatter(index, lookups, wraps=False), table, g.positions(mask.shape, -1), *indices)
    return g.slice(filled, -1, 0, count)


def true_positions(g: SizedBuilder, mask: Node) -> Node:
    """List the positions of the true elements of `mask`, taken as flat."""
    total = mask.type.count
    flat = g.reshape(mask, (total,))
    count = 0 if total == 0 else g.read_size(g.reduce("sum", g.cast(flat, DType.I64), [0]), bound=total)
    return compacted_positions(g, flat, count)


def nonzero_coordinates(g: SizedBuilder, x: Node) -> list[Node]:
    """Find the elements of `x` that are not zero, in row-major order. Returns their positions along each axis."""
    positions = true_positions(g, g.cast(x, DType.BOOL))

    def size(value: Size) -> Node:
        return g.scalar(maximum(value, 1), DType.I64)

    coordinates = []
    for axis, extent in enumerate(x.shape):
        stride = product(x.shape[axis + 1 :])
        along = positions if stride == 1 else g.apply(pw.TRUNCATE_DIVIDE, positions, size(stride))
        coordinates.append(g.apply(pw.REMAINDER, along, size(extent)) if axis else along)
    return coordinates


def pick(g: SizedBuilder, x: Node, positions: Sequence[Node | None]) -> Node:
    """Index `x` with tensors of positions that are not negative, as NumPy's advanced indexing does."""
    shape, index, lookups, indices = advanced(g, x, positions)
    return g.full(shape, 0, x.dtype) if 0 in shape else g.add(Gather(index, lookups, wraps=False), x, *indices)


def take(g: SizedBuilder, x: Node, axis: int, positions: Node) -> Node:
    """Gather the slices of `x` at `positions` along `axis`, as NumPy's `take` does."""
    return pick(g, x, [*[None] * axis, positions])
