"""Rewrites dot, matrix-vector and outer products as pointwise operators and reductions.

These use each element of a matrix once, so they are bound by memory, and gain nothing from a microkernel's packing.
"""

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.control import Control
from tensorglass.ir.encodings import encoding_of
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import HostCall, Input, MatMul, State
from tensorglass.ir.sizes import product, typical

# Below this many elements in a matrix that is not a weight, packing it for a single row costs only microseconds.
MIN_STREAMED_MATRIX = 1 << 14
# A shorter dot product takes so little that it may as well keep a matmul's epilogue.
MIN_DOT_LENGTH = 16


def stream_matrix_vector_products(graph: Graph) -> Graph:
    """Replace a matmul that has one column, one row by a large variable matrix, or a K of 1, with its definition."""
    weights = _made_of_weights(graph)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if node.op != MatMul() or node in weights or 0 in node.shape:
            return None
        a, b, *bias = inputs
        k, columns = b.shape[-2:]
        rows = product(a.shape[:-1]) if b.rank == 2 else a.shape[-2]
        if node.inputs[1] in weights:  # It is packed ahead of time, which suits all but a single column.
            is_streamed = columns == 1 and typical(k) >= MIN_DOT_LENGTH and not encoding_of(b)
        else:
            is_streamed = columns == 1 or k == 1 or (rows == 1 and typical(k * columns) >= MIN_STREAMED_MATRIX)
        if not is_streamed:
            return None
        result = g.multiply_and_sum(a, b)
        if k == 1:
            result = g.apply(pw.ADD, result, 0)  # A matmul's sum starts at +0, and so is never -0.
        return g.apply(pw.ADD, result, *bias) if bias else result

    return rewrite(graph, rule)


def _made_of_weights(graph: Graph) -> set[Node]:
    """Find the nodes that depend on no input. Unlike the constants, they include weights that stay encoded."""
    found: set[Node] = set()
    for node in graph.nodes:
        if found.issuperset(node.inputs) and not isinstance(node.op, Input | State | HostCall | Control):
            found.add(node)
    return found
