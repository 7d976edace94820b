"""Decomposes softmax, layer norm and RMS norm, so that they fuse with their neighbours like any other reduction."""

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import LayerNorm, RmsNorm, Softmax


def expand_normalizations(graph: Graph) -> Graph:
    """Replace `Softmax`, `LayerNorm` and `RmsNorm` with reductions and pointwise operators.

    For example, `softmax(x)` becomes `e * (1 / sum(e))`, where `e = exp(x - max(x))`.
    """

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        last = [node.rank - 1]
        match node.op, inputs:
            case Softmax(), [x]:
                row_max = g.reduce("max", x, last)
                exponentials = g.apply(pw.EXP, g.apply(pw.SUBTRACT, x, row_max))
                row_sum = g.reduce("sum", exponentials, last)
                return g.apply(pw.MULTIPLY, exponentials, g.apply(pw.DIVIDE, 1, row_sum))
            case LayerNorm(eps=eps), [x]:
                # Centring first keeps the variance exact when the mean dwarfs the spread.
                return _divide_by_rms(g, g.apply(pw.SUBTRACT, x, g.mean(x, last)), eps)
            case RmsNorm(eps=eps), [x]:
                return _divide_by_rms(g, x, eps)
        return None

    return rewrite(graph, rule)


def _divide_by_rms(g: GraphBuilder, x: Node, eps: float) -> Node:
    mean_square = g.mean(g.apply(pw.MULTIPLY, x, x), [x.rank - 1])
    return g.apply(pw.MULTIPLY, x, g.apply(pw.RSQRT, g.apply(pw.ADD, mean_square, eps)))
