"""Lowers ONNX's reductions and scans, and Log, which may end a log-softmax."""

import functools
import math
from collections.abc import Callable

from tensorglass.frontends.onnx.lowering import AttributeOrInput, OnnxLowering, axis_in
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.shared.selection import first_extreme
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import Reduce, ReductionKind, Scan, ViewOp
from tensorglass.ir.sizes import maximum, product
from tensorglass.ir.types import DType

Reducer = Callable[[OnnxLowering, Node, list[int]], Node]


def _in_floats(reducer: Reducer) -> Reducer:
    """Wrap `reducer` so that it computes on integers in float64, and converts the result back."""
    return lambda g, x, axes: g.cast(reducer(g, x if x.dtype.is_float else g.cast(x, DType.F64), axes), x.dtype)


def log_of_sum(g: OnnxLowering, terms: Node, axis: int) -> Node:
    """Compute the log of the sum of `terms` along `axis`, accurately even where that sum is close to 1.

    In a log-softmax the largest term is 1, and adding the others to it would round them away.
    """
    is_one = g.apply(pw.EQUAL, terms, 1)
    only_ones = g.cast(is_one, terms.dtype)
    without_ones = g.apply(pw.Where(), is_one, 0, terms)
    ones = g.reduce("sum", only_ones, [axis])
    rest = g.reduce("sum", without_ones, [axis])
    near_one = g.apply(pw.FUNCTIONS["log1p"], g.apply(pw.ADD, rest, g.apply(pw.SUBTRACT, ones, 1)))
    return g.apply(pw.Where(), g.apply(pw.GREATER, ones, 0), near_one, g.apply(pw.LOG, rest))


@lowers("Log", widened=True)
def log(g: OnnxLowering, x: Node) -> Node:
    """Lower Log. The log of a sum of exponentials is a decomposed log-softmax, and goes through `log_of_sum`."""
    total = _uncast(x)
    in_order = not isinstance(total.op, ViewOp) or total.op.keeps_order(total.base.type)
    if in_order and total.base.op == Reduce("sum"):
        terms = total.base.inputs[0]
        if _uncast(terms.base).op == pw.EXP:
            return g.cast(g.reshape(log_of_sum(g, terms, terms.rank - 1), x.shape), x.dtype)
    return g.apply(pw.LOG, x)


def _uncast(x: Node) -> Node:
    """Find what `x` was before it was rounded to 16 bits and widened again, if it was."""
    if isinstance(x.op, pw.Cast):
        half = x.inputs[0]
        if half.dtype.is_half and isinstance(half.op, pw.Cast):
            return half.inputs[0]
    return x


def _log_sum_exp(g: OnnxLowering, x: Node, axes: list[int]) -> Node:
    """Compute `log(sum(exp(x)))` with the maximum subtracted first, since the schema's own body overflows."""
    largest = _extreme("max", g, x, axes)
    largest = g.apply(pw.Where(), g.apply(pw.EQUAL, g.apply(pw.ABSOLUTE, largest), math.inf), 0, largest)
    total = g.reduce("sum", g.apply(pw.EXP, g.apply(pw.SUBTRACT, x, largest)), axes)
    return g.apply(pw.ADD, g.apply(pw.LOG, total), largest)


def _extreme(combine: ReductionKind, g: OnnxLowering, x: Node, axes: list[int]) -> Node:
    """Take a maximum or a minimum. Its kernel needs an element, so an axis that may be empty gets the identity."""
    for axis in axes:
        if g.varies(x.shape[axis]):
            x = g.pad(x, axis, 0, 1, pw.reduction_identity(combine, x.dtype))
    return g.reduce(combine, x, axes)


def _mean(g: OnnxLowering, x: Node, axes: list[int]) -> Node:
    """Take a mean. ONNX leaves that of no elements open, and exporters rely on ONNX Runtime's, which is 0."""
    count = maximum(product(x.shape[axis] for axis in axes), 1)
    return g.apply(pw.DIVIDE, g.reduce("sum", x, axes), g.scalar(count, x.dtype))


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": lambda g, x, axes: g.reduce("sum", x, axes),
    "ReduceProd": lambda g, x, axes: g.reduce("prod", x, axes),
    "ReduceMax": functools.partial(_extreme, "max"),
    "ReduceMin": functools.partial(_extreme, "min"),
    "ReduceL1": lambda g, x, axes: g.reduce("sum", g.apply(pw.ABSOLUTE, x), axes),
    "ReduceSumSquare": lambda g, x, axes: g.reduce("sum", g.apply(pw.MULTIPLY, x, x), axes),
    "ReduceL2": _in_floats(lambda g, x, axes: g.apply(pw.SQRT, g.reduce("sum", g.apply(pw.MULTIPLY, x, x), axes))),
    "ReduceLogSum": _in_floats(lambda g, x, axes: g.apply(pw.LOG, g.reduce("sum", x, axes))),
    "ReduceMean": _in_floats(_mean),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
}


def reduce(
    reducer: Reducer,
    g: OnnxLowering,
    x: Node,
    axes: AttributeOrInput | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    """Apply `reducer` over `axes`. No axes mean all of them, unless `noop_with_empty_axes` is set."""
    chosen = g.axes(axes or [], x.rank)
    if not chosen and not noop_with_empty_axes:
        chosen = list(range(x.rank))
    return _drop_axes(g, reducer(g, x, chosen), [] if keepdims else chosen)


def _drop_axes(g: OnnxLowering, x: Node, axes: list[int]) -> Node:
    return g.reshape(x, tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes))


def _flip(g: OnnxLowering, x: Node, axis: int) -> Node:
    return g.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def arg_extreme(
    combine: ReductionKind, g: OnnxLowering, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Node:
    """Lower ArgMax or ArgMin, which give the first position of the extreme or, if asked, the last."""
    axis = axis_in(axis, x.rank)
    g.require_valid(x.shape[axis] - 1, "the axis is empty")
    _, position = first_extreme(g, combine, _flip(g, x, axis) if select_last_index else x, axis)
    if select_last_index:
        position = g.apply(pw.SUBTRACT, g.scalar(x.shape[axis] - 1, DType.I64), position)
    return _drop_axes(g, position, [] if keepdims else [axis])


def scan(combine: ReductionKind, g: OnnxLowering, x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    """Lower CumSum or CumProd. An `exclusive` scan leaves each element out of its own result."""
    (along,) = g.axes(axis, x.rank)
    rows = g.move_axis(_flip(g, x, along) if reverse else x, along, -1)
    if exclusive:
        padded = g.pad(rows, -1, 1, 0, pw.reduction_identity(combine, x.dtype))
        rows = g.slice(padded, -1, 0, rows.shape[-1])
    result = g.move_axis(g.add(Scan(combine), rows), -1, along)
    return _flip(g, result, along) if reverse else result


for _name, _reducer in _REDUCERS.items():
    lowers(_name, widened=True)(functools.partial(reduce, _reducer))
lowers("ArgMax", widened=True)(functools.partial(arg_extreme, "max"))
lowers("ArgMin", widened=True)(functools.partial(arg_extreme, "min"))
lowers("CumSum", widened=True)(functools.partial(scan, "sum"))
lowers("CumProd", widened=True)(functools.partial(scan, "prod"))
