"""Reads and reduces the elements under a sliding window, for pooling, convolution and local response norm."""

import functools
import itertools
from collections.abc import Callable, Sequence

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, identity
from tensorglass.ir.operators import Iota, ReductionKind
from tensorglass.ir.sizes import Size, at_least, maximum, minimum, product, typical

# A window up to this size is unrolled tap by tap, which leaves the vector lanes to the channels or the pixels.
MAX_UNROLLED_TAPS = 9

# Given a shape that starts with the result's, and the tap's position in the window, gives the tap's value.
Tap = Callable[[Shape, Index], Node]


def reduce_window(g: SizedBuilder, combine: ReductionKind, shape: Shape, window: Shape, tap: Tap) -> Node:
    """Combine the values that `tap` gives at every position of `window`, into a tensor of `shape`."""
    count = product(window)
    if isinstance(count, int) and 0 < count <= MAX_UNROLLED_TAPS:
        positions = itertools.product(*(range(typical(extent)) for extent in window))
        values = (tap(shape, at) for at in positions)
        return functools.reduce(functools.partial(g.apply, pw.COMBINERS[combine]), values)
    # The window's last axis is reduced last. That loop is the one that is vectorized, if the pixels are planar.
    whole = (*shape, *reversed(window))
    result = g.broadcast(tap(whole, identity(whole)[len(shape) :][::-1]), whole)
    for axis in reversed(range(len(shape), len(whole))):
        result = g.reshape(result if whole[axis] == 1 else g.reduce(combine, result, [axis]), whole[:axis])
    return result


def read_clamped(g: SizedBuilder, x: Node, shape: Shape, index: Index) -> Node:
    """View `x[index]` as a tensor of `shape`, with each position clamped to the edges of `x`."""
    clamped = tuple(minimum(maximum(at, 0), extent - 1) for at, extent in zip(index, x.shape, strict=True))
    return g.view(x, shape, clamped)


def where_non_negative(g: SizedBuilder, bounds: Sequence[Size], x: Node, otherwise: float) -> Node:
    """Keep `x` where all `bounds` are non-negative, and give `otherwise` elsewhere.

    The bounds are expressions in the index of `x`.
    """
    unproven = [bound for bound in bounds if not at_least(bound, 0)]
    if not unproven:
        return x
    least = g.add(Iota(functools.reduce(minimum, unproven), x.shape))
    return g.apply(pw.Where(), g.apply(pw.GREATER_EQUAL, least, 0), x, otherwise)


def read_padded(g: SizedBuilder, x: Node, shape: Shape, index: Index, padding: float, *bounds: Size) -> Node:
    """Read `x[index]` as a tensor of `shape`, with `padding` beyond its edges and where any of `bounds` is negative."""
    edges = [bound for at, extent in zip(index, x.shape, strict=True) for bound in (at, extent - 1 - at)]
    return where_non_negative(g, [*edges, *bounds], read_clamped(g, x, shape, index), padding)
