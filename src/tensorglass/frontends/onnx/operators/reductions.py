"""Reductions and scans."""

import functools
import math
from collections.abc import Callable

from tensorglass.frontends.onnx.lowering import Lowering, Setting, axis_in, lowers
from tensorglass.frontends.shared.selection import first_extreme
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import Combine, Reduce, Scan, ViewOp
from tensorglass.ir.types import DType

Reducer = Callable[[Lowering, Node, list[int]], Node]


def _in_floats(reducer: Reducer) -> Reducer:
    return lambda g, x, axes: g.cast(reducer(g, x if x.dtype.is_float else g.cast(x, DType.F64), axes), x.dtype)


def log_of_sum(g: Lowering, terms: Node, axis: int) -> Node:
    """In a log-softmax the largest term is 1, and adding the others to it would round them away."""
    is_one = g.apply(pw.EQUAL, terms, 1)
    ones, rest = (
        g.reduce("sum", x, [axis]) for x in (g.cast(is_one, terms.dtype), g.apply(pw.Where(), is_one, 0, terms))
    )
    near_one = g.apply(pw.FUNCTIONS["log1p"], g.apply(pw.ADD, rest, g.apply(pw.SUBTRACT, ones, 1)))
    return g.apply(pw.Where(), g.apply(pw.GREATER, ones, 0), near_one, g.apply(pw.LOG, rest))


@lowers("Log", widened=True)
def log(g: Lowering, x: Node) -> Node:
    """A sum of powers under it is a log-softmax that was written out."""
    total = _uncast(x)
    in_order = not isinstance(total.op, ViewOp) or total.op.keeps_order(total.base.type)
    if in_order and total.base.op == Reduce("sum") and _uncast((terms := total.base.inputs[0]).base).op == pw.EXP:
        return g.cast(g.reshape(log_of_sum(g, terms, terms.rank - 1), x.shape), x.dtype)
    return g.apply(pw.LOG, x)


def _uncast(x: Node) -> Node:
    """What `x` was before it was rounded to 16 bits and widened again."""
    if isinstance(x.op, pw.Cast) and (half := x.inputs[0]).dtype.is_half and isinstance(half.op, pw.Cast):
        return half.inputs[0]
    return x


def _log_sum_exp(g: Lowering, x: Node, axes: list[int]) -> Node:
    """The schema's own body overflows."""
    peak = g.reduce("max", x, axes)
    peak = g.apply(pw.Where(), g.apply(pw.EQUAL, g.apply(pw.ABSOLUTE, peak), math.inf), 0, peak)
    total = g.reduce("sum", g.apply(pw.EXP, g.apply(pw.SUBTRACT, x, peak)), axes)
    return g.apply(pw.ADD, g.apply(pw.LOG, total), peak)


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": lambda g, x, axes: g.reduce("sum", x, axes),
    "ReduceProd": lambda g, x, axes: g.reduce("prod", x, axes),
    "ReduceMax": lambda g, x, axes: g.reduce("max", x, axes),
    "ReduceMin": lambda g, x, axes: g.reduce("min", x, axes),
    "ReduceL1": lambda g, x, axes: g.reduce("sum", g.apply(pw.ABSOLUTE, x), axes),
    "ReduceSumSquare": lambda g, x, axes: g.reduce("sum", g.apply(pw.MULTIPLY, x, x), axes),
    "ReduceL2": _in_floats(lambda g, x, axes: g.apply(pw.SQRT, g.reduce("sum", g.apply(pw.MULTIPLY, x, x), axes))),
    "ReduceLogSum": _in_floats(lambda g, x, axes: g.apply(pw.LOG, g.reduce("sum", x, axes))),
    "ReduceMean": _in_floats(lambda g, x, axes: g.mean(x, axes)),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
}


def reduce(
    reducer: Reducer,
    g: Lowering,
    x: Node,
    axes: Setting | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    chosen = g.axes(axes or [], x.rank) or ([] if noop_with_empty_axes else list(range(x.rank)))
    return _dropping(g, reducer(g, x, chosen), [] if keepdims else chosen)


def _dropping(g: Lowering, x: Node, axes: list[int]) -> Node:
    return g.reshape(x, tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes))


def _flipped(g: Lowering, x: Node, axis: int) -> Node:
    return g.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def position_of(
    combine: Combine, g: Lowering, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Node:
    axis = axis_in(axis, x.rank)
    g.demand(x.shape[axis] - 1, "the axis is empty")
    _, position = first_extreme(g, combine, _flipped(g, x, axis) if select_last_index else x, axis)
    if select_last_index:
        position = g.apply(pw.SUBTRACT, g.scalar(x.shape[axis] - 1, DType.I64), position)
    return _dropping(g, position, [] if keepdims else [axis])


def scan(combine: Combine, g: Lowering, x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    (along,) = g.axes(axis, x.rank)
    rows = g.move_axis(_flipped(g, x, along) if reverse else x, along, -1)
    if exclusive:
        rows = g.slice(g.pad(rows, -1, 1, 0, pw.neutral(combine, x.dtype)), -1, 0, rows.shape[-1])
    result = g.move_axis(g.add(Scan(combine), rows), -1, along)
    return _flipped(g, result, along) if reverse else result


for _name, _reducer in _REDUCERS.items():
    lowers(_name, widened=True)(functools.partial(reduce, _reducer))
lowers("ArgMax", widened=True)(functools.partial(position_of, "max"))
lowers("ArgMin", widened=True)(functools.partial(position_of, "min"))
lowers("CumSum", widened=True)(functools.partial(scan, "sum"))
lowers("CumProd", widened=True)(functools.partial(scan, "prod"))
