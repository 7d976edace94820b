"""Vectorizes a loop kernel down its rows when each has only a few columns, as a pixel's colours or stacked pairs do.

A vector along such a row would be nearly empty. Instead each column is computed for a vector of rows, with its guards
known, and shuffles interleave the columns for contiguous stores.
"""

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.backends.cpu.kernels.elements import VectorScope, VectorTermEmitter
from tensorglass.ir.sizes import axes_in, typical
from tensorglass.ir.strides import MAX_SMALL_STRIDE, is_small_stride
from tensorglass.schedule.kernels import LoopKernel
from tensorglass.schedule.terms import Load, Lookup, Reduction, Select, Term

# The body is emitted once more for each column, which fewer rows would take thousands of calls to repay.
MIN_ROWS = 4096


def has_short_rows(terms: VectorTermEmitter, kernel: LoopKernel) -> bool:
    """Tell whether `kernel` writes many short rows one after another, and can load each column without a gather."""
    columns = kernel.column.extent
    if not isinstance(columns, int) or not 2 <= columns <= MAX_SMALL_STRIDE or typical(kernel.row.extent) < MIN_ROWS:
        return False
    offset = kernel.store.offset
    is_dense = terms.stride(offset, kernel.column) == 1 and terms.stride(offset, kernel.row) == columns
    return is_dense and not kernel.ordered and all(_suits_lanes(terms, kernel, term) for term in terms.body)


def _suits_lanes(terms: VectorTermEmitter, kernel: LoopKernel, term: Term) -> bool:
    if isinstance(term, Load):
        offset, *guards = term.sizes
        return is_small_stride(terms.stride(offset, kernel.row)) and kernel.row not in axes_in(*guards)
    if isinstance(term, Select):
        return kernel.row not in axes_in(*term.sizes)
    return not isinstance(term, Lookup | Reduction)


def emit_short_rows(terms: VectorTermEmitter, kernel: LoopKernel, first_row: Value, end_row: Value) -> Value:
    """Emit the loop over the whole vectors of rows from `first_row` on, and return the first row that is left."""
    b = terms.b
    vectors_end = end_row - (end_row - first_row) % b.lanes
    with b.loop(vectors_end, first_row, b.lanes) as row:
        rows = VectorScope({kernel.row: row}, vector_axis=kernel.row)
        terms.hoist(terms.roots, rows, kernel.column)
        scopes = [terms.enter(rows, kernel.column, n) for n in range(typical(kernel.column.extent))]
        columns = [b.broadcast(terms.value(kernel.store.value, scope)) for scope in scopes]
        start = terms.index(kernel.store.offset, scopes[0])
        for n, vector in enumerate(_interleaved(b, columns)):
            terms.frame.buffers[0].store(start + n * b.lanes, vector)
    return vectors_end


def _interleaved(b: Builder, columns: list[Value]) -> list[Value]:
    """Shuffle two to four columns into as many vectors, which hold their rows one after another."""
    count = len(columns)
    padded = columns + columns[-1:] * (4 - count)
    left = b.shuffle(padded[0], padded[1], range(2 * b.lanes))
    right = b.shuffle(padded[2], padded[3], range(2 * b.lanes))
    order = [column * b.lanes + row for row in range(b.lanes) for column in range(count)]
    return [b.shuffle(left, right, order[start : start + b.lanes]) for start in range(0, len(order), b.lanes)]
