"""Resizing and grid sampling. Positions are rounded as eager rounds them, since that decides which pixel is read."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.resizing import (
    CubicFilter,
    LanczosFilter,
    LinearFilter,
    ResizeFilter,
    interpolate,
    resize_antialiased,
    resize_nearest,
    resizing_order,
)
from tensorglass.frontends.shared.sampling import sample_grid
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.sampling import GridSample, SamplingMode, SamplingPadding
from tensorglass.ir.sizes import Size, maximum, minimum
from tensorglass.ir.types import DType

# Eager has two kernels for nearest resizing, which round differently. It takes the channels-last one for that layout,
# and also for any 2-D output whose sides add up to no more than this.
SMALL_IMAGE = 128
# In the order of ATen's numbers for them.
_SAMPLING_MODES: tuple[SamplingMode, ...] = ("linear", "nearest", "cubic")
_SAMPLING_PADDINGS: tuple[SamplingPadding, ...] = ("zeros", "border", "reflection")


@dataclass(frozen=True, kw_only=True)
class _ResizedAxis:
    """One spatial axis, which goes from `length` pixels to `count`. `scale` is the user's scale factor, if any.

    Its methods compare sizes in the graph, so that a dynamic size needs no shape guard.
    """

    axis: int
    length: Size
    count: Size
    scale: float | None
    align_corners: bool

    def count_equals(self, g: Lowering, size: Size) -> Node:
        return g.apply(pw.EQUAL, g.scalar(self.count, DType.I64), g.scalar(size, DType.I64))

    def outputs(self, g: Lowering, dtype: DType) -> Node:
        """Number the output pixels from 0."""
        return g.cast(g.positions((self.count,), 0), dtype)

    def step(self, g: Lowering, dtype: DType) -> Node:
        """Compute the distance between two neighbouring outputs, in input pixels."""
        if self.align_corners:
            has_several = g.apply(pw.GREATER, g.scalar(self.count, DType.I64), 1)
            step = g.apply(pw.DIVIDE, g.scalar(self.length - 1, dtype), g.scalar(self.count - 1, dtype))
            return g.apply(pw.Where(), has_several, step, 0)
        if self.scale:
            return g.full((), 1 / self.scale, dtype)
        return g.apply(pw.DIVIDE, g.scalar(self.length, dtype), g.scalar(self.count, dtype))

    def sources(self, g: Lowering, dtype: DType) -> Node:
        """Compute where each output's centre falls in the input, where pixel n has its centre at n."""
        step = self.step(g, dtype)
        outputs = self.outputs(g, dtype)
        if self.align_corners:
            return g.apply(pw.MULTIPLY, step, outputs)
        # Eager's multiply and subtract are fused, so they are done in float64 and rounded once.
        centres = g.apply(pw.MULTIPLY, g.cast(step, DType.F64), g.cast(g.apply(pw.ADD, outputs, 0.5), DType.F64))
        return g.cast(g.apply(pw.SUBTRACT, centres, 0.5), dtype)


_Resizer = Callable[[Lowering, Node, Sequence[_ResizedAxis]], Node]


def _nearest(exact: bool, g: Lowering, x: Node, axes: Sequence[_ResizedAxis]) -> Node:
    """Lower the modes "nearest" and, if `exact`, "nearest-exact", picking the pixels that eager's kernel would."""
    uses_channels_last = _uses_channels_last_kernel(g, x)
    dtype = DType.F64 if x.dtype is DType.F64 else DType.F32
    sources = {}
    for resized in axes:
        generic = g.cast(_generic_nearest(g, resized, exact, dtype), DType.F32)
        channels_last = g.cast(_channels_last_nearest(g, resized, exact), DType.F32)
        sources[resized.axis] = g.cast(g.apply(pw.Where(), uses_channels_last, channels_last, generic), DType.I64)
    return resize_nearest(g, x, sources)


def _uses_channels_last_kernel(g: Lowering, x: Node) -> Node:
    """Compute, as a bool scalar, whether eager would resize `x` with its channels-last nearest kernel."""
    traced = g.fakes[0]
    if x.rank > 3 and statically_known_true(traced.stride(1) == 1) and statically_known_true(traced.shape[1] > 3):
        return g.full((), True, DType.BOOL)
    if x.rank == 4:
        return g.apply(pw.LESS_EQUAL, g.scalar(sum(g.result.shape[2:]), DType.I64), SMALL_IMAGE)
    return g.full((), False, DType.BOOL)


def _generic_nearest(g: Lowering, resized: _ResizedAxis, exact: bool, dtype: DType) -> Node:
    """Compute the source positions of eager's generic nearest kernel, before they are truncated."""
    if exact:
        sources = g.apply(pw.MAXIMUM, resized.sources(g, dtype), 0)
        return g.apply(pw.ADD, g.cast(sources, DType.F64), 0.5)
    return g.apply(pw.MULTIPLY, resized.step(g, dtype), resized.outputs(g, dtype))


def _channels_last_nearest(g: Lowering, resized: _ResizedAxis, exact: bool) -> Node:
    """Compute the source positions of eager's channels-last nearest kernel, before they are truncated."""
    step = resized.step(g, DType.F32)
    if exact:
        centres = g.apply(pw.ADD, resized.outputs(g, DType.F64), 0.5)
        return g.apply(pw.MULTIPLY, centres, g.cast(step, DType.F64))
    outputs = resized.outputs(g, DType.F32)
    sources = g.apply(pw.MULTIPLY, step, outputs)
    # It ignores the scale factor if the size is doubled or unchanged.
    halved = g.cast(g.apply(pw.FLOOR_DIVIDE, resized.outputs(g, DType.I64), 2), DType.F32)
    sources = g.apply(pw.Where(), resized.count_equals(g, 2 * resized.length), halved, sources)
    return g.apply(pw.Where(), resized.count_equals(g, resized.length), outputs, sources)


def _interpolated(resize_filter: ResizeFilter, g: Lowering, x: Node, axes: Sequence[_ResizedAxis]) -> Node:
    """Lower linear or cubic resizing without antialiasing, one axis at a time."""
    x = _float_operand(g, x)
    for resized in _in_order(axes):
        sources = resized.sources(g, x.dtype)
        unchanged = None
        if isinstance(resize_filter, LinearFilter):
            # Only eager's linear kernel clamps at zero, and ignores the scale factor if the size is unchanged.
            unchanged = resized.count_equals(g, resized.length)
            sources = g.apply(pw.Where(), unchanged, resized.outputs(g, x.dtype), g.apply(pw.MAXIMUM, sources, 0))
        # Eager floors in float32, whatever the type.
        floor = g.cast(g.apply(pw.ROUNDINGS["floor"], g.cast(sources, DType.F32)), DType.I64)
        floor = g.apply(pw.MINIMUM, floor, g.scalar(resized.length - 1, DType.I64))
        fraction = g.apply(pw.SUBTRACT, sources, g.cast(floor, x.dtype))
        fraction = g.apply(pw.MINIMUM, g.apply(pw.MAXIMUM, fraction, 0), 1)
        x = interpolate(g, x, resized.axis, resize_filter, floor, fraction, unchanged=unchanged)
    return x


def _antialiased(resize_filter: ResizeFilter, g: Lowering, x: Node, axes: Sequence[_ResizedAxis]) -> Node:
    """Lower antialiased resizing, one axis at a time."""
    x = _float_operand(g, x)
    for resized in _in_order(axes):
        if resized.count == resized.length:
            continue  # Eager skips such an axis.
        step = resized.step(g, x.dtype)
        stretch = g.apply(pw.MAXIMUM, step, 1)
        centres = g.apply(pw.MULTIPLY, step, g.apply(pw.ADD, resized.outputs(g, x.dtype), 0.5))
        taps = minimum(2 * resize_filter.radius * _stretch_bound(resized) + 1, resized.length)
        unchanged = resized.count_equals(g, resized.length)  # The same, for a dynamic size.
        x = resize_antialiased(
            g, x, resized.axis, resize_filter, centres, stretch, taps, exclude_outside=True, unchanged=unchanged
        )
    return x


def _in_order(axes: Sequence[_ResizedAxis]) -> list[_ResizedAxis]:
    return [axes[n] for n in resizing_order({n: (x.length, x.count) for n, x in enumerate(axes)})]


def _stretch_bound(resized: _ResizedAxis) -> Size:
    """Compute an integer that is no less than the factor by which antialiasing widens the filter."""
    if resized.scale and not resized.align_corners:
        return math.ceil(1 / resized.scale)
    return (resized.length - 1) // maximum(resized.count - 1, 1) + 1


def _float_operand(g: Lowering, x: Node) -> Node:
    if not x.dtype.is_float:
        raise Unsupported("there is no kernel for PyTorch's fixed-point resizing of integers")
    return g.cast(x, x.dtype.arithmetic)


def _resize(resizer: _Resizer, g: Lowering, x: Node, _output_size: Any, *settings: Any) -> Node:
    """Lower a default overload, whose `settings` are `align_corners`, if the mode has it, then a scale per axis."""
    spatial_rank = x.rank - 2
    align_corners = len(settings) > spatial_rank and settings[0]
    axes = [
        _ResizedAxis(
            axis=axis, length=x.shape[axis], count=g.result.shape[axis], scale=scale, align_corners=align_corners
        )
        for axis, scale in enumerate(settings[-spatial_rank:], 2)
    ]
    return resizer(g, x, axes)


def _resize_vec(resizer: _Resizer, g: Lowering, x: Node, output_size: Any, *settings: Any) -> Node:
    """Lower a `vec` overload, whose last setting is a list of all the scales, or None."""
    *align_corners, scales = settings
    scales = scales or [None] * (x.rank - 2)
    return _resize(resizer, g, x, output_size, *align_corners, *scales)


@lowers("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(g: Lowering, x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Node:
    name = _SAMPLING_MODES[mode]
    op = GridSample(name, _SAMPLING_PADDINGS[padding], align_corners, pads_taps=name == "cubic")
    return sample_grid(g, op, g.operand(x), g.operand(grid))


_RESIZERS: dict[str, _Resizer] = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": functools.partial(_nearest, False),
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": functools.partial(_nearest, True),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": functools.partial(_interpolated, LinearFilter()),
    "upsample_bicubic2d": functools.partial(_interpolated, CubicFilter(a=-0.75)),
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, LinearFilter()),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, CubicFilter(a=-0.5)),
    "_upsample_lanczos2d_aa": functools.partial(_antialiased, LanczosFilter()),
}

for _names, _resizer in _RESIZERS.items():
    for _name in _names.split():
        lowers(_name)(functools.partial(_resize, _resizer))
        lowers(f"{_name}.vec")(functools.partial(_resize_vec, _resizer))
