"""Lowers nearest, linear, cubic and antialiased resizing.

Each frontend computes where the outputs fall in the input, by its own coordinate transform and rounding rule.
This module weights and reads the pixels around those positions.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.frontends.shared.selection import advanced
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Gather, Iota
from tensorglass.ir.sizes import Axis, Size, maximum, minimum, typical
from tensorglass.ir.types import DType


class ResizeFilter(ABC):
    """An interpolation filter: a pixel's weight as a function of its distance, which is zero from `radius` on."""

    radius: int

    @abstractmethod
    def weight(self, g: SizedBuilder, distance: Node) -> Node:
        """Compute the weight of a pixel at `distance`, which is not negative."""

    def tap_weight(self, g: SizedBuilder, fraction: Node, offset: int) -> Node:
        """Compute the weight of pixel `n + offset` for a sample at `n + fraction`."""
        return self.weight(g, g.apply(pw.ABSOLUTE, g.apply(pw.SUBTRACT, fraction, offset)))


class LinearFilter(ResizeFilter):
    """The triangle filter of linear interpolation."""

    radius = 1

    def weight(self, g: SizedBuilder, distance: Node) -> Node:
        return g.apply(pw.MAXIMUM, g.apply(pw.SUBTRACT, 1, distance), 0)

    def tap_weight(self, g: SizedBuilder, fraction: Node, offset: int) -> Node:
        # The general formula would round twice for the second tap.
        return fraction if offset else g.apply(pw.SUBTRACT, 1, fraction)


@dataclass(frozen=True)
class CubicFilter(ResizeFilter):
    """Keys' cubic convolution filter, whose slope at a distance of 1 is `a`."""

    a: float
    radius = 2

    def weight(self, g: SizedBuilder, distance: Node) -> Node:
        def times_distance(x: Node) -> Node:
            return g.apply(pw.MULTIPLY, x, distance)

        # ((a + 2) d - (a + 3)) d d + 1
        near = g.apply(pw.SUBTRACT, g.apply(pw.MULTIPLY, distance, self.a + 2), self.a + 3)
        near = g.apply(pw.ADD, times_distance(times_distance(near)), 1)
        # (((d - 5) d + 8) d - 4) a
        far = g.apply(pw.ADD, times_distance(g.apply(pw.SUBTRACT, distance, 5)), 8)
        far = g.apply(pw.MULTIPLY, g.apply(pw.SUBTRACT, times_distance(far), 4), self.a)
        is_near = g.apply(pw.LESS, distance, 1)
        return g.apply(pw.Where(), is_near, near, g.apply(pw.Where(), g.apply(pw.LESS, distance, 2), far, 0))


class LanczosFilter(ResizeFilter):
    """The three-lobed Lanczos filter."""

    radius = 3

    def weight(self, g: SizedBuilder, distance: Node) -> Node:
        def sinc(x: Node) -> Node:
            angle = g.apply(pw.MULTIPLY, x, math.pi)
            ratio = g.apply(pw.DIVIDE, g.apply(pw.FUNCTIONS["sin"], angle), angle)
            return g.apply(pw.Where(), g.apply(pw.EQUAL, angle, 0), 1, ratio)

        windowed = g.apply(pw.MULTIPLY, sinc(distance), sinc(g.apply(pw.DIVIDE, distance, self.radius)))
        return g.apply(pw.Where(), g.apply(pw.LESS, distance, self.radius), windowed, 0)


def resizing_order(lengths: Mapping[int, tuple[Size, Size]]) -> list[int]:
    """Order the axes to resize, given each one's old and new length.

    An inner axis is the slowest to resize, so it is done where the image is smallest: after the outer axes that shrink,
    and before those that grow.
    """
    shrinking = [axis for axis, (old, new) in sorted(lengths.items()) if typical(new) < typical(old)]
    return shrinking + sorted(set(lengths) - set(shrinking), reverse=True)


def repeat_pixels(g: SizedBuilder, x: Node, axis: int, factor: int) -> Node:
    """Enlarge one axis of `x` by a whole `factor`. That is a view, which needs no table of positions."""
    shape = replaced(x.shape, axis, x.shape[axis] * factor)
    index = identity(shape)
    return g.view(x, shape, replaced(index, axis, index[axis] // factor))


def resize_nearest(g: SizedBuilder, x: Node, sources: Mapping[int, Node]) -> Node:
    """Resize several axes of `x` with one gather.

    `sources` maps each axis to an int64 vector of the pixel that each output copies, which is clamped to the image.
    """
    if not sources:
        return x
    shape = tuple(sources[axis].shape[0] if axis in sources else extent for axis, extent in enumerate(x.shape))
    index = list(identity(shape))
    lookups = []
    positions = []
    for axis in sorted(sources):
        positions.append(g.view(_clamp(g, sources[axis], x.shape[axis] - 1), shape, (index[axis],)))
        lookups.append(Axis(f"k{axis}", x.shape[axis]))
        index[axis] = lookups[-1].expr
    return g.add(Gather(tuple(index), tuple(lookups), wraps=False), x, *positions)


def interpolate(
    g: SizedBuilder,
    x: Node,
    axis: int,
    resize_filter: ResizeFilter,
    floor: Node,
    fraction: Node,
    *,
    exclude_outside: bool = False,
    unchanged: Node | None = None,
) -> Node:
    """Resize one axis of `x` by sampling it at the positions `floor + fraction`, with the filter's taps unrolled.

    A tap beyond an edge reads the edge pixel. With `exclude_outside` it has no weight, and the others are renormalized.
    If the bool scalar `unchanged` is true, every tap reads pixel `floor`, so that a neighbour's NaN can't spread.
    """
    offsets = range(1 - resize_filter.radius, 1 + resize_filter.radius)
    positions = []
    for offset in offsets:
        position = g.apply(pw.ADD, floor, offset) if offset else floor
        if unchanged and offset:
            position = g.apply(pw.Where(), unchanged, floor, position)
        positions.append(_clamp(g, position, x.shape[axis] - 1))
    # Of two taps, the one outside reads the same pixel as the other, so excluding it would change nothing.
    if exclude_outside and len(offsets) > 2:
        table = g.cast(_weights_inside(g, resize_filter, floor, fraction, offsets, x.shape[axis]), x.dtype)
        weights = [g.reshape(g.slice(table, 0, tap, 1), floor.shape) for tap in range(len(offsets))]
    else:
        weights = [g.cast(resize_filter.tap_weight(g, fraction, offset), x.dtype) for offset in offsets]
    if floor.shape == (1,):
        positions = _in_one_vector(g, positions)
        weights = _in_one_vector(g, weights)
    terms = []
    for position, weight in zip(positions, weights, strict=True):
        pixels = _read_pixels(g, x, axis, position)
        terms.append(g.apply(pw.MULTIPLY, pixels, _along(g, weight, x, axis)))
    return functools.reduce(functools.partial(g.apply, pw.ADD), terms)


def _in_one_vector(g: SizedBuilder, values: list[Node]) -> list[Node]:
    """Make single numbers slices of one vector, so that one kernel computes them all if a size is dynamic."""
    vector = g.concat(values, 0)
    return [g.slice(vector, 0, n, 1) for n in range(len(values))]


def _weights_inside(
    g: SizedBuilder, resize_filter: ResizeFilter, floor: Node, fraction: Node, offsets: range, length: Size
) -> Node:
    """Compute `weights[tap, output]`, with zero for a tap outside the image and the others scaled to add up to 1.

    They form one table, so that a dynamic size does not cost several kernels for each tap.
    """
    shape = (len(offsets), *floor.shape)
    tap_offsets = g.add(Iota(offsets.start + identity(shape)[0], shape))
    distances = g.apply(pw.ABSOLUTE, g.apply(pw.SUBTRACT, fraction, g.cast(tap_offsets, fraction.dtype)))
    positions = g.apply(pw.ADD, floor, tap_offsets)
    is_inside = g.apply(pw.EQUAL, _clamp(g, positions, length - 1), positions)
    weights = g.apply(pw.Where(), is_inside, resize_filter.weight(g, distances), 0)
    return g.apply(pw.DIVIDE, weights, g.reduce("sum", weights, [0]))


def resize_antialiased(
    g: SizedBuilder,
    x: Node,
    axis: int,
    resize_filter: ResizeFilter,
    centres: Node,
    stretch: Node,
    taps: Size,
    *,
    exclude_outside: bool,
    unchanged: Node | None = None,
) -> Node:
    """Resize one axis of `x` with the filter widened `stretch` times, to cover all that shrinks into one output.

    `centres` has each output's centre, where input pixel n spans n to n + 1. `taps` bounds the pixels in one window.
    It may be large or dynamic, so the window is a reduction. With `exclude_outside` a window ends at the image's edge,
    and otherwise the edge pixel repeats. If the bool scalar `unchanged` is true, the axis is copied.
    """
    (count,) = centres.shape
    centres = g.reshape(centres, (count, 1))

    def window_edge(radius: int) -> Node:
        edge = g.cast(g.apply(pw.ADD, centres, g.apply(pw.MULTIPLY, stretch, radius)), DType.F64)
        pixel = g.cast(g.apply(pw.ROUNDINGS["floor"], g.apply(pw.ADD, edge, 0.5)), DType.I64)
        return _clamp(g, pixel, x.shape[axis]) if exclude_outside else pixel

    first = window_edge(-resize_filter.radius)
    end = window_edge(resize_filter.radius)
    positions = g.apply(pw.ADD, first, g.positions((taps,), 0))
    in_window = g.apply(pw.LESS, positions, end)
    offsets = g.apply(pw.ADD, g.apply(pw.SUBTRACT, g.cast(positions, centres.dtype), centres), 0.5)
    weights = resize_filter.weight(g, g.apply(pw.ABSOLUTE, g.apply(pw.DIVIDE, offsets, stretch)))
    if unchanged:
        is_own_pixel = g.apply(pw.EQUAL, positions, g.positions((count, 1), 0))
        in_window = g.apply(pw.Where(), unchanged, is_own_pixel, in_window)
        weights = g.apply(pw.Where(), unchanged, 1, weights)
    weights = g.apply(pw.Where(), in_window, weights, 0)
    total = g.reduce("sum", weights, [1])
    pixels = _read_windows(g, x, axis, g.reshape(first, (count,)), taps)
    weights = g.apply(pw.DIVIDE, weights, g.apply(pw.Where(), g.apply(pw.EQUAL, total, 0), 1, total))
    terms = g.apply(pw.MULTIPLY, pixels, _along(g, g.cast(weights, x.dtype), x, axis))
    # A weight of zero would not hide a NaN that lies outside the window.
    terms = g.apply(pw.Where(), _along(g, in_window, x, axis), terms, 0)
    return g.reshape(g.reduce("sum", terms, [axis + 1]), (*x.shape[:axis], count, *x.shape[axis + 1 :]))


def _clamp(g: SizedBuilder, positions: Node, highest: Size) -> Node:
    return g.apply(pw.MINIMUM, g.apply(pw.MAXIMUM, positions, 0), g.scalar(highest, DType.I64))


def _read_pixels(g: SizedBuilder, x: Node, axis: int, positions: Node) -> Node:
    """Gather along `axis` at `positions`, whose axes take the place of `axis`."""
    _, index, lookups, indices = advanced(g, x, [*[None] * axis, positions])
    return g.add(Gather(index, lookups, wraps=False), x, *indices)


def _read_windows(g: SizedBuilder, x: Node, axis: int, firsts: Node, taps: Size) -> Node:
    """Read `taps` neighbours along `axis` from each of `firsts` on, as two axes. Beyond an edge, its pixel repeats.

    Only a window's start is looked up, so its taps are contiguous.
    """
    length = x.shape[axis]
    shape = (*x.shape[:axis], *firsts.shape, taps, *x.shape[axis + 1 :])
    index = identity(shape)
    # No lookup may be negative, so the starts are counted from a whole window before the edge.
    starts = _clamp(g, g.apply(pw.ADD, firsts, g.scalar(taps, DType.I64)), length + taps)
    start = Axis("start", length + taps + 1)
    position = minimum(maximum(start.expr - taps + index[axis + 1], 0), length - 1)
    gather = Gather((*index[:axis], position, *index[axis + 2 :]), (start,), wraps=False)
    return g.add(gather, x, g.view(starts, shape, (index[axis],)))


def _along(g: SizedBuilder, values: Node, x: Node, axis: int) -> Node:
    """Reshape `values` to broadcast over the axes of `x` that follow `axis`."""
    return g.reshape(values, (*values.shape, *[1] * (x.rank - 1 - axis)))
