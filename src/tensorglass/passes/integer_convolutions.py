"""Puts each `IntegerConvolution` into the form that a backend runs: packed for the CPU, or else as float32."""

from collections.abc import Callable
from dataclasses import replace

from tensorglass.errors import UnsupportedOperator
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, replaced, rewrite
from tensorglass.ir.convolution import Convolution, Window
from tensorglass.ir.encodings import is_zero
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import flatten, identity
from tensorglass.ir.operators import MatMul, ViewOp
from tensorglass.ir.quantization import K_STEP, IntegerConvolution, PackedIntegerConvolution, PanelSums, Quantize
from tensorglass.ir.sizes import axes_in, ceil_divide, product, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.panels import as_depthwise, as_matrices, in_panels, packed_locations

I32 = DType.I32
# Float32 holds every integer up to 2**24, and a product of two offset 8-bit values is at most 255 * 255.
EXACT_TERMS = 256


def pack_integer_weights(graph: Graph, panel_width: Callable[[int], int], depthwise_width: int) -> Graph:
    """Replace each `IntegerConvolution` with a `PackedIntegerConvolution`, whose panels hold the weights' own bytes.

    Constant folding packs a constant weight once, and any other is packed on each call.
    """
    constants = constant_nodes(graph)
    locations: dict[str, Alias] = {}
    packed: dict[tuple[Alias, bool], list[Node]] = {}

    def pack(g: GraphBuilder, w: Node, depthwise: bool, is_constant: bool) -> list[Node]:
        """Pack `w` once, and return its panels and what the kernel needs to know of them."""
        key = (Alias.of(w), depthwise)
        if key not in packed:
            width = depthwise_width if depthwise else panel_width(typical(w.shape[-1]))
            matrix = as_matrices(g, w)
            packed[key] = [in_panels(g, matrix, width, 1)] if depthwise else _panels_and_sums(g, matrix, width)
            if is_constant:
                locations.update(packed_locations(w, packed[key][0]))
        return packed[key]

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if not isinstance(node.op, IntegerConvolution):
            return None
        x, w, x_zero, w_zero = inputs
        x = _quantized_before_transposing(g, x)
        groups, *_, in_channels, columns = w.shape
        is_constant = node.inputs[1] in constants
        if in_channels == 1 and groups != 1 and node.op.windows:
            x, w = as_depthwise(g, x, w)
            (panels,) = pack(g, w, True, is_constant)
            op = PackedIntegerConvolution(node.op.windows, groups=1, columns=groups * columns, depthwise=True)
            return g.add(op, x, panels, x_zero, g.add(pw.Copy(), g.pad(w_zero, 0, 0, -op.columns % panels.shape[2])))

        op = PackedIntegerConvolution(node.op.windows, groups=groups, columns=columns, depthwise=False)
        panels, sums = pack(g, w, False, is_constant)
        if is_zero(w_zero) and w.dtype.is_signed:
            return g.add(op, x, panels, x_zero, sums)
        # What the weights' zero point adds is its product with the sum of each window: a convolution with ones.
        ones, sums_of_ones = pack(g, g.full(replaced(w.shape, -1, 1), 1, DType.I8), False, False)
        window_sums = g.add(replace(op, columns=1), x, ones, x_zero, sums_of_ones)
        result = g.add(op, x, panels, x_zero, sums)
        index = identity(result.shape)
        window_sums = g.view(window_sums, result.shape, replaced(index, -1, index[-1] // columns))
        return g.apply(pw.SUBTRACT, result, g.apply(pw.MULTIPLY, window_sums, _signed(g, w_zero)))

    result = rewrite(graph, rule)
    return replace(result, weights=result.weights | locations)


def _quantized_before_transposing(g: GraphBuilder, x: Node) -> Node:
    """Store an image's bytes before its channels are moved last. Fused with that move, `Quantize` would be scalar."""
    if not isinstance(x.op, ViewOp) or not isinstance(x.base.op, Quantize):
        return x
    offset = flatten(x.op.index, x.base.shape)
    is_transposed = any(stride_along(offset, axis) != 1 for axis in axes_in(identity(x.shape)[-1]))
    return g.add(x.op, g.add(pw.Copy(), x.base)) if is_transposed else x


def _signed(g: GraphBuilder, w: Node) -> Node:
    """Widen weights to the int32 that the microkernel takes them for."""
    wide = g.cast(w, I32)
    return wide if w.dtype.is_signed else g.apply(pw.SUBTRACT, wide, 128)


def _panels_and_sums(g: GraphBuilder, matrix: Node, width: int) -> list[Node]:
    """Pack `matrix[group, K, column]`, and return the panels with their `PanelSums`."""
    k = matrix.shape[1]
    padding = ceil_divide(k, K_STEP) * K_STEP - k
    panels = in_panels(g, g.pad(matrix, 1, 0, padding, 0 if matrix.dtype.is_signed else 128), width, 4)
    return [panels, g.add(PanelSums(), panels)]


def multiply_integers_as_floats(graph: Graph) -> Graph:
    """Compute each `IntegerConvolution` exactly with float32 ones, over pieces of K short enough not to round."""

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if not isinstance(node.op, IntegerConvolution):
            return None
        x, w, x_zero, w_zero = (g.cast(operand, DType.F32) for operand in inputs)
        if not all(isinstance(extent, int) for extent in w.shape[1:-1]):
            raise UnsupportedOperator(f"{node.sources[0]} sums integers along a dynamic axis, which needs the CPU.")
        w_zero = g.reshape(w_zero, (w.shape[0], *[1] * (w.rank - 2), w.shape[-1]))
        return _in_exact_pieces(g, g.apply(pw.SUBTRACT, x, x_zero), g.apply(pw.SUBTRACT, w, w_zero), node.op.windows)

    return rewrite(graph, rule)


def _in_exact_pieces(g: GraphBuilder, x: Node, w: Node, windows: tuple[Window, ...]) -> Node:
    """Convolve integers that are held as float32 into int32, halving the longest axis of K until the sums are exact."""
    groups = w.shape[0]
    k_shape = [*map(typical, w.shape[1:-1])]
    if typical(product(k_shape)) <= EXACT_TERMS:
        if windows:
            return g.cast(g.add(Convolution(windows), x, w), I32)
        by_group = g.add(MatMul(), g.move_axis(g.reshape(x, (x.shape[0], groups, w.shape[1])), 0, 1), w)
        return g.cast(g.reshape(g.move_axis(by_group, 0, 1), (x.shape[0], groups * w.shape[2])), I32)
    extent = max(k_shape)
    axis = k_shape.index(extent)
    halves = []
    for start, length in (0, extent // 2), (extent // 2, extent - extent // 2):
        part = g.slice(w, 1 + axis, start, length)
        if axis == len(windows):
            channels = g.slice(g.reshape(x, (*x.shape[:-1], groups, extent)), -1, start, length)
            halves.append(_in_exact_pieces(g, g.reshape(channels, (*x.shape[:-1], groups * length)), part, windows))
        else:
            window = windows[axis]
            shorter = replace(window, taps=length, before=window.before - start * window.dilation)
            halves.append(_in_exact_pieces(g, x, part, (*windows[:axis], shorter, *windows[axis + 1 :])))
    return g.apply(pw.ADD, *halves)
