"""Resizing and grid sampling. Positions are rounded as eager rounds them, since that decides which pixel is read."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorglass.frontends.pytorch.decompositions.registry import decomposes, widened
from tensorglass.frontends.shared.builder import Unsupported

# Eager has two kernels for nearest resizing in 2-D, which differ. It picks by layout, and by this sum of the sides.
SMALL_IMAGE = 128


def _number(value: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    """A size as a tensor, so that asking about it is a matter for the kernel."""
    return torch.scalar_tensor(value, dtype=dtype)


def _ratio(length: Any, count: Any, scale: float | None, corners: bool, dtype: torch.dtype) -> Tensor:
    if corners:
        return torch.where(_number(count) > 1, _number(length - 1, dtype) / _number(count - 1, dtype), 0)
    return _number(1 / scale, dtype) if scale else _number(length, dtype) / _number(count, dtype)


def _source(ratio: Tensor, count: Any, corners: bool) -> Tensor:
    """Where each result's centre falls in the input. Eager's multiply and subtract are fused, so round once."""
    places = torch.arange(count, dtype=ratio.dtype)
    return ratio * places if corners else (ratio.double() * (places + 0.5).double() - 0.5).to(ratio.dtype)


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return values.reshape(*values.shape, *[1] * (x.dim() - 1 - axis))


def _pick(x: Tensor, first_axis: int, *places: Tensor) -> Tensor:
    picked: Tensor = torch.ops.aten.index(x, [*[None] * first_axis, *places])
    return picked


def _nearest(exact: bool, x: Tensor, counts: Sequence[Any], _: bool, scales: Sequence[float | None]) -> Tensor:
    channels_last = x.dim() > 3 and statically_known_true(x.stride(1) == 1) and statically_known_true(x.shape[1] > 3)
    other_kernel = _number(sum(counts)) <= (math.inf if channels_last else SMALL_IMAGE if x.dim() == 4 else -1)
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    picks = []
    for length, count, scale in zip(x.shape[2:], counts, scales, strict=True):
        places, ratio = torch.arange(count), _ratio(length, count, scale, False, dtype)
        single = _ratio(length, count, scale, False, torch.float32)
        if exact:
            usual, other = _source(ratio, count, False).clamp_min(0).double() + 0.5, (places.double() + 0.5) * single
        else:
            usual, other = ratio * places, torch.where(_number(count) == 2 * length, places // 2, single * places)
            other = torch.where(_number(count) == length, places, other)
        picks.append(torch.where(other_kernel, other.float(), usual.float()).long().clamp_max(length - 1))
    return _pick(x, 2, *(_along(pick, x, axis) for axis, pick in enumerate(picks, 2)))


def _cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    near, far = (
        ((a + 2) * distance - (a + 3)) * distance * distance + 1,
        (((distance - 5) * distance + 8) * distance - 4) * a,
    )
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _interpolate(
    cubic: bool, x: Tensor, counts: Sequence[Any], corners: bool, scales: Sequence[float | None]
) -> Tensor:
    x = _floating(x)
    for axis in reversed(range(2, x.dim())):
        length, count = x.shape[axis], counts[axis - 2]
        source = _source(_ratio(length, count, scales[axis - 2], corners, x.dtype), count, corners)
        same = _number(count) == length
        source = source if cubic else torch.where(same, torch.arange(count), source.clamp_min(0))
        first = source.float().floor().long().clamp_max(length - 1)
        part = (source - first).clamp(0, 1)
        if cubic:
            taps = [(first + n, _cubic((part - n).abs())) for n in range(-1, 3)]
        else:
            taps = [(first, 1 - part), (torch.where(same, first, first + 1), part)]
        terms = [x.index_select(axis, at.clamp(0, length - 1)) * _along(weight, x, axis) for at, weight in taps]
        x = functools.reduce(torch.add, terms)
    return x


def _floating(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise Unsupported("there is no kernel for PyTorch's fixed-point resizing of integers")
    return widened(x)


def _antialias(
    reach: int,
    shape: Callable[[Tensor], Tensor],
    x: Tensor,
    counts: Sequence[Any],
    corners: bool,
    scales: Sequence[Any],
) -> Tensor:
    """A filter of the given `shape`, zero from `reach` on, is widened to cover all that shrinks into one result."""
    x = _floating(x)
    for axis in reversed(range(2, x.dim())):
        length, count, scale = x.shape[axis], counts[axis - 2], scales[axis - 2]
        ratio = _ratio(length, count, scale, corners, x.dtype)
        widening, centres = ratio.clamp_min(1), ratio * (torch.arange(count, dtype=x.dtype)[:, None] + 0.5)
        first, end = (((centres + side * reach * widening).double() + 0.5).long().clamp(0, length) for side in (-1, 1))
        most = math.ceil(1 / scale) if scale and not corners else (length - 1) // torch.sym_max(count - 1, 1) + 1
        places = first + torch.arange(torch.sym_min(2 * reach * most + 1, length))
        same = _number(count) == length  # Eager skips such an axis.
        inside = torch.where(same, places == torch.arange(count)[:, None], places < end)
        weights = torch.where(inside, torch.where(same, 1, shape(((places - centres + 0.5) / widening).abs())), 0)
        total = weights.sum(1, keepdim=True)
        pixels = _pick(x, axis, places.clamp_max(length - 1))
        terms = pixels * _along(weights / torch.where(total == 0, 1, total), x, axis)
        x = torch.where(_along(inside, x, axis), terms, 0).sum(axis + 1)
    return x


_RESIZERS: dict[str, Callable[..., Tensor]] = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": functools.partial(_nearest, False),
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": functools.partial(_nearest, True),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": functools.partial(_interpolate, False),
    "upsample_bicubic2d": functools.partial(_interpolate, True),
    "_upsample_bilinear2d_aa": functools.partial(_antialias, 1, lambda d: (1 - d).clamp_min(0)),
    "_upsample_bicubic2d_aa": functools.partial(_antialias, 2, functools.partial(_cubic, a=-0.5)),
    "_upsample_lanczos2d_aa": functools.partial(
        _antialias, 3, lambda d: torch.where(d < 3, d.sinc() * (d / 3).sinc(), 0)
    ),
}


def _resize(resizer: Callable[..., Tensor], x: Tensor, counts: Sequence[Any], *settings: Any) -> Tensor:
    """`settings` are `align_corners`, if the mode has it, and then a scale for each axis."""
    return resizer(x, counts, len(settings) > len(counts) and settings[0], settings[-len(counts) :])


def _resize_by_list(resizer: Callable[..., Tensor], x: Tensor, counts: Any, *settings: Any) -> Tensor:
    *corners, scales = settings
    counts = upsample_compute_output_size(x.shape, counts, scales)
    return _resize(resizer, x, counts, *corners, *(scales or [None] * len(counts)))


for _names, _resizer in _RESIZERS.items():
    decomposes(_names)(functools.partial(_resize, _resizer))
    decomposes(" ".join(f"{name}.vec" for name in _names.split()))(functools.partial(_resize_by_list, _resizer))

_LINEAR, _NEAREST, _CUBIC = _ZEROS, _BORDER, _REFLECTION = range(3)


def _bring_inside(at: Tensor, length: Any, padding: int, corners: bool) -> Tensor:
    if padding == _REFLECTION:
        low, span = (0, _number(length - 1, at.dtype)) if corners else (-0.5, _number(length, at.dtype))
        distance = (at - low).abs()
        rest = distance - (distance / (2 * span)).trunc() * (2 * span)
        at = torch.where(span > 0, torch.minimum(rest, 2 * span - rest) + low, 0)
    return at if padding == _ZEROS else torch.where(at > 0, at, 0).clamp_max(length - 1)


@decomposes("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    x, axes = widened(x), []
    for n, length in enumerate(x.shape[2:]):
        unit = widened(grid)[..., -1 - n].unsqueeze(1) + 1
        at = unit * (_number(length - 1, x.dtype) / 2) if corners else unit * (_number(length, x.dtype) / 2) - 0.5
        at = at if mode == _CUBIC else _bring_inside(at, length, padding, corners)
        first, part = at.floor(), at - at.floor()
        if mode == _CUBIC:
            taps = [
                (_bring_inside(first + k, length, padding, corners), _cubic((part - k).abs()) + 0 * part)
                for k in range(-1, 3)
            ]
        else:
            taps = [(at.round(), torch.ones_like(at))] if mode == _NEAREST else [(first, 1 - part), (first + 1, part)]
        axes.append([(place, (place >= 0) & (place < length), weight) for place, weight in taps])
    images, channels = (_along(torch.arange(x.shape[axis]), x, axis) for axis in (0, 1))
    terms: list[Tensor] = []
    for corner in itertools.product(*axes):
        places, insides, weights = zip(*corner, strict=True)
        inside = functools.reduce(torch.logical_and, insides)
        pixels = _pick(x, 0, images, channels, *(torch.where(inside, place, 0).long() for place in places))
        terms.append(torch.where(inside, pixels, 0) * functools.reduce(torch.mul, weights))
    return functools.reduce(torch.add, terms)
