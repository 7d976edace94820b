"""Shapes, and the indices that run over them."""

import functools
from collections.abc import Sequence

from tensorglass.ir.sizes import Axis, Size, product, substitute

Shape = tuple[Size, ...]
Index = tuple[Size, ...]


def along(name: str, extent: Size) -> Size:
    """A position on an axis. An axis of one element has only position 0."""
    return 0 if extent == 1 else Axis(name, extent).expr


@functools.lru_cache(maxsize=1024)
def identity(shape: Shape) -> Index:
    """The index `(i0, i1, ...)` over `shape`. Every index map is written in these axes."""
    return tuple(along(f"i{n}", extent) for n, extent in enumerate(shape))


@functools.lru_cache(maxsize=4096)
def compose(mapped: Index, shape: Shape, index: Index) -> Index:
    """Evaluate `mapped`, which is written in the axes of `shape`, at `index`."""
    values = {Axis(f"i{n}", extent): position for n, (extent, position) in enumerate(zip(shape, index, strict=True))}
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
