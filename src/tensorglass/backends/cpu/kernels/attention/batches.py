"""Cuts the attention of a padded batch into tasks, each a few tiles of one head's queries."""

from tensorglass.backends.cpu.kernels.attention.paired import MIN_QUERIES, PairedAttention, suits_pairing
from tensorglass.backends.cpu.kernels.attention.plain import PlainAttention
from tensorglass.backends.cpu.kernels.attention.queries import AttentionTask
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import MIN_TASKS, Split, split
from tensorglass.ir.pairing import TILE
from tensorglass.ir.sizes import ceil_divide, typical
from tensorglass.schedule.kernels import AttentionKernel

# The most tiles of queries that share one copy of a block of keys and values. Their O stays in a 256 KiB L2 cache.
MAX_QUERY_TILES = 8
# The most queries that share one packed block. The CPUs that pair have an L2 cache of 1 MiB.
MAX_PAIRED_QUERIES = 384


def emit_attention(frame: KernelFrame, kernel: AttentionKernel) -> CpuWorkload:
    """Choose the method and the tiling, and emit one task."""
    queries = kernel.query.extent
    heads = kernel.batch.extent * kernel.head.extent
    if suits_pairing(kernel, frame.b.target):
        width = TILE
        blocks = split(
            queries,
            largest=MAX_PAIRED_QUERIES,
            smallest=MIN_QUERIES,
            multiple=width,
            other_tasks=heads,
            repeats_work=True,
        )
        PairedAttention(frame, kernel, _task(frame, kernel, blocks)).emit()
    else:
        tile = frame.b.target.isa.tile_for(typical(queries))
        width = tile.width
        tiles_per_head = ceil_divide(queries, width)
        # A kernel whose tasks have one tile on any machine needs no code to copy keys and values.
        max_tiles = max(1, min(MAX_QUERY_TILES, typical(tiles_per_head), typical(heads * tiles_per_head) // MIN_TASKS))
        blocks = split(queries, largest=max_tiles * width, multiple=width, other_tasks=heads)
        PlainAttention(frame, kernel, tile, _task(frame, kernel, blocks)).emit()

    scores = heads * ceil_divide(queries, width) * width * kernel.key.extent
    return CpuWorkload(heads * blocks.parts, work=scores * (kernel.feature.extent + kernel.value_feature.extent))


def _task(frame: KernelFrame, kernel: AttentionKernel, query_blocks: Split) -> AttentionTask:
    """Find the current task's head and queries."""
    batch, head, query_block = frame.unravel_task(kernel.batch.extent, kernel.head.extent, query_blocks.parts)
    first_query, end_query = query_blocks.range(frame, query_block)
    return AttentionTask(
        origin={kernel.batch: batch, kernel.head: head},
        first_query=first_query,
        end_query=end_query,
        keys=frame.size(kernel.key.extent),
        tiles=query_blocks.largest // query_blocks.multiple,
        query_blocks=query_blocks,
    )
