"""Reduces a kernel's nest of loops to two: rows, and the columns along which vectors are loaded."""

from collections.abc import Iterator
from dataclasses import replace

from tensorglass.ir.indexing import Index, along, unflatten
from tensorglass.ir.sizes import Axis, Size, axes_in, binary_atoms_in, product, stride_along, substitute, typical
from tensorglass.schedule.kernels import LoopKernel, Store
from tensorglass.schedule.terms import Body, Load, Reduction

# Below this a row fills too little of a vector to be worth a loop of its own.
MIN_SPLIT_COLUMNS = 4


def loop_kernel(loops: Index, store: Store) -> LoopKernel:
    axes = [axis for position in loops for axis in axes_in(position)]
    folds = [term for term in store.body if isinstance(term, Reduction)]
    if axes and _folds_run_along_memory(store.body, axes[-1]):
        return _two_loops(axes, [], store)
    if folds:
        return _two_loops(axes[:-1], axes[-1:], store)
    if axes:
        axes[-1:], store = _split(axes[-1], store)
    # The longest rows that are read as evenly as the shortest ones.
    best = _two_loops(axes[:-1], axes[-1:], store)
    for first in reversed(range(len(axes) - 1)):
        merged = _two_loops(axes[:first], axes[first:], store)
        if _uneven_sizes(merged) > _uneven_sizes(best):
            break
        best = merged
    return best


def _two_loops(outer: list[Axis], inner: list[Axis], store: Store) -> LoopKernel:
    row, column = Axis("row", product(a.extent for a in outer)), Axis("column", product(a.extent for a in inner))
    values: dict[Axis, Size] = {}
    for whole, parts in ((row, outer), (column, inner)):
        values.update(zip(parts, unflatten(along(whole.text, whole.extent), [a.extent for a in parts]), strict=True))
    store = _substituted(store, values)
    renamed = (replace(t, axis=column) if isinstance(t, Reduction) and [t.axis] == inner else t for t in store.body)
    return LoopKernel(row, column, replace(store, body=Body(renamed)))


def _substituted(store: Store, values: dict[Axis, Size]) -> Store:
    return Store(
        store.body.with_sizes(lambda size: substitute(size, values)), store.value, substitute(store.offset, values)
    )


def _folds_run_along_memory(body: Body, last: Axis) -> bool:
    """Whether there is a fold for each column that is better vectorized along its own axis than across columns."""
    folds = [
        term for term, free in zip(body, body.free_axes(), strict=True) if isinstance(term, Reduction) and last in free
    ]
    if not folds or any(isinstance(term, Reduction) and term.axis == last for term in body):
        return False
    offsets = [body[n].sizes[0] for fold in folds for n in body.cone(fold.operands[0]) if isinstance(body[n], Load)]
    return any(stride_along(offset, last) not in (0, 1) for offset in offsets)


def _sizes(store: Store) -> Iterator[Size]:
    yield store.offset
    for term in store.body:
        yield from term.sizes


def _uneven_sizes(kernel: LoopKernel) -> int:
    return sum(stride_along(size, kernel.column) is None for size in _sizes(kernel.store))


def _split(axis: Axis, store: Store) -> tuple[list[Axis], Store]:
    """Split an axis that a reshape divides, as `heads * features`, so that no division is left in the inner loop."""
    calls = (call for size in _sizes(store) for call in binary_atoms_in(size))
    divisors = [call.right for call in calls if call.function == "div" and call.left == axis.expr]
    fitting = [d for d in divisors if axis.extent % d == 0 and typical(d) >= MIN_SPLIT_COLUMNS]
    if not fitting:
        return [axis], store
    divisor = min(fitting, key=typical)
    outer, inner = Axis("outer", axis.extent // divisor), Axis("inner", divisor)
    return [outer, inner], _substituted(store, {axis: outer.expr * divisor + inner.expr})
