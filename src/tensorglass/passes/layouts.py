"""Layout propagation: moves transposes past the operators that follow them, so that they cancel.

A convolution works channels-last, and the model gets a transposed view of its result. Moving that view past whatever
follows lets it cancel against the next convolution's, and puts batch norm, the activation and the residual in the
convolution's epilogue.
"""

from dataclasses import replace

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import Index, Shape, flatten, identity
from tensorglass.ir.operators import Concat, Full, Gather, Iota, Reduce, ViewOp
from tensorglass.ir.pointwise import Copy, Elementwise
from tensorglass.ir.sampling import GridSample
from tensorglass.ir.sizes import Axis, axes_in, product, stride_along, typical
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.planar import convolve_planes, feeding_convolutions, prefers_planar

# From this many channels on, loading a pixel as a vector beats gathering each channel.
MIN_PIXEL_CHANNELS = 3
# From this many on, that also pays for transposing a planar image and the result.
MIN_TRANSPOSED_CHANNELS = 16


def choose_layouts(graph: Graph, allows_planar: bool = False) -> Graph:
    """Compute each value with the same axis innermost as its main operand has in memory, and transpose afterwards.

    For example, `relu(transpose(x))` becomes `transpose(relu(x))`. This applies to pointwise operators,
    concatenations, gathers and reductions. With `allows_planar`, a convolution may have its channels first too.
    """
    constants = constant_nodes(graph)
    order = {node: n for n, node in enumerate(graph.nodes)}
    feeding = feeding_convolutions(graph)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        op = node.op
        if allows_planar and isinstance(op, Convolution) and node not in constants:
            x, w = inputs
            is_planar = _contiguous_axis(x, identity(x.shape), x.shape) == x.rank - 2
            is_faster = prefers_planar(op, x, w, is_planar=is_planar, is_last=node not in feeding)
            return convolve_planes(g, op, x, w) if is_faster else None
        if isinstance(op, GridSample) and _samples_whole_pixels(op, *inputs):
            x, grid = inputs
            if _contiguous_axis(x, identity(x.shape), x.shape) != 1:
                x = g.move_axis(g.add(Copy(), g.move_axis(x, 1, -1)), -1, 1)
            return g.move_axis(g.add(replace(op, channels_last=True), x, grid), -1, 1)
        if node in constants or not isinstance(op, Elementwise | Concat | Gather | Reduce) or isinstance(op, Copy):
            return None
        if not any(isinstance(x.op, ViewOp) and x.base.rank > 1 for x in inputs):
            return None
        if isinstance(op, Gather):
            leader = None
            axis = _gather_axis(op, node.shape, inputs)
        else:
            # The largest operand decides, and among equals the latest, since this node may fuse into its kernel.
            priorities = [(_elements_read(x), order[old.base]) for x, old in zip(inputs, node.inputs, strict=True)]
            leader = inputs[priorities.index(max(priorities))]
            if isinstance(op, Elementwise) and _is_broadcast_along_rows(leader):
                return None  # In an outer product, such as RoPE's table of angles, neither factor has a layout.
            axis = _contiguous_axis(leader, identity(leader.shape), leader.shape[: node.rank])
        if axis is None:
            return None
        axes = _planar_order(leader, node.rank) or [*range(axis), *range(axis + 1, node.rank), axis]
        return g.permute(_in_order(g, node, inputs, axes), [axes.index(n) for n in range(node.rank)])

    return rewrite(graph, rule)


def _samples_whole_pixels(op: GridSample, x: Node, grid: Node) -> bool:
    """Tell whether grid sampling is faster with its channels last, counting any transposes that this takes."""
    channels = typical(x.shape[1])
    if _contiguous_axis(x, identity(x.shape), x.shape) == 1:
        return channels >= MIN_PIXEL_CHANNELS
    reads = typical(product(grid.shape[1:-1])) * op.taps ** (x.rank - 2)
    return channels >= MIN_TRANSPOSED_CHANNELS and reads >= typical(product(x.shape[2:]))


def _gather_axis(op: Gather, shape: Shape, inputs: list[Node]) -> int | None:
    """Find the axis of a gather's result to move last: one that reads the table contiguously, with fixed indices."""
    table, *indices = inputs
    axis = _contiguous_axis(table, op.index, shape)
    if axis is None:
        return None
    variable = axes_in(identity(shape)[axis])
    return None if any(variable <= _varying_axes(x) for x in indices) else axis


def _elements_read(x: Node) -> int:
    """Estimate how many distinct elements reading `x` loads. Broadcast axes and generated values don't count."""
    if isinstance(x.base.op, Full | Iota):
        return 0
    return typical(product(axis.extent for axis in _varying_axes(x)))


def _varying_axes(x: Node) -> frozenset[Axis]:
    """Collect the axes along which `x` is not a broadcast."""
    return axes_in(*Alias.of(x).view.index)


def _is_broadcast_along_rows(x: Node) -> bool:
    """Tell whether each row of `x` repeats one element."""
    last_axis = axes_in(*identity(x.shape)[-1:])
    return bool(last_axis) and last_axis.isdisjoint(_varying_axes(x))


def _contiguous_axis(x: Node, index: Index, shape: Shape) -> int | None:
    """Find the axis of `shape` along which `x[index]` has stride 1. Give None if there is none, or it is the last."""
    if not isinstance(x.op, ViewOp):
        return None
    offset = flatten(x.op.source_index(index), x.base.shape)
    found = None
    for n, position in enumerate(identity(shape)):
        if any(stride_along(offset, axis) == 1 for axis in axes_in(position)):
            found = n
    return None if found == len(shape) - 1 else found


def _planar_order(x: Node | None, rank: int) -> list[int] | None:
    """List the axes of `x` in their order in memory, if it is a channels-last view of a channels-first tensor."""
    if x is None or not isinstance(x.op, ViewOp) or x.rank != rank or rank < 3:
        return None
    order = [0, rank - 1, *range(1, rank - 1)]
    index = identity(x.shape)
    is_planar = x.op.index == tuple(index[n] for n in order)
    return order if is_planar else None


def _in_order(g: GraphBuilder, node: Node, inputs: list[Node], order: list[int]) -> Node:
    """Rebuild `node` on transposed operands, so that axis `n` of the result is its axis `order[n]`."""
    op = node.op
    if isinstance(op, Gather):
        new_index = identity(tuple(node.shape[n] for n in order))
        old_index = tuple(new_index[order.index(n)] for n in range(node.rank))
        op = replace(op, index=op.table_index(node.shape, old_index, op.positions))
        return g.add(op, inputs[0], *(g.permute(x, order) for x in inputs[1:]))
    if isinstance(op, Concat):
        op = Concat(order.index(op.axis))
    # A reduction's operand has one more axis than its result, which stays last.
    return g.add(op, *(g.permute(x, [*order, *range(node.rank, x.rank)]) for x in inputs))
