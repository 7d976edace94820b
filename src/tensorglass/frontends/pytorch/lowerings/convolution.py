"""Convolutions of any rank, plain and transposed."""

from collections.abc import Sequence
from typing import Any

from tensorglass.frontends.pytorch.lowerings.layers import multiply_matrices
from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.frontends.pytorch.lowerings.windows import over_window, per_axis, read_padded
from tensorglass.ir import pointwise as pw
from tensorglass.ir.convolution import Convolution, Slide
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, identity
from tensorglass.ir.sizes import Size, ceil_divide, product
from tensorglass.ir.types import DType


def _slides(counts: Shape, taps: Shape, *settings: Sequence[Size]) -> tuple[Slide, ...]:
    """`settings` are the strides, the dilations and the padding."""
    return tuple(map(Slide, counts, taps, *(per_axis(setting, len(taps)) for setting in settings)))


def _convolve(g: Lowering, x: Node, w: Node, slides: tuple[Slide, ...]) -> Node:
    """As `Convolution`, for any type."""
    if x.dtype is DType.F32 and 0 not in (*x.shape, *w.shape):
        return g.add(Convolution(slides), x, w)
    (groups, *taps, depth, columns), pixels = w.shape, (x.shape[0], *(slide.count for slide in slides))
    shape = (groups, *pixels, *taps, depth)
    group, image, *within, channel = identity(shape)
    places = map(Slide.position, slides, within, within[len(slides) :])
    patches = read_padded(g, x, shape, (image, *places, group * depth + channel), 0)
    rows = g.reshape(patches, (groups, product(pixels), product(taps) * depth))
    result = multiply_matrices(g, rows, g.reshape(w, (groups, rows.shape[-1], columns)))
    return g.reshape(g.move_axis(result, 0, 1), (*pixels, groups * columns))


def _overlap_and_add(g: Lowering, patches: Node, space: Shape, slides: tuple[Slide, ...]) -> Node:
    """From `patches[batch, *counts, *taps, channel]`, sum at each place of `space` the taps that `slides` put there."""
    # Without dilation only every stride-th tap can land on a place, and which they are is known.
    window = tuple(ceil_divide(s.taps, s.stride) if s.dilation == 1 else s.taps for s in slides)

    def tap(shape: Shape, at: Index) -> Node:
        image, *places, channel = identity(shape)[: len(space) + 2]
        taps, origins, misses = [], [], []
        for slide, place, n in zip(slides, places, at, strict=True):
            taps.append((place + slide.before) % slide.stride + n * slide.stride if slide.dilation == 1 else n)
            moved = place + slide.before - taps[-1] * slide.dilation
            origins.append(moved // slide.stride)
            misses.append(-(moved % slide.stride))
        return read_padded(g, patches, shape, (image, *origins, *taps, channel), 0, *misses)

    return over_window(g, "sum", (patches.shape[0], *space, patches.shape[-1]), window, tap)


def _transposed(g: Lowering, x: Node, w: Node, groups: Size, space: Shape, slides: tuple[Slide, ...]) -> Node:
    """Multiply each pixel by every tap at once, then add up what lands on each place. No zero is multiplied."""
    depth, columns, taps = w.shape[0] // groups, w.shape[1], w.shape[2:]
    matrices = g.reshape(g.move_axis(w, 1, -1), (groups, *[1] * len(taps), depth, product(taps) * columns))
    products = _convolve(g, x, matrices, tuple(Slide(slide.count, 1) for slide in slides))
    patches = g.move_axis(g.reshape(products, (*x.shape[:-1], groups, *taps, columns)), x.rank - 1, -2)
    return _overlap_and_add(g, g.reshape(patches, (*x.shape[:-1], *taps, groups * columns)), space, slides)


@lowers("convolution _convolution")
def convolution(
    g: Lowering,
    x: Node,
    w: Node,
    bias: Node | None,
    strides: list[Size],
    padding: list[Size] | str,
    dilations: list[Size],
    transposed: bool,
    _: Any,
    groups: Size,
    *__: Any,
) -> Node:
    taps = w.shape[2:]
    space = g.result.shape[-len(taps) :]
    if isinstance(padding, str):
        spans = (d * (k - 1) for d, k in zip(per_axis(dilations, len(taps)), taps, strict=True))
        padding = [span // 2 if padding == "same" else 0 for span in spans]
    x, w = g.operand(x), g.operand(w)
    x = g.move_axis(x if x.rank == w.rank else g.reshape(x, (1, *x.shape)), 1, -1)
    for extent in (*space, *x.shape[1:-1]):
        g.require(extent - 1, "the input is smaller than the kernel")
    if transposed:
        result = _transposed(g, x, w, groups, space, _slides(x.shape[1:-1], taps, strides, dilations, padding))
    else:
        w = g.permute(g.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:])), (0, *range(3, w.rank + 1), 2, 1))
        result = _convolve(g, x, w, _slides(space, taps, strides, dilations, padding))
    result = result if bias is None else g.apply(pw.ADD, result, g.operand(bias))
    return g.reshape(g.move_axis(result, -1, 1), g.result.shape)


@lowers("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def plain(g: Lowering, x: Node, w: Node, bias: Any, strides: Any, padding: Any, dilations: Any, groups: Size) -> Node:
    return convolution(g, x, w, bias, strides, padding, dilations, False, None, groups)


@lowers("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def transposed(
    g: Lowering, x: Node, w: Node, bias: Any, strides: Any, padding: Any, _: Any, groups: Size, dilations: Any
) -> Node:
    return convolution(g, x, w, bias, strides, padding, dilations, True, None, groups)


def _patch_slides(space: Shape, *settings: Sequence[Size]) -> tuple[Slide, ...]:
    taps, dilations, padding, strides = (per_axis(setting, 2) for setting in settings)
    spans = zip(space, taps, dilations, padding, strides, strict=True)
    counts = tuple((extent + 2 * p - d * (k - 1) - 1) // s + 1 for extent, k, d, p, s in spans)
    return _slides(counts, tuple(taps), strides, dilations, padding)


@lowers("im2col")
def unfold(g: Lowering, x: Node, *settings: Sequence[Size]) -> Node:
    down, across = _patch_slides(x.shape[-2:], *settings)
    shape = (*x.shape[:-2], down.taps, across.taps, down.count, across.count)
    *outer, i, j, row, column = identity(shape)
    patches = read_padded(g, x, shape, (*outer, down.position(row, i), across.position(column, j)), 0)
    return g.reshape(patches, g.result.shape)


@lowers("col2im")
def fold(g: Lowering, x: Node, _: Any, *settings: Sequence[Size]) -> Node:
    *_, channels, height, width = g.result.shape
    down, across = slides = _patch_slides((height, width), *settings)
    shape = (product(x.shape[:-2]), channels, down.taps, across.taps, down.count, across.count)
    patches = g.permute(g.reshape(g.operand(x), shape), (0, 4, 5, 2, 3, 1))
    return g.reshape(g.move_axis(_overlap_and_add(g, patches, (height, width), slides), -1, 1), g.result.shape)
