"""Lowers ONNX's convolutions and pooling."""

from collections.abc import Callable, Sequence

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.convolution import convolve, convolve_transposed, grouped_weights, overlap_and_add
from tensorglass.frontends.shared.pooling import PoolSpan, pool, position_of_maximum
from tensorglass.frontends.shared.selection import advanced
from tensorglass.ir import pointwise as pw
from tensorglass.ir.convolution import Window
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.operators import Gather, Iota
from tensorglass.ir.sizes import Size, ceil_divide, maximum, minimum, product

Ints = list[int] | None


def _axis_settings(axes: int, strides: Ints, dilations: Ints, pads: Ints) -> list[tuple[int, int, int, int]]:
    """List each axis's stride, dilation, and padding before and after, with ONNX's defaults filled in."""
    pads = pads or [0] * 2 * axes
    rows = list(zip(strides or [1] * axes, dilations or [1] * axes, pads[:axes], pads[axes:], strict=True))
    if any(min(row[:2]) < 1 for row in rows):
        raise ValueError("strides and dilations must be positive")
    return rows


def sliding_windows(
    g: OnnxLowering,
    space: Shape,
    taps: Sequence[Size],
    auto_pad: str,
    ceil_mode: int,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
) -> tuple[tuple[Window, ...], list[Size]]:
    """Compute the sliding window along each axis of `space`, and the padding after each axis."""
    windows: list[Window] = []
    end_pads: list[Size] = []
    settings = _axis_settings(len(space), strides, dilations, pads if auto_pad == "NOTSET" else None)
    for extent, size, (stride, dilation, *padding) in zip(space, taps, settings, strict=True):
        span = (size - 1) * dilation + 1
        before: Size = padding[0]
        after: Size = padding[1]
        if auto_pad in ("NOTSET", "VALID"):
            round_up = stride - 1 if ceil_mode else 0
            count = (extent + before + after - span + round_up) // stride + 1
            if ceil_mode:  # The last window may not start in the padding.
                count = minimum(count, ceil_divide(extent + before, stride))
        else:
            count = ceil_divide(extent, stride)
            total = maximum((count - 1) * stride + span - extent, 0)
            before = (total + {"SAME_UPPER": 0, "SAME_LOWER": 1}[auto_pad]) // 2
            after = total - before
        g.require_valid(minimum(count, size) - 1, "the input is smaller than the window")
        windows.append(Window(count, size, stride, dilation, before))
        end_pads.append(after)
    return tuple(windows), end_pads


def _add_bias_channels_first(g: OnnxLowering, x: Node, bias: Node | None) -> Node:
    """Add the optional bias to channels-last `x`, and move the channels back to axis 1."""
    return g.move_axis(g.apply(pw.ADD, x, bias) if bias else x, -1, 1)


@lowers("Conv", widened=True)
def convolution(
    g: OnnxLowering,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Node:
    """Lower Conv to a channels-last convolution between two transposed views."""
    windows, _ = sliding_windows(g, x.shape[2:], w.shape[2:], auto_pad, 0, strides, dilations, pads)
    g.require_equal(x.shape[1], w.shape[1] * group)
    pixels = g.conform(g.move_axis(x, 1, -1), (w.shape[1] * group,))
    return _add_bias_channels_first(g, convolve(g, pixels, grouped_weights(g, w, group), windows), bias)


@lowers("ConvTranspose", widened=True)
def transposed_convolution(
    g: OnnxLowering,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Node:
    """Lower ConvTranspose, whose output size comes from `output_shape`, `auto_pad` or `pads`, in that order."""
    axes = x.rank - 2
    windows = []
    space = []
    for n, (stride, dilation, before, after) in enumerate(_axis_settings(axes, strides, dilations, pads)):
        count = x.shape[2 + n]
        taps = w.shape[2 + n]
        uncropped = (count - 1) * stride + (taps - 1) * dilation + 1 + (output_padding[n] if output_padding else 0)
        extent = uncropped - before - after
        start: Size = before
        if output_shape or auto_pad.startswith("SAME"):
            extent = output_shape[n - axes] if output_shape else count * stride
            round_up = 0 if auto_pad == "SAME_UPPER" else 1
            start = maximum(uncropped - extent + round_up, 0) // 2
        g.require_valid(extent - 1, "its padding leaves nothing")
        windows.append(Window(count, taps, stride, dilation, start))
        space.append(extent)
    pixels = g.conform(g.move_axis(x, 1, -1), w.shape[:1])
    return _add_bias_channels_first(g, convolve_transposed(g, pixels, w, group, tuple(space), tuple(windows)), bias)


@lowers("Col2Im", widened=True)
def col2im(
    g: OnnxLowering,
    x: Node,
    image: Node,
    block: Node,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Node:
    """Add up the columns of `x`, each a patch of the sizes `block`, into an image of the sizes `image`."""
    space = tuple(g.sizes(image))
    taps = g.sizes(block)
    windows, _ = sliding_windows(g, space, taps, "NOTSET", 0, strides, dilations, pads)
    patches = g.reshape(x, (x.shape[0], x.shape[1] // product(taps), *taps, *(window.count for window in windows)))
    order = (0, *range(2 + len(taps), patches.rank), *range(2, 2 + len(taps)), 1)
    return g.move_axis(overlap_and_add(g, g.permute(patches, order), space, windows), -1, 1)


def _spans(x: Node, windows: Sequence[Window]) -> tuple[Shape, list[PoolSpan]]:
    """Compute the shape of the pooled result, and where each result's window lies along each axis."""
    shape = (*x.shape[:2], *(window.count for window in windows))
    spans = []
    for window, at in zip(windows, identity(shape)[2:], strict=True):
        end = window.position(at, window.taps - 1) + 1
        spans.append(PoolSpan(taps=window.taps, step=window.dilation, start=window.position(at, 0), end=end))
    return shape, spans


@lowers("MaxPool", widened=True)
def max_pool(
    g: OnnxLowering,
    x: Node,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> list[Node]:
    """Lower MaxPool. Its second result is each maximum's flat position in `x`, column-major if `storage_order`."""
    space = x.shape[2:]
    windows, _ = sliding_windows(g, space, kernel_shape, auto_pad, ceil_mode, strides, dilations, pads)
    shape, spans = _spans(x, windows)
    best = pool(g, "max", x, shape, spans)
    if g.output_count == 1:
        return [best]
    offset = position_of_maximum(g, x, best, spans)
    if storage_order:
        by_columns = g.permute(g.reshape(g.positions((product(space),), 0), space[::-1]), range(len(space))[::-1])
        table = g.reshape(by_columns, (product(space),))
        _, index, lookups, indices = advanced(g, table, [offset])
        offset = g.add(Gather(index, lookups, wraps=False), table, *indices)
    image, channel, *_ = identity(shape)
    plane_start = g.add(Iota((image * x.shape[1] + channel) * product(space), shape))
    return [best, g.apply(pw.ADD, offset, plane_start)]


@lowers("AveragePool", widened=True)
def average_pool(
    g: OnnxLowering,
    x: Node,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Node:
    """Divide each window's sum by its number of taps, counting those in the padding only if `count_include_pad`."""
    windows, end_pads = sliding_windows(g, x.shape[2:], kernel_shape, auto_pad, ceil_mode, strides, dilations, pads)
    shape, spans = _spans(x, windows)
    counts = []
    for span, window, after, extent in zip(spans, windows, end_pads, x.shape[2:], strict=True):
        if count_include_pad and window.dilation != 1 and not g.non_negative(extent + after - window.end):
            raise Unsupported(
                "ONNX and ONNX Runtime disagree on the size of a dilated window that overhangs its padding"
            )
        low = -window.before if count_include_pad else 0
        high = extent + after if count_include_pad else extent
        first = ceil_divide(low - span.start, span.step)
        end = ceil_divide(high - span.start, span.step)
        counts.append(minimum(end, span.taps) - maximum(first, 0))
    totals = pool(g, "sum", x, shape, spans)
    divisors = g.cast(g.add(Iota(product(counts), shape)), x.dtype)
    return g.apply(pw.DIVIDE, totals, divisors)


def _lp_norm(g: OnnxLowering, x: Node, p: int, total: Callable[[Node], Node]) -> Node:
    """Compute the p-norm of `x`, where `total` sums the powers over the elements that belong together."""
    return g.apply(pw.POW, total(g.apply(pw.POW, g.apply(pw.ABSOLUTE, x), p)), 1 / p)


@lowers("LpPool", widened=True)
def lp_pool(
    g: OnnxLowering,
    x: Node,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Node:
    """Compute the p-norm of each window."""
    windows, _ = sliding_windows(g, x.shape[2:], kernel_shape, auto_pad, ceil_mode, strides, dilations, pads)
    shape, spans = _spans(x, windows)
    return _lp_norm(g, x, p, lambda powers: pool(g, "sum", powers, shape, spans))


@lowers("GlobalLpPool", widened=True)
def global_lp_pool(g: OnnxLowering, x: Node, *, p: int = 2) -> Node:
    return _lp_norm(g, x, p, lambda powers: g.reduce("sum", powers, range(2, x.rank)))


lowers("GlobalAveragePool", widened=True)(lambda g, x: g.mean(x, range(2, x.rank)))
lowers("GlobalMaxPool", widened=True)(lambda g, x: g.reduce("max", x, range(2, x.rank)))
