"""Lowers ONNX's Resize, by translating its sizes, coordinate transforms and rounding modes for the shared lowering."""

import math

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.resizing import (
    CubicFilter,
    LinearFilter,
    ResizeFilter,
    interpolate,
    repeat_pixels,
    resize_antialiased,
    resize_nearest,
    resizing_order,
)
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.sizes import Size, maximum, minimum
from tensorglass.ir.types import DType

# How many times an axis grows: a constant, or a scalar that is computed at run time.
Scale = float | Node
# A position this close to a half is taken for a tie, since a scale is itself rounded.
_TIE = 1e-6
# For each nearest_mode: what is added to a position, and how the sum is rounded.
_NEAREST = {
    "round_prefer_floor": (-0.5 - _TIE, "ceil"),
    "round_prefer_ceil": (0.5 + _TIE, "floor"),
    "floor": (0, "floor"),
    "ceil": (0, "ceil"),
}
# The coordinate transforms and nearest modes with which a whole scale just repeats each pixel.
_REPEATING = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil")}


@lowers("Resize", widened=True)
def resize(
    g: OnnxLowering,
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Node:
    """Resize the chosen axes of `x`: all at once in the nearest mode, and otherwise one by one."""
    result_type = x.dtype
    if mode != "nearest" and not x.dtype.is_float:
        if x.dtype.size > 4:
            raise Unsupported(f"no float holds every {x.dtype} that it would interpolate")
        x = g.cast(x, DType.F32 if x.dtype.size < 4 else DType.F64)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if crops and roi is None:
        raise ValueError("it crops, and has no roi")
    chosen = g.axes(axes or range(x.rank), x.rank)
    targets = _output_sizes(g, [x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    if any(count == 0 for count, _ in targets):
        counts = {axis: count for axis, (count, _) in zip(chosen, targets, strict=True)}
        return g.full(tuple(counts.get(axis, extent) for axis, extent in enumerate(x.shape)), 0, result_type)
    # ONNX Runtime and PyTorch floor a position in float32, and that decides the pixel where it is nearly an integer.
    dtype = DType.F32 if mode == "nearest" and nearest_mode in ("floor", "ceil") else DType.F64
    nearest_pixels = {}
    beyond_edges = []
    target_of = dict(zip(chosen, targets, strict=True))
    for axis in resizing_order({axis: (x.shape[axis], count) for axis, (count, _) in target_of.items()}):
        count, scale = target_of[axis]
        length = x.shape[axis]
        region = _region(g, roi, chosen.index(axis), dtype) if crops and roi else None
        if count == length and scale in (1, None) and region is None:
            continue
        g.require_valid(minimum(count, length) - 1, "a dimension is empty")
        if mode == "nearest" and (coordinate_transformation_mode, nearest_mode) in _REPEATING:
            factor = count // length
            if isinstance(factor, int) and count == factor * length and scale in (factor, None):
                x = repeat_pixels(g, x, axis, factor)
                continue
        if crops:
            sources, is_beyond = _cropped_positions(g, region, length, count, dtype)
            beyond_edges.append(g.reshape(is_beyond, (count, *[1] * (x.rank - 1 - axis))))
        else:
            sources = _source_positions(g, coordinate_transformation_mode, length, count, scale, dtype)
        if mode == "nearest":
            shift, rounding = _NEAREST[nearest_mode]
            rounded = g.apply(pw.ROUNDINGS[rounding], g.apply(pw.ADD, sources, shift))
            nearest_pixels[axis] = g.cast(rounded, DType.I64)
            continue
        stretch = 1.0
        if antialias:
            (scale,) = g.floats(scale) if isinstance(scale, Node) else [scale]
            stretch = 1 / min(scale or g.specialize(count) / g.specialize(length), 1)
        resize_filter = {"linear": LinearFilter(), "cubic": CubicFilter(cubic_coeff_a)}[mode]
        x = _filter_axis(g, x, axis, resize_filter, sources, stretch, bool(exclude_outside))
    x = resize_nearest(g, x, nearest_pixels)
    for is_beyond in beyond_edges:
        x = g.apply(pw.Where(), is_beyond, extrapolation_value, x)
    if x.dtype is result_type:
        return x
    low, high = result_type.limits
    return g.cast(g.apply(pw.MINIMUM, g.apply(pw.MAXIMUM, g.apply(pw.ROUNDINGS["rint"], x), low), high), result_type)


def _region(g: OnnxLowering, roi: Node, n: int, dtype: DType) -> tuple[Node, Node] | None:
    """Find where the crop starts and ends along the `n`th resized axis, or give None if it evidently takes it all."""
    start, end = (g.view(roi, (), (at,)) for at in (n, n + roi.shape[0] // 2))
    is_whole = (g.constant_value(start), g.constant_value(end)) == (0, 1)
    return None if is_whole else (g.cast(start, dtype), g.cast(end, dtype))


def _cropped_positions(
    g: OnnxLowering, region: tuple[Node, Node] | None, length: Size, count: Size, dtype: DType
) -> tuple[Node, Node]:
    """Spread `count` outputs from corner to corner of `region`, and tell which of them lie beyond the image."""
    start, end = region or (g.full((), 0, dtype), g.full((), 1, dtype))
    last = g.scalar(length - 1, dtype)
    steps = g.scalar(count - 1, dtype)
    extent = g.apply(pw.MULTIPLY, g.apply(pw.SUBTRACT, end, start), last)
    spread = g.apply(pw.DIVIDE, g.apply(pw.MULTIPLY, g.cast(g.positions((count,), 0), dtype), extent), steps)
    offsets = g.apply(pw.Where(), g.apply(pw.GREATER, steps, 0), spread, g.apply(pw.MULTIPLY, extent, 0.5))
    sources = g.apply(pw.ADD, offsets, g.apply(pw.MULTIPLY, start, last))
    return sources, g.apply(pw.OR, g.apply(pw.LESS, sources, 0), g.apply(pw.GREATER, sources, last))


def _filter_axis(
    g: OnnxLowering,
    x: Node,
    axis: int,
    resize_filter: ResizeFilter,
    sources: Node,
    stretch: float,
    exclude_outside: bool,
) -> Node:
    """Sample one axis of `x` at `sources`, with the filter widened `stretch` times."""
    if stretch == 1:
        floor = g.cast(g.apply(pw.ROUNDINGS["floor"], sources), DType.I64)
        fraction = g.apply(pw.SUBTRACT, sources, g.cast(floor, sources.dtype))
        return interpolate(g, x, axis, resize_filter, floor, fraction, exclude_outside=exclude_outside)
    centres = g.apply(pw.ADD, sources, 0.5)
    taps = 2 * math.ceil(resize_filter.radius * stretch)
    factor = g.full((), stretch, sources.dtype)
    return resize_antialiased(g, x, axis, resize_filter, centres, factor, taps, exclude_outside=exclude_outside)


def _output_sizes(
    g: OnnxLowering, lengths: list[Size], scales: Node | None, sizes: Node | None, policy: str
) -> list[tuple[Size, Scale | None]]:
    """Compute each axis's new size, with its scale, or with None if the scale is just the ratio of the sizes."""
    if sizes is None or sizes.type.count == 0:
        if scales is None:
            raise ValueError("it has neither scales nor sizes")
        return [(_scaled_length(g, *pair), pair[1]) for pair in zip(lengths, _scales(g, scales), strict=True)]
    if policy == "stretch":
        return [(size, None) for size in g.sizes(sizes)]
    ratios = [size / g.specialize(length) for size, length in zip(g.integers(sizes), lengths, strict=True)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(g.specialize(length) * scale + 0.5), scale) for length in lengths]


def _scales(g: OnnxLowering, scales: Node) -> list[Scale]:
    """Evaluate the scales. One that is computed stays a node, unless all are: then none is known to be 1."""
    known = g.constant_elements(scales)
    if g.depends_on_input(scales) and not any(known):
        return [*g.floats(scales)]
    return [g.view(scales, (), (n,)) if scale is None else float(scale) for n, scale in enumerate(known)]


def _scaled_length(g: OnnxLowering, length: Size, scale: Scale) -> Size:
    """Multiply `length` by `scale` in float32, and round down."""
    if not isinstance(scale, Node) and scale.is_integer():
        return length * int(scale)
    (count,) = g.sizes(g.apply(pw.MULTIPLY, g.scalar(length, DType.F32), scale))
    return count


def _source_positions(g: OnnxLowering, mode: str, length: Size, count: Size, scale: Scale | None, dtype: DType) -> Node:
    """Compute where each of `count` outputs falls among `length` inputs, by the coordinate transform named `mode`."""
    outputs = g.cast(g.positions((count,), 0), dtype)
    old_size = g.scalar(length, dtype)
    new_size = g.scalar(count, dtype)
    if isinstance(scale, Node):
        factor = g.cast(scale, dtype)
    else:
        factor = g.full((), scale, dtype) if scale else g.apply(pw.DIVIDE, new_size, old_size)
    if mode == "asymmetric":
        return g.apply(pw.DIVIDE, outputs, factor)
    if mode == "align_corners":
        steps = g.scalar(maximum(count - 1, 1), dtype)
        return g.apply(pw.DIVIDE, g.apply(pw.MULTIPLY, outputs, g.scalar(length - 1, dtype)), steps)
    centres = g.apply(pw.DIVIDE, g.apply(pw.ADD, outputs, 0.5), factor)
    sources = g.apply(pw.SUBTRACT, centres, 0.5)
    uncovered = g.apply(pw.SUBTRACT, old_size, g.apply(pw.DIVIDE, new_size, factor))
    return {
        "half_pixel": sources,
        "tf_half_pixel_for_nn": centres,
        "pytorch_half_pixel": g.apply(pw.Where(), g.apply(pw.GREATER, new_size, 1), sources, 0),
        "half_pixel_symmetric": g.apply(pw.ADD, sources, g.apply(pw.MULTIPLY, uncovered, 0.5)),
    }[mode]
