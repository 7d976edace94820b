"""The kernel for binary search, which has one search in each lane and so no branch to mispredict."""

from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.ir.sizes import typical
from tensorglass.schedule.kernels import SearchKernel

# What one halving costs, in operations on single elements of a vector. Most of it is the gather.
WORK_PER_STEP = 32
# A task makes at least this many searches, which takes about a microsecond.
MIN_TASK_SEARCHES = 128


def emit_search(frame: KernelFrame, kernel: SearchKernel) -> CpuWorkload:
    """Emit a kernel whose tasks each seek a range of the elements. A vector of them may span several rows."""
    b = frame.b
    element = kernel.element
    elements = split(element.extent, smallest=MIN_TASK_SEARCHES, multiple=b.lanes)
    start, stop = elements.range(frame, frame.task)
    with b.loop(stop, start, b.lanes) as at:
        mask = b.first_lanes(stop - at)
        x = frame.at(kernel.x, {element: at}).load(0, mask)
        row_starts = frame.size(kernel.rows.offset, {element: b.lane_indices() + at, kernel.entry: 0})
        low = b.variable(b.constant(0, lanes=b.lanes))
        high = b.variable(b.where(mask, frame.size(kernel.entry.extent), 0))
        with b.forever() as break_if:
            is_open = low.value < high.value
            break_if(~b.any(is_open))
            middle = (low.value + high.value) >> 1
            pivot = frame.buffers[kernel.rows.buffer].gather(middle + row_starts, is_open)
            goes_left = (pivot > x if kernel.after_equals else pivot >= x) | ~is_open
            low.value = b.where(goes_left, low.value, middle + 1)
            high.value = b.where(goes_left, middle, high.value)
        frame.buffers[0].store(at, low.value, mask)
    steps = typical(kernel.entry.extent).bit_length()
    return CpuWorkload(tasks=elements.parts, work=element.extent * steps * WORK_PER_STEP)
