"""Recurrent cells, and PyTorch's fused transformer layers."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorglass.frontends.pytorch.decompositions.registry import decomposes


@decomposes("lstm_cell")
def lstm_cell(x: Tensor, states: list[Tensor], w_x: Tensor, w_h: Tensor, b_x: Any, b_h: Any) -> tuple[Tensor, Tensor]:
    enter, forget, new, leave = (F.linear(x, w_x, b_x) + F.linear(states[0], w_h, b_h)).chunk(4, -1)
    memory = forget.sigmoid() * states[1] + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * memory.tanh(), memory


@decomposes("gru_cell")
def gru_cell(x: Tensor, hidden: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any, b_h: Any) -> Tensor:
    given, held = F.linear(x, w_x, b_x).chunk(3, -1), F.linear(hidden, w_h, b_h).chunk(3, -1)
    candidate = (given[2] + (given[0] + held[0]).sigmoid() * held[2]).tanh()
    return (hidden - candidate) * (given[1] + held[1]).sigmoid() + candidate


def _attend(inputs: list[Tensor], heads: int, weights: list[Tensor], mask: Tensor | None, by_key: bool) -> Tensor:
    """As in PyTorch's fused layers, any value but zero masks a key, and a query that sees no key gets NaN."""
    projections = map(F.linear, inputs, weights[0].chunk(3), weights[1].chunk(3))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projections)
    visible = None if mask is None else (mask[:, None, None] if by_key else mask) == 0
    mixed = F.scaled_dot_product_attention(q, k, v, visible)
    mixed = mixed if visible is None else torch.where(visible.any(-1, keepdim=True), mixed, math.nan)
    return F.linear(mixed.transpose(1, 2).flatten(2), *weights[2:])


@decomposes("_native_multi_head_attention")
def multi_head_attention(q: Tensor, k: Tensor, v: Tensor, _: int, heads: int, *rest: Any) -> tuple[Tensor, None]:
    *weights, mask, _, _, mask_type = rest
    return _attend([q, k, v], heads, weights, mask, mask_type == 1), None


@decomposes("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    *weights, gelu, norm_first, eps = rest[:7]
    *_, w_in, b_in, w_out, b_out, mask, mask_type = rest
    blocks: tuple[Callable[[Tensor], Tensor], ...] = (
        lambda x: _attend([x] * 3, heads, weights, mask, mask_type == 1),
        lambda x: F.linear((F.gelu if gelu else F.relu)(F.linear(x, w_in, b_in)), w_out, b_out),
    )
    for block, (gain, bias) in zip(blocks, (rest[7:9], rest[9:11]), strict=True):
        x = x + block(F.layer_norm(x, [width], gain, bias, eps) if norm_first else x)
        x = x if norm_first else F.layer_norm(x, [width], gain, bias, eps)
    return x


@decomposes("_scaled_dot_product_flash_attention_for_cpu")
def attention_written_out(
    q: Tensor, k: Tensor, v: Tensor, _: float, causal: bool, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, None]:
    """For the types that the attention kernel does not take."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if mask is None else scores + mask
    scores = torch.where(torch.ones_like(scores, dtype=torch.bool).tril(), scores, -math.inf) if causal else scores
    return torch.where((scores == -math.inf).all(-1, keepdim=True), 0, scores.softmax(-1)) @ v, None
