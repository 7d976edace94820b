"""Resizing, one axis at a time."""

import functools
import math
from collections.abc import Callable

import numpy as np

from tensorglass.frontends.onnx.lowering import Lowering, lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.selection import advanced
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Gather, Iota
from tensorglass.ir.sizes import Size, maximum, minimum
from tensorglass.ir.types import DType


@lowers("Resize", widened=True)
def resize(
    g: Lowering,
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
    if coordinate_transformation_mode == "tf_crop_and_resize" or (mode != "nearest" and not x.dtype.is_float):
        raise Unsupported("there is no kernel that crops, or that interpolates integers")
    chosen = g.axes(axes or range(x.rank), x.rank)
    targets = _targets(g, [x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    for axis, (count, scale) in reversed(list(zip(chosen, targets, strict=True))):
        length = x.shape[axis]
        if count == length and scale in (1, None):
            continue
        g.demand(minimum(count, length) - 1, "a dimension is empty")
        # ONNX Runtime and PyTorch floor a position in float32, and that decides the pixel where it is nearly whole.
        dtype = DType.F32 if mode == "nearest" and nearest_mode in ("floor", "ceil") else DType.F64
        source = _source(g, coordinate_transformation_mode, length, count, scale, dtype)
        if mode == "nearest":
            shift, rounding = _NEAREST[nearest_mode]
            x = _pick(g, x, axis, g.apply(pw.ROUNDINGS[rounding], g.apply(pw.ADD, source, shift)))
        else:
            narrowing = min(scale or g.integer(count) / g.integer(length), 1) if antialias else 1
            shape = _triangle if mode == "linear" else functools.partial(_cubic, a=cubic_coeff_a)
            x = _interpolate(
                g, x, axis, source, {"linear": 1, "cubic": 2}[mode], shape, narrowing, bool(exclude_outside)
            )
    return x


# A position this close to a half is taken for one, since a scale is itself rounded.
_TIE = 1e-6
_NEAREST = {
    "round_prefer_floor": (-0.5 - _TIE, "ceil"),
    "round_prefer_ceil": (0.5 + _TIE, "floor"),
    "floor": (0, "floor"),
    "ceil": (0, "ceil"),
}


def _targets(
    g: Lowering, lengths: list[Size], scales: Node | None, sizes: Node | None, policy: str
) -> list[tuple[Size, float | None]]:
    """Each axis's new size, and its scale unless that is just the ratio of the sizes."""
    if sizes is None or sizes.type.count == 0:
        if scales is None:
            raise ValueError("it has neither scales nor sizes")
        pairs = zip(lengths, g.floats(scales), strict=True)
        return [(n * int(s) if s.is_integer() else int(np.float32(g.integer(n)) * np.float32(s)), s) for n, s in pairs]
    if policy == "stretch":
        return [(size, None) for size in g.sizes(sizes)]
    ratios = [size / g.integer(length) for size, length in zip(g.integers(sizes), lengths, strict=True)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(g.integer(length) * scale + 0.5), scale) for length in lengths]


def _source(g: Lowering, mode: str, length: Size, count: Size, scale: float | None, dtype: DType) -> Node:
    """Where each result falls in the input."""
    places, old, new = g.cast(g.positions((count,), 0), dtype), g.scalar(length, dtype), g.scalar(count, dtype)
    factor = g.full((), scale, dtype) if scale else g.apply(pw.DIVIDE, new, old)
    if mode == "asymmetric":
        return g.apply(pw.DIVIDE, places, factor)
    if mode == "align_corners":
        steps = g.scalar(maximum(count - 1, 1), dtype)
        return g.apply(pw.DIVIDE, g.apply(pw.MULTIPLY, places, g.scalar(length - 1, dtype)), steps)
    centres = g.apply(pw.DIVIDE, g.apply(pw.ADD, places, 0.5), factor)
    source = g.apply(pw.SUBTRACT, centres, 0.5)
    unused = g.apply(pw.SUBTRACT, old, g.apply(pw.DIVIDE, new, factor))
    return {
        "half_pixel": source,
        "tf_half_pixel_for_nn": centres,
        "pytorch_half_pixel": g.apply(pw.Where(), g.apply(pw.GREATER, new, 1), source, 0),
        "half_pixel_symmetric": g.apply(pw.ADD, source, g.apply(pw.MULTIPLY, unused, 0.5)),
    }[mode]


def _pick(g: Lowering, x: Node, axis: int, places: Node) -> Node:
    inside = g.apply(
        pw.MINIMUM, g.apply(pw.MAXIMUM, g.cast(places, DType.I64), 0), g.scalar(x.shape[axis] - 1, DType.I64)
    )
    _, index, lookups, indices = advanced(g, x, [*[None] * axis, inside])
    return g.add(Gather(index, lookups, wraps=False), x, *indices)


def _triangle(g: Lowering, distance: Node) -> Node:
    return g.apply(pw.RELU, g.apply(pw.SUBTRACT, 1, distance))


def _cubic(g: Lowering, distance: Node, a: float) -> Node:
    def polynomial(first: float, *rest: float) -> Node:
        total = g.full((), first, distance.dtype)
        for coefficient in rest:
            total = g.apply(pw.ADD, g.apply(pw.MULTIPLY, total, distance), coefficient)
        return total

    far = g.apply(pw.Where(), g.apply(pw.LESS, distance, 2), polynomial(a, -5 * a, 8 * a, -4 * a), 0)
    return g.apply(pw.Where(), g.apply(pw.LESS, distance, 1), polynomial(a + 2, -a - 3, 0, 1), far)


def _interpolate(
    g: Lowering,
    x: Node,
    axis: int,
    source: Node,
    reach: int,
    shape: Callable[[Lowering, Node], Node],
    narrowing: float,
    only_inside: bool,
) -> Node:
    """A filter of that `shape`, zero from `reach` on, is widened by the inverse of `narrowing`."""
    half, (count,) = math.ceil(reach / narrowing), source.shape
    source = g.reshape(source, (count, 1))
    offsets = g.cast(g.add(Iota(identity((2 * half,))[0] + 1 - half, (2 * half,))), source.dtype)
    places = g.apply(pw.ADD, g.apply(pw.ROUNDINGS["floor"], source), offsets)
    weights = shape(g, g.apply(pw.MULTIPLY, g.apply(pw.ABSOLUTE, g.apply(pw.SUBTRACT, places, source)), narrowing))
    if only_inside:
        below_end = g.apply(pw.LESS, places, g.scalar(x.shape[axis], source.dtype))
        weights = g.apply(pw.Where(), g.apply(pw.AND, g.apply(pw.GREATER_EQUAL, places, 0), below_end), weights, 0)
    weights = g.cast(g.apply(pw.DIVIDE, weights, g.reduce("sum", weights, [1])), x.dtype)
    places = g.cast(places, DType.I64)

    def term(tap: int) -> Node:
        place, weight = (g.reshape(g.slice(y, 1, tap, 1), (count,)) for y in (places, weights))
        return g.apply(pw.MULTIPLY, _pick(g, x, axis, place), g.reshape(weight, (count, *[1] * (x.rank - 1 - axis))))

    return functools.reduce(functools.partial(g.apply, pw.ADD), map(term, range(2 * half)))
