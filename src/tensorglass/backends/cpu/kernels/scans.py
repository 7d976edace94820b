"""Scan kernels, such as `cumsum` and `cummax`, along rows or down columns. Each computes its own operand."""

from contextlib import nullcontext

from tensorglass.backends.cpu.builder import Integer, Mask, Value
from tensorglass.backends.cpu.kernels.elements import VectorScope, VectorTermEmitter
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.loop_tasks import split_columns, split_rows
from tensorglass.backends.cpu.kernels.pointwise import CpuMath
from tensorglass.backends.cpu.kernels.reductions import STEPS_PER_BLOCK
from tensorglass.ir.pointwise import TRANSCENDENTAL
from tensorglass.ir.reductions import scan_accumulator_type, scan_identity, scan_step
from tensorglass.ir.sizes import Axis, ceil_divide, interval, minimum, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import ScanKernel

# Up to this length, a row takes less time element by element than as one masked vector.
MAX_SCALAR_ROW = 6
# The instructions for each element of a scan within registers, beside those of its operand.
SCAN_COST = 8


def emit_scan(frame: KernelFrame, kernel: ScanKernel) -> CpuWorkload:
    """Emit an inclusive scan. A task takes a block of rows, or for a scan down columns a strip of those."""
    scan = _ScanEmitter(frame, kernel)
    return scan.along_rows() if kernel.across is None else scan.down_columns(kernel.across)


class _ScanEmitter:
    """Emits the loops of one scan kernel."""

    def __init__(self, frame: KernelFrame, kernel: ScanKernel) -> None:
        self.frame = frame
        self.b = frame.b
        self.kernel = kernel
        self.terms = VectorTermEmitter(frame, kernel.store)
        self.dtype = scan_accumulator_type(kernel.combine, kernel.store.dtype)
        self.length = frame.size(kernel.column.extent)
        self.cost = self.terms.cost() + SCAN_COST * (TRANSCENDENTAL if kernel.combine == "logsumexp" else 1)

    def along_rows(self) -> CpuWorkload:
        b = self.b
        kernel = self.kernel
        rows = split_rows(kernel.row.extent, kernel.column.extent)
        first_row, end_row = rows.range(self.frame, self.frame.task)
        with b.when(b.equal(self.length, 0)):  # Nothing may be hoisted out of an empty row.
            b.return_early()
        with b.loop(end_row, start=first_row) as row:
            scope = VectorScope({kernel.row: row})
            self.terms.hoist(self.terms.roots, scope, kernel.column)
            if typical(kernel.column.extent) > MAX_SCALAR_ROW or self.cost >= TRANSCENDENTAL:
                self._scan_long_row(scope)
            elif isinstance(self.length, int):
                self._scan_short_row(scope)
            else:
                with b.if_else(self.length <= MAX_SCALAR_ROW) as (short, long):
                    with short:
                        self._scan_short_row(scope)
                    with long:
                        self._scan_long_row(scope)
        return CpuWorkload(tasks=rows.parts, work=kernel.row.extent * kernel.column.extent * self.cost)

    def _scan_short_row(self, scope: VectorScope) -> None:
        b = self.b
        total = b.variable(self._identity(1))

        def add(position: Integer) -> None:
            inner = self.terms.enter(scope, self.kernel.column, position)
            element = b.convert(self.terms.value(self.kernel.store.value, inner), self.dtype)
            total.value = self._step(total.value, element)
            self._write(inner, total.value)

        if isinstance(self.length, int):
            for n in range(self.length):
                add(n)
        else:
            with b.loop(self.length) as position:
                add(position)

    def _scan_long_row(self, scope: VectorScope) -> None:
        if self.kernel.store.dtype is DType.F64 and self.kernel.combine in ("sum", "prod"):
            # With no wider type to accumulate in, another order would round differently, and not monotonically.
            self._scan_row_in_order(scope)
        else:
            # One register holds at most 8 factors of float32, whose product can't overflow float64.
            with self.b.vectors_of(self.b.lanes // max(self.dtype.size // 4, 1)):
                self._scan_row_in_registers(scope)

    def _scan_row_in_registers(self, scope: VectorScope) -> None:
        """Scan each vector by itself, and then combine it with the total of those before it."""
        b = self.b
        combine = self.kernel.combine
        carry = b.variable(self._identity(b.lanes))
        for at, mask in b.vectors(self.length):
            inner = self.terms.enter(scope, self.kernel.column, at, vectorized=True, mask=mask)
            x = self._operand(inner)
            result = b.variable(carry.value)
            # A running extreme seldom changes, and a vector that stays short of it needs no scan.
            may_skip = combine in ("max", "min") and mask is None
            with b.when(b.any(~self._falls_short(x, carry.value))) if may_skip else nullcontext():
                scanned = self._scan_vector(x)
                result.value = self._step(carry.value, scanned)
                carry.value = self._step(carry.value, b.shuffle(scanned, None, [b.lanes - 1] * b.lanes))
            self._write(inner, result.value)

    def _falls_short(self, x: Value, extreme: Value) -> Value:
        """Emit the mask of the lanes that leave a running extreme as it is. An equal float may be the other zero."""
        low, high = (x, extreme) if self.kernel.combine == "max" else (extreme, x)
        return low < high if x.dtype.is_float else low <= high

    def _scan_vector(self, x: Value) -> Value:
        """Scan the lanes of one vector, in log2(lanes) steps."""
        b = self.b
        _, longest = interval(self.kernel.column.extent)
        shift = 1
        while shift < min(b.lanes, longest):
            # Shifting zeros in would become `vexpand`, which on Zen 4 waits for its destination's old value.
            rotated = b.shuffle(x, None, [(lane - shift) % b.lanes for lane in range(b.lanes)])
            x = b.where(b.lane_indices(DType.I32) >= shift, self._step(rotated, x), x)
            shift *= 2
        return x

    def _scan_row_in_order(self, scope: VectorScope) -> None:
        """Compute the operand a vector at a time, and combine its elements one after the other."""
        b = self.b
        total = b.variable(self._identity(1))
        elements = b.stack_array(self.dtype, b.lanes)

        def add(position: Integer, element: Value) -> None:
            total.value = self._step(total.value, element)
            self._write(self.terms.enter(scope, self.kernel.column, position), total.value)

        for at, mask in b.vectors(self.length):
            x = self._operand(self.terms.enter(scope, self.kernel.column, at, vectorized=True, mask=mask))
            if mask is None:
                for lane in range(b.lanes):
                    add(at + lane, b.lane(x, lane))
            else:
                elements.store(0, x)
                with b.loop(self.length, start=at) as position:
                    add(position, elements[position - at])

    def down_columns(self, across: Axis) -> CpuWorkload:
        """Give each lane a column. The totals are kept in scratch space, so that rows are read a few at a time."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        strips = split_columns(across.extent, kernel.column.extent, other_tasks=kernel.row.extent, is_swept=True)
        width = minimum(strips.largest, across.extent)
        rows = split_rows(kernel.row.extent, kernel.column.extent * width, other_tasks=strips.parts)
        row_block, strip = frame.unravel_task(rows.parts, strips.parts)
        first_row, end_row = rows.range(frame, row_block)
        start, stop = strips.range(frame, strip)
        totals = frame.book("totals", ceil_divide(width, b.lanes) * b.lanes, self.dtype)

        def scan_block(scope: VectorScope, first: Value, at: Value, mask: Mask) -> None:
            column_scope = self.terms.enter(scope, across, at, vectorized=True, mask=mask)
            self.terms.hoist(self.terms.roots, column_scope, kernel.column)
            total = b.variable(totals.load(at - start))
            with b.loop(b.minimum(first + STEPS_PER_BLOCK, self.length), start=first) as position:
                inner = self.terms.enter(column_scope, kernel.column, position)
                total.value = self._step(total.value, self._operand(inner))
                self._write(inner, total.value)
            totals.store(at - start, total.value)

        with b.loop(end_row, start=first_row) as row:
            with b.loop(stop, start, b.lanes) as at:
                totals.store(at - start, self._identity(b.lanes))
            with b.loop(self.length, step=STEPS_PER_BLOCK) as first:
                for at, mask in b.vectors(stop, start, has_tail=across.extent % b.lanes != 0):
                    scan_block(VectorScope({kernel.row: row}), first, at, mask)
        elements = kernel.row.extent * kernel.column.extent * across.extent
        return CpuWorkload(tasks=rows.parts * strips.parts, work=elements * self.cost)

    def _identity(self, lanes: int) -> Value:
        return self.b.constant(scan_identity(self.kernel.combine, self.dtype), self.dtype, lanes)

    def _operand(self, scope: VectorScope) -> Value:
        return self.b.broadcast(self.b.convert(self.terms.value(self.kernel.store.value, scope), self.dtype))

    def _step(self, earlier: Value, later: Value) -> Value:
        result: Value = scan_step(CpuMath(self.frame), self.kernel.combine, earlier, later)
        return result

    def _write(self, scope: VectorScope, total: Value) -> None:
        self.terms.write(scope, self.b.convert(total, self.kernel.store.dtype))
