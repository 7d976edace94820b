"""Weight packing: rearranges weights into the column panels that the CPU's matmul microkernel reads in order.

A `[K, N]` matrix becomes `[panel, K, width]`. Packing is an index map, so `graph.weights` can still say where each
element of a model's weight is. Operands of matmuls in a lower precision are also cast or quantized here.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.blocks import BLOCK, BLOCK_BITS, QuantizeBlockActivations, QuantizeBlocks
from tensorglass.ir.builder import GraphBuilder, replaced, rewrite
from tensorglass.ir.convolution import Convolution, PackedConvolution, Window
from tensorglass.ir.encodings import encoding_of, is_zero, stored_parts
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.grouped import GroupedMatMul, PackedGroupedMatMul
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import MatMul, MatMulPrecision, Operator, PackedMatMul, ViewOp
from tensorglass.ir.pairing import TILE, PackRows, PairedMatMul, PairTerms
from tensorglass.ir.pointwise import Copy
from tensorglass.ir.quantization import Dequantize
from tensorglass.ir.recurrence import Recurrence
from tensorglass.ir.sizes import at_least, maximum, product, typical
from tensorglass.ir.types import DType
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.encoded_weights import is_weight_stack
from tensorglass.passes.experts import row_blocks
from tensorglass.passes.panels import as_depthwise, as_matrices, in_panels, packed_locations, weights_within
from tensorglass.passes.precision import INT16_MAX, UINT8_ZERO_POINT, quantize
from tensorglass.passes.projections import has_constant_weight

# With fewer channels than this, as in a network's first layer, one tap's K is too short for the microkernel's loop.
MIN_CHANNELS_PER_TAP = 16
# With a shorter K, starting and checking a tile costs as much as Winograd's inner product saves.
MIN_PAIRED_K = 256
# With fewer columns, so does packing the left operand.
MIN_PAIRED_COLUMNS = 256
# A smaller weight takes a few microseconds for one row, beside which that further step would show.
MIN_PAIRED_ELEMENTS = 384 * 384
# Up to this many rows, the time goes into loading the weight, and pairing gains nothing.
MAX_UNPAIRED_ROWS = 12


def pack_weights(
    graph: Graph,
    panel_width: Callable[[int, DType], int],
    operand_type: Callable[[MatMulPrecision], DType],
    may_pair: bool,
) -> Graph:
    """Make linear layers, convolutions and recurrences read their weights packed into panels.

    `MatMul(x, w)` becomes `PackedMatMul(x, pack(w))`, where `pack` is views and a copy that constant folding runs once.
    The target supplies `panel_width`, which chooses a width for a number of columns of some dtype, and `operand_type`,
    which gives the dtype of the activations in a matmul of some precision. If `may_pair`, large float32 linear layers
    use Winograd's inner product.
    """
    constants = constant_nodes(graph)
    packer = _Packer(panel_width, operand_type)
    shared_row_blocks = functools.cache(row_blocks)  # A layer's grouped matmuls have the same groups.

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if isinstance(node.op, Convolution) and not isinstance(node.op, PackedConvolution):
            return _packed_convolution(g, packer, node.op, *inputs)
        if isinstance(node.op, Recurrence):
            return _packed_recurrence(g, packer, node.op, *inputs)
        if isinstance(node.op, GroupedMatMul):
            a, w, sizes = inputs
            table = shared_row_blocks(g, sizes, a.shape[0])
            grouped = PackedGroupedMatMul(typical(w.shape[-1]))
            return packer.multiply(g, grouped, node.op.precision, a, w, [], scale_axes=range(1, 2), tables=[table])
        if may_pair and has_constant_weight(node, constants) and _gains_by_pairing(node):
            return _paired_matmul(g, packer, node, *inputs)
        if isinstance(node.op, MatMul) and _is_empty_linear_layer(node, constants):
            # Its weight is still laid out as usual, so that another program's copy of that is the same and is shared.
            packer.pack(g, g.reshape(inputs[1], (1, *inputs[1].shape)), node.op.precision)
            return g.full(node.shape, 0, node.dtype)
        if isinstance(node.op, MatMul) and (has_constant_weight(node, constants) or _is_encoded_stack(node, constants)):
            a, b, *bias = inputs
            op = PackedMatMul(typical(b.shape[-1]), batched=b.rank > 2)
            w = g.reshape(b, (product(b.shape[:-2]), *b.shape[-2:]))
            return packer.multiply(g, op, node.op.precision, a, w, bias, scale_axes=range(a.rank - 1, a.rank))
        return None

    packed = rewrite(graph, rule)
    # A weight that was packed both exactly and in a lower precision is found at its exact copy.
    lossy = {name: copy for name, copy in packer.lossy_copies.items() if name not in packer.exact_copies}
    locations = {name: location for name, (location, _) in lossy.items()} | packer.exact_copies
    scales = {name: scale for name, (_, scale) in lossy.items()}
    return replace(packed, weights=packed.weights | locations, quantized=scales)


def _gains_by_pairing(node: Node) -> bool:
    """Tell whether the linear layer `node` is faster in the form of `ir/pairing.py`.

    The answer depends on the weight alone, so that a row has the same bits in a batch of any size.
    """
    w = node.inputs[1]
    if node.op != MatMul("float32") or w.dtype is not DType.F32 or encoding_of(w) is not None:
        return False
    k, columns = map(typical, w.shape)
    return k >= MIN_PAIRED_K and columns >= MIN_PAIRED_COLUMNS and k * columns >= MIN_PAIRED_ELEMENTS


def loses_by_pairing(graph: Graph) -> bool:
    """Tell whether `graph` has layers to pair, but can never give any of them enough rows to gain by it."""
    constants = constant_nodes(graph)
    layers = [node for node in graph.nodes if has_constant_weight(node, constants) and _gains_by_pairing(node)]
    has_convolutions = any(isinstance(node.op, Convolution) for node in graph.nodes)  # A later pass makes some layers.
    is_short = all(at_least(MAX_UNPAIRED_ROWS, product(node.shape[:-1])) for node in layers)
    return bool(layers) and is_short and not has_convolutions


def _paired_matmul(g: GraphBuilder, packer: "_Packer", node: Node, a: Node, w: Node, *bias: Node) -> Node:
    """Replace the linear layer `node` with a `PairedMatMul`. Without rows, it only lays out its weight."""
    panels, terms = packer.pack_for_pairing(g, g.reshape(w, (1, *w.shape)))
    if 0 in a.shape:
        return g.full(node.shape, 0, node.dtype)
    op = PairedMatMul(columns=typical(w.shape[1]), rows=a.shape[:-1])
    return g.add(op, g.add(PackRows(), a, terms), panels, terms, *bias)


def _is_empty_linear_layer(node: Node, constants: set[Node]) -> bool:
    """Tell whether the matmul `node` multiplies no rows at all by a weight."""
    x, w, *_ = node.inputs
    return 0 in x.shape[:-1] and 0 not in w.shape and w.rank == 2 and w in constants


def _is_encoded_stack(node: Node, constants: set[Node]) -> bool:
    """Tell whether the matmul `node` multiplies by a stack of weights, as of experts, that are not plain float32."""
    is_lowered = node.op != MatMul("float32")
    return is_weight_stack(node.inputs[1], constants) and (is_lowered or encoding_of(node.inputs[1]) is not None)


@dataclass(frozen=True)
class _PackedWeight:
    """A weight's panels. An int8 weight also has each column's scale, and the sum of each column's integers.

    One that the model holds in integers has their scales and zero points as its `decoding`, each `[group, 1, column]`.
    """

    panels: Node
    scale: Node | None = None
    column_sums: Node | None = None
    decoding: tuple[Node, ...] = ()


class _Packer:
    """Packs each weight once for each precision, and records where the model's weights are in the packed copies."""

    def __init__(
        self, panel_width: Callable[[int, DType], int], operand_type: Callable[[MatMulPrecision], DType]
    ) -> None:
        self.panel_width = panel_width
        self.operand_type = operand_type
        self.cache: dict[tuple[Alias, MatMulPrecision], _PackedWeight] = {}
        self.paired: dict[Alias, tuple[Node, Node]] = {}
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
        tables: Sequence[Node] = (),
    ) -> Node:
        """Pack `w` and apply the packed matmul or convolution `op`, converting `x` and the result as `precision` needs.

        When `x` is quantized, elements that differ only along `scale_axes` share a scale. `bias` has one node or none.
        `tables` are the further operands of a grouped matmul, which is in floats or block-quantized.
        """
        dtype = DType.F64 if x.dtype is DType.F64 else self.operand_type(precision)
        packed = self.pack(g, w, precision)
        is_block_quantized = precision in BLOCK_BITS
        k_multiple = BLOCK if is_block_quantized else _pack_factor(dtype)
        x = g.pad(x, -1, 0, -x.shape[-1] % k_multiple)
        if precision == "w4a8":
            blocks = g.add(QuantizeBlockActivations(dtype, BLOCK_BITS[precision]), x)
            return g.add(op, blocks, packed.panels, *bias, *tables)
        if is_block_quantized:
            x, x_scale = quantize(g, x, scale_axes, dtype, INT16_MAX)
            result = g.add(op, x, packed.panels, *tables)
        elif packed.scale is not None and packed.column_sums is not None:
            x, x_scale = quantize(g, x, scale_axes, dtype)
            result = g.add(op, x, packed.panels)
            by_column = result.shape[-1:] if w.shape[0] == 1 else replaced(result.shape, -2, 1)
            if dtype is DType.U8:  # Take out what the activations' zero point added.
                excess = g.apply(pw.MULTIPLY, g.reshape(packed.column_sums, by_column), UINT8_ZERO_POINT)
                result = g.apply(pw.SUBTRACT, result, excess)
            result = g.apply(pw.MULTIPLY, g.cast(result, DType.F32), g.reshape(packed.scale, by_column))
        elif packed.decoding and isinstance(op, PackedMatMul) and not tables:
            return _times_integers(g, op, x, packed, bias)
        else:
            return g.add(op, g.cast(x, dtype), self.decoded_panels(g, packed), *bias, *tables)
        result = g.apply(pw.MULTIPLY, result, x_scale)
        return g.apply(pw.ADD, result, *bias) if bias else result

    def pack(self, g: GraphBuilder, w: Node, precision: MatMulPrecision = "float32") -> _PackedWeight:
        """Convert `w[group, *K, column]` to `precision`, and lay it out in panels as `PackedMatMul` describes.

        The panels of all groups follow each other. A weight that is stored in 16 bits stays so, if `precision` allows.
        """
        key = (Alias.of(w), precision)
        if key not in self.cache:
            if halves := _exact_halves(g, w, precision):
                self.cache[key] = _PackedWeight(self._exact_panels(g, halves, precision))
            elif precision != "float32":
                self.cache[key] = self._quantized_panels(g, w, precision)
            elif _has_column_scales(w):
                values, *parameters = stored_parts(g, w)
                first_rows = tuple(g.slice(as_matrices(g, x), 1, 0, 1) for x in parameters)
                self.cache[key] = _PackedWeight(self._exact_panels(g, values), decoding=first_rows)
            else:
                self.cache[key] = _PackedWeight(self._exact_panels(g, w, precision))
        return self.cache[key]

    def pack_for_pairing(self, g: GraphBuilder, w: Node) -> tuple[Node, Node]:
        """Lay out the float32 `w[1, K, column]` for Winograd's inner product. Give the panels and their terms."""
        key = Alias.of(w)
        if key not in self.paired:
            panels = in_panels(g, w, TILE, pack_factor=1)
            self.exact_copies = packed_locations(w, panels) | self.exact_copies
            self.paired[key] = (panels, g.add(PairTerms(), panels))
        return self.paired[key]

    def _panels(self, g: GraphBuilder, matrix: Node, precision: MatMulPrecision) -> Node:
        """Lay out `matrix[group, K, column]`, with K padded to the microkernel's step."""
        pack_factor = 1 if precision in BLOCK_BITS else _pack_factor(self.operand_type(precision))
        k_multiple = BLOCK if precision in BLOCK_BITS else pack_factor
        padded = g.pad(matrix, 1, 0, -matrix.shape[1] % k_multiple)
        return in_panels(g, padded, self.panel_width(typical(matrix.shape[2]), matrix.dtype), pack_factor)

    def _exact_panels(self, g: GraphBuilder, w: Node, precision: MatMulPrecision = "float32") -> Node:
        panels = self._panels(g, as_matrices(g, w), precision)
        self.exact_copies = packed_locations(w, panels) | self.exact_copies
        return panels

    def in_panel_rows(self, g: GraphBuilder, packed: _PackedWeight) -> list[Node]:
        """Lay out the scales and the zero points of integer panels as one row of those panels each."""
        return [self._panels(g, row, "float32") for row in packed.decoding]

    def decoded_panels(self, g: GraphBuilder, packed: _PackedWeight) -> Node:
        """Decode integer panels for a kernel that can't read them. Each call does so in order, with no transpose."""
        return (
            g.apply(Dequantize(), packed.panels, *self.in_panel_rows(g, packed)) if packed.decoding else packed.panels
        )

    def _quantized_panels(self, g: GraphBuilder, w: Node, precision: MatMulPrecision) -> _PackedWeight:
        """Round `w` to a lower precision and pack it. The model's weights are then only in that lossy copy."""
        matrix = as_matrices(g, w)
        scale = None
        column_sums = None
        if precision == "int8":
            matrix, scale = quantize(g, matrix, range(1, 2), DType.I8)
            column_sums = g.reduce("sum", g.cast(matrix, DType.I32), [1])
            scale = g.reshape(scale, (scale.type.count,))
            column_sums = g.reshape(column_sums, scale.shape)
        elif precision == "bfloat16":
            matrix = g.cast(matrix, DType.BF16)
        panels = self._panels(g, matrix, precision)
        if precision in BLOCK_BITS:
            panels = g.add(QuantizeBlocks(BLOCK_BITS[precision]), panels)

        locations = packed_locations(w, panels, widened=True)
        for weight, (group, *_, column) in weights_within(w, widened=True):
            scale_of_element = ViewOp((group * w.shape[-1] + column,), weight.type.shape)
            scales = Alias(scale, scale_of_element).moved_to(scale) if scale else None
            self.lossy_copies.setdefault(weight.name, (locations[weight.name], scales))
        return _PackedWeight(panels, scale, column_sums)


def _times_integers(g: GraphBuilder, op: PackedMatMul, x: Node, packed: _PackedWeight, bias: list[Node]) -> Node:
    """Multiply floats by a weight's integers, which the microkernel widens, and decode the product in the epilogue."""
    result = g.add(op, x, packed.panels)
    by_column = replaced(result.shape, -2, 1) if op.batched else result.shape[-1:]
    scale, zero = (g.reshape(parameter, by_column) for parameter in packed.decoding)
    if not is_zero(zero):
        excess = g.apply(pw.MULTIPLY, g.reduce("sum", x, [x.rank - 1]), g.cast(zero, DType.F32))
        result = g.apply(pw.SUBTRACT, result, excess)
    result = g.apply(pw.MULTIPLY, result, scale)
    return g.apply(pw.ADD, result, *bias) if bias else result


def _pack_factor(dtype: DType) -> int:
    """Count the elements in a 32-bit word, which is how far along K one step of the microkernel goes."""
    return max(4 // dtype.size, 1)


def _exact_halves(g: GraphBuilder, w: Node, precision: MatMulPrecision) -> Node | None:
    """Give the 16-bit floats that `w` is decoded from, if a matmul of `precision` can read them as they are."""
    encoding = encoding_of(w)
    readable = {"float32": (DType.F16, DType.BF16), "bfloat16": (DType.BF16,)}.get(precision, ())
    if encoding is None or encoding.dtype not in readable:
        return None
    (values,) = stored_parts(g, w)
    return values


def _has_column_scales(w: Node) -> bool:
    """Tell whether `w[group, *K, column]` is decoded from integers whose scales and zero points don't vary along K."""
    encoding = encoding_of(w)
    return encoding is not None and encoding.dtype.is_integer and encoding.axes <= {0, w.rank - 1}


def _packed_recurrence(g: GraphBuilder, packer: _Packer, op: Recurrence, x: Node, w: Node, *others: Node) -> Node:
    """Pack a recurrent layer's weight. If it is one direction of the model's, all of that is packed, and only once."""
    stack = g.reshape(w, (1, *w.shape))
    direction = 0
    view = Alias.of(w).view
    if w.base.rank == 3 and isinstance(view.index[0], int):
        direction = view.index[0]
        shape = (w.base.shape[0], *w.shape)
        first, *rest = identity(shape)
        stack = g.view(w.base, shape, (first, *view.source_index(tuple(rest))[1:]))
    packed = packer.pack(g, stack)
    count = packed.panels.shape[0] // stack.shape[0]
    panels, *rows = (g.slice(y, 0, direction * count, count) for y in (packed.panels, *packer.in_panel_rows(g, packed)))
    return g.add(op, x, panels, *others, *(g.cast(g.reshape(row, (row.type.count,)), DType.F32) for row in rows))


def _packed_convolution(g: GraphBuilder, packer: _Packer, op: Convolution, x: Node, w: Node) -> Node:
    """Replace a convolution with a `PackedConvolution`, a depthwise one if each of its groups reads one channel."""
    groups, *_, in_channels, columns = w.shape
    windows = op.windows
    if in_channels == 1 and groups != 1:
        x, matrix = as_depthwise(g, x, w)
        panels = g.cast(packer.decoded_panels(g, packer.pack(g, matrix)), x.dtype)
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
