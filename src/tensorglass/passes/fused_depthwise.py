"""Fuses a depthwise convolution with the matmul or the small convolution that produces its input."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution, Window
from tensorglass.ir.encodings import encoding_of
from tensorglass.ir.fused_depthwise import PackedFusedDepthwise, tile_pixels
from tensorglass.ir.graph import Alias, Graph, Node, merged_sources
from tensorglass.ir.operators import MatMul, ViewOp
from tensorglass.ir.sizes import product, typical
from tensorglass.ir.types import DType
from tensorglass.passes.cleanup import drop_dead_nodes
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.convolutions import as_patches
from tensorglass.passes.panels import as_depthwise, as_matrices, in_panels, packed_locations
from tensorglass.passes.post_ops import PostOpFinder, as_post_ops

# Fusing saves a fixed time for each element, while the halo that tasks compute twice costs in proportion to K. This is
# also where K stops being one block, so a fused sum has the bits of an unfused one.
MAX_K = 255
# The most input pixels that neighbouring windows may share along an axis, times K.
MAX_HALO_WORK = 1024
# With a longer stride, many of the matmul's results are never read.
MAX_STRIDE = 4
# The matmul's register tile is part of one row of the image, and fewer pixels don't hide the latency of an FMA.
MIN_WIDTH = 4
# A row's last tile may be partly idle. Fusing saves about this many multiply-adds for each element.
MAX_IDLE_WORK = 6


class _Block(NamedTuple):
    """Two layers to fuse, each listed with the nodes of its post-ops."""

    producer: list[Node]
    depthwise: list[Node]


def fuse_depthwise(graph: Graph, panel_width: Callable[[int], int], tile_rows: int) -> Graph:
    """Replace each `depthwise(x @ w)` that would gain by it with a `PackedFusedDepthwise`, and pack its weights.

    The target supplies `panel_width`, as for `pack_weights`, and the `tile_rows` of its main register tile.
    """
    if not any(map(_is_depthwise, graph.nodes)):
        return graph
    blocks = {block.depthwise[-1]: block for block in _find_blocks(graph, tile_rows)}
    new_inputs: dict[Node, list[Node]] = {}
    locations: dict[str, Alias] = {}

    def pack(g: GraphBuilder, w: Node) -> Node:
        panels = in_panels(g, as_matrices(g, w), panel_width(typical(w.shape[-1])), pack_factor=1)
        locations.update(packed_locations(w, panels))
        return panels

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        new_inputs[node] = inputs
        if node not in blocks:
            return None
        block = blocks[node]
        producer = block.producer[0]
        depthwise = block.depthwise[0]
        assert isinstance(depthwise.op, Convolution)

        g.sources = producer.sources
        x, w, *_ = new_inputs[producer]
        if isinstance(producer.op, Convolution):
            x = as_patches(g, x, producer.op.windows)
        else:
            w = g.reshape(w, (1, *w.shape))
        images, *space, columns = depthwise.inputs[0].shape
        x = g.reshape(x, (images, product(space[:-1]), space[-1], x.shape[-1]))
        panels = pack(g, w)
        bias = new_inputs[producer][2:]
        first, first_parameters = as_post_ops(g, block.producer, new_inputs, bias)

        g.sources = depthwise.sources
        _, filters = as_depthwise(g, *new_inputs[depthwise])
        filters = pack(g, filters)
        last, last_parameters = as_post_ops(g, block.depthwise, new_inputs)

        g.sources = merged_sources(y for y in (*block.producer, *block.depthwise) if not isinstance(y.op, ViewOp))
        rows, row = (Window(count=1, taps=1), *depthwise.op.windows)[-2:]
        op = PackedFusedDepthwise((rows, row), typical(columns), first, last)
        return g.reshape(g.add(op, x, panels, filters, *first_parameters, *last_parameters), node.shape)

    fused = rewrite(graph, rule)
    # The replaced layers are dropped now, or their weights would be packed again.
    return drop_dead_nodes(replace(fused, weights=fused.weights | locations))


def _find_blocks(graph: Graph, tile_rows: int) -> list[_Block]:
    constants = constant_nodes(graph)
    finder = PostOpFinder(graph)
    blocks = []
    for node in graph.nodes:
        if not _is_plain_layer(node, constants) or _is_depthwise(node):
            continue
        producer = finder.run_after(node)
        reader = finder.only_user(producer[-1])
        is_block = reader and _is_depthwise(reader) and _is_plain_layer(reader, constants)
        if reader and is_block and _gains(node, reader, tile_rows):
            blocks.append(_Block(producer, finder.run_after(reader)))
    return blocks


def _is_depthwise(node: Node) -> bool:
    """Tell whether `node` convolves each of several channels with one filter of its own."""
    if type(node.op) is not Convolution:
        return False
    w = node.inputs[1]
    return w.shape[0] != 1 and w.shape[-2:] == (1, 1)


def _is_plain_layer(node: Node, constants: set[Node]) -> bool:
    """Tell whether `node` is a float32 matmul or convolution of some data by a constant float32 weight."""
    if not isinstance(node.op, MatMul | Convolution) or node.op.precision != "float32" or node in constants:
        return False
    x, w, *_ = node.inputs
    is_empty = 0 in (*x.shape, *node.shape)
    return w in constants and w.dtype is DType.F32 and encoding_of(w) is None and not is_empty


def _gains(producer: Node, depthwise: Node, tile_rows: int) -> bool:
    """Tell whether the fused kernel takes these two layers, and is faster than a kernel for each."""
    assert isinstance(depthwise.op, Convolution)
    w = producer.inputs[1]
    if isinstance(producer.op, Convolution):
        is_one_matrix = w.shape[0] == 1 and producer.shape == depthwise.inputs[0].shape
    else:
        is_one_matrix = w.rank == 2
    k = typical(product(w.shape[:-1]))
    windows = depthwise.op.windows
    if not is_one_matrix or k > MAX_K or len(windows) not in (1, 2):
        return False
    for window in windows:
        if not all(isinstance(size, int) for size in (window.stride, window.dilation)):
            return False
        if typical(window.stride) > MAX_STRIDE or typical(window.span - window.stride) * k > MAX_HALO_WORK:
            return False
    row = depthwise.inputs[0].shape[-2]
    idle_pixels = -row % tile_pixels(row, tile_rows) if isinstance(row, int) else tile_rows // 2
    return typical(row) >= MIN_WIDTH and idle_pixels * k <= MAX_IDLE_WORK * typical(row)
