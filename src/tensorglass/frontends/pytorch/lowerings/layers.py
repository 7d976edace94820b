"""Matmuls and attention."""

import math
from typing import Any

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.frontends.shared import matrices
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.operators import Attention
from tensorglass.ir.sizes import product
from tensorglass.ir.types import DType


def multiply_matrices(g: Lowering, a: Node, b: Node, *bias: Node) -> Node:
    """Add a matmul of `a` and `b` with an optional bias, after converting each to the result's type for arithmetic."""
    return matrices.multiply_matrices(g, *map(g.operand, (a, b, *bias)))


@lowers("matmul mm bmm mv dot")
def matmul(g: Lowering, a: Node, b: Node) -> Node:
    """Lower a matmul by PyTorch's rules: a vector is treated as a matrix, and batch axes are broadcast."""
    if b.rank == 1:
        b = g.reshape(b, (*b.shape, 1))
    if b.rank > 2 and product(b.shape[:-2]) == 1:
        b = g.reshape(b, b.shape[-2:])
    elif b.rank > 2:
        if a.rank == 1:
            a = g.reshape(a, (1, *a.shape))
        batch = g.result.shape[: max(a.rank, b.rank) - 2]
        a = g.broadcast(g.operand(a), batch + a.shape[-2:])
        b = g.broadcast(g.operand(b), batch + b.shape[-2:])
        return g.reshape(matrices.multiply_matrices(g, a, b), g.result.shape)
    return g.reshape(multiply_matrices(g, a, b), g.result.shape)


@lowers("linear")
def linear(g: Lowering, x: Node, weight: Node, bias: Node | None) -> Node:
    weight = g.move_axis(weight, 0, -1)
    return matmul(g, x, weight) if bias is None else addmm(g, bias, x, weight)


@lowers("addmm baddbmm addmv")
def addmm(g: Lowering, bias: Node, a: Node, b: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    """Compute `beta * bias + alpha * (a @ b)`. An unscaled bias vector becomes part of the matmul."""
    if beta == alpha == 1 and b.rank == 2 and bias.shape == b.shape[-1:]:
        return multiply_matrices(g, a, b, bias)
    result = g.apply(pw.MULTIPLY, matmul(g, a, b), g.factor(alpha))
    if beta == 0:  # The bias is then ignored, even its NaNs.
        return result
    scaled_bias = g.apply(pw.MULTIPLY, g.operand(bias), g.factor(beta))
    return g.apply(pw.ADD, result, scaled_bias)


@lowers("scaled_dot_product_attention")
def attention(
    g: Lowering, q: Node, k: Node, v: Node, mask: Node | None, dropout: float, causal: bool, scale: Any, *_: Any
) -> Node | None:
    """Lower attention to an `Attention` node. Returns None for a dtype that its kernel does not take, or no keys."""
    if dropout:
        raise Unsupported("it draws random numbers; call .eval() on the model to turn its dropout off")
    if g.result.dtype.arithmetic is not DType.F32 or 0 in k.shape:
        return None
    q, scale = _with_constant_scale(g, g.operand(q), scale)
    k = g.operand(k)
    v = g.operand(v)
    batch_and_heads = _at_least_2d(g.result.shape[:-2])
    operands = [_by_head(g, x, batch_and_heads, x.shape[-2:]) for x in (q, k, v)]
    if mask is not None:
        operands.append(_by_head(g, _additive_mask(g, mask), batch_and_heads, (k.shape[-2], q.shape[-2])))
    result = g.add(Attention(scale, causal), *operands)
    return g.reshape(g.permute(result, (0, 2, 1, 3)), g.result.shape)


def _with_constant_scale(g: Lowering, q: Node, scale: Any) -> tuple[Node, float]:
    """Return the queries and a constant scale for the scores. A scale that is dynamic is multiplied into `q`."""
    head_size = q.shape[-1]
    if scale is None and isinstance(head_size, int):
        return q, 1 / math.sqrt(head_size)
    if isinstance(scale, float | int):
        return q, float(scale)
    factor = g.apply(pw.RSQRT, g.operand(head_size, DType.F32)) if scale is None else g.operand(scale, DType.F32)
    return g.apply(pw.MULTIPLY, q, factor), 1.0


def _at_least_2d(shape: Shape) -> Shape:
    """Put 1s in front of a shape that has fewer than two axes."""
    return shape if len(shape) >= 2 else (1, 1, *shape)[-2:]


def _by_head(g: Lowering, x: Node, batch_and_heads: Shape, matrix: Shape) -> Node:
    """Broadcast an operand of attention to `(batch, heads, *matrix)`, with all the batch axes merged into one."""
    *batch, heads = batch_and_heads
    if x.rank > 2 and x.shape[-3] not in (1, heads):
        # In grouped-query attention, consecutive query heads read the same head of keys and values.
        expanded = replaced(x.shape, -3, heads)
        group_size = heads // x.shape[-3]
        index = identity(expanded)
        x = g.view(x, expanded, replaced(index, -3, index[-3] // group_size))
    return g.reshape(g.broadcast(x, batch_and_heads + matrix), (product(batch), heads, *matrix))


def _additive_mask(g: Lowering, mask: Node) -> Node:
    """Convert a mask to float32 values to add to the scores, transposed to keys by queries as the kernel reads it."""
    mask = g.move_axis(g.reshape(mask, _at_least_2d(mask.shape)), -1, -2)
    if mask.dtype is DType.BOOL:
        return g.apply(pw.Where(), mask, g.full((), 0, DType.F32), g.full((), -math.inf, DType.F32))
    return g.add(pw.Copy(), g.cast(mask, DType.F32))


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    g: Lowering, q: Node, k: Node, v: Node, dropout: float, causal: bool, mask: Node | None, scale: Any
) -> list[Node | None]:
    return [attention(g, q, k, v, mask, dropout, causal, scale), None]
