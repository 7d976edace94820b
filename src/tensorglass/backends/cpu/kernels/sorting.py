"""The kernel for argsort, top-k and selection by rank, which hands each row to the radix sort of `radix_sort.py`."""

from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.backends.cpu.kernels.radix_sort import MAX_SHORT_RUN, RadixSort, RankSort, counter_count
from tensorglass.ir.sizes import Size, interval, maximum, minimum
from tensorglass.ir.types import DType
from tensorglass.program.program import THREADS
from tensorglass.schedule.kernels import SortKernel

# What placing one key costs, in operations on single elements of a vector.
WORK_PER_KEY = 64
# A task sorts at least this many keys, which takes about a microsecond.
MIN_TASK_KEYS = 256
# Each task that shares a row reads all of it, for about a tenth of the time of a sort. So more would gain little.
MAX_SHARES = 16
# Fewer ranks than this are sorted before other threads could fetch the row.
MIN_SHARE_RANKS = 4096


def emit_sort(frame: KernelFrame, kernel: SortKernel) -> CpuWorkload:
    """Emit a kernel that writes the columns of `kernel.count` keys of each row, in the order of their ranks."""
    b = frame.b
    row = kernel.row
    length = kernel.column.extent
    key_type = frame.buffers[kernel.keys.buffer].dtype
    _, max_length = interval(length)
    index_type = DType.I32 if max_length <= DType.I32.limits[1] else DType.I64
    sorter: RankSort | RadixSort = RankSort(key_type, index_type)
    scratch = []
    if max_length > MAX_SHORT_RUN:
        sorter = RadixSort(key_type, index_type)
        for name in ("first", "second"):
            scratch += [frame.book(f"{name} keys", length, key_type), frame.book(f"{name} indices", length, index_type)]
        scratch.append(frame.book("counters", counter_count(length), index_type))

    count = frame.size(kernel.count)
    rows = split(row.extent, smallest=MIN_TASK_KEYS // maximum(length, 1))
    shares = _shares_of_a_row(kernel)
    row_part, share = frame.unravel_task(rows.parts, shares)
    first_row, end_row = rows.range(frame, row_part)
    start, stop = (n * count // frame.size(shares) for n in (share, share + 1))
    with b.loop(end_row, start=first_row) as position:
        first = b.constant(0)
        if kernel.first_rank:
            given = frame.at(kernel.first_rank, {row: position})[0]
            first = b.maximum(b.minimum(given, frame.size(length - kernel.count)), 0)
        keys = frame.at(kernel.keys, {row: position, kernel.column: 0})
        by_rank = frame.buffers[0] + (position * count - first)
        no_indices = 0
        b.call(sorter, keys, no_indices, frame.size(length), first + start, first + stop, by_rank, *scratch)
    return CpuWorkload(tasks=rows.parts * shares, work=row.extent * length * WORK_PER_KEY)


def _shares_of_a_row(kernel: SortKernel) -> Size:
    """Choose how many tasks share a row, where there are more threads than rows. Each selects a range of its ranks."""
    threads_per_row = THREADS.expr // maximum(kernel.row.extent, 1)
    return maximum(minimum(threads_per_row, minimum(kernel.count // MIN_SHARE_RANKS, MAX_SHARES)), 1)
