"""Lowers ONNX's softmax family and its normalizations."""

import functools
import math
from collections.abc import Callable, Sequence

from tensorglass.frontends.onnx.lowering import OnnxLowering, axis_in
from tensorglass.frontends.onnx.operators.reductions import log_of_sum
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.onnx.tensors import our_dtype
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.norms import normalize_groups, normalized, softmax_along, with_statistics
from tensorglass.frontends.shared.selection import first_extreme
from tensorglass.frontends.shared.windows import read_padded, reduce_window
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, identity
from tensorglass.ir.operators import LayerNorm, RmsNorm
from tensorglass.ir.sizes import product
from tensorglass.ir.types import DType


def _over_axis(
    function: Callable[[OnnxLowering, Node, int], Node], g: OnnxLowering, x: Node, *, axis: int | None = None
) -> Node:
    """Apply a softmax-like `function` along `axis`. Before opset 13, that meant the axis and all that follow it."""
    if axis is None:
        axis = -1 if g.opset >= 13 else 1
    axis = axis_in(axis, x.rank)
    rows = x if g.opset >= 13 else g.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return g.reshape(function(g, rows, axis), x.shape)


def _log_softmax(g: OnnxLowering, x: Node, axis: int) -> Node:
    shifted = g.apply(pw.SUBTRACT, x, g.reduce("max", x, [axis]))
    return g.apply(pw.SUBTRACT, shifted, log_of_sum(g, g.apply(pw.EXP, shifted), axis))


def _hardmax(g: OnnxLowering, x: Node, axis: int) -> Node:
    positions = g.positions(x.shape, axis)
    _, argmax = first_extreme(g, "max", x, axis)
    return g.cast(g.apply(pw.EQUAL, positions, argmax), x.dtype)


def _softmax(g: OnnxLowering, x: Node, axis: int) -> Node:
    """Compute a softmax, rounding each step to float16 if its operand really is float16.

    ONNX defines it by four operators in the input's type, and its tests hold float16 to their roundings.
    """
    if x.dtype is not DType.F16 or g.is_unrounded(x):
        return g.cast(softmax_along(g, g.cast(x, x.dtype.arithmetic), axis), x.dtype)

    def to_half(y: Node) -> Node:
        """Round to float16's precision, and stay in float32."""
        return g.cast(g.rounded(y, DType.F16), DType.F32)

    x = to_half(x)
    shifted = to_half(g.apply(pw.SUBTRACT, x, g.reduce("max", x, [axis])))
    terms = to_half(g.apply(pw.EXP, shifted))
    total = g.reduce("sum", terms, [axis])
    # A sum that overflows float16 is left unrounded.
    total = g.apply(pw.Where(), g.apply(pw.LESS, to_half(total), math.inf), to_half(total), total)
    return g.cast(g.apply(pw.DIVIDE, terms, total), DType.F16)


lowers("Softmax")(functools.partial(_over_axis, _softmax))
for _name, _function in (("LogSoftmax", _log_softmax), ("Hardmax", _hardmax)):
    lowers(_name, widened=True)(functools.partial(_over_axis, _function))


@lowers("LayerNormalization")
def layer_norm(
    g: OnnxLowering,
    x: Node,
    gain: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    """Normalize over the axes from `axis` on. Further results are the mean and the inverse standard deviation."""
    wide = g.cast(x, x.dtype.arithmetic)
    axes = range(axis_in(axis, x.rank), x.rank)
    results = [g.cast(normalized(g, LayerNorm(epsilon), wide, len(axes), gain, bias), x.dtype)]
    if g.output_count > 1:
        mean = g.mean(wide, axes)
        centred = g.apply(pw.SUBTRACT, wide, mean)
        variance = g.mean(g.apply(pw.MULTIPLY, centred, centred), axes)
        scale = g.apply(pw.RSQRT, g.apply(pw.ADD, variance, epsilon))
        results += [g.cast(statistic, our_dtype(stash_type)) for statistic in (mean, scale)]
    return results


@lowers("RMSNormalization")
def rms_norm(
    g: OnnxLowering, x: Node, gain: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    axes = x.rank - axis_in(axis, x.rank)
    return g.cast(normalized(g, RmsNorm(epsilon), g.cast(x, x.dtype.arithmetic), axes, gain), gain.dtype)


@lowers("SimplifiedLayerNormalization")
def simplified_layer_norm(
    g: OnnxLowering, x: Node, gain: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Node]:
    """Lower ONNX Runtime's name for an RMS norm. Its second result is the inverse of the root mean square."""
    wide = g.cast(x, x.dtype.arithmetic)
    mean_square = g.mean(g.apply(pw.MULTIPLY, wide, wide), range(axis_in(axis, x.rank), x.rank))
    scale = g.apply(pw.RSQRT, g.apply(pw.ADD, mean_square, epsilon))
    return [rms_norm(g, x, gain, axis=axis, epsilon=epsilon), g.cast(scale, our_dtype(stash_type))]


@lowers("BatchNormalization", widened=True)
def batch_norm(
    g: OnnxLowering,
    x: Node,
    gain: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Node]:
    """Normalize each channel by its stored mean and variance.

    In training mode it uses the batch's own, and also gives the stored ones after they have moved towards those.
    """
    eps = g.full((), epsilon, x.dtype)
    if not training_mode:
        if g.output_count > 1:
            raise Unsupported("it is in the training mode of an opset before 14")
        return [with_statistics(g, x, gain, bias, mean, variance, eps)]
    axes = [0, *range(2, x.rank)]
    centre = g.mean(x, axes)
    centred = g.apply(pw.SUBTRACT, x, centre)
    own = [g.reshape(values, x.shape[1:2]) for values in (centre, g.mean(g.apply(pw.MULTIPLY, centred, centred), axes))]
    running = [
        g.apply(pw.ADD, g.apply(pw.MULTIPLY, old, momentum), g.apply(pw.MULTIPLY, new, 1 - momentum))
        for old, new in zip((mean, variance), own, strict=True)
    ]
    return [with_statistics(g, x, gain, bias, own[0], own[1], eps), *running]


@lowers("InstanceNormalization", widened=True)
def instance_norm(g: OnnxLowering, x: Node, gain: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    return normalize_groups(g, x, x.shape[1], gain, bias, g.full((), epsilon, x.dtype))


@lowers("GroupNormalization", widened=True)
def group_norm(
    g: OnnxLowering, x: Node, gain: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    group_size = x.shape[1] // num_groups
    if g.opset < 21:  # There was one value for each group.
        channels = x.shape[1:2]
        group = identity(channels)[0] // group_size
        gain = g.view(gain, channels, (group,))
        bias = g.view(bias, channels, (group,))
    return normalize_groups(g, x, num_groups, gain, bias, g.full((), epsilon, x.dtype))


@lowers("MeanVarianceNormalization", widened=True)
def mean_variance_norm(g: OnnxLowering, x: Node, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Node:
    chosen = g.axes(axes or range(x.rank), x.rank)
    centred = g.apply(pw.SUBTRACT, x, g.mean(x, chosen))
    deviation = g.apply(pw.SQRT, g.mean(g.apply(pw.MULTIPLY, centred, centred), chosen))
    return g.apply(pw.DIVIDE, centred, g.apply(pw.ADD, deviation, epsilon))


@lowers("LpNormalization", widened=True)
def lp_norm(g: OnnxLowering, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    """Divide `x` by its L1 or L2 norm along `axis`, giving zero where that norm is zero."""
    terms = {1: g.apply(pw.ABSOLUTE, x), 2: g.apply(pw.MULTIPLY, x, x)}[p]
    total = g.reduce("sum", terms, [axis_in(axis, x.rank)])
    scaled = g.apply(pw.DIVIDE, x, g.apply(pw.SQRT, total) if p == 2 else total)
    return g.apply(pw.Where(), g.apply(pw.EQUAL, total, 0), 0, scaled)


@lowers("LRN", widened=True)
def local_response_norm(
    g: OnnxLowering, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    """Divide each element by a power of the sum of squares over a window of `size` channels."""

    def tap(shape: Shape, at: Index) -> Node:
        index = identity(shape)[: x.rank]
        channel = index[1] + at[0] - (size - 1) // 2
        neighbour = read_padded(g, x, shape, replaced(index, 1, channel), 0)
        return g.apply(pw.MULTIPLY, neighbour, neighbour)

    energy = g.apply(pw.MULTIPLY, reduce_window(g, "sum", x.shape, (size,), tap), alpha / size)
    return g.apply(pw.DIVIDE, x, g.apply(pw.POW, g.apply(pw.ADD, energy, bias), beta))
