"""Emits the Triton kernel for embedding bags."""

from tensorglass.backends.cuda.kernels.arithmetic import TritonMath
from tensorglass.backends.cuda.kernels.writer import I64, TritonValue, TritonWriter, block_size
from tensorglass.ir.sizes import Axis, Size, ceil_divide
from tensorglass.schedule.kernels import Access, BagKernel


def emit_bags(w: TritonWriter, kernel: BagKernel) -> Size:
    """Emit a kernel in which each program reduces a block of one bag's columns. Return the number of programs."""
    m = TritonMath(w)
    dtype = w.dtypes[0]
    width = block_size(kernel.column.extent, 256)
    blocks_per_bag = ceil_divide(kernel.column.extent, width)
    bag, block = w.grid_index(kernel.bag.extent, blocks_per_bag)
    columns, mask = w.masked_range(block, width, 1, kernel.column.extent, unit=width)

    def element(vector: Access, axis: Axis, at: TritonValue) -> TritonValue:
        return w.load(vector.buffer, w.size(vector.offset, {axis: at}))

    start = element(kernel.bounds, kernel.bound, bag)
    end = element(kernel.bounds, kernel.bound, bag + 1)
    entries = w.size(kernel.entry.extent)
    latest_start = w.where(w.equal(w.as_block(bag), 0), 0, end)
    has_bad_start = (start < 0) | (start > latest_start)
    has_bad_end = end > entries
    w.fail_if(has_bad_start, 0, start, latest_start)
    w.fail_if(has_bad_end, 0, end, entries)
    length = w.where(has_bad_start | has_bad_end, 0, end - start)

    result = w.block(0, dtype, {1: width})
    count = w.block(0, I64)
    with w.loop(w.let(f"tl.max({length})", I64)) as step:
        index = element(kernel.indices, kernel.entry, start + step)
        rows = w.size(kernel.row.extent)
        is_outside = (index < 0) | (index >= rows)
        w.fail_if(is_outside, 0, index, rows)
        counts = ~is_outside if kernel.op.padding is None else ~is_outside & ~w.equal(index, kernel.op.padding)
        offset = w.size(kernel.table.offset, {kernel.row: index, kernel.column: columns})
        x = m.convert(w.load(kernel.table.buffer, offset, counts, mask), dtype)
        if kernel.weights:
            x *= element(kernel.weights, kernel.entry, start + step)
        combined = w.where(w.equal(count, 0), x, w.maximum(x, result)) if kernel.op.mode == "max" else result + x
        w.assign(result, w.where(counts, combined, result))
        w.assign(count, count + w.cast(counts, I64))
    if kernel.op.mode == "mean":
        result /= w.cast(w.maximum(count, 1), dtype)
    w.store(w.cast(bag, I64) * w.size(kernel.column.extent) + columns, result, (1, width), mask)
    return kernel.bag.extent * blocks_per_bag
