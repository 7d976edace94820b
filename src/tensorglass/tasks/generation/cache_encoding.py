"""Converts keys and values to and from the types in which the KV cache stores them. `ir/paging.py` has the format."""

import torch
from torch import Tensor

from tensorglass.ir.paging import SCALE_FEATURES, SCALE_STEPS

_INT8_MAX = 127


def encode_entries(k: Tensor, v: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Round float32 keys and values, each `[token, head, feature]`, to `dtype`.

    They saturate, since one infinity would make every later row NaN.
    """
    if dtype is torch.float32:
        return k, v
    if dtype is torch.int8:
        keys, key_exponents = _quantize(k)
        values, value_exponents = _quantize(v)
        return torch.cat([keys, key_exponents, value_exponents], -1), values
    largest = torch.finfo(dtype).max
    return k.clamp(-largest, largest).to(dtype), v.clamp(-largest, largest).to(dtype)


def decode_entries(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Convert what `encode_entries` gave back to float32."""
    if k.dtype is not torch.int8:
        return k.float(), v.float()
    key_scales, value_scales = _scales(k[..., -SCALE_FEATURES:].float()).split(1, -1)
    return k[..., :-SCALE_FEATURES] * key_scales, v * value_scales


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize each row of `x` with the least scale that fits it. Return the integers, and the scales' exponents."""
    least_scales = x.abs().amax(-1, keepdim=True) / _INT8_MAX
    exponents = (least_scales.log2() * SCALE_STEPS).ceil().clamp(-_INT8_MAX, _INT8_MAX)
    integers = (x * _scales(-exponents)).round().clamp(-_INT8_MAX, _INT8_MAX)
    return integers.to(torch.int8), exponents.to(torch.int8)


def _scales(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents / SCALE_STEPS)
