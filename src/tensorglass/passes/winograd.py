"""Rewrites 3 by 3 convolutions in Winograd's form, where that pays for its transforms and its larger weights."""

from dataclasses import replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import MatMul
from tensorglass.ir.sizes import product, typical
from tensorglass.ir.types import DType
from tensorglass.ir.winograd import POINTS, TAPS, WinogradInput, WinogradOutput, patches_of, transforms
from tensorglass.passes.constants import constant_nodes

# With fewer channels the transforms cost more than the products save. They come in whole vectors of any width.
MIN_CHANNELS, CHANNEL_MULTIPLE = 48, 16
# The weights grow fourfold, and with fewer patches to use them, reading them takes longer than the direct sum.
MIN_PATCHES = 16


def use_winograd(graph: Graph) -> Graph:
    constants = constant_nodes(graph)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if not isinstance(op := node.op, Convolution) or node.inputs[1] not in constants or not _pays(op, node):
            return None
        (x, w), pixels, points = inputs, node.shape[:-1], POINTS**2
        spread = g.add(WinogradInput(pixels, (op.windows[0].before, op.windows[1].before)), x)
        patches, (depth, columns) = spread.shape[1], w.shape[-2:]
        mixed = g.add(MatMul(), _weight_transform(g), g.reshape(w, (TAPS**2, depth * columns)))
        # Each point is a group of its own, in a convolution of one tap.
        rows, matrices = (
            g.reshape(g.move_axis(spread, 0, 1), (patches, points * depth)),
            g.reshape(mixed, (points, depth, columns)),
        )
        return g.add(WinogradOutput(pixels), g.add(Convolution(()), rows, matrices))

    return rewrite(graph, rule)


def forbid_winograd(graph: Graph) -> Graph:
    """Marks the traced graph itself, so that it holds when a saved engine is compiled again."""

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        return g.add(replace(node.op, direct=True), *inputs) if isinstance(node.op, Convolution) else None

    return rewrite(graph, rule)


def _pays(op: Convolution, node: Node) -> bool:
    groups, *_, depth, columns = node.inputs[1].shape
    return (
        [(slide.taps, slide.stride, slide.dilation) for slide in op.windows] == [(TAPS, 1, 1)] * 2
        and (groups, op.precision, op.direct) == (1, "float32", False)
        and all(isinstance(n, int) and n >= MIN_CHANNELS and n % CHANNEL_MULTIPLE == 0 for n in (depth, columns))
        and typical(product(patches_of(node.shape[:-1]))) >= MIN_PATCHES
    )


def _weight_transform(g: GraphBuilder) -> Node:
    """`[point, tap]`, for both axes at once."""
    numbers = g.reshape(g.positions((POINTS * TAPS,), 0), (POINTS, TAPS))
    table = g.full(numbers.shape, 0, DType.F32)
    for number, value in enumerate(value for row in transforms()[1] for value in row):
        table = g.apply(pw.Where(), g.apply(pw.EQUAL, numbers, number), value, table) if value else table
    both = g.apply(pw.MULTIPLY, g.reshape(table, (POINTS, 1, TAPS, 1)), g.reshape(table, (1, POINTS, 1, TAPS)))
    return g.reshape(both, (POINTS**2, TAPS**2))
