"""The graph pass that turns the sort of a long row into a merge sort, with a kernel for each round."""

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.library import MergeRuns
from tensorglass.ir.operators import Iota, Sort
from tensorglass.ir.sizes import interval
from tensorglass.passes.constants import constant_nodes

# Up to this length, comparing every pair of keys in one kernel is no more work than the rounds.
MAX_UNMERGED_LENGTH = 256
# A row whose length has no bound gets enough rounds for any that fits a GPU.
MAX_ROW_LENGTH = 1 << 35


def merge_long_rows(graph: Graph) -> Graph:
    """Replace each `Sort` whose rows may be long with rounds of `MergeRuns`. The CPU still sorts constants."""
    constants = constant_nodes(graph)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if not isinstance(node.op, Sort) or node in constants:
            return None
        keys, *first_rank = inputs
        length = keys.shape[-1]
        longest = min(interval(length)[1], MAX_ROW_LENGTH)
        if longest <= MAX_UNMERGED_LENGTH:
            return None
        order = g.add(Iota(identity(keys.shape)[-1], keys.shape))
        run = 1
        while run * MergeRuns.ways < longest:
            order = g.add(MergeRuns(length, run), keys, order)
            run *= MergeRuns.ways
        return g.add(MergeRuns(node.op.count, run), keys, order, *first_rank)

    return rewrite(graph, rule)
