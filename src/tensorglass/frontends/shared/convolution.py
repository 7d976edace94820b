"""Convolutions of any rank and type, plain and transposed, with the channels last."""

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.frontends.shared.matrices import multiply_matrices
from tensorglass.frontends.shared.windows import over_window, read_padded
from tensorglass.ir.convolution import Convolution, Window
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, identity
from tensorglass.ir.sizes import Size, ceil_divide, product
from tensorglass.ir.types import DType


def convolve(g: SizedBuilder, x: Node, w: Node, slides: tuple[Window, ...]) -> Node:
    """As `Convolution`, for any type."""
    if x.dtype is DType.F32 and 0 not in (*x.shape, *w.shape):
        return g.add(Convolution(slides), x, w)
    (groups, *taps, depth, columns), pixels = w.shape, (x.shape[0], *(slide.count for slide in slides))
    shape = (groups, *pixels, *taps, depth)
    group, image, *within, channel = identity(shape)
    places = map(Window.position, slides, within, within[len(slides) :])
    patches = read_padded(g, x, shape, (image, *places, group * depth + channel), 0)
    rows = g.reshape(patches, (groups, product(pixels), product(taps) * depth))
    result = multiply_matrices(g, rows, g.reshape(w, (groups, rows.shape[-1], columns)))
    return g.reshape(g.move_axis(result, 0, 1), (*pixels, groups * columns))


def overlap_and_add(g: SizedBuilder, patches: Node, space: Shape, slides: tuple[Window, ...]) -> Node:
    """From `patches[batch, *counts, *taps, channel]`, sum at each place of `space` the taps that `slides` put there."""
    # Without dilation only every stride-th tap can land on a place, and which they are is known.
    window = tuple(ceil_divide(s.taps, s.stride) if s.dilation == 1 else s.taps for s in slides)

    def tap(shape: Shape, at: Index) -> Node:
        image, *places, channel = identity(shape)[: len(space) + 2]
        taps, origins, misses = [], [], []
        for slide, place, n in zip(slides, places, at, strict=True):
            taps.append((place + slide.before) % slide.stride + n * slide.stride if slide.dilation == 1 else n)
            moved = place + slide.before - taps[-1] * slide.dilation
            origins.append(moved // slide.stride)
            misses.append(-(moved % slide.stride))
        return read_padded(g, patches, shape, (image, *origins, *taps, channel), 0, *misses)

    return over_window(g, "sum", (patches.shape[0], *space, patches.shape[-1]), window, tap)


def convolve_transposed(
    g: SizedBuilder, x: Node, w: Node, groups: Size, space: Shape, slides: tuple[Window, ...]
) -> Node:
    """Multiply each pixel by every tap at once, then add up what lands on each place. No zero is multiplied."""
    depth, columns, taps = w.shape[0] // groups, w.shape[1], w.shape[2:]
    matrices = g.reshape(g.move_axis(w, 1, -1), (groups, *[1] * len(taps), depth, product(taps) * columns))
    products = convolve(g, x, matrices, tuple(Window(slide.count, 1) for slide in slides))
    patches = g.move_axis(g.reshape(products, (*x.shape[:-1], groups, *taps, columns)), x.rank - 1, -2)
    return overlap_and_add(g, g.reshape(patches, (*x.shape[:-1], *taps, groups * columns)), space, slides)


def grouped_weights(g: SizedBuilder, w: Node, groups: Size) -> Node:
    """From `[out, in, *taps]` to what `Convolution` takes."""
    return g.permute(g.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:])), (0, *range(3, w.rank + 1), 2, 1))
