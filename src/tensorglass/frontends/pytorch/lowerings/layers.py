"""Matrix products and attention."""

import math
from typing import Any

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.frontends.shared import matrices
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Attention
from tensorglass.ir.sizes import Size, product
from tensorglass.ir.types import DType


def multiply_matrices(g: Lowering, a: Node, b: Node, *bias: Node) -> Node:
    """As `MatMul`, in the result's arithmetic."""
    return matrices.multiply_matrices(g, *map(g.operand, (a, b, *bias)))


@lowers("matmul mm bmm mv dot")
def matmul(g: Lowering, a: Node, b: Node) -> Node:
    b = g.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    if b.rank > 2 and product(b.shape[:-2]) == 1:
        b = g.reshape(b, b.shape[-2:])
    elif b.rank > 2:
        a = g.reshape(a, (1, *a.shape)) if a.rank == 1 else a
        batch = g.result.shape[: max(a.rank, b.rank) - 2]
        a, b = (g.broadcast(g.operand(x), batch + x.shape[-2:]) for x in (a, b))
    return g.reshape(multiply_matrices(g, a, b), g.result.shape)


@lowers("linear")
def linear(g: Lowering, x: Node, weight: Node, bias: Node | None) -> Node:
    weight = g.move_axis(weight, 0, -1)
    return matmul(g, x, weight) if bias is None else add_product(g, bias, x, weight)


@lowers("addmm baddbmm addmv")
def add_product(g: Lowering, bias: Node, a: Node, b: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    if beta == alpha == 1 and b.rank == 2 and bias.shape == b.shape[-1:]:
        return multiply_matrices(g, a, b, bias)
    result = g.apply(pw.MULTIPLY, matmul(g, a, b), g.factor(alpha))
    # With a beta of zero the bias is ignored, even its NaNs.
    return result if beta == 0 else g.apply(pw.ADD, result, g.apply(pw.MULTIPLY, g.operand(bias), g.factor(beta)))


@lowers("scaled_dot_product_attention")
def attention(
    g: Lowering, q: Node, k: Node, v: Node, mask: Node | None, dropout: float, causal: bool, scale: Any, *_: Any
) -> Node | None:
    if dropout:
        raise Unsupported("it draws random numbers; call .eval() on the model to turn its dropout off")
    features, shape = q.shape[-1], g.result.shape
    if g.result.dtype.arithmetic is not DType.F32 or 0 in k.shape:
        return None
    q = g.operand(q)
    if scale is None and isinstance(features, int):
        scale = 1 / math.sqrt(features)
    elif not isinstance(scale, float | int):
        factor = g.apply(pw.RSQRT, g.operand(features, DType.F32)) if scale is None else g.operand(scale, DType.F32)
        q, scale = g.apply(pw.MULTIPLY, q, factor), 1.0
    outer = (1, 1, *shape[:-2])[min(len(shape) - 2, 2) :]

    def by_head(x: Node, last: tuple[Size, ...]) -> Node:
        if x.rank > 2 and x.shape[-3] not in (1, outer[-1]):
            grouped = replaced(x.shape, -3, outer[-1])
            head = identity(grouped)[-3] // (outer[-1] // x.shape[-3])
            x = g.view(x, grouped, replaced(identity(grouped), -3, head))
        return g.reshape(g.broadcast(x, outer + last), (product(outer[:-1]), outer[-1], *last))

    operands = [by_head(x, x.shape[-2:]) for x in (q, g.operand(k), g.operand(v))]
    if mask is not None:
        mask = g.move_axis(g.reshape(mask, (1, 1, *mask.shape)[min(mask.rank, 2) :]), -1, -2)
        if mask.dtype is DType.BOOL:
            mask = g.apply(pw.Where(), mask, g.full((), 0, DType.F32), g.full((), -math.inf, DType.F32))
        else:
            mask = g.add(pw.Copy(), g.cast(mask, DType.F32))
        operands.append(by_head(mask, (k.shape[-2], q.shape[-2])))
    return g.reshape(g.permute(g.add(Attention(float(scale), causal), *operands), (0, 2, 1, 3)), shape)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    g: Lowering, q: Node, k: Node, v: Node, dropout: float, causal: bool, mask: Node | None, scale: Any
) -> list[Node | None]:
    return [attention(g, q, k, v, mask, dropout, causal, scale), None]
