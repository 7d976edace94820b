"""Lowers channels-last convolutions of any rank and type, plain and transposed."""

import itertools
import math

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.frontends.shared.matrices import multiply_matrices
from tensorglass.frontends.shared.windows import read_padded, reduce_window
from tensorglass.ir.convolution import Convolution, Window
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, flatten, identity
from tensorglass.ir.sizes import Size, at_least, ceil_divide, product, typical
from tensorglass.ir.types import DType

# A transposed convolution has a kernel for each phase only up to this many of them.
MAX_SEPARATE_PHASES = 8
# With more input channels, the matmul takes much longer than col2im, and packing each phase's taps as well would hold
# large weights twice.
MAX_PHASE_CHANNELS = 64


def convolve(g: SizedBuilder, x: Node, w: Node, windows: tuple[Window, ...], direct: bool = False) -> Node:
    """Convolve channels-last `x` with `w[groups, *taps, in, out]`. If `direct`, Winograd's method is ruled out.

    Floats become a `Convolution` node. Other types, and empty tensors, go through im2col and a matmul.
    """
    if x.dtype in (DType.F32, DType.F64) and 0 not in (*x.shape, *w.shape):
        return g.add(Convolution(windows, direct=direct), x, w)
    groups, *taps, in_channels, out_channels = w.shape
    pixels = (x.shape[0], *(window.count for window in windows))
    shape = (groups, *pixels, *taps, in_channels)
    group, image, *outputs_and_taps, channel = identity(shape)
    positions = map(Window.position, windows, outputs_and_taps, outputs_and_taps[len(windows) :])
    patches = read_padded(g, x, shape, (image, *positions, group * in_channels + channel), 0)
    rows = g.reshape(patches, (groups, product(pixels), product(taps) * in_channels))
    result = multiply_matrices(g, rows, g.reshape(w, (groups, rows.shape[-1], out_channels)))
    return g.reshape(g.move_axis(result, 0, 1), (*pixels, groups * out_channels))


def overlap_and_add(g: SizedBuilder, patches: Node, space: Shape, windows: tuple[Window, ...]) -> Node:
    """Add up overlapping `patches[batch, *counts, *taps, channel]` into an image of the sizes `space` (col2im)."""
    # Without dilation only every stride-th tap can land on a pixel, and which they are is known.
    candidates = tuple(ceil_divide(w.taps, w.stride) if w.dilation == 1 else w.taps for w in windows)

    def contribution(shape: Shape, at: Index) -> Node:
        """Read the candidate tap `at` of each pixel, or zero if no patch puts that tap there."""
        image, *positions, channel = identity(shape)[: len(space) + 2]
        taps = []
        patch_index = []
        misalignments = []  # Negative where the tap falls between two strides.
        for window, position, n in zip(windows, positions, at, strict=True):
            padded = position + window.before
            tap = padded % window.stride + n * window.stride if window.dilation == 1 else n
            patch_start = padded - tap * window.dilation
            taps.append(tap)
            patch_index.append(patch_start // window.stride)
            misalignments.append(-(patch_start % window.stride))
        return read_padded(g, patches, shape, (image, *patch_index, *taps, channel), 0, *misalignments)

    return reduce_window(g, "sum", (patches.shape[0], *space, patches.shape[-1]), candidates, contribution)


def convolve_transposed(
    g: SizedBuilder, x: Node, w: Node, groups: Size, space: Shape, windows: tuple[Window, ...]
) -> Node:
    """Lower a transposed convolution of channels-last `x` with `w[in, out, *taps]`, multiplying no inserted zero.

    An output's phase is its position modulo the stride, and each phase is a plain convolution with some of the taps.
    Where that doesn't serve, it is a matmul of each pixel by every tap at once, and then col2im.
    """
    in_channels = w.shape[0] // groups
    if 0 not in (*x.shape, *w.shape, *space):
        if all(map(_has_even_phases, windows)):
            return _convolve_by_phases(g, x, w, groups, space, windows)
        if _suits_separate_phases(in_channels, windows):
            return _convolve_each_phase(g, x, w, groups, space, windows)
    out_channels = w.shape[1]
    taps = w.shape[2:]
    pixels = x.shape[:-1]
    matrices = g.reshape(g.move_axis(w, 1, -1), (groups, *[1] * len(taps), in_channels, product(taps) * out_channels))
    by_group = convolve(g, x, matrices, tuple(Window(window.count, 1) for window in windows))
    patches = g.move_axis(g.reshape(by_group, (*pixels, groups, *taps, out_channels)), x.rank - 1, -2)
    return overlap_and_add(g, g.reshape(patches, (*pixels, *taps, groups * out_channels)), space, windows)


def _has_even_phases(window: Window) -> bool:
    """Tell whether equally many taps of a transposed convolution land on each output, away from the edges."""
    return window.dilation == 1 and window.taps % window.stride == 0 and at_least(window.before, 0)


def _convolve_by_phases(
    g: SizedBuilder, x: Node, w: Node, groups: Size, space: Shape, windows: tuple[Window, ...]
) -> Node:
    """Lower a transposed convolution to a plain one and a pixel shuffle, which is known as a sub-pixel convolution.

    Each phase takes every stride-th tap, in reverse, and all the phases are channels of one convolution.
    """
    rank = len(windows)
    in_channels = w.shape[0] // groups
    out_channels = w.shape[1]
    strides = tuple(window.stride for window in windows)
    plain = []
    for window, extent in zip(windows, space, strict=True):
        taps = window.taps // window.stride
        count = ceil_divide(window.before % window.stride + extent, window.stride)
        plain.append(Window(count, taps, before=taps - 1 - window.before // window.stride))

    shape = (groups, *(window.taps for window in plain), in_channels, *strides, out_channels)
    group, *index, out_channel = identity(shape)
    by_axis = zip(windows, index[:rank], index[rank + 1 :], strict=True)
    taps_read = (window.taps - (tap + 1) * window.stride + phase for window, tap, phase in by_axis)
    filters = g.view(w, shape, (group * in_channels + index[rank], out_channel, *taps_read))
    by_phase = convolve(g, x, g.reshape(filters, (*shape[: rank + 2], product(strides) * out_channels)), tuple(plain))

    shape = (x.shape[0], *space, groups, out_channels)
    image, *outputs, group, out_channel = identity(shape)
    positions = [at + window.before % window.stride for at, window in zip(outputs, windows, strict=True)]
    pixel = [at // stride for at, stride in zip(positions, strides, strict=True)]
    phases = [at % stride for at, stride in zip(positions, strides, strict=True)]
    channel = flatten((group, *phases, out_channel), (groups, *strides, out_channels))
    return g.reshape(g.view(by_phase, shape, (image, *pixel, channel)), (*shape[:-2], groups * out_channels))


def _suits_separate_phases(in_channels: Size, windows: tuple[Window, ...]) -> bool:
    """Tell whether a transposed convolution is best made of a convolution for each of its phases."""
    if not all(isinstance(size, int) for x in windows for size in (x.taps, x.stride, x.dilation, x.before)):
        return False
    phases = typical(product(window.stride for window in windows))
    return phases == 1 or (phases <= MAX_SEPARATE_PHASES and typical(in_channels) <= MAX_PHASE_CHANNELS)


def _convolve_each_phase(
    g: SizedBuilder, x: Node, w: Node, groups: Size, space: Shape, windows: tuple[Window, ...]
) -> Node:
    """Lower a transposed convolution whose phases differ in their taps to one convolution for each, interleaved."""
    strides = [typical(window.stride) for window in windows]
    counts = list(map(ceil_divide, space, strides))
    channels = groups * w.shape[1]
    by_group = g.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:]))
    all_filters = g.permute(by_group, (0, *range(3, by_group.rank), 1, 2))

    def convolve_phase(phase: tuple[int, ...]) -> Node:
        filters = all_filters
        plain = []
        for axis, (window, count, own_phase) in enumerate(zip(windows, counts, phase, strict=True), 1):
            stride, dilation, before = map(typical, (window.stride, window.dilation, window.before))
            taps = [tap for tap in range(typical(window.taps)) if (tap * dilation - before) % stride == own_phase]
            if not taps:
                return g.full((x.shape[0], *counts, channels), 0, x.dtype)
            common = math.gcd(stride, dilation)
            filters = g.slice(filters, axis, taps[-1], len(taps), -stride // common)
            padding = (taps[-1] * dilation - before) // stride
            plain.append(Window(count, len(taps), dilation=dilation // common, before=padding))
        # Winograd's method would suit only some phases, and give those another layout than the rest.
        return convolve(g, x, filters, tuple(plain), direct=product(strides) != 1)

    by_phase = g.concat([convolve_phase(phase) for phase in itertools.product(*map(range, strides))], -1)
    shape = (x.shape[0], *space, channels)
    image, *outputs, channel = identity(shape)
    pixel = [at // stride for at, stride in zip(outputs, strides, strict=True)]
    phases = [at % stride for at, stride in zip(outputs, strides, strict=True)]
    return g.view(by_phase, shape, (image, *pixel, flatten((*phases, channel), (*strides, channels))))


def grouped_weights(g: SizedBuilder, w: Node, groups: Size) -> Node:
    """View `w[out, in, *taps]` as the `[groups, *taps, in, out]` that `Convolution` takes."""
    by_group = g.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:]))
    return g.permute(by_group, (0, *range(3, w.rank + 1), 2, 1))
