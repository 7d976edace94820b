"""Lowers the Attention of ONNX's own domain, with the layouts of `heads.py`.

The function body in its schema would store all the scores.
"""

import functools
import math

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.operators.fused import plus
from tensorglass.frontends.onnx.operators.heads import (
    all_scores,
    attend,
    capped,
    merge_heads,
    split_heads,
    weigh_values,
)
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.onnx.tensors import our_dtype
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import Softmax
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType


@lowers("Attention", widened=True)
def standard_attention(
    g: OnnxLowering,
    query: Node,
    key: Node,
    value: Node,
    given_mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    lengths: Node | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
) -> list[Node]:
    """Attend to the past keys and the new ones. Further results are all the keys, all the values and the scores."""
    q, k, v = query, key, value
    if query.rank == 3:
        q, k, v = map(functools.partial(split_heads, g), (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    batch, _, queries, _ = q.shape
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise ValueError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    first_position = g.scalar(past_key.shape[2] if past_key else 0, DType.I64)
    if past_key and past_value:
        k = g.concat([past_key, k], 2)
        v = g.concat([past_value, v], 2)
    keys = k.shape[2]
    if lengths:
        lengths = g.reshape(lengths, (batch, 1, 1, 1))
        first_position = g.apply(pw.SUBTRACT, lengths, g.scalar(queries, DType.I64))

    is_fused = q.dtype is DType.F32 and softcap <= 0 and g.output_count < 4 and scale != 0
    is_fused = is_fused and not (softmax_precision and our_dtype(softmax_precision) is DType.F64)
    # The kernel's own causal mask starts at the first key, and lets it skip the future.
    skips_future = is_fused and bool(is_causal) and not (past_key or lengths)
    right = 0 if is_causal and not skips_future else right_window_size
    conditions = _visibility(g, first_position, queries, keys, left_window_size, right, lengths)
    mask = given_mask and _additive_mask(g, given_mask, keys, q.dtype)
    if conditions:
        is_seen = functools.reduce(functools.partial(g.apply, pw.AND), conditions)
        mask = plus(g, _additive_mask(g, is_seen, keys, q.dtype), mask)

    if is_fused:
        result = attend(g, q, k, v, scale or 0, mask, skips_future)
        return [result if query.rank == 3 else split_heads(g, result, q.shape[1]), k, v]
    scores = g.apply(pw.MULTIPLY, all_scores(g, q, k, 1), 0) if scale == 0 else all_scores(g, q, k, scale or 0)
    capped_scores = capped(g, scores, max(softcap, 0))
    masked_scores = plus(g, capped_scores, mask)
    precision = our_dtype(softmax_precision).arithmetic if softmax_precision else q.dtype
    probabilities = g.cast(g.add(Softmax(), g.cast(masked_scores, precision)), q.dtype)
    if mask:
        sees_nothing = g.apply(pw.EQUAL, g.reduce("max", mask, [mask.rank - 1]), -math.inf)
        probabilities = g.apply(pw.Where(), sees_nothing, 0, probabilities)
    result = weigh_values(g, probabilities, v)
    stages = (scores, capped_scores, masked_scores, probabilities)
    return [merge_heads(g, result) if query.rank == 3 else result, k, v, stages[qk_matmul_output_mode]]


def _visibility(
    g: OnnxLowering, first_position: Node, queries: Size, keys: Size, left: int, right: int, lengths: Node | None
) -> list[Node]:
    """List the conditions for a query to see a key: it is no padding, and within each window size that is not -1."""
    key = g.positions((keys,), 0)
    distance = g.apply(pw.SUBTRACT, key, g.apply(pw.ADD, first_position, g.positions((queries, 1), 0)))
    conditions = [g.apply(pw.LESS, key, lengths)] if lengths else []
    if left >= 0:
        conditions.append(g.apply(pw.GREATER_EQUAL, distance, -left))
    if right >= 0:
        conditions.append(g.apply(pw.LESS_EQUAL, distance, right))
    return conditions


def _additive_mask(g: OnnxLowering, mask: Node, keys: Size, dtype: DType) -> Node:
    """Convert a mask to one that is added to the scores. It hides the keys that it is too short for."""
    if mask.dtype is DType.BOOL:
        mask = g.apply(pw.Where(), mask, 0, g.full((), -math.inf, dtype))
    mask = g.conform(g.cast(mask, dtype), (keys,))
    g.require_valid(keys - mask.shape[-1], "the mask is longer than the keys")
    mask = g.conform(g.pad(mask, -1, 0, keys - mask.shape[-1], -math.inf), (keys,))
    return g.reshape(mask, (*[1] * (4 - mask.rank), *mask.shape))
