"""Emits the Triton kernel that finds the sorted order of each row's keys, for `sort` and `topk`."""

from tensorglass.backends.cuda.kernels.arithmetic import reduce
from tensorglass.backends.cuda.kernels.writer import I32, I64, MaskedRange, TritonValue, TritonWriter, block_size
from tensorglass.ir.sizes import Size, ceil_divide
from tensorglass.schedule.kernels import SortKernel


def emit_sort(w: TritonWriter, kernel: SortKernel) -> Size:
    """Emit an argsort that stores the indices of `count` keys of each row. Return the number of programs.

    It is a rank sort: a key's place is the number of keys that go before it. That is quadratic, but it is stable
    and needs no scratch memory. Each program ranks one block of one row's keys.
    """
    length = kernel.column.extent
    side = block_size(length, 64)
    blocks_per_row = ceil_divide(length, side)
    row, block = w.grid_index(kernel.row.extent, blocks_per_row)

    def load_keys(columns: MaskedRange) -> TritonValue:
        offset = w.size(kernel.keys.offset, {kernel.row: row, kernel.column: columns.positions})
        return w.load(kernel.keys.buffer, offset, columns.mask)

    own = w.masked_range(block, side, 0, length, unit=side)
    own_keys = load_keys(own)
    predecessors = w.block(0, I32, {0: side, 1: side})
    with w.loop(w.size(length), side) as start:
        others = w.masked_range(start, side, 1, length)
        other_keys = load_keys(others)
        is_lower = other_keys < own_keys
        wins_tie = w.equal(other_keys, own_keys) & (others.positions < own.positions)
        goes_before = is_lower | wins_tie
        if others.mask is not None:
            goes_before &= others.mask
        w.assign(predecessors, predecessors + w.cast(goes_before, I32))

    rank = reduce(w, predecessors, "sum", 1)
    count = w.size(kernel.count)
    if kernel.first_rank:
        given = w.load(kernel.first_rank.buffer, w.size(kernel.first_rank.offset, {kernel.row: row}))
        rank -= w.maximum(w.minimum(given, w.size(length - kernel.count)), 0)
    output_offset = w.cast(row, I64) * count + rank
    w.store(output_offset, w.cast(own.positions, I64), (side, 1), own.mask, rank >= 0, rank < count)
    return kernel.row.extent * blocks_per_row
