"""Sorting, and picking elements by rank."""

from typing import Any

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.frontends.shared.selection import ranked
from tensorglass.ir.graph import Node
from tensorglass.ir.sizes import Size


def _ranked(g: Lowering, x: Node, dim: int, descending: bool, first: Size, end: Size | None = None) -> list[Node]:
    """Sort along `dim`, and return the values and the indices from rank `first` to before `end`."""
    return [g.reshape(y, g.result.shape) for y in ranked(g, x, dim, descending, first, end)]


@lowers("sort")
def sort(g: Lowering, x: Node, dim: int, descending: bool) -> list[Node]:
    return _ranked(g, x, dim, descending, 0)


lowers("sort.stable")(lambda g, x, _, dim, descending: sort(g, x, dim, descending))


@lowers("topk")
def topk(g: Lowering, x: Node, count: Size, dim: int, largest: bool, *_: Any) -> list[Node]:
    return _ranked(g, x, dim, largest, 0, count)


@lowers("kthvalue")
def kthvalue(g: Lowering, x: Node, rank: Size, dim: int, *_: Any) -> list[Node]:
    return _ranked(g, x, dim, False, rank - 1, rank)
