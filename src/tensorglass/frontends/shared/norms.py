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


def _channel_moments(g: SizedBuilder, x: Node) -> list[Node]:
    """Compute the mean and the variance of each channel of each image, as `[batch, channel]`.

    They pass through one tensor, so that one kernel computes both while the channel is in the cache.
    """
    space = range(2, x.rank)
    mean = g.mean(x, space)
    centred = g.apply(pw.SUBTRACT, x, mean)
    variance = g.mean(g.apply(pw.MULTIPLY, centred, centred), space)
    is_mean = g.apply(pw.EQUAL, g.positions((*x.shape[:2], 2), 2), 0)
    both = g.apply(pw.Where(), is_mean, *(g.reshape(moment, (*x.shape[:2], 1)) for moment in (mean, variance)))
    return [g.reshape(g.slice(both, 2, n, 1), x.shape[:2]) for n in range(2)]


def normalize_groups(g: SizedBuilder, x: Node, groups: Size, gain: Node | None, bias: Node | None, eps: Node) -> Node:
    """Normalize each group of channels of each image by its own mean and variance, as group norm does."""
    batch, channels = x.shape[:2]

    def group_mean(values: Node) -> Node:
        """Average a value of each channel over its group, and give the result for each of the group's channels."""
        grouped = g.reshape(values, (batch, groups, channels // groups))
        return g.reshape(g.broadcast(g.mean(grouped, [2]), grouped.shape), values.shape)

    # Space is reduced first, so that the long sums are vectorized across channels when those are last.
    channel_mean, channel_variance = _channel_moments(g, x)
    mean = group_mean(channel_mean)
    shift = g.apply(pw.SUBTRACT, channel_mean, mean)
    variance = group_mean(g.apply(pw.ADD, channel_variance, g.apply(pw.MULTIPLY, shift, shift)))
    centred = g.apply(pw.SUBTRACT, x, _per_channel(g, x, mean))
    variance = _per_channel(g, x, variance)
    scale = g.apply(pw.RSQRT, g.apply(pw.ADD, variance, eps))
    scale = scale if gain is None else g.apply(pw.MULTIPLY, scale, _per_channel(g, x, gain))
    result = g.apply(pw.MULTIPLY, centred, scale)
    return result if bias is None else g.apply(pw.ADD, result, _per_channel(g, x, bias))
