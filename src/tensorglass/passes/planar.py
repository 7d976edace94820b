"""Chooses the convolutions that run with their channels first, and builds them.

The channels-last kernels hold output channels in their lanes, so a group with few of those leaves most lanes idle. The
planar kernel holds neighbouring pixels there, and spares a channels-first tensor two transposes as well.
"""

from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.convolution import Convolution, PlanarConvolution
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.sizes import product, typical
from tensorglass.ir.winograd import FILTER_SIZE
from tensorglass.passes.convolutions import without_padding
from tensorglass.passes.winograd import allows_winograd

# Output channels up to this many fill at most half of the widest vector, which costs more than two transposes do.
MAX_NARROW_CHANNELS = 8
# Up to this many input channels in a group, the rows that one task reads stay in L2.
MAX_CHANNELS = 128
# The kernel copies those rows, split by phase. These bound the shuffles for that, and the elements for one vector.
MAX_STRIDE = 4
MAX_WINDOW_ELEMENTS = 1 << 13
# A smaller image doesn't fill the kernel's tile.
MIN_PIXELS = 32


def feeding_convolutions(graph: Graph) -> set[Node]:
    """Find the nodes whose values reach a convolution."""
    return set(graph.needed_by([node.inputs[0] for node in graph.nodes if isinstance(node.op, Convolution)]))


def prefers_planar(op: Convolution, x: Node, w: Node, *, is_planar: bool, is_last: bool) -> bool:
    """Tell whether a convolution is faster with its channels first.

    Args:
        is_planar: Whether `x` has its channels first in memory.
        is_last: Whether no convolution follows, which would want the result with its channels last.
    """
    if not _fits_planar_kernel(op, w):
        return False
    groups, *taps, in_channels, out_channels = map(typical, w.shape)
    is_depthwise = in_channels == 1 and groups > 1
    if not is_planar and x.shape[-1] != 1:
        channels_in_lanes = groups * out_channels if is_depthwise else out_channels
        return channels_in_lanes <= MAX_NARROW_CHANNELS and product(taps) != 1
    if out_channels <= MAX_NARROW_CHANNELS:
        return True
    return (is_last or groups > 1) and not _may_use_winograd(op, w)


def _may_use_winograd(op: Convolution, w: Node) -> bool:
    """Tell whether a convolution has a filter for which Winograd's method is faster than any direct kernel."""
    taps = [typical(window.taps) for window in op.windows if window.taps != 1]
    is_line = len(taps) == 1 and taps[0] >= FILTER_SIZE
    has_stride = any(window.stride != 1 for window in op.windows)
    return allows_winograd(op, w) and not has_stride and (is_line or taps == [FILTER_SIZE] * 2)


def _fits_planar_kernel(op: Convolution, w: Node) -> bool:
    """Tell whether the planar kernel takes a convolution, and would spend at least half of its lanes on results."""
    steps = [step for window in op.windows for step in (window.stride, window.dilation)]
    if not op.windows or op.precision != "float32" or not all(isinstance(size, int) for size in (*w.shape, *steps)):
        return False
    in_channels = typical(w.shape[-2])
    pixels = product(window.count for window in op.windows)
    last = op.windows[-1]
    return (
        in_channels <= MAX_CHANNELS
        and all(typical(window.stride) <= MAX_STRIDE for window in op.windows)
        and in_channels * typical(product(x.stride * (x.halo + 1) for x in op.windows)) <= MAX_WINDOW_ELEMENTS
        and (not isinstance(pixels, int) or (pixels >= MIN_PIXELS and typical(last.count - last.halo) >= 0))
    )


def convolve_planes(g: GraphBuilder, op: Convolution, x: Node, w: Node) -> Node:
    """Compute a channels-last convolution as a `PlanarConvolution` between two transposes."""
    planes, windows = without_padding(g.move_axis(x, -1, 1), list(op.windows), first_axis=2)
    return g.move_axis(g.add(PlanarConvolution(tuple(windows)), planes, w), 1, -1)
