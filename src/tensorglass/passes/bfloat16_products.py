"""Multiplies two bfloat16 tensors with the CPU's bfloat16 dot product, which is twice as fast as widening them.

The products are exact and their sum is in float32, as after widening. The instruction reads subnormals as zero.
"""

from collections.abc import Callable

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.encodings import encoding_of, stored_parts
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import flatten, identity
from tensorglass.ir.operators import Iota, MatMul, PackedMatMul
from tensorglass.ir.pointwise import Where
from tensorglass.ir.sizes import axes_in, ceil_divide, product, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.panels import in_panels
from tensorglass.passes.projections import has_constant_weight

# The elements along K that one lane of the instruction takes.
PAIR = 2
# With a shorter K or fewer columns, a matmul is bound by its stores or its loads.
MIN_SIDE = 32


def use_bfloat16_dot(graph: Graph, panel_width: Callable[[int], int]) -> Graph:
    """Make each matmul of two widened bfloat16 operands read them as they are stored."""
    constants = constant_nodes(graph)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if node in constants or not _is_bfloat16_product(node):
            return None
        if has_constant_weight(node, constants):
            return g.add(MatMul("bfloat16"), *inputs)  # It is packed with the other weights.
        if node.inputs[1] in constants:
            return None
        wide_a, wide_b, *bias = inputs
        (a,) = stored_parts(g, wide_a)
        (b,) = stored_parts(g, wide_b)
        *batches, k, columns = b.shape
        matrices = g.pad(g.reshape(b, (product(batches), k, columns)), 1, 0, -k % PAIR)
        width = panel_width(typical(columns))
        is_by_rows = _has_contiguous_rows(b)
        panels = _interleaved_panels(g, matrices, width) if is_by_rows else in_panels(g, matrices, width, PAIR)
        return g.add(PackedMatMul(typical(columns), batched=b.rank > 2), g.pad(a, -1, 0, -k % PAIR), panels, *bias)

    return rewrite(graph, rule)


def _has_contiguous_rows(x: Node) -> bool:
    alias = Alias.of(x)
    (columns,) = axes_in(identity(x.shape)[-1])
    return stride_along(flatten(alias.view.index, alias.node.shape), columns) == 1


def _interleaved_panels(g: GraphBuilder, matrices: Node, width: int) -> Node:
    """Lay out panels as a choice between two rows, which loads whole vectors where `in_panels` would gather."""
    groups, k, columns = matrices.shape
    panels = ceil_divide(columns, width)
    padded = g.pad(matrices, 2, 0, panels * width - columns)
    shape = (groups, panels, k // PAIR, width * PAIR)
    group, panel, word, at = identity(shape)
    even, odd = (g.view(padded, shape, (group, word * PAIR + n, panel * width + at // PAIR)) for n in range(PAIR))
    is_odd = g.cast(g.add(Iota(at % PAIR, shape)), DType.BOOL)
    return g.reshape(g.add(Where(), is_odd, odd, even), (groups * panels, k // PAIR, width, PAIR))


def gains_by_bfloat16_dot(graph: Graph) -> bool:
    """Tell whether most of the work of `graph`'s matmuls is on two bfloat16 operands."""
    work = {node: typical(node.type.count * node.inputs[0].shape[-1]) for node in graph.nodes if node.op == MatMul()}
    return 2 * sum(amount for node, amount in work.items() if _is_bfloat16_product(node)) > sum(work.values())


def _is_bfloat16_product(node: Node) -> bool:
    """Tell whether `node` is a matmul of two bfloat16 operands. Rows don't count, so no batch changes their bits."""
    if node.op != MatMul() or 0 in node.shape:
        return False
    a, b = node.inputs[:2]
    is_large = all(isinstance(side, int) and side >= MIN_SIDE for side in b.shape[-2:])
    return is_large and all((encoding := encoding_of(x)) and encoding.dtype is DType.BF16 for x in (a, b))
