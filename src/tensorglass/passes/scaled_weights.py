"""Keeps a weight that the model rescales, as `weight_norm` does, from being stored both before and after that."""

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution
from tensorglass.ir.encodings import varying_axes
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import MatMul
from tensorglass.ir.sizes import product, typical
from tensorglass.passes.constants import MAX_DECODED_ELEMENTS, constant_nodes
from tensorglass.passes.encoded_weights import weights_behind


def scale_after_multiplying(graph: Graph) -> Graph:
    """Replace `x @ (w * s)` with `(x @ w) * s`, if `w` is a large weight and `s` has one value for each column.

    The same goes for a division and for a convolution. The packed weight is then the model's own, which an engine
    must hold in any case, and the epilogue applies the scale.
    """
    constants = constant_nodes(graph)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        is_layer = isinstance(node.op, Convolution) or (isinstance(node.op, MatMul) and node.inputs[1].rank == 2)
        if not is_layer or node in constants or node.inputs[1] not in constants:
            return None
        x, w, *bias = inputs
        found = _without_scales(g, w) if typical(w.type.count) > MAX_DECODED_ELEMENTS else None
        if found is None or not found[1]:
            return None
        weight, scalings = found
        result = g.add(node.op, x, weight)
        for op, scale in scalings:
            result = g.apply(op, result, scale)
        return g.apply(pw.ADD, result, *bias) if bias else result

    return rewrite(graph, rule)


def _without_scales(g: GraphBuilder, w: Node) -> tuple[Node, list[tuple[pw.Formula, Node]]] | None:
    """Split `w` into one of the model's weights, and the operations in order that scale each of its columns."""
    if any(weights_behind(w)):
        return w, []
    op = w.base.op
    if not isinstance(op, pw.Formula) or op not in (pw.MULTIPLY, pw.DIVIDE):
        return None
    operands = [g.add(Alias.of(w).view, operand) for operand in w.base.inputs]
    column_axes = (1,) if w.rank == 2 else (0, w.rank - 1)  # A convolution's first axis is its groups.
    for scaled, scale in [operands, operands[::-1]] if op == pw.MULTIPLY else [operands]:
        if varying_axes(scale) <= set(column_axes) and (found := _without_scales(g, scaled)):
            shape = tuple(w.shape[axis] for axis in column_axes)
            positions = dict(zip(column_axes, identity(shape), strict=True))
            by_column = g.view(scale, shape, tuple(positions.get(axis, 0) for axis in range(w.rank)))
            return found[0], [*found[1], (op, g.reshape(by_column, (product(shape),)))]
    return None
