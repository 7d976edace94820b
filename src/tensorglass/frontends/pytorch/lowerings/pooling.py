"""Maximum and average pooling, with fixed and adaptive windows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers, per_axis
from tensorglass.frontends.shared.pooling import PoolSpan, pool, position_of_maximum
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Iota
from tensorglass.ir.sizes import Size, ceil_divide, maximum, minimum, product


def _fixed_spans(g: Lowering, axes: int, sizes: Any, strides: Any, padding: Any, dilations: Any = 1) -> list[PoolSpan]:
    """Describe the pooling window on each of the last `axes` axes. With no strides given, they equal the sizes."""
    settings = [per_axis(setting, axes) for setting in (sizes, strides or sizes, padding, dilations)]
    positions = identity(g.result.shape)[-axes:]
    spans = []
    for position, taps, stride, pad, dilation in zip(positions, *settings, strict=True):
        start = position * stride - pad
        spans.append(PoolSpan(taps, dilation, start, start + (taps - 1) * dilation + 1))
    return spans


def _adaptive_spans(g: Lowering, x: Node, axes: int) -> list[PoolSpan]:
    """Describe the windows that divide each of the last `axes` axes of `x` among the result's elements."""
    spans = []
    all_axes = list(zip(identity(g.result.shape), g.result.shape, x.shape, strict=True))
    for position, count, extent in all_axes[-axes:]:
        # Uneven windows are rounded outwards, which can add a tap at each end.
        max_taps = extent // count if extent % count == 0 else minimum(extent // count + 2, extent)
        start = position * extent // count
        end = ceil_divide((position + 1) * extent, count)
        spans.append(PoolSpan(max_taps, 1, start, end))
    return spans


def _maximum(g: Lowering, x: Node, spans: Sequence[PoolSpan]) -> Node | list[Node]:
    """Take the maximum of each window, and its index too if the operator returns that."""
    x = g.operand(x)
    best = pool(g, "max", x, g.result.shape, spans)
    if len(g.results) == 1:
        return best
    return [best, position_of_maximum(g, x, best, spans)]


def _average(g: Lowering, x: Node, spans: Sequence[PoolSpan], divisor: Size) -> Node:
    """Sum each window and divide by `divisor`, which may depend on the result's index."""
    total = pool(g, "sum", g.operand(x), g.result.shape, spans)
    count = g.cast(g.add(Iota(divisor, total.shape)), total.dtype)
    return g.apply(pw.DIVIDE if total.dtype.is_float else pw.TRUNCATE_DIVIDE, total, count)


def max_pool(axes: int, g: Lowering, x: Node, *settings: Any) -> Node | list[Node]:
    return _maximum(g, x, _fixed_spans(g, axes, *settings[:4]))


def adaptive_max_pool(axes: int, g: Lowering, x: Node, *_: Any) -> Node | list[Node]:
    return _maximum(g, x, _adaptive_spans(g, x, axes))


def average_pool(
    axes: int,
    g: Lowering,
    x: Node,
    sizes: Any,
    strides: Any,
    padding: Any,
    _: Any,
    count_include_pad: bool,
    divisor: Any = None,
) -> Node:
    """Lower average pooling. Unless `divisor` is given, each sum is divided by how many elements its window covers."""
    spans = _fixed_spans(g, axes, sizes, strides, padding)
    counted_padding = per_axis(padding if count_include_pad else 0, axes)
    lengths = [
        minimum(span.end, extent + pad) - maximum(span.start, -pad)
        for span, extent, pad in zip(spans, x.shape[-axes:], counted_padding, strict=True)
    ]
    return _average(g, x, spans, divisor or product(lengths))


def adaptive_average_pool(axes: int, g: Lowering, x: Node, *_: Any) -> Node:
    if product(g.result.shape[-axes:]) == 1:
        return g.mean(g.operand(x), range(x.rank - axes, x.rank))
    spans = _adaptive_spans(g, x, axes)
    return _average(g, x, spans, product(span.end - span.start for span in spans))


# For each lowering, the operators that it serves. `{0}` is the number of spatial axes.
_FAMILIES: dict[Callable[..., Any], str] = {
    max_pool: "max_pool{0}d max_pool{0}d_with_indices",
    adaptive_max_pool: "adaptive_max_pool{0}d",
    average_pool: "avg_pool{0}d",
    adaptive_average_pool: "adaptive_avg_pool{0}d _adaptive_avg_pool{0}d",
}
for _function, _names in _FAMILIES.items():
    for _axes in (1, 2, 3):
        lowers(_names.format(_axes))(functools.partial(_function, _axes))
