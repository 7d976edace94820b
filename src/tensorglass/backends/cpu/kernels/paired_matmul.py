"""The loop nest of a matmul by Winograd's inner product, whose packed operands `ir/pairing.py` describes.

A task computes a block of rows by a few panels, which then share each tile of A while it is in the cache:

    for each block of K:
        for each tile of rows:
            for each of the task's panels:
                call the microkernel, which also prefetches that panel's next block
            after the last block of K, apply the epilogue to the tile and store the result
"""

from tensorglass.backends.cpu.builder import Pointer, Value
from tensorglass.backends.cpu.kernels.epilogue import emit_tile_epilogue, prefetch_for_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.backends.cpu.kernels.paired_microkernel import PairedMicrokernel
from tensorglass.backends.cpu.kernels.paired_packing import packed_rows_at
from tensorglass.backends.cpu.kernels.paired_rows import BLOCK_TERMS
from tensorglass.ir.pairing import PERIOD, ROW_GROUP, TILE, ColumnTerm, blocks_along
from tensorglass.ir.sizes import Size, at_least, ceil_divide, maximum, product, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import PairedMatMulKernel

F32 = DType.F32
# A block of this many rows of A, the task's block of B and the next one come to 720 KiB of a 1 MiB L2 cache.
MAX_ROWS = 144
# Fewer rows than this don't hide the loading of B.
MIN_ROWS = 32
# The panels in a task, the best first. A later count is taken if only that one divides the panels evenly.
TASK_PANELS = (3, 2)


def emit_paired_matmul(frame: KernelFrame, kernel: PairedMatMulKernel) -> CpuWorkload:
    frame.pass_constants()
    return _PairedGemm(frame, kernel).emit()


def _panels_per_task(rows: Size, panels: int) -> int:
    """Choose how many panels share each tile of A. A lone tile stays in the cache anyway, so more tasks are better."""
    if at_least(TILE, rows):
        return 1
    return next((count for count in TASK_PANELS if panels % count == 0), TASK_PANELS[0])


class _PairedGemm:
    """The emitter of one task. Making one emits the code that finds the task's rows and panels."""

    def __init__(self, frame: KernelFrame, kernel: PairedMatMulKernel) -> None:
        self.frame = frame
        self.b = frame.b
        self.kernel = kernel
        k_blocks, block_k = blocks_along(kernel.k.extent)
        self.has_one_block = k_blocks == 1
        self.k_blocks = frame.size(k_blocks)
        self.block_k = frame.size(block_k)
        panels = typical(ceil_divide(kernel.column.extent, TILE))
        self.group_size = _panels_per_task(kernel.row.extent, panels)
        self.width = self.group_size * TILE

        groups = ceil_divide(panels, self.group_size)
        row_blocks = split(kernel.row.extent, largest=MAX_ROWS, smallest=MIN_ROWS, multiple=TILE, other_tasks=groups)
        self.grid = (row_blocks.parts, groups)
        row_block, group = frame.unravel_task(*self.grid)
        self.block_rows = row_blocks.largest
        self.first_row, self.end_row = row_blocks.range(frame, row_block)
        self.first_panel, self.end_panel = frame.block_range(group, self.group_size, panels)

    def emit(self) -> CpuWorkload:
        """Emit the task's loops over the blocks of K and the tiles of rows."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        # With a single block of K each tile is finished at once, so one tile of scratch space serves them all.
        scratch_rows = TILE if self.has_one_block else self.block_rows
        with frame.scratch_namespace("product"):
            accumulators = frame.book("sums", scratch_rows * self.width)
        column = self.first_panel * TILE
        with b.loop(self.k_blocks) as k_block, b.loop(self.end_row, start=self.first_row, step=TILE) as row:
            rows = (row, b.minimum(row + TILE, self.end_row))
            c = accumulators if self.has_one_block else accumulators + (row - self.first_row) * self.width
            is_last_block = b.equal(k_block, self.k_blocks - 1)
            with b.loop(self.end_panel, start=self.first_panel) as panel:
                with b.when(is_last_block):
                    prefetch_for_epilogue(frame, kernel, 0, rows, panel * TILE, TILE)
                self._call_microkernel(rows, panel, k_block, c + (panel - self.first_panel) * TILE)
            with b.when(is_last_block):
                emit_tile_epilogue(frame, kernel, 0, rows, column, c, self.width)

        # One row costs about as much as four, since the time goes into loading B.
        work = maximum(kernel.row.extent, 4) * kernel.column.extent * kernel.k.extent
        return CpuWorkload(product(self.grid), work)

    def _weights(self, panel: Value, k_block: Value) -> Pointer:
        """Locate a block of a panel of B."""
        first_step = panel * self.frame.size(self.kernel.k.extent) + k_block * self.block_k
        return self.frame.at(self.kernel.b, {}) + first_step * TILE

    def _terms(self, panel: Value, k_block: Value) -> Pointer:
        """Locate the `PairTerms` of a block of a panel."""
        return self.frame.at(self.kernel.terms, {}) + (panel * self.k_blocks + k_block) * BLOCK_TERMS

    def _call_microkernel(self, rows: tuple[Value, Value], panel: Value, k_block: Value, c: Pointer) -> None:
        """Multiply one block of the tile of `rows` by that of `panel`, into `c`."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        row, end_row = rows
        a = (
            *packed_rows_at(frame, frame.at(kernel.a, {}), kernel, row, k_block),
            frame.size(kernel.k.extent * ROW_GROUP),
        )
        columns = b.minimum(TILE, frame.size(kernel.column.extent) - panel * TILE)
        steps = b.minimum(self.block_k, frame.size(kernel.k.extent) - k_block * self.block_k)

        # Each group of rows prefetches a slice of the panel's next block. After the last, that is the next task's.
        is_last_block = b.equal(k_block, self.k_blocks - 1)
        next_panel = b.where(is_last_block, panel + self.group_size, panel)
        next_block = b.where(is_last_block, 0, k_block + 1)
        following = self._weights(next_panel, next_block)
        for term in ColumnTerm:  # The accumulators start from these, so a miss would hold up everything.
            self._terms(next_panel, next_block).prefetch(term * TILE)
        row_groups = (self.end_row - self.first_row + ROW_GROUP - 1) // ROW_GROUP
        prefetch_step = (row_groups + (PERIOD * TILE * F32.size - 1)) // row_groups
        slice_bytes = prefetch_step * (self.block_k // PERIOD)
        prefetch = (following.address + (row - self.first_row) // ROW_GROUP * slice_bytes, prefetch_step)

        weights = (self._weights(panel, k_block), self._terms(panel, k_block))
        b.call(PairedMicrokernel(), *a, end_row - row, *weights, columns, steps, c, self.width, k_block, *prefetch)
