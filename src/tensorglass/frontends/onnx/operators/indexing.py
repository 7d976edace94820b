"""Reads and writes at positions that tensors give."""

from tensorglass.frontends.onnx.lowering import Lowering, axis_in, lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.selection import Selection, advanced, along_axis, ranked, take_along
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.operators import Combine, Gather, Iota, Scatter
from tensorglass.ir.sizes import Axis
from tensorglass.ir.types import DType

_REDUCTIONS: dict[str, Combine | None] = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _gather(g: Lowering, table: Node, selection: Selection) -> Node:
    shape, index, lookups, indices = selection
    return g.full(shape, 0, table.dtype) if 0 in shape else g.add(Gather(index, lookups, wraps=True), table, *indices)


def _scatter(g: Lowering, table: Node, updates: Node, selection: Selection, reduction: str) -> Node:
    shape, index, lookups, indices = selection
    if reduction not in _REDUCTIONS:
        raise Unsupported(f"there is no kernel for the reduction '{reduction}'")
    op = Scatter(index, lookups, True, _REDUCTIONS[reduction])
    return table if 0 in shape else g.add(op, table, g.conform(updates, shape), *indices)


@lowers("Gather")
def gather(g: Lowering, table: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = axis_in(axis, table.rank)
    if (position := g.number(indices)) is not None and indices.type.count == 1:
        start = int(position) + table.shape[axis] * (position < 0)
        for margin in (start, table.shape[axis] - 1 - start):
            g.demand(margin, f"the index {position} is out of range")
        return g.reshape(
            g.slice(table, axis, start, 1), (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
        )
    return _gather(g, table, advanced(g, table, [*[None] * axis, g.cast(indices, DType.I64)]))


@lowers("GatherElements")
def gather_elements(g: Lowering, table: Node, indices: Node, *, axis: int = 0) -> Node:
    return _gather(g, table, along_axis(g, table, axis_in(axis, table.rank), indices))


@lowers("ScatterElements", widened=True)
def scatter_elements(
    g: Lowering, table: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    return _scatter(g, table, updates, along_axis(g, table, axis_in(axis, table.rank), indices), reduction)


def _by_tuples(g: Lowering, table: Node, indices: Node, batch: int) -> Selection:
    """Each row of `indices` is a position on the axes that follow the first `batch`."""
    outer, count = indices.shape[:-1], g.integer(indices.shape[-1])
    shape = (*outer, *table.shape[batch + count :])
    loops, lookups = identity(shape), tuple(Axis(f"k{n}", table.shape[batch + n]) for n in range(count))
    columns = [g.view(g.cast(indices, DType.I64), shape, (*loops[: len(outer)], n)) for n in range(count)]
    return shape, (*loops[:batch], *(k.expr for k in lookups), *loops[len(outer) :]), lookups, columns


@lowers("GatherND")
def gather_by_tuples(g: Lowering, table: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    return _gather(g, table, _by_tuples(g, table, indices, batch_dims))


@lowers("ScatterND", widened=True)
def scatter_by_tuples(g: Lowering, table: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    return _scatter(g, table, updates, _by_tuples(g, table, indices, 0), reduction)


def _spread(g: Lowering, x: Node, shape: Shape, axis: int) -> Node:
    """A vector, laid along `axis`."""
    g.require_equal(x.type.count, shape[axis])
    return g.view(g.cast(x, DType.I64), shape, (identity(shape)[axis],))


@lowers("TensorScatter")
def update_cache(
    g: Lowering, cache: Node, update: Node, starts: Node | None = None, *, axis: int = -2, mode: str = "linear"
) -> Node:
    axis = axis_in(axis, cache.rank)
    places = g.apply(pw.ADD, g.positions(update.shape, axis), _spread(g, starts, update.shape, 0) if starts else 0)
    if {"linear": False, "circular": True}[mode]:
        places = g.apply(pw.REMAINDER, places, g.scalar(cache.shape[axis], DType.I64))
    return _scatter(g, cache, update, along_axis(g, cache, axis, places), "none")


@lowers("ReverseSequence")
def reverse_sequences(g: Lowering, x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0) -> Node:
    time = g.positions(x.shape, time_axis)
    mirrored = g.apply(pw.SUBTRACT, g.apply(pw.SUBTRACT, _spread(g, lengths, x.shape, batch_axis), 1), time)
    return take_along(g, x, time_axis, g.apply(pw.Where(), g.apply(pw.LESS, mirrored, 0), time, mirrored))


@lowers("OneHot")
def one_hot(g: Lowering, indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    (count,), classes = g.sizes(depth), g.reshape(g.cast(indices, DType.I64), (*indices.shape, 1))
    (position,) = identity((count,))
    hits = (g.apply(pw.EQUAL, classes, g.add(Iota(at, (count,)))) for at in (position, position - count))
    off, on = (g.view(values, (), (n,)) for n in range(2))
    return g.move_axis(g.apply(pw.Where(), g.apply(pw.OR, *hits), on, off), -1, axis_in(axis, classes.rank))


@lowers("TopK")
def top(g: Lowering, x: Node, k: Node, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Node]:
    (count,) = g.sizes(k)
    g.demand(count, "k is negative")
    return ranked(g, x, axis_in(axis, x.rank), bool(largest), 0, count)
