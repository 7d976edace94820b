"""A matmul's fused epilogue: the pointwise work, such as bias, activation and residual, that oneDNN calls post-ops.

The epilogue is a short loop over a tile of accumulators that the microkernel has stored and that is still in L1.
Unrolled for each register of the tile, it would take long to compile.
"""

from tensorglass.backends.cpu.builder import Integer, Mask, Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.backends.cpu.kernels.elements import VectorScope, VectorTermEmitter
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.ir.sizes import axes_in, stride_along
from tensorglass.schedule.kernels import MatMulKernel
from tensorglass.schedule.terms import Accumulator, Load

IndexRange = tuple[Value, Value]  # The first, and one past the last.


def prefetch_for_epilogue(
    frame: KernelFrame, kernel: MatMulKernel, batch: Integer, rows: IndexRange, first_column: Value, width: int
) -> None:
    """Prefetch a tile's part of the output and of any residual, so that they arrive while the microkernel runs."""
    first_row, end_row = rows
    accesses = [(0, kernel.store.offset)]
    accesses += [(term.buffer, term.sizes[0]) for term in kernel.store.body if isinstance(term, Load)]
    with frame.b.loop(end_row, start=first_row) as row:
        positions = {kernel.batch: batch, kernel.row: row, kernel.column: first_column}
        for buffer, offset in accesses:
            is_matrix = axes_in(offset) - {kernel.batch} == {kernel.row, kernel.column}
            if is_matrix and stride_along(offset, kernel.column) == 1:
                start = frame.buffers[buffer] + frame.size(offset, positions)
                for at in range(0, width, CACHE_LINE // start.dtype.size):
                    start.prefetch(at)


def emit_tile_epilogue(
    frame: KernelFrame,
    kernel: MatMulKernel,
    batch: Integer,
    rows: IndexRange,
    first_column: Value,
    accumulators: Pointer,
    width: int,
    mask: Mask = None,
) -> None:
    """Apply the epilogue to one register tile of `accumulators`, `width` columns wide, and store the results.

    If every panel is full, a row's vectors are unrolled, and per-column operands such as a bias are loaded only once.
    That also holds for a tile of a single vector, if `mask` says which of its columns exist.
    """
    b = frame.b
    if kernel.column.extent % width != 0 and mask is None:
        end_column = b.minimum(first_column + width, frame.size(kernel.column.extent))
        emit_epilogue(frame, kernel, batch, rows, (first_column, end_column), accumulators, width)
        return
    terms = VectorTermEmitter(frame, kernel.store)
    accumulator = accumulator_term(kernel)
    column_scopes = {}
    for at in range(0, width, b.lanes):
        scope = terms.enter(
            VectorScope({kernel.batch: batch}), kernel.column, first_column + at, vectorized=True, mask=mask
        )
        terms.hoist(terms.roots, scope, kernel.row)
        column_scopes[at] = scope
    first_row, end_row = rows
    with b.loop(end_row, start=first_row) as row:
        for at, scope in column_scopes.items():
            inner = terms.enter(scope, kernel.row, row)
            inner.values[accumulator] = accumulators.load((row - first_row) * width + at)
            terms.write(inner)


def emit_epilogue(
    frame: KernelFrame,
    kernel: MatMulKernel,
    batch: Integer,
    rows: IndexRange,
    columns: IndexRange,
    accumulators: Pointer,
    width: Integer,
) -> None:
    """Apply the epilogue to any block of `accumulators`, whose rows are `width` apart, and store the results.

    It loops over the rows and then over the columns, with a masked tail.
    """
    b = frame.b
    terms = VectorTermEmitter(frame, kernel.store)
    accumulator = accumulator_term(kernel)
    first_row, end_row = rows
    first_column, end_column = columns
    has_tail = kernel.column.extent % b.lanes != 0
    with b.loop(end_row, start=first_row) as row:
        scope = VectorScope({kernel.batch: batch, kernel.row: row})
        terms.hoist(terms.roots, scope, kernel.column)
        for column, mask in b.vectors(end_column, start=first_column, has_tail=has_tail):
            inner = terms.enter(scope, kernel.column, column, vectorized=True, mask=mask)
            inner.values[accumulator] = accumulators.load((row - first_row) * width + column - first_column)
            terms.write(inner)


def accumulator_term(kernel: MatMulKernel) -> int:
    """Return the number of the term in the epilogue that stands for the matmul's result."""
    return next(n for n, term in enumerate(kernel.store.body) if isinstance(term, Accumulator))
