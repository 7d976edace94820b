"""Moves the reshape of a scatter's result ahead of the scatter, where the result would otherwise be copied."""

from dataclasses import replace

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import flatten, unflatten
from tensorglass.ir.operators import Scatter, ViewOp


def scatter_into_outputs(graph: Graph) -> Graph:
    """Replace an output `reshape(scatter(table))` with `scatter(reshape(table))`, which writes the output's own buffer.

    `put` and `max_unpool2d` have this form, since their indices count through several axes.
    """
    reshapes = {node for node in graph.outputs if _reshapes_a_scatter(node)}
    if not reshapes:
        return graph
    users = graph.users()
    results = set(graph.results())

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if node not in reshapes or users[node.base] != [node] or node.base in results:
            return None
        (scatter,) = inputs
        assert isinstance(scatter.op, Scatter)
        table, *operands = scatter.inputs
        g.sources = scatter.sources
        index = unflatten(flatten(scatter.op.index, table.shape), node.shape)
        return g.add(replace(scatter.op, index=index), g.reshape(table, node.shape), *operands)

    return rewrite(graph, rule)


def _reshapes_a_scatter(node: Node) -> bool:
    return isinstance(node.op, ViewOp) and isinstance(node.base.op, Scatter) and node.op.keeps_order(node.base.type)
