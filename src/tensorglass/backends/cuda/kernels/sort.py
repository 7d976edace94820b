"""Emits the Triton kernels that find the sorted order of each row's keys, for `sort` and `topk`."""

from tensorglass.backends.cuda.kernels.arithmetic import reduce
from tensorglass.backends.cuda.kernels.writer import I32, I64, MaskedRange, TritonValue, TritonWriter, block_size
from tensorglass.ir.sizes import Size, ceil_divide
from tensorglass.schedule.kernels import Access, MergeKernel, SortKernel

MERGE_BLOCK = 32


def emit_sort(w: TritonWriter, kernel: SortKernel) -> Size:
    """Emit an argsort that stores the indices of `count` keys of each row. Return the number of programs.

    It is a rank sort: a key's place is the number of keys that go before it. That is quadratic, so long rows
    are merged instead. Each program ranks one block of one row's keys.
    """
    length = kernel.column.extent
    side = block_size(length, 64)
    blocks_per_row = ceil_divide(length, side)
    row, block = w.grid_index(kernel.row.extent, blocks_per_row)

    own = w.masked_range(block, side, 0, length, unit=side)
    own_keys = _load(w, kernel, kernel.keys, row, own)
    predecessors = w.block(0, I32, {0: side, 1: side})
    with w.loop(w.size(length), side) as start:
        others = w.masked_range(start, side, 1, length)
        other_keys = _load(w, kernel, kernel.keys, row, others)
        goes_before = _goes_before(w, other_keys, others.positions, own_keys, own.positions)
        if others.mask is not None:
            goes_before &= others.mask
        w.assign(predecessors, predecessors + w.cast(goes_before, I32))

    _store_by_rank(w, kernel, row, own, reduce(w, predecessors, "sum", 1), side)
    return kernel.row.extent * blocks_per_row


def emit_merge(w: TritonWriter, kernel: MergeKernel) -> Size:
    """Emit one round of a merge sort, and return the number of programs.

    A key's place among the merged runs is the sum of its places in each, and a binary search finds those. Each program
    places one block of one row's keys, and searches all the runs at once.
    """
    blocks_per_row = ceil_divide(kernel.column.extent, MERGE_BLOCK)
    row, block = w.grid_index(kernel.row.extent, blocks_per_row)

    def load_entries(places: TritonValue, mask: TritonValue | None) -> tuple[TritonValue, TritonValue]:
        """Load the columns at these places of the order, and their keys."""
        columns = _load(w, kernel, kernel.order, row, MaskedRange(places, mask))
        return columns, _load(w, kernel, kernel.keys, row, MaskedRange(columns, mask))

    own = w.masked_range(block, MERGE_BLOCK, 0, kernel.column.extent, unit=MERGE_BLOCK)
    own_columns, own_keys = load_entries(*own)
    merged_length = kernel.run * kernel.ways
    first_place = w.cast(own.positions, I64) // merged_length * merged_length
    starts = first_place + w.cast(w.arange(kernel.ways, 1), I64) * kernel.run
    low = w.let(f"{starts}", I64)
    high = w.minimum(starts + kernel.run, w.size(kernel.column.extent))
    with w.loop(kernel.run.bit_length()):
        is_open = low < high
        middle = (low + high) >> 1
        columns, keys = load_entries(middle, is_open)
        goes_right = is_open & _goes_before(w, keys, columns, own_keys, own_columns)
        w.assign(low, w.where(goes_right, middle + 1, low))
        w.assign(high, w.where(goes_right, high, w.minimum(middle, high)))

    rank = first_place + reduce(w, low - starts, "sum", 1)
    _store_by_rank(w, kernel, row, MaskedRange(own_columns, own.mask), rank, MERGE_BLOCK)
    return kernel.row.extent * blocks_per_row


def _load(w: TritonWriter, kernel: SortKernel, operand: Access, row: TritonValue, columns: MaskedRange) -> TritonValue:
    offset = w.size(operand.offset, {kernel.row: row, kernel.column: columns.positions})
    return w.load(operand.buffer, offset, columns.mask)


def _goes_before(
    w: TritonWriter, keys: TritonValue, columns: TritonValue, other_keys: TritonValue, other_columns: TritonValue
) -> TritonValue:
    """Compare keys, and their columns where they are equal, which makes the sort stable."""
    return (keys < other_keys) | (w.equal(keys, other_keys) & (columns < other_columns))


def _store_by_rank(
    w: TritonWriter, kernel: SortKernel, row: TritonValue, columns: MaskedRange, rank: TritonValue, block_length: int
) -> None:
    """Store each of a block's columns at its rank, if that is among the ranks that the kernel keeps."""
    count = w.size(kernel.count)
    if kernel.first_rank:
        given = w.load(kernel.first_rank.buffer, w.size(kernel.first_rank.offset, {kernel.row: row}))
        rank -= w.maximum(w.minimum(given, w.size(kernel.column.extent - kernel.count)), 0)
    offset = w.cast(row, I64) * count + rank
    w.store(offset, w.cast(columns.positions, I64), (block_length, 1), columns.mask, rank >= 0, rank < count)
