"""Rewrites convolutions along one axis in Winograd's form, which takes half of the multiplications or fewer."""

import functools
from collections.abc import Callable

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution, Window
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import MatMul
from tensorglass.ir.sizes import product, typical
from tensorglass.ir.winograd import FILTER_SIZE, OUTPUT_PATCH, WinogradLine, filter_chunks, transforms
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.panels import in_panels
from tensorglass.passes.winograd import MIN_PATCHES, allows_winograd, literal_matrix

# The transformed weights are twice the size, and are held beside the model's own. Larger layers than this come where
# sequences are short, and are then bound by reading their weights.
MAX_WEIGHTS = 1 << 20
# The patches that a task transforms only for the later chunks of its filter. With more, they outnumber its own.
MAX_HALO = 48


def use_winograd_on_lines(graph: Graph, panel_width: Callable[[int], int]) -> Graph:
    """Replace each 1-D convolution that would gain by it with a `WinogradLine`, and pack its transformed weights.

    A convolution of images counts if its filter is a single row, or a single column of images that are one pixel wide.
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
        if axis is None or not _suits_winograd(node.op, node.op.windows[axis - 1], x, w):
            return None
        window = node.op.windows[axis - 1]
        in_channels, columns = map(typical, w.shape[-2:])
        chunks, size = filter_chunks(window)
        filters = g.pad(g.reshape(w, (window.taps, in_channels * columns)), 0, 0, chunks * size - window.taps)
        by_tap = g.move_axis(g.reshape(filters, (chunks, size, in_channels * columns)), 1, 0)
        by_point = g.add(MatMul(), weight_transform(g, size), g.reshape(by_tap, (size, chunks * in_channels * columns)))
        matrix = g.reshape(by_point, (1, by_point.shape[0] * chunks * in_channels, columns))
        lines = g.reshape(x, (product(x.shape[:axis]), x.shape[axis], in_channels))
        result = g.add(WinogradLine(window, columns), lines, in_panels(g, matrix, panel_width(columns), 1))
        return g.reshape(result, node.shape)

    return rewrite(graph, rule)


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
