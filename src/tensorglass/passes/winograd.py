"""Rewrites 3 by 3 convolutions in Winograd's form, where that pays for its transforms and its larger weights."""

import functools
from collections.abc import Callable
from dataclasses import replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution
from tensorglass.ir.encodings import encoding_of
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.operators import MatMul
from tensorglass.ir.sizes import Size, ceil_divide, product, typical
from tensorglass.ir.types import DType
from tensorglass.ir.winograd import (
    FILTER_SIZE,
    INPUT_PATCH,
    TILE_PATCHES,
    Matrix,
    WinogradConvolution,
    WinogradInput,
    WinogradMatMul,
    WinogradOutput,
    patch_algorithm,
)
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.panels import as_matrices, in_panels, packed_locations

# The matmuls' work grows with the product of the input and output channels, and the transforms' with their sum. Below
# this ratio of the two, which 32 channels on both sides have, the transforms cost more than the matmuls save.
MIN_CHANNEL_RATIO = 16
# The weights grow fourfold, and with fewer patches to use them, reading them takes longer than direct convolution.
MIN_PATCHES = 16
# Up to this many pairs of channels the weights stay under 5 MiB, and come from the cache. Half the patches then do.
MAX_CACHED_CHANNEL_PAIRS = 1 << 15
# As one kernel, a task holds some two dozen transformed patches in L2, and so each may have this many elements.
MAX_PATCH_ELEMENTS = 6400
# Each such task reads all of the transformed weights, so there may be this many.
MAX_ONE_KERNEL_WEIGHTS = 1_700_000
# With fewer patches one kernel is no faster than three, and has too few tasks for many cores.
MIN_ONE_KERNEL_PATCHES = 96
# A stride of 2 saves under a third of the multiplications, which pays only with more patches. Times the pairs of
# channels, they must also make enough work to pay for the transforms' steps.
MIN_STRIDED_PATCHES = 40
MIN_STRIDED_WORK = 150_000
# Transforming one filter to all of its points takes as long as this many multiply-adds.
FILTER_TRANSFORM_COST = 60
# Where each call does that, the matmuls may take this share of a direct convolution's time. The patches' transforms and
# two more steps come on top.
MAX_MATMUL_SHARE = 0.8


def use_winograd(graph: Graph, panel_width: Callable[[int], int], lanes: int) -> Graph:
    """Replace each 3 by 3 convolution that would gain by it with one of three forms of Winograd's method.

    Each is `output_transform(input_transform(x) @ weight_transform(w))`, with one matmul for each point.

    - A layer of few channels and many patches is one `WinogradConvolution`.
    - Any other has a step for each transform, so that the matmuls between them can share out its weights.
    - Constant folding transforms those weights once. If too few patches would use them, a `WinogradMatMul` does so
      in each call instead.

    The target supplies `panel_width`, as for `pack_weights`, and the `lanes` of a vector.
    """
    constants = constant_nodes(graph)
    weight_transform = functools.cache(_weight_transform)
    locations: dict[str, Alias] = {}

    def transformed(g: GraphBuilder, w: Node, stride: int) -> Node:
        """Transform the filters to `[point, in, out]`."""
        channels = w.shape[-2:]
        by_point = g.add(MatMul(), weight_transform(g, stride), g.reshape(w, (FILTER_SIZE**2, product(channels))))
        return g.reshape(by_point, (by_point.shape[0], *channels))

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        op = node.op
        if not isinstance(op, Convolution) or node.inputs[1] not in constants or not _is_plain(op, node.inputs[1]):
            return None
        x, w = inputs
        pixels = node.shape[:-1]
        in_channels, columns = map(typical, w.shape[-2:])
        padding = (op.windows[0].before, op.windows[1].before)
        stride = typical(op.windows[0].stride)
        if _has_enough_patches(node, stride):
            matrices = transformed(g, w, stride)
            k = matrices.shape[0] * in_channels
            if _suits_one_kernel(node, stride):
                panels = in_panels(g, g.reshape(matrices, (1, k, columns)), panel_width(columns), pack_factor=1)
                return g.add(WinogradConvolution(pixels, padding, stride, columns), x, panels)
            by_point = g.add(WinogradInput(pixels, padding, stride), x)
            # The matmuls are expressed as one convolution with no spatial axes, in which each point is a group.
            rows = g.reshape(g.move_axis(by_point, 0, 1), (by_point.shape[1], k))
            return g.add(WinogradOutput(pixels, stride), g.add(Convolution(()), rows, matrices))
        if stride == 1 and _gains_with_plain_weights(node):
            filters = g.move_axis(w, -2, 1)
            panels = in_panels(g, as_matrices(g, filters), lanes, pack_factor=1)
            locations.update(packed_locations(filters, panels))
            by_patch = g.add(WinogradInput(pixels, padding, stride, by_patch=True), x)
            return g.add(WinogradOutput(pixels, stride), g.add(WinogradMatMul(columns), by_patch, panels))
        return None

    rewritten = rewrite(graph, rule)
    return replace(rewritten, weights=rewritten.weights | locations)


def forbid_winograd(graph: Graph) -> Graph:
    """Mark every convolution as `direct`, so that `use_winograd` leaves it alone.

    The mark is on the traced graph itself, so it still holds when a saved engine is compiled again.
    """

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        return g.add(replace(node.op, direct=True), *inputs) if isinstance(node.op, Convolution) else None

    return rewrite(graph, rule)


def allows_winograd(op: Convolution, w: Node, in_channels: Size = 0) -> bool:
    """Tell whether a convolution is ungrouped, in float32, free to use Winograd's method and wide enough to gain.

    `in_channels` are those that the transforms will see, if they are not the weight's.
    """
    groups, *_, out_channels = w.shape
    in_channels = in_channels or w.shape[-2]
    return (
        (groups, op.precision, op.direct) == (1, "float32", False)
        and w.dtype is DType.F32
        and encoding_of(w) is None  # The transformed weights would be four times as large, or more.
        and isinstance(in_channels, int)
        and isinstance(out_channels, int)
        and in_channels * out_channels >= MIN_CHANNEL_RATIO * (in_channels + out_channels)
    )


def _is_plain(op: Convolution, w: Node) -> bool:
    """Tell whether a convolution is a 3 by 3 one of stride 1 or 2, with enough channels to gain."""
    steps = [(window.taps, window.stride, window.dilation) for window in op.windows]
    return any(steps == [(FILTER_SIZE, stride, 1)] * 2 for stride in (1, 2)) and allows_winograd(op, w)


def _count_patches(node: Node, stride: int) -> int:
    return typical(product(patch_algorithm(stride).patches_of(node.shape[:-1])))


def _has_dynamic_image(node: Node) -> bool:
    """Tell whether the size of a convolution's image is dynamic, so that its typical size may be a guess."""
    return not isinstance(product(node.shape[1:-1]), int)


def _suits_one_kernel(node: Node, stride: int) -> bool:
    """Tell whether a convolution is narrow enough for one task to do all its parts, and makes enough such tasks."""
    in_channels, columns = map(typical, node.inputs[1].shape[-2:])
    patch_elements = patch_algorithm(stride).points ** 2 * in_channels
    if patch_elements > MAX_PATCH_ELEMENTS or patch_elements * columns > MAX_ONE_KERNEL_WEIGHTS:
        return False
    return _has_dynamic_image(node) or _count_patches(node, stride) >= MIN_ONE_KERNEL_PATCHES


def _has_large_weights(node: Node) -> bool:
    return typical(product(node.inputs[1].shape[-2:])) > MAX_CACHED_CHANNEL_PAIRS


def _has_enough_patches(node: Node, stride: int) -> bool:
    """Tell whether a convolution has enough patches to pay for reading the larger, transformed weights."""
    patches = _count_patches(node, stride)
    if stride != 1:
        work = patches * typical(product(node.inputs[1].shape[-2:]))
        return patches >= MIN_STRIDED_PATCHES and work >= MIN_STRIDED_WORK
    if _has_large_weights(node):
        return patches >= MIN_PATCHES
    return _has_dynamic_image(node) or patches >= MIN_PATCHES // 2  # With these weights a small image loses little.


def _gains_with_plain_weights(node: Node) -> bool:
    """Tell whether a convolution of few patches gains by Winograd's method even if each call transforms its weights."""
    patches = _count_patches(node, stride=1)
    tiles = ceil_divide(patches, TILE_PATCHES)
    cost = typical(patches * INPUT_PATCH**2 + tiles * FILTER_TRANSFORM_COST)
    direct_cost = typical(product(node.shape[:-1])) * FILTER_SIZE**2
    return _has_large_weights(node) and 0 < cost <= MAX_MATMUL_SHARE * direct_cost


def literal_matrix(g: GraphBuilder, matrix: Matrix) -> Node:
    """Build a constant matrix. The IR has no literal arrays, so each nonzero entry is selected by its position."""
    shape = (len(matrix), len(matrix[0]))
    positions = g.reshape(g.positions((product(shape),), 0), shape)
    table = g.full(shape, 0, DType.F32)
    for position, value in enumerate(value for row in matrix for value in row):
        if value:
            table = g.apply(pw.Where(), g.apply(pw.EQUAL, positions, position), value, table)
    return g.add(pw.Copy(), table)


def _weight_transform(g: GraphBuilder, stride: int) -> Node:
    """Build the `[point, 9]` matrix that applies Winograd's weight transform along both spatial axes at once."""
    algorithm = patch_algorithm(stride)
    table = literal_matrix(g, algorithm.weights)
    kronecker = g.apply(
        pw.MULTIPLY,
        g.reshape(table, (algorithm.points, 1, FILTER_SIZE, 1)),
        g.reshape(table, (1, algorithm.points, 1, FILTER_SIZE)),
    )
    return g.reshape(kronecker, (algorithm.points**2, FILTER_SIZE**2))
