"""Replaces a gather with contiguous loads and shuffles, where the index expression shows that its lanes lie together.

Padding, pooling and resizing read through indices that are clamped, reflected, wrapped or divided. Such an index has no
constant stride, but each vector nearly always has a *pattern*: its lanes' distances from the first are constants.

- A division by a small number, as in a pixel shuffle, gives every vector the same pattern.
- In the *interior* of a row no clamp applies, which a test of the first and the last lane shows.
- The vectors at the ends of a static row have patterns of their own.

Any other vector is gathered. Indices that come from a table, as those of resizing do, are tested at run time instead.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Mask, Pointer, Value
from tensorglass.backends.cpu.builder.permutes import can_permute, permute
from tensorglass.ir.sizes import Atom, Axis, BinaryAtom, Size, ceil_divide, product, substitute, terms_of, typical
from tensorglass.ir.types import DType

# Each contiguous load takes a shuffle too. More of them than this cost as much as a gather.
MAX_LOADS = 8
# A quotient by at least this much seldom changes within a vector.
MIN_STEADY_DIVISOR = 32

# For each active lane, its distance in elements from the first lane.
Pattern = tuple[int, ...]


@dataclass(frozen=True)
class LaneIndex:
    """A load's `offset`, for the vector that starts at `position` along `axis`.

    `evaluate(size, position)` emits an index expression at some position along that axis.
    """

    offset: Size
    axis: Axis
    position: Value
    evaluate: Callable[[Size, Value], Value]


def load_or_gather(b: Builder, buffer: Pointer, index: LaneIndex, mask: Mask, gather: Callable[[], Value]) -> Value:
    """Load a vector by its pattern if it has one, and otherwise call `gather`. Only a row's tail has a `mask`."""

    def load(pattern: Pattern) -> Value:
        return _load_pattern(b, buffer + index.evaluate(index.offset, index.position), pattern)

    cases = _cases(b, index, mask)
    if not cases:
        return gather()
    result = b.variable(b.constant(0, buffer.dtype, b.lanes))
    with ExitStack() as otherwise:
        for condition, pattern in cases:
            if condition is None:
                return load(pattern)
            matches, differs = otherwise.enter_context(b.if_else(condition))
            with matches:
                result.value = load(pattern)
            otherwise.enter_context(differs)
        result.value = gather()
    return result.value


def permute_or_gather(b: Builder, buffer: Pointer, offsets: Value) -> Value:
    """Load the elements at `offsets`. If all lie between the first and the last, and those are near, permute them."""
    if not can_permute(b, buffer.dtype):
        return buffer.gather(offsets)
    first = b.lane(offsets, 0)
    distances = b.convert(offsets - first, DType.U64)
    reach = b.lane(distances, b.lanes - 1)
    result = b.variable(b.constant(0, buffer.dtype, b.lanes))
    with b.if_else((reach < 2 * b.lanes) & ~b.any(distances > reach)) as (near, far):
        with near:
            span = b.convert(reach, DType.I64) + 1
            low, high = (buffer.load(first + at, b.first_lanes(span - at)) for at in (0, b.lanes))
            result.value = permute(b, low, high, b.convert(distances, DType.I32))
        with far:
            result.value = buffer.gather(offsets)
    return result.value


def _cases(b: Builder, index: LaneIndex, mask: Mask) -> list[tuple[Value | None, Pattern]]:
    """List the patterns that a vector may have, each with its condition. A pattern that is certain has none."""
    offset, axis, position = index.offset, index.axis, index.position
    if mask is None:
        lanes = b.lanes
    elif not isinstance(axis.extent, int) or not (lanes := axis.extent % b.lanes):
        return []
    elif position.known != axis.extent - lanes:
        pattern = _pattern(offset, axis, axis.extent - lanes, lanes, b.lanes)
        if pattern is None:
            return []
        return [(b.equal(position, axis.extent - lanes) & b.lane(mask, lanes - 1), pattern)]
    any_vector = Axis("vector", ceil_divide(axis.extent, b.lanes)).expr * b.lanes
    if pattern := _pattern(offset, axis, any_vector if position.known is None else position.known, lanes, b.lanes):
        return [(None, pattern)]

    interior = _Interior(axis)
    slope = interior.slope(offset)
    if not isinstance(slope, int) or not 0 < abs(slope) <= MAX_LOADS:
        return []
    usual = tuple(lane * slope for lane in range(lanes))
    cases: list[tuple[Value | None, Pattern]] = [(interior.contains(b, index, lanes), usual)]
    if position.known is None:
        last_vector = (axis.extent // b.lanes - 1) * b.lanes
        for start in dict.fromkeys((0, last_vector) if isinstance(last_vector, int) else (0,)):
            if (pattern := _pattern(offset, axis, start, lanes, b.lanes)) and pattern != usual:
                cases.append((b.equal(position, start), pattern))
    return cases


@functools.lru_cache(maxsize=1024)
def _pattern(offset: Size, axis: Axis, start: Size, lanes: int, width: int) -> Pattern | None:
    """Find the pattern of `lanes` lanes from `start` on, if they have one that a few loads of `width` cover."""
    varying = sum(c * _monomial(atoms) for atoms, c in terms_of(offset).items() if _varies(atoms, axis))
    first = substitute(varying, {axis: start})
    distances: list[int] = []
    for lane in range(lanes):
        distance = substitute(varying, {axis: start + lane}) - first
        if not isinstance(distance, int):
            return None
        distances.append(distance)
        if len(_load_starts(tuple(distances), width)) > min(MAX_LOADS, width // 2):
            return None
    return tuple(distances)


def _monomial(atoms: tuple[Atom, ...]) -> Size:
    return product(atom.expr for atom in atoms)


def _varies(atoms: tuple[Atom, ...], axis: Axis) -> bool:
    return any(axis in atom.variables for atom in atoms)


def _load_starts(pattern: Pattern, width: int) -> list[int]:
    """Choose where the contiguous loads start. None goes past the last element, unless one load covers them all."""
    last_start = max(min(pattern), max(pattern) + 1 - width)
    starts: list[int] = []
    for distance in sorted(pattern):
        if not starts or distance >= starts[-1] + width:
            starts.append(min(distance, last_start))
    return starts


def _load_pattern(b: Builder, first: Pointer, pattern: Pattern) -> Value:
    """Load the elements at the distances `pattern` from `first`, and touch nothing outside their span."""
    span = max(pattern) - min(pattern) + 1
    mask = b.first_lanes(span) if span < b.lanes else None
    result = b.constant(0, first.dtype, b.lanes)
    for start in _load_starts(pattern, b.lanes):
        order = list(range(b.lanes))
        for lane, distance in enumerate(pattern):
            if 0 <= distance - start < b.lanes:
                order[lane] = b.lanes + distance - start
        result = b.shuffle(result, first.load(start, mask), order)
    return result


class _Interior:
    """The stretch of an axis along which each maximum, minimum and quotient in an index takes its usual course."""

    def __init__(self, axis: Axis) -> None:
        self.axis = axis
        self.non_negative: dict[Size, None] = {}  # An ordered set of the sizes that are not negative there.
        self.steady: dict[Size, None] = {}  # The quotients that don't change there.
        self._slopes: dict[Atom, Size | None] = {axis: 1}

    def slope(self, size: Size) -> Size | None:
        """Compute how much `size` grows with each step along the interior, or give None if that varies."""
        total: Size = 0
        for atoms, c in terms_of(size).items():
            varying = [atom for atom in atoms if self.axis in atom.variables]
            if not varying:
                continue
            if varying[0] not in self._slopes:
                self._slopes[varying[0]] = self._atom_slope(varying[0])
            slope = self._slopes[varying[0]]
            if slope is None or len(varying) > 1:
                return None
            total += c * slope * _monomial(tuple(atom for atom in atoms if atom not in varying))
        return total

    def _atom_slope(self, atom: Atom) -> Size | None:
        assert isinstance(atom, BinaryAtom)
        left, right = self.slope(atom.left), self.slope(atom.right)
        if not isinstance(left, int) or not isinstance(right, int):
            return None
        if atom.function == "div":
            self.steady[atom.expr] = None
            return 0 if right == 0 and typical(atom.right) >= MIN_STEADY_DIVISOR * abs(left) else None
        # A clamp has one side that moves. A reflection has two, and the one that goes forwards is the usual one.
        takes_left = (left != 0, left) >= (right != 0, right)
        left_wins_by = atom.left - atom.right if atom.function == "max" else atom.right - atom.left
        self.non_negative[left_wins_by if takes_left else -left_wins_by] = None
        return left if takes_left else right

    def contains(self, b: Builder, index: LaneIndex, lanes: int) -> Value:
        """Emit the test of whether `lanes` lanes lie in the interior. Each size is linear there, so the ends decide."""
        first = index.position
        last = first + (lanes - 1)
        tests = [index.evaluate(size, end) >= 0 for size in self.non_negative for end in (first, last)]
        tests += [b.equal(index.evaluate(size, first), index.evaluate(size, last)) for size in self.steady]
        return functools.reduce(lambda x, y: x & y, tests, b.constant(1, DType.BOOL))
