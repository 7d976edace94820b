"""Spells softmax and the norms out in reductions, so that they fuse with their neighbours like any other."""

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import LayerNorm, RmsNorm, Softmax


def expand_normalizations(graph: Graph) -> Graph:
    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        last = [node.rank - 1]
        match node.op, inputs:
            case Softmax(), [x]:
                powers = g.apply(pw.EXP, g.apply(pw.SUBTRACT, x, g.reduce("max", x, last)))
                return g.apply(pw.MULTIPLY, powers, g.apply(pw.DIVIDE, 1, g.reduce("sum", powers, last)))
            case LayerNorm(eps=eps), [x]:
                # Centring first keeps the variance exact when the mean dwarfs the spread.
                return _unit_power(g, g.apply(pw.SUBTRACT, x, g.mean(x, last)), eps)
            case RmsNorm(eps=eps), [x]:
                return _unit_power(g, x, eps)
        return None

    return rewrite(graph, rule)


def _unit_power(g: GraphBuilder, x: Node, eps: float) -> Node:
    power = g.mean(g.apply(pw.MULTIPLY, x, x), [x.rank - 1])
    return g.apply(pw.MULTIPLY, x, g.apply(pw.RSQRT, g.apply(pw.ADD, power, eps)))
