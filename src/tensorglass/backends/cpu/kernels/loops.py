"""Loop kernels, which fuse pointwise operators, gathers, scatters and reductions.

A loop kernel sees its output as rows and columns. A task takes a block of rows, or a segment of one long row:

    for each row:
        compute what is constant along the row, such as the reductions of softmax or of a norm
        for each vector of columns, with a masked tail:
            compute the remaining terms and store the result

If an operand is transposed, a task is a tile instead (`transposes.py`).
Rows of a few columns are taken a vector of rows at a time (`short_rows.py`).
A norm's next row is not prefetched, since that gains 1% at most.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorglass.backends.cpu.builder import Integer, Value
from tensorglass.backends.cpu.kernels.column_reductions import sweep, swept_reductions
from tensorglass.backends.cpu.kernels.elements import VectorScope
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import Split
from tensorglass.backends.cpu.kernels.loop_tasks import (
    split_columns,
    split_rows,
    split_tile_columns,
    split_tile_rows,
)
from tensorglass.backends.cpu.kernels.pointwise import CpuMath
from tensorglass.backends.cpu.kernels.reductions import ReducingEmitter
from tensorglass.backends.cpu.kernels.short_rows import emit_short_rows, has_short_rows
from tensorglass.backends.cpu.kernels.transposes import stage_transposed_loads
from tensorglass.backends.cpu.kernels.unrolling import should_unroll, unrolled_vectors
from tensorglass.ir.pointwise import COMBINERS, TRANSCENDENTAL
from tensorglass.ir.sizes import (
    Atom,
    BinaryAtom,
    Size,
    axes_in,
    binary_atoms_in,
    interval,
    minimum,
    stride_along,
    typical,
)
from tensorglass.schedule.kernels import LoopKernel
from tensorglass.schedule.terms import Apply, Load, Lookup, Reduction, Select

# Up to this many columns, such as an image's three colours, scalar loads beat a gather, which costs as much as if full.
MAX_SCALAR_COLUMNS = 4
# Up to this many columns, a division for each row is a tenth of the time or more.
MAX_SHORT_ROW = 256
# A run of fewer rows than this costs more to start than it saves.
MIN_RUN = 4
# A row is cut where its guards change if its pieces average this many columns, since each ends in a partial vector.
MIN_PIECE_COLUMNS = 64
# Just moving an element through the caches takes as long as this many of a matmul's multiplications.
MIN_WORK_PER_ELEMENT = 8


def emit_loops(frame: KernelFrame, kernel: LoopKernel) -> CpuWorkload:
    """Cut a loop kernel's rows and columns into tasks, and emit one task's loop nest."""
    b = frame.b
    terms = ReducingEmitter(frame, kernel.store)
    swept = swept_reductions(terms, kernel)
    per_row, per_column = _elements_visited(terms, kernel)
    segments = _row_segments(terms, kernel, per_column, is_swept=bool(swept))
    width = minimum(segments.largest, kernel.column.extent) if segments else kernel.column.extent
    segment_count = segments.parts if segments else 1

    # The rows of a transposed operand form matrices, of which a task takes a tile, or several if they are small.
    height = kernel.transposed.height if kernel.transposed else kernel.row.extent
    if kernel.transposed:
        matrices = split_rows(kernel.row.extent // height, height * kernel.column.extent)
        blocks = split_tile_rows(height, width, other_tasks=matrices.parts * segment_count)
    else:
        matrices = split_rows(1, 1)
        run = kernel.ordered_rows  # The rows of a scatter that may collide stay in one task.
        blocks = split_rows(height // run, run * (per_row + width * per_column), other_tasks=segment_count)

    group, block, segment = frame.unravel_task(matrices.parts, blocks.parts, segment_count)
    first_matrix, end_matrix = (0, 1) if matrices.extent == 1 else matrices.range(frame, group)
    rows = [edge * frame.size(kernel.ordered_rows) for edge in blocks.range(frame, block)]
    start, stop = segments.range(frame, segment) if segments else (0, frame.size(kernel.column.extent))
    if not segments and not isinstance(stop, int):
        with b.when(b.equal(stop, 0)):  # Nothing may be hoisted out of an empty row.
            b.return_early()

    cached_term = _cache_in_output(terms, kernel)
    with b.loop(end_matrix, start=first_matrix) as matrix:
        first_row, end_row = (matrix * frame.size(height) + row for row in rows)
        if kernel.transposed:
            corner = {kernel.row: first_row, kernel.column: start}
            largest = (minimum(blocks.largest, height), width)
            stage_transposed_loads(terms, kernel, corner, (end_row - first_row, stop - start), largest)
        elif has_short_rows(terms, kernel):
            first_row = emit_short_rows(terms, kernel, first_row, end_row)
        with _row_loop(frame, kernel, first_row, end_row) as scope:
            terms.hoist(terms.roots, scope, kernel.column)
            for n in swept:
                sweep(terms, kernel, n, scope, (start, stop), width)
            _column_loop(terms, kernel, scope, start, stop, cached_term)

    elements = kernel.row.extent * (per_row + kernel.column.extent * per_column)
    work = elements * max(terms.cost(), MIN_WORK_PER_ELEMENT)
    return CpuWorkload(tasks=matrices.parts * blocks.parts * segment_count, work=work)


def _column_loop(
    terms: ReducingEmitter,
    kernel: LoopKernel,
    scope: VectorScope,
    start: Integer,
    stop: Integer,
    cached_term: int | None,
) -> None:
    """Emit the loop that computes and stores a range of the columns of the row `scope`."""
    b = terms.b
    column = kernel.column
    if edges := _piece_edges(terms, kernel):
        _piecewise_column_loop(terms, kernel, scope, (start, stop), edges)
    elif _should_vectorize(terms, kernel):
        is_memory_bound = terms.cost() < TRANSCENDENTAL and not (kernel.transposed or terms.reductions())
        if should_unroll(terms, kernel):
            vectors = unrolled_vectors(b, stop, start)
        else:
            vectors = b.vectors(stop, start, has_tail=column.extent % b.lanes != 0)
        for at, mask in vectors:
            inner = terms.enter(scope, column, at, vectorized=True, mask=mask)
            if is_memory_bound:
                terms.prefetch_loads(kernel.store.value, inner, column)
                terms.prefetch(0, kernel.store.offset, inner, column)
            if cached_term is not None:
                inner.values[cached_term] = _read_output(terms, inner)
            _write(terms, kernel, inner)
    elif isinstance(stop, int) and stop <= MAX_SCALAR_COLUMNS:
        for n in range(stop):
            _write(terms, kernel, terms.enter(scope, column, n))
    else:
        with b.loop(stop, start) as at:
            _write(terms, kernel, terms.enter(scope, column, at))


def _piece_edges(terms: ReducingEmitter, kernel: LoopKernel) -> list[Size]:
    """List the columns at which a long row's guards change, as in a concatenation, if a vector would span one."""
    if kernel.ordered or terms.reductions() or terms.lookups:
        return []
    loads = [term for term in terms.body if isinstance(term, Load)]
    # An unguarded load with another stride is shuffled, which needs vectors that start at multiples of their width.
    if any(len(load.sizes) == 1 and terms.stride(load.sizes[0], kernel.column) not in (0, 1) for load in loads):
        return []
    guards = [guard for load in loads for guard in load.sizes[1:]]
    guards += [guard for term in terms.body if isinstance(term, Select) for guard in term.sizes]
    edges = {guard: edge for guard in guards if (edge := terms.edge(guard, kernel.column)) is not None}
    distinct = list(dict.fromkeys(edges.values()))
    is_long = typical(kernel.column.extent) >= MIN_PIECE_COLUMNS * (len(distinct) + 1)
    return distinct if is_long and not all(terms.is_uniform(guard, kernel.column) for guard in edges) else []


def _piecewise_column_loop(
    terms: ReducingEmitter,
    kernel: LoopKernel,
    scope: VectorScope,
    columns: tuple[Integer, Integer],
    edges: list[Size],
) -> None:
    """Emit a loop over the pieces of `columns` between `edges`. Within each, the guards are scalars."""
    b = terms.b
    start, stop = columns
    cuts = [terms.index(edge, scope) for edge in edges]
    next_column = b.variable(start)
    with b.forever() as break_if:
        first = next_column.value
        end = b.value(stop)
        for cut in cuts:
            end = b.where(cut > first, b.minimum(cut, end), end)
        for at, mask in b.vectors(end - first):
            inner = terms.enter(scope, kernel.column, first + at, vectorized=True, mask=mask)
            inner.guards_at = first
            _write(terms, kernel, inner)
        next_column.value = end
        break_if(end >= stop)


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


def _elements_visited(terms: ReducingEmitter, kernel: LoopKernel) -> tuple[Size, Size]:
    """Count the elements that a row visits in the reductions that its columns share, and that each column visits."""
    per_row: Size = 0
    per_column: Size = 1
    for n, reduction in terms.reductions().items():
        if kernel.column in terms.free_axes[n]:
            per_column += reduction.axis.extent
        else:
            per_row += reduction.axis.extent
    return per_row, per_column


def _row_segments(terms: ReducingEmitter, kernel: LoopKernel, per_column: Size, is_swept: bool) -> Split | None:
    """Choose how each row is cut into tasks, or give None if it stays whole."""
    # A row that has a reduction of its own stays whole, or each segment would repeat the reduction.
    if kernel.ordered or any(kernel.column not in terms.free_axes[n] for n in terms.reductions()):
        return None
    columns = kernel.column.extent
    if kernel.transposed:
        segments = split_tile_columns(columns, kernel.transposed.height)
    else:
        segments = split_columns(columns, per_column, other_tasks=kernel.row.extent, is_swept=is_swept)
    _, most_segments = interval(segments.parts)
    return segments if most_segments > 1 else None


def _should_vectorize(terms: ReducingEmitter, kernel: LoopKernel) -> bool:
    """Decide whether the loop over the columns is vectorized, or stays scalar because that is faster or necessary."""
    column = kernel.column
    if column.extent == 1:
        return False
    if kernel.ordered and not _can_store_in_lanes(terms, kernel):
        return False
    only_moves = all(isinstance(term, Load | Lookup) for term in terms.body)
    if only_moves and any(column in terms.free_axes[n] for n in terms.lookups.values()):
        return False  # With no arithmetic to share, a gather instruction is no quicker than scalar loads.
    is_narrow = typical(column.extent) <= MAX_SCALAR_COLUMNS
    if not is_narrow or terms.reductions():
        return True
    strides = [terms.stride(term.sizes[0], column) for term in terms.body if isinstance(term, Load)]
    needs_gather = any(stride not in (0, 1) for stride in strides)
    return not needs_gather


def _can_store_in_lanes(terms: ReducingEmitter, kernel: LoopKernel) -> bool:
    """Tell whether a scatter may store a vector at once. Lanes that store to one address would lose updates."""
    stride = terms.stride(kernel.store.offset, kernel.column)
    if kernel.combine:  # It also reads the output, with a contiguous load.
        return stride == 1
    return isinstance(stride, int) and stride != 0


def _read_output(terms: ReducingEmitter, scope: VectorScope) -> Value:
    out = terms.frame.buffers[0]
    offset = terms.index(terms.store.offset, scope)
    return out[offset] if scope.vector_axis is None else out.load(offset, scope.mask)


def _write(terms: ReducingEmitter, kernel: LoopKernel, scope: VectorScope) -> None:
    """Compute the result in `scope` and store it, combined with what the output holds if the kernel accumulates."""
    value = terms.value(kernel.store.value, scope)
    if kernel.combine:
        value = COMBINERS[kernel.combine].scalar(CpuMath(terms.frame), _read_output(terms, scope), value)
    terms.write(scope, value)


def _cache_in_output(terms: ReducingEmitter, kernel: LoopKernel) -> int | None:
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


def _costly_shared_term(terms: ReducingEmitter, kernel: LoopKernel) -> tuple[int, int] | None:
    """Find a reduction along the row, and a costly term of the output's type that it shares with the store."""
    body = terms.body
    used_by_store = body.cone(kernel.store.value)
    for number, reduction in terms.reductions().items():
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


def _may_read_output_afterwards(terms: ReducingEmitter, reduction: int, cached: int) -> bool:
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
