"""Convolutions of any rank, plain and transposed."""

from collections.abc import Sequence
from typing import Any

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers, per_axis
from tensorglass.frontends.shared.convolution import convolve, convolve_transposed, grouped_weights, overlap_and_add
from tensorglass.frontends.shared.windows import read_padded
from tensorglass.ir import pointwise as pw
from tensorglass.ir.convolution import Window
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.sizes import Size, product


def _slides(counts: Shape, taps: Shape, *settings: Sequence[Size]) -> tuple[Window, ...]:
    """`settings` are the strides, the dilations and the padding."""
    return tuple(map(Window, counts, taps, *(per_axis(setting, len(taps)) for setting in settings)))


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
        result = convolve_transposed(g, x, w, groups, space, _slides(x.shape[1:-1], taps, strides, dilations, padding))
    else:
        result = convolve(g, x, grouped_weights(g, w, groups), _slides(space, taps, strides, dilations, padding))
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


def _patch_slides(space: Shape, *settings: Sequence[Size]) -> tuple[Window, ...]:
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
    return g.reshape(g.move_axis(overlap_and_add(g, patches, (height, width), slides), -1, 1), g.result.shape)
