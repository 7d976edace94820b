"""Chooses which matmuls and convolutions run in a lower precision, and builds the nodes that quantize operands.

The passes here only set each operator's `precision`. `packing.py` later inserts the casts and the quantization.
"""

from collections.abc import Collection
from dataclasses import replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.blocks import BLOCK_BITS
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution
from tensorglass.ir.encodings import encoding_of
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import MatMul, MatMulPrecision
from tensorglass.ir.sizes import product, typical
from tensorglass.ir.types import DType
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.encoded_weights import weight_side, weights_behind

# With a smaller K, the matmul is quicker than quantizing its operands, and has too few terms for errors to cancel.
MIN_K = 16
# With a larger K, an int8 matmul might overflow its 32-bit accumulators.
MAX_K = 1 << 17
# Both operands are quantized symmetrically about zero, so -128 is not used.
INT8_MAX = 127
INT16_MAX = 32767
# The zero point of activations, for a dot-product instruction that takes them unsigned.
UINT8_ZERO_POINT = 128


def matmul_layers(graph: Graph) -> dict[Node, str]:
    """Map each matmul and convolution that has a constant weight, on either side, to its layer's name.

    That is the name of its module, or of its weight if it has no module.
    """
    constants = constant_nodes(graph)
    layers = {}
    for node in graph.nodes:
        if (side := weight_side(node, constants)) is not None:
            weight_name = next((weight.name for weight in weights_behind(node.inputs[side])), "")
            layers[node] = node.sources[0].module or weight_name.removesuffix(".weight")
    return layers


def _can_lower(node: Node, precision: MatMulPrecision) -> bool:
    """Tell whether a matmul or a convolution supports `precision` and has a K that suits it."""
    w = node.inputs[1]
    if any((encoding := encoding_of(x)) and encoding.dtype.is_integer for x in node.inputs[:2]):
        return False  # It is quantized already.
    if isinstance(node.op, MatMul):
        k = typical(w.shape[-2])
        return k >= MIN_K and (precision in BLOCK_BITS or k <= MAX_K)
    if precision in BLOCK_BITS or w.shape[0] != 1 or w.shape[-2] % 4 != 0:
        return False  # A tap's channels must fill whole 32-bit words.
    return typical(w.shape[-2]) >= MIN_K and typical(product(w.shape[:-1])) <= MAX_K


def lower_precision(graph: Graph, precision: MatMulPrecision, kept_layers: Collection[str]) -> Graph:
    """Set `precision` on each suitable matmul and convolution with a constant weight, except those of `kept_layers`.

    This marks the traced graph itself, so that whatever is compiled from it later has the same precision.
    """
    chosen = {
        node for node, layer in matmul_layers(graph).items() if layer not in kept_layers and _can_lower(node, precision)
    }

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if node in chosen and isinstance(node.op, MatMul | Convolution):
            return g.add(replace(node.op, precision=precision), *inputs)
        return None

    return rewrite(graph, rule)


def quantize_in_blocks(graph: Graph, head: str | None, only_head: bool = False) -> Graph:
    """Switch a language model's int8 matmuls to block-quantized weights and 16-bit activations ("int8 blocks").

    Such a model's activations have outliers that 8 bits with a scale for each row can't hold. The output layer, `head`,
    is too sensitive for int4, so it is switched too, and with `only_head` it alone is.
    """
    in_other_layers = () if only_head else ("int8",)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        op = node.op
        switched = ("int8", "int4") if node.sources[0].module == head else in_other_layers
        if isinstance(op, MatMul) and op.precision in switched:
            return g.add(replace(op, precision="int8 blocks"), *inputs)
        return None

    return rewrite(graph, rule)


def narrow_activations(graph: Graph) -> Graph:
    """Give a language model's int4 matmuls 8-bit activations with a scale for each block ("w4a8").

    A dot product of bytes is twice as fast as one of int16, and an outlier coarsens only its own block. The error is
    negligible beside that of 4-bit weights. It is larger than that of 8-bit weights, which therefore keep 16 bits.
    """

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if isinstance(node.op, MatMul) and node.op.precision == "int4":
            return g.add(replace(node.op, precision="w4a8"), *inputs)
        return None

    return rewrite(graph, rule)


def quantize(g: GraphBuilder, x: Node, axes: range, dtype: DType, limit: int = INT8_MAX) -> tuple[Node, Node]:
    """Quantize `x` symmetrically to integers within `limit` of zero, and return them with their scales.

    Elements that differ only along `axes` share a scale, which is NaN if one of them is. uint8 gets `UINT8_ZERO_POINT`
    as its zero point.
    """
    absolute_max = g.reduce("max", g.apply(pw.ABSOLUTE, x), axes)
    scale = g.apply(pw.MULTIPLY, absolute_max, 1 / limit)
    scaled = g.apply(pw.MULTIPLY, x, g.apply(pw.DIVIDE, 1, scale))
    integers = g.cast(g.apply(pw.ROUNDINGS["rint"], scaled), DType.I32)
    if dtype is DType.U8:
        integers = g.apply(pw.ADD, integers, UINT8_ZERO_POINT)
    return g.cast(integers, dtype), scale


def layers_by_precision(graph: Graph) -> tuple[list[str], list[str]]:
    """List the layers that multiply by a weight: first those in a lower precision, and then those in float32."""
    live = set(graph.needed_by(graph.results()))
    lowered: dict[str, None] = {}
    kept: dict[str, None] = {}
    for node, layer in matmul_layers(graph).items():
        if node in live and isinstance(node.op, MatMul | Convolution):
            layers = kept if node.op.precision == "float32" else lowered
            layers[layer] = None
    return list(lowered), list(kept)
