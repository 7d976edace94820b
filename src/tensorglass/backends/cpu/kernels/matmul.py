"""Matmul as a cache-blocked GEMM, `C = A @ B`, in the style of BLIS, with a fused epilogue.

A task computes one block of rows (MC) by one panel of columns (NR), or by several panels if K is small:

    for each block of K (KC):
        find this block of B's panel, packing it into scratch space unless the weights were packed ahead of time
        for each register tile of rows (MR):
            for each of the task's panels:
                call the microkernel, which accumulates into scratch space and prefetches the next block of B
                after the last block of K, apply the epilogue to the tile and store the result

A is never packed: the microkernel reads it in place, through a table of row addresses.

In a grouped matmul, a task looks up its block of rows, and the matrix that they are multiplied by, in a table.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tensorglass.backends.cpu.builder import Pointer, Value
from tensorglass.backends.cpu.builder.dots import pack_factor
from tensorglass.backends.cpu.isa import CACHE_LINE, Tile
from tensorglass.backends.cpu.kernels.epilogue import accumulator_term, emit_tile_epilogue, prefetch_for_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import MIN_TASKS, fewest_parts, split
from tensorglass.backends.cpu.kernels.microkernels import (
    UNROLL,
    GemmMicrokernel,
    Transpose,
    isa_for,
    one_register_vectors,
    row_table,
)
from tensorglass.ir.grouped import MAX_BLOCK_ROWS, ROW_BLOCK_FIELDS
from tensorglass.ir.sizes import Size, ceil_divide, maximum, minimum, product, stride_along, typical
from tensorglass.schedule.kernels import ConvolutionKernel, MatMulKernel, RowBlocks

# Cache blockings, as (rows, 32-bit words along K): BLIS's MC and KC. The first is the default, and tuning tries all.
# With it, a task's rows of A, its block of B and the block being prefetched come to 240 KiB, which any L2 cache holds.
# The rows are a multiple of every tile's, and enough that loading B from memory hides behind the arithmetic.
# A default of 512 words gains 1% at most.
BLOCKINGS = ((144, 256), (48, 256), (288, 256), (96, 512), (48, 1024), (240, 128))
# To make more tasks, row blocks shrink to this many rows, which still hide the loading of B.
MIN_BLOCK_ROWS = 24
# Each task packs its own panel of a variable B. Beyond these bytes that misses L2, so more rows share the cost.
MAX_CACHED_B = 1 << 20


def emit_matmul(frame: KernelFrame, kernel: MatMulKernel) -> CpuWorkload:
    with one_register_vectors(frame.b, frame.buffers[kernel.a.buffer].dtype):
        return BlockedGemm(frame, kernel).emit()


def even_blocks(total: Size, max_size: int, multiple: int) -> tuple[Size, Size]:
    """Cut `total` into blocks of at most about `max_size`, and return their number and their size.

    If `total` is known, the size is evened out so that the last block is not much smaller than the rest, and then
    rounded up to a multiple of `multiple`.
    """
    if not isinstance(total, int):
        return ceil_divide(total, max_size), max_size
    even_size = ceil_divide(total, ceil_divide(total, max_size))
    size = ceil_divide(even_size, multiple) * multiple
    return ceil_divide(total, size), size


class MicrokernelArguments(NamedTuple):
    """The arguments that every GEMM microkernel takes after its operands, in order."""

    c: Pointer
    accumulate: Value  # Positive to add to C, and zero to overwrite it.
    prefetch_address: Value
    prefetch_stride: Value


class BlockedGemm:
    """The emitter of the GEMM's loop nest around the microkernel.

    It reduces over `total_k` elements in `k_blocks` blocks. Convolution and the block-quantized matmul subclass it, to
    change what a block of K is, how A is addressed and which microkernel is called.
    """

    def __init__(self, frame: KernelFrame, kernel: MatMulKernel, quantization_block: int = 0) -> None:
        """Choose the register tile and the cache blocking, and emit the code that finds the task's rows and panels.

        If the weights have a scale for each `quantization_block` elements of K, a block of K is a multiple of that.
        """
        self.frame = frame
        self.b = frame.b
        self.kernel = kernel
        a_type = frame.buffers[kernel.a.buffer].dtype
        self.b_type = frame.buffers[kernel.b.buffer].dtype
        self.types = (a_type, self.b_type)
        self.pack_factor = pack_factor(a_type)

        max_rows, max_words = BLOCKINGS[kernel.blocking]
        if quantization_block:
            max_words *= 2  # Such weights are small, so a longer block of them fits the cache.
        if not kernel.panel_width and typical(kernel.k.extent * kernel.column.extent) * self.b_type.size > MAX_CACHED_B:
            max_rows *= 4
        self.max_block_k = max_words * self.pack_factor
        self.tile = self._choose_tile(max_rows)
        self.total_k = kernel.k.extent
        self.panels = ceil_divide(kernel.column.extent, self.tile.width)
        self.k_blocks, self.block_k = even_blocks(kernel.k.extent, self.max_block_k, quantization_block or self.b.lanes)
        self._find_task(max_rows)

    def _find_task(self, max_rows: int) -> None:
        """Cut the result into tasks, panels first and then rows, and emit the code that finds this task's share.

        `group_size` and `block_rows` are the most panels and rows that a task has at any thread count.
        """
        frame = self.frame
        kernel = self.kernel
        batch = kernel.batch.extent
        fewest_blocks = (
            kernel.groups.count if kernel.groups else fewest_parts(kernel.row.extent, max_rows, self.tile.rows)
        )
        max_panels = self._max_panels_per_task(batch * fewest_blocks)
        panel_groups = split(self.panels, largest=max_panels, other_tasks=batch * fewest_blocks)
        self.group_size = panel_groups.largest
        if kernel.groups:
            self.grid = (batch, kernel.groups.count, panel_groups.parts)
            _, row_block, panel_group = frame.unravel_task(*self.grid)
            self.block_rows: Size = MAX_BLOCK_ROWS
            # The group selects a matrix of B as a batch would. No other operand depends on the batch.
            self.batch, self.first_row, self.end_row = self._look_up_row_block(kernel.groups, row_block)
        else:
            row_blocks = split(
                kernel.row.extent,
                largest=max_rows,
                smallest=MIN_BLOCK_ROWS,
                multiple=self.tile.rows,
                other_tasks=batch * panel_groups.parts,
            )
            self.grid = (batch, row_blocks.parts, panel_groups.parts)
            self.batch, row_block, panel_group = frame.unravel_task(*self.grid)
            self.block_rows = row_blocks.largest
            self.first_row, self.end_row = row_blocks.range(frame, row_block)
        self.first_panel, self.end_panel = panel_groups.range(frame, panel_group)

    def _look_up_row_block(self, groups: RowBlocks, row_block: Value) -> tuple[Value, Value, Value]:
        """Load a row block's group, its first row and the end of its rows. End the task if the block is empty."""
        entry = self.frame.at(groups.table, {}) + row_block * ROW_BLOCK_FIELDS
        group, first_row, end_row = (entry[field] for field in range(ROW_BLOCK_FIELDS))
        with self.b.when(first_row >= end_row):
            self.b.return_early()
        return group, first_row, end_row

    def full_tile(self) -> Tile:
        """Give the register tile for a matmul of many rows, which is as wide as B's panels."""
        isa = isa_for(self.b.target.isa, self.types[0])
        if self.kernel.panel_width:
            return isa.tile_of_width(self.kernel.panel_width)
        return isa.tile_for(typical(self.kernel.column.extent))

    def _choose_tile(self, max_rows: int) -> Tile:
        """Choose the register tile: the full one, shortened to divide a single block of rows evenly."""
        tile = self.full_tile()
        rows = self.kernel.row.extent
        if isinstance(rows, int) and 0 < rows <= max_rows and not self.kernel.groups:
            # A last tile of a row or two is bound by FMA latency, so 49 rows are better as seven tiles of seven.
            _, even_rows = even_blocks(rows, tile.rows, 1)
            return replace(tile, rows=typical(even_rows))
        return tile

    def _max_panels_per_task(self, row_blocks: Size) -> int:
        """Choose the most weight panels that one task covers, given the fewest blocks of rows in the whole batch.

        With a small K the matmul is bound by its stores, so a task takes several panels and writes whole rows.
        Together those panels are no larger than two full blocks of K of a single panel.
        """
        kernel = self.kernel
        if not kernel.panel_width or not isinstance(self.panels, int):
            return 1
        taps = kernel.taps if isinstance(kernel, ConvolutionKernel) else ()
        k = typical(kernel.k.extent * product(tap.extent for tap in taps))
        if k > self.max_block_k:
            return 1
        cache_limit = 2 * self.max_block_k // max(k, 1)
        parallelism_limit = self.panels * typical(row_blocks) // MIN_TASKS
        return max(1, min(cache_limit, parallelism_limit))

    def emit(self) -> CpuWorkload:
        """Emit the task's loop over the blocks of K."""
        frame = self.frame
        kernel = self.kernel
        # With a single block of K each tile is finished at once, so one tile of scratch space serves them all.
        scratch_rows = self.tile_heights()[-1] if self.k_blocks == 1 else self.block_rows
        accumulator_type = kernel.store.body[accumulator_term(kernel)].dtype
        with frame.scratch_namespace("product"):
            accumulators = frame.book("sums", scratch_rows * self.tile.width, accumulator_type)
        row_tiles = (self.end_row - self.first_row + self.tile.rows - 1) // self.tile.rows
        k_blocks = frame.size(maximum(self.k_blocks, 1))  # A matmul with K = 0 still writes its zeros.
        with self.b.loop(k_blocks) as k_block:
            self._emit_k_block(k_block, k_blocks, row_tiles, accumulators)

        # One row costs about as much as four, since the time goes into loading B.
        work = kernel.batch.extent * maximum(kernel.row.extent, 4) * kernel.column.extent * self.total_k
        return CpuWorkload(product(self.grid), work)

    def _emit_k_block(self, k_block: Value, k_blocks: Value | int, row_tiles: Value, accumulators: Pointer) -> None:
        """Emit the macrokernel: the loops over the task's row tiles and panels, for one block of K."""
        b = self.b
        frame = self.frame
        tile = self.tile
        k_start, k_count = self.k_range(k_block)
        panels = self._packed_panel(self.first_panel, k_start, k_count)
        panel_size = self.panel_elements(k_count)
        # Packed weights are read once, front to back, so each row tile prefetches a slice of the block that follows.
        slice_bytes = panel_size * self.b_type.size // row_tiles
        prefetch_stride = slice_bytes // b.maximum(self.iterations(k_count) * self.prefetches(), 1)
        panel_count = 1 if self.group_size == 1 else self.end_panel - self.first_panel
        self.prepare_panels(panels, k_count * panel_count)

        with b.loop(row_tiles) as row_tile:
            row = self.first_row + row_tile * tile.rows
            c = accumulators if self.k_blocks == 1 else accumulators + row_tile * (tile.rows * tile.width)
            a_rows = self.row_table(row, k_block)
            with b.loop(panel_count) as n:
                panel = panels + n * panel_size
                column = (self.first_panel + n) * tile.width
                next_block = panel + panel_size * panel_count
                arguments = MicrokernelArguments(
                    c=c,
                    accumulate=k_block,
                    prefetch_address=next_block.address + row_tile * slice_bytes,
                    prefetch_stride=prefetch_stride,
                )
                rows = (row, b.minimum(row + tile.rows, self.end_row))
                is_last_block = b.equal(k_block, k_blocks - 1)
                with b.when(is_last_block):
                    prefetch_for_epilogue(frame, self.kernel, self.batch, rows, column, tile.width)
                self.call_microkernel(row, k_block, a_rows, panel, arguments)
                with b.when(is_last_block):
                    emit_tile_epilogue(frame, self.kernel, self.batch, rows, column, c, tile.width)

    def prepare_panels(self, panels: Pointer, k_count: Value) -> None:
        """Emit any work on the task's block of B that all its row tiles share. `k_count` is summed over the panels."""

    def k_range(self, k_block: Value) -> tuple[Value, Value]:
        """Compute where along K a block starts, and how many elements it has."""
        size = self.frame.size(self.block_k)
        start = k_block * size
        remaining = self.frame.size(self.kernel.k.extent) - k_block * size
        return start, self.b.minimum(size, remaining)

    def panel_elements(self, k_count: Value) -> Value:
        """Compute how many elements of B's buffer `k_count` rows of a packed panel take."""
        return k_count * self.tile.width

    def iterations(self, k_count: Value) -> Value:
        """Compute how many iterations the microkernel's unrolled loop takes for `k_count` elements of K."""
        return k_count // (UNROLL * self.pack_factor)

    def prefetches(self) -> int:
        """Choose how many cache lines the microkernel prefetches in each iteration.

        Between them, a task's row tiles then cover the next block of packed weights.
        """
        if not self.kernel.panel_width:
            return 0
        rows = self.kernel.row.extent
        row_tiles = 1
        if isinstance(rows, int):
            _, row_blocks, _ = self.grid
            usual_rows = MAX_BLOCK_ROWS if self.kernel.groups else rows / max(typical(row_blocks), 1)
            row_tiles = max(math.ceil(usual_rows / self.tile.rows), 1)
        bytes_per_iteration = UNROLL * self.tile.width * self.pack_factor * self.b_type.size
        return typical(ceil_divide(bytes_per_iteration, CACHE_LINE * row_tiles))

    def _packed_panel(self, panel: Value, k_start: Value, k_count: Value) -> Pointer:
        """Return a pointer to one block of K of a panel of B, dense, packing it now if B is not packed already."""
        if not self.kernel.panel_width:
            return self._pack_panel(panel, k_start, k_count)
        frame = self.frame
        panel_index = self.batch * frame.size(self.panels) + panel
        return frame.at(self.kernel.b, {}) + self.panel_elements(panel_index * frame.size(self.total_k) + k_start)

    def _pack_panel(self, panel: Value, k_start: Value, k_count: Value) -> Pointer:
        """Copy one block of K of a panel of B into scratch space, transposing it if B is contiguous along K."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        width = self.tile.width
        packed = frame.book("panel", minimum(self.block_k, kernel.k.extent) * width, self.b_type)
        source = frame.at(kernel.b, {kernel.batch: self.batch, kernel.k: k_start, kernel.column: panel * width})
        columns = b.minimum(width, frame.size(kernel.column.extent) - panel * width)
        if kernel.column.extent == 1 or stride_along(kernel.b.offset, kernel.column) == 1:
            masks = {at: b.first_lanes(columns - at) for at in range(0, width, b.lanes)}
            with b.loop(k_count) as k:
                for at, mask in masks.items():
                    packed.store(k * width + at, source.load(k * frame.stride(kernel.b, kernel.k) + at, mask))
        else:
            column_stride = frame.stride(kernel.b, kernel.column)
            b.call(Transpose(self.b_type), packed, width, source, column_stride, columns, k_count, width)
        return packed

    def tile_heights(self) -> list[int]:
        """List the heights of microkernel to generate, shortest first: the full tile's, and any for the last rows."""
        rows = self.kernel.row.extent
        full = self.tile.rows
        if not isinstance(rows, int) or self.kernel.groups:
            return sorted({1, full // 2, full})
        last = rows % full or full
        return sorted({min(rows, full), last})

    def dispatch_on_height(self, row: Value) -> Iterator[Tile]:
        """Emit the caller's `for` body once for each tile height, and yield that tile.

        At run time, only the body of the shortest tile that covers the remaining rows from `row` on is executed.
        """
        remaining = self.b.minimum(self.end_row - row, self.tile.rows)
        for shorter, height in itertools.pairwise([0, *self.tile_heights()]):
            with self.b.when((remaining > shorter) & (remaining <= height)):
                yield replace(self.tile, rows=height)

    def row_table(self, row: Value, k_block: Value) -> Pointer:
        """Return the table of the addresses in A of the tile that starts at `row`, for one block of K."""
        kernel = self.kernel
        k_start, _ = self.k_range(k_block)

        def address_of(a_row: Value) -> Pointer:
            return self.frame.at(kernel.a, {kernel.batch: self.batch, kernel.row: a_row, kernel.k: k_start})

        return row_table(self.b, self.tile_heights()[-1], row, self.end_row, address_of)

    def call_microkernel(
        self, row: Value, k_block: Value, a_rows: Pointer, panel: Pointer, arguments: MicrokernelArguments
    ) -> None:
        """Multiply the tile of A that starts at `row` by `panel`, over one block of K."""
        kernel = self.kernel
        _, k_count = self.k_range(k_block)
        a_stride = self.frame.stride(kernel.a, kernel.k)
        strided = kernel.k.extent != 1 and stride_along(kernel.a.offset, kernel.k) != 1
        for tile in self.dispatch_on_height(row):
            microkernel = GemmMicrokernel(tile, strided, prefetches=self.prefetches(), types=self.types)
            self.b.call(microkernel, a_rows, a_stride, panel, k_count, *arguments)
