"""Concatenations that are too long to fuse."""

from tensorglass.ir.builder import MAX_FUSED_PIECES, GraphBuilder, replaced, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Concat, Scatter
from tensorglass.ir.sizes import Size


def split_long_concatenations(graph: Graph) -> Graph:
    def rule(g: GraphBuilder, node: Node, pieces: list[Node]) -> Node | None:
        if not isinstance(node.op, Concat) or len(pieces) <= MAX_FUSED_PIECES:
            return None
        result, axis = g.full(node.shape, 0, node.dtype), node.op.axis
        start: Size = 0
        for x in pieces:
            index = replaced(identity(x.shape), axis, identity(x.shape)[axis] + start)
            result = g.add(Scatter(index, (), wraps=False), result, x)
            start += x.shape[axis]
        return result

    return rewrite(graph, rule)
