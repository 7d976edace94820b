"""Pointwise functions, matmuls and distances."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorglass.frontends.pytorch.decompositions.registry import decomposes, widened

decomposes("fmax")(lambda x, y: torch.where((x > y) | y.isnan(), x, y))
decomposes("fmin")(lambda x, y: torch.where((x < y) | y.isnan(), x, y))
decomposes("signbit")(lambda x: torch.ones_like(x).copysign(x) < 0 if x.is_floating_point() else x < 0)
decomposes("angle")(lambda x: torch.where(x.isnan(), x, torch.where(x < 0, _pi_like(x), 0)))
decomposes("_conj_physical conj_physical")(lambda x: x)


def _pi_like(x: Tensor) -> Tensor:
    return torch.scalar_tensor(math.pi, dtype=torch.result_type(x, 1.0))


@decomposes("round.decimals")
def round_to(x: Tensor, decimals: int) -> Tensor:
    x = widened(x)
    unit = 10.0 ** abs(decimals)
    return (x * unit).round() / unit if decimals >= 0 else (x / unit).round() * unit


@decomposes("addbmm")
def addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    """Add a batch of matmuls to `bias`, as one matmul whose K dimension covers the whole batch."""
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes("bilinear")
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weighted_y = F.linear(widened(y), widened(weight).flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result: Tensor = (weighted_y * x.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@decomposes("_cdist_forward")
def cdist(x: Tensor, y: Tensor, power: float, *_: Any) -> Tensor:
    """Compute the p-norm distance from each row of `x` to each row of `y`."""
    return _p_norms(x.unsqueeze(-2) - y.unsqueeze(-3), power)


@decomposes("_pdist_forward")
def pdist(x: Tensor, power: float) -> Tensor:
    """Compute the p-norm distance between each pair of rows of `x`, in the order of the upper triangle."""
    count = x.shape[0]
    # Counted from the last pair, the rows of the upper triangle start at the triangular numbers.
    pair_from_end = torch.arange(count * (count - 1) // 2).flip(0)
    row_from_end = (((8 * pair_from_end + 1).double().sqrt() - 1) / 2).long()
    first = count - 2 - row_from_end
    column_from_end = pair_from_end - row_from_end * (row_from_end + 1) // 2
    second = count - 1 - column_from_end
    return _p_norms(x.index_select(0, first) - x.index_select(0, second), power)


def _p_norms(x: Tensor, power: float) -> Tensor:
    """Compute the p-norm along the last axis."""
    if power == math.inf:
        return F.pad(x.abs(), (1, 0)).amax(-1)  # The extra zero gives an empty axis a maximum.
    norms: Tensor = torch.linalg.vector_norm(x, power, -1)
    return norms


@decomposes("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def linspace(start: Any, end: Any, count: Any, dtype: torch.dtype | None, *_: Any) -> Tensor:
    """Compute `count` evenly spaced values from `start` to `end`, rounded as in eager mode.

    Eager mode converts the ends to the result's type first, and counts each half from its own end.
    """
    dtype = dtype or torch.get_default_dtype()
    first = _as_tensor(start).to(dtype)
    last = _as_tensor(end).to(dtype)
    first = widened(first) if dtype.is_floating_point else first.double()
    last = widened(last) if dtype.is_floating_point else last.double()
    positions = torch.arange(count)
    step = (last - first) / torch.sym_max(count - 1, 1)
    # In float64, since eager's multiply and add are fused.
    from_first = first.double() + step * positions.double()
    from_last = last.double() - step * (count - 1 - positions).double()
    return torch.where(positions < torch.sym_max(count // 2, 1), from_first, from_last).to(dtype)


def _as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=torch.float64)
