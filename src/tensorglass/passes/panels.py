"""The layout in which the CPU's microkernels read weights: panels of a few columns, each of which runs along all of K.

Packing is an index map, so `graph.weights` can still say where each element of a model's weight is.
"""

from collections.abc import Iterator

from tensorglass.ir.builder import GraphBuilder, replaced
from tensorglass.ir.encodings import is_decoder
from tensorglass.ir.graph import Alias, Node
from tensorglass.ir.indexing import Index, Shape, compose, flatten, identity, inverted
from tensorglass.ir.operators import Concat, ViewOp, Weight
from tensorglass.ir.pointwise import Copy
from tensorglass.ir.sizes import Size, ceil_divide, product


def as_matrices(g: GraphBuilder, w: Node) -> Node:
    """View `w[group, *K, column]` as `[group, K, column]`."""
    return g.reshape(w, (w.shape[0], product(w.shape[1:-1]), w.shape[-1]))


def in_panels(g: GraphBuilder, matrices: Node, width: int, pack_factor: int) -> Node:
    """Copy `matrices[group, K, column]` into `[group * panel, K / pack_factor, width, pack_factor]`.

    The columns are padded with zeros to fill the last panel. With a pack factor of 1, the last axis is left out.
    """
    groups, k, columns = matrices.shape
    panels = ceil_divide(columns, width)
    words = k // pack_factor
    padded = g.pad(matrices, 2, 0, panels * width - columns)
    split = g.reshape(padded, (groups, words, pack_factor, panels, width))
    shape: Shape = (groups * panels, words, width)
    if pack_factor > 1:
        shape += (pack_factor,)
    return g.add(Copy(), g.reshape(g.permute(split, (0, 3, 1, 4, 2)), shape))


def packed_locations(w: Node, panels: Node, widened: bool = False) -> dict[str, Alias]:
    """Say where in `panels` each of the model's weights is that `w[group, *K, column]` contains whole."""
    _, *k_shape, columns = w.shape
    width = panels.shape[2]
    pack_factor = panels.shape[3] if panels.rank > 3 else 1
    locations: dict[str, Alias] = {}
    for weight, (group, *k_index, column) in weights_within(w, widened):
        row = flatten(k_index, k_shape)
        panel = group * ceil_divide(columns, width) + column // width
        index = (panel, row // pack_factor, column % width, row % pack_factor)
        locations.setdefault(weight.name, Alias(panels, ViewOp(index[: panels.rank], weight.type.shape)))
    return locations


def weights_within(node: Node, widened: bool = False) -> Iterator[tuple[Weight, Index]]:
    """Find the model's weights that `node` contains whole, looking through permuting views and concatenations.

    Each comes with the index in `node` of its element `(i0, i1, ...)`. With `widened`, look through a cast from a
    16-bit float too.
    """
    if isinstance(node.op, Weight):
        yield node.op, identity(node.shape)
    elif isinstance(node.op, ViewOp):
        inverse = inverted(node.op.index, node.shape, node.base.shape)
        if inverse is not None:
            for weight, index in weights_within(node.base, widened):
                yield weight, compose(inverse, node.base.shape, index)
    elif widened and is_decoder(node) and node.inputs[0].dtype.is_half:
        yield from weights_within(node.inputs[0])
    elif isinstance(node.op, Concat):
        start: Size = 0
        for piece in node.inputs:
            for weight, index in weights_within(piece, widened):
                yield weight, replaced(index, node.op.axis, index[node.op.axis] + start)
            start += piece.shape[node.op.axis]


def as_depthwise(g: GraphBuilder, x: Node, w: Node) -> tuple[Node, Node]:
    """View the operands of a convolution whose groups read one channel each as those of a depthwise one.

    Each input channel is repeated for each of its output channels, and `w` becomes `[1, *taps, channel]`.
    """
    groups, *taps, _, columns = w.shape
    shape = replaced(x.shape, -1, groups * columns)
    index = identity(shape)
    repeated = g.view(x, shape, replaced(index, -1, index[-1] // columns))
    return repeated, g.reshape(g.move_axis(w, 0, -2), (1, *taps, groups * columns))
