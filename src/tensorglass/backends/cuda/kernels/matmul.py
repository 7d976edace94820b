"""Emits the Triton kernel for a matmul with a small K and a fused epilogue. Other matmuls go to cuBLAS."""

from tensorglass.backends.cuda.kernels.arithmetic import dot
from tensorglass.backends.cuda.kernels.terms import AxisLanes, TritonScope, TritonTermEmitter
from tensorglass.backends.cuda.kernels.tiles import MIN_DOT_SIDE, load_tile
from tensorglass.backends.cuda.kernels.writer import F32, MaskedRange, TritonWriter, block_size
from tensorglass.ir.sizes import Size, ceil_divide, product
from tensorglass.schedule.kernels import MatMulKernel
from tensorglass.schedule.terms import Accumulator

MAX_TILE_SIDE = 32


def emit_matmul(w: TritonWriter, kernel: MatMulKernel) -> Size:
    """Emit a matmul in which each program computes one output tile and its epilogue. Return the number of programs."""
    block_m = block_size(kernel.row.extent, MAX_TILE_SIDE, MIN_DOT_SIDE)
    block_n = block_size(kernel.column.extent, MAX_TILE_SIDE, MIN_DOT_SIDE)
    block_k = block_size(kernel.k.extent, MAX_TILE_SIDE, MIN_DOT_SIDE)
    grid = (kernel.batch.extent, ceil_divide(kernel.row.extent, block_m), ceil_divide(kernel.column.extent, block_n))
    batch, row_block, column_block = w.grid_index(*grid)
    rows = w.masked_range(row_block, block_m, 0, kernel.row.extent, unit=block_m)
    columns = w.masked_range(column_block, block_n, 1, kernel.column.extent, unit=block_n)

    accumulator = w.block(0, F32, {0: block_m, 1: block_n})
    with w.loop(w.size(kernel.k.extent), block_k) as k_start:
        k_as_rows = w.masked_range(k_start, block_k, 0, kernel.k.extent)
        k_as_columns = w.masked_range(k_start, block_k, 1, kernel.k.extent)
        a_ranges = {kernel.batch: MaskedRange(batch), kernel.row: rows, kernel.k: k_as_columns}
        b_ranges = {kernel.batch: MaskedRange(batch), kernel.k: k_as_rows, kernel.column: columns}
        a = load_tile(w, kernel.a, a_ranges, (block_m, block_k))
        b = load_tile(w, kernel.b, b_ranges, (block_k, block_n))
        w.assign(accumulator, dot(w, accumulator, a, b))

    epilogue = kernel.store
    scope = TritonScope(
        w.lines,
        axes={kernel.batch: AxisLanes(batch), kernel.row: AxisLanes(*rows), kernel.column: AxisLanes(*columns)},
        values={n: accumulator for n, term in enumerate(epilogue.body) if isinstance(term, Accumulator)},
    )
    terms = TritonTermEmitter(w, epilogue, max_lanes=[])  # An epilogue has no reductions.
    offset = terms.size(epilogue.offset, scope)
    result = terms.value(epilogue.value, scope)
    w.store(offset, result, (block_m, block_n), rows.mask, columns.mask)
    return product(grid)
