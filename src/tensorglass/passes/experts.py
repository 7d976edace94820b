"""What a mixture of experts needs of the passes: routers in float32, and the row blocks of its grouped matmuls."""

from dataclasses import replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.grouped import MAX_BLOCK_ROWS, GroupedMatMul
from tensorglass.ir.operators import Gather, MatMul, Scan
from tensorglass.ir.sizes import Axis, Size, minimum


def keep_routers_in_float32(graph: Graph) -> Graph:
    """Undo the lower precision of each router: a matmul that scores the experts, and so decides their groups of rows.

    A router has few weights, and a small error in its scores sends a token to another expert.
    """
    deciding = {node.inputs[2] for node in graph.nodes if isinstance(node.op, GroupedMatMul)}
    expert_counts = {sizes.shape[0] for sizes in deciding}
    for node in reversed(graph.nodes):
        if node in deciding and not isinstance(node.op, MatMul):
            deciding.update(node.inputs)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if node in deciding and isinstance(node.op, MatMul) and node.shape[-1] in expert_counts:
            return g.add(replace(node.op, precision="float32"), *inputs)
        return None

    return rewrite(graph, rule)


def row_blocks(g: GraphBuilder, sizes: Node, rows: Size) -> Node:
    """Build the table of row blocks that `PackedGroupedMatMul` takes, for `rows` rows in groups of `sizes`.

    An empty group has no block. The table has room for the most blocks that so many rows can need, which for a single
    token is the number of its experts. Those that are left over come last, and start after the last group's end.
    """
    (groups,) = sizes.shape
    capacity = minimum(rows, groups + rows // MAX_BLOCK_ROWS)
    block_counts = g.apply(pw.FLOOR_DIVIDE, g.apply(pw.ADD, sizes, MAX_BLOCK_ROWS - 1), MAX_BLOCK_ROWS)
    block_ends = g.add(Scan("sum"), block_counts)
    row_ends = g.add(Scan("sum"), sizes)

    block = g.positions((capacity, 1), 0)
    is_earlier_group = g.apply(pw.LESS_EQUAL, block_ends, block)
    earlier_groups = g.reduce("sum", g.cast(is_earlier_group, sizes.dtype), [1])
    group = g.apply(pw.MINIMUM, earlier_groups, g.scalar(groups - 1, sizes.dtype))

    def of_group(table: Node) -> Node:
        lookup = Axis("k", groups)
        return g.add(Gather((lookup.expr,), (lookup,), wraps=False), table, group)

    group_end = of_group(row_ends)
    group_start = g.apply(pw.SUBTRACT, group_end, of_group(sizes))
    first_block = g.apply(pw.SUBTRACT, of_group(block_ends), of_group(block_counts))
    earlier_rows = g.apply(pw.MULTIPLY, g.apply(pw.SUBTRACT, block, first_block), MAX_BLOCK_ROWS)
    first_row = g.apply(pw.ADD, group_start, earlier_rows)
    end_row = g.apply(pw.MINIMUM, g.apply(pw.ADD, first_row, MAX_BLOCK_ROWS), group_end)
    return g.concat([group, first_row, end_row], 1)
