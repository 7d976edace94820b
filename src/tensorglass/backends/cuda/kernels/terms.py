"""Emits the terms of a fused kernel's body as Triton, hoisting each out of the loops that it does not depend on."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorglass.backends.cuda.kernels.arithmetic import TritonMath, reduce
from tensorglass.backends.cuda.kernels.writer import I64, Integer, TritonValue, TritonWriter, block_size
from tensorglass.ir.pointwise import COMBINERS, reduction_identity
from tensorglass.ir.sizes import Axis, Size, axes_in
from tensorglass.schedule.kernels import Store
from tensorglass.schedule.terms import Apply, Constant, Guards, IndexValue, Load, Lookup, Reduction, Select


@dataclass(frozen=True)
class AxisLanes:
    """The positions along one loop axis that the current iteration covers."""

    positions: Integer
    mask: TritonValue | None = None  # The lanes that are in bounds, or None if all are.
    dimension: int = -1  # The block dimension that the positions lie along.
    count: int = 1


@dataclass
class TritonScope:
    """One level of a loop nest: its statements, the axes that it iterates over, and the terms computed in it.

    A loop that is nested in it uses the next block dimension.
    """

    lines: list[str]
    axes: dict[Axis, AxisLanes]
    outer: TritonScope | None = None
    values: dict[int, TritonValue] = field(default_factory=dict)  # By the term's number.

    @property
    def depth(self) -> int:
        """The number of scopes around this one."""
        return self.outer.depth + 1 if self.outer else 0

    def lanes(self, axis: Axis) -> AxisLanes:
        """Look up the current positions along `axis`, in this scope or the nearest outer one that iterates over it."""
        if axis in self.axes or not self.outer:
            return self.axes[axis]
        return self.outer.lanes(axis)

    def hoist_target(self, free_axes: frozenset[Axis]) -> TritonScope:
        """Find the outermost scope in which a term that varies along `free_axes` can be computed."""
        if self.outer and free_axes.isdisjoint(self.axes):
            return self.outer.hoist_target(free_axes)
        return self


def block_rank(store: Store, row: Axis, column: Axis) -> int:
    """Count the block dimensions that a loop kernel needs, which is the depth of its loop nest after hoisting.

    Rows and columns take two. A reduction takes one more than the loops that it can't be hoisted out of.
    """
    body = store.body
    free_axes = body.free_axes()
    needs = body.needs()
    rank = 2
    pending: list[tuple[int, tuple[Axis, ...]]] = [(n, (row, column)) for n in _root_terms(store)]
    seen = set()
    while pending:
        n, loops = pending.pop()
        while len(loops) > 1 and loops[-1] not in free_axes[n]:
            loops = loops[:-1]
        if (n, loops) in seen:
            continue
        seen.add((n, loops))
        term = body[n]
        if isinstance(term, Reduction):
            loops += (term.axis,)
        pending += [(operand, loops) for operand in needs[n]]
        rank = max(rank, len(loops))
    return rank


def _root_terms(store: Store) -> list[int]:
    """List the terms that `store` uses directly: the stored value, and the lookups in its offset."""
    offset_axes = axes_in(store.offset)
    lookups = [n for n, term in enumerate(store.body) if isinstance(term, Lookup) and term.axis in offset_axes]
    return [store.value, *lookups]


class TritonTermEmitter:
    """Emits the terms of a store's body on demand, and reuses those that it has already emitted.

    `max_lanes` has the largest block length that a reduction may use along each block dimension.
    """

    def __init__(self, w: TritonWriter, store: Store, max_lanes: list[int]) -> None:
        self._w = w
        self._body = store.body
        self._free_axes = store.body.free_axes()
        self._max_lanes = max_lanes
        self._lookups = {term.axis: n for n, term in enumerate(store.body) if isinstance(term, Lookup)}
        # For each lookup's value, the lanes where it passed its bounds check.
        self._valid_lanes: dict[TritonValue, TritonValue] = {}

    def value(self, n: int, scope: TritonScope) -> TritonValue:
        """Return the value of term `n` for use in `scope`, emitting it as far out in the loop nest as it can go."""
        scope = scope.hoist_target(self._free_axes[n])
        if n not in scope.values:
            with self._w.writing_to(scope.lines):
                scope.values[n] = self._emit(n, scope)
        return scope.values[n]

    def size(self, size: Size, scope: TritonScope) -> Integer:
        """Evaluate a symbolic size or offset at the current positions of `scope`, emitting any lookups in it."""
        positions = {axis: self._lanes(axis, scope).positions for axis in sorted(axes_in(size))}
        return self._w.size(size, positions)

    def masks(self, axes: frozenset[Axis], scope: TritonScope) -> list[TritonValue | None]:
        """Return the mask of the in-bounds lanes for each of `axes`."""
        return [self._lanes(axis, scope).mask for axis in sorted(axes)]

    def _lanes(self, axis: Axis, scope: TritonScope) -> AxisLanes:
        if axis not in self._lookups:
            return scope.lanes(axis)
        positions = self.value(self._lookups[axis], scope)
        return AxisLanes(positions, self._valid_lanes[positions])

    def _guard_mask(self, guards: Guards, scope: TritonScope) -> TritonValue | None:
        """Emit the mask of the lanes where every guard is non-negative. It is None if there are no guards."""
        masks = [self._w.as_block(self.size(guard, scope)) >= 0 for guard in guards]
        return self._w.all_of(*masks)

    def _active_lanes(self, n: int, scope: TritonScope) -> TritonValue | None:
        """Emit the mask of the lanes where term `n` is in bounds. Only those may report a fault."""
        return self._w.all_of(*self.masks(self._free_axes[n], scope))

    def _emit(self, n: int, scope: TritonScope) -> TritonValue:
        """Emit the statements that compute term `n`, after those of its operands."""
        w = self._w
        term = self._body[n]
        if isinstance(term, Reduction):
            return self._emit_reduction(n, term, scope)
        operands = [self.value(operand, scope) for operand in term.operands]
        if isinstance(term, Load):
            return self._emit_load(term, scope)
        if isinstance(term, Constant):
            number = float(term.literal) if term.dtype.is_float else int(term.literal)
            return w.block(number, term.dtype)
        if isinstance(term, IndexValue):
            return w.cast(w.as_block(self.size(term.sizes[0], scope)), I64)
        if isinstance(term, Select):
            condition = self._guard_mask(term.sizes, scope)
            return operands[0] if condition is None else w.where(condition, *operands)
        if isinstance(term, Apply):
            active = self._active_lanes(n, scope) if term.op.can_fail else None
            result: TritonValue = term.op.scalar(TritonMath(w, n, active), *operands)
            return result
        assert isinstance(term, Lookup)
        (index,) = operands
        return self._emit_lookup(n, term, index, scope)

    def _emit_load(self, term: Load, scope: TritonScope) -> TritonValue:
        bounds_masks = self.masks(axes_in(*term.sizes), scope)
        guard_mask = self._guard_mask(term.sizes[1:], scope)
        offset = self.size(term.sizes[0], scope)
        return self._w.load(term.buffer, offset, *bounds_masks, guard_mask)

    def _emit_lookup(self, n: int, term: Lookup, index: TritonValue, scope: TritonScope) -> TritonValue:
        """Turn an index that was read from data into a position along the lookup's axis, with a bounds check."""
        w = self._w
        active = self._active_lanes(n, scope)
        extent = w.size(term.axis.extent)
        position = w.where(index < 0, index + extent, index) if term.wraps else w.let(str(index), I64)
        in_bounds = (position >= 0) & (position < extent)
        failed = ~in_bounds if active is None else ~in_bounds & active
        w.fail_if(failed, n, index, extent)
        self._valid_lanes[position] = in_bounds if active is None else in_bounds & active
        return position

    def _emit_reduction(self, n: int, term: Reduction, scope: TritonScope) -> TritonValue:
        """Emit a loop that keeps one accumulator in each lane, and then reduce across the lanes."""
        w = self._w
        extent = term.axis.extent
        dimension = scope.depth + 1
        count = block_size(extent, self._max_lanes[dimension])
        outer_lanes = [scope.lanes(axis) for axis in self._free_axes[n]]
        sizes = {lanes.dimension: lanes.count for lanes in outer_lanes}
        sizes[dimension] = count
        accumulator = w.block(reduction_identity(term.combine, term.dtype), term.dtype, sizes)
        with w.loop(w.size(extent), count) as start:
            positions, mask = w.masked_range(start, count, dimension, extent)
            inner = TritonScope(w.lines, {term.axis: AxisLanes(positions, mask, dimension, count)}, scope)
            operand = self.value(term.operands[0], inner)
            combined = COMBINERS[term.combine].scalar(TritonMath(w), accumulator, operand)
            if mask is not None:
                combined = w.where(mask, combined, accumulator)
            w.assign(accumulator, combined)
        return reduce(w, accumulator, term.combine, dimension)
