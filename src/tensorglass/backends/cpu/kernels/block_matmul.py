"""Matmul of integer activations by block-quantized int4 or int8 weights.

The loop nest is that of `matmul.py`, with a microkernel of its own. The weights have one scale for each column and each
`BLOCK` elements of K, in the layout that `ir/blocks.py` describes. A task with few rows, as in decoding, unpacks them
in registers. One with many rows unpacks them once, into scratch space.
"""

import math
from dataclasses import replace

from tensorglass.backends.cpu.builder import Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE, Tile
from tensorglass.backends.cpu.kernels.block_microkernels import BlockQuantizedMicrokernel, UnpackBlocks, WeightBlocks
from tensorglass.backends.cpu.kernels.block_multipliers import multiplier_for
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.matmul import BlockedGemm, MicrokernelArguments
from tensorglass.backends.cpu.kernels.microkernels import row_table
from tensorglass.ir.blocks import BLOCK, activation_block_bytes
from tensorglass.ir.sizes import minimum, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import BlockMatMulKernel

# From this many rows on, a task unpacks its weights once. With fewer, storing them costs more than it saves.
MIN_ROWS_TO_UNPACK = 32
# A tile with fewer accumulators than this loads too much for each multiplication.
MIN_ACCUMULATORS = 12


def emit_block_matmul(frame: KernelFrame, kernel: BlockMatMulKernel) -> CpuWorkload:
    return _BlockQuantizedGemm(frame, kernel).emit()


class _BlockQuantizedGemm(BlockedGemm):
    """The GEMM's loop nest for block-quantized weights. One iteration of its microkernel is one quantization block."""

    def __init__(self, frame: KernelFrame, kernel: BlockMatMulKernel) -> None:
        super().__init__(frame, kernel, quantization_block=BLOCK)
        self.has_block_activations = kernel.has_block_activations
        multiplier = multiplier_for(self.b.target, frame.buffers[kernel.a.buffer].dtype, kernel.bits)
        self.packed = WeightBlocks(multiplier, self.tile.width)
        self.unpacked = WeightBlocks(multiplier, self.tile.width, is_unpacked=True)
        self.scratch: Pointer | None = None  # For the unpacked weights.
        if typical(self.block_rows) >= MIN_ROWS_TO_UNPACK:
            blocks = self.group_size * (minimum(self.block_k, kernel.k.extent) // BLOCK)
            self.scratch = frame.book("unpacked", blocks * self.unpacked.block_bytes, DType.U8)

    def full_tile(self) -> Tile:
        """Shorten the usual tile until C fits in registers too, which gains about 6%, unless that leaves too few."""
        tile = super().full_tile()
        accumulators = self.b.target.isa.accumulators // 2
        if accumulators < MIN_ACCUMULATORS:
            return tile
        return replace(tile, rows=min(tile.rows, accumulators // tile.vectors))

    def panel_elements(self, k_count: Value) -> Value:
        return self.iterations(k_count) * self.packed.block_bytes

    def iterations(self, k_count: Value) -> Value:
        return k_count // BLOCK

    def prefetches(self) -> int:
        return math.ceil(self.packed.block_bytes / CACHE_LINE)

    def row_table(self, row: Value, k_block: Value) -> Pointer:
        if not self.has_block_activations:
            return super().row_table(row, k_block)
        kernel = self.kernel
        a = self.frame.buffers[kernel.a.buffer]
        k_start, _ = self.k_range(k_block)

        def address_of(a_row: Value) -> Pointer:
            element = self.frame.size(kernel.a.offset, {kernel.batch: self.batch, kernel.row: a_row, kernel.k: k_start})
            return a + element // BLOCK * (activation_block_bytes(a.dtype) // a.dtype.size)

        return row_table(self.b, self.tile_heights()[-1], row, self.end_row, address_of)

    def prepare_panels(self, panels: Pointer, k_count: Value) -> None:
        if self.scratch is None:
            return
        self.packed_panels = panels
        unpack = UnpackBlocks(self.packed.multiplier, self.tile.width)
        with self.b.when(self._has_many_rows()):
            self.b.call(unpack, self.scratch, panels, self.iterations(k_count))

    def _has_many_rows(self) -> Value:
        return self.end_row - self.first_row >= MIN_ROWS_TO_UNPACK

    def call_microkernel(
        self, row: Value, k_block: Value, a_rows: Pointer, panel: Pointer, arguments: MicrokernelArguments
    ) -> None:
        _, k_count = self.k_range(k_block)
        blocks = self.iterations(k_count)
        if self.scratch is None:
            self._call_on_packed(row, a_rows, panel, blocks, arguments)
            return
        # A last, short tile reads the packed weights, so that no further microkernels need compiling.
        is_full_tile = row + self.tile.rows <= self.end_row
        with self.b.if_else(self._has_many_rows() & is_full_tile) as (on_unpacked, on_packed):
            with on_unpacked:
                first_block = (panel.address - self.packed_panels.address) // self.packed.block_bytes
                self._call_on_unpacked(
                    a_rows, self.scratch + first_block * self.unpacked.block_bytes, blocks, arguments
                )
            with on_packed:
                self._call_on_packed(row, a_rows, panel, blocks, arguments)

    def _call_on_packed(
        self, row: Value, a_rows: Pointer, panel: Pointer, blocks: Value, arguments: MicrokernelArguments
    ) -> None:
        for tile in self.dispatch_on_height(row):
            microkernel = BlockQuantizedMicrokernel(tile, self.packed, self.has_block_activations, self.prefetches())
            self.b.call(microkernel, a_rows, panel, blocks, *arguments)

    def _call_on_unpacked(
        self, a_rows: Pointer, panel: Pointer, blocks: Value, arguments: MicrokernelArguments
    ) -> None:
        """Call the full tile's microkernel. Many tiles share the prefetching, so each takes fewer, longer steps."""
        prefetches = math.ceil(self.prefetches() / (MIN_ROWS_TO_UNPACK // self.tile.rows))
        steps = (self.end_row - self.first_row + self.tile.rows - 1) // self.tile.rows * prefetches
        stride = (self.packed.block_bytes + steps - 1) // steps
        microkernel = BlockQuantizedMicrokernel(self.tile, self.unpacked, self.has_block_activations, prefetches)
        self.b.call(microkernel, a_rows, panel, blocks, *arguments._replace(prefetch_stride=stride))
