"""Views, concatenation and tensors made from nothing."""

import functools
from typing import Any

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, axis_of, lowers
from tensorglass.frontends.shared.builder import Unsupported, at_least_1d
from tensorglass.frontends.shared.selection import from_end
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.control import is_late
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, identity
from tensorglass.ir.operators import Iota
from tensorglass.ir.sizes import Expr, Size, maximum, minimum
from tensorglass.ir.types import DType
from tensorglass.program.formulas import Computed


@lowers("view reshape _unsafe_view view_as reshape_as flatten.using_ints unflatten.int unsqueeze _reshape_alias")
def reshape(g: Lowering, x: Node, *_: Any) -> Node:
    return g.reshape(x, g.result.shape)


@lowers("squeeze squeeze.dim squeeze.dims prims::squeeze")
def squeeze(g: Lowering, x: Node, dims: int | list[int] | None = None) -> Node:
    """Drop axes of size 1. Tracing keeps a dynamic axis, so a shape guard rejects calls in which that is 1."""
    if dims is None or not x.rank:
        dims = list(range(x.rank))
    elif isinstance(dims, int):
        dims = [dims]
    for dim in dims:
        extent = x.shape[dim]
        if is_late(extent):
            raise Unsupported("its result's rank depends on the data")
        if isinstance(extent, Expr):
            # This is negative only for an extent of 1.
            g.require(maximum(extent - 2, -extent), "a dynamic dimension of size 1 would be dropped")
    return reshape(g, x)


@lowers("expand expand_as broadcast_to")
def expand(g: Lowering, x: Node, *_: Any) -> Node:
    return g.broadcast(x, g.result.shape)


@lowers("prims::broadcast_in_dim")
def broadcast_in_dim(g: Lowering, x: Node, shape: Any, dims: list[int]) -> Node:
    positions = identity(g.result.shape)
    index = tuple(0 if extent == 1 else positions[dim] for extent, dim in zip(x.shape, dims, strict=True))
    return g.view(x, g.result.shape, index)


@lowers("permute")
def permute(g: Lowering, x: Node, dims: list[int]) -> Node:
    return g.permute(x, [axis_of(x, dim) for dim in dims])


@lowers("transpose.int t")
def transpose(g: Lowering, x: Node, first: int = 0, second: int = -1) -> Node:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return g.permute(x, [swap.get(axis, axis) for axis in range(x.rank)])


def slice_index(shape: Shape, x: Node, dim: int, start: Size | None, step: Size) -> Index:
    """Map each element of a slice of `x`, which has `shape`, to its index in `x`."""
    first = maximum(from_end(start or 0, x.shape[dim]), 0)
    return replaced(identity(shape), dim, first + identity(shape)[dim] * step)


def select_index(shape: Shape, x: Node, dim: int, position: Size) -> Index:
    """Map each element of `x.select(dim, position)`, which has `shape`, to its index in `x`."""
    axis = axis_of(x, dim)
    index = identity(shape)
    return (*index[:axis], from_end(position, x.shape[axis]), *index[axis:])


def diagonal_index(shape: Shape, x: Node, offset: int, first: int, second: int) -> Index:
    """Map each element of `x.diagonal(offset, first, second)`, which has `shape`, to its index in `x`."""
    *others, position = identity(shape)
    fixed = {axis_of(x, first): position + max(-offset, 0), axis_of(x, second): position + max(offset, 0)}
    return tuple(fixed[axis] if axis in fixed else others.pop(0) for axis in range(x.rank))


def window_index(shape: Shape, dim: int, step: Size) -> Index:
    """Map each element of the result of `unfold`, which has `shape`, to its index in the input."""
    *outer, within = identity(shape)
    return replaced(tuple(outer), dim, outer[dim] * step + within) if outer else ()


@lowers("slice.Tensor")
def slice_(g: Lowering, x: Node, dim: int, start: Size | None, end: Size | None, step: Size) -> Node:
    return g.view(x, g.result.shape, slice_index(g.result.shape, x, dim, start, step))


@lowers("select.int")
def select(g: Lowering, x: Node, dim: int, position: Size) -> Node:
    return g.view(x, g.result.shape, select_index(g.result.shape, x, dim, position))


@lowers("diagonal")
def diagonal(g: Lowering, x: Node, offset: int, first: int, second: int) -> Node:
    return g.view(x, g.result.shape, diagonal_index(g.result.shape, x, offset, first, second))


@lowers("split.Tensor split.sizes split_with_sizes chunk unsafe_split.Tensor")
def split(g: Lowering, x: Node, sizes: Any, dim: int) -> list[Node]:
    lengths = [piece.shape[dim] for piece in g.results]
    return [g.slice(x, dim, sum(lengths[:n]), length) for n, length in enumerate(lengths)]


@lowers("unbind.int")
def unbind(g: Lowering, x: Node, dim: int) -> list[Node]:
    return [select(g, x, dim, n) for n in range(len(g.results))]


@lowers("flip")
def flip(g: Lowering, x: Node, dims: list[int]) -> Node:
    axes = {axis_of(x, dim) for dim in dims}
    index = list(identity(x.shape))
    for axis in range(x.rank):
        if axis in axes:
            index[axis] = x.shape[axis] - 1 - index[axis]
    return g.view(x, x.shape, tuple(index))


@lowers("repeat")
def repeat(g: Lowering, x: Node, *_: Any) -> Node:
    positions = identity(g.result.shape)[g.result.rank - x.rank :]
    index = tuple(position % extent for position, extent in zip(positions, x.shape, strict=True) if extent != 0)
    return g.view(x, g.result.shape, index)


@lowers("unfold")
def unfold(g: Lowering, x: Node, dim: int, size: Size, step: Size) -> Node:
    g.require(at_least_1d(g, x).shape[dim] - size, "a dimension is shorter than the window")
    return g.view(x, g.result.shape, window_index(g.result.shape, dim, step))


@lowers("cat")
def concatenate(g: Lowering, pieces: list[Node], dim: int) -> Node:
    kept = [g.cast(x, g.result.dtype) for x in pieces if 0 not in x.shape]
    return g.concat(kept, dim % g.result.rank)


@lowers("stack")
def stack(g: Lowering, pieces: list[Node], dim: int) -> Node:
    return concatenate(g, [g.reshape(x, replaced(g.result.shape, dim, 1)) for x in pieces], dim)


@lowers("constant_pad_nd")
def pad(g: Lowering, x: Node, amounts: list[Size], value: Any) -> Node:
    """Pad with a constant. `amounts` are (before, after) pairs from the last axis back, and negative ones crop."""
    if isinstance(value, Expr | Computed):
        raise Unsupported("the padding's value is computed from a dynamic size")
    for n, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        axis = x.rank - 1 - n
        x = g.pad(x, axis, maximum(before, 0), maximum(after, 0), value)
        x = g.slice(x, axis, maximum(-before, 0), g.result.shape[axis])
    return x


def _edge_pad(mode: str, g: Lowering, x: Node, amounts: list[Size]) -> Node:
    """Pad as a view of the tensor's own elements. `mode` is `reflect`, `replicate` or `circular`."""
    index = list(identity(g.result.shape))
    for axis, before, after in zip(range(x.rank - 1, -1, -1), amounts[::2], amounts[1::2], strict=False):
        at = index[axis] - before
        last = x.shape[axis] - 1
        reflected = maximum(before, after) if mode == "reflect" else 0
        g.require(last - reflected, "a dimension is too short for its padding")
        if mode == "reflect":
            index[axis] = minimum(maximum(at, -at), 2 * last - at)
        elif mode == "replicate":
            index[axis] = minimum(maximum(at, 0), last)
        else:
            cropped = maximum(-before, 0)
            period = maximum(last + 1 - cropped - maximum(-after, 0), 1)
            index[axis] = cropped + (at - cropped) % period
    return g.view(x, g.result.shape, tuple(index))


lowers("reflection_pad1d reflection_pad2d reflection_pad3d")(functools.partial(_edge_pad, "reflect"))
lowers("replication_pad1d replication_pad2d replication_pad3d")(functools.partial(_edge_pad, "replicate"))
lowers("_pad_circular")(functools.partial(_edge_pad, "circular"))


@lowers("pad")
def pad_in_any_mode(g: Lowering, x: Node, amounts: list[Size], mode: str, value: Any) -> Node:
    if mode == "constant":
        return pad(g, x, amounts, 0 if value is None else value)
    return _edge_pad(mode, g, x, amounts)


@lowers("roll")
def roll(g: Lowering, x: Node, shifts: list[Size], dims: list[int]) -> Node:
    """Rotate `x` along each of `dims` by swapping two slices. With no `dims`, it is rotated as if it were flat."""
    if not dims:
        x = g.reshape(x, (x.type.count,))
    for shift, dim in zip(shifts, dims or [0], strict=True):
        extent = at_least_1d(g, x).shape[dim]
        cut = -shift % extent
        if cut != 0:
            tail = g.slice(x, dim, cut, extent - cut)
            head = g.slice(x, dim, 0, cut)
            x = g.concat([tail, head], dim)
    return g.reshape(x, g.result.shape)


@lowers("tril")
def lower_triangle(g: Lowering, x: Node, diagonal: Size, side: pw.Formula = pw.LESS_EQUAL) -> Node:
    """Zero the elements above the given diagonal, or those below it if `side` is `GREATER_EQUAL`."""
    row, column = identity(x.shape[-2:])
    kept = g.apply(side, g.add(Iota(column - row - diagonal, x.shape[-2:])), 0)
    return g.apply(pw.Where(), kept, x, 0)


@lowers("triu")
def upper_triangle(g: Lowering, x: Node, diagonal: Size) -> Node:
    return lower_triangle(g, x, diagonal, pw.GREATER_EQUAL)


def filled(g: Lowering, value: Any) -> Node:
    """Build a tensor of the result's shape and dtype in which every element is `value`."""
    return g.broadcast(g.tensor(value, g.result.dtype), g.result.shape)


lowers("zeros zeros_like new_zeros zero")(lambda g, *_: filled(g, 0))
lowers("empty.memory_format empty_like new_empty empty_strided new_empty_strided empty_permuted")(
    lambda g, *_: filled(g, 0)
)
lowers("ones ones_like new_ones")(lambda g, *_: filled(g, 1))
lowers("scalar_tensor")(lambda g, value, *_: filled(g, value))
lowers("full full_like")(lambda g, _, value, *__: filled(g, value))
lowers("new_full")(lambda g, _, __, value, *___: filled(g, value))


def _arange(g: Lowering, start: Any, step: Any) -> Node:
    """Build `start + i * step` for each position `i` of the result: exactly for integers, otherwise in float64."""
    shape = g.result.shape
    if isinstance(start, Size) and isinstance(step, Size):
        return g.add(Iota(start + identity(shape)[0] * step, shape))
    if not g.result.dtype.is_float:
        raise Unsupported("there is no kernel for a range of integers with fractional ends")
    steps = g.apply(pw.MULTIPLY, g.cast(g.positions(shape, 0), DType.F64), g.tensor(step, DType.F64))
    return g.apply(pw.ADD, steps, g.tensor(start, DType.F64))


lowers("arange")(lambda g, *_: _arange(g, 0, 1))
lowers("arange.start")(lambda g, start, *_: _arange(g, start, 1))
lowers("arange.start_step")(lambda g, start, _, step, *__: _arange(g, start, step))
lowers("prims::iota")(lambda g, _, start, step, *__: _arange(g, start, step))
