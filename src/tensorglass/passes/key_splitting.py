"""Splits paged attention's keys among threads, as in Flash-Decoding, so that even one token has many tasks."""

from dataclasses import asdict

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.paging import MergedAttention, PagedAttention, PartialAttention


def split_keys(graph: Graph) -> Graph:
    """Replace each `PagedAttention` with a step that computes partitions of its keys, and one that merges them."""

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if type(node.op) is not PagedAttention:
            return None
        attributes = asdict(node.op)
        partials = g.add(PartialAttention(**attributes), *inputs)
        return g.add(MergedAttention(**attributes), *inputs, partials)

    has_paging = any(isinstance(node.op, PagedAttention) for node in graph.nodes)
    return rewrite(graph, rule) if has_paging else graph
