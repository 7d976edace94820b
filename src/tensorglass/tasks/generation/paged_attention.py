"""`torch.ops.tensorglass.paged_attention`: what it means in eager PyTorch, and its lowering."""

from typing import Any

import torch
from torch import Tensor

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.ir.graph import Node
from tensorglass.ir.paging import PAGE, PagedAttention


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
    rows, group = [], q.shape[1] // keys.shape[1]
    for query, position, start in zip(q, positions.tolist(), starts.tolist(), strict=True):
        seen = torch.arange(max(position + 1 - window, 0) if window else 0, position + 1)
        pages, slots = table[start + seen // PAGE] + layer, seen % PAGE
        k, v = (x.repeat_interleave(group, 1) for x in (keys[pages, :, :, slots], values[pages, :, slots]))
        rows.append(torch.einsum("hk,khf->hf", (torch.einsum("hf,khf->hk", query, k) * scale).softmax(-1), v))
    return torch.stack(rows)


@paged_attention.register_fake
def _shape(q: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return q.new_empty(*q.shape[:2], values.shape[3])


@lowers("tensorglass::paged_attention")
def _lower(g: Lowering, *arguments: Any) -> Node:
    *tensors, scale, window = arguments
    return g.add(PagedAttention(float(scale), window), *tensors)
