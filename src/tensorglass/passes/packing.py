"""Lays weights out in the panels that the target's register tile streams through.

Packing is an index map, so `graph.weights` can say where each element of a packed weight went.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tensorglass.ir.builder import GraphBuilder, replaced, rewrite
from tensorglass.ir.convolution import Convolution, PackedConvolution, Slide
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import Index, compose, flatten, identity, inverted
from tensorglass.ir.operators import Concat, PackedMatMul, View, Weight
from tensorglass.ir.pointwise import Copy
from tensorglass.ir.recurrence import Recurrence
from tensorglass.ir.sizes import Size, ceil_divide, maximum, product, typical
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.projections import has_fixed_weight

# With fewer channels than this, as in a network's first layer, a tap is too short a sum for the tile's loop.
MIN_CHANNELS_PER_TAP = 16


def pack_weights(graph: Graph, panel_width: Callable[[int], int]) -> Graph:
    constants, packer = constant_nodes(graph), _Packer(panel_width)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if isinstance(node.op, Convolution):
            return _packed_convolution(g, packer, node.op.slides, *inputs)
        if isinstance(node.op, Recurrence):
            x, w, *rest = inputs
            return g.add(node.op, x, packer.pack(g, g.reshape(w, (1, *w.shape))), *rest)
        if has_fixed_weight(node, constants):
            a, b, *bias = inputs
            return g.add(PackedMatMul(typical(b.shape[1])), a, packer.pack(g, g.reshape(b, (1, *b.shape))), *bias)
        return None

    packed = rewrite(graph, rule)
    return replace(packed, weights=packed.weights | packer.homes)


class _Packer:
    def __init__(self, panel_width: Callable[[int], int]) -> None:
        self.panel_width = panel_width
        self.packs: dict[Alias, Node] = {}
        self.homes: dict[str, Alias] = {}

    def pack(self, g: GraphBuilder, w: Node) -> Node:
        """`w[group, *depth, column]` as `[group * panel, depth, width]`."""
        if (key := Alias.of(w)) not in self.packs:
            groups, *depths, columns = w.shape
            width, depth = self.panel_width(typical(columns)), product(depths)
            panels = ceil_divide(columns, width)
            padded = g.reshape(g.pad(w, -1, 0, panels * width - columns), (groups, depth, panels, width))
            self.packs[key] = g.add(Copy(), g.reshape(g.permute(padded, (0, 2, 1, 3)), (groups * panels, depth, width)))
            for weight, (group, *within, column) in _weights_within(w):
                index = (group * panels + column // width, flatten(within, depths), column % width)
                self.homes.setdefault(weight.name, Alias(self.packs[key], View(index, weight.type.shape)))
        return self.packs[key]


def _packed_convolution(g: GraphBuilder, packer: _Packer, slides: tuple[Slide, ...], x: Node, w: Node) -> Node:
    groups, *taps, depth, columns = w.shape
    if depth == 1 and groups != 1:
        shape = replaced(x.shape, -1, groups * columns)
        x = g.view(x, shape, replaced(identity(shape), -1, identity(shape)[-1] // columns))
        panels = packer.pack(g, g.reshape(g.move_axis(w, 0, -2), (1, *taps, groups * columns)))
        return g.add(PackedConvolution(slides, 1, groups * columns, depthwise=True), x, panels)
    if groups == 1 and slides[-1].dilation == 1 and typical(depth) < MIN_CHANNELS_PER_TAP:
        x, slides = _with_rows_as_taps(g, x, slides[-1]), (*slides[:-1], Slide(slides[-1].count, 1))
    return g.add(PackedConvolution(slides, groups, columns, depthwise=False), x, packer.pack(g, w))


def _with_rows_as_taps(g: GraphBuilder, x: Node, slide: Slide) -> Node:
    """Once its padding is written out, a row of the window lies in one piece, and can be read as a single tap."""
    before, channels = maximum(slide.before, 0), x.shape[-1]
    padded = g.add(Copy(), g.pad(x, -2, before, maximum(slide.end - x.shape[-2], 0)))
    shape = (*x.shape[:-2], slide.count, slide.taps * channels)
    *outer, result, within = identity(shape)
    return g.view(padded, shape, (*outer, slide.position(result, within // channels) + before, within % channels))


def _weights_within(node: Node) -> Iterator[tuple[Weight, Index]]:
    """The weights that lie whole within `node`, each with the node's index of its element `(i0, i1, ...)`."""
    if isinstance(node.op, Weight):
        yield node.op, identity(node.shape)
    elif isinstance(node.op, View):
        if (back := inverted(node.op.index, node.shape, node.base.shape)) is not None:
            yield from ((weight, compose(back, node.base.shape, index)) for weight, index in _weights_within(node.base))
    elif isinstance(node.op, Concat):
        start: Size = 0
        for piece in node.inputs:
            for weight, index in _weights_within(piece):
                yield weight, replaced(index, node.op.axis, index[node.op.axis] + start)
            start += piece.shape[node.op.axis]
