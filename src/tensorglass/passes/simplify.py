"""Algebra that holds for every value, NaN and the sign of zero included."""

import math

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import compose, identity
from tensorglass.ir.operators import Attention, Full, Iota, ViewOp
from tensorglass.ir.sizes import Size, at_least, axes_in, interval
from tensorglass.ir.types import DType

# The value on the right that leaves the left as it is. Adding a float zero is absent: it turns -0 into +0.
_FLOAT_NEUTRAL = {pw.MULTIPLY: 1, pw.DIVIDE: 1}
_INTEGER_NEUTRAL = {pw.MULTIPLY: 1, pw.ADD: 0, pw.SUBTRACT: 0, pw.OR: 0}
_BOOL_NEUTRAL = {pw.AND: 1, pw.OR: 0}


def simplify(graph: Graph) -> Graph:
    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if isinstance(node.op, ViewOp) and isinstance(iota := inputs[0].op, Iota):
            return g.add(Iota(compose((iota.value,), iota.shape, node.op.index)[0], node.shape))
        if isinstance(node.op, Attention) and isinstance(mask := inputs[-1].op, Full) and inputs[3:] and not mask.value:
            return g.add(node.op, *inputs[:3])  # A mask that hides nothing. Softmax can't tell -0 from +0.
        if not isinstance(node.op, pw.Elementwise):
            return None
        return _drop_neutral(node, inputs) or _compute_positions(g, node, inputs) or _narrow(g, node, inputs)

    return rewrite(graph, rule)


def _drop_neutral(node: Node, inputs: list[Node]) -> Node | None:
    if isinstance(node.op, pw.Where) and isinstance(inputs[0].op, Full):
        return inputs[1] if inputs[0].op.value else inputs[2]
    table = _FLOAT_NEUTRAL if node.dtype.is_float else _INTEGER_NEUTRAL if node.dtype.is_integer else _BOOL_NEUTRAL
    if isinstance(node.op, pw.Formula) and node.op in table:
        for x, other in (inputs, inputs[::-1])[: 1 if node.op in (pw.SUBTRACT, pw.DIVIDE) else 2]:
            if isinstance(other.op, Full) and other.op.value == table[node.op]:
                return x
    return None


def _compute_positions(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """Do arithmetic on `arange`s symbolically. Models build masks from them, and much of that is decided here."""
    values = [value for x in inputs if (value := _as_size(x)) is not None]
    if len(values) != 2 or len(inputs) != 2:
        return None
    x, y = values
    if node.op in (pw.ADD, pw.SUBTRACT):
        return g.add(Iota(x + y if node.op == pw.ADD else x - y, node.shape))
    margin = {pw.GREATER_EQUAL: x - y, pw.GREATER: x - y - 1, pw.LESS_EQUAL: y - x, pw.LESS: y - x - 1}
    if isinstance(node.op, pw.Formula) and node.op in margin:
        holds, fails = at_least(margin[node.op], 0), at_least(-1, margin[node.op])
        return g.full(node.shape, holds, DType.BOOL) if holds or fails else None
    return None


def _as_size(x: Node) -> Size | None:
    if not isinstance(x.op, Iota | Full) or x.dtype is not DType.I64:
        return None
    value = x.op.value if isinstance(x.op, Iota) else int(x.op.literal)
    # Symbolic arithmetic does not wrap, so it stays far from where int64 does.
    return None if any(2**40 < abs(end) < math.inf for end in interval(value)) else value


def _narrow(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """Compute once what is the same all along an axis, and broadcast the result."""
    varying: list[Size] = []
    for x in inputs:
        if isinstance(x.op, ViewOp):
            varying += x.op.index
        elif isinstance(x.op, Iota):
            varying.append(x.op.value)
        elif not isinstance(x.op, Full):
            return None
    used = axes_in(*varying)
    shape = tuple(
        extent if axes_in(i) <= used else 1 for extent, i in zip(node.shape, identity(node.shape), strict=True)
    )
    if shape == node.shape or not varying:
        return None
    return g.broadcast(g.add(node.op, *(g.view(x, shape, identity(shape)) for x in inputs)), node.shape)
