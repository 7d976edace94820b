"""A stable merge sort, which also finds the few least keys of a long row without sorting the rest."""

from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Helper, Module
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.loops import rows_per_task
from tensorglass.ir.sizes import ceil_divide, minimum
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import SortKernel

# Room for candidates beyond twice those wanted, so that a small count does not sort after every few.
SPARE_CANDIDATES = 16
# What placing one key costs, in operations on single elements of a vector.
WORK_PER_KEY = 64


def emit_sort(frame: KernelFrame, kernel: SortKernel) -> CpuWorkload:
    """Keys that beat the worst of the best so far are collected. When the list is full, it is sorted and cut."""
    b, row, column = frame.b, kernel.row, kernel.column
    room = minimum(column.extent, 2 * kernel.count + SPARE_CANDIDATES)
    pairs, spare = frame.book("candidates", 2 * room + 2, DType.I64), frame.book("spare", 2 * room, DType.I64)
    height, length, count = rows_per_task(4 * column.extent), frame.size(column.extent), frame.size(kernel.count)
    first = frame.task * frame.size(height)
    with b.loop(b.minimum(first + frame.size(height), frame.size(row.extent)), first) as position:
        seen, held, worst, cut = b.variable(0), b.variable(0), b.variable(0), b.variable(b.constant(False, DType.BOOL))
        with b.forever() as finish_if:
            with b.forever() as sort_if:
                sort_if((seen.value >= length) | (held.value >= frame.size(room)))
                key = frame.at(kernel.keys, {row: position, column: seen.value})[0]
                pairs[2 * held.value], pairs[2 * held.value + 1] = key, seen.value
                held.value += b.convert(~cut.value | (key < worst.value), DType.I64)
                seen.value += 1
            b.call(MergeSort(), pairs, spare, held.value)
            finish_if(seen.value >= length)
            held.value, worst.value, cut.value = count, pairs[2 * b.maximum(count - 1, 0)], True
        with b.loop(count) as n:
            frame.buffers[0][position * count + n] = pairs[2 * n + 1]
    return CpuWorkload(ceil_divide(row.extent, height), row.extent * column.extent * WORK_PER_KEY)


@dataclass(frozen=True)
class MergeSort(Helper):
    """`(pairs, spare, count)`: sort pairs of words by the first of each."""

    @property
    def symbol(self) -> str:
        return "merge_sort"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 3) as b:
            home, spare, count = b.parameters
            here, run = b.variable(home), b.variable(1)
            with b.forever() as finish_if:
                finish_if((run.value >= count) & b.equal(here.value, home))
                source, to, start = b.pointer(here.value), b.pointer(home + spare - here.value), b.variable(0)
                with b.forever() as next_pass_if:
                    next_pass_if(start.value >= count)
                    middle, end = (b.minimum(start.value + n * run.value, count) for n in (1, 2))
                    left, right = b.variable(start.value), b.variable(middle)
                    with b.loop(end, start.value) as at:
                        # No branch, since random keys would defeat prediction.
                        later = source[2 * b.minimum(right.value, end - 1)] < source[2 * b.minimum(left.value, end - 1)]
                        from_right = (left.value >= middle) | ((right.value < end) & later)
                        taken = b.where(from_right, right.value, left.value)
                        to[2 * at], to[2 * at + 1] = source[2 * taken], source[2 * taken + 1]
                        right.value += b.convert(from_right, DType.I64)
                        left.value += b.convert(~from_right, DType.I64)
                    start.value = end
                here.value, run.value = to.address, run.value * 2
