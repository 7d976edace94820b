"""Argsort and top-k of each row's 64-bit keys, by a stable bottom-up merge sort of (key, index) pairs.

For the k least keys of a long row, only the keys below the k-th least so far are collected as candidates. Whenever the
candidate buffer fills, it is sorted and cut back to k. A full sort is the case in which the buffer holds the whole row.
"""

from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Module, Pointer, StackSlot, Value
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.loops import rows_per_task
from tensorglass.ir.sizes import ceil_divide, minimum
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import SortKernel

# Room for candidates beyond twice k, so that a small k does not sort after every few.
SPARE_CANDIDATES = 16
# What placing one key costs, in operations on single elements of a vector.
WORK_PER_KEY = 64


def emit_sort(frame: KernelFrame, kernel: SortKernel) -> CpuWorkload:
    """Emit a kernel that writes the indices of each row's `kernel.count` least keys, in order of their keys."""
    b = frame.b
    row = kernel.row
    column = kernel.column
    capacity = minimum(column.extent, 2 * kernel.count + SPARE_CANDIDATES)
    pairs = frame.book("candidates", 2 * capacity + 2, DType.I64)
    spare = frame.book("spare", 2 * capacity, DType.I64)
    block_rows = rows_per_task(4 * column.extent)
    length = frame.size(column.extent)
    k = frame.size(kernel.count)
    first_row, end_row = frame.block_range(frame.task, block_rows, row.extent)
    with b.loop(end_row, start=first_row) as position:
        scanned = b.variable(0)
        candidates = b.variable(0)
        threshold = b.variable(0)
        has_threshold = b.variable(b.constant(False, DType.BOOL))
        with b.forever() as finish_if:
            with b.forever() as sort_if:
                sort_if((scanned.value >= length) | (candidates.value >= frame.size(capacity)))
                key = frame.at(kernel.keys, {row: position, column: scanned.value})[0]
                index = scanned.value
                # Every key is written to the next free pair, but the count advances only for a candidate.
                pairs[2 * candidates.value] = key
                pairs[2 * candidates.value + 1] = index
                candidates.value += b.convert(~has_threshold.value | (key < threshold.value), DType.I64)
                scanned.value += 1
            b.call(MergeSort(), pairs, spare, candidates.value)
            finish_if(scanned.value >= length)
            kth_key = pairs[2 * b.maximum(k - 1, 0)]
            candidates.value = k
            threshold.value = kth_key
            has_threshold.value = True
        with b.loop(k) as n:
            frame.buffers[0][position * k + n] = pairs[2 * n + 1]
    return CpuWorkload(tasks=ceil_divide(row.extent, block_rows), work=row.extent * column.extent * WORK_PER_KEY)


@dataclass(frozen=True)
class MergeSort(Helper):
    """A helper `(pairs, spare, count)` that stably sorts `count` pairs of 64-bit words by the first word of each.

    Each pass merges runs from one buffer into the other. The passes go on until the sorted result is in `pairs`.
    """

    @property
    def symbol(self) -> str:
        return "merge_sort"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 3) as b:
            pairs, spare, count = b.parameters
            current = b.variable(pairs)
            run_length = b.variable(1)
            with b.forever() as finish_if:
                finish_if((run_length.value >= count) & b.equal(current.value, pairs))
                source = b.pointer(current.value)
                other = b.pointer(pairs + spare - current.value)
                _merge_pass(b, source, other, count, run_length)
                other_address = other.address
                doubled = run_length.value * 2
                current.value = other_address
                run_length.value = doubled


def _merge_pass(b: Builder, source: Pointer, to: Pointer, count: Value, run_length: StackSlot) -> None:
    """Merge each two neighbouring sorted runs of `source` into one run of `to`."""
    start = b.variable(0)
    with b.forever() as break_if:
        break_if(start.value >= count)
        middle, end = (b.minimum(start.value + runs * run_length.value, count) for runs in (1, 2))
        left = b.variable(start.value)
        right = b.variable(middle)
        with b.loop(end, start=start.value) as at:
            # The merge is branchless, since random keys would defeat branch prediction.
            right_key = source[2 * b.minimum(right.value, end - 1)]
            left_key = source[2 * b.minimum(left.value, end - 1)]
            is_right_less = right_key < left_key
            from_right = (left.value >= middle) | ((right.value < end) & is_right_less)
            taken = b.where(from_right, right.value, left.value)
            key = source[2 * taken]
            index = source[2 * taken + 1]
            to[2 * at] = key
            to[2 * at + 1] = index
            right.value += b.convert(from_right, DType.I64)
            left.value += b.convert(~from_right, DType.I64)
        start.value = end
