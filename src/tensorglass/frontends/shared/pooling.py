"""Lowers pooling over the last axes of a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.frontends.shared.windows import MAX_UNROLLED_TAPS, read_clamped, reduce_window, where_non_negative
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, flatten, identity
from tensorglass.ir.operators import Iota, ReductionKind
from tensorglass.ir.sizes import Size, product, typical
from tensorglass.ir.types import DType


@dataclass(frozen=True)
class PoolSpan:
    """The pooling window along one axis: up to `taps` taps, `step` apart, from `start` to before `end`.

    `start` and `end` are expressions in the result's position along the same axis.
    """

    taps: Size
    step: Size
    start: Size
    end: Size


def pool(
    g: SizedBuilder,
    combine: ReductionKind,
    x: Node,
    result: Shape,
    spans: Sequence[PoolSpan],
    score: Callable[[Node, Node], Node] | None = None,
) -> Node:
    """Reduce each window of `x` with `combine`, giving a tensor of the shape `result`.

    With `score`, reduce `score(element, its flat offset in the image)` instead of the element.
    """
    space = x.shape[-len(spans) :]
    leading_axes = x.rank - len(spans)
    for extent in (*space, *result[leading_axes:]):
        g.require(extent - 1, "the input is smaller than the window")
    spans_image = [(span.start, span.end, span.step) for span in spans] == [(0, extent, 1) for extent in space]
    # An adaptive pool that enlarges a single pixel has several such windows.
    if spans_image and product(result[leading_axes:]) == 1 and not score:
        return g.reduce(combine, x, range(leading_axes, x.rank))
    windowed_axes = sum(span.taps != 1 for span in spans)
    if not score and windowed_axes > 1 and typical(product(span.taps for span in spans)) > MAX_UNROLLED_TAPS:
        return _pool_separably(g, combine, x, result, spans)

    def tap(shape: Shape, at: Index) -> Node:
        positions = [span.start + n * span.step for span, n in zip(spans, at, strict=True)]
        value = read_clamped(g, x, shape, (*identity(shape)[:leading_axes], *positions))
        bounds = [span.end - 1 - position for span, position in zip(spans, positions, strict=True)]
        # A tap that was clamped to the edge repeats one in its window, which changes no maximum.
        if combine == "sum" or score or any(span.step != 1 for span in spans):
            bounds += [*positions, *(extent - 1 - position for extent, position in zip(space, positions, strict=True))]
        if score:
            value = score(value, g.add(Iota(flatten(positions, space), shape)))
        return where_non_negative(g, bounds, value, pw.reduction_identity(combine, value.dtype))

    return reduce_window(g, combine, result, tuple(span.taps for span in spans), tap)


def _pool_separably(g: SizedBuilder, combine: ReductionKind, x: Node, result: Shape, spans: Sequence[PoolSpan]) -> Node:
    """Pool along one axis at a time, so that overlapping windows share their work.

    The last axis comes last, since its taps are the slowest to read in a planar image, and the least is left by then.
    """
    leading_axes = x.rank - len(spans)
    for axis, span in enumerate(spans, leading_axes):
        shape = replaced(x.shape, axis, result[axis])
        untouched = [PoolSpan(taps=1, step=1, start=at, end=at + 1) for at in identity(shape)[axis + 1 :]]
        x = pool(g, combine, x, shape, [span, *untouched])
    return x


def position_of_maximum(g: SizedBuilder, x: Node, best: Node, spans: Sequence[PoolSpan]) -> Node:
    """Find the flat offset in the image of each window's last NaN, or else of its first maximum, as PyTorch does.

    `best` has the maximum of each window.
    """

    def score(value: Node, offset: Node) -> Node:
        """Score a NaN as its offset, and a maximum as `~offset`, which is negative and favours the first."""
        is_maximum = g.apply(pw.EQUAL, value, g.reshape(best, best.shape + (1,) * (value.rank - best.rank)))
        earliest_first = g.apply(pw.Where(), is_maximum, g.apply(pw.NOT, offset), DType.I64.limits[0])
        return g.apply(pw.Where(), g.apply(pw.NOT_EQUAL, value, value), offset, earliest_first)

    chosen = pool(g, "max", x, best.shape, spans, score)
    return g.apply(pw.MAXIMUM, chosen, g.apply(pw.NOT, chosen))
