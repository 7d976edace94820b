"""Recurrent cells, and PyTorch's fused transformer layers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorglass.frontends.pytorch.decompositions.registry import decomposes

# PyTorch's `mask_type` for a mask of shape (batch, keys).
_KEY_PADDING_MASK = 1


@decomposes("lstm_cell")
def lstm_cell(x: Tensor, states: list[Tensor], w_x: Tensor, w_h: Tensor, b_x: Any, b_h: Any) -> tuple[Tensor, Tensor]:
    """Compute one step of an LSTM, and return the new hidden and cell states."""
    gates = F.linear(x, w_x, b_x) + F.linear(states[0], w_h, b_h)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
    cell = forget_gate.sigmoid() * states[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


@decomposes("gru_cell")
def gru_cell(x: Tensor, hidden: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any, b_h: Any) -> Tensor:
    """Compute one step of a GRU, and return the new hidden state."""
    x_reset, x_update, x_new = F.linear(x, w_x, b_x).chunk(3, -1)
    h_reset, h_update, h_new = F.linear(hidden, w_h, b_h).chunk(3, -1)
    reset_gate = (x_reset + h_reset).sigmoid()
    candidate = (x_new + reset_gate * h_new).tanh()
    return (hidden - candidate) * (x_update + h_update).sigmoid() + candidate


def _attend(inputs: list[Tensor], heads: int, weights: list[Tensor], mask: Tensor | None, mask_type: Any) -> Tensor:
    """Project the queries, keys and values in `inputs`, apply multi-head attention, and project the result.

    As in PyTorch's fused layers, any value but zero masks a key, and a query that sees no key gets NaN.
    """
    qkv_weight, qkv_bias, out_weight, out_bias = weights

    def project(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return F.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)

    q, k, v = map(project, inputs, qkv_weight.chunk(3), qkv_bias.chunk(3))
    if mask is None:
        attended = F.scaled_dot_product_attention(q, k, v, None)
    else:
        if mask_type == _KEY_PADDING_MASK:
            mask = mask[:, None, None]
        visible = mask == 0
        attended = F.scaled_dot_product_attention(q, k, v, visible)
        attended = torch.where(visible.any(-1, keepdim=True), attended, math.nan)
    return F.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)


@decomposes("_native_multi_head_attention")
def multi_head_attention(q: Tensor, k: Tensor, v: Tensor, _: int, heads: int, *rest: Any) -> tuple[Tensor, None]:
    """Decompose the fast path of `nn.MultiheadAttention`. The attention weights are not computed."""
    *weights, mask, _, _, mask_type = rest
    return _attend([q, k, v], heads, weights, mask, mask_type), None


@decomposes("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """Decompose the fast path of `nn.TransformerEncoderLayer` into attention, an MLP, residual adds and norms."""
    *attention_weights, use_gelu, norm_first, eps = rest[:7]
    gain_1, bias_1, gain_2, bias_2 = rest[7:11]
    *_, w_in, b_in, w_out, b_out, mask, mask_type = rest
    activation = F.gelu if use_gelu else F.relu

    def self_attention(x: Tensor) -> Tensor:
        return _attend([x, x, x], heads, attention_weights, mask, mask_type)

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear(activation(F.linear(x, w_in, b_in)), w_out, b_out)

    for block, gain, bias in ((self_attention, gain_1, bias_1), (feed_forward, gain_2, bias_2)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, bias, eps)
    return x


@decomposes("_scaled_dot_product_flash_attention_for_cpu")
def unfused_attention(
    q: Tensor, k: Tensor, v: Tensor, _: float, causal: bool, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, None]:
    """Compute attention as matmuls and a softmax, for the dtypes that the attention kernel does not take."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    if scale is None:
        scale = q.shape[-1] ** -0.5
    scores = q @ k.mT * scale
    if mask is not None:
        scores = scores + mask
    if causal:
        scores = torch.where(torch.ones_like(scores, dtype=torch.bool).tril(), scores, -math.inf)
    fully_masked = (scores == -math.inf).all(-1, keepdim=True)
    return torch.where(fully_masked, 0, scores.softmax(-1)) @ v, None
