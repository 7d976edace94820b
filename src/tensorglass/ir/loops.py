"""Finds the region of each loop in a flat graph, and orders the nodes so that every region is in one piece."""

from collections.abc import Mapping

from tensorglass.ir.branches import BranchPath
from tensorglass.ir.control import LoopHead, Repeat
from tensorglass.ir.graph import Graph, Node


def nest_loops(graph: Graph, paths: Mapping[Node, BranchPath]) -> list[Node]:
    """List the nodes in order, but with those that a loop does not change moved to before its head.

    `paths` are the nodes' branch conditions, which they depend on too.
    """
    if not any(isinstance(node.op, LoopHead) for node in graph.nodes):
        return graph.nodes
    operands_of = graph.dependencies()
    # The heads of the loops around each node, the outermost first.
    enclosing: dict[Node, tuple[Node, ...]] = {}
    regions: dict[tuple[Node, ...], list[Node]] = {(): []}
    for node in graph.nodes:
        conditions = [condition for condition, _ in paths.get(node, ())]
        heads = max((enclosing[x] for x in (*operands_of(node), *conditions)), key=len, default=())
        if isinstance(node.op, LoopHead):
            heads = (*heads, node)
        regions.setdefault(heads, []).append(node)
        if isinstance(node.op, Repeat):
            regions.setdefault(heads[:-1], []).extend(regions.pop(heads))
            heads = heads[:-1]
        enclosing[node] = heads
    return regions[()]
