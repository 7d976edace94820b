"""Lower precision: which products may have it, and the roundings that go around such a product."""

from collections.abc import Collection
from dataclasses import replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.blocks import BITS
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import MatMul, MatMulPrecision
from tensorglass.ir.sizes import product, typical
from tensorglass.ir.types import DType
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.projections import has_fixed_weight

# A shorter sum is quicker than rounding its operands, and has too few terms for their errors to cancel.
MIN_DEPTH = 16
# A longer sum of products of bytes might not fit 32 bits.
MAX_DEPTH = 1 << 17
# Both operands are symmetric about zero, so -128 is not used.
INT8_PEAK, INT16_PEAK = 127, 32767
# What is added to activations for an instruction that takes them unsigned.
UNSIGNED_ZERO = 128


def matmul_layers(graph: Graph) -> dict[Node, str]:
    """Those with a constant weight, each with its layer's name: its module's, or else its weight's."""
    constants = constant_nodes(graph)

    def layer_of(node: Node) -> str:
        return node.sources[0].module or getattr(node.inputs[1].base.op, "name", "").removesuffix(".weight")

    return {
        x: layer_of(x)
        for x in graph.nodes
        if has_fixed_weight(x, constants)
        or (isinstance(x.op, Convolution) and x not in constants and x.inputs[1] in constants)
    }


def _can_lower(node: Node, precision: MatMulPrecision) -> bool:
    w = node.inputs[1]
    if precision in BITS:
        return isinstance(node.op, MatMul) and typical(w.shape[0]) >= MIN_DEPTH
    if isinstance(node.op, Convolution) and (w.shape[0] != 1 or w.shape[-2] % 4 != 0):
        return False  # A tap's channels must fill whole words.
    return typical(w.shape[-2]) >= MIN_DEPTH and typical(product(w.shape[:-1])) <= MAX_DEPTH


def lower_precision(graph: Graph, precision: MatMulPrecision, kept_layers: Collection[str]) -> Graph:
    """Marks the traced graph itself, so that whatever is compiled from it later has the same precision."""
    chosen = {
        node for node, layer in matmul_layers(graph).items() if layer not in kept_layers and _can_lower(node, precision)
    }

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if node in chosen and isinstance(node.op, MatMul | Convolution):
            return g.add(replace(node.op, precision=precision), *inputs)
        return None

    return rewrite(graph, rule)


def quantize_in_blocks(graph: Graph, head: str | None) -> Graph:
    """Give a language model's int8 matmuls a scale for each block of weights, and 16-bit activations.

    Its activations have outliers that 8 bits can't hold. The layer `head` is too sensitive for int4, and gets this too.
    """

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        op = node.op
        is_head = node.sources[0].module == head
        if isinstance(op, MatMul) and (op.precision == "int8" or (op.precision == "int4" and is_head)):
            return g.add(MatMul("int8 blocks"), *inputs)
        return None

    return rewrite(graph, rule)


def quantized(g: GraphBuilder, x: Node, axes: range, dtype: DType, most: int = INT8_PEAK) -> tuple[Node, Node]:
    """`x` as whole numbers, and the scale of those that differ only along `axes`. A NaN is kept by the scale."""
    peak = g.reduce("max", g.apply(pw.ABSOLUTE, x), axes)
    scale = g.apply(pw.MULTIPLY, peak, 1 / most)
    steps = g.apply(pw.ROUNDINGS["rint"], g.apply(pw.MULTIPLY, x, g.apply(pw.DIVIDE, 1, scale)))
    whole = g.cast(steps, DType.I32)
    return g.cast(g.apply(pw.ADD, whole, UNSIGNED_ZERO) if dtype is DType.U8 else whole, dtype), scale


def layers_by_precision(graph: Graph) -> tuple[list[str], list[str]]:
    """List the layers that multiply by a weight: first those in a lower precision, and then those in float32."""
    live = set(graph.needed_by(graph.results()))
    lowered: dict[str, None] = {}
    kept: dict[str, None] = {}
    for node, layer in matmul_layers(graph).items():
        if node in live and isinstance(node.op, MatMul | Convolution):
            (kept if node.op.precision == "float32" else lowered)[layer] = None
    return list(lowered), list(kept)
