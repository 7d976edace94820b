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

# A binary search of a row whose length is dynamic takes enough steps for any that fits in memory.
MAX_SEARCH_STEPS = 36
# The reductions of `embedding_bag`, by its `mode`.
_BAG_REDUCTIONS = ("sum", "mean", "amax")


@decomposes("searchsorted.Tensor searchsorted.Scalar")
def search(rows: Tensor, x: Any, _: bool, right: bool, side: str | None = None, order: Tensor | None = None) -> Tensor:
    """Find where each element of `x` would be inserted in the sorted `rows`, by an unrolled binary search."""
    dtype = torch.result_type(rows, x)
    length = rows.shape[-1]
    x = x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype)
    if order is not None:
        rows = rows.gather(-1, order)
    rows = rows.to(dtype)
    after_equals = right or side == "right"
    low = torch.zeros_like(x, dtype=torch.int64)
    high = torch.full_like(x, length, dtype=torch.int64)
    steps = length.bit_length() if isinstance(length, int) else MAX_SEARCH_STEPS
    for _step in range(steps):
        middle = (low + high) >> 1
        at = middle.clamp_max(length - 1)
        pivot = rows.gather(-1, at) if rows.dim() > 1 else rows.index_select(0, at.reshape(-1)).reshape(at.shape)
        goes_left = pivot > x if after_equals else pivot >= x
        goes_right = ~goes_left & (low < high)
        low = torch.where(goes_right, middle + 1, low)
        high = torch.where(goes_right, high, middle)
    return low


decomposes("bucketize.Tensor bucketize.Scalar")(lambda x, edges, *settings: search(edges, x, *settings))


def _values_and_indices(x: Tensor, dim: int, keepdim: bool, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Gather the elements at `indices` along `dim`, and return both, less that axis unless `keepdim`."""
    values = x.gather(dim, indices)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def median(skips_nan: bool, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Find the lower median along `dim`, and its position. A NaN is the result, unless `skips_nan`."""
    is_nan = x.isnan()
    number_count = (~is_nan).sum(dim, keepdim=True)
    middle = (number_count - 1).clamp_min(0) // 2
    # NaNs sort last and keep their order, so the first of them has the rank after the numbers.
    rank = middle if skips_nan else torch.where(is_nan.any(dim, keepdim=True), number_count, middle)
    return _values_and_indices(x, dim, keepdim, x.argsort(dim).gather(dim, rank))


def median_of_all(skips_nan: bool, x: Tensor) -> Tensor:
    """Find the lower median of all the elements, which is NaN if there are none."""
    if isinstance(x.numel(), int) and not x.numel():
        return torch.scalar_tensor(math.nan).to(x.dtype)
    return median(skips_nan, x.reshape(-1), 0, False)[0]


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    decomposes(f"{_name}.dim")(functools.partial(median, _skips_nan))
    decomposes(_name)(functools.partial(median_of_all, _skips_nan))


@decomposes("mode")
def mode(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Find the least of the commonest values along `dim`, and its last position."""
    values, order = x.sort(dim)
    ranks = torch.ones_like(order).cumsum(dim)
    run_starts = ranks
    if x.dim():
        starts_a_run = values != values.roll(1, dim)
        run_starts = torch.where(starts_a_run, ranks, 1).cummax(dim).values
    end_of_longest_run = (ranks - run_starts).argmax(dim, keepdim=True)
    return _values_and_indices(x, dim, keepdim, order.gather(dim, end_of_longest_run))


@decomposes("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Replace the elements of `x` where `mask` is true by successive elements of `source`."""
    x, mask = torch.broadcast_tensors(x, mask)
    # The element in front is what unmasked positions read, so that a source that is too short is an index out of range.
    padded = torch.cat([source.new_zeros(1), source.reshape(-1)])
    return torch.where(mask, padded.index_select(0, mask.reshape(-1).cumsum(0)).reshape(x.shape), x)


@decomposes("put")
def put(x: Tensor, indices: Tensor, values: Tensor, accumulates: bool) -> Tensor:
    return x.reshape(-1).index_put([indices.reshape(-1)], values.reshape(-1), accumulates).reshape(x.shape)


@decomposes("max_unpool2d max_unpool3d")
def max_unpool(x: Tensor, indices: Tensor, output_size: Sequence[Any], *_: Any) -> Tensor:
    """Scatter each element of `x` to its flat index in a zeroed image of `output_size`."""
    outer = x.shape[: -len(output_size)]
    flat = x.new_zeros(*outer, math.prod(output_size)).scatter(-1, indices.flatten(len(outer)), x.flatten(len(outer)))
    return flat.reshape(*outer, *output_size)


@decomposes("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _: bool,
    mode: int,
    __: bool,
    weights: Tensor | None,
    include_last_offset: bool,
    padding: int | None = None,
) -> tuple[Tensor | None, ...]:
    """Look up rows of `table`, and reduce each bag of them to its sum, mean or maximum, for a `mode` of 0, 1 or 2.

    Padding goes to a spare bag at the end, which is dropped. The other results, for gradients, are not computed.
    """
    bag_count = offsets.shape[0] - 1 if include_last_offset else offsets.shape[0]
    bag_of_row = search(offsets, torch.arange(indices.shape[0]), False, right=True) - 1
    if padding is not None:
        bag_of_row = torch.where(indices == padding, bag_count, bag_of_row)
    rows = widened(table.index_select(0, indices))
    if weights is not None:
        rows = rows * weights[:, None]
    bags = rows.new_zeros(bag_count + 1, table.shape[1])
    reduction = _BAG_REDUCTIONS[mode]
    if reduction == "sum":
        bags = bags.index_add(0, bag_of_row, rows)
    else:
        bags = bags.index_reduce(0, bag_of_row, rows, reduction, include_self=False)
    return bags.narrow(0, 0, bag_count), None, None, None


@decomposes("embedding_bag.padding_idx")
def embedding_bag_with_padding(table: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    """Decompose the one overload of `embedding_bag` that counts a negative padding index from the end."""
    *settings, padding = arguments
    settings.append(None if padding is None else padding % table.shape[0])
    return embedding_bag(table, *settings)


@decomposes("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def is_in(x: Any, members: Any, _: bool, inverted: bool) -> Tensor:
    if isinstance(x, Tensor):
        x = x.unsqueeze(-1)
    if isinstance(members, Tensor):
        members = members.reshape(-1)
    found: Tensor = (x == members).any(-1)
    return ~found if inverted else found


@decomposes("repeat_interleave.Tensor")
def repeat_interleave(counts: Tensor, total: Any) -> Tensor:
    """Repeat each index `i` of `counts` `counts[i]` times. `total` is the length of the result."""
    if total is None:
        raise Unsupported("its result's size depends on the data; give output_size")
    ends = F.pad(counts.cumsum(0), (1, 0))
    # Counts that don't add up to `total` must raise, which an index out of range does.
    invalid = ((ends[-1:] != total) | (counts < 0).any()).long()
    repeated = search(ends, torch.arange(total), False, right=True) - 1
    zero_unless_invalid = torch.zeros_like(invalid).index_select(0, invalid)
    return repeated + zero_unless_invalid
