"""Shapes, and the indices that run over them."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from tensorglass.ir.sizes import Axis, Size, axes_in, binary_atoms_in, product, stride_along, substitute

Shape = tuple[Size, ...]
Index = tuple[Size, ...]


def along(name: str, extent: Size) -> Size:
    """A position on an axis. An axis of one element has only position 0."""
    return 0 if extent == 1 else Axis(name, extent).expr


def axes_of(shape: Shape) -> tuple[Axis, ...]:
    """Make the axes `i0, i1, ...` of a shape. Every index map is written in these."""
    return tuple(Axis(f"i{n}", extent) for n, extent in enumerate(shape))


@functools.lru_cache(maxsize=1024)
def identity(shape: Shape) -> Index:
    """The index `(i0, i1, ...)` over `shape`."""
    return tuple(along(axis.name, axis.extent) for axis in axes_of(shape))


@functools.lru_cache(maxsize=4096)
def compose(mapped: Index, shape: Shape, index: Index) -> Index:
    """Evaluate `mapped`, which is written in the axes of `shape`, at `index`."""
    values = dict(zip(axes_of(shape), index, strict=True))
    return tuple(substitute(size, values) for size in mapped)


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major offset of `index`."""
    offset: Size = 0
    for position, extent in zip(index, shape, strict=True):
        offset = offset * extent + position
    return offset


def unflatten(offset: Size, shape: Sequence[Size]) -> Index:
    """The index at a row-major offset."""
    index: list[Size] = []
    outer: Size = 0
    for n, extent in enumerate(shape):
        inner = outer if extent == 1 else offset // product(shape[n + 1 :])
        index.append(inner - outer * extent)
        outer = inner
    return tuple(index)


@functools.lru_cache(maxsize=4096)
def reshaped(index: Index, shape: Shape, other: Shape) -> Index:
    """The index into `other` of the element that has `index` in `shape`."""
    # Axes that match are mapped alone, which needs no division and so no proof about symbolic sizes.
    for n in range(1, len(shape)):
        for m in range(1, len(other)):
            if product(shape[:n]) == product(other[:m]) and product(shape[n:]) == product(other[m:]):
                return reshaped(index[:n], shape[:n], other[:m]) + reshaped(index[n:], shape[n:], other[m:])
    return unflatten(flatten(index, shape), other)


@functools.lru_cache(maxsize=1024)
def inverted(index: Index, shape: Shape, source: Shape) -> Index | None:
    """The map back from `source` to `shape`, if `index` only reorders elements, as reshapes and transposes do."""
    if not all(isinstance(extent, int) for extent in (*shape, *source)) or product(shape) != product(source):
        return None
    offset = flatten(index, source)
    # Cut each axis into digits wherever the map divides it. The offset must then be a number in those digits.
    digits: list[tuple[int, Size, Axis]] = []
    for n, position in enumerate(identity(shape)):
        cuts = {c.right for c in binary_atoms_in(offset) if c.function == "div" and c.left == position} | {1, shape[n]}
        pairs = itertools.pairwise(sorted(cut for cut in cuts if isinstance(cut, int)))
        own = [(n, low, Axis(f"d{n}_{low}", high // low)) for low, high in pairs]
        offset = substitute(offset, dict.fromkeys(axes_in(position), sum(low * digit.expr for _, low, digit in own)))
        digits += own
    by_stride = {stride_along(offset, digit): (n, low, digit) for n, low, digit in digits}
    back: list[Size] = [0] * len(shape)
    flat = flatten(identity(source), source)
    stride: Size = 1
    while stride in by_stride:
        n, low, digit = by_stride.pop(stride)
        back[n] += flat // stride % digit.extent * low
        stride *= digit.extent
    return tuple(back) if stride == product(source) else None


def may_repeat(axes: Iterable[tuple[int, int]]) -> bool:
    """Whether a walk along these (stride, extent) axes might meet one offset twice."""
    steps = sorted((abs(stride), extent) for stride, extent in axes)
    return any(stride <= sum(s * (n - 1) for s, n in steps[:k]) for k, (stride, _) in enumerate(steps))
