"""Lowers ONNX Runtime's fused attentions and its rotary embedding.

Queries, keys and values are `[batch, head, position, feature]` here. A mask is added to the scores, and broadcasts to
`[batch, head, query, key]`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorglass.frontends.onnx.lowering import OnnxLowering, lowers
from tensorglass.frontends.onnx.operators import matrices
from tensorglass.frontends.onnx.operators.fused import plus
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.norms import normalized
from tensorglass.frontends.shared.selection import advanced
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Attention, Gather, Iota, RmsNorm, Scatter, Softmax
from tensorglass.ir.sizes import Axis, Size, maximum
from tensorglass.ir.types import DType

_LOWEST = float(np.finfo(np.float32).min)


def _split_heads(g: OnnxLowering, x: Node, heads: Size) -> Node:
    """View `x[batch, position, head * feature]` by head."""
    batch, length, width = x.shape
    return g.move_axis(g.reshape(x, (batch, length, heads, width // heads)), 2, 1)


def _merge_heads(g: OnnxLowering, x: Node) -> Node:
    batch, heads, length, features = x.shape
    return g.reshape(g.move_axis(x, 1, 2), (batch, length, heads * features))


def _split_columns(g: OnnxLowering, x: Node, widths: Sequence[Size]) -> list[Node]:
    g.require_equal(sum(widths), x.shape[-1])
    return [g.slice(x, -1, sum(widths[:n]), width) for n, width in enumerate(widths)]


def _repeat_heads(g: OnnxLowering, x: Node, q: Node) -> Node:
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


def _attend(g: OnnxLowering, q: Node, k: Node, v: Node, scale: float, mask: Node | None, causal: bool = False) -> Node:
    """Compute attention with the fused kernel, as `[batch, query, head * feature]`."""
    if q.dtype is not DType.F32:
        raise Unsupported(f"there is no attention kernel for {q.dtype}")
    batch, heads, queries, features = q.shape
    keys = k.shape[2]
    g.require_valid(keys - 1, "there are no keys")
    operands = [
        q,
        g.conform(_repeat_heads(g, k, q), (features,)),
        g.conform(_repeat_heads(g, v, q), (keys, v.shape[3])),
    ]
    if mask:
        operands.append(g.broadcast(g.add(pw.Copy(), g.move_axis(mask, -1, -2)), (batch, heads, keys, queries)))
    result = g.add(Attention(_scale_for(g, q, scale), causal), *operands)
    return g.reshape(result, (batch, queries, heads * v.shape[3]))


def _scores(g: OnnxLowering, q: Node, k: Node, scale: float) -> Node:
    """Compute all the scaled scores, for a variant that the fused kernel does not have."""
    products = matrices.matmul(g, q, g.move_axis(_repeat_heads(g, k, q), 2, 3))
    return g.apply(pw.MULTIPLY, products, _scale_for(g, q, scale))


def _padding_mask(g: OnnxLowering, given: Node, q: Node, keys: Size, filter_value: float) -> Node | None:
    """Convert a mask of integers to one that is added.

    It has a nonzero element for each key that is seen, or is a vector: each row's end, and then perhaps its start.
    """
    batch, _, queries, _ = q.shape
    if given.rank == 1:
        bounds = g.reshape(g.cast(given, DType.I64), (given.shape[0], 1, 1, 1))
        position = g.positions((keys,), 0)
        is_seen = g.apply(pw.LESS, position, g.slice(bounds, 0, 0, batch))
        if g.non_negative(given.shape[0] - batch - 1):
            g.require_equal(given.shape[0], 2 * batch)
            is_seen = g.apply(pw.AND, is_seen, g.apply(pw.GREATER_EQUAL, position, g.slice(bounds, 0, batch, batch)))
    elif given.rank == 2 and given.shape[1] == 1:  # It is the same for all keys, so the softmax cancels it.
        return None
    elif given.rank == 4:  # It is made for the longest sequence.
        is_seen = g.apply(pw.GREATER, g.slice(g.slice(given, 2, keys - queries, queries), 3, 0, keys), 0)
    else:
        rows = given.shape[1] if given.rank == 3 else 1
        is_seen = g.apply(pw.GREATER, g.reshape(given, (given.shape[0], 1, rows, keys)), 0)
    return g.apply(pw.Where(), is_seen, 0, g.full((), filter_value, q.dtype))


def _hide_the_future(g: OnnxLowering, mask: Node | None, q: Node, keys: Size, past: Size) -> Node:
    """Make `mask` hide from each query the keys after its own, of which `past` come before the first query.

    As in ONNX Runtime, the last query sees every key, even if there are more keys than tokens.
    """
    shape = (q.shape[2], keys)
    query, key = identity(shape)
    is_future = g.apply(pw.LESS, g.add(Iota(query + past + (query + 1) // shape[0] * keys - key, shape)), 0)
    return g.apply(pw.Where(), is_future, _LOWEST, mask or g.full((), 0, q.dtype))


def _masked_attention(
    g: OnnxLowering,
    q: Node,
    k: Node,
    v: Node,
    padding: Node | None,
    bias: Node | None,
    past: Size,
    *,
    scale: float,
    unidirectional: int,
    mask_filter_value: float,
) -> tuple[Node, Node | None]:
    """Compute attention as `Attention` and `MultiHeadAttention` mask it. Also gives the mask, if there is one."""
    keys = k.shape[2]
    mask = padding and _padding_mask(g, padding, q, keys, mask_filter_value)
    # The kernel then skips the keys that no query of a tile sees.
    is_causal = bool(unidirectional) and keys == q.shape[2] and past == 0 and mask is None
    if unidirectional and not is_causal:
        mask = _hide_the_future(g, mask, q, keys, past)
    mask = plus(g, mask, bias) if mask else bias
    return _attend(g, q, k, v, scale, mask, is_causal), mask


def attend_to_projections(
    g: OnnxLowering,
    projected: Node,
    padding: Node | None,
    past: Node | None,
    attention_bias: Node | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[Size] = (),
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Node]:
    """Lower `Attention` from its queries, keys and values side by side. The second result is the stacked KV cache."""
    if do_rotary or past_present_share_buffer:
        raise Unsupported("it has a rotary embedding or a shared buffer, which ONNX Runtime has only on GPUs")
    widths = qkv_hidden_sizes or [projected.shape[2] // 3] * 3
    q, k, v = (_split_heads(g, x, num_heads) for x in _split_columns(g, projected, widths))
    present = []
    if past or g.output_count > 1:
        cache = g.concat([g.reshape(x, (1, *x.shape)) for x in (k, v)], 0)
        cache = g.concat([past, cache], 3) if past else cache
        k, v = (g.reshape(g.slice(cache, 0, n, 1), cache.shape[1:]) for n in range(2))
        present.append(cache)
    result, _ = _masked_attention(
        g,
        q,
        k,
        v,
        padding,
        attention_bias,
        past.shape[3] if past else 0,
        scale=scale,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
    )
    return [result, *present]


@lowers("com.microsoft.Attention", widened=True)
def projected_attention(
    g: OnnxLowering,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    padding: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    past_length: Node | None = None,
    **settings: Any,
) -> list[Node]:
    """Project `x` to queries, keys and values with one matmul, and attend."""
    projected = plus(g, matrices.matmul(g, x, weights), bias)
    return attend_to_projections(g, projected, padding, past, attention_bias, **settings)


def _separate_operands(
    g: OnnxLowering, query: Node, key: Node | None, value: Node | None, bias: Node | None, heads: int
) -> list[Node]:
    """Bring the queries, keys and values of `MultiHeadAttention` out of any of their layouts, with their bias."""
    operands = []
    for given in filter(None, (query, key, value)):
        if given.rank == 5:  # Several are packed as [batch, position, head, operand, feature].
            shape = given.shape[:3] + given.shape[4:]
            packed = (g.reshape(g.slice(given, 3, n, 1), shape) for n in range(g.specialize(given.shape[3])))
            operands += [g.move_axis(x, 2, 1) for x in packed]
        else:
            operands.append(given if given.rank == 4 else _split_heads(g, given, heads))
    if not bias:
        return operands
    biases = _split_columns(g, bias, [heads * x.shape[3] for x in operands])
    biased = [_split_heads(g, plus(g, _merge_heads(g, x), own), heads) for x, own in zip(operands, biases, strict=True)]
    # Keys and values that come by head are from a cache, and have had their bias.
    return [biased[0], *operands[1:]] if key and key.rank == 4 else biased


@lowers("com.microsoft.MultiHeadAttention", widened=True)
def multi_head_attention(
    g: OnnxLowering,
    query: Node,
    key: Node | None = None,
    value: Node | None = None,
    bias: Node | None = None,
    padding: Node | None = None,
    attention_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    past_length: Node | None = None,
    beams: Node | None = None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
) -> list[Node]:
    """Attend to the past keys and the new ones. Further results are all the keys, all the values and the scores."""
    if past_length or beams:
        raise Unsupported("it shares its buffers with ONNX Runtime's beam search")
    q, k, v = _separate_operands(g, query, key, value, bias, num_heads)
    past: Size = 0
    if past_key and past_value:
        past = past_key.shape[2]
        k = g.concat([past_key, k], 2)
        v = g.concat([past_value, v], 2)
    result, mask = _masked_attention(
        g,
        q,
        k,
        v,
        padding,
        attention_bias,
        past,
        scale=scale,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
    )
    if g.output_count < 4:
        return [result, k, v]
    if unidirectional:
        mask = _hide_the_future(g, mask, q, k.shape[2], past)
    return [result, k, v, plus(g, _scores(g, q, k, scale), mask)]


def _rotate(g: OnnxLowering, x: Node, positions: Node, tables: Sequence[Node], pairs: Size, interleaved: int) -> Node:
    """Rotate the first `pairs` pairs of each head's features, by the angles of `positions[batch, position]`.

    `tables` are the cosines and the sines. A pair is two neighbours if `interleaved`, and otherwise `pairs` apart.
    """
    x = g.move_axis(x, 1, 2)  # Both the projection before and the result lie in this order.

    def look_up(table: Node) -> Node:
        _, index, lookups, indices = advanced(g, table, [positions])
        rows = g.slice(g.add(Gather(index, lookups, wraps=False), table, *indices), 2, 0, pairs)
        return g.reshape(rows, (*positions.shape, 1, pairs))

    cosines, sines = map(look_up, tables)
    g.require_valid(x.shape[3] - 2 * pairs, "it rotates more features than a head has")
    first = g.slice(x, 3, 0, pairs, 2 if interleaved else 1)
    second = g.slice(x, 3, 1, pairs, 2) if interleaved else g.slice(x, 3, pairs, pairs)
    rotated = [
        g.apply(pw.SUBTRACT, g.apply(pw.MULTIPLY, first, cosines), g.apply(pw.MULTIPLY, second, sines)),
        g.apply(pw.ADD, g.apply(pw.MULTIPLY, second, cosines), g.apply(pw.MULTIPLY, first, sines)),
    ]
    if interleaved:
        side_by_side = g.concat([g.reshape(half, (*half.shape, 1)) for half in rotated], 4)
        rotated = [g.reshape(side_by_side, (*side_by_side.shape[:3], 2 * pairs))]
    return g.move_axis(g.concat([*rotated, g.slice(x, 3, 2 * pairs, x.shape[3] - 2 * pairs)], 3), 2, 1)


@lowers("com.microsoft.RotaryEmbedding", widened=True)
def rotary_embedding(
    g: OnnxLowering,
    x: Node,
    positions: Node,
    cosines: Node,
    sines: Node,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Node:
    """Rotate `x` by each token's position. A single position is the first token's. ONNX Runtime ignores `scale`."""
    pairs = rotary_embedding_dim // 2 or cosines.shape[1]
    heads = x if x.rank == 4 else _split_heads(g, x, num_heads or x.shape[2] // (2 * pairs))
    if positions.rank < 2:
        positions = g.apply(pw.ADD, g.reshape(positions, ()), g.positions((1, heads.shape[2]), 1))
    rotated = _rotate(g, heads, positions, (cosines, sines), pairs, interleaved)
    return rotated if x.rank == 4 else _merge_heads(g, rotated)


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
        projections = _split_columns(g, query, [query.shape[2] // sum(head_counts) * n for n in head_counts])
    q, k, v = (_split_heads(g, x, heads) for x, heads in zip(projections, head_counts, strict=True))
    if query_gain and key_gain:
        q = normalized(g, RmsNorm(q_norm_epsilon or qk_norm_epsilon), q, 1, query_gain)
        k = normalized(g, RmsNorm(k_norm_epsilon or qk_norm_epsilon), k, 1, key_gain)

    batch, _, queries, _ = q.shape
    (total,) = g.sizes(total_length)
    g.require_valid(total - queries, "total_sequence_length is less than the number of new tokens")
    is_prompt = g.apply(pw.EQUAL, g.scalar(total - queries, DType.I64), 0)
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
        q, k = (_rotate(g, x, rotary_positions, (cosines, sines), cosines.shape[1], rotary_interleaved) for x in (q, k))
    caches = [_append_to_cache(g, past, new, starts, total) for past, new in ((past_key, k), (past_value, v))]
    k, v = (g.slice(cache, 2, 0, total) for cache in caches)

    mask = _visible_keys(g, positions, lengths, total, causal, local_window_size)
    mask = plus(g, mask, attention_bias and g.slice(attention_bias, 3, 0, total))
    if not (softcap or sink or smooth_softmax == 1):
        return [_attend(g, q, k, v, scale, mask), *caches]
    scores = _scores(g, q, k, scale)
    if softcap:
        scores = g.apply(pw.MULTIPLY, g.apply(pw.FUNCTIONS["tanh"], g.apply(pw.DIVIDE, scores, softcap)), softcap)
    if sink:
        sink = g.reshape(sink, (num_heads, 1, 1))
    elif smooth_softmax == 1:
        sink = g.full((), 0, q.dtype)
    probabilities = _softmax_with_sink(g, plus(g, scores, mask), sink)
    return [_merge_heads(g, matrices.matmul(g, probabilities, _repeat_heads(g, v, q))), *caches]
