"""What the lowerings of fused attentions share: views by head, and the call of the attention kernel.

Queries, keys and values are `[batch, head, position, feature]`. A mask is added to the scores, and broadcasts to
`[batch, head, query, key]`.
"""

import math
from collections.abc import Sequence

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.operators import matrices
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Attention
from tensorglass.ir.sizes import Size, typical
from tensorglass.ir.types import DType


def split_heads(g: OnnxLowering, x: Node, heads: Size) -> Node:
    """View `x[batch, position, head * feature]` by head."""
    batch, length, width = x.shape
    if typical(heads) < 1 or (isinstance(width, int) and width % typical(heads)):
        raise ValueError(f"{width} features don't divide into {heads} heads")
    return g.move_axis(g.reshape(x, (batch, length, heads, width // heads)), 2, 1)


def merge_heads(g: OnnxLowering, x: Node) -> Node:
    batch, heads, length, features = x.shape
    return g.reshape(g.move_axis(x, 1, 2), (batch, length, heads * features))


def split_columns(g: OnnxLowering, x: Node, widths: Sequence[Size]) -> list[Node]:
    g.require_equal(sum(widths), x.shape[-1])
    return [g.slice(x, -1, sum(widths[:n]), width) for n, width in enumerate(widths)]


def repeat_heads(g: OnnxLowering, x: Node, q: Node) -> Node:
    """Give keys or values a head for each of the queries'. Consecutive query heads read the same one."""
    batch, heads = q.shape[:2]
    group_size = heads // x.shape[1]
    g.require_equal(group_size * x.shape[1], heads)
    g.require_equal(x.shape[0], batch)
    shape = (batch, heads, *x.shape[2:])
    index = identity(shape)
    return g.view(x, shape, replaced(index, 1, index[1] // group_size))


def _scale_for(g: OnnxLowering, q: Node, scale: float) -> float:
    return scale or 1 / math.sqrt(g.specialize(q.shape[3]))


def attend(g: OnnxLowering, q: Node, k: Node, v: Node, scale: float, mask: Node | None, causal: bool = False) -> Node:
    """Compute attention with the fused kernel, as `[batch, query, head * feature]`."""
    if q.dtype is not DType.F32:
        raise Unsupported(f"there is no attention kernel for {q.dtype}")
    batch, heads, queries, features = q.shape
    keys = k.shape[2]
    g.require_valid(keys - 1, "there are no keys")
    operands = [
        q,
        g.conform(repeat_heads(g, k, q), (features,)),
        g.conform(repeat_heads(g, v, q), (keys, v.shape[3])),
    ]
    if mask:
        operands.append(g.broadcast(g.add(pw.Copy(), g.move_axis(mask, -1, -2)), (batch, heads, keys, queries)))
    result = g.add(Attention(_scale_for(g, q, scale), causal), *operands)
    return g.reshape(result, (batch, queries, heads * v.shape[3]))


def all_scores(g: OnnxLowering, q: Node, k: Node, scale: float) -> Node:
    """Compute all the scaled scores, for a variant that the fused kernel does not have."""
    products = matrices.matmul(g, q, g.move_axis(repeat_heads(g, k, q), 2, 3))
    return g.apply(pw.MULTIPLY, products, _scale_for(g, q, scale))


def capped(g: OnnxLowering, scores: Node, cap: float) -> Node:
    """Squash `scores` smoothly to a magnitude below `cap`, unless that is zero."""
    if not cap:
        return scores
    return g.apply(pw.MULTIPLY, g.apply(pw.FUNCTIONS["tanh"], g.apply(pw.DIVIDE, scores, cap)), cap)


def weigh_values(g: OnnxLowering, probabilities: Node, v: Node) -> Node:
    """Finish an attention whose scores were stored. The result is by head."""
    return matrices.matmul(g, probabilities, repeat_heads(g, v, probabilities))
