"""Pooling over the last axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.frontends.shared.windows import over_window, read_clamped, where_within
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, flatten, identity
from tensorglass.ir.operators import Combine, Iota
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType


@dataclass(frozen=True)
class Span:
    """Along one axis, each result's window has up to `taps` taps, `step` apart, from `start` to before `end`."""

    taps: Size
    step: Size
    start: Size
    end: Size


def pool(
    g: SizedBuilder,
    combine: Combine,
    x: Node,
    result: Shape,
    spans: Sequence[Span],
    score: Callable[[Node, Node], Node] | None = None,
) -> Node:
    """Combine each window's elements, or else the `score` of each element and its offset in the image."""
    space, lead = x.shape[-len(spans) :], x.rank - len(spans)
    for extent in (*space, *result[lead:]):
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

    return over_window(g, combine, result, tuple(span.taps for span in spans), tap)


def position_of_maximum(g: SizedBuilder, x: Node, best: Node, spans: Sequence[Span]) -> Node:
    """The offset in the image of each window's last NaN, or else of its first maximum, as PyTorch has it."""

    def merit(value: Node, offset: Node) -> Node:
        wins = g.apply(pw.EQUAL, value, g.reshape(best, best.shape + (1,) * (value.rank - best.rank)))
        earliness = g.apply(pw.Where(), wins, g.apply(pw.NOT, offset), DType.I64.limits[0])
        return g.apply(pw.Where(), g.apply(pw.NOT_EQUAL, value, value), offset, earliness)

    chosen = pool(g, "max", x, best.shape, spans, merit)
    return g.apply(pw.MAXIMUM, chosen, g.apply(pw.NOT, chosen))
