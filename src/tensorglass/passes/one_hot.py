"""Turns a matmul of one-hot rows into a table lookup. JAX and TensorFlow models write embeddings that way."""

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.encodings import encoding_of
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Gather, MatMul
from tensorglass.ir.sizes import Axis, axes_in
from tensorglass.ir.types import DType
from tensorglass.passes.constants import MAX_GROWN_ELEMENTS, constant_nodes
from tensorglass.passes.projections import has_constant_weight

# With fewer columns, the matmul is no slower than the search for each row's class.
MIN_COLUMNS = 8


def look_up_one_hot_rows(graph: Graph) -> Graph:
    """Replace `cast(keys[..., None] == classes) @ w`, where `classes` and `w` are constants, with a gather.

    The table is that same matmul for each class as the key, and for a key that equals none. So the result is exact
    whatever the constants hold, repeated classes and infinite weights included.
    """
    constants = constant_nodes(graph)  # They come through this rewrite as the same nodes.

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if node.op != MatMul("float32") or not has_constant_weight(node, constants):
            return None
        one_hot, w, *bias = inputs
        if not isinstance(one_hot.op, pw.Cast) or one_hot.inputs[0].op != pw.EQUAL or not constants.issuperset(bias):
            return None
        if encoding_of(w):
            return None  # The table would be float32, and larger than the weights.
        count, columns = w.shape
        if not isinstance(count, int) or not isinstance(columns, int) or columns < MIN_COLUMNS:
            return None
        matches = one_hot.inputs[0]
        classes = _classes(g, matches, constants)
        if classes is None or (count + 1) * max(count, columns) > MAX_GROWN_ELEMENTS:
            return None
        rows = g.cast(g.apply(pw.EQUAL, g.reshape(classes, (count, 1)), classes), one_hot.dtype)
        table = g.add(node.op, g.add(pw.Copy(), g.pad(rows, 0, 0, 1)), w, *bias)

        positions = g.add(pw.Copy(), g.cast(g.positions((count,), 0), DType.I32))
        first_match = g.reduce("min", g.apply(pw.Where(), matches, positions, count), [matches.rank - 1])
        lookup = Axis("class", count + 1)
        gather = Gather((lookup.expr, identity(node.shape)[-1]), (lookup,), wraps=False)
        return g.add(gather, table, g.broadcast(g.cast(first_match, DType.I64), node.shape))

    return rewrite(graph, rule)


def _classes(g: GraphBuilder, matches: Node, constants: set[Node]) -> Node | None:
    """Give the constant vector that the equality `matches` compares with one key for each row, if it does that."""
    *outer, last = identity(matches.shape)
    for keys, classes in (matches.inputs, matches.inputs[::-1]):
        is_one_key = axes_in(*Alias.of(keys).view.index) <= axes_in(*outer)
        is_one_vector = axes_in(*Alias.of(classes).view.index) <= axes_in(last)
        if is_one_key and is_one_vector and classes.base in constants:
            shape = matches.shape[-1:]
            return g.view(classes, shape, (*[0] * len(outer), *identity(shape)))
    return None
