"""Lower precision: which products may have it, and the roundings that go around such a product."""

from collections.abc import Collection
from dataclasses import replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.blocks import BITS
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.operators import Gather, MatMul, MatMulPrecision, Weight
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


def narrow_weights(graph: Graph, names: Collection[str]) -> Graph:
    """Declares these float32 weights to be bfloat16, which the caller knows to hold each of their values exactly."""
    narrow: dict[Node, Node] = {}

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if isinstance(node.op, Weight) and node.op.name in names:
            narrow[node] = g.add(Weight(node.op.name, replace(node.type, dtype=DType.BF16)))
            return g.cast(narrow[node], DType.F32)
        if isinstance(node.op, Gather) and node.inputs[0] in narrow:  # Or else the whole table would be widened.
            return g.cast(g.add(node.op, narrow[node.inputs[0]], *inputs[1:]), DType.F32)
        return None

    result = rewrite(graph, rule)
    return replace(result, weights=result.weights | {x: Alias.of(narrow[graph.weights[x].node]) for x in names})


def quantized(g: GraphBuilder, x: Node, axes: range, dtype: DType, most: int = INT8_PEAK) -> tuple[Node, Node]:
    """`x` as whole numbers, and the scale of those that differ only along `axes`. A NaN is kept by the scale."""
    peak = g.reduce("max", g.apply(pw.ABSOLUTE, x), axes)
    scale = g.apply(pw.MULTIPLY, peak, 1 / most)
    steps = g.apply(pw.ROUNDINGS["rint"], g.apply(pw.MULTIPLY, x, g.apply(pw.DIVIDE, 1, scale)))
    whole = g.cast(steps, DType.I32)
    return g.cast(g.apply(pw.ADD, whole, UNSIGNED_ZERO) if dtype is DType.U8 else whole, dtype), scale
