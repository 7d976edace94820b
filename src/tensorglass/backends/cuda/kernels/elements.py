"""Writes a fused kernel's terms, each in the outermost loop where its value is known."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorglass.backends.cuda.kernels.arithmetic import TritonMath, reduce
from tensorglass.backends.cuda.kernels.writer import I64, Integer, Value, Writer, block_size
from tensorglass.ir.pointwise import COMBINERS, neutral
from tensorglass.ir.sizes import Axis, Size, axes_in
from tensorglass.schedule.kernels import Store
from tensorglass.schedule.terms import Apply, Choose, Constant, Guards, Load, Lookup, Position, Reduction


@dataclass(frozen=True)
class Lanes:
    """Where an axis is, and which of its lanes are within it. It takes `count` elements along a `dimension`."""

    positions: Integer
    mask: Value | None = None
    dimension: int = -1
    count: int = 1


@dataclass
class Scope:
    """One level in a nest of loops. A loop inside it has the next dimension of the blocks."""

    lines: list[str]
    axes: dict[Axis, Lanes]
    outer: Scope | None = None
    values: dict[int, Value] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        return self.outer.depth + 1 if self.outer else 0

    def lanes(self, axis: Axis) -> Lanes:
        return self.axes[axis] if axis in self.axes or not self.outer else self.outer.lanes(axis)

    def home(self, free: frozenset[Axis]) -> Scope:
        return self if not self.outer or not free.isdisjoint(self.axes) else self.outer.home(free)


def depth_of(store: Store, row: Axis, column: Axis) -> int:
    """How many loops lie inside the rows' at most."""
    body, free, needs, deepest = store.body, store.body.free_axes(), store.body.needs(), 1
    pending: list[tuple[int, tuple[Axis, ...]]] = [(n, (row, column)) for n in roots_of(store)]
    seen = set()
    while pending:
        n, nest = pending.pop()
        while len(nest) > 1 and nest[-1] not in free[n]:
            nest = nest[:-1]
        if (n, nest) not in seen:
            seen.add((n, nest))
            nest += (term.axis,) if isinstance(term := body[n], Reduction) else ()
            pending, deepest = pending + [(operand, nest) for operand in needs[n]], max(deepest, len(nest) - 1)
    return deepest


def roots_of(store: Store) -> list[int]:
    wanted = axes_in(store.offset)
    return [store.value, *(n for n, term in enumerate(store.body) if isinstance(term, Lookup) and term.axis in wanted)]


class Elements:
    """`limits` has the most lanes for each dimension."""

    def __init__(self, w: Writer, store: Store, limits: list[int]) -> None:
        self.w, self.store, self.body, self.free, self.limits = w, store, store.body, store.body.free_axes(), limits
        self.lookups = {term.axis: n for n, term in enumerate(store.body) if isinstance(term, Lookup)}
        self._valid: dict[Value, Value] = {}  # For each lookup's value, the lanes where it passed its check.

    def value(self, n: int, scope: Scope) -> Value:
        scope = scope.home(self.free[n])
        if n not in scope.values:
            with self.w.writing_to(scope.lines):
                scope.values[n] = self._compute(n, scope)
        return scope.values[n]

    def size(self, size: Size, scope: Scope) -> Integer:
        return self.w.size(size, {axis: self._lanes(axis, scope).positions for axis in sorted(axes_in(size))})

    def masks(self, axes: frozenset[Axis], scope: Scope) -> list[Value | None]:
        return [self._lanes(axis, scope).mask for axis in sorted(axes)]

    def _lanes(self, axis: Axis, scope: Scope) -> Lanes:
        if axis not in self.lookups:
            return scope.lanes(axis)
        return Lanes(found := self.value(self.lookups[axis], scope), self._valid[found])

    def _holds(self, guards: Guards, scope: Scope) -> Value | None:
        return self.w.all_of(*(self.w.as_block(self.size(guard, scope)) >= 0 for guard in guards))

    def _compute(self, n: int, scope: Scope) -> Value:
        w, term = self.w, self.body[n]
        if isinstance(term, Reduction):
            return self._fold(n, term, scope)
        operands = [self.value(operand, scope) for operand in term.operands]
        if isinstance(term, Load):
            masks = *self.masks(axes_in(*term.sizes), scope), self._holds(term.sizes[1:], scope)
            return w.load(term.buffer, self.size(term.sizes[0], scope), *masks)
        if isinstance(term, Constant):
            return w.block(float(term.literal) if term.dtype.is_float else int(term.literal), term.dtype)
        if isinstance(term, Position):
            return w.cast(w.as_block(self.size(term.sizes[0], scope)), I64)
        if isinstance(term, Choose):
            holds = self._holds(term.sizes, scope)
            return operands[0] if holds is None else w.where(holds, *operands)
        inside = w.all_of(*self.masks(self.free[n], scope)) if isinstance(term, Lookup) or _can_fail(term) else None
        if isinstance(term, Apply):
            result: Value = term.op.scalar(TritonMath(w, n, inside), *operands)
            return result
        assert isinstance(term, Lookup)
        (given,), extent = operands, w.size(term.axis.extent)
        position = w.where(given < 0, given + extent, given) if term.wraps else w.let(str(given), I64)
        is_valid = (position >= 0) & (position < extent)
        w.fail_if(~is_valid if inside is None else ~is_valid & inside, n, given, extent)
        self._valid[position] = is_valid if inside is None else is_valid & inside
        return position

    def _fold(self, n: int, term: Reduction, scope: Scope) -> Value:
        w, dimension = self.w, scope.depth + 1
        count = block_size(term.axis.extent, self.limits[dimension])
        sizes = {x.dimension: x.count for x in map(scope.lanes, self.free[n])} | {dimension: count}
        total = w.block(neutral(term.combine, term.dtype), term.dtype, sizes)
        with w.loop(w.size(term.axis.extent), count) as first:
            positions, mask = w.span(first, count, dimension, term.axis.extent)
            inner = Scope(w.lines, {term.axis: Lanes(positions, mask, dimension, count)}, scope)
            combined = COMBINERS[term.combine].scalar(TritonMath(w), total, self.value(term.operands[0], inner))
            w.assign(total, combined if mask is None else w.where(mask, combined, total))
        return reduce(w, total, term.combine, dimension)


def _can_fail(term: object) -> bool:
    return isinstance(term, Apply) and term.op.can_fail
