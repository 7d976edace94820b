"""Algebraic simplification. Every rewrite here is exact for all values, NaN and the sign of zero included."""

import math

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import compose, identity, nests_too_deeply
from tensorglass.ir.operators import Attention, Full, Iota, ViewOp
from tensorglass.ir.sizes import Size, at_least, axes_in, interval
from tensorglass.ir.types import DType

# Each operator's right identity. Adding a float zero is absent, since that turns -0 into +0.
_FLOAT_IDENTITIES = {pw.MULTIPLY: 1, pw.DIVIDE: 1}
_INTEGER_IDENTITIES = {pw.MULTIPLY: 1, pw.ADD: 0, pw.SUBTRACT: 0, pw.OR: 0}
_BOOL_IDENTITIES = {pw.AND: 1, pw.OR: 0}


def simplify(graph: Graph) -> Graph:
    """Apply local algebraic rewrites that change no result.

    - `x * 1` becomes `x`, and a `where` with a constant condition becomes one of its sides.
    - Views, sums and comparisons of `arange`s are done symbolically.
    - `f(broadcast(x))` becomes `broadcast(f(x))`.
    - A 16-bit float's negation or absolute value changes its sign bit, with no conversion to float32.
    - Attention loses a mask that is all zeros.
    """

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        match node.op, inputs:
            case ViewOp(index=index), [Node(op=Iota() as iota)] if not nests_too_deeply(iota.value, iota.shape, index):
                (value,) = compose((iota.value,), iota.shape, index)
                return g.add(Iota(value, node.shape))
            case Attention(), [q, k, v, Node(op=Full(value=0))]:
                return g.add(node.op, q, k, v)  # The mask hides nothing. Softmax can't tell -0 from +0.
            case pw.Cast(dtype=dtype), [Node(op=pw.NEGATE | pw.ABSOLUTE) as wide] if _is_widened(wide.inputs[0], dtype):
                return _change_sign_bit(g, wide)
            case pw.Elementwise(), _:
                return (
                    _drop_identity(node, inputs)
                    or _fold_index_arithmetic(g, node, inputs)
                    or _sink_broadcast(g, node, inputs)
                )
        return None

    return rewrite(graph, rule)


def _is_widened(x: Node, dtype: DType) -> bool:
    """Tell whether `x` is a cast of a tensor of the 16-bit float `dtype`."""
    return dtype.is_half and isinstance(x.op, pw.Cast) and x.dtype.is_float and x.inputs[0].dtype is dtype


def _change_sign_bit(g: GraphBuilder, wide: Node) -> Node:
    """Compute `wide`, the negation or the absolute value of a widened 16-bit float, in the bits of that float."""
    (x,) = wide.inputs[0].inputs
    lowest, highest = DType.I16.limits
    formula, operand = (pw.XOR, lowest) if wide.op == pw.NEGATE else (pw.AND, highest)
    bits = g.add(formula, g.add(pw.Bitcast(DType.I16), x), g.full(x.shape, operand, DType.I16))
    return g.add(pw.Bitcast(x.dtype), bits)


def _drop_identity(node: Node, inputs: list[Node]) -> Node | None:
    """Return the operand that `node` passes on unchanged, if any, as in `x * 1` or `where(True, x, y)`."""
    if isinstance(node.op, pw.Where) and isinstance(inputs[0].op, Full):
        return inputs[1] if inputs[0].op.value else inputs[2]
    if node.dtype.is_float:
        identities = _FLOAT_IDENTITIES
    elif node.dtype.is_integer:
        identities = _INTEGER_IDENTITIES
    else:
        identities = _BOOL_IDENTITIES
    if not isinstance(node.op, pw.Formula) or node.op not in identities:
        return None
    commutes = node.op not in (pw.SUBTRACT, pw.DIVIDE)
    orders = [inputs, inputs[::-1]] if commutes else [inputs]
    for x, other in orders:
        if isinstance(other.op, Full) and other.op.value == identities[node.op]:
            return x
    return None


def _fold_index_arithmetic(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """Add or subtract `arange`s symbolically, and turn a comparison of them into a constant if it can be decided.

    Models build their masks from `arange`s, and much of a mask is decided here.
    """
    if len(inputs) != 2:
        return None
    x, y = map(_as_size, inputs)
    if x is None or y is None:
        return None
    if node.op in (pw.ADD, pw.SUBTRACT):
        return g.add(Iota(x + y if node.op == pw.ADD else x - y, node.shape))
    # Each comparison is true exactly when its difference is not negative.
    differences = {pw.GREATER_EQUAL: x - y, pw.GREATER: x - y - 1, pw.LESS_EQUAL: y - x, pw.LESS: y - x - 1}
    if isinstance(node.op, pw.Formula) and node.op in differences:
        always_true = at_least(differences[node.op], 0)
        always_false = at_least(-1, differences[node.op])
        return g.full(node.shape, always_true, DType.BOOL) if always_true or always_false else None
    return None


def _as_size(x: Node) -> Size | None:
    """Express an int64 `Iota` or `Full` as a symbolic integer. Give None for any other node."""
    if not isinstance(x.op, Iota | Full) or x.dtype is not DType.I64:
        return None
    value = x.op.value if isinstance(x.op, Iota) else int(x.op.literal)
    # Symbolic arithmetic does not wrap, so it stays far from where int64 does.
    return None if any(2**40 < abs(end) < math.inf for end in interval(value)) else value


def _sink_broadcast(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
    """Turn `f(broadcast(x))` into `broadcast(f(x))`, along the axes where none of the operands varies."""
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
