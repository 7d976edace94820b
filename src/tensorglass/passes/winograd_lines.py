"""Rewrites convolutions along one axis in Winograd's form, which takes half of the multiplications or fewer."""

import functools
from collections.abc import Callable

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution, Window
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import MatMul
from tensorglass.ir.pointwise import Copy
from tensorglass.ir.sizes import at_least, ceil_divide, maximum, product, typical
from tensorglass.ir.winograd import FILTER_SIZE, FINITE_POINTS, OUTPUT_PATCH, WinogradLine, filter_chunks, transforms
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.panels import in_panels
from tensorglass.passes.winograd import MIN_PATCHES, allows_winograd, literal_matrix

# The transformed weights are twice the size, and are held beside the model's own. Larger layers than this come where
# sequences are short, and are then bound by reading their weights.
MAX_WEIGHTS = 1 << 20
# The patches that a task transforms only for the later chunks of its filter. With more, they outnumber its own.
MAX_HALO = 48
# With more input channels than this, a layer is not a network's first, and copying its input would cost too much.
MAX_FIRST_CHANNELS = 4


def use_winograd_on_lines(graph: Graph, panel_width: Callable[[int], int]) -> Graph:
    """Replace each 1-D convolution that would gain by it with a `WinogradLine`, and pack its transformed weights.

    A convolution of images counts if its filter is a single row, or a single column of images that are one pixel wide.
    So does a first layer with a large filter, such as 7 by 7.
    """
    constants = constant_nodes(graph)

    @functools.cache
    def weight_transform(g: GraphBuilder, chunk_size: int) -> Node:
        _, matrix, _ = transforms(chunk_size)
        return literal_matrix(g, matrix)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if type(node.op) is not Convolution or node.inputs[1] not in constants:
            return None
        x, w = inputs
        axis = _line_axis(node.op, x)
        if axis is not None and _suits_winograd(node.op, node.op.windows[axis - 1], x, w):
            window = node.op.windows[axis - 1]
            lines = g.reshape(x, (product(x.shape[:axis]), x.shape[axis], x.shape[-1]))
        elif _is_large_first_layer(node.op, x, w):
            lines, w, window = _down_the_columns(g, node.op, x, w)
        else:
            return None
        in_channels, columns = map(typical, w.shape[-2:])
        chunks, size = filter_chunks(window)
        filters = g.pad(g.reshape(w, (window.taps, in_channels * columns)), 0, 0, chunks * size - window.taps)
        by_tap = g.move_axis(g.reshape(filters, (chunks, size, in_channels * columns)), 1, 0)
        by_point = g.add(MatMul(), weight_transform(g, size), g.reshape(by_tap, (size, chunks * in_channels * columns)))
        matrix = g.reshape(by_point, (1, by_point.shape[0] * chunks * in_channels, columns))
        result = g.add(WinogradLine(window, columns), lines, in_panels(g, matrix, panel_width(columns), 1))
        return g.reshape(result, node.shape)

    return rewrite(graph, rule)


def _is_large_first_layer(op: Convolution, x: Node, w: Node) -> bool:
    """Tell whether a convolution of images has few channels, and gains in the form of `_down_the_columns`."""
    if len(op.windows) != 2 or 0 in x.shape or typical(x.shape[-1]) > MAX_FIRST_CHANNELS:
        return False
    down, across = op.windows
    is_plain = all(
        isinstance(window.stride, int) and window.dilation == 1 and at_least(window.before, 0) for window in op.windows
    )
    if not is_plain:
        return False
    taps = typical(ceil_divide(down.taps, down.stride))
    k = typical(across.taps * down.stride * x.shape[-1])
    return (
        taps in FINITE_POINTS
        and allows_winograd(op, w, in_channels=k)
        and typical(down.count) >= 2 * OUTPUT_PATCH
        and typical(down.count * across.count) >= MIN_PATCHES * OUTPUT_PATCH
    )


def _down_the_columns(g: GraphBuilder, op: Convolution, x: Node, w: Node) -> tuple[Node, Node, Window]:
    """Express a convolution of images as one of stride 1 along a line, and give its two operands and its window.

    The rows of the image are interleaved in groups of the stride. What a row of the filter reads of one such group is
    then contiguous, and counts as the channels of one position. The next tap is a whole row of positions further on.
    """
    down, across = op.windows
    stride = down.stride
    images, height, width, channels = x.shape
    columns = w.shape[-1]
    taps = ceil_divide(down.taps, stride)
    groups = down.count + taps - 1
    padded = g.pad(x, 1, down.before, maximum(groups * stride - down.before - height, 0))
    padded = g.slice(padded, 1, 0, groups * stride)
    padded = g.pad(padded, 2, across.before, maximum(across.end - width, 0))
    by_group = g.reshape(padded, (images, groups, stride, padded.shape[2], channels))
    interleaved = g.add(Copy(), g.move_axis(by_group, 2, 3))
    rows = g.reshape(interleaved, (images, groups, padded.shape[2] * stride * channels))
    k = across.taps * stride * channels
    shape = (images, groups * across.count, k)
    image, position, element = identity(shape)
    start = (position - position // across.count * across.count) * across.stride * stride * channels
    lines = g.view(rows, shape, (image, position // across.count, start + element))

    padded_w = g.pad(w, 1, 0, taps * stride - down.taps)
    by_tap = g.move_axis(g.reshape(padded_w, (taps, stride, across.taps, channels, columns)), 1, 2)
    return lines, g.reshape(by_tap, (taps, k, columns)), Window(down.count * across.count, taps, dilation=across.count)


def _line_axis(op: Convolution, x: Node) -> int | None:
    """Find the one axis of `x` along which the filter slides, if no other axis comes between it and the channels."""
    sliding = [n for n, window in enumerate(op.windows, 1) if window != Window(count=x.shape[n], taps=1)]
    if len(sliding) != 1 or product(x.shape[sliding[0] + 1 : -1]) != 1:
        return None
    return sliding[0]


def _suits_winograd(op: Convolution, window: Window, x: Node, w: Node) -> bool:
    """Tell whether a 1-D convolution has a stride of 1, and enough taps, channels and patches to gain."""
    chunks, _ = filter_chunks(window)
    return (
        allows_winograd(op, w)
        and window.stride == 1
        and typical(window.taps) >= FILTER_SIZE
        and isinstance(window.dilation, int)
        and (chunks - 1) * window.dilation <= MAX_HALO
        and typical(w.type.count) <= MAX_WEIGHTS
        and typical(window.count) >= 2 * OUTPUT_PATCH * typical(window.dilation)  # Each phase ends in a partial patch.
        and typical(product(x.shape[:-1])) >= MIN_PATCHES * OUTPUT_PATCH
    )
