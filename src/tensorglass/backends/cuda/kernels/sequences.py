"""The kernels whose elements depend on the rest of their row: scans, sorting and recurrent layers."""

from tensorglass.backends.cuda.kernels.arithmetic import TritonMath, reduce
from tensorglass.backends.cuda.kernels.writer import F32, I32, I64, Integer, Value, Writer, block_size
from tensorglass.ir.pointwise import COMBINERS, neutral
from tensorglass.ir.sizes import Size, ceil_divide
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import RecurrenceKernel, ScanKernel, SortKernel


def emit_scan(w: Writer, kernel: ScanKernel) -> Size:
    row, column, m = kernel.row, kernel.column, TritonMath(w)
    wide, width = DType.F64 if kernel.dtype.is_float else I64, block_size(column.extent, 256)
    carried, own = w.block(nothing := neutral(kernel.combine, wide), wide), w.cast(w.task, I64)
    with w.loop(w.size(column.extent), width) as first:
        at, inside = w.span(first, width, 1, column.extent)
        x = m.convert(w.load(kernel.x.buffer, w.size(kernel.x.offset, {row: own, column: at}), inside), wide)
        x = w.let(f"tl.broadcast_to({x if inside is None else w.where(inside, x, nothing)}, (1, {width}))", wide)
        scanned = w.let(f"tl.associative_scan({x}, 1, _{kernel.combine})", wide)
        totals = COMBINERS[kernel.combine].scalar(m, carried, scanned)
        w.store(own * w.size(column.extent) + at, m.convert(totals, kernel.dtype), (1, width), inside)
        w.assign(carried, reduce(w, w.where(w.equal(w.lanes(width, 1), width - 1), totals, 0), "sum", 1))
    return row.extent


def emit_sort(w: Writer, kernel: SortKernel) -> Size:
    """Each key counts those that go before it. That is quadratic, but stable, and needs no memory."""
    row, column, side = kernel.row, kernel.column, block_size(kernel.column.extent, 64)
    counts = row.extent, ceil_divide(column.extent, side)
    number, block = w.split_task(*counts)

    def keys(at: Value, inside: Value | None) -> Value:
        return w.load(kernel.keys.buffer, w.size(kernel.keys.offset, {row: number, column: at}), inside)

    mine, is_mine = w.span(block, side, 0, column.extent, side)
    own, earlier = keys(mine, is_mine), w.block(0, I32, {0: side, 1: side})
    with w.loop(w.size(column.extent), side) as first:
        others, inside = w.span(first, side, 1, column.extent)
        theirs = keys(others, inside)
        goes_before = (theirs < own) | (w.equal(theirs, own) & (others < mine))
        w.assign(earlier, earlier + w.cast(goes_before if inside is None else goes_before & inside, I32))
    place, count = reduce(w, earlier, "sum", 1), w.size(kernel.count)
    w.store(w.cast(number, I64) * count + place, w.cast(mine, I64), (side, 1), is_mine, place < count)
    return counts[0] * counts[1]


def emit_recurrence(w: Writer, kernel: RecurrenceKernel) -> Size:
    """A program runs every step of one sequence, and reads the step before back from the result."""
    cell, features, side, row = (
        kernel.cell,
        w.size(kernel.features),
        block_size(kernel.features, 32),
        w.cast(w.task, I64),
    )
    with w.loop(w.size(kernel.time.extent)) as step:
        time, length = w.cast(w.as_block(step), I64), w.size(kernel.features * cell.states)
        here, stride = {kernel.row: row, kernel.time: time}, length * w.size(kernel.row.extent)

        def before(at: Integer, inside: Value | None) -> Value:
            initial = w.load(kernel.initial.buffer, w.size(kernel.initial.offset, here) + at, inside)
            return w.where(time > 0, w.load(0, (time - 1) * stride + row * length + at, inside, time > 0), initial)

        with w.loop(features, side) as first:
            at, inside = w.span(first, side, 1, kernel.features)
            columns = [at + gate * features for gate in range(cell.gates)]
            sums = [w.block(0, F32, {0: side, 1: side}) for _ in columns]
            with w.loop(features, side) as start:
                terms, is_term = w.span(start, side, 0, kernel.features)
                hidden = before(terms, is_term)
                for total, column in zip(sums, columns, strict=True):
                    weights = w.load(kernel.weights.buffer, terms * kernel.panel_width + column, inside, is_term)
                    w.assign(total, total + hidden * weights)
            x, bias = (
                [w.load(a.buffer, w.size(a.offset, here) + n, inside) for n in columns]
                for a in (kernel.inputs, kernel.bias)
            )
            h = [reduce(w, total, "sum", 0) + added for total, added in zip(sums, bias, strict=True)]
            states = [before(at + n * features, inside) for n in range(cell.states)]
            for n, state in enumerate(cell.step(TritonMath(w), x, h, states)):
                w.store(time * stride + row * length + n * features + at, state, (1, side), inside)
        w.barrier()
    return kernel.row.extent
