"""Operators whose results have a size that the data decides. Indexing by a mask is among them."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorglass.frontends.pytorch.lowerings.registry import Function, Lowering, axis_of, registering
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.compaction import nonzero_coordinates, take, true_positions
from tensorglass.frontends.shared.selection import advanced, from_end
from tensorglass.ir.builder import replaced
from tensorglass.ir.control import is_late
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Gather
from tensorglass.ir.sizes import Size, maximum, minimum
from tensorglass.ir.types import DType

# These are tried before `LOWERINGS`, and can't read `g.results`, since they are what gives a result its shape.
# Each returns None for a call whose result has no late size.
LATE_LOWERINGS: dict[str, Callable[..., Node | None]] = {}


def lowers_late(names: str) -> Callable[[Function], Function]:
    return registering(LATE_LOWERINGS, names)


def is_mask(index: Node | None) -> bool:
    return index is not None and index.dtype in (DType.BOOL, DType.U8)


@lowers_late("nonzero")
def nonzero(g: Lowering, x: Node) -> Node:
    if x.rank == 0:
        return g.full((*true_positions(g, g.cast(x, DType.BOOL)).shape, 0), 0, DType.I64)
    return g.concat([g.reshape(column, (*column.shape, 1)) for column in nonzero_coordinates(g, x)], 1)


@lowers_late("masked_select")
def masked_select(g: Lowering, x: Node, mask: Node) -> Node:
    shape = g.common_shape(x.shape, mask.shape)
    x = g.broadcast(x, shape)
    return take(g, g.reshape(x, (x.type.count,)), 0, true_positions(g, g.broadcast(mask, shape)))


@lowers_late("index.Tensor")
def index_by_mask(g: Lowering, table: Node, indices: list[Node | None]) -> Node | None:
    if not any(map(is_mask, indices)):
        return None
    shape, index, lookups, positions = advanced(g, table, expand_mask(g, table, indices))
    return g.full(shape, 0, table.dtype) if 0 in shape else g.add(Gather(index, lookups, wraps=True), table, *positions)


def expand_mask(g: Lowering, table: Node, indices: Sequence[Node | None]) -> list[Node | None]:
    """Replace the mask among `indices` with the positions that it picks along each of its axes."""
    g.require_control("how many elements a mask picks depends on the data")
    (axis, mask), *others = [(axis, x) for axis, x in enumerate(indices) if x is not None and is_mask(x)]
    if others or any(x is not None and x is not mask and x.type.count != 1 for x in indices):
        raise Unsupported("whether a mask is broadcast against the other indices depends on the data")
    if mask.rank == 0:
        raise Unsupported("its mask is a scalar")
    mask = g.conform(mask, table.shape[axis : axis + mask.rank])
    return [*indices[:axis], *nonzero_coordinates(g, mask), *indices[axis + 1 :]]


@lowers_late("slice.Tensor")
def slice_late(g: Lowering, x: Node, dim: int, start: Any, end: Any, step: Any) -> Node | None:
    """Slice where the axis or a bound is late. Tracing can't tell how the bounds are clamped, so this works it out."""
    axis = axis_of(x, dim)
    extent = x.shape[axis]
    if not g.has_unbacked_result and not any(isinstance(x, Size) and is_late(x) for x in (extent, start, end)):
        return None

    if not all(isinstance(x, Size | None) for x in (start, end, step)):
        return None

    def clamped(position: Size) -> Size:
        return minimum(maximum(from_end(position, extent), 0), extent)

    first = clamped(start or 0)
    is_open = end is None or (isinstance(end, int) and end >= DType.I64.limits[1])
    length = maximum((extent if is_open else clamped(end)) - first, 0)
    shape = replaced(x.shape, axis, (length + step - 1) // step)
    index = identity(shape)
    return g.view(x, shape, replaced(index, axis, first + index[axis] * step))
