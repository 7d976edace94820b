"""Reads and writes at positions that tensors give, and writes to slices."""

import functools
from typing import Any

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, axis_of, lowers
from tensorglass.frontends.pytorch.lowerings.shapes import diagonal_index, select_index, slice_index
from tensorglass.frontends.shared.builder import at_least_1d
from tensorglass.frontends.shared.selection import Selection, advanced, along_axis
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, identity
from tensorglass.ir.operators import Combine, Gather, Scatter
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType

_REDUCTIONS: dict[str, Combine] = {
    "sum": "sum",
    "add": "sum",
    "mean": "sum",
    "prod": "prod",
    "multiply": "prod",
    "amax": "max",
    "amin": "min",
}


def _gather(g: Lowering, table: Node, selection: Selection, wraps: bool) -> Node:
    _, index, lookups, indices = selection
    return g.reshape(g.add(Gather(index, lookups, wraps), table, *indices), g.result.shape)


def _scatter(
    g: Lowering, table: Node, values: Node, selection: Selection, wraps: bool, combine: Combine | None
) -> Node:
    shape, index, lookups, indices = selection
    if 0 in shape:
        return g.reshape(table, g.result.shape)
    dtype = table.dtype.arithmetic if combine else table.dtype
    values = g.broadcast(g.cast(g.cast(values, table.dtype), dtype), shape)
    result = g.add(Scatter(index, lookups, wraps, combine), g.cast(table, dtype), values, *indices)
    return g.reshape(result, g.result.shape)


def _scatter_reduce(g: Lowering, table: Node, values: Node, selection: Selection, how: str, with_table: bool) -> Node:
    def update(into: Node, update: Node | float, combine: Combine | None) -> Node:
        result = _scatter(g, into, g.tensor(update, into.dtype), selection, wraps=False, combine=combine)
        return g.reshape(result, table.shape)

    combine = _REDUCTIONS[how]
    total = update(table if with_table else update(table, pw.neutral(combine, table.dtype), None), values, combine)
    if how == "mean":
        counts = g.apply(pw.MAXIMUM, update(g.full(table.shape, with_table, DType.I64), 1, "sum"), 1)
        total = g.apply(pw.DIVIDE if total.dtype.is_float else pw.FLOOR_DIVIDE, total, g.cast(counts, total.dtype))
    return g.reshape(total, g.result.shape)


@lowers("embedding")
def embedding(g: Lowering, table: Node, indices: Node, *_: Any) -> Node:
    return _gather(g, table, advanced(g, table, [indices]), wraps=False)


@lowers("index.Tensor _unsafe_index.Tensor")
def index(g: Lowering, table: Node, indices: list[Node | None]) -> Node:
    return _gather(g, table, advanced(g, table, indices), wraps=True)


@lowers("index_select")
def index_select(g: Lowering, table: Node, dim: int, indices: Node) -> Node:
    table = at_least_1d(g, table)
    return _gather(g, table, advanced(g, table, [*[None] * axis_of(table, dim), indices]), wraps=False)


@lowers("gather")
def gather(g: Lowering, table: Node, dim: int, indices: Node, *_: Any) -> Node:
    table = at_least_1d(g, table)
    return _gather(g, table, along_axis(g, table, dim, indices), wraps=False)


@lowers("index_put _unsafe_index_put")
def index_put(g: Lowering, table: Node, indices: list[Node | None], values: Node, accumulates: bool) -> Node:
    (axis, mask), *others = [(axis, x) for axis, x in enumerate(indices) if x is not None]
    after = table.rank - axis - mask.rank
    if (
        not others
        and mask.dtype in (DType.BOOL, DType.U8)
        and all(e == 1 for e in values.shape[: max(0, values.rank - after)])
    ):
        values = g.operand(g.reshape(values, values.shape[max(0, values.rank - after) :]))
        values = g.apply(pw.ADD, g.operand(table), values) if accumulates else values
        return g.apply(
            pw.Where(), g.reshape(g.cast(mask, DType.BOOL), mask.shape + (1,) * after), values, g.operand(table)
        )
    selection = advanced(g, table, indices)
    values = g.reshape(values, values.shape[max(0, values.rank - len(selection[0])) :])
    return _scatter(g, table, values, selection, wraps=True, combine="sum" if accumulates else None)


def _slices(g: Lowering, table: Node, dim: int, indices: Node, values: Node) -> tuple[Node, Node, Selection]:
    table = at_least_1d(g, table)
    selection = advanced(g, table, [*[None] * axis_of(table, dim), at_least_1d(g, indices)])
    return table, g.reshape(values, selection[0]), selection


@lowers("index_copy")
def index_copy(g: Lowering, *arguments: Any) -> Node:
    return _scatter(g, *_slices(g, *arguments), wraps=False, combine=None)


@lowers("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(g: Lowering, table: Node, dim: int, indices: Node, value: Any) -> Node:
    table = at_least_1d(g, table)
    selection = advanced(g, table, [*[None] * axis_of(table, dim), indices])
    return _scatter(g, table, g.tensor(value, table.dtype), selection, wraps=True, combine=None)


@lowers("one_hot")
def one_hot(g: Lowering, classes: Node, count: Any) -> Node:
    numbers = g.positions(g.result.shape[-1:], 0)
    _, index, lookups, indices = advanced(g, numbers, [g.reshape(classes, (*classes.shape, 1))])
    return g.apply(pw.EQUAL, g.add(Gather(index, lookups, wraps=False), numbers, *indices), numbers)


@lowers("index_add")
def index_add(g: Lowering, table: Node, dim: int, indices: Node, values: Node, alpha: Any) -> Node:
    values = values if alpha == 1 else g.apply(pw.MULTIPLY, g.operand(values), g.operand(alpha))
    return _scatter(g, *_slices(g, table, dim, indices, values), wraps=False, combine="sum")


@lowers("index_reduce")
def index_reduce(g: Lowering, table: Node, dim: int, indices: Node, values: Node, how: str, with_table: bool) -> Node:
    return _scatter_reduce(g, *_slices(g, table, dim, indices, values), how, with_table)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def scatter(
    g: Lowering, table: Node, dim: int, indices: Node, values: Any, how: str | None = None, with_table: bool = True
) -> Node:
    if 0 in indices.shape:
        return table
    table = at_least_1d(g, table)
    selection, values = along_axis(g, table, dim, indices), g.tensor(values, table.dtype)
    values = g.view(values, selection[0], identity(selection[0])) if values.rank else values
    if how is None:
        return _scatter(g, table, values, selection, wraps=False, combine=None)
    return _scatter_reduce(g, table, values, selection, how, with_table)


lowers("scatter_add")(functools.partial(scatter, how="sum"))


def _write_view(g: Lowering, table: Node, values: Node, index: Index) -> Node:
    return _scatter(g, table, values, (values.shape, index, (), []), wraps=False, combine=None)


@lowers("slice_scatter")
def slice_scatter(g: Lowering, table: Node, values: Node, dim: int, start: Size | None, end: Any, step: Size) -> Node:
    if values.shape == table.shape:
        return values
    return _write_view(g, table, values, slice_index(values.shape, table, dim, start, step))


@lowers("select_scatter")
def select_scatter(g: Lowering, table: Node, values: Node, dim: int, position: Size) -> Node:
    return _write_view(g, table, values, select_index(values.shape, table, dim, position))


@lowers("diagonal_scatter")
def diagonal_scatter(g: Lowering, table: Node, values: Node, offset: int, first: int, second: int) -> Node:
    return _write_view(g, table, values, diagonal_index(values.shape, table, offset, first, second))
