"""Sorting, searching, and picking elements by rank."""

import functools
import math
from typing import Any

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, axis_of, common_dtype, lowers
from tensorglass.frontends.shared.builder import at_least_1d
from tensorglass.frontends.shared.compaction import take
from tensorglass.frontends.shared.selection import ranked, ranked_from, take_along
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.searching import SearchSorted
from tensorglass.ir.sizes import Size, minimum
from tensorglass.ir.types import DType

# Up to this many quantiles, selecting each on its own is quicker than one sort.
MAX_SELECTED_QUANTILES = 3
# How each kind of quantile rounds its rank, to find the element that it starts from.
_RANK_ROUNDINGS = {"linear": "floor", "midpoint": "floor", "lower": "floor", "higher": "ceil", "nearest": "rint"}


def _as_results(g: Lowering, nodes: list[Node]) -> list[Node]:
    return [g.reshape(y, g.result.shape) for y in nodes]


@lowers("sort")
def sort(g: Lowering, x: Node, dim: int, descending: bool) -> list[Node]:
    return _as_results(g, ranked(g, x, dim, descending))


lowers("sort.stable")(lambda g, x, _, dim, descending: sort(g, x, dim, descending))


@lowers("topk")
def topk(g: Lowering, x: Node, count: Size, dim: int, largest: bool, *_: Any) -> list[Node]:
    return _as_results(g, ranked(g, x, dim, largest, count))


def _rows(g: Lowering, x: Node, dim: int | None) -> Node:
    """Make `dim` the last axis of `x`. With no `dim`, all of `x` is one row."""
    if dim is None:
        return g.reshape(x, (x.type.count,))
    return g.move_axis(at_least_1d(g, x), axis_of(x, dim), -1)


@lowers("kthvalue")
def kthvalue(g: Lowering, x: Node, rank: Size, dim: int, *_: Any) -> list[Node]:
    rows = _rows(g, x, dim)
    g.require(rows.shape[-1] - rank, "a dimension has fewer elements than are asked for")
    return _as_results(g, ranked_from(g, rows, g.scalar(rank - 1, DType.I64), 1))


def _number_count(g: Lowering, rows: Node) -> Node:
    """Count the elements of each row that are not NaN, and keep the row's axis."""
    if not rows.dtype.is_float:
        return g.scalar(rows.shape[-1], DType.I64)
    x = g.cast(rows, rows.dtype.arithmetic)
    return g.reduce("sum", g.cast(g.apply(pw.EQUAL, x, x), DType.I64), [rows.rank - 1])


def median(skips_nan: bool, g: Lowering, x: Node, dim: int | None = None, *_: Any) -> list[Node]:
    """Find the lower median along `dim`, and its position. A NaN is the result, unless `skips_nan`."""
    rows = _rows(g, x, dim)
    if rows.shape[-1] == 0:
        return [g.tensor(math.nan, x.dtype)]
    g.require(rows.shape[-1] - 1, "a median is taken of no elements")
    numbers = _number_count(g, rows)
    rank = g.apply(pw.SHIFT_RIGHT, g.apply(pw.SUBTRACT, numbers, 1), 1)
    if not skips_nan:
        # NaNs sort last and keep their order, so the first of them has the rank after the numbers.
        has_nan = g.apply(pw.LESS, numbers, g.scalar(rows.shape[-1], DType.I64))
        rank = g.apply(pw.Where(), has_nan, numbers, rank)
    return _as_results(g, ranked_from(g, rows, rank, 1)[: len(g.results)])


def quantile(skips_nan: bool, g: Lowering, x: Node, q: Any, dim: int | None, _: bool, interpolation: str) -> Node:
    """Find the quantiles `q` along `dim`. A NaN is the result, unless `skips_nan`."""
    rows = _rows(g, x, dim)
    length = rows.shape[-1]
    g.require(length - 1, "a quantile is taken of no elements")
    numbers = _number_count(g, rows)
    ranks = _quantile_ranks(g, at_least_1d(g, g.tensor(q, x.dtype)), numbers)
    if not skips_nan:  # NaNs sort last.
        has_nan = g.apply(pw.LESS, numbers, g.scalar(length, DType.I64))
        ranks = g.apply(pw.Where(), has_nan, g.scalar(length - 1, ranks.dtype), ranks)
    rounded = g.apply(pw.ROUNDINGS[_RANK_ROUNDINGS[interpolation]], ranks)
    first = g.cast(rounded, DType.I64)
    if interpolation in ("linear", "midpoint"):
        below, above = _neighbours(g, rows, [first, g.cast(g.apply(pw.ROUNDINGS["ceil"], ranks), DType.I64)])
        weight = g.apply(pw.SUBTRACT, ranks, rounded) if interpolation == "linear" else g.full((), 0.5, x.dtype)
        result = _interpolate(g, below, above, weight)
    else:
        (result,) = _neighbours(g, rows, [first])
    return g.reshape(g.move_axis(result, -1, 0), g.result.shape)


def _quantile_ranks(g: Lowering, q: Node, numbers: Node) -> Node:
    """Compute the fractional ranks of the quantiles `q` among so many `numbers`. One outside 0 to 1 fails the call."""
    is_valid = g.apply(pw.AND, g.apply(pw.GREATER_EQUAL, q, 0), g.apply(pw.LESS_EQUAL, q, 1))
    # An index out of range is what raises.
    checked = take(g, q, 0, g.apply(pw.Where(), is_valid, g.positions(q.shape, 0), g.scalar(q.shape[0], DType.I64)))
    last_rank = g.apply(pw.MAXIMUM, g.apply(pw.SUBTRACT, numbers, 1), 0)
    return g.apply(pw.MULTIPLY, checked, g.cast(last_rank, q.dtype))


def _neighbours(g: Lowering, rows: Node, ranks: list[Node]) -> list[Node]:
    """Find the elements of `rows[..., n]` that have each of `ranks[..., q]`, where each is at most 1 above the last."""
    *outer, length = rows.shape
    shape = ranks[0].shape
    if not isinstance(shape[-1], int) or shape[-1] > MAX_SELECTED_QUANTILES:
        in_order, _ = ranked(g, rows, -1, descending=False)
        return [take_along(g, in_order, -1, rank) for rank in ranks]
    count = minimum(len(ranks), length)
    columns = [g.reshape(rank, (*shape, 1)) for rank in ranks]
    first = g.apply(pw.MINIMUM, columns[0], g.scalar(length - count, DType.I64))
    selected, _ = ranked_from(g, g.reshape(rows, (*outer, 1, length)), first, count)
    return [g.reshape(take_along(g, selected, -1, g.apply(pw.SUBTRACT, rank, first)), shape) for rank in columns]


def _interpolate(g: Lowering, start: Node, end: Node, weight: Node) -> Node:
    """Interpolate linearly from the nearer end, as `torch.lerp` does."""
    is_near_start = g.apply(pw.LESS, weight, 0.5)
    step = g.apply(pw.Where(), is_near_start, weight, g.apply(pw.SUBTRACT, weight, 1))
    nearer = g.apply(pw.Where(), is_near_start, start, end)
    return g.apply(pw.ADD, nearer, g.apply(pw.MULTIPLY, step, g.apply(pw.SUBTRACT, end, start)))


for _prefix, _skips_nan in (("", False), ("nan", True)):
    lowers(f"{_prefix}median {_prefix}median.dim")(functools.partial(median, _skips_nan))
    lowers(f"{_prefix}quantile {_prefix}quantile.scalar")(functools.partial(quantile, _skips_nan))


@lowers("searchsorted.Tensor searchsorted.Scalar")
def search(g: Lowering, rows: Node, x: Any, _: bool, right: bool, side: Any = None, order: Node | None = None) -> Node:
    """Find where each element of `x` would be inserted in the sorted `rows`."""
    if rows.shape[-1] == 0:
        return g.full(g.result.shape, 0, DType.I64)
    dtype = common_dtype(rows, x)
    if order is not None:
        rows = take_along(g, rows, -1, order)
    sought = g.operand(x, dtype)
    if rows.rank > 1:
        sought = g.conform(sought, (*rows.shape[:-1], sought.shape[-1]))
    return g.add(SearchSorted(right or side == "right"), g.operand(rows, dtype), sought)


lowers("bucketize.Tensor bucketize.Scalar")(lambda g, x, edges, *settings: search(g, edges, x, *settings))
