"""Lowers softmax, and layer, RMS, batch and group normalization."""

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import Operator, Softmax
from tensorglass.ir.sizes import Size, product


def softmax_along(g: SizedBuilder, x: Node, axis: int) -> Node:
    """Compute the softmax of `x` along any one axis."""
    if axis == x.rank - 1:
        return g.add(Softmax(), x)
    # Moving the axis to the end would make vector loads strided. Decomposed, the lanes stay on the last axis.
    exponentials = g.apply(pw.EXP, g.apply(pw.SUBTRACT, x, g.reduce("max", x, [axis])))
    return g.apply(pw.DIVIDE, exponentials, g.reduce("sum", exponentials, [axis]))


def normalized(g: SizedBuilder, op: Operator, x: Node, axes: int, gain: Node | None, bias: Node | None = None) -> Node:
    """Apply the row normalization `op` over the last `axes` axes of `x`, then the optional gain and bias."""
    rows = g.reshape(x, (*x.shape[:-axes], product(x.shape[-axes:])))
    result = g.reshape(g.add(op, rows), x.shape)
    result = result if gain is None else g.apply(pw.MULTIPLY, result, g.cast(gain, result.dtype))
    return result if bias is None else g.apply(pw.ADD, result, g.cast(bias, result.dtype))


def _per_channel(g: SizedBuilder, x: Node, values: Node) -> Node:
    """Cast `values` to the type of `x[batch, channel, ...]`, and shape them to broadcast over its spatial axes."""
    return g.reshape(g.cast(values, x.dtype), (*values.shape, *[1] * (x.rank - 2)))


def with_statistics(
    g: SizedBuilder, x: Node, gain: Node | None, bias: Node | None, mean: Node, variance: Node, eps: Node
) -> Node:
    """Normalize `x` by a given mean and variance for each channel, as batch norm does in inference.

    The result is `x * scale + shift`. Those two are constant-folded, which leaves little for the epilogue to do.
    """
    scale = g.apply(pw.RSQRT, g.apply(pw.ADD, _per_channel(g, x, variance), eps))
    scale = scale if gain is None else g.apply(pw.MULTIPLY, scale, _per_channel(g, x, gain))
    shift = g.apply(pw.MULTIPLY, _per_channel(g, x, mean), scale)
    shift = g.apply(pw.SUBTRACT, 0 if bias is None else _per_channel(g, x, bias), shift)
    return g.apply(pw.ADD, g.apply(pw.MULTIPLY, x, scale), shift)


def normalize_groups(g: SizedBuilder, x: Node, groups: Size, gain: Node | None, bias: Node | None, eps: Node) -> Node:
    """Normalize each group of channels of each image by its own mean and variance, as group norm does."""
    batch, channels = x.shape[:2]

    def group_mean(values: Node) -> Node:
        """Average over each group, and give the result for each of its channels.

        Space is reduced first, so that the long sums are vectorized across channels when those are last.
        """
        means = g.reshape(g.mean(values, range(2, x.rank)), (batch, groups, channels // groups))
        group_means = g.broadcast(g.mean(means, [2]), means.shape)
        return _per_channel(g, x, g.reshape(group_means, (batch, channels)))

    centred = g.apply(pw.SUBTRACT, x, group_mean(x))
    variance = group_mean(g.apply(pw.MULTIPLY, centred, centred))
    scale = g.apply(pw.RSQRT, g.apply(pw.ADD, variance, eps))
    scale = scale if gain is None else g.apply(pw.MULTIPLY, scale, _per_channel(g, x, gain))
    result = g.apply(pw.MULTIPLY, centred, scale)
    return result if bias is None else g.apply(pw.ADD, result, _per_channel(g, x, bias))
