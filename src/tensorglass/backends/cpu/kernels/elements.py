"""Emits a fused kernel's terms, each in the outermost loop where its value is known."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tensorglass.backends.cpu.builder import Integer, Mask, Value
from tensorglass.backends.cpu.kernels import vector_math
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.ir.pointwise import COMBINERS, neutral
from tensorglass.ir.sizes import Axis, Size, axes_in, interval, stride_along
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import Store
from tensorglass.schedule.terms import Apply, Choose, Constant, Guards, Load, Lookup, Position, Reduction

# A float32 sum's error grows with the terms that each lane adds. Past this many, it is kept in float64.
MAX_FLOAT32_TERMS = 256

_OWN = {"exp": vector_math.exp, "log": vector_math.log, "tanh": vector_math.tanh, "erf": vector_math.erf}
_INSTRUCTIONS = {"sqrt", "fabs", "copysign", "floor", "ceil", "trunc", "rint"}


@dataclass
class VectorScope:
    """A place in a nest of loops. Lanes run along the axis `vector`, from its position on."""

    positions: dict[Axis, Integer] = field(default_factory=dict)
    values: dict[int, Value] = field(default_factory=dict)
    vector: Axis | None = None
    mask: Mask = None


class CpuMath:
    """The `Math` of pointwise formulas, for the term numbered `check`."""

    def __init__(self, frame: KernelFrame, check: int = 0, mask: Mask = None) -> None:
        self.frame, self.b, self.check, self.mask = frame, frame.b, check, mask

    def where(self, condition: Any, then: Any, otherwise: Any) -> Value:
        return self.b.where(condition, then, otherwise)

    def equal(self, x: Any, y: Any) -> Value:
        return self.b.equal(x, y)

    def reinterpret(self, x: Value, dtype: DType) -> Value:
        return self.b.reinterpret(x, dtype)

    def convert(self, x: Value, dtype: DType) -> Value:
        wide = self.b.convert(vector_math.widen(self.b, x) if x.dtype.is_half else x, dtype.arithmetic)
        return vector_math.narrow(self.b, wide, dtype) if dtype.is_half else wide

    def quotient(self, x: Value, y: Value) -> Value:
        b, zero = self.b, self.b.equal(y, 0)
        self.frame.fail_if(zero & self.mask if y.lanes > 1 and self.mask is not None else zero, self.check, y, -1)
        if not x.dtype.is_signed:
            return x // b.where(zero, 1, y)
        negates = b.equal(y, -1)  # Dividing the lowest integer by -1 would trap.
        return b.where(negates, -x, b.binary("quotient", x, b.where(zero | negates, 1, y)))

    def normal_cdf(self, x: Value) -> Value:
        if x.dtype is DType.F32:
            return vector_math.normal_cdf(self.b, x)
        return self.function("erfc", x * -math.sqrt(0.5)) * 0.5

    def function(self, name: str, *operands: Value) -> Value:
        if name in _OWN and operands[0].dtype is DType.F32:
            return _OWN[name](self.b, *operands)
        return self.b.intrinsic(name, *operands) if name in _INSTRUCTIONS else self.b.library_call(name, *operands)


class VectorTermEmitter:
    def __init__(self, frame: KernelFrame, store: Store) -> None:
        self.frame, self.b, self.store, self.body = frame, frame.b, store, store.body
        self.needs, self.free = self.body.needs(), self.body.free_axes()
        self.lookups = {term.axis: n for n, term in enumerate(self.body) if isinstance(term, Lookup)}
        # The terms that the store itself uses: its value, and the lookups in its offset.
        self.roots = [store.value, *sorted(self.lookups[a] for a in axes_in(store.offset) if a in self.lookups)]
        # Called in each turn of the fold with that number, after its operand is computed.
        self.taps: dict[int, Callable[[VectorScope], None]] = {}

    def hoist(self, roots: list[int], scope: VectorScope, without: Axis) -> None:
        """Before a loop along `without`, emit whatever `roots` need that does not change along it."""
        known = frozenset(scope.positions) - {without}
        pending, seen = [(root, known) for root in roots], set()
        while pending:
            n, known = item = pending.pop()
            if item in seen or (n in scope.values and self.free[n] <= known):
                continue
            seen.add(item)
            if self.free[n] <= known:
                self.value(n, scope)
            else:
                term = self.body[n]
                pending += [(m, known - {term.axis} if isinstance(term, Reduction) else known) for m in self.needs[n]]

    def enter(
        self, scope: VectorScope, axis: Axis, position: Integer, vector: bool = False, mask: Mask = None
    ) -> VectorScope:
        values = {n: value for n, value in scope.values.items() if axis not in self.free[n]}
        lanes = (axis, mask) if vector else (None, None) if scope.vector == axis else (scope.vector, scope.mask)
        return VectorScope({**scope.positions, axis: position}, values, *lanes)

    def write(self, scope: VectorScope, value: Value | None = None) -> None:
        value = self.value(self.store.value, scope) if value is None else value
        out, offset = self.frame.buffers[0], self.store.offset
        if scope.vector is None:
            out[self.size(offset, scope)] = value
        elif self.stride(offset, scope.vector) == 1:
            out.store(self.size(offset, scope), value, scope.mask)
        else:
            out.scatter(self.b.broadcast(self.size(offset, scope, each_lane=True)), value, scope.mask)

    def size(self, size: Size, scope: VectorScope, each_lane: bool = False) -> Value:
        positions = dict(scope.positions)
        for axis in sorted(axes_in(size)):
            if axis in self.lookups:
                positions[axis] = self.value(self.lookups[axis], scope)
            elif each_lane and axis == scope.vector:
                positions[axis] = self.b.lane_indices() + positions[axis]
        return self.b.unify(self.frame.size(size, positions))[0]

    def stride(self, offset: Size, along: Axis | None) -> Size | None:
        if along is None:
            return 0
        looked_up = (self.free[self.lookups[axis]] for axis in axes_in(offset) if axis in self.lookups)
        return None if any(along in free for free in looked_up) else stride_along(offset, along)

    def value(self, n: int, scope: VectorScope) -> Value:
        if n not in scope.values:
            scope.values[n] = self._emit(n, scope)
        return scope.values[n]

    def _emit(self, n: int, scope: VectorScope) -> Value:
        b, term = self.b, self.body[n]
        if isinstance(term, Reduction):
            return self._fold(n, term, scope)
        operands = [self.value(m, scope) for m in term.operands]
        match term:
            case Load():
                return self._load(term, scope)
            case Constant():
                return b.constant((float if term.dtype.is_float else int)(term.literal), term.dtype)
            case Position():
                return self.size(term.sizes[0], scope, each_lane=True)
            case Apply():
                result: Value = term.op.scalar(CpuMath(self.frame, n, scope.mask), *operands)
                return result
            case Choose():
                holds = self._holds(term.sizes, scope)
                return operands[0] if holds is None else b.where(holds, *operands)
        assert isinstance(term, Lookup), "a matmul gives its epilogue the product"
        (index,), extent = operands, self.frame.size(term.axis.extent)
        position = b.where(index < 0, index + extent, index) if term.wraps else index
        bad = (position < 0) | (position >= extent)
        self.frame.fail_if(bad & scope.mask if bad.lanes > 1 and scope.mask is not None else bad, n, index, extent)
        return position

    def _holds(self, guards: Guards, scope: VectorScope) -> Mask:
        holds = None
        for guard in guards:
            test = self.size(guard, scope, each_lane=True) >= 0
            holds = test if holds is None else holds & test
        return holds

    def _load(self, term: Load, scope: VectorScope) -> Value:
        b, buffer, offset = self.b, self.frame.buffers[term.buffer], term.sizes[0]
        holds, stride = self._holds(term.sizes[1:], scope), self.stride(offset, scope.vector)
        if stride == 0 and holds is None:
            return buffer[self.size(offset, scope)]
        mask = holds
        if scope.mask is not None and (stride != 0 or (holds is not None and holds.lanes > 1)):
            mask = scope.mask if holds is None else holds & scope.mask
        if stride == 0 and mask is not None:
            element, at = b.variable(b.constant(0, term.dtype)), self.size(offset, scope)
            with b.when(b.any(mask)):
                element.value = buffer[at]
            return element.value
        mask = None if mask is None else b.broadcast(mask)
        if stride == 1:
            return buffer.load(self.size(offset, scope), mask)
        return buffer.gather(b.broadcast(self.size(offset, scope, each_lane=True)), mask)

    def _fold(self, n: int, term: Reduction, scope: VectorScope) -> Value:
        """A fold that differs from lane to lane is a plain loop. Any other has the lanes to itself."""
        b, (operand,), extent = self.b, term.operands, self.frame.size(term.axis.extent)
        self.hoist([operand], scope, term.axis)
        per_lane = scope.vector in self.free[n]
        long = interval(term.axis.extent)[1] > MAX_FLOAT32_TERMS * (1 if per_lane else b.lanes)
        dtype = DType.F64 if term.combine == "sum" and term.dtype is DType.F32 and long else term.dtype
        start = b.constant(neutral(term.combine, dtype), dtype, b.lanes)
        total = b.variable(start)

        def combine(x: Value, y: Value) -> Value:
            result: Value = COMBINERS[term.combine].scalar(CpuMath(self.frame), x, y)
            return result

        def add(inner: VectorScope, mask: Mask) -> None:
            value = b.convert(self.value(operand, inner), dtype)
            total.value = combine(value if mask is None else b.where(mask, value, start), total.value)
            if n in self.taps:
                self.taps[n](inner)

        if per_lane:
            with b.loop(extent) as position:
                add(self.enter(scope, term.axis, position), None)
            return b.convert(total.value, term.dtype)
        for position, mask in b.vectors(extent):
            add(self.enter(scope, term.axis, position, vector=True, mask=mask), mask)
        return b.convert(b.reduce_lanes(total.value, combine), term.dtype)
