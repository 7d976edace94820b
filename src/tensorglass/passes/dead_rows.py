"""Dead row elimination: computes only the one row of a tensor that its users read.

A classifier reads its last layer at the first token alone. That layer then needs the keys and values of every token,
and all the rest for one.
"""

from dataclasses import dataclass, replace

from tensorglass.ir.builder import GraphBuilder, replaced, rewrite
from tensorglass.ir.control import Control
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.grouped import GroupedMatMul
from tensorglass.ir.indexing import Index, Shape, axes_of, identity
from tensorglass.ir.operators import Attention, Concat, Full, Gather, MatMul, Normalization, Reduce, ViewOp
from tensorglass.ir.pointwise import Elementwise
from tensorglass.ir.sizes import Axis, Size, axes_in
from tensorglass.ir.spans import SpanAttention
from tensorglass.passes.constants import constant_nodes


@dataclass(frozen=True)
class _Rows:
    """The live part of a tensor along `axis`: one position, or the positions in a tensor with one for each sequence."""

    axis: int
    at: Size | Node

    def shape_in(self, shape: Shape) -> Shape:
        """Give the shape of this part of a tensor of `shape`."""
        return replaced(shape, self.axis, self.at.shape[0] if isinstance(self.at, Node) else 1)


# For each of a node's operands, the part of it that is read. None stands for all of it.
_Demands = list[_Rows | None]


def drop_dead_rows(graph: Graph) -> Graph:
    """Move a selection of rows ahead of the row-wise operators, matmuls and attention whose other rows nothing reads.

    No result changes, since each row is computed as it was. The full nodes stay until `drop_dead_nodes`.
    """
    if any(isinstance(node.op, Control) for node in graph.nodes):
        return graph
    live = _live_rows(graph)
    # Fusion already computes a pointwise operator only where it is read.
    if not any(isinstance(node.op, MatMul) for node in live):
        return graph
    needed = set(graph.needed_by(graph.results()))
    narrowed: dict[Node, Node] = {}

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        rows = live.get(node)
        if rows is not None:
            demands = _operand_rows(node, rows)
            assert demands is not None
            operands = [
                x if part is None else narrowed.get(old) or _take(g, x, part)
                for old, x, part in zip(node.inputs, inputs, demands, strict=True)
            ]
            narrowed[node] = _narrow(g, node, rows, operands)
        elif node in needed and node.inputs and node.inputs[0] in narrowed:
            return _select(g, node, live[node.inputs[0]], narrowed[node.inputs[0]])
        return None

    return rewrite(graph, rule)


def _live_rows(graph: Graph) -> dict[Node, _Rows]:
    """Find the nodes that can compute only a part, and all of whose users read that same part."""
    constants = constant_nodes(graph)
    span_ends = {x for node in graph.nodes if isinstance(node.op, SpanAttention) for x in node.inputs[-2:]}
    demands: dict[Node, set[_Rows | None]] = {node: {None} for node in graph.results()}
    live = {}
    for node in reversed(graph.nodes):
        if node not in demands:
            continue
        rows, *others = demands[node]
        # A weight on the left of a matmul stays whole, since it may be encoded or packed.
        is_whole = node in constants or (isinstance(node.op, MatMul) and node.inputs[0] in constants)
        passed_on = None if rows is None or others or is_whole else _operand_rows(node, rows)
        if rows is not None and passed_on is not None:
            live[node] = rows
        else:
            passed_on = [_selected_rows(node, span_ends) if n == 0 else None for n in range(len(node.inputs))]
        for operand, part in zip(node.inputs, passed_on, strict=True):
            demands.setdefault(operand, set()).add(part)
    return live


def _selected_rows(node: Node, span_ends: set[Node]) -> _Rows | None:
    """Give the rows that a view or a gather picks out of its first operand, if it does so along some axis."""
    op = node.op
    if isinstance(op, ViewOp):
        for axis, (position, extent) in enumerate(zip(op.index, node.base.shape, strict=True)):
            if extent != 1 and not axes_in(position):
                return _Rows(axis, position)
    # Any other gather might read more rows than its table has.
    elif isinstance(op, Gather) and len(op.lookups) == 1 and node.inputs[1].base in span_ends:
        axis_of_lookup = _only_axis_with(op.index, op.lookups[0])
        if axis_of_lookup is not None:
            return _Rows(axis_of_lookup, node.inputs[1].base)
    return None


def _only_axis_with(index: Index, variable: Axis) -> int | None:
    """Find the axis that an index map addresses with just `variable`, provided that no other mentions it."""
    axes = [axis for axis, position in enumerate(index) if variable in axes_in(position)]
    return axes[0] if len(axes) == 1 and index[axes[0]] == variable.expr else None


def _operand_rows(node: Node, rows: _Rows) -> _Demands | None:
    """List what each operand must supply for `rows` of `node`. Give None if `node` can't be computed in part."""
    op = node.op
    others: _Demands = [None] * (len(node.inputs) - 1)
    is_last_axis = rows.axis == node.rank - 1
    if isinstance(op, Elementwise) or (isinstance(op, Concat) and op.axis != rows.axis):
        return [rows] * len(node.inputs)
    if isinstance(op, Reduce) or (isinstance(op, Normalization) and not is_last_axis):
        return [rows]
    if isinstance(op, GroupedMatMul):  # A row's place decides its matrix.
        return None
    if isinstance(op, MatMul) and not is_last_axis and (node.inputs[1].rank == 2 or rows.axis == node.rank - 2):
        return [rows, *others]
    if isinstance(op, ViewOp):
        axis = _only_axis_with(op.index, axes_of(node.shape)[rows.axis])
        is_whole_axis = axis is not None and node.base.shape[axis] == node.shape[rows.axis]
        return [_Rows(axis, rows.at)] if axis is not None and is_whole_axis else None
    if isinstance(op, Attention) and rows.axis == 1:
        queries = _Rows(2, rows.at)
        if isinstance(op, SpanAttention):
            return [queries, *others] if op.queries == "all" and rows.at in node.inputs[-2:] else None
        if not op.causal and not isinstance(rows.at, Node):
            return [queries, None, None, _Rows(3, rows.at)][: len(node.inputs)]
    return None


def _narrow(g: GraphBuilder, node: Node, rows: _Rows, operands: list[Node]) -> Node:
    """Compute `rows` of `node`, from those parts of its operands that `_operand_rows` listed."""
    op = node.op
    if isinstance(op, ViewOp):
        shape = rows.shape_in(node.shape)
        return g.view(operands[0], shape, op.source_index(identity(shape)))
    if isinstance(op, SpanAttention):
        op = replace(op, queries="first" if rows.at is node.inputs[-2] else "last")
    return g.add(op, *operands)


def _take(g: GraphBuilder, x: Node, rows: _Rows) -> Node:
    """Pick `rows` out of a tensor that is computed in full."""
    if not isinstance(rows.at, Node):
        return g.slice(x, rows.axis, rows.at, 1)
    shape = rows.shape_in(x.shape)
    index = identity(shape)
    is_broadcast = isinstance(x.op, ViewOp) and axes_of(x.shape)[rows.axis] not in axes_in(*x.op.index)
    if is_broadcast or isinstance(x.op, Full):
        return g.view(x, shape, replaced(index, rows.axis, 0))
    row = Axis("row", x.shape[rows.axis])
    gather = Gather(replaced(index, rows.axis, row.expr), (row,), wraps=False)
    return g.add(gather, x, g.view(rows.at, shape, (index[rows.axis],)))


def _select(g: GraphBuilder, node: Node, rows: _Rows, narrowed: Node) -> Node:
    """Rebuild a view or a gather that picks `rows`, as a view of a tensor that has only those."""
    op = node.op
    if isinstance(op, ViewOp):
        return g.view(narrowed, node.shape, replaced(op.index, rows.axis, 0))
    assert isinstance(op, Gather)
    (sequence,) = Alias.of(node.inputs[1]).view.index
    return g.view(narrowed, node.shape, replaced(op.index, rows.axis, sequence))
