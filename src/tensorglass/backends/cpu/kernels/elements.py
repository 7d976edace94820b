"""Emits vector code for a fused kernel's body: the list of terms that computes one element of its output.

Each term is emitted on demand and at most once in a scope, and loop-invariant terms are hoisted out of their loops.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tensorglass.backends.cpu.builder import Integer, Mask, Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.backends.cpu.kernels.gathers import LaneIndex, load_or_gather, permute_or_gather
from tensorglass.backends.cpu.kernels.pointwise import CpuMath, in_active_lanes
from tensorglass.backends.cpu.kernels.requantization import quantize, round_trip, round_trip_operands
from tensorglass.ir.quantization import Quantize
from tensorglass.ir.sizes import Atom, Axis, Expr, Size, at_least, axes_in, product, stride_along, substitute, typical
from tensorglass.ir.strides import MAX_SMALL_STRIDE, is_small_stride
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import Store
from tensorglass.schedule.terms import Apply, Constant, Guards, IndexValue, Load, Lookup, Reduction, Select

# How far ahead a loop prefetches a large operand, since the hardware's prefetcher stops at the end of each page.
PREFETCH_BYTES = 4096
# However large a step is, a prefetch is at least this many steps ahead.
MIN_PREFETCH_STEPS = 8
# A smaller operand is likely to be in L3, from where a row streams faster without prefetch instructions.
MIN_PREFETCHED_BYTES = 24 << 20


@dataclass
class VectorScope:
    """A point in a loop nest: the index along each enclosing axis, and the terms that are already computed there.

    If `vector_axis` is set, lane `i` is at that axis's position plus `i`, and `mask` says which lanes are in range.
    """

    positions: dict[Atom, Integer] = field(default_factory=dict)
    values: dict[int, Value] = field(default_factory=dict)
    vector_axis: Axis | None = None
    mask: Mask = None
    # If set, the guards along the vector axis are the same in every lane as they are at this position.
    guards_at: Integer | None = None

    def specialized(self, size: Size) -> Size:
        """Put into `size` the positions that are constants here, as those of an unrolled loop are."""
        return substitute(size, {axis: at for axis, at in self.positions.items() if isinstance(at, int)})


class VectorTermEmitter:
    """The emitter of the terms of a fused kernel's body, and of its final store. The caller emits the outer loops.

    A term is identified by its number in the body. A body with reductions needs the subclass in `reductions.py`.
    """

    def __init__(self, frame: KernelFrame, store: Store) -> None:
        self.frame = frame
        self.b = frame.b
        self.store = store
        self.body = store.body
        self.dependencies = self.body.needs()
        self.free_axes = self.body.free_axes()
        self.lookups = {term.axis: n for n, term in enumerate(self.body) if isinstance(term, Lookup)}
        # The terms that the store itself uses: its value, and the lookups in its offset.
        self.roots = [store.value, *sorted(self._lookups_in(store.offset))]
        # By a term's number, a function that reads its value from the scratch space where the task has already put it.
        self.staged: dict[int, Callable[[VectorScope], Value]] = {}

    def cost(self) -> int:
        """Estimate the instructions that one evaluation of every term takes."""
        return sum(term.op.cost if isinstance(term, Apply) else 1 for term in self.body)

    def _lookups_in(self, offset: Size) -> list[int]:
        return [self.lookups[axis] for axis in axes_in(offset) if axis in self.lookups]

    def hoist(self, roots: list[int], scope: VectorScope, loop_axis: Axis) -> None:
        """Emit, ahead of a loop along `loop_axis`, the loop-invariant terms that `roots` depend on."""
        outer_axes = frozenset(scope.positions) - {loop_axis}
        pending = [(root, outer_axes) for root in roots]
        seen = set()
        while pending:
            n, known_axes = pending.pop()
            if (n, known_axes) in seen:
                continue
            seen.add((n, known_axes))
            if self.free_axes[n] <= known_axes:
                self.value(n, scope)
                continue
            term = self.body[n]
            if isinstance(term, Reduction):
                known_axes -= {term.axis}  # Inside the reduction, its axis hides an outer one of that name.
            pending += [(dependency, known_axes) for dependency in self.dependencies[n]]

    def enter(
        self, scope: VectorScope, axis: Axis, position: Integer, vectorized: bool = False, mask: Mask = None
    ) -> VectorScope:
        """Make the scope for the body of a loop along `axis`. It inherits the values that don't depend on that axis."""
        positions = {**scope.positions, axis: position}
        values = {n: value for n, value in scope.values.items() if axis not in self.free_axes[n]}
        if vectorized:
            return VectorScope(positions, values, axis, mask)
        if scope.vector_axis == axis:
            return VectorScope(positions, values)
        return VectorScope(positions, values, scope.vector_axis, scope.mask)

    def write(self, scope: VectorScope, value: Value | None = None) -> None:
        """Store the kernel's result, or else `value`, to the output: as a scalar, a contiguous vector or a scatter."""
        if value is None:
            value = self.value(self.store.value, scope)
        out = self.frame.buffers[0]
        offset = self.store.offset
        stride = self.stride(offset, scope.vector_axis)
        if scope.vector_axis is None:
            out[self.index(offset, scope)] = value
        elif stride == 1:
            out.store(self.index(offset, scope), value, scope.mask)
        elif isinstance(stride, int) and scope.mask is None:
            out.store_strided(self.index(offset, scope), stride, value)
        else:
            out.scatter(self.b.broadcast(self.index(offset, scope, per_lane=True)), value, scope.mask)

    def index(self, expression: Size, scope: VectorScope, per_lane: bool = False) -> Value:
        """Evaluate an index expression in `scope`: for the first lane, or with `per_lane` for each lane."""
        positions = dict(scope.positions)
        for axis in sorted(axes_in(expression)):
            if axis in self.lookups:
                positions[axis] = self.value(self.lookups[axis], scope)
            elif per_lane and axis == scope.vector_axis:
                positions[axis] = self.b.lane_indices() + positions[axis]
        (result,) = self.b.unify(self.frame.size(expression, positions))
        return result

    def stride(self, offset: Size, along: Axis | None) -> Size | None:
        """Return the stride of `offset` along an axis: 0 for no axis, and None if it is uneven or depends on data."""
        if along is None:
            return 0
        if any(along in self.free_axes[lookup] for lookup in self._lookups_in(offset)):
            return None
        return stride_along(offset, along)

    def value(self, n: int, scope: VectorScope) -> Value:
        """Return the value of term `n`, emitting it first unless `scope` already has it."""
        if n not in scope.values:
            scope.values[n] = self._emit(n, scope)
        return scope.values[n]

    def _emit(self, n: int, scope: VectorScope) -> Value:
        """Emit the operands of term `n`, and then the term itself."""
        term = self.body[n]
        if n in self.staged:
            return self.staged[n](scope)
        operands = [self.value(m, scope) for m in term.operands]
        match term:
            case Load():
                return self._load(term, scope)
            case Constant():
                number = float(term.literal) if term.dtype.is_float else int(term.literal)
                return self.b.constant(number, term.dtype)
            case IndexValue():
                return self.index(term.sizes[0], scope, per_lane=True)
            case Apply():
                return self._apply(n, term, operands, scope)
            case Select():
                holds = self._guards_hold(term.sizes, scope)
                return operands[0] if holds is None else self.b.where(holds, *operands)
        assert isinstance(term, Lookup), "a matmul gives its epilogue the accumulator"
        (index,) = operands
        return self._checked_index(n, term, index, scope)

    def _apply(self, n: int, term: Apply, operands: list[Value], scope: VectorScope) -> Value:
        m = CpuMath(self.frame, n, scope.mask)
        if isinstance(term.op, Quantize):
            return quantize(m, *operands)
        if sources := round_trip_operands(self.body, term):
            return round_trip(m, *(self.value(source, scope) for source in sources))
        result: Value = term.op.scalar(m, *operands)
        return result

    def _checked_index(self, n: int, term: Lookup, index: Value, scope: VectorScope) -> Value:
        """Wrap a negative index if the lookup allows that, and emit its bounds check."""
        extent = self.frame.size(term.axis.extent)
        position = self.b.where(index < 0, index + extent, index) if term.wraps else index
        out_of_range = (position < 0) | (position >= extent)
        self.frame.fail_if(in_active_lanes(out_of_range, scope.mask), n, index, extent)
        return position

    def _guards_hold(self, guards: Guards, scope: VectorScope) -> Mask:
        """Emit the condition that every guard is non-negative, or return None if they all provably are."""
        holds = None
        for guard in guards:
            if not at_least(scope.specialized(guard), 0):
                test = self._guard_holds(guard, scope)
                holds = test if holds is None else holds & test
        return holds

    def _guard_holds(self, guard: Size, scope: VectorScope) -> Value:
        b = self.b
        stride = self.stride(guard, scope.vector_axis)
        if stride in (1, -1) and scope.vector_axis and scope.guards_at is not None:
            return self.index(guard, VectorScope({**scope.positions, scope.vector_axis: scope.guards_at})) >= 0
        if self.is_uniform(guard, scope.vector_axis):
            return self.index(guard, scope) >= 0
        if stride not in (1, -1):
            return self.index(guard, scope, per_lane=True) >= 0
        # Only the lane at which it changes matters, and that fits 32 bits, which take half of the registers.
        at_first_lane = b.maximum(b.minimum(self.index(guard, scope), b.lanes), -b.lanes)
        lanes = b.lane_indices(DType.I32)
        return (
            lanes >= b.convert(-at_first_lane, DType.I32)
            if stride == 1
            else lanes <= b.convert(at_first_lane, DType.I32)
        )

    def is_uniform(self, guard: Size, vector_axis: Axis | None) -> bool:
        """Tell whether a guard is the same in all lanes, as where a concatenation's pieces are whole vectors."""
        if vector_axis is None:
            return True
        edge = self.edge(guard, vector_axis)
        # Vectors start at multiples of their width.
        return isinstance(edge, int) and edge % self.b.lanes == 0

    def edge(self, guard: Size, axis: Axis) -> Size | None:
        """Find the position along `axis` at which a guard starts or ceases to hold, if its stride is 1 or -1."""
        stride = self.stride(guard, axis)
        if stride not in (1, -1):
            return None
        return axis.expr - guard if stride == 1 else guard + axis.expr + 1

    def _load(self, term: Load, scope: VectorScope) -> Value:
        """Emit a load as a scalar, a contiguous vector or a gather, according to its stride across the lanes."""
        b = self.b
        buffer = self.frame.buffers[term.buffer]
        offset = term.sizes[0]
        if any(at_least(-1, scope.specialized(guard)) for guard in term.sizes[1:]):
            return b.constant(0, term.dtype)
        holds = self._guards_hold(term.sizes[1:], scope)
        stride = self.stride(offset, scope.vector_axis)
        if stride == 0 and holds is None:
            return buffer[self.index(offset, scope)]

        if stride == 1 and holds is not None and holds.lanes == 1:
            # A load whose mask is all off takes hundreds of cycles if its address is not mapped.
            vector = b.variable(b.constant(0, term.dtype, b.lanes))
            with b.when(holds):
                vector.value = buffer.load(self.index(offset, scope), scope.mask)
            return vector.value

        mask = holds
        varies_by_lane = stride != 0 or (holds is not None and holds.lanes > 1)
        if scope.mask is not None and varies_by_lane:
            mask = scope.mask if holds is None else holds & scope.mask
        if stride == 0 and mask is not None:
            element = b.variable(b.constant(0, term.dtype))
            at = self.index(offset, scope)
            with b.when(b.any(mask)):
                element.value = buffer[at]
            return element.value
        if mask is not None:
            mask = b.broadcast(mask)
        if stride == 1:
            return buffer.load(self.index(offset, scope), mask)
        if mask is None and isinstance(stride, int) and is_small_stride(stride):
            return buffer.load_strided(self.index(offset, scope), stride)
        if mask is None and isinstance(stride, Expr) and 1 < typical(stride) <= MAX_SMALL_STRIDE:
            return self._load_at_likely_stride(buffer, offset, scope, stride)
        return self._gather(buffer, offset, scope, mask, is_guarded=holds is not None)

    def _load_at_likely_stride(self, buffer: Pointer, offset: Size, scope: VectorScope, stride: Size) -> Value:
        """Load with shuffles if a dynamic `stride` is what it was in the example, as a count of colours will be."""
        b = self.b
        vector = b.variable(b.constant(0, buffer.dtype, b.lanes))
        with b.if_else(b.equal(self.frame.size(stride), typical(stride))) as (expected, other):
            with expected:
                vector.value = buffer.load_strided(self.index(offset, scope), typical(stride))
            with other:
                vector.value = buffer.gather(self.index(offset, scope, per_lane=True))
        return vector.value

    def _gather(self, buffer: Pointer, offset: Size, scope: VectorScope, mask: Mask, is_guarded: bool) -> Value:
        """Load a vector whose lanes are not consecutive: by their pattern where they have one, or else one by one."""
        axis = scope.vector_axis
        assert axis is not None

        def gather() -> Value:
            return buffer.gather(self.b.broadcast(self.index(offset, scope, per_lane=True)), mask)

        def evaluate(size: Size, position: Value) -> Value:
            return self.index(size, replace(scope, positions={**scope.positions, axis: position}))

        lookups = self._lookups_in(offset)
        is_looked_up = any(axis in self.free_axes[lookup] for lookup in lookups)
        if is_looked_up and mask is None:
            return permute_or_gather(self.b, buffer, self.b.broadcast(self.index(offset, scope, per_lane=True)))
        if is_guarded or is_looked_up:
            return gather()
        for lookup in lookups:  # Their values must be known in every branch.
            self.value(lookup, scope)
        index = LaneIndex(offset, axis, self.b.value(scope.positions[axis]), evaluate)
        return load_or_gather(self.b, buffer, index, mask, gather)

    def prefetch_loads(self, root: int, scope: VectorScope, along: Axis) -> None:
        """Prefetch what term `root` will load further `along` a loop, from each operand that is too large for L3."""
        for n in sorted(self.body.cone(root) - self.staged.keys()):
            if isinstance(load := self.body[n], Load) and len(load.sizes) == 1:
                self.prefetch(load.buffer, load.sizes[0], scope, along)

    def prefetch(self, buffer: int, offset: Size, scope: VectorScope, along: Axis) -> None:
        """Prefetch the vector at `offset` as it will be further `along` a loop, if the buffer is too large for L3."""
        pointer = self.frame.buffers[buffer]
        step = self.stride(offset, along)
        size = typical(product(axis.extent for axis in axes_in(offset))) * pointer.dtype.size
        is_streamed = step and self.stride(offset, scope.vector_axis) == 1 and not self._lookups_in(offset)
        if step is None or not is_streamed or size < MIN_PREFETCHED_BYTES:
            return
        ahead = max(PREFETCH_BYTES // pointer.dtype.size // max(abs(typical(step)), 1), MIN_PREFETCH_STEPS)
        at = self.index(offset, scope) + self.frame.size(step * ahead)
        for line in range(0, self.b.lanes, CACHE_LINE // pointer.dtype.size):
            pointer.prefetch(at + line)
