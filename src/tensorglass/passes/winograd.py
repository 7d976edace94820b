"""Rewrites 3 by 3 convolutions in Winograd's form, where that pays for its transforms and its larger weights."""

import functools
from dataclasses import replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution
from tensorglass.ir.encodings import encoding_of
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import MatMul
from tensorglass.ir.sizes import product, typical
from tensorglass.ir.types import DType
from tensorglass.ir.winograd import (
    FILTER_SIZE,
    INPUT_PATCH,
    Matrix,
    WinogradInput,
    WinogradOutput,
    patches_of,
    transforms,
)
from tensorglass.passes.constants import constant_nodes

# The matmuls' work grows with the product of the input and output channels, and the transforms' with their sum. Below
# this ratio of the two, which 32 channels on both sides have, the transforms cost more than the matmuls save.
MIN_CHANNEL_RATIO = 16
# The weights grow fourfold, and with fewer patches to use them, reading them takes longer than direct convolution.
MIN_PATCHES = 16
# Up to this many pairs of channels the weights stay under 5 MiB, and come from the cache. Half the patches then do.
MAX_CACHED_CHANNEL_PAIRS = 1 << 15


def use_winograd(graph: Graph) -> Graph:
    """Replace each 3 by 3 convolution that would gain by it with Winograd's F(4x4, 3x3).

    `conv(x, w)` becomes `output_transform(input_transform(x) @ weight_transform(w))`, with one matmul for each of the
    36 points. Constant folding later computes the weights' transform once.
    """
    constants = constant_nodes(graph)
    weight_transform = functools.cache(_weight_transform)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        op = node.op
        if not isinstance(op, Convolution) or node.inputs[1] not in constants or not _suits_winograd(op, node):
            return None
        x, w = inputs
        pixels = node.shape[:-1]
        points = INPUT_PATCH**2
        in_channels, out_channels = w.shape[-2:]
        padding = (op.windows[0].before, op.windows[1].before)
        transformed_x = g.add(WinogradInput(pixels, padding), x)
        transformed_w = g.add(MatMul(), weight_transform(g), g.reshape(w, (FILTER_SIZE**2, in_channels * out_channels)))
        # The matmuls are expressed as one convolution with no spatial axes, in which each point is a group.
        patches = transformed_x.shape[1]
        rows = g.reshape(g.move_axis(transformed_x, 0, 1), (patches, points * in_channels))
        matrices = g.reshape(transformed_w, (points, in_channels, out_channels))
        return g.add(WinogradOutput(pixels), g.add(Convolution(()), rows, matrices))

    return rewrite(graph, rule)


def forbid_winograd(graph: Graph) -> Graph:
    """Mark every convolution as `direct`, so that `use_winograd` leaves it alone.

    The mark is on the traced graph itself, so it still holds when a saved engine is compiled again.
    """

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        return g.add(replace(node.op, direct=True), *inputs) if isinstance(node.op, Convolution) else None

    return rewrite(graph, rule)


def allows_winograd(op: Convolution, w: Node) -> bool:
    """Tell whether a convolution is ungrouped, in float32, free to use Winograd's method and wide enough to gain."""
    groups, *_, in_channels, out_channels = w.shape
    return (
        (groups, op.precision, op.direct) == (1, "float32", False)
        and w.dtype is DType.F32
        and encoding_of(w) is None  # The transformed weights would be four times as large, or more.
        and isinstance(in_channels, int)
        and isinstance(out_channels, int)
        and in_channels * out_channels >= MIN_CHANNEL_RATIO * (in_channels + out_channels)
    )


def _suits_winograd(op: Convolution, node: Node) -> bool:
    """Tell whether a convolution is a plain 3 by 3 one, with enough channels and patches to gain."""
    w = node.inputs[1]
    is_plain = [(window.taps, window.stride, window.dilation) for window in op.windows] == [(FILTER_SIZE, 1, 1)] * 2
    if not is_plain or not allows_winograd(op, w):
        return False
    patches = typical(product(patches_of(node.shape[:-1])))
    if typical(product(w.shape[-2:])) > MAX_CACHED_CHANNEL_PAIRS:
        return patches >= MIN_PATCHES
    # A dynamic image's typical size may be a guess, and with these weights a small image loses little.
    is_dynamic = not isinstance(product(node.shape[1:-1]), int)
    return is_dynamic or patches >= MIN_PATCHES // 2


def literal_matrix(g: GraphBuilder, matrix: Matrix) -> Node:
    """Build a constant matrix. The IR has no literal arrays, so each nonzero entry is selected by its position."""
    shape = (len(matrix), len(matrix[0]))
    positions = g.reshape(g.positions((product(shape),), 0), shape)
    table = g.full(shape, 0, DType.F32)
    for position, value in enumerate(value for row in matrix for value in row):
        if value:
            table = g.apply(pw.Where(), g.apply(pw.EQUAL, positions, position), value, table)
    return g.add(pw.Copy(), table)


def _weight_transform(g: GraphBuilder) -> Node:
    """Build the `[36, 9]` matrix that applies Winograd's weight transform along both spatial axes at once."""
    _, matrix, _ = transforms()
    table = literal_matrix(g, matrix)
    kronecker = g.apply(
        pw.MULTIPLY,
        g.reshape(table, (INPUT_PATCH, 1, FILTER_SIZE, 1)),
        g.reshape(table, (1, INPUT_PATCH, 1, FILTER_SIZE)),
    )
    return g.reshape(kronecker, (INPUT_PATCH**2, FILTER_SIZE**2))
