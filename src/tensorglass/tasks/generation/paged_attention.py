"""Defines the operator `torch.ops.tensorglass.paged_attention`: its eager reference, and its lowering to the IR."""

from typing import Any

import torch
from torch import Tensor

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.ir.graph import Node
from tensorglass.ir.paging import PAGE, PagedAttention
from tensorglass.tasks.generation.cache_encoding import decode_entries


@torch.library.custom_op("tensorglass::paged_attention", mutates_args=())
def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    starts: Tensor,
    table: Tensor,
    layer: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
    biases: Tensor | None = None,
) -> Tensor:
    """Compute each token's causal attention over its own sequence in the paged KV cache, one token at a time.

    `ir.paging.PagedAttention` describes the operands.
    """
    heads_per_kv_head = q.shape[1] // keys.shape[1]
    rows = []
    for query, position, start in zip(q, positions.tolist(), starts.tolist(), strict=True):
        first_visible = max(position + 1 - window, 0) if window else 0
        visible = torch.arange(first_visible, position + 1)
        pages = table[start + visible // PAGE] + layer
        slots = visible % PAGE
        k, v = decode_entries(keys[pages, :, :, slots], values[pages, :, slots])
        scores = torch.einsum("hf,khf->hk", query, k.repeat_interleave(heads_per_kv_head, 1)) * scale
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        if slopes is not None:
            scores = scores + slopes[:, None] * (visible - position)
        if biases is not None:
            own_entry = biases.shape[1] - PAGE - 1
            scores = scores + biases[:, (own_entry + visible - position).clamp(min=0)]
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None]], -1)
        weights = scores.softmax(-1)[:, : len(visible)]
        rows.append(torch.einsum("hk,khf->hf", weights, v.repeat_interleave(heads_per_kv_head, 1)))
    return torch.stack(rows)


def bias_table(by_key: Tensor) -> Tensor:
    """Make the operand `biases` from one token's `by_key[head, key]`. The last key is its own.

    The first key's bias also serves all that are further away.
    """
    return torch.nn.functional.pad(by_key, (PAGE - 1, PAGE), mode="replicate")


@paged_attention.register_fake
def _fake_result(q: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return q.new_empty(*q.shape[:2], values.shape[3])


@lowers("tensorglass::paged_attention")
def _lower(g: Lowering, *arguments: Any) -> Node:
    *tensors, scale, window, softcap, sinks, slopes, biases = arguments
    op = PagedAttention(
        float(scale),
        window,
        softcap,
        has_sinks=sinks is not None,
        has_slopes=slopes is not None,
        has_biases=biases is not None,
    )
    return g.add(op, *tensors, *(x for x in (sinks, slopes, biases) if x is not None))
