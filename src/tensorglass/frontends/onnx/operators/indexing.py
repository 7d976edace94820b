"""Lowers ONNX's gathers, scatters and other operators that index with tensors."""

from tensorglass.frontends.onnx.lowering import OnnxLowering, axis_in
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.selection import Selection, advanced, along_axis, ranked, take_along
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.operators import Gather, Iota, ReductionKind, Scatter
from tensorglass.ir.sizes import Axis, product
from tensorglass.ir.types import DType

_REDUCTIONS: dict[str, ReductionKind | None] = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _gather(g: OnnxLowering, table: Node, selection: Selection) -> Node:
    shape, index, lookups, indices = selection
    return g.full(shape, 0, table.dtype) if 0 in shape else g.add(Gather(index, lookups, wraps=True), table, *indices)


def _scatter(g: OnnxLowering, table: Node, updates: Node, selection: Selection, reduction: str) -> Node:
    shape, index, lookups, indices = selection
    if reduction == "mean" and table.dtype.is_float:  # The table's own element is one of those that are averaged.
        counts = _scatter(g, g.full(table.shape, 1, DType.I64), g.full(shape, 1, DType.I64), selection, "add")
        return g.apply(pw.DIVIDE, _scatter(g, table, updates, selection, "add"), g.cast(counts, table.dtype))
    if reduction not in _REDUCTIONS:
        raise Unsupported(f"there is no kernel for the reduction '{reduction}'")
    op = Scatter(index, lookups, True, _REDUCTIONS[reduction])
    return table if 0 in shape else g.add(op, table, g.conform(updates, shape), *indices)


@lowers("Gather")
def gather(g: OnnxLowering, table: Node, indices: Node, *, axis: int = 0) -> Node:
    """Lower Gather: to a slice if its one index is a constant, and otherwise to a gather."""
    axis = axis_in(axis, table.rank)
    position = g.constant_value(indices)
    if position is not None and indices.type.count == 1:
        start = int(position) + table.shape[axis] if position < 0 else int(position)
        for bound in (start, table.shape[axis] - 1 - start):
            g.require_valid(bound, f"the index {position} is out of range")
        shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
        return g.reshape(g.slice(table, axis, start, 1), shape)
    return _gather(g, table, advanced(g, table, [*[None] * axis, g.cast(indices, DType.I64)]))


@lowers("GatherElements")
def gather_elements(g: OnnxLowering, table: Node, indices: Node, *, axis: int = 0) -> Node:
    return _gather(g, table, along_axis(g, table, axis_in(axis, table.rank), indices))


@lowers("ScatterElements", widened=True)
def scatter_elements(
    g: OnnxLowering, table: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    return _scatter(g, table, updates, along_axis(g, table, axis_in(axis, table.rank), indices), reduction)


def _nd_selection(g: OnnxLowering, table: Node, indices: Node, batch: int) -> Selection:
    """Describe GatherND indexing: each row of `indices` is a position on the axes that follow the first `batch`."""
    outer = indices.shape[:-1]
    count = g.specialize(indices.shape[-1])
    shape = (*outer, *table.shape[batch + count :])
    loops = identity(shape)
    lookups = tuple(Axis(f"k{n}", table.shape[batch + n]) for n in range(count))
    columns = [g.view(g.cast(indices, DType.I64), shape, (*loops[: len(outer)], n)) for n in range(count)]
    index = (*loops[:batch], *(lookup.expr for lookup in lookups), *loops[len(outer) :])
    return shape, index, lookups, columns


@lowers("GatherND")
def gather_nd(g: OnnxLowering, table: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    return _gather(g, table, _nd_selection(g, table, indices, batch_dims))


@lowers("ScatterND", widened=True)
def scatter_nd(g: OnnxLowering, table: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    return _scatter(g, table, updates, _nd_selection(g, table, indices, 0), reduction)


@lowers("MaxUnpool")
def max_unpool(
    g: OnnxLowering,
    x: Node,
    indices: Node,
    output_shape: Node | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Node:
    """Put each element of `x` at its flat position in a tensor of zeros."""
    axes = len(kernel_shape)
    pads = pads or [0] * 2 * axes
    settings = zip(x.shape[2:], kernel_shape, strides or [1] * axes, pads[:axes], pads[axes:], strict=True)
    space = [(count - 1) * stride + taps - before - after for count, taps, stride, before, after in settings]
    shape = tuple(g.sizes(output_shape)) if output_shape else (*x.shape[:2], *space)
    zeros = g.full((product(shape),), 0, x.dtype)
    values, positions = (g.reshape(operand, (x.type.count,)) for operand in (x, indices))
    _, index, lookups, _ = along_axis(g, zeros, 0, positions)
    return g.reshape(g.add(Scatter(index, lookups, wraps=False), zeros, values, positions), shape)


def _broadcast_along(g: OnnxLowering, x: Node, shape: Shape, axis: int) -> Node:
    """Broadcast the vector `x` to an int64 tensor of `shape` that varies only along `axis`."""
    g.require_equal(x.type.count, shape[axis])
    return g.view(g.cast(x, DType.I64), shape, (identity(shape)[axis],))


@lowers("TensorScatter")
def tensor_scatter(
    g: OnnxLowering, cache: Node, update: Node, starts: Node | None = None, *, axis: int = -2, mode: str = "linear"
) -> Node:
    """Write `update` into a KV cache along `axis`, from each sequence's position in `starts`."""
    axis = axis_in(axis, cache.rank)
    positions = g.positions(update.shape, axis)
    offsets = _broadcast_along(g, starts, update.shape, 0) if starts else 0
    positions = g.apply(pw.ADD, positions, offsets)
    wraps_around = {"linear": False, "circular": True}[mode]
    if wraps_around:
        positions = g.apply(pw.REMAINDER, positions, g.scalar(cache.shape[axis], DType.I64))
    return _scatter(g, cache, update, along_axis(g, cache, axis, positions), "none")


@lowers("ReverseSequence")
def reverse_sequences(g: OnnxLowering, x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0) -> Node:
    """Reverse the first `lengths[n]` steps of each sequence n, and leave its padding as it is."""
    time = g.positions(x.shape, time_axis)
    last = g.apply(pw.SUBTRACT, _broadcast_along(g, lengths, x.shape, batch_axis), 1)
    mirrored = g.apply(pw.SUBTRACT, last, time)
    return take_along(g, x, time_axis, g.apply(pw.Where(), g.apply(pw.LESS, mirrored, 0), time, mirrored))


@lowers("OneHot")
def one_hot(g: OnnxLowering, indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    (count,) = g.sizes(depth)
    classes = g.reshape(g.cast(indices, DType.I64), (*indices.shape, 1))
    (position,) = identity((count,))
    # A negative class counts from the end.
    hits = (g.apply(pw.EQUAL, classes, g.add(Iota(at, (count,)))) for at in (position, position - count))
    off, on = (g.view(values, (), (n,)) for n in range(2))
    encoded = g.apply(pw.Where(), g.apply(pw.OR, *hits), on, off)
    return g.move_axis(encoded, -1, axis_in(axis, classes.rank))


@lowers("TopK")
def top_k(g: OnnxLowering, x: Node, k: Node, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Node]:
    (count,) = g.sizes(k)
    g.require_valid(count, "k is negative")
    return ranked(g, x, axis_in(axis, x.rank), bool(largest), count)
