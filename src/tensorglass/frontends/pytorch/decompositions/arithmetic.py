"""Pointwise functions, products and distances."""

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
    x, unit = widened(x), 10.0 ** abs(decimals)
    return (x * unit).round() / unit if decimals >= 0 else (x / unit).round() * unit


@decomposes("addbmm")
def add_products(bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes("bilinear")
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    halves = F.linear(widened(y), widened(weight).flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result: Tensor = (halves * x.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@decomposes("_cdist_forward")
def distances(x: Tensor, y: Tensor, power: float, *_: Any) -> Tensor:
    return _norms(x.unsqueeze(-2) - y.unsqueeze(-3), power)


@decomposes("_pdist_forward")
def distances_within(x: Tensor, power: float) -> Tensor:
    count = x.shape[0]
    # Counted from the last pair, the rows of the upper triangle start at the triangular numbers.
    back = torch.arange(count * (count - 1) // 2).flip(0)
    row = (((8 * back + 1).double().sqrt() - 1) / 2).long()
    first, second = count - 2 - row, count - 1 - (back - row * (row + 1) // 2)
    return _norms(x.index_select(0, first) - x.index_select(0, second), power)


def _norms(x: Tensor, power: float) -> Tensor:
    norms: Tensor = F.pad(x.abs(), (1, 0)).amax(-1) if power == math.inf else torch.linalg.vector_norm(x, power, -1)
    return norms


@decomposes("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def evenly_spaced(start: Any, end: Any, count: Any, dtype: torch.dtype | None, *_: Any) -> Tensor:
    """Eager converts the ends to the result's type first, and counts each half from its own end."""
    dtype = dtype or torch.get_default_dtype()
    first, last = (
        (x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=torch.float64)).to(dtype) for x in (start, end)
    )
    first, last = (widened(x) if dtype.is_floating_point else x.double() for x in (first, last))
    places, step = torch.arange(count), (last - first) / torch.sym_max(count - 1, 1)
    # In float64, since eager's multiply and add are fused.
    rising, falling = first.double() + step * places.double(), last.double() - step * (count - 1 - places).double()
    return torch.where(places < torch.sym_max(count // 2, 1), rising, falling).to(dtype)
