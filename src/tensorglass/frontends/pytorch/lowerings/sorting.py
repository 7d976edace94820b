"""Sorting, and picking elements by rank."""

from typing import Any

from tensorglass.frontends.pytorch.lowerings.indexing import take_along
from tensorglass.frontends.pytorch.lowerings.registry import Lowering, at_least_1d, lowers
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import Sort
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType


def _keys(g: Lowering, x: Node) -> Node:
    """Integers in the same order as `x`, with NaN last and the two zeros equal."""
    if not x.dtype.is_float:
        return g.cast(x, DType.I64)
    wide, highest = g.cast(x, DType.F64), DType.I64.limits[1]
    size = g.add(pw.Bitcast(DType.I64), g.apply(pw.ABSOLUTE, wide))
    signed = g.apply(pw.Where(), g.apply(pw.LESS, wide, 0), g.apply(pw.NEGATE, size), size)
    return g.apply(pw.Where(), g.apply(pw.EQUAL, wide, wide), signed, highest)


def _ranked(g: Lowering, x: Node, dim: int, descending: bool, first: Size, end: Size | None = None) -> list[Node]:
    """The elements from rank `first` to before `end`, and their positions."""
    rows = g.move_axis(at_least_1d(g, x), dim, -1)
    end = rows.shape[-1] if end is None else end
    g.require(rows.shape[-1] - end, "a dimension has fewer elements than are asked for")
    keys = g.apply(pw.NOT, _keys(g, rows)) if descending else _keys(g, rows)
    positions = g.slice(g.add(Sort(end), keys), -1, first, end - first)
    return [g.reshape(g.move_axis(y, -1, dim), g.result.shape) for y in (take_along(g, rows, -1, positions), positions)]


@lowers("sort")
def sort(g: Lowering, x: Node, dim: int, descending: bool) -> list[Node]:
    return _ranked(g, x, dim, descending, 0)


lowers("sort.stable")(lambda g, x, _, dim, descending: sort(g, x, dim, descending))


@lowers("topk")
def top(g: Lowering, x: Node, count: Size, dim: int, largest: bool, *_: Any) -> list[Node]:
    return _ranked(g, x, dim, largest, 0, count)


@lowers("kthvalue")
def kth_least(g: Lowering, x: Node, rank: Size, dim: int, *_: Any) -> list[Node]:
    return _ranked(g, x, dim, False, rank - 1, rank)
