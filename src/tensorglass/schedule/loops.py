"""Collapses a kernel's loop nest into two loops: an outer one over rows, and a vectorized one over columns."""

from collections.abc import Iterator
from dataclasses import replace

from tensorglass.ir.indexing import Index, along, unflatten
from tensorglass.ir.sizes import Axis, Size, axes_in, binary_atoms_in, product, stride_along, substitute, typical
from tensorglass.schedule.kernels import LoopKernel, Store
from tensorglass.schedule.terms import Body, Load, Reduction

# Below this a row fills too little of a vector to be worth a loop of its own.
MIN_SPLIT_COLUMNS = 4
# From this many columns on, a longer row would save less than one more division for each column costs.
LONG_ROW = 32


def loop_kernel(loops: Index, store: Store) -> LoopKernel:
    """Build the kernel that performs `store` over `loops`, choosing which axes become its rows and its columns."""
    axes = [axis for position in loops for axis in axes_in(position)]
    if axes and _should_vectorize_reductions(store.body, axes[-1]):
        return _collapse(axes, [], store)
    if any(isinstance(term, Reduction) for term in store.body):
        return _collapse(axes[:-1], axes[-1:], store)
    if axes:
        parts, store = _split_axis(axes[-1], store)
        axes = axes[:-1] + parts
    # Merge outer axes into the columns for as long as that makes no further access irregular.
    best = _collapse(axes[:-1], axes[-1:], store)
    for first in reversed(range(len(axes) - 1)):
        merged = _collapse(axes[:first], axes[first:], store)
        if _irregular_index_count(merged) > _irregular_index_count(best):
            break
        if typical(best.column.extent) >= LONG_ROW and _division_count(merged) > _division_count(best):
            break
        best = merged
    return best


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
        terms.append(term)
    return LoopKernel(row, column, replace(store, body=Body(terms)))


def _substituted(store: Store, values: dict[Axis, Size]) -> Store:
    body = store.body.with_sizes(lambda size: substitute(size, values))
    return Store(body, store.value, substitute(store.offset, values))


def _should_vectorize_reductions(body: Body, last: Axis) -> bool:
    """Whether to vectorize each reduction along its own axis, instead of across the kernel's `last` axis.

    That is better when a reduction runs for each position of `last`, and its loads are not contiguous along `last`.
    """
    per_column = []
    for term, free in zip(body, body.free_axes(), strict=True):
        if isinstance(term, Reduction) and last in free:
            per_column.append(term)
    if not per_column or any(isinstance(term, Reduction) and term.axis == last for term in body):
        return False
    reduced_terms = [body[n] for reduction in per_column for n in body.cone(reduction.operands[0])]
    offsets = [term.sizes[0] for term in reduced_terms if isinstance(term, Load)]
    return any(stride_along(offset, last) not in (0, 1) for offset in offsets)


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


def _split_axis(axis: Axis, store: Store) -> tuple[list[Axis], Store]:
    """Split an axis that a reshape divides, as `heads * features`, so that no division is left in the inner loop.

    Return the axes that replace it, which are just itself if nothing divides it, and the store written in them.
    """
    atoms = (atom for size in _index_expressions(store) for atom in binary_atoms_in(size))
    divisors = [atom.right for atom in atoms if atom.function == "div" and atom.left == axis.expr]
    usable = [d for d in divisors if axis.extent % d == 0 and typical(d) >= MIN_SPLIT_COLUMNS]
    if not usable:
        return [axis], store
    divisor = min(usable, key=typical)
    outer = Axis("outer", axis.extent // divisor)
    inner = Axis("inner", divisor)
    return [outer, inner], _substituted(store, {axis: outer.expr * divisor + inner.expr})
