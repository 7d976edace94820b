"""The fused pointwise work that turns a tile of sums into results."""

from tensorglass.backends.cpu.builder import Integer, Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.backends.cpu.kernels.elements import VectorScope, VectorTermEmitter
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.ir.sizes import axes_in, stride_along
from tensorglass.schedule.kernels import MatMulKernel
from tensorglass.schedule.terms import Accumulator, Load

Span = tuple[Value, Value]  # The first, and one past the last.


def prefetch_for_epilogue(
    frame: KernelFrame, kernel: MatMulKernel, batch: Integer, rows: Span, first: Value, width: int
) -> None:
    """Ask for a tile's part of the output and of any residual, so that they arrive while it is multiplied."""
    store, needed = kernel.store, {kernel.row, kernel.column}
    places = [(0, store.offset), *((term.buffer, term.sizes[0]) for term in store.body if isinstance(term, Load))]
    with frame.b.loop(rows[1], rows[0]) as row:
        positions = {kernel.batch: batch, kernel.row: row, kernel.column: first}
        for buffer, offset in places:
            if axes_in(offset) - {kernel.batch} == needed and stride_along(offset, kernel.column) == 1:
                start = frame.buffers[buffer] + frame.size(offset, positions)
                for at in range(0, width, CACHE_LINE // start.dtype.size):
                    start.prefetch(at)


def emit_tile_epilogue(
    frame: KernelFrame, kernel: MatMulKernel, batch: Integer, rows: Span, first: Value, sums: Pointer, width: int
) -> None:
    """Where no panel is ragged, a row's vectors are written out, and what belongs to a column is loaded once."""
    b, extent = frame.b, kernel.column.extent
    if extent % width != 0:
        emit_epilogue(frame, kernel, batch, rows, (first, b.minimum(first + width, frame.size(extent))), sums, width)
        return
    elements, columns = VectorTermEmitter(frame, kernel.store), []
    product = product_term(kernel)
    for at in range(0, width, b.lanes):
        columns.append(elements.enter(VectorScope({kernel.batch: batch}), kernel.column, first + at, vector=True))
        elements.hoist(elements.roots, columns[-1], kernel.row)
    with b.loop(rows[1], rows[0]) as row:
        for at, scope in zip(range(0, width, b.lanes), columns, strict=True):
            inner = elements.enter(scope, kernel.row, row)
            inner.values[product] = sums.load((row - rows[0]) * width + at)
            elements.write(inner)


def emit_epilogue(
    frame: KernelFrame, kernel: MatMulKernel, batch: Integer, rows: Span, columns: Span, sums: Pointer, width: int
) -> None:
    """Runs as a loop over the tile, still in L1: written out for each register, it would take long to compile."""
    b, elements = frame.b, VectorTermEmitter(frame, kernel.store)
    product = product_term(kernel)
    with b.loop(rows[1], rows[0]) as row:
        scope = VectorScope({kernel.batch: batch, kernel.row: row})
        elements.hoist(elements.roots, scope, kernel.column)
        for column, mask in b.vectors(columns[1], columns[0], has_tail=kernel.column.extent % b.lanes != 0):
            inner = elements.enter(scope, kernel.column, column, vector=True, mask=mask)
            inner.values[product] = sums.load((row - rows[0]) * width + column - columns[0])
            elements.write(inner)


def product_term(kernel: MatMulKernel) -> int:
    return next(n for n, term in enumerate(kernel.store.body) if isinstance(term, Accumulator))
