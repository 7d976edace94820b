"""Collapses a kernel's loop nest into two loops: an outer one over rows, and a vectorized one over columns."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from tensorglass.ir.indexing import Index, along, unflatten
from tensorglass.ir.sizes import Axis, Size, axes_in, binary_atoms_in, product, stride_along, substitute, typical
from tensorglass.ir.strides import MAX_SMALL_STRIDE, contiguous_run, digits_of, is_small_stride, split_axis
from tensorglass.schedule.kernels import LoopKernel, Store, TransposedLoads
from tensorglass.schedule.terms import Body, Load, Lookup, Reduction, Select, Term

# Below this a row fills too little of a vector to be worth a loop of its own.
MIN_SPLIT_COLUMNS = 4
# From this many columns on, a longer row would save less than one more division for each column costs.
LONG_ROW = 8
# A longer row is better off with guards that are the same all along it.
MAX_MERGED_GUARDED_ROW = 128
# A reduction of this many elements fills enough vectors to pay for the horizontal reduction at its end.
LONG_REDUCTION = 64
# A smaller transpose takes a few microseconds with gathers, which is not worth compiling a helper for.
MIN_TILED_ELEMENTS = 4096
# A row with a reduction is transposed whole, and a longer one would take megabytes of scratch space for each thread.
MAX_TILED_REDUCED_ROW = 1 << 16


@functools.lru_cache(maxsize=1024)  # Equal layers ask for the same kernel.
def loop_kernel(loops: Index, store: Store, *, ordered: bool = False) -> LoopKernel:
    """Build the kernel that performs `store` over `loops`, choosing which axes become its rows and its columns.

    If it is `ordered`, as a scatter is, its iterations keep their order.
    """
    axes = [axis for position in loops for axis in axes_in(position)]
    outer: list[Axis]
    inner: list[Axis]
    if not axes:
        outer, inner = [], []
    elif any(isinstance(term, Reduction) for term in store.body):
        outer, inner = _columns_of_reductions(axes, store)
    else:
        if parts := split_axis(axes[-1], list(_index_expressions(store)), MIN_SPLIT_COLUMNS):
            high, low = parts
            store = _substituted(store, {axes[-1]: high.expr * low.extent + low.expr})
            axes = [*axes[:-1], high, low]
        outer, inner = _merged_columns(axes, store)
    tiled = None if ordered else _tiled(outer, inner, store)
    return tiled or replace(_collapse(outer, inner, store), ordered=ordered)


def _merged_columns(axes: list[Axis], store: Store) -> tuple[list[Axis], list[Axis]]:
    """Divide `axes` into rows and columns, merging axes into the columns while that makes no access irregular."""
    first = len(axes) - 1
    best = _collapse(axes[:first], axes[first:], store)
    while first:
        merged = _collapse(axes[: first - 1], axes[first - 1 :], store)
        if _irregular_index_count(merged) > _irregular_index_count(best):
            break
        if typical(best.column.extent) >= LONG_ROW and _division_count(merged) > _division_count(best):
            break
        if any(isinstance(term, Reduction) and merged.column in axes_in(*term.sizes) for term in merged.store.body):
            break
        best = merged
        first -= 1
    return axes[:first], axes[first:]


def _columns_of_reductions(axes: list[Axis], store: Store) -> tuple[list[Axis], list[Axis]]:
    """Divide the axes of a kernel that has reductions into rows and columns, so that its reduced loads are contiguous.

    With columns, each lane reduces its own elements. With none, each reduction is vectorized along its own axis.
    """
    body = store.body
    last = axes[-1]
    free_axes = body.free_axes()
    reductions = {n: term for n, term in enumerate(body) if isinstance(term, Reduction)}
    per_column = [term for n, term in reductions.items() if last in free_axes[n]]
    if not per_column or any(term.axis == last for term in reductions.values()):
        return axes[:-1], [last]
    loads = [(term.axis, offset) for term in per_column for offset in _reduced_offsets(body, term)]
    bounded = axes_in(*(size for term in reductions.values() for size in term.sizes))
    longest = max(typical(term.axis.extent) for term in per_column)
    can_vectorize_reductions = all(is_small_stride(stride_along(offset, axis)) for axis, offset in loads)
    if can_vectorize_reductions and longest > MAX_SMALL_STRIDE and _reduces_gathered_rows(body, loads, last):
        return axes, []

    def suits_lanes(axis: Axis) -> bool:
        strides = [stride_along(offset, axis) for _, offset in loads]
        if axis in bounded:
            return False
        if longest <= MAX_SMALL_STRIDE or not can_vectorize_reductions:
            return all(map(is_small_stride, strides))
        is_narrow = typical(axis.extent) <= MAX_SMALL_STRIDE and longest >= LONG_REDUCTION
        return not is_narrow and all(stride in (0, 1) for stride in strides)

    if len(per_column) < len(reductions):  # Any other columns would repeat the reductions that a row shares.
        return (axes[:-1], [last]) if suits_lanes(last) else (axes, [])
    if suits_lanes(last):
        return _merged_columns(axes, store)
    if not can_vectorize_reductions:
        for axis in reversed(axes):
            is_contiguous = any(stride_along(offset, axis) == 1 for _, offset in loads)
            if is_contiguous and suits_lanes(axis):
                return [other for other in axes if other != axis], [axis]
    return axes, []


def _reduces_gathered_rows(body: Body, loads: list[tuple[Axis, Size]], column: Axis) -> bool:
    """Tell whether a reduction runs along a table's row, which each `column` looks up for itself.

    `loads` has the offsets, each with its reduction's axis. Their strides don't show how a looked-up index moves.
    """
    free_axes = body.free_axes()
    lookups = {term.axis: free_axes[n] for n, term in enumerate(body) if isinstance(term, Lookup)}
    for axis, offset in loads:
        moving = {x for lookup in axes_in(offset) for x in lookups.get(lookup, ())}
        if column in moving and axis not in moving and stride_along(offset, axis) == 1:
            return True
    return False


def _reduced_offsets(body: Body, reduction: Reduction) -> list[Size]:
    """List the offsets of the loads in a reduction's own loop."""
    return [body[n].sizes[0] for n in body.cone(reduction.operands[0]) if isinstance(body[n], Load)]


def _tiled(outer: list[Axis], inner: list[Axis], store: Store) -> LoopKernel | None:
    """Build a kernel that reads its transposed operands in tiles, or give None if it has none that are worth it.

    The outer axes are reordered, so that those along which such an operand is contiguous come last.
    """
    columns = typical(product(axis.extent for axis in inner))
    if columns <= MAX_SMALL_STRIDE or typical(product(axis.extent for axis in outer)) * columns < MIN_TILED_ELEMENTS:
        return None
    if any(isinstance(term, Reduction) for term in store.body) and columns > MAX_TILED_REDUCED_ROW:
        return None
    strided = [n for n, term in enumerate(store.body) if _is_strided_load(term, outer, inner)]
    if not strided:
        return None
    digits = []
    for axis in outer:
        own, position = digits_of(axis, [store.body[n].sizes[0] for n in strided])
        store = _substituted(store, {axis: position})
        digits += own

    def contiguous_along(axis: Axis) -> list[int]:
        return [n for n in strided if stride_along(store.body[n].sizes[0], axis) == 1]

    down = max(digits, key=lambda axis: len(contiguous_along(axis)), default=None)
    if down is None or not (loads := contiguous_along(down)):
        return None
    run = contiguous_run(down, digits, [store.body[n].sizes[0] for n in loads])
    height = product(axis.extent for axis in run)
    if typical(height) <= MAX_SMALL_STRIDE:
        return None
    kernel = _collapse([*(axis for axis in digits if axis not in run), *run], inner, store)
    if any(stride_along(kernel.store.body[n].sizes[0], kernel.column) is None for n in loads):
        return None
    return replace(kernel, transposed=TransposedLoads(tuple(loads), height))


def _is_strided_load(term: Term, outer: list[Axis], inner: list[Axis]) -> bool:
    """Tell whether a term is a plain load, whose neighbouring columns are far apart in memory."""
    if not isinstance(term, Load) or len(term.sizes) > 1 or not axes_in(*term.sizes) <= {*outer, *inner}:
        return False
    stride = stride_along(term.sizes[0], inner[-1])
    return stride is not None and not is_small_stride(stride)


def _collapse(outer: list[Axis], inner: list[Axis], store: Store) -> LoopKernel:
    """Build the kernel whose rows are the `outer` axes flattened, and whose columns are the `inner` ones."""
    row = Axis("row", product(axis.extent for axis in outer))
    column = Axis("column", product(axis.extent for axis in inner))
    values: dict[Axis, Size] = {}
    for flat, parts in ((row, outer), (column, inner)):
        index = unflatten(along(flat.text, flat.extent), [axis.extent for axis in parts])
        values.update(zip(parts, index, strict=True))
    store = _substituted(store, values)
    terms = []
    for term in store.body:
        if isinstance(term, Reduction) and [term.axis] == inner:
            term = replace(term, axis=column)
        elif isinstance(term, Load | Select):
            first_guard = 1 if isinstance(term, Load) else 0
            guards = (_without_division(guard, column) for guard in term.sizes[first_guard:])
            term = replace(term, sizes=(*term.sizes[:first_guard], *guards))
        terms.append(term)
    return LoopKernel(row, column, replace(store, body=Body(terms)))


def _without_division(guard: Size, column: Axis) -> Size:
    """Rewrite a guard on `column // d` as one on the column, so that short rows can merge across a padded axis."""
    for atom in binary_atoms_in(guard):
        if atom.function != "div" or atom.left != column.expr or typical(atom.right) >= MAX_MERGED_GUARDED_ROW:
            continue
        if column not in axes_in(rest := guard - atom.expr):
            return column.expr + rest * atom.right
        if column not in axes_in(rest := guard + atom.expr):
            return (rest + 1) * atom.right - 1 - column.expr
    return guard


def _substituted(store: Store, values: dict[Axis, Size]) -> Store:
    body = store.body.with_sizes(lambda size: substitute(size, values))
    return Store(body, store.value, substitute(store.offset, values))


def _index_expressions(store: Store) -> Iterator[Size]:
    yield store.offset
    for term in store.body:
        yield from term.sizes


def _irregular_index_count(kernel: LoopKernel) -> int:
    """Count the kernel's index expressions that have no constant stride along its columns."""
    return sum(stride_along(size, kernel.column) is None for size in _index_expressions(kernel.store))


def _division_count(kernel: LoopKernel) -> int:
    """Count the divisions that the kernel's index expressions make anew for each column."""
    atoms = {atom for size in _index_expressions(kernel.store) for atom in binary_atoms_in(size)}
    return sum(atom.function == "div" and kernel.column in atom.variables for atom in atoms)
