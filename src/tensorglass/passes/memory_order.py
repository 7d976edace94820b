"""Makes reductions and scans walk their operands in memory order.

A reduction over several axes comes from the frontends as one over their flattened positions. If those axes are not
adjacent in memory, as in `x.t().sum()` or `(x * row).sum()`, each element's address would take a division.
"""

from collections.abc import Sequence

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import Index, axes_of, flatten, identity, unflatten
from tensorglass.ir.operators import Normalization, Reduce, Scan
from tensorglass.ir.pointwise import Copy
from tensorglass.ir.reductions import ColumnScan
from tensorglass.ir.sizes import Axis, Size, product, stride_along, substitute, typical
from tensorglass.ir.strides import contiguous_run, digits_of
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.memory_walk import MemoryWalk, WalkFinder

# A reduction or a scan that is shorter than this, such as a pooling window, is not worth a further kernel.
MIN_REORDERED_LENGTH = 256
# The first stage of a reordered reduction shrinks its operand at least this much, so the second costs little.
MIN_FIRST_STAGE = 16
# Along a contiguous axis of this many elements, the horizontal reduction at its end takes less than the loop does.
MIN_HORIZONTAL_LENGTH = 64


def follow_memory_order(graph: Graph) -> Graph:
    """Rewrite each reduction, scan and norm whose loops would go against its operand's layout."""
    constants = constant_nodes(graph)
    finder = WalkFinder(graph)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        op = node.op
        if not isinstance(op, Reduce | Scan | Normalization) or node in constants:
            return None
        (x,) = inputs
        if typical(x.shape[-1]) < (2 if isinstance(op, Scan) else MIN_REORDERED_LENGTH):
            return None
        walk = finder.walk(node.inputs[0], identity(x.shape))
        if isinstance(op, Reduce):
            return _reduce_in_order(g, op, x, walk)
        if isinstance(op, Scan):
            return _scan_in_order(g, op, x, walk)
        return None if walk.is_even(axes_of(x.shape)[-1:]) else g.add(op, g.add(Copy(), x))

    return rewrite(graph, rule)


def _reduce_in_order(g: GraphBuilder, op: Reduce, x: Node, walk: MemoryWalk) -> Node | None:
    """Reduce `x` in two stages, of which the first runs along one axis that has an even stride in every operand."""
    *kept, last = axes_of(x.shape)
    digits, position = digits_of(last, walk.offsets)
    walk = MemoryWalk(tuple(substitute(offset, {last: position}) for offset in walk.offsets))
    axes = walk.in_memory_order([*(axis for axis in kept if axis.extent != 1), *digits])
    is_mixed = walk.has_mixed_layouts(axes)
    if not walk.is_even(digits) or (len(digits) == 1 and not is_mixed):
        return None
    index = (*identity(x.shape)[:-1], position)
    reduced = [n for n, axis in enumerate(axes) if axis in digits]
    if is_mixed:
        y = g.add(Copy(), _view_over(g, x, index, axes))  # A pointwise kernel transposes in tiles.
    else:
        first = max(reduced, key=lambda n: typical(axes[n].extent))
        if typical(axes[reduced[-1]].extent) >= MIN_HORIZONTAL_LENGTH:
            first = reduced[-1]
        if typical(axes[first].extent) < MIN_FIRST_STAGE:
            return None
        y = g.reduce(op.combine, _view_over(g, x, index, axes), [first])
        reduced.remove(first)
    y = g.reduce(op.combine, y, reduced)
    return g.view(y, x.shape[:-1], tuple(0 if axis in digits else axis.expr for axis in axes))


def _scan_in_order(g: GraphBuilder, op: Scan, x: Node, walk: MemoryWalk) -> Node | None:
    """Scan down columns if another axis of `x` is the contiguous one, so that nothing is transposed."""
    *others, last = axes = [axis for axis in axes_of(x.shape) if axis.extent != 1]
    if not walk.is_even([last]) or walk.has_mixed_layouts(axes):
        return g.add(op, g.add(Copy(), x)) if typical(last.extent) >= MIN_REORDERED_LENGTH else None
    contiguous = [axis for axis in others if stride_along(walk.offsets[0], axis) == 1]
    if not contiguous or walk.stride(last) <= 1:
        return None
    inner = contiguous_run(contiguous[-1], others, walk.offsets)
    outer = walk.in_memory_order([axis for axis in others if axis not in inner])
    inner_shape = [axis.extent for axis in inner]
    column = Axis("column", product(inner_shape))
    parts = dict(zip(inner, unflatten(column.expr, inner_shape), strict=True))
    index = tuple(substitute(position, parts) for position in identity(x.shape))
    y = g.add(ColumnScan(op.combine), _view_over(g, x, index, [*outer, last, column]))
    flat_inner = flatten([axis.expr for axis in inner], inner_shape)
    return g.view(y, x.shape, (*(axis.expr for axis in outer), last.expr, flat_inner))


def _view_over(g: GraphBuilder, x: Node, index: Index, axes: Sequence[Axis]) -> Node:
    """Make the view that has `axes`, and reads `x` at `index`, which is written in those."""
    shape = tuple(axis.extent for axis in axes)
    renamed: dict[Axis, Size] = dict(zip(axes, identity(shape), strict=True))
    return g.view(x, shape, tuple(substitute(position, renamed) for position in index))
