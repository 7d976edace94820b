"""Lowers the operators that read an image between its pixels: GridSample, RoiAlign and DeformConv.

The last two compute where their samples lie. `_weighted_taps` then reads the pixels around them.
"""

import functools
import math
from collections.abc import Callable, Sequence

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.operators.checks import choose, require_shape
from tensorglass.frontends.onnx.operators.windows import Ints, sliding_windows
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.convolution import convolve, grouped_weights
from tensorglass.frontends.shared.resizing import LinearFilter
from tensorglass.frontends.shared.sampling import sample_grid
from tensorglass.frontends.shared.windows import reduce_window
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.convolution import Window
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, identity, unflatten
from tensorglass.ir.operators import Gather, Iota, ReductionKind
from tensorglass.ir.sampling import GridSample, SamplingMode, SamplingPadding
from tensorglass.ir.sizes import Axis, Size, product, typical
from tensorglass.ir.types import DType

_MODES: dict[str, SamplingMode] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}
_PADDINGS: dict[str, SamplingPadding] = {"zeros": "zeros", "border": "border", "reflection": "reflection"}
# With fewer channels than this, a vector is better filled with neighbouring samples than with one sample's channels.
_MIN_VECTOR_CHANNELS = 8
# A position at which every tap of a linear filter is outside the image.
_OUTSIDE = -2
# Taps are unrolled, and their number grows exponentially with the axes.
_MAX_AXES = 3


def _weighted_taps(g: OnnxLowering, x: Node, images: Node, sources: Sequence[Node]) -> list[Node]:
    """Read the pixels around each sample of `x[image, channel, *space]`, and multiply each by its linear weight.

    `images` says which image a sample is from, and `sources` where it lies along each axis. They broadcast to the shape
    of the samples, and each result is `[*samples, channel]`. A pixel outside the image is zero.
    """
    _, channels, *space = x.shape
    samples = g.common_shape(images.shape, *(source.shape for source in sources))
    if 0 in (*samples, channels):
        return [g.full((*samples, channels), 0, x.dtype)]
    g.require_valid(product(space) - 1, "the image is empty")
    # All the taps form one table, so that they don't cost several kernels each.
    taps = 2 ** len(space)
    shape = (taps, *samples)
    offsets = unflatten(identity(shape)[0], (2,) * len(space))
    read, image_stride = _pixel_reader(g, x)
    rows = g.apply(pw.MULTIPLY, images, g.scalar(image_stride, DType.I64))
    insides = []
    weights = []
    for source, length, offset in zip(sources, space, offsets, strict=True):
        step = g.cast(g.add(Iota(offset, shape)), source.dtype)
        floor = g.apply(pw.ROUNDINGS["floor"], source)
        distance = g.apply(pw.SUBTRACT, g.apply(pw.SUBTRACT, source, floor), step)
        weights.append(LinearFilter().weight(g, g.apply(pw.ABSOLUTE, distance)))
        position = g.apply(pw.ADD, floor, step)
        insides.append(_is_between(g, position, 0, length - 1))
        pixel = g.cast(g.apply(pw.Where(), insides[-1], position, 0), DType.I64)
        rows = g.apply(pw.ADD, g.apply(pw.MULTIPLY, rows, g.scalar(length, DType.I64)), pixel)
    is_inside = g.add(pw.Copy(), _combine(g, pw.AND, insides))
    weight = g.add(pw.Copy(), g.cast(_combine(g, pw.MULTIPLY, weights), x.dtype))
    rows = g.add(pw.Copy(), rows)

    def of_tap(values: Node, tap: int) -> Node:
        return g.view(values, (*samples, 1), (tap, *identity(samples)))

    terms = []
    for tap in range(taps):
        # A weight of zero would not hide a NaN in the pixel that is read instead.
        pixels = g.apply(pw.Where(), of_tap(is_inside, tap), read(of_tap(rows, tap)), 0)
        terms.append(g.apply(pw.MULTIPLY, pixels, of_tap(weight, tap)))
    return terms


def _pixel_reader(g: OnnxLowering, x: Node) -> tuple[Callable[[Node], Node], Size]:
    """Make a function that reads all the channels of `x` at the pixels `[*samples, 1]`, as `[*samples, channel]`.

    Pixels are numbered row by row. The second result is the stride between images, in planes of pixels.
    """
    count, channels, *space = x.shape
    plane = product(space)
    by_pixel = typical(channels) >= _MIN_VECTOR_CHANNELS
    table = g.reshape(g.add(pw.Copy(), g.move_axis(x, 1, -1)) if by_pixel else x, (x.type.count,))

    def read(pixels: Node) -> Node:
        axis = pixels.rank - 1 if by_pixel else 0
        positions = g.move_axis(g.broadcast(pixels, (*pixels.shape[:-1], channels)), -1, axis)
        channel = identity(positions.shape)[axis]
        lookup = Axis("k", count * plane if by_pixel else x.type.count - (channels - 1) * plane)
        index = lookup.expr * channels + channel if by_pixel else lookup.expr + channel * plane
        return g.move_axis(g.add(Gather((index,), (lookup,), wraps=False), table, positions), axis, -1)

    return read, 1 if by_pixel else channels


def _combine(g: OnnxLowering, formula: pw.Formula, operands: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(g.apply, formula), operands)


def _is_between(g: OnnxLowering, x: Node, low: Size, high: Size) -> Node:
    is_above = g.apply(pw.GREATER_EQUAL, x, g.scalar(low, x.dtype))
    return g.apply(pw.AND, is_above, g.apply(pw.LESS_EQUAL, x, g.scalar(high, x.dtype)))


def _clamp(g: OnnxLowering, position: Node, length: Size) -> Node:
    """Move `position` to the nearest place in an axis of `length` pixels. NaN goes to the first."""
    not_before = g.apply(pw.Where(), g.apply(pw.GREATER, position, 0), position, 0)
    return g.apply(pw.MINIMUM, not_before, g.scalar(length - 1, position.dtype))


def _column(g: OnnxLowering, x: Node, n: Size) -> Node:
    return g.view(x, x.shape[:-1], (*identity(x.shape[:-1]), n))


@lowers("GridSample com.microsoft.GridSample", widened=True)
def grid_sample(
    g: OnnxLowering, x: Node, grid: Node, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Node:
    """Sample `x` at the coordinates in `grid`, which go from -1 to 1 and list the innermost axis first."""
    if not x.dtype.is_float:
        raise Unsupported(f"there is no kernel that samples {x.dtype}")
    if x.rank > 2 + _MAX_AXES:
        raise Unsupported(f"it samples along more than {_MAX_AXES} axes")
    require_shape(g, "grid", grid, (x.shape[0], *grid.shape[1 : x.rank - 1], x.rank - 2))
    if grid.rank != x.rank:
        raise ValueError("its grid and its image differ in rank")
    padding = choose("padding_mode", padding_mode, _PADDINGS)
    op = GridSample(choose("mode", mode, _MODES), padding, bool(align_corners), pads_taps=True)
    if 0 not in (*x.shape[:2], *grid.shape):
        g.require_valid(product(x.shape[2:]) - 1, "the image is empty")
    return sample_grid(g, op, x, grid)


@lowers("RoiAlign", widened=True)
def roi_align(
    g: OnnxLowering,
    x: Node,
    boxes: Node,
    images: Node,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
) -> Node:
    """Divide each box into bins, and pool a grid of bilinear samples in each bin.

    Without a `sampling_ratio`, a bin has a sample for about each pixel. The mode "max" takes the largest weighted tap,
    and not the largest sample, as ONNX's reference and ONNX Runtime both do.
    """
    default_mode = "half_pixel" if g.opset >= 16 else "output_half_pixel"
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0}
    shift = choose("coordinate_transformation_mode", coordinate_transformation_mode or default_mode, shifts)
    if x.rank != 4:
        raise ValueError(f"its image has {x.rank} axes, and should have 4")
    count = boxes.shape[0]
    require_shape(g, "rois", boxes, (count, 4))
    g.require_equal(images.type.count, count)
    corners = g.apply(pw.SUBTRACT, g.apply(pw.MULTIPLY, g.cast(boxes, x.dtype), spatial_scale), shift)
    sources = []
    used = []
    sample_counts = []
    # The samples are [box, row of bins, column of bins, row in the bin, column in the bin].
    for axis, bins in enumerate((output_height, output_width)):
        start, end = (g.reshape(_column(g, corners, n - axis), (count, 1, 1, 1, 1)) for n in (1, 3))
        extent = g.apply(pw.SUBTRACT, end, start)
        bin_size = g.apply(pw.DIVIDE, extent if shift else g.apply(pw.MAXIMUM, extent, 1), bins)
        samples, most = _samples_per_bin(g, bin_size, sampling_ratio)
        own_bin, own_sample = (
            g.cast(g.positions(replaced((1,) * 5, at, size), at), x.dtype)
            for at, size in ((1 + axis, bins), (3 + axis, most))
        )
        within = g.apply(pw.DIVIDE, g.apply(pw.MULTIPLY, g.apply(pw.ADD, own_sample, 0.5), bin_size), samples)
        source = g.apply(pw.ADD, g.apply(pw.ADD, start, g.apply(pw.MULTIPLY, own_bin, bin_size)), within)
        length = x.shape[2 + axis]
        used.append(g.apply(pw.LESS, own_sample, samples))
        is_near = g.apply(pw.AND, used[-1], _is_between(g, source, -1, length))
        sources.append(g.apply(pw.Where(), is_near, _clamp(g, source, length), _OUTSIDE))
        sample_counts.append(samples)
    terms = _weighted_taps(g, x, g.reshape(g.cast(images, DType.I64), (count, 1, 1, 1, 1)), sources)
    total_samples = g.reshape(
        g.broadcast(_combine(g, pw.MULTIPLY, sample_counts), (count, 1, 1, 1, 1)), (count, 1, 1, 1)
    )
    if choose("mode", mode, {"avg": True, "max": False}):
        totals = _pool_samples(g, "sum", _combine(g, pw.ADD, terms))
        return g.move_axis(g.apply(pw.DIVIDE, totals, g.apply(pw.MAXIMUM, total_samples, 1)), -1, 1)
    is_used = _combine(g, pw.AND, used)
    candidates = g.apply(pw.Where(), g.reshape(is_used, (*is_used.shape, 1)), _combine(g, pw.MAXIMUM, terms), -math.inf)
    largest = g.apply(pw.Where(), g.apply(pw.GREATER, total_samples, 0), _pool_samples(g, "max", candidates), 0)
    return g.move_axis(largest, -1, 1)


def _samples_per_bin(g: OnnxLowering, bin_size: Node, sampling_ratio: int) -> tuple[Node, Size]:
    """Count each box's samples along one axis of a bin, and give the most that any box has."""
    if sampling_ratio > 0:
        return g.full((), sampling_ratio, bin_size.dtype), sampling_ratio
    samples = g.apply(pw.ROUNDINGS["ceil"], g.apply(pw.Where(), g.apply(pw.GREATER, bin_size, 0), bin_size, 0))
    (most,) = g.sizes(g.cast(g.apply(pw.MAXIMUM, g.reduce("max", samples, [0]), 1), DType.I64))
    return samples, most


def _pool_samples(g: OnnxLowering, combine: ReductionKind, values: Node) -> Node:
    """Combine `values[box, row, column, row in the bin, column in the bin, channel]` within each bin."""

    def sample(shape: Shape, at: Index) -> Node:
        box, row, column, channel, *_ = identity(shape)
        return g.view(values, shape, (box, row, column, *at, channel))

    # The copy keeps the channels innermost in the kernel, whatever order the model wants next.
    return g.add(pw.Copy(), reduce_window(g, combine, (*values.shape[:3], values.shape[5]), values.shape[3:5], sample))


@lowers("DeformConv", widened=True)
def deformable_convolution(
    g: OnnxLowering,
    x: Node,
    w: Node,
    offsets: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Node:
    """Convolve with each tap moved by its own offset and scaled by `mask`: sample the patches, then multiply them."""
    count, channels, *space = x.shape
    if len(space) > _MAX_AXES:
        raise Unsupported(f"it samples along more than {_MAX_AXES} axes")
    windows, _ = sliding_windows(g, tuple(space), w.shape[2:], "NOTSET", 0, strides, dilations, pads)
    g.require_equal(channels, w.shape[1] * group)
    outputs = tuple(window.count for window in windows)
    taps = product(w.shape[2:])
    require_shape(g, "offset", offsets, (count, offset_group * taps * len(space), *outputs))
    require_shape(g, "mask", mask, (count, offset_group * taps, *outputs))
    samples = (count, *outputs, taps, offset_group)
    image, *output, tap, own_group = identity(samples)

    def by_sample(values: Node, per_sample: int, n: int) -> Node:
        table = g.reshape(values, (count, offset_group, taps, per_sample, *outputs))
        return g.view(table, samples, (image, own_group, tap, n, *output))

    sources = []
    for n, position in enumerate(map(Window.position, windows, output, unflatten(tap, w.shape[2:]))):
        sources.append(
            g.apply(pw.ADD, g.cast(g.add(Iota(position, samples)), x.dtype), by_sample(offsets, len(space), n))
        )
    groups_as_images = g.reshape(x, (count * offset_group, channels // offset_group, *space))
    images = g.add(Iota(image * offset_group + own_group, samples))
    patches = _combine(g, pw.ADD, _weighted_taps(g, groups_as_images, images, sources))
    if mask:
        patches = g.apply(pw.MULTIPLY, patches, g.reshape(by_sample(mask, 1, 0), (*samples, 1)))
    rows = g.reshape(patches, (count * product(outputs), taps, w.shape[1] * group))
    result = convolve(g, rows, grouped_weights(g, g.reshape(w, (*w.shape[:2], taps)), group), (Window(1, taps),))
    result = g.reshape(result, (count, *outputs, w.shape[0]))
    return g.move_axis(g.apply(pw.ADD, result, bias) if bias else result, -1, 1)
