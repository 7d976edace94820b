"""Loop kernels, which fuse pointwise operators, gathers, scatters and reductions, and the scan kernel.

A loop kernel sees its output as rows and columns. A task takes a block of rows, or a segment of one long row:

    for each row:
        compute what is constant along the row, such as the reductions of softmax or of a norm
        for each vector of columns, with a masked tail:
            compute the remaining terms and store the result

The next row is not prefetched, since that gains a norm 1% at most.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorglass.backends.cpu.builder import Integer, Value
from tensorglass.backends.cpu.kernels.elements import VectorScope, VectorTermEmitter
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.pointwise import CpuMath
from tensorglass.ir.pointwise import COMBINERS, TRANSCENDENTAL, reduction_identity
from tensorglass.ir.sizes import (
    Atom,
    BinaryAtom,
    Size,
    axes_in,
    binary_atoms_in,
    ceil_divide,
    interval,
    maximum,
    product,
    stride_along,
    typical,
)
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import LoopKernel, ScanKernel
from tensorglass.schedule.terms import Apply, Load, Reduction

# Elements in a task: a few microseconds, against the tenth of one that claiming it takes. A multiple of any width.
TASK_ELEMENTS = 8192
# Columns in a task when each column has a reduction of its own, and so costs many elements.
REDUCED_COLUMNS_PER_TASK = 256
# The same when those reductions are longer than that, as over a whole image. These columns are two cache lines.
LONG_REDUCED_COLUMNS_PER_TASK = 32
# Up to this many columns, such as an image's three colours, scalar loads beat a gather, which costs as much as if full.
MAX_SCALAR_COLUMNS = 4
# Up to this many columns, a division for each row is a tenth of the time or more.
MAX_SHORT_ROW = 256
# A run of fewer rows than this costs more to start than it saves.
MIN_RUN = 4


def rows_per_task(elements_per_row: Size) -> Size:
    return maximum(1, TASK_ELEMENTS // maximum(elements_per_row, 1))


def emit_loops(frame: KernelFrame, kernel: LoopKernel) -> CpuWorkload:
    """Cut a loop kernel's rows and columns into tasks, and emit one task's loop nest."""
    b = frame.b
    row = kernel.row
    column = kernel.column
    terms = VectorTermEmitter(frame, kernel.store)
    elements_per_row = _elements_per_row(terms, kernel)
    block_rows = maximum(row.extent, 1) if kernel.ordered else rows_per_task(elements_per_row)
    row_blocks = ceil_divide(row.extent, block_rows)
    segments, segment_size = _row_segments(terms, kernel)

    row_block, segment = frame.unravel_task(row_blocks, segments)
    start: Integer = 0
    stop = frame.size(column.extent)
    if segments != 1:
        start = segment * segment_size
        stop = b.minimum(segment * segment_size + segment_size, stop)

    cached_term = _cache_in_output(terms, kernel)
    first_row, end_row = frame.block_range(row_block, block_rows, row.extent)
    with _row_loop(frame, kernel, first_row, end_row) as scope:
        if not isinstance(column.extent, int):
            with b.when(b.equal(stop, 0)):  # Nothing may be hoisted out of an empty row.
                b.return_early()
        terms.hoist(terms.roots, scope, column)
        if _should_vectorize(terms, kernel):
            for at, mask in b.vectors(stop, start, has_tail=column.extent % b.lanes != 0):
                inner = terms.enter(scope, column, at, vectorized=True, mask=mask)
                if cached_term is not None:
                    inner.values[cached_term] = _read_output(terms, inner)
                _write(terms, kernel, inner)
        elif isinstance(stop, int) and stop <= MAX_SCALAR_COLUMNS:
            for n in range(stop):
                _write(terms, kernel, terms.enter(scope, column, n))
        else:
            with b.loop(stop, start) as at:
                _write(terms, kernel, terms.enter(scope, column, at))

    cost_per_element = sum(term.op.cost if isinstance(term, Apply) else 1 for term in terms.body)
    return CpuWorkload(tasks=row_blocks * segments, work=row.extent * elements_per_row * cost_per_element)


@contextmanager
def _row_loop(frame: KernelFrame, kernel: LoopKernel, first_row: Value, end_row: Value) -> Iterator[VectorScope]:
    """Emit the `with` body as the loop over a task's rows, and give it the row's scope.

    Rows that stand for several axes are divided to find those, which takes longer than a short row's own work. So the
    rows are taken in runs, along which those quotients don't change.
    """
    b = frame.b
    quotients = _slow_quotients(kernel)
    if not quotients:
        with b.loop(end_row, start=first_row) as position:
            yield VectorScope({kernel.row: position})
        return
    next_row = b.variable(first_row)
    with b.forever() as break_if:
        start = next_row.value
        end = end_row
        known: dict[Atom, Integer] = {}
        for atom in quotients:
            divisor = b.maximum(frame.size(atom.right), 1)
            known[atom] = quotient = start // divisor
            end = b.minimum(end, (quotient + 1) * divisor)
        with b.loop(end, start=start) as position:
            yield VectorScope({kernel.row: position, **known})
        next_row.value = end
        break_if(end >= end_row)


def _slow_quotients(kernel: LoopKernel) -> list[BinaryAtom]:
    """List the quotients of the row's number that change seldom, if the rows are short enough for them to matter."""
    if typical(kernel.column.extent) > MAX_SHORT_ROW:
        return []
    sizes = (kernel.store.offset, *(size for term in kernel.store.body for size in term.sizes))
    atoms = {atom for size in sizes for atom in binary_atoms_in(size)}
    quotients = (atom for atom in atoms if atom.function == "div" and atom.left == kernel.row.expr)
    return sorted(atom for atom in quotients if not axes_in(atom.right) and typical(atom.right) >= MIN_RUN)


def _reductions(terms: VectorTermEmitter) -> dict[int, Reduction]:
    return {n: term for n, term in enumerate(terms.body) if isinstance(term, Reduction)}


def _elements_per_row(terms: VectorTermEmitter, kernel: LoopKernel) -> Size:
    """Count the elements that one row of the output visits: its own columns, and those of its reductions."""
    count = kernel.column.extent
    for n, reduction in _reductions(terms).items():
        repeats = kernel.column.extent if kernel.column in terms.free_axes[n] else 1
        count += reduction.axis.extent * repeats
    return count


def _row_segments(terms: VectorTermEmitter, kernel: LoopKernel) -> tuple[Size, int]:
    """Choose into how many tasks each row is cut, and how many columns such a segment has."""
    reductions = _reductions(terms)
    size = REDUCED_COLUMNS_PER_TASK if reductions else TASK_ELEMENTS
    if any(typical(reduction.axis.extent) > size for reduction in reductions.values()):
        size = LONG_REDUCED_COLUMNS_PER_TASK
    # A row that has a reduction of its own stays whole, or each segment would repeat the reduction.
    has_row_reduction = any(kernel.column not in terms.free_axes[n] for n in reductions)
    _, max_columns = interval(kernel.column.extent)
    if kernel.ordered or has_row_reduction or max_columns <= size:
        return 1, size
    return ceil_divide(kernel.column.extent, size), size


def _should_vectorize(terms: VectorTermEmitter, kernel: LoopKernel) -> bool:
    """Decide whether the loop over the columns is vectorized, or stays scalar because that is faster or necessary."""
    column = kernel.column
    if column.extent == 1:
        return False
    if kernel.ordered and not _can_store_in_lanes(terms, kernel):
        return False
    is_narrow = isinstance(column.extent, int) and column.extent <= MAX_SCALAR_COLUMNS
    if not is_narrow or _reductions(terms):
        return True
    strides = [terms.stride(term.sizes[0], column) for term in terms.body if isinstance(term, Load)]
    needs_gather = any(stride not in (0, 1) for stride in strides)
    return not needs_gather


def _can_store_in_lanes(terms: VectorTermEmitter, kernel: LoopKernel) -> bool:
    """Tell whether a scatter may store a vector at once. Lanes that store to one address would lose updates."""
    stride = terms.stride(kernel.store.offset, kernel.column)
    if kernel.combine:  # It also reads the output, with a contiguous load.
        return stride == 1
    return isinstance(stride, int) and stride != 0


def _read_output(terms: VectorTermEmitter, scope: VectorScope) -> Value:
    out = terms.frame.buffers[0]
    offset = terms.index(terms.store.offset, scope)
    return out[offset] if scope.vector_axis is None else out.load(offset, scope.mask)


def _write(terms: VectorTermEmitter, kernel: LoopKernel, scope: VectorScope) -> None:
    """Compute the result in `scope` and store it, combined with what the output holds if the kernel accumulates."""
    value = terms.value(kernel.store.value, scope)
    if kernel.combine:
        value = COMBINERS[kernel.combine].scalar(CpuMath(terms.frame), _read_output(terms, scope), value)
    terms.write(scope, value)


def _cache_in_output(terms: VectorTermEmitter, kernel: LoopKernel) -> int | None:
    """Avoid computing twice a costly term that a row's reduction and the store both need, such as softmax's `exp`.

    The reduction's loop is made to store the term in the output's row. Return the term's number, so that the caller
    reads it back from there, or None if no term is cached.
    """
    if kernel.column.extent == 1 or stride_along(kernel.store.offset, kernel.column) != 1:
        return None
    found = _costly_shared_term(terms, kernel)
    if found is None:
        return None
    reduction, cached = found
    if _may_read_output_afterwards(terms, reduction, cached):
        return None
    terms.reduction_hooks[reduction] = lambda scope: terms.write(scope, terms.value(cached, scope))
    return cached


def _costly_shared_term(terms: VectorTermEmitter, kernel: LoopKernel) -> tuple[int, int] | None:
    """Find a reduction along the row, and a costly term of the output's type that it shares with the store."""
    body = terms.body
    used_by_store = body.cone(kernel.store.value)
    for number, reduction in _reductions(terms).items():
        is_along_row = reduction.axis == kernel.column and terms.free_axes[number] <= {kernel.row}
        if not is_along_row:
            continue
        shared = used_by_store & body.cone(reduction.operands[0])
        for n in sorted(shared, reverse=True):
            term = body[n]
            is_costly = isinstance(term, Apply) and term.op.cost >= TRANSCENDENTAL
            if is_costly and term.dtype is kernel.store.dtype and kernel.column in terms.free_axes[n]:
                return number, n
    return None


def _may_read_output_afterwards(terms: VectorTermEmitter, reduction: int, cached: int) -> bool:
    """Tell whether the store needs a load at the output's own offset, other than through `reduction` or `cached`.

    The output may alias that operand, and caching a term in the output would then overwrite the operand too early.
    Only the store's loop reads `cached` back. Another reduction, such as a norm's variance, computes it again.
    """
    pending = [(root, False) for root in terms.roots]
    seen = set()
    while pending:
        n, in_reduction = pending.pop()
        if (n, in_reduction) in seen or n == reduction or (n == cached and not in_reduction):
            continue
        seen.add((n, in_reduction))
        term = terms.body[n]
        if isinstance(term, Load) and term.sizes[0] == terms.store.offset:
            return True
        pending += [(dependency, in_reduction or isinstance(term, Reduction)) for dependency in terms.dependencies[n]]
    return False


def emit_scan(frame: KernelFrame, kernel: ScanKernel) -> CpuWorkload:
    """Emit an inclusive scan along each row, such as `cumsum`, as a scalar loop. A task takes a block of rows."""
    b = frame.b
    row = kernel.row
    column = kernel.column
    accumulator_type = DType.F64 if kernel.dtype.is_float else kernel.dtype  # As PyTorch does on the CPU.
    block_rows = rows_per_task(column.extent)
    length = frame.size(column.extent)
    first_row, end_row = frame.block_range(frame.task, block_rows, row.extent)
    with b.loop(end_row, start=first_row) as position:
        accumulator = b.variable(b.constant(reduction_identity(kernel.combine, accumulator_type), accumulator_type))
        with b.loop(length) as at:
            element = b.convert(frame.at(kernel.x, {row: position, column: at})[0], accumulator_type)
            accumulator.value = COMBINERS[kernel.combine].scalar(CpuMath(frame), accumulator.value, element)
            frame.buffers[0][position * length + at] = b.convert(accumulator.value, kernel.dtype)
    return CpuWorkload(tasks=ceil_divide(row.extent, block_rows), work=product([row.extent, column.extent, b.lanes]))
