"""Passes over matmuls whose right operand is constant."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tensorglass.ir.builder import MAX_FUSED_PIECES, GraphBuilder, replaced, rewrite
from tensorglass.ir.graph import Alias, Graph, Node, merged_sources
from tensorglass.ir.indexing import Index, identity
from tensorglass.ir.operators import Concat, MatMul, PackedMatMul, View, Weight
from tensorglass.ir.pointwise import Copy, Elementwise
from tensorglass.ir.sizes import Size, ceil_divide, typical
from tensorglass.passes.constants import constant_nodes


def merge_projections(graph: Graph) -> Graph:
    """Turn matmuls that share their left operand, such as attention's Q, K and V, into one wider matmul."""
    constants, users = constant_nodes(graph), graph.users()
    siblings: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        fixed = _has_fixed_weight(node, constants) and constants.issuperset(node.inputs[2:])
        if fixed and not _has_epilogue(node, users):
            siblings.setdefault(node.inputs[0], []).append(node)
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
            merged[node] = g.add(MatMul(), inputs[0], *operands)
            g.sources = node.sources
        start = sum(member.shape[-1] for member in group[: group.index(node)])
        return g.slice(merged[group[0]], -1, start, node.shape[-1])

    # With the constants first, every sibling's weight exists by the time the first sibling is met.
    return rewrite(replace(graph, nodes=sorted(graph.nodes, key=lambda node: node not in constants)), rule)


def _has_fixed_weight(node: Node, constants: set[Node]) -> bool:
    return (
        isinstance(node.op, MatMul)
        and node not in constants
        and node.inputs[1] in constants
        and node.inputs[1].rank == 2
    )


def _has_epilogue(node: Node, users: dict[Node, list[Node]]) -> bool:
    """Merging would cost such a matmul its fused activation, which is worth more."""
    reshapes = [u for u in users[node] if isinstance(u.op, View) and u.op.keeps_order(node.type)]
    rows = [node, *(view for view in reshapes if view.shape[-1:] == node.shape[-1:])]
    return any(isinstance(user.op, Elementwise) for row in rows for user in users[row])


def pack_weights(graph: Graph, panel_width: Callable[[int], int]) -> Graph:
    """Lay constant right operands out in the panels that the target's matmul streams through.

    Packing is an index map, so `graph.weights` can say where each element of a packed weight went.
    """
    constants = constant_nodes(graph)
    packs: dict[Node, Node] = {}
    homes: dict[str, Alias] = {}

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if not _has_fixed_weight(node, constants):
            return None
        a, b, *bias = inputs
        depth, columns = b.shape[0], typical(b.shape[1])
        if b not in packs:
            width = panel_width(columns)
            panels = ceil_divide(columns, width)
            padded = g.reshape(g.pad(b, 1, 0, panels * width - columns), (depth, panels, width))
            packs[b] = g.add(Copy(), g.permute(padded, (1, 0, 2)))
            for name, weight, (k, column) in _weights_within(b):
                homes.setdefault(name, Alias(packs[b], View((column // width, k, column % width), weight.shape)))
        return g.add(PackedMatMul(columns), a, packs[b], *bias)

    packed = rewrite(graph, rule)
    return replace(packed, weights=packed.weights | homes)


def _weights_within(node: Node) -> Iterator[tuple[str, Node, Index]]:
    """The weights that lie whole within a matrix, each with the matrix's index of its element `(i0, i1)`."""
    if isinstance(node.op, Weight):
        yield node.op.name, node, identity(node.shape)
    elif isinstance(node.op, View):
        if node.base.shape == node.shape[::-1] and node.op.index == identity(node.shape)[::-1]:
            yield from ((name, weight, index[::-1]) for name, weight, index in _weights_within(node.base))
    elif isinstance(node.op, Concat):
        start: Size = 0
        for piece in node.inputs:
            for name, weight, index in _weights_within(piece):
                yield name, weight, replaced(index, node.op.axis, index[node.op.axis] + start)
            start += piece.shape[node.op.axis]
