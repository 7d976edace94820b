"""Operators that search, rank or place elements."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorglass.frontends.pytorch.decompositions.registry import decomposes, widened
from tensorglass.frontends.shared.builder import Unsupported

# A search of a row whose length is dynamic takes enough steps for any that fits in memory.
MAX_SEARCH_STEPS = 36


@decomposes("searchsorted.Tensor searchsorted.Scalar")
def search(rows: Tensor, x: Any, _: bool, right: bool, side: str | None = None, order: Tensor | None = None) -> Tensor:
    dtype, length = torch.result_type(rows, x), rows.shape[-1]
    x = x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype)
    rows = (rows if order is None else rows.gather(-1, order)).to(dtype)
    low, high = torch.zeros_like(x, dtype=torch.int64), torch.full_like(x, length, dtype=torch.int64)
    for _step in range(length.bit_length() if isinstance(length, int) else MAX_SEARCH_STEPS):
        middle = (low + high) >> 1
        at = middle.clamp_max(length - 1)
        found = rows.gather(-1, at) if rows.dim() > 1 else rows.index_select(0, at.reshape(-1)).reshape(at.shape)
        onward = ~(found > x if right or side == "right" else found >= x) & (low < high)
        low, high = torch.where(onward, middle + 1, low), torch.where(onward, high, middle)
    return low


decomposes("bucketize.Tensor bucketize.Scalar")(lambda x, edges, *settings: search(edges, x, *settings))


def _picked(x: Tensor, dim: int, keep: bool, places: Tensor) -> tuple[Tensor, Tensor]:
    values = x.gather(dim, places)
    return (values, places) if keep else (values.squeeze(dim), places.squeeze(dim))


def median(skips_nan: bool, x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    missing = x.isnan()
    numbers = (~missing).sum(dim, keepdim=True)
    middle = (numbers - 1).clamp_min(0) // 2
    # NaNs sort last and keep their order, so the first of them has the rank after the numbers.
    rank = middle if skips_nan else torch.where(missing.any(dim, keepdim=True), numbers, middle)
    return _picked(x, dim, keep, x.argsort(dim).gather(dim, rank))


def median_of_all(skips_nan: bool, x: Tensor) -> Tensor:
    if isinstance(x.numel(), int) and not x.numel():
        return torch.scalar_tensor(math.nan).to(x.dtype)
    return median(skips_nan, x.reshape(-1), 0, False)[0]


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    decomposes(f"{_name}.dim")(functools.partial(median, _skips_nan))
    decomposes(_name)(functools.partial(median_of_all, _skips_nan))


@decomposes("mode")
def mode(x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    """The least of the commonest values, and its last position."""
    values, order = x.sort(dim)
    ranks = torch.ones_like(order).cumsum(dim)
    starts = torch.where(values != values.roll(1, dim), ranks, 1).cummax(dim).values if x.dim() else ranks
    return _picked(x, dim, keep, order.gather(dim, (ranks - starts).argmax(dim, keepdim=True)))


@decomposes("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    # The element in front is what unmasked places read, so that a source that is too short is an index out of range.
    padded = torch.cat([source.new_zeros(1), source.reshape(-1)])
    return torch.where(mask, padded.index_select(0, mask.reshape(-1).cumsum(0)).reshape(x.shape), x)


@decomposes("put")
def put(x: Tensor, places: Tensor, values: Tensor, accumulates: bool) -> Tensor:
    return x.reshape(-1).index_put([places.reshape(-1)], values.reshape(-1), accumulates).reshape(x.shape)


@decomposes("max_unpool2d max_unpool3d")
def unpool(x: Tensor, places: Tensor, space: Sequence[Any], *_: Any) -> Tensor:
    outer = x.shape[: -len(space)]
    flat = x.new_zeros(*outer, math.prod(space)).scatter(-1, places.flatten(len(outer)), x.flatten(len(outer)))
    return flat.reshape(*outer, *space)


@decomposes("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _: bool,
    how: int,
    __: bool,
    weights: Tensor | None,
    has_end: bool,
    padding: int | None = None,
) -> tuple[Tensor | None, ...]:
    """`how` is 0 for sums, 1 for means and 2 for maxima. Padding goes to a spare bag at the end."""
    bags = offsets.shape[0] - has_end
    owners = search(offsets, torch.arange(indices.shape[0]), False, True) - 1
    owners = owners if padding is None else torch.where(indices == padding, bags, owners)
    rows = widened(table.index_select(0, indices))
    rows = rows if weights is None else rows * weights[:, None]
    totals = rows.new_zeros(bags + 1, table.shape[1])
    totals = (
        totals.index_reduce(0, owners, rows, ("mean", "amax")[how - 1], include_self=False)
        if how
        else totals.index_add(0, owners, rows)
    )
    return totals.narrow(0, 0, bags), None, None, None


@decomposes("embedding_bag.padding_idx")
def embedding_bag_with_padding(table: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    """Only this overload counts a negative padding index from the end."""
    *settings, padding = arguments
    settings.append(None if padding is None else padding % table.shape[0])
    return embedding_bag(table, *settings)


@decomposes("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def is_in(x: Any, members: Any, _: bool, inverted: bool) -> Tensor:
    x = x.unsqueeze(-1) if isinstance(x, Tensor) else x
    found: Tensor = (x == (members.reshape(-1) if isinstance(members, Tensor) else members)).any(-1)
    return ~found if inverted else found


@decomposes("repeat_interleave.Tensor")
def repeat_positions(counts: Tensor, total: Any) -> Tensor:
    if total is None:
        raise Unsupported("its result's size depends on the data; give output_size")
    ends = F.pad(counts.cumsum(0), (1, 0))
    # Counts that don't add up to `total` must raise, which an index out of range does.
    wrong = ((ends[-1:] != total) | (counts < 0).any()).long()
    return search(ends, torch.arange(total), False, True) - 1 + torch.zeros_like(wrong).index_select(0, wrong)
