"""Merges matmuls whose right operands are constant."""

from dataclasses import replace

from tensorglass.ir.builder import MAX_FUSED_PIECES, GraphBuilder, rewrite
from tensorglass.ir.graph import Graph, Node, merged_sources
from tensorglass.ir.operators import MatMul, Operator, ViewOp
from tensorglass.ir.pointwise import Elementwise
from tensorglass.passes.constants import constant_nodes


def merge_projections(graph: Graph) -> Graph:
    """Turn matmuls that share their left operand, such as attention's Q, K and V, into one wider matmul."""
    constants, users = constant_nodes(graph), graph.users()
    siblings: dict[tuple[Node, Operator], list[Node]] = {}
    for node in graph.nodes:
        fixed = has_fixed_weight(node, constants) and constants.issuperset(node.inputs[2:])
        if fixed and not _has_epilogue(node, users):
            siblings.setdefault((node.inputs[0], node.op), []).append(node)
    groups = [
        nodes[n : n + MAX_FUSED_PIECES] for nodes in siblings.values() for n in range(0, len(nodes), MAX_FUSED_PIECES)
    ]
    group_of = {node: group for group in groups if len(group) > 1 for node in group}
    merged: dict[Node, Node] = {}

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if (group := group_of.get(node)) is None:
            return None
        if node is group[0]:
            g.sources = merged_sources(group)
            operands = [g.concat([member.inputs[1] for member in group], 1)]
            if any(member.inputs[2:] for member in group):
                biases = [m.inputs[2] if m.inputs[2:] else g.full(m.shape[-1:], 0, m.dtype) for m in group]
                operands.append(g.concat(biases, 0))
            merged[node] = g.add(node.op, inputs[0], *operands)
            g.sources = node.sources
        start = sum(member.shape[-1] for member in group[: group.index(node)])
        return g.slice(merged[group[0]], -1, start, node.shape[-1])

    # With the constants first, every sibling's weight exists by the time the first sibling is met.
    return rewrite(replace(graph, nodes=sorted(graph.nodes, key=lambda node: node not in constants)), rule)


def has_fixed_weight(node: Node, constants: set[Node]) -> bool:
    return (
        isinstance(node.op, MatMul)
        and node not in constants
        and node.inputs[1] in constants
        and node.inputs[1].rank == 2
    )


def _has_epilogue(node: Node, users: dict[Node, list[Node]]) -> bool:
    """Merging would cost such a matmul its fused activation, which is worth more."""
    reshapes = [u for u in users[node] if isinstance(u.op, ViewOp) and u.op.keeps_order(node.type)]
    rows = [node, *(view for view in reshapes if view.shape[-1:] == node.shape[-1:])]
    return any(isinstance(user.op, Elementwise) for row in rows for user in users[row])
