"""Stores each value with the same axis innermost as the value that it comes from.

Convolutions work with the channels last and hand back a transposed view. Moving that view past whatever follows lets
it cancel against the next convolution's, and puts batch norm, the activation and the residual in the epilogue.
"""

from dataclasses import replace

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import Index, Shape, flatten, identity
from tensorglass.ir.operators import Concat, Full, Gather, Iota, Reduce, ViewOp
from tensorglass.ir.pointwise import Copy, Elementwise
from tensorglass.ir.sizes import Axis, axes_in, product, stride_along, typical
from tensorglass.passes.constants import constant_nodes


def choose_layouts(graph: Graph) -> Graph:
    constants, order = constant_nodes(graph), {node: n for n, node in enumerate(graph.nodes)}

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        op = node.op
        if node in constants or not isinstance(op, Elementwise | Concat | Gather | Reduce) or isinstance(op, Copy):
            return None
        if not any(isinstance(x.op, ViewOp) and x.base.rank > 1 for x in inputs):
            return None
        if isinstance(op, Gather):
            axis = _dense_axis(inputs[0], op.index, node.shape)
            if axis is None or any(axes_in(identity(node.shape)[axis]) <= _varying_axes(x) for x in inputs[1:]):
                return None
        else:
            # The largest operand decides, and among equals the latest, since its kernel may take this node in.
            ranks = [(_elements_read(x), order[old.base]) for x, old in zip(inputs, node.inputs, strict=True)]
            leader = inputs[ranks.index(max(ranks))]
            axis = _dense_axis(leader, identity(leader.shape), leader.shape[: node.rank])
        return None if axis is None else g.move_axis(_with_axis_last(g, node, inputs, axis), -1, axis)

    return rewrite(graph, rule)


def _elements_read(x: Node) -> int:
    return 0 if isinstance(x.base.op, Full | Iota) else typical(product(axis.extent for axis in _varying_axes(x)))


def _varying_axes(x: Node) -> frozenset[Axis]:
    return axes_in(*Alias.of(x).view.index)


def _dense_axis(x: Node, index: Index, shape: Shape) -> int | None:
    """The axis of `shape` along which `x[index]` runs through memory, unless that is the last one already."""
    if not isinstance(x.op, ViewOp):
        return None
    offset = flatten(x.op.source_index(index), x.base.shape)
    dense = [n for n, at in enumerate(identity(shape)) for axis in axes_in(at) if stride_along(offset, axis) == 1]
    return dense[-1] if dense and dense[-1] != len(shape) - 1 else None


def _with_axis_last(g: GraphBuilder, node: Node, inputs: list[Node], axis: int) -> Node:
    op, order = node.op, [*range(axis), *range(axis + 1, node.rank), axis]
    if isinstance(op, Gather):
        loops = identity(tuple(node.shape[n] for n in order))
        index = op.table_index(node.shape, tuple(loops[order.index(n)] for n in range(node.rank)), op.positions)
        return g.add(replace(op, index=index), inputs[0], *(g.permute(x, order) for x in inputs[1:]))
    op = Concat(order.index(op.axis)) if isinstance(op, Concat) else op
    return g.add(op, *(g.permute(x, [*order, *range(node.rank, x.rank)]) for x in inputs))
