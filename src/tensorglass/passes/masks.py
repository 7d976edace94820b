"""Decides at compile time the attention masks that a model builds from positions alone."""

from dataclasses import replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import compose, identity
from tensorglass.ir.operators import Attention, Full, Gather, Iota
from tensorglass.ir.sizes import Size, at_least
from tensorglass.ir.types import DType
from tensorglass.passes.matching import literal_value
from tensorglass.passes.simplify import simplify


def fold_masks(graph: Graph) -> Graph:
    """Remove the masks that hide nothing, and turn a causal one into attention's flag, which skips what it hides.

    With a padding mask of ones, that leaves only windows and biases to be computed.
    """
    while True:
        graph = simplify(graph)
        folded = rewrite(graph, _rule)
        if folded.nodes == graph.nodes:
            return graph
        graph = folded


def _rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
    match node.op, inputs:
        case Gather() as op, [table, *indices]:
            return _as_view(g, op, table, indices)
        case pw.Cast(), [Node(op=Full(value=0 | 1 as value))] if not node.dtype.is_half:
            return g.full(node.shape, value, node.dtype)
        case pw.NOT, [Node(op=Full(value=value))] if node.dtype is DType.BOOL:
            return g.full(node.shape, not value, node.dtype)
        case Attention() as op, [q, k, v, mask] if _is_causal(mask):
            return g.add(replace(op, causal=True), q, k, v)
    return None


def _as_view(g: GraphBuilder, op: Gather, table: Node, indices: list[Node]) -> Node | None:
    """Rewrite a gather as a view, if its indices are `arange`s that provably stay within the table."""
    positions = [x.op.value for x in indices if isinstance(x.op, Iota)]
    if len(positions) < len(indices):
        return None
    for position, lookup in zip(positions, op.lookups, strict=True):
        if not (at_least(position, 0) and at_least(lookup.extent - 1, position)):
            return None
    shape = indices[0].shape
    return g.view(table, shape, op.table_index(shape, identity(shape), positions))


def _is_causal(mask: Node) -> bool:
    """Tell whether an attention's mask is `where(key <= query, 0, -inf)`."""
    outer = Alias.of(mask)
    if not isinstance(outer.node.op, pw.Where):
        return False
    condition, seen, hidden = outer.node.inputs
    comparison = outer.within(Alias.of(condition))
    if literal_value(seen) != 0 or literal_value(hidden) != float("-inf") or comparison.node.op != pw.LESS_EQUAL:
        return False
    sides: list[Size] = []
    for x in comparison.node.inputs:
        if isinstance(x.op, Iota):
            sides += compose((x.op.value,), x.shape, comparison.view.index)
    return tuple(sides) == identity(mask.shape)[2:]
