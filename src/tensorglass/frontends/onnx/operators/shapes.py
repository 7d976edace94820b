"""Views, concatenation and tensors made from nothing."""

import math

from tensorglass.frontends.onnx.lowering import Lowering, Setting, axis_in, lowers
from tensorglass.frontends.onnx.model import Constant
from tensorglass.frontends.onnx.tensors import our_dtype
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.operators import Iota
from tensorglass.ir.sizes import Size, ceil_divide, maximum, minimum, product, typical
from tensorglass.ir.types import DType


@lowers("Constant")
def constant(
    g: Lowering,
    *,
    value: Constant | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Node:
    if value is not None:
        return g.constant(value)
    given = [(value_int, DType.I64), (value_ints, DType.I64), (value_float, DType.F32), (value_floats, DType.F32)]
    ((numbers, dtype),) = [pair for pair in given if pair[0] is not None]
    return g.numbers(numbers, dtype)


def _extents(g: Lowering, x: Setting) -> Shape:
    for extent in (shape := tuple(g.sizes(x))):
        g.demand(extent, "a size is negative")
    return shape


@lowers("ConstantOfShape")
def filled(g: Lowering, shape: Node, *, value: Constant | None = None) -> Node:
    if value is None:
        return g.full(_extents(g, shape), 0, DType.F32)
    return g.full(
        _extents(g, shape), g.array(value.name).item() if value.array is None else value.array.item(), value.type.dtype
    )


@lowers("Range")
def progression(g: Lowering, start: Node, limit: Node, step: Node, *, stash_type: int = 1) -> Node:
    if start.dtype.is_float:
        (first,), (end,), (delta,) = map(g.floats, (start, limit, step))
        wide = start.dtype.arithmetic
        steps = g.cast(g.positions((max(math.ceil((end - first) / delta), 0),), 0), wide)
        return g.cast(g.apply(pw.ADD, g.apply(pw.MULTIPLY, steps, delta), first), start.dtype)
    (low,), (high,), (stride,) = g.sizes(start), g.sizes(limit), g.integers(step)
    distance = (high - low) * (stride // abs(stride))
    shape = (ceil_divide(distance, abs(stride)) if g.holds(distance) else 0,)
    return g.cast(g.add(Iota(low + identity(shape)[0] * stride, shape)), start.dtype)


@lowers("EyeLike")
def eye(g: Lowering, x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    row, column = identity(x.shape)
    return g.cast(g.apply(pw.EQUAL, g.add(Iota(column - row, x.shape)), k), our_dtype(dtype) if dtype else x.dtype)


@lowers("Trilu")
def triangle(g: Lowering, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    row, column = identity(x.shape[-2:])
    diagonal = g.add(Iota(column - row, x.shape[-2:]))
    kept = g.apply(pw.GREATER_EQUAL if upper else pw.LESS_EQUAL, diagonal, g.reshape(k, ()) if k else 0)
    return g.apply(pw.Where(), kept, x, 0)


@lowers("Shape")
def shape_of(g: Lowering, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return g.vector(x.shape[start:end])


@lowers("Size")
def size_of(g: Lowering, x: Node) -> Node:
    return g.scalar(x.type.count, DType.I64)


@lowers("Reshape")
def reshape(g: Lowering, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    def settled(axis: int, size: Size) -> Size:
        """Zero and minus one have meanings of their own, unless zero would mean the same."""
        zero_is_plain = allowzero or x.shape[axis : axis + 1] == (size,)
        return size if g.holds(size if zero_is_plain else size - 1) else g.integer(size)

    sizes = [settled(axis, size) for axis, size in enumerate(g.sizes(shape))]
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        axis = sizes.index(-1)
        sizes[axis] = x.type.count // product(sizes[:axis] + sizes[axis + 1 :])
    return g.reshape(x, _extents(g, sizes))


@lowers("Flatten")
def flatten(g: Lowering, x: Node, *, axis: int = 1) -> Node:
    axis = axis if axis == x.rank else axis_in(axis, x.rank)
    return g.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@lowers("Squeeze")
def squeeze(g: Lowering, x: Node, axes: Setting | None = None) -> Node:
    if axes is None:
        axes = [axis for axis, extent in enumerate(x.shape) if extent != 0 and not g.holds(extent - 2)]
    dropped = g.axes(axes, x.rank)
    for axis in dropped:
        g.require_equal(x.shape[axis], 1)
    shape = tuple(extent for axis, extent in enumerate(x.shape) if axis not in dropped)
    kept = iter(identity(shape))
    return g.view(x, shape, tuple(0 if axis in dropped else next(kept) for axis in range(x.rank)))


@lowers("Unsqueeze")
def unsqueeze(g: Lowering, x: Node, axes: Setting) -> Node:
    rank, extents = x.rank + len(g.integers(axes)), iter(x.shape)
    added = g.axes(axes, rank)
    return g.reshape(x, tuple(1 if axis in added else next(extents) for axis in range(rank)))


@lowers("Transpose")
def transpose(g: Lowering, x: Node, *, perm: list[int] | None = None) -> Node:
    return g.permute(x, range(x.rank)[::-1] if perm is None else g.axes(perm, x.rank))


@lowers("Expand")
def expand(g: Lowering, x: Node, shape: Node) -> Node:
    asked = g.full(_extents(g, shape), 0, DType.BOOL)
    common = g.broadcast(asked, g.common_shape(x.shape, asked.shape)).shape  # Which checks that the two agree.
    return g.broadcast(x, common)


@lowers("Tile")
def tile(g: Lowering, x: Node, repeats: Node) -> Node:
    shape = tuple(extent * times for extent, times in zip(x.shape, _extents(g, repeats), strict=True))
    return g.view(
        x, shape, tuple(at % extent for at, extent in zip(identity(shape), x.shape, strict=True) if extent != 0)
    )


@lowers("Concat")
def concatenate(g: Lowering, first: Node, *others: Node, axis: int) -> Node:
    return g.concat([first, *others], axis_in(axis, first.rank))


@lowers("Split")
def split_along(
    g: Lowering, x: Node, split: Setting | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Node]:
    extent, count = x.shape[axis_in(axis, x.rank)], num_outputs or g.outputs
    if split is None:
        each = ceil_divide(extent, count)
        split = [*[each] * (g.outputs - 1), extent - each * (count - 1)]
    lengths = _extents(g, split)
    g.require_equal(sum(lengths), extent)
    return [g.slice(x, axis, sum(lengths[:n]), length) for n, length in enumerate(lengths)]


def _clamped(g: Lowering, position: Size, extent: Size, low: Size, high: Size) -> Size:
    if isinstance(position, int) and abs(position) >= 2**31 - 1 > typical(extent):  # It stands for "to the end".
        return high if position > 0 else low
    position = position if g.holds(position) else position + extent
    return low if not g.holds(position - low) else position if g.holds(high - position) else high


@lowers("Slice")
def slice_(g: Lowering, x: Node, starts: Node, ends: Node, axes: Node | None = None, steps: Node | None = None) -> Node:
    firsts = g.sizes(starts)
    strides = g.integers(steps) if steps else [1] * len(firsts)
    for axis, start, end, step in zip(
        g.axes(axes or range(len(firsts)), x.rank), firsts, g.sizes(ends), strides, strict=True
    ):
        extent, backwards = x.shape[axis], step < 0
        start = _clamped(g, start, extent, 0, extent - backwards)
        distance = (_clamped(g, end, extent, -backwards, extent - backwards) - start) * (step // abs(step))
        length = ceil_divide(distance, abs(step)) if extent != 0 and g.holds(distance) else 0
        x = g.slice(x, axis, start, length, step)
    return x


@lowers("Pad")
def pad(
    g: Lowering, x: Node, pads: Node, value: Node | None = None, axes: Node | None = None, *, mode: str = "constant"
) -> Node:
    amounts, chosen = g.sizes(pads), g.axes(axes or range(x.rank), x.rank)
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        cut_before, cut_after = (0 if g.holds(amount) else -amount for amount in (before, after))
        g.demand(length := x.shape[axis] + before + after, "it cuts off more than there is")
        if mode == "constant":
            fill = g.full((), 0, x.dtype) if value is None or value.type.count == 0 else g.reshape(value, ())
            head, tail = (
                g.broadcast(fill, replaced(x.shape, axis, n)) for n in (before + cut_before, after + cut_after)
            )
            x = g.slice(g.concat([head, x, tail], axis), axis, cut_before, length)
        else:
            shape, kept = replaced(x.shape, axis, length), x.shape[axis] - cut_before - cut_after
            at = _outside(g, mode, identity(shape)[axis] - before - cut_before, kept, maximum(before, after))
            x = g.view(x, shape, replaced(identity(shape), axis, at + cut_before))
    return x


def _outside(g: Lowering, mode: str, at: Size, extent: Size, reach: Size) -> Size:
    """Where a position that may be beyond the edge reads from."""
    last = extent - 1
    if mode == "reflect" and g.holds(last - reach):
        return minimum(maximum(at, -at), 2 * last - at)
    if mode == "reflect":
        return minimum(at % (2 * last), -at % (2 * last)) if g.holds(last - 1) else 0
    return {"edge": minimum(maximum(at, 0), last), "wrap": at % extent}[mode]


@lowers("DepthToSpace")
def depth_to_space(g: Lowering, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    (batch, channels, height, width), n = x.shape, blocksize
    depth = channels // (n * n)
    split, order = {"DCR": ((n, n, depth), (0, 3, 4, 1, 5, 2)), "CRD": ((depth, n, n), (0, 1, 4, 2, 5, 3))}[mode]
    return g.reshape(
        g.permute(g.reshape(x, (batch, *split, height, width)), order), (batch, depth, height * n, width * n)
    )


@lowers("SpaceToDepth")
def space_to_depth(g: Lowering, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    (batch, channels, height, width), n = x.shape, blocksize
    blocks = g.reshape(x, (batch, channels, height // n, n, width // n, n))
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    return g.reshape(g.permute(blocks, order), (batch, channels * n * n, height // n, width // n))
