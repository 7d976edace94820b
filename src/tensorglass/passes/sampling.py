"""Writes grid sampling out as gathers, for a backend that has no kernel for it."""

import functools
import itertools
from collections.abc import Iterable

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Gather
from tensorglass.ir.sampling import GridSample, SampleTap
from tensorglass.ir.sizes import Axis
from tensorglass.ir.types import DType


def expand_sampling(graph: Graph) -> Graph:
    """Replace each `GridSample` with a weighted sum that has one gather for each combination of taps."""

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        return _weighted_gathers(g, node.op, *inputs) if isinstance(node.op, GridSample) else None

    return rewrite(graph, rule)


def _weighted_gathers(g: GraphBuilder, op: GridSample, x: Node, grid: Node) -> Node:
    images, channels, *space = x.shape
    shape = (images, channels, *grid.shape[1:-1])
    lookups = tuple(Axis(f"k{n}", length) for n, length in enumerate(space))
    gather = Gather((*identity(shape)[:2], *(lookup.expr for lookup in lookups)), lookups, wraps=False)

    def combine(formula: pw.Formula, operands: Iterable[Node]) -> Node:
        return functools.reduce(functools.partial(g.apply, formula), operands)

    def tap_along(axis: int, tap: int) -> tuple[Node, Node, Node]:
        """Give a tap's pixel, whether that is inside the image, and its weight."""
        coordinates = g.move_axis(g.slice(grid, -1, len(space) - 1 - axis, 1), -1, 1)
        operands = (coordinates, g.scalar(space[axis], grid.dtype))
        position = g.apply(SampleTap(op, tap, "position"), *operands)
        is_near = combine(pw.AND, [g.apply(pw.GREATER_EQUAL, position, 0), g.apply(pw.LESS, position, operands[1])])
        pixel = g.cast(g.apply(pw.Where(), is_near, position, 0), DType.I64)
        return pixel, is_near, g.cast(g.apply(SampleTap(op, tap, "weight"), *operands), x.dtype)

    terms = []
    for corner in itertools.product(*([tap_along(axis, tap) for tap in range(op.taps)] for axis in range(len(space)))):
        pixels, insides, weights = zip(*corner, strict=True)
        values = g.add(gather, x, *(g.broadcast(pixel, shape) for pixel in pixels))
        # A weight of zero would not hide a NaN in the pixel that is read instead.
        values = g.apply(pw.Where(), combine(pw.AND, insides), values, 0)
        terms.append(values if op.mode == "nearest" else g.apply(pw.MULTIPLY, values, combine(pw.MULTIPLY, weights)))
    return combine(pw.ADD, terms)
