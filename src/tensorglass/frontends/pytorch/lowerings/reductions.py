"""Reductions and scans."""

import functools
from collections.abc import Sequence
from typing import Any

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, axis_of, lowers
from tensorglass.frontends.shared.builder import at_least_1d
from tensorglass.frontends.shared.selection import first_extreme
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import ReductionKind, Scan, ScanKind
from tensorglass.ir.sizes import product
from tensorglass.ir.types import DType

Dims = int | Sequence[int] | None


def _axes(x: Node, dims: Dims) -> list[int]:
    """List the axes of `x` to reduce. None or an empty list means all of them."""
    if not x.rank:
        return []
    if isinstance(dims, int):
        dims = [dims]
    return [axis_of(x, dim) for dim in dims or range(x.rank)]


def reduce(combine: ReductionKind, g: Lowering, x: Node, dims: Dims = None, *_: Any) -> Node:
    return g.reshape(g.reduce(combine, g.operand(x), _axes(x, dims)), g.result.shape)


def reduce_all(combine: ReductionKind, g: Lowering, x: Node, *_: Any) -> Node:
    return reduce(combine, g, x)


def logical_reduce(combine: ReductionKind, g: Lowering, x: Node, dims: Dims = None, *_: Any) -> Node:
    """Lower `any` or `all`. Unlike other reductions, they take an empty list of dimensions to mean none."""
    axes = [] if isinstance(dims, Sequence) and not dims else _axes(x, dims)
    return g.reshape(g.reduce(combine, g.cast(x, DType.BOOL), axes), g.result.shape)


@lowers("mean.dim")
def mean(g: Lowering, x: Node, dims: Dims = None, *_: Any) -> Node:
    return g.reshape(g.mean(g.operand(x), _axes(x, dims)), g.result.shape)


lowers("mean")(lambda g, x, *_: mean(g, x))


def _moments(g: Lowering, x: Node, dims: Dims, correction: Any) -> list[Node]:
    """Compute the variance and the mean in two passes. The variance's divisor is the count less `correction`."""
    axes = _axes(x, dims)
    average = g.mean(x, axes)
    centred = g.apply(pw.SUBTRACT, x, average)
    count = g.scalar(product(x.shape[axis] for axis in axes), x.dtype)
    correction = g.tensor(1 if correction is None else correction, x.dtype)
    degrees_of_freedom = g.apply(pw.RELU, g.apply(pw.SUBTRACT, count, correction))
    sum_of_squares = g.reduce("sum", g.apply(pw.MULTIPLY, centred, centred), axes)
    mean_square = g.apply(pw.DIVIDE, sum_of_squares, degrees_of_freedom)
    return [g.reshape(result, g.result.shape) for result in (mean_square, average)]


@lowers("var.correction var_mean.correction")
def variance(g: Lowering, x: Node, dims: Dims, correction: Any, *_: Any) -> list[Node]:
    """Compute the variance, and for `var_mean` the mean too."""
    return _moments(g, g.operand(x), dims, correction)[: len(g.results)]


@lowers("std.correction std_mean.correction")
def standard_deviation(g: Lowering, x: Node, dims: Dims, correction: Any, *_: Any) -> list[Node]:
    """Compute the standard deviation, and for `std_mean` the mean too.

    This uses float64, since the squares of a deviation that float32 holds may overflow or underflow it.
    """
    squared, average = _moments(g, g.cast(x, DType.F64), dims, correction)
    return [g.apply(pw.SQRT, squared), average][: len(g.results)]


def extreme(combine: ReductionKind, g: Lowering, x: Node, dim: int | None, *_: Any) -> list[Node]:
    """Find the maximum or minimum along `dim`, or of all the elements if that is None, and its first position."""
    x = g.operand(x, x.dtype)
    if dim is None or not x.rank:
        x = g.reshape(x, (x.type.count,))
        axis = 0
    else:
        axis = axis_of(x, dim)
    return [g.reshape(result, g.result.shape) for result in first_extreme(g, combine, x, axis)]


def position_of_extreme(combine: ReductionKind, g: Lowering, *arguments: Any) -> Node:
    return extreme(combine, g, *arguments)[1]


def scan(combine: ScanKind, g: Lowering, x: Node, dim: int, *_: Any) -> Node:
    return _scan_along(g, combine, g.operand(x), dim)


def _scan_along(g: Lowering, combine: ScanKind, x: Node, dim: int) -> Node:
    """Add a cumulative reduction along `dim`. `Scan` works on the last axis, so `dim` is moved there and back."""
    rows = g.move_axis(at_least_1d(g, x), dim, -1)
    return g.reshape(g.move_axis(g.add(Scan(combine), rows), -1, dim), x.shape)


def running_extreme(combine: ReductionKind, g: Lowering, x: Node, dim: int) -> list[Node]:
    """Lower `cummax` or `cummin`: the extreme so far along `dim`, and the last position at which it occurred."""
    best = scan(combine, g, x, dim)
    x = g.operand(x)
    is_best = g.apply(pw.EQUAL, x, best)
    is_nan = g.apply(pw.NOT_EQUAL, x, x)
    wins = g.apply(pw.OR, is_best, is_nan)
    positions = g.positions(x.shape, axis_of(x, dim)) if x.rank else g.full((), 0, DType.I64)
    winning_positions = g.apply(pw.Where(), wins, positions, 0)
    return [best, _scan_along(g, "max", winning_positions, dim)]


# For each lowering, the operators that it serves with each way of combining elements.
_FAMILIES: dict[Any, dict[ScanKind, str]] = {
    reduce: {"sum": "sum.dim_IntList", "prod": "prod.dim_int", "max": "amax", "min": "amin"},
    reduce_all: {"sum": "sum", "prod": "prod", "max": "max", "min": "min"},
    logical_reduce: {"max": "any any.dim any.dims", "min": "all all.dim all.dims"},
    extreme: {"max": "max.dim", "min": "min.dim"},
    position_of_extreme: {"max": "argmax", "min": "argmin"},
    scan: {"sum": "cumsum", "prod": "cumprod", "logsumexp": "logcumsumexp _logcumsumexp"},
    running_extreme: {"max": "cummax", "min": "cummin"},
}
for _function, _members in _FAMILIES.items():
    for _combine, _names in _members.items():
        lowers(_names)(functools.partial(_function, _combine))
