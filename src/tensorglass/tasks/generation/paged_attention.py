"""Defines the operator `torch.ops.tensorglass.paged_attention`: its eager reference, and its lowering to the IR."""

from typing import Any

import torch
from torch import Tensor

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.ir.graph import Node
from tensorglass.ir.paging import PAGE, PagedAttention


def to_cache_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round keys or values to the KV cache's type. They saturate, since one infinity would make a whole row NaN."""
    if dtype is torch.float32:
        return x
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype)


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
        k = keys[pages, :, :, slots].float().repeat_interleave(heads_per_kv_head, 1)
        v = values[pages, :, slots].float().repeat_interleave(heads_per_kv_head, 1)
        scores = torch.einsum("hf,khf->hk", query, k) * scale
        rows.append(torch.einsum("hk,khf->hf", scores.softmax(-1), v))
    return torch.stack(rows)


@paged_attention.register_fake
def _fake_result(q: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return q.new_empty(*q.shape[:2], values.shape[3])


@lowers("tensorglass::paged_attention")
def _lower(g: Lowering, *arguments: Any) -> Node:
    *tensors, scale, window = arguments
    return g.add(PagedAttention(float(scale), window), *tensors)
