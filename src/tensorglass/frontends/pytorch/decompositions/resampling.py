"""Grid sampling. Positions are rounded as eager rounds them, since that decides which pixel is read."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from tensorglass.frontends.pytorch.decompositions.registry import decomposes, widened

# ATen's numbers for the interpolation modes, and for the padding modes.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@decomposes("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """Sample `x` at the coordinates in `grid`, as a weighted sum of one gather for each combination of taps."""
    x = widened(x)
    taps_by_axis = []
    for n, length in enumerate(x.shape[2:]):
        shifted = widened(grid)[..., -1 - n].unsqueeze(1) + 1  # From 0 at one edge to 2 at the other.
        if align_corners:
            source = shifted * (_size_tensor(length - 1, x.dtype) / 2)
        else:
            source = shifted * (_size_tensor(length, x.dtype) / 2) - 0.5
        taps = _taps(source, length, mode, padding, align_corners)
        taps_by_axis.append([(position, (position >= 0) & (position < length), weight) for position, weight in taps])
    images = _positions_along(x, 0)
    channels = _positions_along(x, 1)
    terms: list[Tensor] = []
    for corner in itertools.product(*taps_by_axis):
        positions, insides, weights = zip(*corner, strict=True)
        inside = functools.reduce(torch.logical_and, insides)
        indices = [torch.where(inside, position, 0).long() for position in positions]
        pixels = torch.ops.aten.index(x, [images, channels, *indices])
        terms.append(torch.where(inside, pixels, 0) * functools.reduce(torch.mul, weights))
    return functools.reduce(torch.add, terms)


def _taps(source: Tensor, length: Any, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """List the position and the weight of each pixel, along one axis, that contributes to a sample at `source`."""
    if mode != _CUBIC:  # The cubic mode pads each tap instead.
        source = _apply_padding(source, length, padding, align_corners)
    floor = source.floor()
    fraction = source - source.floor()
    if mode == _NEAREST:
        return [(source.round(), torch.ones_like(source))]
    if mode != _CUBIC:
        return [(floor, 1 - fraction), (floor + 1, fraction)]
    taps = []
    for offset in range(-1, 3):
        position = _apply_padding(floor + offset, length, padding, align_corners)
        weight = _cubic_weight((fraction - offset).abs()) + 0 * fraction  # The last term passes a NaN on.
        taps.append((position, weight))
    return taps


def _apply_padding(position: Tensor, length: Any, padding: int, align_corners: bool) -> Tensor:
    """Reflect or clamp `position` into the image, as the padding mode says. Zero padding leaves it as it is."""
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION:
        low = 0 if align_corners else -0.5
        span = _size_tensor(length - 1 if align_corners else length, position.dtype)
        distance = (position - low).abs()
        rest = distance - (distance / (2 * span)).trunc() * (2 * span)
        position = torch.where(span > 0, torch.minimum(rest, 2 * span - rest) + low, 0)
    return torch.where(position > 0, position, 0).clamp_max(length - 1)


def _cubic_weight(distance: Tensor, a: float = -0.75) -> Tensor:
    """Evaluate Keys' cubic convolution filter."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _size_tensor(size: Any, dtype: torch.dtype) -> Tensor:
    """Make a size a scalar tensor, so that a kernel tests it and tracing adds no shape guard."""
    return torch.scalar_tensor(size, dtype=dtype)


def _positions_along(x: Tensor, axis: int) -> Tensor:
    """Number the positions on one axis of `x`, in a shape that broadcasts over the axes after it."""
    return torch.arange(x.shape[axis]).reshape(x.shape[axis], *[1] * (x.dim() - 1 - axis))
