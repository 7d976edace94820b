"""Reductions and scans."""

import functools
from collections.abc import Sequence
from typing import Any

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, axis_of, lowers
from tensorglass.frontends.shared.builder import at_least_1d
from tensorglass.frontends.shared.selection import first_extreme
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import Combine, Scan
from tensorglass.ir.sizes import product
from tensorglass.ir.types import DType

Dims = int | Sequence[int] | None


def _axes(x: Node, dims: Dims) -> list[int]:
    """No dimensions mean all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [axis_of(x, dim) for dim in listed] if x.rank else []


def reduce(combine: Combine, g: Lowering, x: Node, dims: Dims = None, *_: Any) -> Node:
    return g.reshape(g.reduce(combine, g.operand(x), _axes(x, dims)), g.result.shape)


def reduce_all(combine: Combine, g: Lowering, x: Node, *_: Any) -> Node:
    return reduce(combine, g, x)


def test(combine: Combine, g: Lowering, x: Node, dims: Dims = None, *_: Any) -> Node:
    """`any` and `all`. Unlike the others, they take an empty list of dimensions to mean none."""
    axes = [] if isinstance(dims, Sequence) and not dims else _axes(x, dims)
    return g.reshape(g.reduce(combine, g.cast(x, DType.BOOL), axes), g.result.shape)


@lowers("mean.dim")
def mean(g: Lowering, x: Node, dims: Dims = None, *_: Any) -> Node:
    return g.reshape(g.mean(g.operand(x), _axes(x, dims)), g.result.shape)


lowers("mean")(lambda g, x, *_: mean(g, x))


def _moments(g: Lowering, x: Node, dims: Dims, correction: Any) -> list[Node]:
    axes = _axes(x, dims)
    average = g.mean(x, axes)
    centred = g.apply(pw.SUBTRACT, x, average)
    count = g.scalar(product(x.shape[axis] for axis in axes), x.dtype)
    freedom = g.apply(pw.RELU, g.apply(pw.SUBTRACT, count, g.tensor(1 if correction is None else correction, x.dtype)))
    spread = g.apply(pw.DIVIDE, g.reduce("sum", g.apply(pw.MULTIPLY, centred, centred), axes), freedom)
    return [g.reshape(result, g.result.shape) for result in (spread, average)]


@lowers("var.correction var_mean.correction")
def variance(g: Lowering, x: Node, dims: Dims, correction: Any, *_: Any) -> list[Node]:
    return _moments(g, g.operand(x), dims, correction)[: len(g.results)]


@lowers("std.correction std_mean.correction")
def deviation(g: Lowering, x: Node, dims: Dims, correction: Any, *_: Any) -> list[Node]:
    """In float64, since the squares of a spread that float32 holds may overflow it or vanish."""
    squared, average = _moments(g, g.cast(x, DType.F64), dims, correction)
    return [g.apply(pw.SQRT, squared), average][: len(g.results)]


def extreme(combine: Combine, g: Lowering, x: Node, dim: int | None, *_: Any) -> list[Node]:
    x = g.operand(x, x.dtype)
    x, axis = (g.reshape(x, (x.type.count,)), 0) if dim is None or not x.rank else (x, axis_of(x, dim))
    return [g.reshape(result, g.result.shape) for result in first_extreme(g, combine, x, axis)]


def position_of_extreme(combine: Combine, g: Lowering, *arguments: Any) -> Node:
    return extreme(combine, g, *arguments)[1]


def scan(combine: Combine, g: Lowering, x: Node, dim: int, *_: Any) -> Node:
    return _running(g, combine, g.operand(x), dim)


def _running(g: Lowering, combine: Combine, x: Node, dim: int) -> Node:
    rows = g.move_axis(at_least_1d(g, x), dim, -1)
    return g.reshape(g.move_axis(g.add(Scan(combine), rows), -1, dim), x.shape)


def running_extreme(combine: Combine, g: Lowering, x: Node, dim: int) -> list[Node]:
    """The extreme so far, and its last position."""
    best = scan(combine, g, x, dim)
    x = g.operand(x)
    wins = g.apply(pw.OR, g.apply(pw.EQUAL, x, best), g.apply(pw.NOT_EQUAL, x, x))
    places = g.positions(x.shape, axis_of(x, dim)) if x.rank else g.full((), 0, DType.I64)
    return [best, _running(g, "max", g.apply(pw.Where(), wins, places, 0), dim)]


_FAMILIES: dict[Any, dict[Combine, str]] = {
    reduce: {"sum": "sum.dim_IntList", "prod": "prod.dim_int", "max": "amax", "min": "amin"},
    reduce_all: {"sum": "sum", "prod": "prod", "max": "max", "min": "min"},
    test: {"max": "any any.dim any.dims", "min": "all all.dim all.dims"},
    extreme: {"max": "max.dim", "min": "min.dim"},
    position_of_extreme: {"max": "argmax", "min": "argmin"},
    scan: {"sum": "cumsum", "prod": "cumprod"},
    running_extreme: {"max": "cummax", "min": "cummin"},
}
for _function, _members in _FAMILIES.items():
    for _combine, _names in _members.items():
        lowers(_names)(functools.partial(_function, _combine))
