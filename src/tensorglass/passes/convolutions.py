"""Simplifies convolutions, by absorbing explicit padding and by turning the 1 by 1 ones into matmuls."""

from collections.abc import Sequence
from dataclasses import replace

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution, Window
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import identity, unflatten
from tensorglass.ir.operators import Concat, Full, MatMul, ViewOp
from tensorglass.ir.pointwise import Copy
from tensorglass.ir.sizes import maximum, product


def simplify_convolutions(graph: Graph) -> Graph:
    """Fold explicit zero padding into the convolution that reads it, and turn 1 by 1 convolutions into matmuls.

    `conv(pad(x, 1))` becomes `conv(x, padding=1)`. An ungrouped, unpadded 1 by 1 `conv(x, w, stride=2)` becomes
    `x[:, ::2, ::2] @ w`.
    """

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if not isinstance(node.op, Convolution):
            return None
        padded, w = inputs
        x, windows = without_padding(padded, list(node.op.windows), first_axis=1)
        spatial_axes = zip(windows, x.shape[1:], strict=False)
        is_matmul = w.shape[0] == 1 and all(
            window.taps == 1 and window.stays_within(extent) for window, extent in spatial_axes
        )
        if not is_matmul:
            return g.add(replace(node.op, windows=tuple(windows)), x, w)
        for axis, window in enumerate(windows, 1):
            x = g.slice(x, axis, -window.before, window.count, window.stride)
        return g.add(MatMul(node.op.precision), x, g.reshape(w, w.shape[-2:]))

    return rewrite(graph, rule)


def without_padding(x: Node, windows: list[Window], first_axis: int) -> tuple[Node, list[Window]]:
    """Strip the zeros that were concatenated to `x` along its spatial axes, and add them to the windows' padding.

    Those axes start at `first_axis`.
    """
    while isinstance(x.op, Concat) and 0 <= x.op.axis - first_axis < len(windows):
        axis = x.op.axis
        nonzero = [n for n, piece in enumerate(x.inputs) if not _is_zero(piece)]
        if len(nonzero) != 1:
            break
        leading_zeros = sum(piece.shape[axis] for piece in x.inputs[: nonzero[0]])
        window = windows[axis - first_axis]
        windows[axis - first_axis] = replace(window, before=window.before + leading_zeros)
        x = x.inputs[nonzero[0]]
    return x, windows


def as_patches(g: GraphBuilder, x: Node, windows: Sequence[Window]) -> Node:
    """View `x[batch, *space, channel]` as `[batch, *counts, taps * channel]`, which is an im2col.

    Any padding is written out first, in a copy that has the channels first if `x` has.
    """
    planes = g.move_axis(x, -1, 1)
    is_planar = not isinstance(planes.op, ViewOp)
    padded = planes if is_planar else x
    befores = []
    for axis, window in enumerate(windows, 2 if is_planar else 1):
        befores.append(maximum(window.before, 0))
        if not window.stays_within(padded.shape[axis]):
            padded = g.pad(padded, axis, befores[-1], maximum(window.end - padded.shape[axis], 0))
    if isinstance(padded.op, Concat):
        padded = g.add(Copy(), padded)

    k_shape = (*(window.taps for window in windows), x.shape[-1])
    shape = (x.shape[0], *(window.count for window in windows), product(k_shape))
    image, *pixel, k = identity(shape)
    *taps, channel = unflatten(k, k_shape)
    space = [window.position(y, tap) + pad for window, y, tap, pad in zip(windows, pixel, taps, befores, strict=True)]
    return g.view(padded, shape, (image, channel, *space) if is_planar else (image, *space, channel))


def _is_zero(node: Node) -> bool:
    return isinstance(node.op, Full) and node.op.value == 0
