"""Lowers indexing, sorting and argmax, which pick elements by position or by rank."""

from collections.abc import Sequence

from tensorglass.frontends.shared.builder import SizedBuilder, Unsupported, at_least_1d
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, identity
from tensorglass.ir.operators import Gather, ReductionKind, Sort
from tensorglass.ir.sizes import Axis, Size, at_least, maximum, minimum
from tensorglass.ir.types import DType

# The parts of a gather or a scatter: the shape of what is picked, each element's index in the table, the lookup
# variables in that index, and for each of those an index tensor of that shape.
Selection = tuple[Shape, Index, tuple[Axis, ...], list[Node]]


def advanced(g: SizedBuilder, table: Node, indices: Sequence[Node | None]) -> Selection:
    """Describe NumPy's advanced indexing of `table`, where None leaves an axis whole.

    The index tensors' common shape replaces their axes if those are adjacent, and otherwise goes first.
    """
    given = {axis: x for axis, x in enumerate(indices) if x is not None}
    if any(x.dtype in (DType.BOOL, DType.U8) for x in given.values()):
        raise Unsupported("how many elements a mask picks depends on the data")
    common = g.common_shape(*(x.shape for x in given.values()))
    others = [axis for axis in range(table.rank) if axis not in given]
    are_adjacent = max(given) - min(given) < len(given)
    start = min(given) if are_adjacent else 0
    shape = (*(table.shape[a] for a in others[:start]), *common, *(table.shape[a] for a in others[start:]))
    loops = identity(shape)
    end = start + len(common)
    lookups = {axis: Axis(f"k{axis}", table.shape[axis]) for axis in given}
    positions = dict(zip(others, loops[:start] + loops[end:], strict=True))
    positions |= {axis: lookup.expr for axis, lookup in lookups.items()}
    tensors = [g.view(g.broadcast(g.cast(x, DType.I64), common), shape, loops[start:end]) for x in given.values()]
    return shape, tuple(positions[axis] for axis in range(table.rank)), tuple(lookups.values()), tensors


def along_axis(g: SizedBuilder, table: Node, dim: int, index: Node) -> Selection:
    """Describe the elements that `torch.gather` picks: `index` gives each one's position along the axis `dim`."""
    index = at_least_1d(g, g.cast(index, DType.I64))
    lookup = Axis("k", table.shape[dim])
    return index.shape, replaced(identity(index.shape), dim, lookup.expr), (lookup,), [index]


def take_along(g: SizedBuilder, table: Node, dim: int, indices: Node) -> Node:
    """Gather from `table` along the axis `dim`, as NumPy's `take_along_axis` does. No index may be negative."""
    _, index, lookups, positions = along_axis(g, table, dim, indices)
    return g.add(Gather(index, lookups, wraps=False), table, *positions)


def from_end(position: Size, extent: Size) -> Size:
    """Resolve a position that may be negative, and then counts from the end as in Python."""
    if at_least(position, 0):
        return position
    if at_least(0, position):
        # A symbolic position that turns out to be -0 is the start, not the end.
        return position + extent * minimum(-position, 1)
    return position + extent * minimum(maximum(-position, 0), 1)


def _sort_keys(g: SizedBuilder, x: Node) -> Node:
    """Map `x` to int32 or int64 keys that sort in the same order, with NaN last and the two zeros equal."""
    key_type = DType.I64 if x.dtype.size == 8 else DType.I32
    lowest, highest = key_type.limits
    if x.dtype in (DType.U32, DType.U64):
        return g.apply(pw.XOR, g.cast(x, key_type), lowest)
    if not x.dtype.is_float:
        return g.cast(x, key_type)
    x = g.cast(x, x.dtype.arithmetic)
    magnitude = g.add(pw.Bitcast(key_type), g.apply(pw.ABSOLUTE, x))
    signed = g.apply(pw.Where(), g.apply(pw.LESS, x, 0), g.apply(pw.NEGATE, magnitude), magnitude)
    return g.apply(pw.Where(), g.apply(pw.EQUAL, x, x), signed, highest)


def ranked(g: SizedBuilder, x: Node, axis: int, descending: bool, count: Size | None = None) -> list[Node]:
    """Sort `x` along `axis`, and return all the elements, or the first `count`, with their positions."""
    rows = g.move_axis(at_least_1d(g, x), axis, -1)
    count = rows.shape[-1] if count is None else count
    g.require(rows.shape[-1] - count, "a dimension has fewer elements than are asked for")
    keys = _sort_keys(g, rows)
    if descending:
        keys = g.apply(pw.NOT, keys)
    positions = g.add(Sort(count), keys)
    if 0 in positions.shape:
        positions = g.full(positions.shape, 0, DType.I64)
    values = take_along(g, rows, -1, positions)
    return [g.move_axis(values, -1, axis), g.move_axis(positions, -1, axis)]


def ranked_from(g: SizedBuilder, rows: Node, first: Node, count: Size) -> list[Node]:
    """Select the `count` elements of each row that have the ranks from `first` on, with their positions.

    `first[..., 1]` is broadcast with the rows' leading axes, and clamped so that `count` elements follow it.
    """
    outer = g.common_shape(rows.shape[:-1], first.shape[:-1])
    shape = (*outer, rows.shape[-1])
    first = g.reshape(g.broadcast(first, (*outer, 1)), outer)
    positions = g.add(Sort(count), g.broadcast(_sort_keys(g, rows), shape), first)
    return [take_along(g, g.broadcast(rows, shape), -1, positions), positions]


def first_extreme(g: SizedBuilder, combine: ReductionKind, x: Node, axis: int) -> tuple[Node, Node]:
    """Find the maximum or minimum along `axis`, which is kept, and its first position. NaN beats everything."""
    best = g.reduce(combine, x, [axis])
    is_extreme = g.apply(pw.OR, g.apply(pw.EQUAL, x, best), g.apply(pw.NOT_EQUAL, x, x))
    candidates = g.apply(pw.Where(), is_extreme, g.positions(x.shape, axis), DType.I64.limits[1])
    return best, g.reduce("min", candidates, [axis])
