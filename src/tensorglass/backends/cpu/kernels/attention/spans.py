"""Attention over a ragged batch, with the loop nest of `plain.py`.

A task takes one tile of queries of one head of one sequence. The grid is sized for the longest sequence, and a task
that lies past the end of its own does nothing. Tiles and blocks of keys count from the sequence's first token, so its
result has the same bits wherever it lies in the batch.
"""

from tensorglass.backends.cpu.builder import Value
from tensorglass.backends.cpu.isa import Tile
from tensorglass.backends.cpu.kernels.attention.plain import PlainAttention
from tensorglass.backends.cpu.kernels.attention.queries import AttentionTask
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.ir.sizes import ceil_divide, product
from tensorglass.schedule.kernels import SpanAttentionKernel


def emit_span_attention(frame: KernelFrame, kernel: SpanAttentionKernel) -> CpuWorkload:
    """Emit a task's loop nest for each width of register tile. It runs the narrowest that holds its queries."""
    b = frame.b
    isa = b.target.isa
    tiles = sorted((Tile(*shape, isa.lanes) for shape in isa.tiles), key=lambda tile: tile.width)
    has_all_queries = kernel.queries == "all"
    if not has_all_queries:
        tiles = tiles[:1]
    widest = tiles[-1].width
    query_blocks = ceil_divide(kernel.query.extent, widest) if has_all_queries else 1
    grid = (kernel.batch.extent, kernel.head.extent, query_blocks)

    sequence, head, query_block = frame.unravel_task(*grid)
    first_token, length = _load_span(frame, kernel, sequence)
    first_query = length - 1 if kernel.queries == "last" else query_block * widest
    with b.when((length <= 0) | (first_query >= length)):
        b.return_early()
    end_query = b.minimum(first_query + (widest if has_all_queries else 1), length)
    task = AttentionTask(
        origin={kernel.batch: sequence, kernel.head: head, kernel.first_token: first_token},
        first_query=first_query,
        end_query=end_query,
        keys=length,
        tiles=1,
    )

    queries = end_query - first_query
    narrower = 0
    for tile in tiles:
        with b.when((queries > narrower) & (queries <= tile.width)), frame.scratch_namespace(f"width{tile.width}"):
            PlainAttention(frame, kernel, tile, task).emit()
        narrower = tile.width

    rows = kernel.first_token.extent if has_all_queries else kernel.batch.extent * widest
    work_per_score = kernel.feature.extent + kernel.value_feature.extent
    return CpuWorkload(product(grid), work=rows * kernel.head.extent * kernel.key.extent * work_per_score)


def _load_span(frame: KernelFrame, kernel: SpanAttentionKernel, sequence: Value) -> tuple[Value, Value]:
    """Load a sequence's first token and its length. They are clamped, so that no input can lead out of a buffer."""
    b = frame.b
    last_token = frame.size(kernel.first_token.extent - 1)
    first, last = (
        b.minimum(b.maximum(frame.at(access, {kernel.batch: sequence})[0], 0), last_token)
        for access in (kernel.firsts, kernel.lasts)
    )
    return first, b.minimum(last - first + 1, frame.size(kernel.key.extent))
