"""Reads and writes at positions that tensors give, and writes to slices."""

import functools
from dataclasses import replace
from typing import Any

from tensorglass.frontends.pytorch.lowerings.compaction import expand_mask, is_mask
from tensorglass.frontends.pytorch.lowerings.registry import Lowering, axis_of, lowers
from tensorglass.frontends.pytorch.lowerings.shapes import diagonal_index, select_index, slice_index
from tensorglass.frontends.shared.builder import Unsupported, at_least_1d
from tensorglass.frontends.shared.compaction import take
from tensorglass.frontends.shared.selection import Selection, advanced, along_axis
from tensorglass.ir import pointwise as pw
from tensorglass.ir.bags import BagMode, EmbeddingBag
from tensorglass.ir.control import is_late
from tensorglass.ir.graph import Alias, Node
from tensorglass.ir.indexing import Index, compose, identity, unflatten
from tensorglass.ir.operators import Full, Gather, ReductionKind, Scan, Scatter, ViewOp
from tensorglass.ir.sizes import Size, at_least, axes_in, maximum, product
from tensorglass.ir.types import DType

# By the names that PyTorch's scatters use. A mean is a sum that is divided afterwards.
_REDUCTIONS: dict[str, ReductionKind] = {
    "sum": "sum",
    "add": "sum",
    "mean": "sum",
    "prod": "prod",
    "multiply": "prod",
    "amax": "max",
    "amin": "min",
}
# By the number that PyTorch's `mode` has.
_BAG_MODES: tuple[BagMode, ...] = ("sum", "mean", "max")


def _gather(g: Lowering, table: Node, selection: Selection, wraps: bool) -> Node:
    """Read the selected elements of `table`. If `wraps`, negative indices count from the end."""
    _, index, lookups, indices = selection
    return g.reshape(g.add(Gather(index, lookups, wraps), table, *indices), g.result.shape)


def _scatter(
    g: Lowering, table: Node, values: Node, selection: Selection, wraps: bool, combine: ReductionKind | None
) -> Node:
    """Write `values` to the selected elements of a copy of `table`, or merge them in with `combine`.

    If `wraps`, negative indices count from the end.
    """
    shape, index, lookups, indices = selection
    if 0 in shape:
        return g.reshape(table, g.result.shape)
    dtype = table.dtype.arithmetic if combine else table.dtype
    values = g.broadcast(g.cast(g.cast(values, table.dtype), dtype), shape)
    result = g.add(Scatter(index, lookups, wraps, combine), g.cast(table, dtype), values, *indices)
    return g.reshape(result, g.result.shape)


def _scatter_reduce(
    g: Lowering, table: Node, values: Node, selection: Selection, reduction: str, include_self: bool
) -> Node:
    """Reduce `values` into the selected elements of `table`, whose old values take part only if `include_self`."""

    def scatter_into(target: Node, updates: Node | float, combine: ReductionKind | None) -> Node:
        result = _scatter(g, target, g.tensor(updates, target.dtype), selection, wraps=False, combine=combine)
        return g.reshape(result, table.shape)

    combine = _REDUCTIONS[reduction]
    initial = table if include_self else scatter_into(table, pw.reduction_identity(combine, table.dtype), None)
    total = scatter_into(initial, values, combine)
    if reduction == "mean":
        initial_counts = g.full(table.shape, include_self, DType.I64)
        counts = g.apply(pw.MAXIMUM, scatter_into(initial_counts, 1, "sum"), 1)
        divide = pw.DIVIDE if total.dtype.is_float else pw.FLOOR_DIVIDE
        total = g.apply(divide, total, g.cast(counts, total.dtype))
    return g.reshape(total, g.result.shape)


def _select_slices(g: Lowering, table: Node, dim: int, indices: Node) -> Selection:
    """Select whole slices of `table` along `dim`, as `table[:, :, indices]` does for a `dim` of 2."""
    leading_axes: list[Node | None] = [None] * axis_of(table, dim)
    return advanced(g, table, [*leading_axes, indices])


@lowers("embedding")
def embedding(g: Lowering, table: Node, indices: Node, *_: Any) -> Node:
    return _gather(g, table, advanced(g, table, [indices]), wraps=False)


@lowers("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    g: Lowering,
    table: Node,
    indices: Node,
    offsets: Node,
    _: bool,
    mode: int,
    __: bool,
    weights: Node | None,
    include_last_offset: bool,
    padding: int | None = None,
) -> list[Node | None]:
    """Look up rows of `table`, and reduce each bag of them. The other results, for gradients, are not computed."""
    bounds = g.cast(offsets, DType.I64)
    if not include_last_offset:
        bounds = g.concat([bounds, g.reshape(g.scalar(indices.shape[0], DType.I64), (1,))], 0)
    op = EmbeddingBag(_BAG_MODES[mode], None if padding is None or padding < 0 else padding)
    factors = [] if weights is None else [g.conform(g.operand(weights), indices.shape)]
    return [g.add(op, table, g.cast(indices, DType.I64), bounds, *factors), None, None, None]


@lowers("embedding_bag.padding_idx")
def embedding_bag_with_padding(g: Lowering, table: Node, *arguments: Any) -> list[Node | None]:
    """Lower the one overload of `embedding_bag` that counts a negative padding index from the end."""
    *settings, padding = arguments
    if padding is not None and padding < 0:
        padding += table.shape[0]
    if not isinstance(padding, int | None):
        raise Unsupported("its padding index depends on a dynamic size")
    settings.append(padding)
    return embedding_bag(g, table, *settings)


@lowers("index.Tensor _unsafe_index.Tensor")
def index(g: Lowering, table: Node, indices: list[Node | None]) -> Node:
    return _gather(g, table, advanced(g, table, indices), wraps=True)


@lowers("index_select")
def index_select(g: Lowering, table: Node, dim: int, indices: Node) -> Node:
    table = at_least_1d(g, table)
    return _gather(g, table, _select_slices(g, table, dim, indices), wraps=False)


@lowers("gather")
def gather(g: Lowering, table: Node, dim: int, indices: Node, *_: Any) -> Node:
    table = at_least_1d(g, table)
    return _gather(g, table, along_axis(g, table, dim, indices), wraps=False)


@lowers("index_put _unsafe_index_put")
def index_put(g: Lowering, table: Node, indices: list[Node | None], values: Node, accumulates: bool) -> Node:
    """Lower `table[indices] = values`, or `+=` if it `accumulates`.

    One mask with the same values for every element that it picks becomes a `where`. Anything else is a scatter.
    """
    (axis, first), *others = [(axis, x) for axis, x in enumerate(indices) if x is not None]
    if not others and is_mask(first):
        trailing_rank = table.rank - axis - first.rank
        leading_rank = max(0, values.rank - trailing_rank)
        if all(extent == 1 for extent in values.shape[:leading_rank]):
            values = g.operand(g.reshape(values, values.shape[leading_rank:]))
            if accumulates:
                values = g.apply(pw.ADD, g.operand(table), values)
            mask = g.reshape(g.cast(first, DType.BOOL), first.shape + (1,) * trailing_rank)
            return g.apply(pw.Where(), mask, values, g.operand(table))
    has_mask = any(map(is_mask, indices))
    selection = advanced(g, table, expand_mask(g, table, indices) if has_mask else indices)
    selected_shape = selection[0]
    extra_rank = max(0, values.rank - len(selected_shape))
    values = g.reshape(values, values.shape[extra_rank:])
    if has_mask:
        values = g.broadcast(g.stretch(values, selected_shape, is_late), selected_shape)
    return _scatter(g, table, values, selection, wraps=True, combine="sum" if accumulates else None)


@lowers("masked_scatter")
def masked_scatter(g: Lowering, x: Node, mask: Node, source: Node) -> Node:
    """Replace the elements of `x` where `mask` is true by successive elements of `source`.

    Where the mask is broadcast over the last axes, as when image features replace tokens, whole rows are moved.
    """
    shape = g.result.shape
    mask = g.broadcast(mask, shape)
    varying = axes_in(*Alias.of(mask).view.index)
    rank = max((n + 1 for n, position in enumerate(identity(shape)) if axes_in(position) & varying), default=0)
    height = product(shape[:rank])
    width = product(shape[rank:])
    picked = g.reshape(g.view(mask, shape[:rank], (*identity(shape[:rank]), *[0] * (len(shape) - rank))), (height,))
    counts = g.add(Scan("sum"), g.cast(picked, DType.I64))

    available = source.type.count // maximum(width, 1)
    row, column = identity((available, width))
    rows = g.view(source, (available, width), unflatten(row * width + column, source.shape))
    # A source that is too short gives an index out of range. The rows that aren't picked must still have one to read.
    if at_least(available, 1):
        numbers = g.apply(pw.MAXIMUM, g.apply(pw.SUBTRACT, counts, 1), 0)
    else:
        rows = g.pad(rows, 0, 1, 0)
        numbers = counts
    return g.apply(pw.Where(), mask, g.reshape(take(g, rows, 0, numbers), shape), g.broadcast(x, shape))


def _slice_operands(g: Lowering, table: Node, dim: int, indices: Node, values: Node) -> tuple[Node, Node, Selection]:
    """Prepare the table, the values and the selection for a scatter that writes whole slices along `dim`."""
    table = at_least_1d(g, table)
    selection = _select_slices(g, table, dim, at_least_1d(g, indices))
    selected_shape = selection[0]
    return table, g.reshape(values, selected_shape), selection


@lowers("index_copy")
def index_copy(g: Lowering, *arguments: Any) -> Node:
    return _scatter(g, *_slice_operands(g, *arguments), wraps=False, combine=None)


@lowers("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(g: Lowering, table: Node, dim: int, indices: Node, value: Any) -> Node:
    table = at_least_1d(g, table)
    selection = _select_slices(g, table, dim, indices)
    return _scatter(g, table, g.tensor(value, table.dtype), selection, wraps=True, combine=None)


@lowers("one_hot")
def one_hot(g: Lowering, classes: Node, count: Any) -> Node:
    numbers = g.positions(g.result.shape[-1:], 0)
    _, index, lookups, indices = advanced(g, numbers, [g.reshape(classes, (*classes.shape, 1))])
    # The gather gives each class back unchanged, but raises for one that is out of range.
    checked = g.add(Gather(index, lookups, wraps=False), numbers, *indices)
    return g.apply(pw.EQUAL, checked, numbers)


@lowers("index_add")
def index_add(g: Lowering, table: Node, dim: int, indices: Node, values: Node, alpha: Any) -> Node:
    if alpha != 1:
        values = g.apply(pw.MULTIPLY, g.operand(values), g.operand(alpha))
    return _scatter(g, *_slice_operands(g, table, dim, indices, values), wraps=False, combine="sum")


@lowers("index_reduce")
def index_reduce(
    g: Lowering, table: Node, dim: int, indices: Node, values: Node, reduction: str, include_self: bool
) -> Node:
    return _scatter_reduce(g, *_slice_operands(g, table, dim, indices, values), reduction, include_self)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def scatter(
    g: Lowering,
    table: Node,
    dim: int,
    indices: Node,
    values: Any,
    reduction: str | None = None,
    include_self: bool = True,
) -> Node:
    """Write or reduce `values` into `table`, at the positions along `dim` that `indices` gives for each element."""
    if 0 in indices.shape:
        return table
    table = at_least_1d(g, table)
    selection = along_axis(g, table, dim, indices)
    values = g.tensor(values, table.dtype)
    if values.rank:  # They may be larger than the indices, and then the excess is ignored.
        selected_shape = selection[0]
        values = g.view(values, selected_shape, identity(selected_shape))
    if reduction is None:
        return _scatter(g, table, values, selection, wraps=False, combine=None)
    return _scatter_reduce(g, table, values, selection, reduction, include_self)


lowers("scatter_add")(functools.partial(scatter, reduction="sum"))


def _is_view(g: Lowering, x: Node, table: Node, index: Index) -> bool:
    """Tell whether `x` is the view of `table` at `index`."""
    view = g.view(table, x.shape, index)
    return x is view or (isinstance(x.op, ViewOp | Full) and (x.op, x.inputs) == (view.op, view.inputs))


def _write_view(g: Lowering, table: Node, values: Node, index: Index) -> Node:
    """Write `values` into a copy of `table`, at the positions that `index` maps their elements to.

    A write such as `x[b, t] = y` is traced as a write to `x[b]`, and then of all that to `x`. The two become one.
    """
    if _is_view(g, values, table, index):  # `x[i] += y` ends by assigning `x[i]` to itself.
        return table
    if isinstance(inner := values.op, Scatter) and _is_view(g, values.inputs[0], table, index):
        merged = replace(inner, index=compose(index, values.shape, inner.index))
        return g.add(merged, table, *values.inputs[1:])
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
