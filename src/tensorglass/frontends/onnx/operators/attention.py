"""Lowers ONNX Runtime's Attention and MultiHeadAttention, with the layouts of `heads.py`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.operators import matrices
from tensorglass.frontends.onnx.operators.fused import plus
from tensorglass.frontends.onnx.operators.heads import (
    all_scores,
    attend,
    merge_heads,
    split_columns,
    split_heads,
)
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Iota
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType

_LOWEST = float(np.finfo(np.float32).min)


def _padding_mask(g: OnnxLowering, given: Node, q: Node, keys: Size, filter_value: float) -> Node | None:
    """Convert a mask of integers to one that is added.

    It has a nonzero element for each key that is seen, or is a vector: each row's end, and then perhaps its start.
    """
    batch, _, queries, _ = q.shape
    if given.rank == 1:
        bounds = g.reshape(g.cast(given, DType.I64), (given.shape[0], 1, 1, 1))
        position = g.positions((keys,), 0)
        is_seen = g.apply(pw.LESS, position, g.slice(bounds, 0, 0, batch))
        if g.non_negative(given.shape[0] - 2 * batch - 1):  # The rest are offsets for kernels that pack the tokens.
            g.require_equal(given.shape[0], 3 * batch + 2)
        elif g.non_negative(given.shape[0] - batch - 1):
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
    return attend(g, q, k, v, scale, mask, is_causal), mask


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
    q, k, v = (split_heads(g, x, num_heads) for x in split_columns(g, projected, widths))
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
            operands.append(given if given.rank == 4 else split_heads(g, given, heads))
    if len(operands) != 3:
        raise ValueError("it needs queries, keys and values, either packed or each alone")
    if not bias:
        return operands
    biases = split_columns(g, bias, [heads * x.shape[3] for x in operands])
    biased = [split_heads(g, plus(g, merge_heads(g, x), own), heads) for x, own in zip(operands, biases, strict=True)]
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
    return [result, k, v, plus(g, all_scores(g, q, k, scale), mask)]
