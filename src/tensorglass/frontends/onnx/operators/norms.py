"""Softmax and the norms."""

import functools
import math
from collections.abc import Callable, Sequence

from tensorglass.frontends.onnx.lowering import Lowering, axis_in, lowers
from tensorglass.frontends.onnx.operators.reductions import log_of_sum
from tensorglass.frontends.onnx.tensors import our_dtype
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.norms import normalize_groups, normalized, softmax_along, with_statistics
from tensorglass.frontends.shared.selection import first_extreme
from tensorglass.frontends.shared.windows import over_window, read_padded
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, identity
from tensorglass.ir.operators import LayerNorm, RmsNorm
from tensorglass.ir.sizes import product
from tensorglass.ir.types import DType


def _along(function: Callable[[Lowering, Node, int], Node], g: Lowering, x: Node, *, axis: int | None = None) -> Node:
    """Before opset 13 the axis meant itself and all that follow."""
    axis = axis_in((-1 if g.opset >= 13 else 1) if axis is None else axis, x.rank)
    rows = x if g.opset >= 13 else g.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return g.reshape(function(g, rows, axis), x.shape)


def _log_softmax(g: Lowering, x: Node, axis: int) -> Node:
    shifted = g.apply(pw.SUBTRACT, x, g.reduce("max", x, [axis]))
    return g.apply(pw.SUBTRACT, shifted, log_of_sum(g, g.apply(pw.EXP, shifted), axis))


def _hardmax(g: Lowering, x: Node, axis: int) -> Node:
    return g.cast(g.apply(pw.EQUAL, g.positions(x.shape, axis), first_extreme(g, "max", x, axis)[1]), x.dtype)


def _softmax(g: Lowering, x: Node, axis: int) -> Node:
    if x.dtype is not DType.F16:
        return g.cast(softmax_along(g, g.cast(x, x.dtype.arithmetic), axis), x.dtype)

    def rounded(y: Node) -> Node:
        """ONNX defines it by four operators in the input's type, and its tests hold float16 to their roundings."""
        return g.cast(g.cast(y, DType.F16), DType.F32)

    x = rounded(x)
    powers = rounded(g.apply(pw.EXP, rounded(g.apply(pw.SUBTRACT, x, g.reduce("max", x, [axis])))))
    total = g.reduce("sum", powers, [axis])
    total = g.apply(pw.Where(), g.apply(pw.LESS, rounded(total), math.inf), rounded(total), total)
    return g.cast(g.apply(pw.DIVIDE, powers, total), DType.F16)


lowers("Softmax")(functools.partial(_along, _softmax))
for _name, _function in (("LogSoftmax", _log_softmax), ("Hardmax", _hardmax)):
    lowers(_name, widened=True)(functools.partial(_along, _function))


@lowers("LayerNormalization")
def layer_norm(
    g: Lowering,
    x: Node,
    gain: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    wide, axes = g.cast(x, x.dtype.arithmetic), range(axis_in(axis, x.rank), x.rank)
    results = [g.cast(normalized(g, LayerNorm(epsilon), wide, len(axes), gain, bias), x.dtype)]
    if g.outputs > 1:
        centred = g.apply(pw.SUBTRACT, wide, mean := g.mean(wide, axes))
        scale = g.apply(pw.RSQRT, g.apply(pw.ADD, g.mean(g.apply(pw.MULTIPLY, centred, centred), axes), epsilon))
        results += [g.cast(statistic, our_dtype(stash_type)) for statistic in (mean, scale)]
    return results


@lowers("RMSNormalization")
def rms_norm(g: Lowering, x: Node, gain: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Node:
    axes = x.rank - axis_in(axis, x.rank)
    return g.cast(normalized(g, RmsNorm(epsilon), g.cast(x, x.dtype.arithmetic), axes, gain), gain.dtype)


@lowers("BatchNormalization", widened=True)
def batch_norm(
    g: Lowering,
    x: Node,
    gain: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Node:
    if training_mode or g.outputs > 1:
        raise Unsupported("it is in training mode")
    return with_statistics(g, x, gain, bias, mean, variance, g.full((), epsilon, x.dtype))


@lowers("InstanceNormalization", widened=True)
def instance_norm(g: Lowering, x: Node, gain: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    return normalize_groups(g, x, x.shape[1], gain, bias, g.full((), epsilon, x.dtype))


@lowers("GroupNormalization", widened=True)
def group_norm(
    g: Lowering, x: Node, gain: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    each = x.shape[1] // num_groups
    if g.opset < 21:  # There was one value for each group.
        gain, bias = (g.view(y, x.shape[1:2], (identity(x.shape[1:2])[0] // each,)) for y in (gain, bias))
    return normalize_groups(g, x, num_groups, gain, bias, g.full((), epsilon, x.dtype))


@lowers("MeanVarianceNormalization", widened=True)
def standardize(g: Lowering, x: Node, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Node:
    centred = g.apply(pw.SUBTRACT, x, g.mean(x, chosen := g.axes(axes or range(x.rank), x.rank)))
    deviation = g.apply(pw.SQRT, g.mean(g.apply(pw.MULTIPLY, centred, centred), chosen))
    return g.apply(pw.DIVIDE, centred, g.apply(pw.ADD, deviation, epsilon))


@lowers("LpNormalization", widened=True)
def unit_length(g: Lowering, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    powers = {1: g.apply(pw.ABSOLUTE, x), 2: g.apply(pw.MULTIPLY, x, x)}[p]
    total = g.reduce("sum", powers, [axis_in(axis, x.rank)])
    scaled = g.apply(pw.DIVIDE, x, g.apply(pw.SQRT, total) if p == 2 else total)
    return g.apply(pw.Where(), g.apply(pw.EQUAL, total, 0), 0, scaled)


@lowers("LRN", widened=True)
def local_response(
    g: Lowering, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    def tap(shape: Shape, at: Index) -> Node:
        index = identity(shape)[: x.rank]
        near = read_padded(g, x, shape, replaced(index, 1, index[1] + at[0] - (size - 1) // 2), 0)
        return g.apply(pw.MULTIPLY, near, near)

    energy = g.apply(pw.MULTIPLY, over_window(g, "sum", x.shape, (size,), tap), alpha / size)
    return g.apply(pw.DIVIDE, x, g.apply(pw.POW, g.apply(pw.ADD, energy, bias), beta))
