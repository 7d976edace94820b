"""Operators that search, rank or place elements."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorglass.frontends.pytorch.decompositions.registry import decomposes
from tensorglass.frontends.shared.builder import Unsupported

# Up to this many elements on either side, `isin` compares each pair sooner than it sorts and searches.
MAX_COMPARED_MEMBERS = 128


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
    indices = order.gather(dim, end_of_longest_run)
    values = x.gather(dim, indices)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


@decomposes("put")
def put(x: Tensor, indices: Tensor, values: Tensor, accumulates: bool) -> Tensor:
    return x.reshape(-1).index_put([indices.reshape(-1)], values.reshape(-1), accumulates).reshape(x.shape)


@decomposes("max_unpool2d max_unpool3d")
def max_unpool(x: Tensor, indices: Tensor, output_size: Sequence[Any], *_: Any) -> Tensor:
    """Scatter each element of `x` to its flat index in a zeroed image of `output_size`."""
    outer = x.shape[: -len(output_size)]
    flat = x.new_zeros(*outer, math.prod(output_size)).scatter(-1, indices.flatten(len(outer)), x.flatten(len(outer)))
    return flat.reshape(*outer, *output_size)


@decomposes("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def is_in(x: Any, members: Any, _: bool, inverted: bool) -> Tensor:
    """Tell for each element of `x` whether it equals one of `members`."""
    if isinstance(members, Tensor):
        members = members.reshape(-1)
    counts = [y.numel() if isinstance(y, Tensor) else 1 for y in (x, members)]
    if any(statically_known_true(count <= MAX_COMPARED_MEMBERS) for count in counts):
        found: Tensor = ((x.unsqueeze(-1) if isinstance(x, Tensor) else x) == members).any(-1)
    else:
        found = _is_found_by_search(x, members)
    return ~found if inverted else found


def _is_found_by_search(x: Tensor, members: Tensor) -> Tensor:
    """Sort the vector `members`, and look for each element of `x` in it."""
    in_order = members.to(torch.result_type(x, members)).sort().values
    # NaNs sort last, but would mislead the search, since they compare as less than nothing.
    searchable = in_order.masked_fill(in_order.isnan(), math.inf) if in_order.is_floating_point() else in_order
    positions = torch.searchsorted(searchable, x)
    nearest = F.pad(in_order, (0, 1))[positions]
    return (nearest == x) & (positions < members.shape[0])


@decomposes("repeat_interleave.Tensor")
def repeat_interleave(counts: Tensor, total: Any) -> Tensor:
    """Repeat each index `i` of `counts` `counts[i]` times. `total` is the length of the result."""
    if total is None:
        raise Unsupported("its result's size depends on the data; give output_size")
    ends = F.pad(counts.cumsum(0), (1, 0))
    # Counts that don't add up to `total` must raise, which an index out of range does.
    is_invalid = (ends[-1:] != total) | (counts < 0).any()
    # The index rises by one at each end, and so by several where counts are zero.
    steps = (torch.arange(ends.shape[0]) > 0).int()
    rises = steps.new_zeros(total + 1).index_add(0, ends.masked_fill(is_invalid, -1), steps)
    return rises.narrow(0, 0, total).cumsum(0)
