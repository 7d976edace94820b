"""Maximum and average pooling, with fixed and adaptive windows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.frontends.pytorch.lowerings.windows import over_window, per_axis, read_clamped, where_within
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, flatten, identity
from tensorglass.ir.operators import Combine, Iota
from tensorglass.ir.sizes import Size, ceil_divide, maximum, minimum, product
from tensorglass.ir.types import DType


@dataclass(frozen=True)
class _Span:
    """Along one axis, each result's window has up to `taps` taps, `step` apart, from `start` to before `end`."""

    taps: Size
    step: Size
    start: Size
    end: Size


def _fixed_spans(g: Lowering, axes: int, sizes: Any, strides: Any, padding: Any, dilations: Any = 1) -> list[_Span]:
    settings = (per_axis(setting, axes) for setting in (sizes, strides or sizes, padding, dilations))
    rows = zip(identity(g.result.shape)[-axes:], *settings, strict=True)
    return [_Span(k, d, at * s - p, at * s - p + (k - 1) * d + 1) for at, k, s, p, d in rows]


def _adaptive_spans(g: Lowering, x: Node, axes: int) -> list[_Span]:
    spans = []
    for at, count, extent in list(zip(identity(g.result.shape), g.result.shape, x.shape, strict=True))[-axes:]:
        taps = extent // count if extent % count == 0 else minimum(extent // count + 2, extent)
        spans.append(_Span(taps, 1, at * extent // count, ceil_divide((at + 1) * extent, count)))
    return spans


def _pool(
    g: Lowering, combine: Combine, x: Node, spans: Sequence[_Span], score: Callable[[Node, Node], Node] | None = None
) -> Node:
    """Combine each window's elements, or else the `score` of each element and its offset in the image."""
    space, lead = x.shape[-len(spans) :], x.rank - len(spans)
    for extent in (*space, *g.result.shape[lead:]):
        g.require(extent - 1, "the input is smaller than the window")

    def tap(shape: Shape, at: Index) -> Node:
        places = [span.start + n * span.step for span, n in zip(spans, at, strict=True)]
        value = read_clamped(g, x, shape, (*identity(shape)[:lead], *places))
        margins = [span.end - 1 - place for span, place in zip(spans, places, strict=True)]
        # A tap that was moved to the edge repeats one in its window, which changes no maximum.
        if combine == "sum" or score or any(span.step != 1 for span in spans):
            margins += [*places, *(extent - 1 - place for extent, place in zip(space, places, strict=True))]
        value = score(value, g.add(Iota(flatten(places, space), shape))) if score else value
        return where_within(g, margins, value, pw.neutral(combine, value.dtype))

    return over_window(g, combine, g.result.shape, tuple(span.taps for span in spans), tap)


def _maximum(g: Lowering, x: Node, spans: Sequence[_Span]) -> Node | list[Node]:
    x = g.operand(x)
    best = _pool(g, "max", x, spans)
    if len(g.results) == 1:
        return best

    def merit(value: Node, offset: Node) -> Node:
        """PyTorch reports the last NaN, or else the first maximum."""
        wins = g.apply(pw.EQUAL, value, g.reshape(best, best.shape + (1,) * (value.rank - best.rank)))
        earliness = g.apply(pw.Where(), wins, g.apply(pw.NOT, offset), DType.I64.limits[0])
        return g.apply(pw.Where(), g.apply(pw.NOT_EQUAL, value, value), offset, earliness)

    chosen = _pool(g, "max", x, spans, merit)
    return [best, g.apply(pw.MAXIMUM, chosen, g.apply(pw.NOT, chosen))]


def _average(g: Lowering, x: Node, spans: Sequence[_Span], divisor: Size) -> Node:
    total = _pool(g, "sum", g.operand(x), spans)
    count = g.cast(g.add(Iota(divisor, total.shape)), total.dtype)
    return g.apply(pw.DIVIDE if total.dtype.is_float else pw.TRUNCATE_DIVIDE, total, count)


def max_pool(axes: int, g: Lowering, x: Node, *settings: Any) -> Node | list[Node]:
    return _maximum(g, x, _fixed_spans(g, axes, *settings[:4]))


def adaptive_max_pool(axes: int, g: Lowering, x: Node, *_: Any) -> Node | list[Node]:
    return _maximum(g, x, _adaptive_spans(g, x, axes))


def average_pool(
    axes: int, g: Lowering, x: Node, sizes: Any, strides: Any, padding: Any, _: Any, padded: bool, divisor: Any = None
) -> Node:
    spans = _fixed_spans(g, axes, sizes, strides, padding)
    counted = zip(spans, x.shape[-axes:], per_axis(padding if padded else 0, axes), strict=True)
    cells = product(
        minimum(span.end, extent + margin) - maximum(span.start, -margin) for span, extent, margin in counted
    )
    return _average(g, x, spans, divisor or cells)


def adaptive_average_pool(axes: int, g: Lowering, x: Node, *_: Any) -> Node:
    if product(g.result.shape[-axes:]) == 1:
        return g.mean(g.operand(x), range(x.rank - axes, x.rank))
    spans = _adaptive_spans(g, x, axes)
    return _average(g, x, spans, product(span.end - span.start for span in spans))


_FAMILIES: dict[Callable[..., Any], str] = {
    max_pool: "max_pool{0}d max_pool{0}d_with_indices",
    adaptive_max_pool: "adaptive_max_pool{0}d",
    average_pool: "avg_pool{0}d",
    adaptive_average_pool: "adaptive_avg_pool{0}d _adaptive_avg_pool{0}d",
}
for _function, _names in _FAMILIES.items():
    for _axes in (1, 2, 3):
        lowers(_names.format(_axes))(functools.partial(_function, _axes))
