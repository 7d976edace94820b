"""Lowers ONNX Runtime's GroupQueryAttention, which also keeps a KV cache, with the layouts of `heads.py`."""

import math

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.operators.fused import plus
from tensorglass.frontends.onnx.operators.heads import (
    all_scores,
    attend,
    capped,
    merge_heads,
    split_columns,
    split_heads,
    weigh_values,
)
from tensorglass.frontends.onnx.operators.rotary import rotate
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.norms import normalized
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Choice, RmsNorm, Scatter, Softmax
from tensorglass.ir.sizes import Axis, Size, maximum
from tensorglass.ir.types import DType


def _append_to_cache(g: OnnxLowering, past: Node | None, new: Node, starts: Node, total: Size) -> Node:
    """Write `new` after the first `starts[batch]` positions of a cache that has at least `total`. The rest is zero."""
    past = past or g.full(replaced(new.shape, 2, 0), 0, new.dtype)
    g.require_equal(past.shape[0], new.shape[0])
    capacity = maximum(total, past.shape[2])
    starts = g.reshape(starts, (new.shape[0], 1, 1, 1))
    extended = g.pad(g.conform(past, replaced(new.shape, 2, past.shape[2])), 2, 0, capacity - past.shape[2])
    table = g.apply(pw.Where(), g.apply(pw.LESS, g.positions((capacity, 1), 0), starts), extended, 0)
    positions = g.broadcast(g.apply(pw.ADD, starts, g.positions((new.shape[2], 1), 0)), new.shape)
    lookup = Axis("k", table.shape[2])
    return g.add(Scatter(replaced(identity(new.shape), 2, lookup.expr), (lookup,), wraps=False), table, new, positions)


def _visible_keys(g: OnnxLowering, positions: Node, lengths: Node, keys: Size, causal: int, window: int) -> Node:
    """Build the mask for queries at `positions[batch, query]`, in sequences that have `lengths[batch, 1]`."""
    batch, queries = positions.shape
    key = g.positions((keys,), 0)
    distance = g.apply(pw.SUBTRACT, g.reshape(positions, (batch, 1, queries, 1)), key)
    is_seen = g.apply(pw.LESS, key, g.reshape(lengths, (batch, 1, 1, 1)))
    if causal:
        is_seen = g.apply(pw.AND, is_seen, g.apply(pw.GREATER_EQUAL, distance, 0))
    if window >= 0:
        is_seen = g.apply(pw.AND, is_seen, g.apply(pw.LESS, distance, window))
    return g.apply(pw.Where(), is_seen, 0, g.full((), -math.inf, DType.F32))


def _attend_causally(g: OnnxLowering, q: Node, k: Node, v: Node, scale: float, positions: Node, lengths: Node) -> Node:
    """Compute causal attention, with branches for the two usual calls, whose masks need only hide the padding.

    For a whole prompt the kernel skips the future. For a single token, the heads that share their keys take the place
    of queries, which fills the kernel's lanes and reads the cache once.
    """
    batch, heads, queries, features = q.shape
    _, kv_heads, keys, _ = k.shape
    # A node belongs to a branch only if it comes after the condition.
    is_single = _is_zero(g, queries - 1)
    is_prompt = _is_zero(g, keys - queries)
    padding = _visible_keys(g, lengths, lengths, keys, causal=0, window=-1)
    general = attend(g, q, k, v, scale, _visible_keys(g, positions, lengths, keys, causal=1, window=-1))
    result = g.add(Choice(), is_prompt, attend(g, q, k, v, scale, padding, causal=True), general)
    group_size = heads // kv_heads
    if group_size == 1:
        return result
    g.require_valid(queries - 1, "there are no tokens")
    groups = g.reshape(g.slice(q, 2, 0, 1), (batch, kv_heads, group_size, features))
    by_group = g.reshape(attend(g, groups, k, v, scale, padding), (batch, group_size, kv_heads, v.shape[3]))
    token = g.reshape(g.move_axis(by_group, 1, 2), (batch, 1, result.shape[2]))
    return g.add(Choice(), is_single, g.broadcast(token, result.shape), result)


def _is_zero(g: OnnxLowering, size: Size) -> Node:
    return g.apply(pw.EQUAL, g.scalar(size, DType.I64), 0)


def _softmax_with_sink(g: OnnxLowering, scores: Node, sink: Node | None) -> Node:
    """Take the softmax, in which `sink` is the score of one more key that has no value."""
    if sink is None:
        return g.add(Softmax(), scores)
    largest = g.apply(pw.MAXIMUM, g.reduce("max", scores, [3]), sink)
    terms, own = (g.apply(pw.EXP, g.apply(pw.SUBTRACT, x, largest)) for x in (scores, sink))
    return g.apply(pw.DIVIDE, terms, g.apply(pw.ADD, g.reduce("sum", terms, [3]), own))


@lowers("com.microsoft.GroupQueryAttention", widened=True)
def group_query_attention(
    g: OnnxLowering,
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    last_positions: Node,
    total_length: Node,
    cosines: Node | None = None,
    sines: Node | None = None,
    position_ids: Node | None = None,
    attention_bias: Node | None = None,
    sink: Node | None = None,
    key_scale: Node | None = None,
    value_scale: Node | None = None,
    query_gain: Node | None = None,
    key_gain: Node | None = None,
    query_lengths: Node | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    softcap: float = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    sliding_window_cache: int = 0,
) -> list[Node]:
    """Append the new keys and values to each sequence's KV cache, and attend to that. The caches are results too.

    The new tokens end at `last_positions`, unless they are all `total_length`: then they are a prompt, which is padded.
    """
    is_quantized = key_scale or value_scale or {k_quant_type, v_quant_type} != {"NONE"}
    if is_quantized or sliding_window_cache or query_lengths or qk_output:
        raise Unsupported("it has a quantized or a sliding cache, lengths for its queries, or its scores as a result")
    head_counts = (num_heads, kv_num_heads, kv_num_heads)
    if key and value:
        projections = [query, *(g.conform(x, (*query.shape[:2], x.shape[2])) for x in (key, value))]
    else:
        projections = split_columns(g, query, [query.shape[2] // sum(head_counts) * n for n in head_counts])
    q, k, v = (split_heads(g, x, heads) for x, heads in zip(projections, head_counts, strict=True))
    if query_gain and key_gain:
        q = normalized(g, RmsNorm(q_norm_epsilon or qk_norm_epsilon), q, 1, query_gain)
        k = normalized(g, RmsNorm(k_norm_epsilon or qk_norm_epsilon), k, 1, key_gain)

    batch, _, queries, _ = q.shape
    (total,) = g.sizes(total_length)
    g.require_valid(total - queries, "total_sequence_length is less than the number of new tokens")
    is_prompt = _is_zero(g, total - queries)
    lengths = g.apply(pw.ADD, g.reshape(g.cast(last_positions, DType.I64), (batch, 1)), 1)
    starts = g.apply(pw.Where(), is_prompt, 0, g.apply(pw.SUBTRACT, lengths, g.scalar(queries, DType.I64)))
    positions = g.apply(pw.ADD, starts, g.positions((queries,), 0))
    if do_rotary:
        if not cosines or not sines:
            raise ValueError("do_rotary is set, but it has no cosines or no sines")
        rotary_positions = positions
        if position_ids:  # A prompt counts on from the first of them, and ignores the others.
            counted = g.apply(pw.ADD, g.view(position_ids, (), (0, 0)), positions)
            rotary_positions = g.apply(pw.Where(), is_prompt, counted, position_ids)
        q, k = (rotate(g, x, rotary_positions, (cosines, sines), cosines.shape[1], rotary_interleaved) for x in (q, k))
    caches = [_append_to_cache(g, past, new, starts, total) for past, new in ((past_key, k), (past_value, v))]
    k, v = (g.slice(cache, 2, 0, total) for cache in caches)

    has_plain_softmax = not (softcap or sink or smooth_softmax == 1)
    if has_plain_softmax and causal and local_window_size < 0 and attention_bias is None:
        return [_attend_causally(g, q, k, v, scale, positions, lengths), *caches]
    mask = _visible_keys(g, positions, lengths, total, causal, local_window_size)
    mask = plus(g, mask, attention_bias and g.slice(attention_bias, 3, 0, total))
    if has_plain_softmax:
        return [attend(g, q, k, v, scale, mask), *caches]
    scores = capped(g, all_scores(g, q, k, scale), softcap)
    if sink:
        sink = g.reshape(sink, (num_heads, 1, 1))
    elif smooth_softmax == 1:
        sink = g.full((), 0, q.dtype)
    probabilities = _softmax_with_sink(g, plus(g, scores, mask), sink)
    return [merge_heads(g, weigh_values(g, probabilities, v)), *caches]
