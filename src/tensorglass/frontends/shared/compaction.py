"""Lowers the operators that keep only some of a tensor's elements, so that the data decides their results' sizes."""

from collections.abc import Sequence

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.frontends.shared.selection import advanced
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import Gather
from tensorglass.ir.searching import TruePositions
from tensorglass.ir.sizes import maximum
from tensorglass.ir.types import DType


def true_positions(g: SizedBuilder, mask: Node) -> Node:
    """List the positions of the true elements of `mask`, taken as flat."""
    total = mask.type.count
    if total == 0:
        return g.full((0,), 0, DType.I64)
    flat = g.reshape(mask, (total,))
    count = g.read_size(g.reduce("sum", g.cast(flat, DType.I64), [0]), bound=total)
    return g.add(TruePositions(count), g.cast(flat, DType.BOOL))


def nonzero_coordinates(g: SizedBuilder, x: Node) -> list[Node]:
    """Find the elements of `x` that are not zero, in row-major order. Returns their positions along each axis."""
    positions = true_positions(g, g.cast(x, DType.BOOL))

    coordinates = []
    for extent in reversed(x.shape[1:]):
        divisor = g.scalar(maximum(extent, 1), DType.I64)
        outer = g.apply(pw.TRUNCATE_DIVIDE, positions, divisor)
        coordinates.append(g.apply(pw.SUBTRACT, positions, g.apply(pw.MULTIPLY, outer, divisor)))
        positions = outer
    return [positions, *reversed(coordinates)] if x.rank else []


def pick(g: SizedBuilder, x: Node, positions: Sequence[Node | None]) -> Node:
    """Index `x` with tensors of positions that are not negative, as NumPy's advanced indexing does."""
    shape, index, lookups, indices = advanced(g, x, positions)
    return g.full(shape, 0, x.dtype) if 0 in shape else g.add(Gather(index, lookups, wraps=False), x, *indices)


def take(g: SizedBuilder, x: Node, axis: int, positions: Node) -> Node:
    """Gather the slices of `x` at `positions` along `axis`, as NumPy's `take` does."""
    return pick(g, x, [*[None] * axis, positions])
