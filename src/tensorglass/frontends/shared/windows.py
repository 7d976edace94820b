"""Combining the elements under a window, which pooling, transposed convolution and resizing all do."""

import functools
import itertools
from collections.abc import Callable, Sequence

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, identity
from tensorglass.ir.operators import Combine, Iota
from tensorglass.ir.sizes import Size, at_least, maximum, minimum, product, typical

# A window up to this size is written out tap by tap, which leaves the vectors to the channels or the pixels.
MAX_UNROLLED_TAPS = 9

# Given a shape that starts with the result's, and the tap's position in the window, gives the tap's value.
Tap = Callable[[Shape, Index], Node]


def over_window(g: SizedBuilder, combine: Combine, shape: Shape, window: Shape, tap: Tap) -> Node:
    if isinstance(count := product(window), int) and 0 < count <= MAX_UNROLLED_TAPS:
        values = (tap(shape, at) for at in itertools.product(*(range(typical(extent)) for extent in window)))
        return functools.reduce(functools.partial(g.apply, pw.COMBINERS[combine]), values)
    whole = (*shape, *window)
    values_ = g.broadcast(tap(whole, identity(whole)[len(shape) :]), whole)
    for axis in reversed(range(len(shape), len(whole))):
        values_ = g.reshape(g.reduce(combine, values_, [axis]), whole[:axis])
    return values_


def read_clamped(g: SizedBuilder, x: Node, shape: Shape, index: Index) -> Node:
    """`x[index]`, with each position moved to the nearest one that exists."""
    return g.view(
        x, shape, tuple(minimum(maximum(at, 0), extent - 1) for at, extent in zip(index, x.shape, strict=True))
    )


def where_within(g: SizedBuilder, margins: Sequence[Size], x: Node, otherwise: float) -> Node:
    """`x` wherever no margin is negative. They are written in its axes."""
    doubtful = [margin for margin in margins if not at_least(margin, 0)]
    if not doubtful:
        return x
    least = g.add(Iota(functools.reduce(minimum, doubtful), x.shape))
    return g.apply(pw.Where(), g.apply(pw.GREATER_EQUAL, least, 0), x, otherwise)


def read_padded(g: SizedBuilder, x: Node, shape: Shape, index: Index, padding: float, *margins: Size) -> Node:
    """`x[index]`, or `padding` beyond its edges and wherever one of `margins` is negative."""
    edges = [margin for at, extent in zip(index, x.shape, strict=True) for margin in (at, extent - 1 - at)]
    return where_within(g, [*edges, *margins], read_clamped(g, x, shape, index), padding)
