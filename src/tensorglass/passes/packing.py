"""Lays weights out in the panels that the target's register tile streams through.

Packing is an index map, so `graph.weights` can say where each element of a packed weight went.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.blocks import BITS, BLOCK, QuantizeBlocks
from tensorglass.ir.builder import GraphBuilder, replaced, rewrite
from tensorglass.ir.convolution import Convolution, PackedConvolution, Window
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import Index, compose, flatten, identity, inverted
from tensorglass.ir.operators import Concat, MatMul, MatMulPrecision, Operator, PackedMatMul, ViewOp, Weight
from tensorglass.ir.pointwise import Cast, Copy
from tensorglass.ir.recurrence import Recurrence
from tensorglass.ir.sizes import Size, ceil_divide, maximum, product, typical
from tensorglass.ir.types import DType
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.precision import INT16_PEAK, UNSIGNED_ZERO, quantized
from tensorglass.passes.projections import has_fixed_weight

# With fewer channels than this, as in a network's first layer, a tap is too short a sum for the tile's loop.
MIN_CHANNELS_PER_TAP = 16


def pack_weights(
    graph: Graph, panel_width: Callable[[int], int], operand_type: Callable[[MatMulPrecision], DType]
) -> Graph:
    """`operand_type` is that in which the target's product of some precision takes its activations."""
    constants, packer = constant_nodes(graph), _Packer(panel_width, operand_type)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if isinstance(node.op, Convolution):
            return _packed_convolution(g, packer, node.op, *inputs)
        if isinstance(node.op, Recurrence):
            x, w, *rest = inputs
            return g.add(node.op, x, packer.pack(g, g.reshape(w, (1, *w.shape))).panels, *rest)
        if isinstance(node.op, MatMul) and has_fixed_weight(node, constants):
            a, b, *bias = inputs
            op, w = PackedMatMul(typical(b.shape[1])), g.reshape(b, (1, *b.shape))
            return packer.multiply(g, op, node.op.precision, a, range(a.rank - 1, a.rank), w, bias)
        return None

    packed = rewrite(graph, rule)
    rounded = {name: scale for name, (_, scale) in packer.quantized.items() if name not in packer.homes}
    homes = {name: packer.quantized[name][0] for name in rounded} | packer.homes
    return replace(packed, weights=packed.weights | homes, quantized=rounded)


@dataclass(frozen=True)
class _Packed:
    """Whole numbers also have each column's `scale` and `sums`."""

    panels: Node
    scale: Node | None = None
    sums: Node | None = None


class _Packer:
    def __init__(self, panel_width: Callable[[int], int], operand_type: Callable[[MatMulPrecision], DType]) -> None:
        self.panel_width, self.operand_type = panel_width, operand_type
        self.packs: dict[tuple[Alias, MatMulPrecision, bool], _Packed] = {}
        self.homes: dict[str, Alias] = {}
        self.quantized: dict[str, tuple[Alias, Alias | None]] = {}

    def multiply(
        self,
        g: GraphBuilder,
        op: Operator,
        precision: MatMulPrecision,
        x: Node,
        alike: range,
        w: Node,
        bias: list[Node],
    ) -> Node:
        """In int8, the elements of `x` that differ only along the axes `alike` share a scale."""
        dtype, packed = self.operand_type(precision), self.pack(g, w, precision, _is_widened_bfloat16(w))
        x = g.pad(x, -1, 0, -x.shape[-1] % (BLOCK if precision in BITS else 4 // dtype.size))
        if precision in BITS:
            whole, scale = quantized(g, x, alike, dtype, INT16_PEAK)
            result = g.apply(pw.MULTIPLY, g.add(op, whole, packed.panels), scale)
            return g.apply(pw.ADD, result, *bias) if bias else result
        if packed.scale is None or packed.sums is None:
            return g.add(op, g.cast(x, dtype), packed.panels, *bias)
        whole, scale = quantized(g, x, alike, dtype)
        result = g.add(op, whole, packed.panels)
        if dtype is DType.U8:
            result = g.apply(pw.SUBTRACT, result, g.apply(pw.MULTIPLY, packed.sums, UNSIGNED_ZERO))
        result = g.apply(pw.MULTIPLY, g.apply(pw.MULTIPLY, g.cast(result, DType.F32), packed.scale), scale)
        return g.apply(pw.ADD, result, *bias) if bias else result

    def pack(
        self, g: GraphBuilder, w: Node, precision: MatMulPrecision = "float32", fits_bfloat16: bool = False
    ) -> _Packed:
        """`w[group, *depth, column]` as `[group * panel, depth, width]`, or in words as `PackedMatMul` says."""
        is_narrow = fits_bfloat16 and precision in ("float32", "bfloat16")
        if (key := (Alias.of(w), precision, is_narrow)) in self.packs:
            return self.packs[key]
        groups, *depths, columns = w.shape
        width, bits = self.panel_width(typical(columns)), BITS.get(precision)
        several = 1 if bits else 4 // self.operand_type(precision).size
        matrix, scale, sums = g.reshape(w, (groups, product(depths), columns)), None, None
        if precision == "int8":
            matrix, scale = quantized(g, matrix, range(1, 2), DType.I8)
            scale, sums = (g.reshape(x, (columns,)) for x in (scale, g.reduce("sum", g.cast(matrix, DType.I32), [1])))
        elif precision == "bfloat16" or is_narrow:
            matrix = g.cast(matrix, DType.BF16)
        stored = _in_panels(g, g.pad(matrix, 1, 0, -product(depths) % (BLOCK if bits else several)), width, several)
        stored = g.add(QuantizeBlocks(bits), stored) if bits else stored
        self.packs[key] = _Packed(stored, scale, sums)
        for weight, (group, *within, column) in _weights_within(w, is_narrow):
            depth, shape = flatten(within, depths), weight.type.shape
            panel = group * ceil_divide(columns, width) + column // width
            home = Alias(
                stored, ViewOp((panel, depth // several, column % width, depth % several)[: stored.rank], shape)
            )
            if precision == "float32" or is_narrow:
                self.homes.setdefault(weight.name, home)
            else:
                scales = Alias(scale, ViewOp((column,), shape)).moved_to(scale) if scale else None
                self.quantized.setdefault(weight.name, (home, scales))
        return self.packs[key]


def _in_panels(g: GraphBuilder, matrices: Node, width: int, several: int) -> Node:
    groups, depth, columns = matrices.shape
    panels, words = ceil_divide(columns, width), depth // several
    padded = g.reshape(g.pad(matrices, 2, 0, panels * width - columns), (groups, words, several, panels, width))
    shape = (groups * panels, words, width, several)[: 3 + (several > 1)]
    return g.add(Copy(), g.reshape(g.permute(padded, (0, 3, 1, 4, 2)), shape))


def _is_widened_bfloat16(node: Node) -> bool:
    if isinstance(node.op, ViewOp | Concat):
        return all(map(_is_widened_bfloat16, node.inputs))
    return isinstance(node.op, Cast) and node.inputs[0].dtype is DType.BF16


def _packed_convolution(g: GraphBuilder, packer: _Packer, op: Convolution, x: Node, w: Node) -> Node:
    (groups, *taps, depth, columns), slides = w.shape, op.windows
    if depth == 1 and groups != 1:
        shape = replaced(x.shape, -1, groups * columns)
        x = g.view(x, shape, replaced(identity(shape), -1, identity(shape)[-1] // columns))
        panels = packer.pack(g, g.reshape(g.move_axis(w, 0, -2), (1, *taps, groups * columns))).panels
        return g.add(PackedConvolution(slides, 1, groups * columns, depthwise=True), x, panels)
    if groups == 1 and slides[-1].dilation == 1 and typical(depth) < MIN_CHANNELS_PER_TAP:
        x, slides = _with_rows_as_taps(g, x, slides[-1]), (*slides[:-1], Window(slides[-1].count, 1))
    packed = PackedConvolution(slides, groups, columns, depthwise=False)
    return packer.multiply(g, packed, op.precision, x, range(1, x.rank), w, [])


def _with_rows_as_taps(g: GraphBuilder, x: Node, slide: Window) -> Node:
    """Once its padding is written out, a row of the window lies in one piece, and can be read as a single tap."""
    before, channels = maximum(slide.before, 0), x.shape[-1]
    padded = g.add(Copy(), g.pad(x, -2, before, maximum(slide.end - x.shape[-2], 0)))
    shape = (*x.shape[:-2], slide.count, slide.taps * channels)
    *outer, result, within = identity(shape)
    return g.view(padded, shape, (*outer, slide.position(result, within // channels) + before, within % channels))


def _weights_within(node: Node, widened: bool) -> Iterator[tuple[Weight, Index]]:
    """The weights that lie whole within `node`, each with the node's index of its element `(i0, i1, ...)`."""
    if isinstance(node.op, Weight):
        yield node.op, identity(node.shape)
    elif isinstance(node.op, ViewOp):
        if (back := inverted(node.op.index, node.shape, node.base.shape)) is not None:
            for weight, index in _weights_within(node.base, widened):
                yield weight, compose(back, node.base.shape, index)
    elif widened and isinstance(node.op, Cast) and node.inputs[0].dtype is DType.BF16:
        yield from _weights_within(node.inputs[0], widened=False)
    elif isinstance(node.op, Concat):
        start: Size = 0
        for piece in node.inputs:
            for weight, index in _weights_within(piece, widened):
                yield weight, replaced(index, node.op.axis, index[node.op.axis] + start)
            start += piece.shape[node.op.axis]
