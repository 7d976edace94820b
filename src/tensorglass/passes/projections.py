"""Horizontal fusion: merges linear layers that read the same input into one wider matmul."""

from dataclasses import replace

from tensorglass.ir.builder import MAX_FUSED_PIECES, GraphBuilder, rewrite
from tensorglass.ir.encodings import Encoding, encoding_of
from tensorglass.ir.graph import Graph, Node, merged_sources
from tensorglass.ir.operators import MatMul, Operator, ViewOp
from tensorglass.ir.pointwise import Elementwise
from tensorglass.passes.constants import constant_nodes


def merge_projections(graph: Graph) -> Graph:
    """Merge matmuls that have the same left operand and constant weights, such as attention's Q, K and V, into one.

    `x @ a` and `x @ b` become two slices of `x @ concat(a, b)`. Constant folding then does the concatenation once.
    """
    constants = constant_nodes(graph)
    group_of = {node: group for group in _sibling_groups(graph, constants) for node in group}
    merged: dict[Node, Node] = {}

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        group = group_of.get(node)
        if group is None:
            return None
        if node is group[0]:
            g.sources = merged_sources(group)
            merged[node] = _merged_matmul(g, inputs[0], group)
            g.sources = node.sources
        start = sum(member.shape[-1] for member in group[: group.index(node)])
        return g.slice(merged[group[0]], -1, start, node.shape[-1])

    # With the constants first, every sibling's weight exists by the time the first sibling is met.
    constants_first = sorted(graph.nodes, key=lambda node: node not in constants)
    return rewrite(replace(graph, nodes=constants_first), rule)


def _sibling_groups(graph: Graph, constants: set[Node]) -> list[list[Node]]:
    """List the groups of matmuls to merge. Each has from two to `MAX_FUSED_PIECES` members."""
    users = graph.users()
    siblings: dict[tuple[Node, Operator, Encoding | None], list[Node]] = {}
    for node in graph.nodes:
        has_constant_parameters = has_constant_weight(node, constants) and constants.issuperset(node.inputs[2:])
        if not has_constant_parameters or _has_epilogue(node, users):
            continue
        encoding = encoding_of(node.inputs[1])
        if encoding is None or encoding.dtype.is_float:  # Integers would lose their scales' layout.
            siblings.setdefault((node.inputs[0], node.op, encoding), []).append(node)
    groups = []
    for nodes in siblings.values():
        for start in range(0, len(nodes), MAX_FUSED_PIECES):
            groups.append(nodes[start : start + MAX_FUSED_PIECES])
    return [group for group in groups if len(group) > 1]


def _merged_matmul(g: GraphBuilder, x: Node, group: list[Node]) -> Node:
    """Multiply `x` by the concatenated weights of `group`. If only some members have a bias, the rest get zeros."""
    operands = [g.concat([member.inputs[1] for member in group], 1)]
    if any(member.inputs[2:] for member in group):
        biases = [
            member.inputs[2] if member.inputs[2:] else g.full(member.shape[-1:], 0, member.dtype) for member in group
        ]
        operands.append(g.concat(biases, 0))
    return g.add(group[0].op, x, *operands)


def has_constant_weight(node: Node, constants: set[Node]) -> bool:
    """Tell whether `node` is a linear layer: a matmul of something that varies by a constant matrix."""
    return (
        isinstance(node.op, MatMul)
        and node not in constants
        and node.inputs[1] in constants
        and node.inputs[1].rank == 2
    )


def _has_epilogue(node: Node, users: dict[Node, list[Node]]) -> bool:
    """Tell whether a pointwise operator reads the matmul `node`, directly or through a reshape that keeps its rows.

    Merging would cost such a matmul its fused activation, which is worth more.
    """
    reshapes = [u for u in users[node] if isinstance(u.op, ViewOp) and u.op.keeps_order(node.type)]
    rows = [node, *(view for view in reshapes if view.shape[-1:] == node.shape[-1:])]
    return any(isinstance(user.op, Elementwise) for row in rows for user in users[row])
