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


def _windows(
    counts: Shape, taps: Shape, strides: Sequence[Size], dilations: Sequence[Size], padding: Sequence[Size]
) -> tuple[Window, ...]:
    """Build the `Window` of each spatial axis, which has `taps` taps and takes `counts` positions."""
    settings = [per_axis(setting, len(taps)) for setting in (strides, dilations, padding)]
    return tuple(map(Window, counts, taps, *settings))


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
    """Lower a convolution, plain or transposed, to a channels-last one between two transposes."""
    taps = w.shape[2:]
    output_size = g.result.shape[-len(taps) :]
    if isinstance(padding, str):
        reaches = [dilation * (k - 1) for dilation, k in zip(per_axis(dilations, len(taps)), taps, strict=True)]
        padding = [reach // 2 if padding == "same" else 0 for reach in reaches]
    x = g.operand(x)
    w = g.operand(w)
    if x.rank != w.rank:  # It has no batch axis.
        x = g.reshape(x, (1, *x.shape))
    x = g.move_axis(x, 1, -1)
    input_size = x.shape[1:-1]
    for extent in (*output_size, *input_size):
        g.require(extent - 1, "the input is smaller than the kernel")
    if transposed:
        windows = _windows(input_size, taps, strides, dilations, padding)
        result = convolve_transposed(g, x, w, groups, output_size, windows)
    else:
        windows = _windows(output_size, taps, strides, dilations, padding)
        result = convolve(g, x, grouped_weights(g, w, groups), windows)
    if bias is not None:
        result = g.apply(pw.ADD, result, g.operand(bias))
    return g.reshape(g.move_axis(result, -1, 1), g.result.shape)


@lowers("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def conv(g: Lowering, x: Node, w: Node, bias: Any, strides: Any, padding: Any, dilations: Any, groups: Size) -> Node:
    return convolution(g, x, w, bias, strides, padding, dilations, False, None, groups)


@lowers("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def conv_transpose(
    g: Lowering, x: Node, w: Node, bias: Any, strides: Any, padding: Any, _: Any, groups: Size, dilations: Any
) -> Node:
    return convolution(g, x, w, bias, strides, padding, dilations, True, None, groups)


def _patch_windows(image_size: Shape, *settings: Sequence[Size]) -> tuple[Window, ...]:
    """Build the two windows of `im2col` or `col2im`, whose `settings` are the size, dilation, padding and stride."""
    taps, dilations, padding, strides = (per_axis(setting, 2) for setting in settings)
    counts = []
    for extent, k, dilation, pad, stride in zip(image_size, taps, dilations, padding, strides, strict=True):
        counts.append((extent + 2 * pad - dilation * (k - 1) - 1) // stride + 1)
    return _windows(tuple(counts), tuple(taps), strides, dilations, padding)


@lowers("im2col")
def im2col(g: Lowering, x: Node, *settings: Sequence[Size]) -> Node:
    """Lower `F.unfold`, which makes a column of each patch of a zero-padded image."""
    down, across = _patch_windows(x.shape[-2:], *settings)
    shape = (*x.shape[:-2], down.taps, across.taps, down.count, across.count)
    *outer, i, j, row, column = identity(shape)
    patches = read_padded(g, x, shape, (*outer, down.position(row, i), across.position(column, j)), 0)
    return g.reshape(patches, g.result.shape)


@lowers("col2im")
def col2im(g: Lowering, x: Node, _: Any, *settings: Sequence[Size]) -> Node:
    """Lower `F.fold`, which puts patches back into an image and sums them where they overlap."""
    *_, channels, height, width = g.result.shape
    windows = _patch_windows((height, width), *settings)
    down, across = windows
    shape = (product(x.shape[:-2]), channels, down.taps, across.taps, down.count, across.count)
    patches = g.permute(g.reshape(g.operand(x), shape), (0, 4, 5, 2, 3, 1))
    image = overlap_and_add(g, patches, (height, width), windows)
    return g.reshape(g.move_axis(image, -1, 1), g.result.shape)
