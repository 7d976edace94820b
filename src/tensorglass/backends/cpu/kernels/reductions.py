"""Emits the loops of the reductions in a loop kernel's body."""

from collections.abc import Callable
from functools import partial

from tensorglass.backends.cpu.builder import Integer, Value
from tensorglass.backends.cpu.kernels.elements import VectorScope, VectorTermEmitter
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.backends.cpu.kernels.pointwise import CpuMath
from tensorglass.ir.pointwise import COMBINERS, TRANSCENDENTAL, Cast, Formula, Where, reduction_identity
from tensorglass.ir.sizes import interval, typical
from tensorglass.ir.strides import is_small_stride
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import Store
from tensorglass.schedule.terms import Apply, IndexValue, Load, Reduction

# A float32 sum's error grows with the elements that each lane adds. From this many on, it is accumulated in float64.
MAX_FLOAT32_TERMS = 256
# The steps that a lane takes at a time. Such a block of a long float32 sum is added up in float32.
STEPS_PER_BLOCK = 8
# The vectors that a reduction along a row takes at a time, whose independent operations hide each other's latency.
UNROLLED_VECTORS = 4
# A shorter row would spend most of its time in the remainder of that loop.
MIN_UNROLLED_LENGTH = 256


class ReducingEmitter(VectorTermEmitter):
    """An emitter of terms that also emits a loop for each reduction among them."""

    def __init__(self, frame: KernelFrame, store: Store) -> None:
        super().__init__(frame, store)
        # By a reduction's number, a function that is called in its loop body, after its operand is computed.
        self.reduction_hooks: dict[int, Callable[[VectorScope], None]] = {}

    def reductions(self) -> dict[int, Reduction]:
        return {n: term for n, term in enumerate(self.body) if isinstance(term, Reduction)}

    def _emit(self, n: int, scope: VectorScope) -> Value:
        term = self.body[n]
        if isinstance(term, Reduction) and n not in self.staged:
            return self._reduce(n, term, scope)
        return super()._emit(n, scope)

    def _reduce(self, n: int, term: Reduction, scope: VectorScope) -> Value:
        """Emit the loop of a reduction.

        If its result differs from lane to lane, each lane reduces its own elements, one in each iteration. Otherwise
        the loop is vectorized along the reduced axis, and ends with a horizontal reduction.
        """
        self.hoist(list(term.operands), scope, term.axis)
        if scope.vector_axis in self.free_axes[n]:
            total = self._reduce_in_lanes(n, term, scope)
        elif isinstance(term.axis.extent, int) and is_small_stride(term.axis.extent) and n not in self.reduction_hooks:
            total = self._reduce_scalars(term, scope)
        else:
            total = self._reduce_across_lanes(n, term, scope)
        return self.b.convert(total, term.dtype)

    def steps(self, term: Reduction, scope: VectorScope) -> Integer:
        """Count the elements that a reduction combines in `scope`."""
        return self.index(term.sizes[0], scope) if term.sizes else self.frame.size(term.axis.extent)

    def lane_identity(self, term: Reduction) -> Value:
        """Make the accumulator with which each lane starts a reduction of its own."""
        return self._identity(term, _accumulator_type(term, lanes=1))

    def _identity(self, term: Reduction, dtype: DType) -> Value:
        return self.b.constant(reduction_identity(term.combine, dtype), dtype, self.b.lanes)

    def _combine(self, term: Reduction, x: Value, y: Value) -> Value:
        result: Value = COMBINERS[term.combine].scalar(CpuMath(self.frame), x, y)
        return result

    def _operand(self, n: int, scope: VectorScope) -> Value:
        """Compute the operand of reduction `n` in its loop body."""
        value = self.value(self.body[n].operands[0], scope)
        if n in self.reduction_hooks:
            self.reduction_hooks[n](scope)
        term = self.body[n]
        assert isinstance(term, Reduction)
        self.prefetch_loads(term.operands[0], scope, term.axis)
        return self.b.broadcast(value)

    def _reduce_scalars(self, term: Reduction, scope: VectorScope) -> Value:
        """Reduce a few elements one by one, in the order in which a lane would."""
        total = self.b.constant(reduction_identity(term.combine, term.dtype), term.dtype)
        for position in range(typical(term.axis.extent)):
            total = self._combine(term, self.value(term.operands[0], self.enter(scope, term.axis, position)), total)
        return total

    def _reduce_in_lanes(self, n: int, term: Reduction, scope: VectorScope) -> Value:
        b = self.b
        steps = self.steps(term, scope)
        identity = self.lane_identity(term)
        if identity.dtype is term.dtype:
            return self.reduce_steps(n, scope, (0, steps), identity)
        total = b.variable(identity)
        with b.loop(steps, step=STEPS_PER_BLOCK) as first:
            total.value = self.reduce_steps(n, scope, (first, b.minimum(first + STEPS_PER_BLOCK, steps)), total.value)
        return total.value

    def reduce_steps(self, n: int, scope: VectorScope, steps: tuple[Integer, Integer], total: Value) -> Value:
        """Take each lane through a range of the steps of reduction `n`, and combine those with its `total` so far."""
        b = self.b
        term = self.body[n]
        assert isinstance(term, Reduction)
        first, end = steps
        widens = total.dtype is not term.dtype
        accumulator = b.variable(self._identity(term, term.dtype) if widens else total)
        with b.loop(end, start=first) as position:
            operand = self._operand(n, self.enter(scope, term.axis, position))
            accumulator.value = self._combine(term, operand, accumulator.value)
        return total + b.convert(accumulator.value, total.dtype) if widens else accumulator.value

    def _reduce_across_lanes(self, n: int, term: Reduction, scope: VectorScope) -> Value:
        b = self.b
        steps = self.steps(term, scope)
        identity = self._identity(term, _accumulator_type(term, lanes=b.lanes))
        total = b.variable(identity)
        done: Integer = 0
        if self._can_unroll(term):
            done = steps - steps % (UNROLLED_VECTORS * b.lanes)
            total.value = self._reduce_unrolled(n, term, scope, done, identity)
        for position, mask in b.vectors(steps - done):
            inner = self.enter(scope, term.axis, position + done, vectorized=True, mask=mask)
            value = b.convert(self._operand(n, inner), identity.dtype)
            total.value = self._combine(term, value if mask is None else b.where(mask, value, identity), total.value)
        return b.reduce_lanes(total.value, partial(self._combine, term))

    def _reduce_unrolled(self, n: int, term: Reduction, scope: VectorScope, steps: Integer, identity: Value) -> Value:
        """Reduce the first `steps` elements to one vector, in a loop that takes several vectors at a time."""
        b = self.b
        stride = UNROLLED_VECTORS * b.lanes

        def folded(x: Value) -> Value:
            while x.lanes > identity.lanes:
                half = x.lanes // 2
                x = self._combine(term, b.shuffle(x, None, range(half)), b.shuffle(x, None, range(half, x.lanes)))
            return x

        def reduce_range(start: Integer, stop: Integer) -> Value:
            with b.vectors_of(stride):
                total = b.variable(self._identity(term, term.dtype))
                with b.loop(stop, start, stride) as position:
                    value = self._operand(n, self.enter(scope, term.axis, position, vectorized=True))
                    total.value = self._combine(term, value, total.value)
            return folded(total.value)

        if identity.dtype is term.dtype:
            return reduce_range(0, steps)
        block = STEPS_PER_BLOCK * stride
        total = b.variable(identity)
        with b.loop(steps, step=block) as start:
            total.value += b.convert(reduce_range(start, b.minimum(start + block, steps)), identity.dtype)
        return total.value

    def _can_unroll(self, term: Reduction) -> bool:
        """Tell whether a reduction is long, and its loop is so simple that the latency of combining would bound it."""

        def is_simple(n: int) -> bool:
            inner = self.body[n]
            if isinstance(inner, Apply):
                return isinstance(inner.op, Formula | Cast | Where) and inner.op.cost < TRANSCENDENTAL
            is_plain = isinstance(inner, Load | IndexValue) and len(inner.sizes) == 1
            return is_plain and (n in self.staged or self.stride(inner.sizes[0], term.axis) == 1)

        in_loop = (n for n in self.body.cone(term.operands[0]) if term.axis in self.free_axes[n])
        return typical(term.axis.extent) >= MIN_UNROLLED_LENGTH and all(map(is_simple, in_loop))


def _accumulator_type(term: Reduction, lanes: int) -> DType:
    """Choose the type to accumulate in, when `lanes` lanes share a reduction: float64 for a long float32 sum."""
    _, max_extent = interval(term.axis.extent)
    is_long = max_extent >= MAX_FLOAT32_TERMS * lanes
    if term.combine == "sum" and term.dtype is DType.F32 and is_long:
        return DType.F64
    return term.dtype
