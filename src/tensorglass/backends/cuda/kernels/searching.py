"""Emits the Triton kernel for binary search in sorted rows."""

from tensorglass.backends.cuda.kernels.writer import I64, TritonWriter, block_size
from tensorglass.ir.sizes import Size, ceil_divide, interval
from tensorglass.schedule.kernels import SearchKernel

# A search of a row whose length is dynamic takes enough steps for any that fits in memory.
MAX_ROW_LENGTH = 1 << 40


def emit_search(w: TritonWriter, kernel: SearchKernel) -> Size:
    """Emit a kernel in which each program seeks a block of elements. Return the number of programs."""
    element = kernel.element
    width = block_size(element.extent, 256)
    elements, mask = w.masked_range(w.program_id, width, 1, element.extent, unit=width)
    x = w.load(kernel.x.buffer, w.size(kernel.x.offset, {element: elements}), mask)
    low = w.block(0, I64, {1: width})
    high = w.block(0, I64, {1: width}) + w.size(kernel.entry.extent)
    _, max_length = interval(kernel.entry.extent)
    with w.loop(int(min(max_length, MAX_ROW_LENGTH)).bit_length()):
        is_open = low < high
        middle = (low + high) >> 1
        offset = w.size(kernel.rows.offset, {element: elements, kernel.entry: middle})
        pivot = w.load(kernel.rows.buffer, offset, is_open, mask)
        goes_left = (pivot > x if kernel.after_equals else pivot >= x) | ~is_open
        w.assign(low, w.where(goes_left, low, middle + 1))
        w.assign(high, w.where(goes_left, middle, high))
    w.store(elements, low, (1, width), mask)
    return ceil_divide(element.extent, width)
