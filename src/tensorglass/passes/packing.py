"""Weight packing: rearranges weights into the column panels that the CPU's matmul microkernel reads in order.

A `[K, N]` matrix becomes `[panel, K, width]`. Packing is an index map, so `graph.weights` can still say where each
element of a model's weight is. Operands of matmuls in a lower precision are also cast or quantized here.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.blocks import BLOCK, BLOCK_BITS, QuantizeBlocks
from tensorglass.ir.builder import GraphBuilder, replaced, rewrite
from tensorglass.ir.convolution import Convolution, PackedConvolution, Window
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import Index, Shape, compose, flatten, identity, inverted
from tensorglass.ir.operators import Concat, MatMul, MatMulPrecision, Operator, PackedMatMul, ViewOp, Weight
from tensorglass.ir.pointwise import Cast, Copy
from tensorglass.ir.recurrence import Recurrence
from tensorglass.ir.sizes import Size, ceil_divide, maximum, product, typical
from tensorglass.ir.types import DType
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.precision import INT16_MAX, UINT8_ZERO_POINT, quantize
from tensorglass.passes.projections import has_constant_weight

# With fewer channels than this, as in a network's first layer, one tap's K is too short for the microkernel's loop.
MIN_CHANNELS_PER_TAP = 16


def pack_weights(
    graph: Graph, panel_width: Callable[[int], int], operand_type: Callable[[MatMulPrecision], DType]
) -> Graph:
    """Make linear layers, convolutions and recurrences read their weights packed into panels.

    `MatMul(x, w)` becomes `PackedMatMul(x, pack(w))`, where `pack` is views and a copy that constant folding runs once.
    The target supplies `panel_width`, which chooses a width for a number of columns, and `operand_type`, which gives
    the dtype of the activations in a matmul of some precision.
    """
    constants = constant_nodes(graph)
    packer = _Packer(panel_width, operand_type)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if isinstance(node.op, Convolution):
            return _packed_convolution(g, packer, node.op, *inputs)
        if isinstance(node.op, Recurrence):
            x, w, *rest = inputs
            return g.add(node.op, x, packer.pack(g, g.reshape(w, (1, *w.shape))).panels, *rest)
        if isinstance(node.op, MatMul) and has_constant_weight(node, constants):
            a, b, *bias = inputs
            op = PackedMatMul(typical(b.shape[1]))
            w = g.reshape(b, (1, *b.shape))
            return packer.multiply(g, op, node.op.precision, a, w, bias, scale_axes=range(a.rank - 1, a.rank))
        return None

    packed = rewrite(graph, rule)
    # A weight that was packed both exactly and in a lower precision is found at its exact copy.
    lossy = {name: copy for name, copy in packer.lossy_copies.items() if name not in packer.exact_copies}
    locations = {name: location for name, (location, _) in lossy.items()} | packer.exact_copies
    scales = {name: scale for name, (_, scale) in lossy.items()}
    return replace(packed, weights=packed.weights | locations, quantized=scales)


@dataclass(frozen=True)
class _PackedWeight:
    """A weight's panels. An int8 weight also has each column's scale, and the sum of each column's integers."""

    panels: Node
    scale: Node | None = None
    column_sums: Node | None = None


class _Packer:
    """Packs each weight once for each precision, and records where the model's weights are in the packed copies."""

    def __init__(self, panel_width: Callable[[int], int], operand_type: Callable[[MatMulPrecision], DType]) -> None:
        self.panel_width = panel_width
        self.operand_type = operand_type
        self.cache: dict[tuple[Alias, MatMulPrecision, bool], _PackedWeight] = {}
        # By the name of a model's weight: where it was packed. A lossy copy may come with scales.
        self.exact_copies: dict[str, Alias] = {}
        self.lossy_copies: dict[str, tuple[Alias, Alias | None]] = {}

    def multiply(
        self,
        g: GraphBuilder,
        op: Operator,
        precision: MatMulPrecision,
        x: Node,
        w: Node,
        bias: list[Node],
        scale_axes: range,
    ) -> Node:
        """Pack `w` and apply the packed matmul or convolution `op`, converting `x` and the result as `precision` needs.

        When `x` is quantized, elements that differ only along `scale_axes` share a scale. `bias` has one node or none.
        """
        dtype = self.operand_type(precision)
        packed = self.pack(g, w, precision, _is_widened_bfloat16(w))
        is_block_quantized = precision in BLOCK_BITS
        k_multiple = BLOCK if is_block_quantized else _pack_factor(dtype)
        x = g.pad(x, -1, 0, -x.shape[-1] % k_multiple)
        if is_block_quantized:
            x, x_scale = quantize(g, x, scale_axes, dtype, INT16_MAX)
            result = g.add(op, x, packed.panels)
        elif packed.scale is not None and packed.column_sums is not None:
            x, x_scale = quantize(g, x, scale_axes, dtype)
            result = g.add(op, x, packed.panels)
            if dtype is DType.U8:  # Take out what the activations' zero point added.
                result = g.apply(pw.SUBTRACT, result, g.apply(pw.MULTIPLY, packed.column_sums, UINT8_ZERO_POINT))
            result = g.apply(pw.MULTIPLY, g.cast(result, DType.F32), packed.scale)
        else:
            return g.add(op, g.cast(x, dtype), packed.panels, *bias)
        result = g.apply(pw.MULTIPLY, result, x_scale)
        return g.apply(pw.ADD, result, *bias) if bias else result

    def pack(
        self, g: GraphBuilder, w: Node, precision: MatMulPrecision = "float32", fits_bfloat16: bool = False
    ) -> _PackedWeight:
        """Convert `w[group, *K, column]` to `precision`, and lay it out in panels as `PackedMatMul` describes.

        The panels of all groups follow each other. `fits_bfloat16` says that bfloat16 holds `w` exactly.
        """
        is_exact_bfloat16 = fits_bfloat16 and precision in ("float32", "bfloat16")
        key = (Alias.of(w), precision, is_exact_bfloat16)
        if key in self.cache:
            return self.cache[key]
        groups, *k_shape, columns = w.shape
        k = product(k_shape)
        width = self.panel_width(typical(columns))
        bits = BLOCK_BITS.get(precision)
        pack_factor = 1 if bits else _pack_factor(self.operand_type(precision))

        matrix = g.reshape(w, (groups, k, columns))
        scale = None
        column_sums = None
        if precision == "int8":
            matrix, scale = quantize(g, matrix, range(1, 2), DType.I8)
            column_sums = g.reduce("sum", g.cast(matrix, DType.I32), [1])
            scale = g.reshape(scale, (columns,))
            column_sums = g.reshape(column_sums, (columns,))
        elif precision == "bfloat16" or is_exact_bfloat16:
            matrix = g.cast(matrix, DType.BF16)

        k_multiple = BLOCK if bits else pack_factor
        panels = _in_panels(g, g.pad(matrix, 1, 0, -k % k_multiple), width, pack_factor)
        if bits:
            panels = g.add(QuantizeBlocks(bits), panels)
        self.cache[key] = _PackedWeight(panels, scale, column_sums)

        # Record where each of the model's weights that `w` contains has gone.
        for weight, (group, *k_index, column) in _weights_within(w, is_exact_bfloat16):
            row = flatten(k_index, k_shape)
            panel = group * ceil_divide(columns, width) + column // width
            index = (panel, row // pack_factor, column % width, row % pack_factor)
            location = Alias(panels, ViewOp(index[: panels.rank], weight.type.shape))
            if precision == "float32" or is_exact_bfloat16:
                self.exact_copies.setdefault(weight.name, location)
            else:
                scales = Alias(scale, ViewOp((column,), weight.type.shape)).moved_to(scale) if scale else None
                self.lossy_copies.setdefault(weight.name, (location, scales))
        return self.cache[key]


def _pack_factor(dtype: DType) -> int:
    """Count the elements in a 32-bit word, which is how far along K one step of the microkernel goes."""
    return 4 // dtype.size


def _in_panels(g: GraphBuilder, matrices: Node, width: int, pack_factor: int) -> Node:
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


def _is_widened_bfloat16(node: Node) -> bool:
    """Tell whether all of `node` was cast up from bfloat16, so that casting it back loses nothing."""
    if isinstance(node.op, ViewOp | Concat):
        return all(map(_is_widened_bfloat16, node.inputs))
    return isinstance(node.op, Cast) and node.inputs[0].dtype is DType.BF16


def _packed_convolution(g: GraphBuilder, packer: _Packer, op: Convolution, x: Node, w: Node) -> Node:
    """Replace a convolution with a `PackedConvolution`, a depthwise one if each of its groups reads one channel."""
    groups, *taps, in_channels, columns = w.shape
    windows = op.windows
    if in_channels == 1 and groups != 1:
        # Each input channel is repeated for each of its output channels.
        shape = replaced(x.shape, -1, groups * columns)
        index = identity(shape)
        x = g.view(x, shape, replaced(index, -1, index[-1] // columns))
        matrix = g.reshape(g.move_axis(w, 0, -2), (1, *taps, groups * columns))
        panels = packer.pack(g, matrix).panels
        return g.add(PackedConvolution(windows, groups=1, columns=groups * columns, depthwise=True), x, panels)
    if groups == 1 and windows[-1].dilation == 1 and typical(in_channels) < MIN_CHANNELS_PER_TAP:
        x = _with_rows_as_taps(g, x, windows[-1])
        windows = (*windows[:-1], Window(count=windows[-1].count, taps=1))
    packed = PackedConvolution(windows, groups=groups, columns=columns, depthwise=False)
    return packer.multiply(g, packed, op.precision, x, w, bias=[], scale_axes=range(1, x.rank))


def _with_rows_as_taps(g: GraphBuilder, x: Node, window: Window) -> Node:
    """View `x[..., width, channel]` as `[..., output position, tap * channel]`: an im2col along the last spatial axis.

    The padding is written out first. Each row of the window is then contiguous, and can be read as a single tap.
    """
    channels = x.shape[-1]
    before = maximum(window.before, 0)
    after = maximum(window.end - x.shape[-2], 0)
    padded = g.add(Copy(), g.pad(x, -2, before, after))
    shape = (*x.shape[:-2], window.count, window.taps * channels)
    *outer, output_position, k = identity(shape)
    input_position = window.position(output_position, k // channels) + before
    return g.view(padded, shape, (*outer, input_position, k % channels))


def _weights_within(node: Node, widened: bool) -> Iterator[tuple[Weight, Index]]:
    """Find the model's weights that `node` contains whole, looking through permuting views and concatenations.

    Each comes with the index in `node` of its element `(i0, i1, ...)`. With `widened`, look through a cast from
    bfloat16 too.
    """
    if isinstance(node.op, Weight):
        yield node.op, identity(node.shape)
    elif isinstance(node.op, ViewOp):
        inverse = inverted(node.op.index, node.shape, node.base.shape)
        if inverse is not None:
            for weight, index in _weights_within(node.base, widened):
                yield weight, compose(inverse, node.base.shape, index)
    elif widened and isinstance(node.op, Cast) and node.inputs[0].dtype is DType.BF16:
        yield from _weights_within(node.inputs[0], widened=False)
    elif isinstance(node.op, Concat):
        start: Size = 0
        for piece in node.inputs:
            for weight, index in _weights_within(piece, widened):
                yield weight, replaced(index, node.op.axis, index[node.op.axis] + start)
            start += piece.shape[node.op.axis]
