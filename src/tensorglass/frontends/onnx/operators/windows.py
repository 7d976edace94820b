"""Convolution and pooling."""

from collections.abc import Callable, Sequence

from tensorglass.frontends.onnx.lowering import Lowering, lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.convolution import convolve, convolve_transposed, grouped_weights, overlap_and_add
from tensorglass.frontends.shared.pooling import Span, pool, position_of_maximum
from tensorglass.frontends.shared.selection import advanced
from tensorglass.ir import pointwise as pw
from tensorglass.ir.convolution import Window
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.operators import Gather, Iota
from tensorglass.ir.sizes import Size, ceil_divide, maximum, minimum, product

Ints = list[int] | None


def _settings(axes: int, strides: Ints, dilations: Ints, pads: Ints) -> list[tuple[int, int, int, int]]:
    """For each axis: the stride, the dilation, and the padding before and after."""
    pads = pads or [0] * 2 * axes
    rows = list(zip(strides or [1] * axes, dilations or [1] * axes, pads[:axes], pads[axes:], strict=True))
    if any(min(row[:2]) < 1 for row in rows):
        raise ValueError("strides and dilations must be positive")
    return rows


def _slides(
    g: Lowering,
    space: Shape,
    taps: Sequence[Size],
    auto_pad: str,
    ceil_mode: int,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
) -> tuple[tuple[Window, ...], list[Size]]:
    """Also gives the padding after each axis."""
    slides: list[Window] = []
    afters: list[Size] = []
    settings = _settings(len(space), strides, dilations, pads if auto_pad == "NOTSET" else None)
    for extent, k, (stride, dilation, *padding) in zip(space, taps, settings, strict=True):
        span = (k - 1) * dilation + 1
        before: Size = padding[0]
        after: Size = padding[1]
        if auto_pad in ("NOTSET", "VALID"):
            count = (extent + before + after - span + (stride - 1) * bool(ceil_mode)) // stride + 1
            if ceil_mode:  # The last window may not start in the padding.
                count = minimum(count, ceil_divide(extent + before, stride))
        else:
            count = ceil_divide(extent, stride)
            total = maximum((count - 1) * stride + span - extent, 0)
            before = (total + {"SAME_UPPER": 0, "SAME_LOWER": 1}[auto_pad]) // 2
            after = total - before
        g.demand(minimum(count, k) - 1, "the input is smaller than the window")
        slides.append(Window(count, k, stride, dilation, before))
        afters.append(after)
    return tuple(slides), afters


def _with_bias(g: Lowering, x: Node, bias: Node | None) -> Node:
    return g.move_axis(g.apply(pw.ADD, x, bias) if bias else x, -1, 1)


@lowers("Conv", widened=True)
def convolution(
    g: Lowering,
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
    slides, _ = _slides(g, x.shape[2:], w.shape[2:], auto_pad, 0, strides, dilations, pads)
    g.require_equal(x.shape[1], w.shape[1] * group)
    pixels = g.conform(g.move_axis(x, 1, -1), (w.shape[1] * group,))
    return _with_bias(g, convolve(g, pixels, grouped_weights(g, w, group), slides), bias)


@lowers("ConvTranspose", widened=True)
def transposed(
    g: Lowering,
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
    axes, slides, space = x.rank - 2, [], []
    for n, (stride, dilation, before, after) in enumerate(_settings(axes, strides, dilations, pads)):
        count, taps = x.shape[2 + n], w.shape[2 + n]
        whole = (count - 1) * stride + (taps - 1) * dilation + 1 + (output_padding[n] if output_padding else 0)
        extent = whole - before - after
        start: Size = before
        if output_shape or auto_pad.startswith("SAME"):
            extent = output_shape[n - axes] if output_shape else count * stride
            start = maximum(whole - extent + (auto_pad != "SAME_UPPER"), 0) // 2
        g.demand(extent - 1, "its padding leaves nothing")
        slides.append(Window(count, taps, stride, dilation, start))
        space.append(extent)
    pixels = g.conform(g.move_axis(x, 1, -1), w.shape[:1])
    return _with_bias(g, convolve_transposed(g, pixels, w, group, tuple(space), tuple(slides)), bias)


@lowers("Col2Im", widened=True)
def fold(
    g: Lowering, x: Node, image: Node, block: Node, *, dilations: Ints = None, pads: Ints = None, strides: Ints = None
) -> Node:
    space, taps = tuple(g.sizes(image)), g.sizes(block)
    slides, _ = _slides(g, space, taps, "NOTSET", 0, strides, dilations, pads)
    patches = g.reshape(x, (x.shape[0], x.shape[1] // product(taps), *taps, *(slide.count for slide in slides)))
    order = (0, *range(2 + len(taps), patches.rank), *range(2, 2 + len(taps)), 1)
    return g.move_axis(overlap_and_add(g, g.permute(patches, order), space, slides), -1, 1)


def _spans(x: Node, slides: Sequence[Window]) -> tuple[Shape, list[Span]]:
    shape = (*x.shape[:2], *(slide.count for slide in slides))
    places = zip(slides, identity(shape)[2:], strict=True)
    return shape, [Span(s.taps, s.dilation, s.position(at, 0), s.position(at, s.taps - 1) + 1) for s, at in places]


@lowers("MaxPool", widened=True)
def max_pool(
    g: Lowering,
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
    space = x.shape[2:]
    shape, spans = _spans(x, _slides(g, space, kernel_shape, auto_pad, ceil_mode, strides, dilations, pads)[0])
    best = pool(g, "max", x, shape, spans)
    if g.outputs == 1:
        return [best]
    offset = position_of_maximum(g, x, best, spans)
    if storage_order:
        by_columns = g.permute(g.reshape(g.positions((product(space),), 0), space[::-1]), range(len(space))[::-1])
        _, index, lookups, indices = advanced(g, table := g.reshape(by_columns, (product(space),)), [offset])
        offset = g.add(Gather(index, lookups, wraps=False), table, *indices)
    image, channel, *_ = identity(shape)
    return [best, g.apply(pw.ADD, offset, g.add(Iota((image * x.shape[1] + channel) * product(space), shape)))]


@lowers("AveragePool", widened=True)
def average_pool(
    g: Lowering,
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
    slides, afters = _slides(g, x.shape[2:], kernel_shape, auto_pad, ceil_mode, strides, dilations, pads)
    (shape, spans), counts = _spans(x, slides), []
    for span, slide, after, extent in zip(spans, slides, afters, x.shape[2:], strict=True):
        if count_include_pad and slide.dilation != 1 and not g.holds(extent + after - slide.end):
            raise Unsupported(
                "ONNX and ONNX Runtime disagree on the size of a dilated window that overhangs its padding"
            )
        low, high = (-slide.before, extent + after) if count_include_pad else (0, extent)
        first, end = (ceil_divide(edge - span.start, span.step) for edge in (low, high))
        counts.append(minimum(end, span.taps) - maximum(first, 0))
    return g.apply(pw.DIVIDE, pool(g, "sum", x, shape, spans), g.cast(g.add(Iota(product(counts), shape)), x.dtype))


def _power_norm(g: Lowering, x: Node, p: int, total: Callable[[Node], Node]) -> Node:
    return g.apply(pw.POW, total(g.apply(pw.POW, g.apply(pw.ABSOLUTE, x), p)), 1 / p)


@lowers("LpPool", widened=True)
def power_pool(
    g: Lowering,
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
    shape, spans = _spans(x, _slides(g, x.shape[2:], kernel_shape, auto_pad, ceil_mode, strides, dilations, pads)[0])
    return _power_norm(g, x, p, lambda powers: pool(g, "sum", powers, shape, spans))


@lowers("GlobalLpPool", widened=True)
def global_power_pool(g: Lowering, x: Node, *, p: int = 2) -> Node:
    return _power_norm(g, x, p, lambda powers: g.reduce("sum", powers, range(2, x.rank)))


lowers("GlobalAveragePool", widened=True)(lambda g, x: g.mean(x, range(2, x.rank)))
lowers("GlobalMaxPool", widened=True)(lambda g, x: g.reduce("max", x, range(2, x.rank)))
