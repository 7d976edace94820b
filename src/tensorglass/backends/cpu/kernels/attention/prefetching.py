"""Lists the rows of attention's operands that a task prefetches while it computes."""

from typing import NamedTuple

from tensorglass.backends.cpu.builder import Integer, Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.backends.cpu.kernels.attention.queries import QueryTiles
from tensorglass.backends.cpu.kernels.frame import KernelFrame, Positions
from tensorglass.ir.sizes import Axis, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import Access

# Past this many, the hardware prefetcher sees a row as a stream and fetches the rest itself.
MAX_PREFETCHED_FEATURES = 128

# An operand, the position of its first row, the axes of its rows and of their features, and its last row.
_Operand = tuple[Access, Positions, Axis, Axis, Integer]


class PrefetchRows(NamedTuple):
    """Rows of an operand to prefetch in software, since they lie too far apart for the hardware prefetcher."""

    start: Pointer
    stride: Integer
    last_row: Integer
    lines: range  # The offset of each cache line in a row.


def next_block_rows(tiles: QueryTiles, first_key: Value, block_keys: int, is_last_block: Value) -> list[PrefetchRows]:
    """List the rows to prefetch during the block of keys at `first_key`.

    They are the next block of K and V, which after the last block is the next task's first. A task of several tiles
    also prefetches the next task's queries and its own rows of the output.
    """
    b = tiles.b
    frame = tiles.frame
    kernel = tiles.kernel
    task = tiles.task
    query_blocks = task.query_blocks
    assert query_blocks is not None
    grid = (kernel.batch.extent, kernel.head.extent, query_blocks.parts)
    next_batch, next_head, next_query_block = frame.unravel(frame.task + 1, *grid)
    next_first_query, _ = query_blocks.range(frame, next_query_block)
    last_query = task.end_query - task.first_query - 1
    query = b.minimum(first_key, last_query)  # Each block of keys prefetches a different range of the queries.
    next_key = first_key + block_keys
    this_task = tiles.origin | {kernel.query: task.first_query + query, kernel.key: next_key}
    next_task: dict[Axis, Integer] = {**this_task, kernel.batch: next_batch, kernel.head: next_head, kernel.key: 0}
    next_task[kernel.query] = next_first_query + query
    next_block = {axis: b.where(is_last_block, next_task[axis], this_task[axis]) for axis in this_task}

    operands: list[_Operand] = [
        (kernel.k, next_block, kernel.key, kernel.feature, block_keys),
        (kernel.v, next_block, kernel.key, kernel.value_feature, block_keys),
    ]
    if task.tiles != 1:
        operands.append((kernel.q, next_task, kernel.query, kernel.feature, last_query - query))
        operands.append((kernel.out, this_task, kernel.query, kernel.value_feature, last_query - query))
    return _contiguous_rows(frame, operands)


def next_head_rows(tiles: QueryTiles, first_key: Value, block_keys: int) -> list[PrefetchRows]:
    """List the next head's rows, for a task whose successor is usually the next head of the same sequence."""
    kernel = tiles.kernel
    task = tiles.task
    head = tiles.origin[kernel.head] + 1
    start = tiles.origin | {kernel.head: head, kernel.query: task.first_query, kernel.key: first_key}
    last_query = task.end_query - task.first_query - 1
    operands: list[_Operand] = [
        (kernel.q, start, kernel.query, kernel.feature, last_query),
        (kernel.k, start, kernel.key, kernel.feature, block_keys),
        (kernel.v, start, kernel.key, kernel.value_feature, block_keys),
        (kernel.out, start, kernel.query, kernel.value_feature, last_query),
    ]
    return _contiguous_rows(tiles.frame, operands)


def _contiguous_rows(frame: KernelFrame, operands: list[_Operand]) -> list[PrefetchRows]:
    """Locate the rows of those operands whose features are adjacent in memory."""
    return [
        PrefetchRows(
            start=frame.at(access, start),
            stride=frame.stride(access, row),
            last_row=last_row,
            lines=range(0, min(typical(feature.extent), MAX_PREFETCHED_FEATURES), CACHE_LINE // DType.F32.size),
        )
        for access, start, row, feature, last_row in operands
        if stride_along(access.offset, feature) == 1
    ]
