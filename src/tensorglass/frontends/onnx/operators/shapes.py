"""Lowers ONNX's views, concatenation, padding and operators that create tensors."""

from tensorglass.frontends.onnx.lowering import AttributeOrInput, OnnxLowering, axis_in
from tensorglass.frontends.onnx.model import OnnxConstant
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.onnx.size_arithmetic import larger, smaller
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
    g: OnnxLowering,
    *,
    value: OnnxConstant | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Node:
    """Build the constant that exactly one of the attributes holds."""
    if value is not None:
        return g.constant(value)
    given = [(value_int, DType.I64), (value_ints, DType.I64), (value_float, DType.F32), (value_floats, DType.F32)]
    ((numbers, dtype),) = [pair for pair in given if pair[0] is not None]
    return g.constant_from(numbers, dtype)


def _evaluate_shape(g: OnnxLowering, x: AttributeOrInput) -> Shape:
    """Evaluate `x` as a shape, and guard that no size in it is negative."""
    shape = tuple(g.sizes(x))
    for extent in shape:
        g.require_valid(extent, "a size is negative")
    return shape


@lowers("ConstantOfShape")
def constant_of_shape(g: OnnxLowering, shape: Node, *, value: OnnxConstant | None = None) -> Node:
    extents = _evaluate_shape(g, shape)
    if value is None:
        return g.full(extents, 0, DType.F32)
    array = g.array(value.name) if value.array is None else value.array
    return g.full(extents, array.item(), value.type.dtype)


@lowers("Range")
def range_(g: OnnxLowering, start: Node, limit: Node, step: Node, *, stash_type: int = 1) -> Node:
    """Lower Range, whose length may depend on sizes or on the data."""
    if g.constant_value(step) == 0:
        raise ValueError("its step is 0")
    if start.dtype.is_float:
        first, end, delta = (g.cast(g.reshape(x, ()), start.dtype.arithmetic) for x in (start, limit, step))
        # ONNX Runtime divides in float64.
        span = g.cast(g.apply(pw.SUBTRACT, end, first), DType.F64)
        length = g.apply(pw.ROUNDINGS["ceil"], g.apply(pw.DIVIDE, span, g.cast(delta, DType.F64)))
        steps = g.cast(g.positions(_evaluate_shape(g, g.apply(pw.MAXIMUM, length, 0)), 0), first.dtype)
        return g.cast(g.apply(pw.ADD, g.apply(pw.MULTIPLY, steps, delta), first), start.dtype)
    (low,) = g.sizes(start)
    (high,) = g.sizes(limit)
    (stride,) = g.integers(step)
    distance = (high - low) * (stride // abs(stride))
    shape = (ceil_divide(larger(g, distance, 0), abs(stride)),)
    return g.cast(g.add(Iota(low + identity(shape)[0] * stride, shape)), start.dtype)


@lowers("EyeLike")
def eye(g: OnnxLowering, x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    row, column = identity(x.shape)
    on_diagonal = g.apply(pw.EQUAL, g.add(Iota(column - row, x.shape)), k)
    return g.cast(on_diagonal, our_dtype(dtype) if dtype else x.dtype)


@lowers("Trilu")
def trilu(g: OnnxLowering, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    row, column = identity(x.shape[-2:])
    diagonal = g.add(Iota(column - row, x.shape[-2:]))
    kept = g.apply(pw.GREATER_EQUAL if upper else pw.LESS_EQUAL, diagonal, g.reshape(k, ()) if k else 0)
    return g.apply(pw.Where(), kept, x, 0)


@lowers("Shape")
def shape_of(g: OnnxLowering, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return g.size_vector(x.shape[start:end])


@lowers("Size")
def size_of(g: OnnxLowering, x: Node) -> Node:
    return g.scalar(x.type.count, DType.I64)


@lowers("Reshape")
def reshape(g: OnnxLowering, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    """Lower Reshape, where -1 is inferred and 0 copies the input's size, unless `allowzero` is set."""

    def resolve(axis: int, size: Size) -> Size:
        """Specialize a size that is 0 or -1, since those have meanings of their own, unless 0 would mean the same."""
        zero_is_plain = allowzero or x.shape[axis : axis + 1] == (size,)
        if g.varies(size) and not zero_is_plain and axis < x.rank:
            return size + x.shape[axis] * (1 - minimum(size, 1))
        lowest_plain = 0 if zero_is_plain else 1
        return size if g.non_negative(size - lowest_plain) else g.specialize(size)

    sizes = [resolve(axis, size) for axis, size in enumerate(g.sizes(shape))]
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        axis = sizes.index(-1)
        sizes[axis] = x.type.count // product(sizes[:axis] + sizes[axis + 1 :])
    return g.reshape(x, _evaluate_shape(g, sizes))


@lowers("Flatten")
def flatten(g: OnnxLowering, x: Node, *, axis: int = 1) -> Node:
    axis = axis if axis == x.rank else axis_in(axis, x.rank)
    return g.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@lowers("Squeeze")
def squeeze(g: OnnxLowering, x: Node, axes: AttributeOrInput | None = None) -> Node:
    if axes is None:
        axes = [axis for axis, extent in enumerate(x.shape) if extent != 0 and not g.non_negative(extent - 2)]
    dropped = g.axes(axes, x.rank)
    for axis in dropped:
        g.require_equal(x.shape[axis], 1)
    shape = tuple(extent for axis, extent in enumerate(x.shape) if axis not in dropped)
    kept = iter(identity(shape))
    return g.view(x, shape, tuple(0 if axis in dropped else next(kept) for axis in range(x.rank)))


@lowers("Unsqueeze")
def unsqueeze(g: OnnxLowering, x: Node, axes: AttributeOrInput) -> Node:
    rank = x.rank + len(g.integers(axes))
    extents = iter(x.shape)
    added = g.axes(axes, rank)
    return g.reshape(x, tuple(1 if axis in added else next(extents) for axis in range(rank)))


@lowers("Transpose")
def transpose(g: OnnxLowering, x: Node, *, perm: list[int] | None = None) -> Node:
    return g.permute(x, range(x.rank)[::-1] if perm is None else g.axes(perm, x.rank))


@lowers("Expand")
def expand(g: OnnxLowering, x: Node, shape: Node) -> Node:
    asked = g.full(_evaluate_shape(g, shape), 0, DType.BOOL)
    common = g.broadcast(asked, g.common_shape(x.shape, asked.shape)).shape  # Which checks that the two agree.
    return g.broadcast(x, common)


@lowers("Tile")
def tile(g: OnnxLowering, x: Node, repeats: Node) -> Node:
    shape = tuple(extent * times for extent, times in zip(x.shape, _evaluate_shape(g, repeats), strict=True))
    index = tuple(at % extent for at, extent in zip(identity(shape), x.shape, strict=True) if extent != 0)
    return g.view(x, shape, index)


@lowers("Concat")
def concatenate(g: OnnxLowering, first: Node, *others: Node, axis: int) -> Node:
    return g.concat([first, *others], axis_in(axis, first.rank))


@lowers("Split")
def split_along(
    g: OnnxLowering, x: Node, split: AttributeOrInput | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Node]:
    """Split `x` into the lengths `split`, or else into equal parts of which the last may be shorter."""
    extent = x.shape[axis_in(axis, x.rank)]
    count = num_outputs or g.output_count
    if split is None:
        each = ceil_divide(extent, count)
        split = [*[each] * (g.output_count - 1), extent - each * (count - 1)]
    lengths = _evaluate_shape(g, split)
    g.require_equal(sum(lengths), extent)
    return [g.slice(x, axis, sum(lengths[:n]), length) for n, length in enumerate(lengths)]


def _slice_bound(g: OnnxLowering, position: Size, extent: Size, low: Size, high: Size) -> Size:
    """Resolve a slice's start or end, which may count from the end of the axis, and clamp it to `low` and `high`."""
    if isinstance(position, int) and abs(position) >= 2**31 - 1 > typical(extent):  # It stands for "to the end".
        return high if position > 0 else low
    return smaller(g, larger(g, g.from_end(position, extent), low), high)


@lowers("Slice")
def slice_(
    g: OnnxLowering, x: Node, starts: Node, ends: Node, axes: Node | None = None, steps: Node | None = None
) -> Node:
    """Slice each of `axes` by Python's rules, which clamp each bound to the axis."""
    firsts = g.sizes(starts)
    strides = g.integers(steps) if steps else [1] * len(firsts)
    chosen = g.axes(axes or range(len(firsts)), x.rank)
    for axis, start, end, step in zip(chosen, firsts, g.sizes(ends), strides, strict=True):
        extent = x.shape[axis]
        lowest_end = -1 if step < 0 else 0
        highest = extent - 1 if step < 0 else extent
        start = _slice_bound(g, start, extent, 0, highest)
        end = _slice_bound(g, end, extent, lowest_end, highest)
        distance = (end - start) * (step // abs(step))
        length = 0 if extent == 0 else ceil_divide(larger(g, distance, 0), abs(step))
        x = g.slice(x, axis, start, length, step)
    return x


@lowers("Pad")
def pad(
    g: OnnxLowering, x: Node, pads: Node, value: Node | None = None, axes: Node | None = None, *, mode: str = "constant"
) -> Node:
    """Pad each of `axes` with a constant or with its own elements. A negative amount crops."""
    amounts = g.sizes(pads)
    chosen = g.axes(axes or range(x.rank), x.rank)
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        cut_before = larger(g, 0, -before)
        cut_after = larger(g, 0, -after)
        length = x.shape[axis] + before + after
        g.require_valid(length, "it cuts off more than there is")
        if mode == "constant":
            fill = g.full((), 0, x.dtype) if value is None or value.type.count == 0 else g.reshape(value, ())
            head = g.broadcast(fill, replaced(x.shape, axis, before + cut_before))
            tail = g.broadcast(fill, replaced(x.shape, axis, after + cut_after))
            x = g.slice(g.concat([head, x, tail], axis), axis, cut_before, length)
        else:
            shape = replaced(x.shape, axis, length)
            kept = x.shape[axis] - cut_before - cut_after
            g.require_valid(kept - minimum(length, 1), "it has no element to repeat")
            position = identity(shape)[axis] - before - cut_before
            source = _padding_source(g, mode, position, kept, maximum(before, after))
            x = g.view(x, shape, replaced(identity(shape), axis, source + cut_before))
    return x


def _padding_source(g: OnnxLowering, mode: str, at: Size, extent: Size, reach: Size) -> Size:
    """Map the position `at`, which is at most `reach` beyond an edge, to the one that the padding `mode` reads."""
    last = extent - 1
    if mode == "reflect" and g.non_negative(last - reach):
        return minimum(maximum(at, -at), 2 * last - at)
    if mode == "reflect":
        return minimum(at % (2 * last), -at % (2 * last)) if g.non_negative(last - 1) else 0
    return {"edge": minimum(maximum(at, 0), last), "wrap": at % extent}[mode]


@lowers("DepthToSpace")
def depth_to_space(g: OnnxLowering, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels, height, width = x.shape
    n = blocksize
    depth = channels // (n * n)
    split = {"DCR": (n, n, depth), "CRD": (depth, n, n)}[mode]
    order = {"DCR": (0, 3, 4, 1, 5, 2), "CRD": (0, 1, 4, 2, 5, 3)}[mode]
    blocks = g.reshape(x, (batch, *split, height, width))
    return g.reshape(g.permute(blocks, order), (batch, depth, height * n, width * n))


@lowers("SpaceToDepth")
def space_to_depth(g: OnnxLowering, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels, height, width = x.shape
    n = blocksize
    blocks = g.reshape(x, (batch, channels, height // n, n, width // n, n))
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    return g.reshape(g.permute(blocks, order), (batch, channels * n * n, height // n, width // n))
