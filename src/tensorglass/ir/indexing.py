"""Index maps: the symbolic arithmetic that says which element of its operand each element of a view reads.

An index has one symbolic integer for each axis. An index map is an index written in the variables `i0, i1, ...`, which
run over the axes of the result. A transpose is `(i1, i0)`, and `x[1::2]` is `(2*i0 + 1,)`.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorglass.ir.sizes import Axis, Size, axes_in, binary_atoms_in, nesting_depth, product, stride_along, substitute

Shape = tuple[Size, ...]
Index = tuple[Size, ...]

# Splitting into windows and merging them again nests two divisions. Each further one can multiply the dividends by a
# dimension, until they overflow 64 bits.
MAX_NESTED_DIVISIONS = 2
# This also counts maxima and minima. It allows for those divisions under a reflection and a clamp, which take two each.
MAX_NESTED_FUNCTIONS = 6


def along(name: str, extent: Size) -> Size:
    """Make a variable that runs over `range(extent)`, or the constant 0 if the extent is 1."""
    return 0 if extent == 1 else Axis(name, extent).expr


@functools.lru_cache(maxsize=1024)
def axes_of(shape: Shape) -> tuple[Axis, ...]:
    """Make the variables `i0, i1, ...` that run over the axes of `shape`. Every index map is written in these."""
    return tuple(Axis(f"i{n}", extent) for n, extent in enumerate(shape))


@functools.lru_cache(maxsize=1024)
def identity(shape: Shape) -> Index:
    """Make the index map `(i0, i1, ...)` over `shape`, with 0 for each axis of size 1."""
    return tuple(along(axis.name, axis.extent) for axis in axes_of(shape))


@functools.lru_cache(maxsize=4096)
def compose(mapped: Index, shape: Shape, index: Index) -> Index:
    """Evaluate the index map `mapped` at `index`, by substituting `index` for the axes `i0, i1, ...` of `shape`."""
    values = dict(zip(axes_of(shape), index, strict=True))
    return tuple(substitute(size, values) for size in mapped)


@functools.lru_cache(maxsize=4096)
def nests_too_deeply(offset: Size, shape: Shape, index: Index) -> bool:
    """Tell whether evaluating `offset`, which is written in the axes of `shape`, at `index` nests it past the limits.

    The tensor of `shape` should then be stored, which ends the chain of index maps. That gains nothing, and so the
    answer is no, if either side is as deep by itself.
    """
    (composed,) = compose((offset,), shape, index)
    for functions, limit in (("div",), MAX_NESTED_DIVISIONS), (("div", "max", "min"), MAX_NESTED_FUNCTIONS):
        depth = nesting_depth(composed, functions)
        if depth > limit and all(depth > nesting_depth(side, functions) for side in (offset, flatten(index, shape))):
            return True
    return False


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """Compute the row-major offset of `index` in a tensor of `shape`."""
    offset: Size = 0
    for position, extent in zip(index, shape, strict=True):
        offset = offset * extent + position
    return offset


def unflatten(offset: Size, shape: Sequence[Size]) -> Index:
    """Compute the index of the element at a row-major `offset` in a tensor of `shape`."""
    index: list[Size] = []
    outer: Size = 0
    for n, extent in enumerate(shape):
        inner = outer if extent == 1 else offset // product(shape[n + 1 :])
        index.append(inner - outer * extent)
        outer = inner
    return tuple(index)


@functools.lru_cache(maxsize=4096)
def reshaped(index: Index, shape: Shape, other: Shape) -> Index:
    """Convert an index into `shape` to the index of the same element after a reshape to `other`."""
    # Groups of axes with equal sizes are mapped separately. That avoids divisions, and so proofs about symbolic sizes.
    for n in range(1, len(shape)):
        for m in range(1, len(other)):
            if product(shape[:n]) == product(other[:m]) and product(shape[n:]) == product(other[m:]):
                return reshaped(index[:n], shape[:n], other[:m]) + reshaped(index[n:], shape[n:], other[m:])
    return unflatten(flatten(index, shape), other)


@functools.lru_cache(maxsize=1024)
def inverted(index: Index, shape: Shape, source: Shape) -> Index | None:
    """Invert the index map of a view of `shape` into a tensor of shape `source`.

    The result is None unless both shapes are static and the view is made of reshapes, transposes and flips.
    """
    if not all(isinstance(extent, int) for extent in (*shape, *source)) or product(shape) != product(source):
        return None
    offset, digits = _split_into_digits(flatten(index, source), shape)
    # The view is a permutation if its offset is a mixed-radix number in those digits. Read them off, lowest first.
    by_stride = {stride_along(offset, digit.variable): digit for digit in digits}
    inverse: list[Size] = [0] * len(shape)
    source_offset = flatten(identity(source), source)
    stride: Size = 1
    while stride in by_stride or -stride in by_stride:
        is_flipped = stride not in by_stride
        digit = by_stride.pop(-stride if is_flipped else stride)
        value = source_offset // stride % digit.variable.extent
        inverse[digit.axis] += (digit.variable.extent - 1 - value if is_flipped else value) * digit.place_value
        stride *= digit.variable.extent
    return tuple(inverse) if stride == product(source) else None


class _Digit(NamedTuple):
    """One digit of a position along `axis`. The position is the sum of `variable * place_value` over its digits."""

    axis: int
    place_value: int
    variable: Axis


def _split_into_digits(offset: Size, shape: Shape) -> tuple[Size, list[_Digit]]:
    """Split each axis of `shape` into digits wherever `offset` divides it, and rewrite `offset` in those digits."""
    digits: list[_Digit] = []
    for axis, position in enumerate(identity(shape)):
        divisors = {atom.right for atom in binary_atoms_in(offset) if atom.function == "div" and atom.left == position}
        cuts = sorted(cut for cut in divisors | {1, shape[axis]} if isinstance(cut, int))
        own = [_Digit(axis, low, Axis(f"d{axis}_{low}", high // low)) for low, high in itertools.pairwise(cuts)]
        in_digits = sum(digit.place_value * digit.variable.expr for digit in own)
        offset = substitute(offset, dict.fromkeys(axes_in(position), in_digits))
        digits += own
    return offset, digits


def may_self_overlap(axes: Iterable[tuple[int, int]]) -> bool:
    """Tell whether two indices of a strided layout, given as (stride, extent) pairs, might have the same offset."""
    reach = 0  # The largest offset that the axes with smaller strides can add up to.
    for stride, extent in sorted((abs(stride), extent) for stride, extent in axes):
        if stride <= reach:
            return True
        reach += stride * (extent - 1)
    return False
