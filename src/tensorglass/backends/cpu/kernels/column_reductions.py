"""Reductions down the columns of a large matrix, such as `x.sum(0)`, in the order of the matrix's memory.

Taking one vector of columns from top to bottom would touch a new page at each step. So a task keeps the accumulators
of all its columns in scratch space, and sweeps along a few rows at a time. Each column's order of operations is the
same either way.
"""

from tensorglass.backends.cpu.builder import Integer, Value
from tensorglass.backends.cpu.kernels.elements import VectorScope
from tensorglass.backends.cpu.kernels.reductions import STEPS_PER_BLOCK, ReducingEmitter
from tensorglass.ir.sizes import Size, ceil_divide, typical
from tensorglass.schedule.kernels import LoopKernel
from tensorglass.schedule.terms import Reduction

# The hardware's prefetcher follows this many rows at once, so a shorter reduction needs no sweep.
MAX_UNSWEPT_STEPS = 16
# Fewer elements are in the cache, where any order will do. In a narrower matrix, both orders are the same.
MIN_SWEPT_ELEMENTS = 1 << 17
MIN_SWEPT_COLUMNS = 32


def swept_reductions(terms: ReducingEmitter, kernel: LoopKernel) -> list[int]:
    """List the reductions that a task should sweep before its loop over the columns."""
    columns = typical(kernel.column.extent)
    reductions = terms.reductions()
    if columns < MIN_SWEPT_COLUMNS or any(kernel.column not in terms.free_axes[n] for n in reductions):
        return []
    swept = []
    for n, reduction in reductions.items():
        steps = typical(reduction.axis.extent)
        is_outermost = terms.free_axes[n] <= {kernel.row, kernel.column}
        if (
            is_outermost
            and steps > MAX_UNSWEPT_STEPS
            and steps * columns * typical(kernel.row.extent) >= MIN_SWEPT_ELEMENTS
        ):
            swept.append(n)
    return swept


def sweep(
    terms: ReducingEmitter,
    kernel: LoopKernel,
    n: int,
    scope: VectorScope,
    columns: tuple[Integer, Integer],
    most_columns: Size,
) -> None:
    """Compute reduction `n` for a range of columns of the row `scope`, and have `terms` read it from scratch space."""
    b = terms.b
    reduction = terms.body[n]
    assert isinstance(reduction, Reduction)
    start, stop = columns
    identity = terms.lane_identity(reduction)
    capacity = ceil_divide(most_columns, b.lanes) * b.lanes
    accumulators = terms.frame.book(f"accumulators{n}", capacity, identity.dtype)
    with b.loop(stop, start, b.lanes) as at:
        accumulators.store(at - start, identity)

    steps = terms.steps(reduction, scope)
    with b.loop(steps, step=STEPS_PER_BLOCK) as first:
        block = (first, b.minimum(first + STEPS_PER_BLOCK, steps))
        for at, mask in b.vectors(stop, start, has_tail=kernel.column.extent % b.lanes != 0):
            inner = terms.enter(scope, kernel.column, at, vectorized=True, mask=mask)
            terms.hoist(list(reduction.operands), inner, reduction.axis)
            accumulators.store(at - start, terms.reduce_steps(n, inner, block, accumulators.load(at - start)))

    def read(inner: VectorScope) -> Value:
        at = inner.positions[kernel.column] - start
        result = accumulators.load(at) if inner.vector_axis == kernel.column else accumulators[at]
        return b.convert(result, reduction.dtype)

    terms.staged[n] = read
