"""The kernels that walk over rows: fused pointwise work and reductions, and scans."""

from tensorglass.backends.cpu.builder import Integer, Value
from tensorglass.backends.cpu.kernels.elements import CpuMath, VectorScope, VectorTermEmitter
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.ir.pointwise import COMBINERS, TRANSCENDENTAL, neutral
from tensorglass.ir.sizes import Size, ceil_divide, interval, maximum, product, stride_along
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import LoopKernel, ScanKernel
from tensorglass.schedule.terms import Apply, Load, Reduction

# Elements in a task: a few microseconds, against the tenth of one that claiming it takes. A multiple of any width.
TASK_ELEMENTS = 8192
# Columns in a task when each is a fold down the rows, and so costs many elements.
FOLDED_COLUMNS = 256
MAX_SCALAR_COLUMNS = 4


def rows_per_task(elements_per_row: Size) -> Size:
    return maximum(1, TASK_ELEMENTS // maximum(elements_per_row, 1))


def emit_loops(frame: KernelFrame, kernel: LoopKernel) -> CpuWorkload:
    b, row, column, body = frame.b, kernel.row, kernel.column, kernel.store.body
    elements = VectorTermEmitter(frame, kernel.store)
    folds = [(term, free) for term, free in zip(body, elements.free, strict=True) if isinstance(term, Reduction)]
    folded = sum(term.axis.extent * (column.extent if column in free else 1) for term, free in folds)
    per_row = column.extent + folded
    cost = sum(term.op.cost if isinstance(term, Apply) else 1 for term in body)
    work = row.extent * per_row * cost

    # A row that has a fold of its own stays whole, or each part would repeat the fold.
    whole_rows = kernel.ordered or any(column not in free for _, free in folds)
    span = FOLDED_COLUMNS if folds else TASK_ELEMENTS
    parts = 1 if whole_rows or interval(column.extent)[1] <= span else ceil_divide(column.extent, span)
    height = maximum(row.extent, 1) if kernel.ordered else rows_per_task(per_row)
    blocks = ceil_divide(row.extent, height)
    block, part = frame.split_task(blocks, parts)
    start: Integer = 0
    stop = frame.size(column.extent)
    if parts != 1:
        start, stop = part * span, b.minimum(part * span + span, stop)

    kept = _keep_in_output(elements, kernel)
    first = block * frame.size(height)
    with b.loop(b.minimum(first + frame.size(height), frame.size(row.extent)), first) as position:
        scope = VectorScope({row: position})
        if not isinstance(column.extent, int):
            with b.when(b.equal(stop, 0)):  # Nothing may be hoisted out of an empty row.
                b.return_early()
        elements.hoist(elements.roots, scope, column)
        # Lanes that may meet at one address would lose updates.
        if _is_better_unvectorized(elements, kernel) or (
            kernel.ordered and elements.stride(kernel.store.offset, column) != 1
        ):
            with b.loop(stop, start) as at:
                _write(elements, kernel, elements.enter(scope, column, at))
        else:
            for at, mask in b.vectors(stop, start, has_tail=column.extent % b.lanes != 0):
                inner = elements.enter(scope, column, at, vector=True, mask=mask)
                if kept is not None:
                    inner.values[kept] = _read_output(elements, inner)
                _write(elements, kernel, inner)
    return CpuWorkload(blocks * parts, work)


def _is_better_unvectorized(elements: VectorTermEmitter, kernel: LoopKernel) -> bool:
    """A gather takes as long for three lanes, such as an image's colours, as for all."""
    column, body = kernel.column, kernel.store.body
    if (
        not isinstance(column.extent, int)
        or column.extent > MAX_SCALAR_COLUMNS
        or any(isinstance(t, Reduction) for t in body)
    ):
        return column.extent == 1
    return column.extent == 1 or any(
        elements.stride(t.sizes[0], column) not in (0, 1) for t in body if isinstance(t, Load)
    )


def _read_output(elements: VectorTermEmitter, scope: VectorScope) -> Value:
    out, offset = elements.frame.buffers[0], elements.size(elements.store.offset, scope)
    return out[offset] if scope.vector is None else out.load(offset, scope.mask)


def _write(elements: VectorTermEmitter, kernel: LoopKernel, scope: VectorScope) -> None:
    value = elements.value(kernel.store.value, scope)
    if kernel.combine:
        value = COMBINERS[kernel.combine].scalar(CpuMath(elements.frame), _read_output(elements, scope), value)
    elements.write(scope, value)


def _keep_in_output(elements: VectorTermEmitter, kernel: LoopKernel) -> int | None:
    """Park a costly value that a fold and the store both need, such as softmax's powers, in the output's row."""
    store, body = kernel.store, kernel.store.body
    if kernel.column.extent == 1 or stride_along(store.offset, kernel.column) != 1:
        return None
    stored = body.cone(store.value)
    for number, fold in enumerate(body):
        if isinstance(fold, Reduction) and fold.axis == kernel.column and elements.free[number] <= {kernel.row}:
            for n in sorted(stored & body.cone(fold.operands[0]), reverse=True):
                term = body[n]
                costly = isinstance(term, Apply) and term.op.cost >= TRANSCENDENTAL
                if costly and term.dtype is store.dtype and kernel.column in elements.free[n]:
                    if _reads_own_row_later(elements, number, n):
                        return None
                    elements.taps[number] = lambda scope: elements.write(scope, elements.value(n, scope))  # noqa: B023
                    return n
    return None


def _reads_own_row_later(elements: VectorTermEmitter, fold: int, parked: int) -> bool:
    """The output may be in the place of an operand, which parking a value would then destroy too early."""
    store, pending, seen = elements.store, list(elements.roots), {fold, parked}
    while pending:
        if (n := pending.pop()) not in seen:
            seen.add(n)
            if isinstance(term := store.body[n], Load) and term.sizes[0] == store.offset:
                return True
            pending += elements.needs[n]
    return False


def emit_scan(frame: KernelFrame, kernel: ScanKernel) -> CpuWorkload:
    b, row, column = frame.b, kernel.row, kernel.column
    wide = DType.F64 if kernel.dtype.is_float else kernel.dtype  # As PyTorch does on the CPU.
    height, length = rows_per_task(column.extent), frame.size(column.extent)
    first = frame.task * frame.size(height)
    with b.loop(b.minimum(first + frame.size(height), frame.size(row.extent)), first) as position:
        total = b.variable(b.constant(neutral(kernel.combine, wide), wide))
        with b.loop(length) as at:
            element = b.convert(frame.at(kernel.x, {row: position, column: at})[0], wide)
            total.value = COMBINERS[kernel.combine].scalar(CpuMath(frame), total.value, element)
            frame.buffers[0][position * length + at] = b.convert(total.value, kernel.dtype)
    return CpuWorkload(ceil_divide(row.extent, height), product([row.extent, column.extent, b.lanes]))
