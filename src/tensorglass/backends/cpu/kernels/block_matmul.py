"""Matmul of int16 activations by block-quantized int4 or int8 weights, which are unpacked in registers.

The loop nest is that of `matmul.py`, with a microkernel of its own. The weights have one scale for each column and each
`BLOCK` elements of K, in the layout that `ir/blocks.py` describes.
"""

import math
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Module, Pointer, Value
from tensorglass.backends.cpu.builder.dots import add_dot, load_words, unpack_field_pairs
from tensorglass.backends.cpu.isa import CACHE_LINE, Tile
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.matmul import BlockedGemm, MicrokernelArguments
from tensorglass.backends.cpu.kernels.microkernels import Accumulators, prefetch_and_advance, zeroed_accumulators
from tensorglass.ir.blocks import BLOCK, block_bytes
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import BlockMatMulKernel

F32 = DType.F32
I32 = DType.I32


def emit_block_matmul(frame: KernelFrame, kernel: BlockMatMulKernel) -> CpuWorkload:
    return _BlockQuantizedGemm(frame, kernel).emit()


class _BlockQuantizedGemm(BlockedGemm):
    """The GEMM's loop nest for block-quantized weights. One iteration of its microkernel is one quantization block."""

    def __init__(self, frame: KernelFrame, kernel: BlockMatMulKernel) -> None:
        super().__init__(frame, kernel, quantization_block=BLOCK)
        self.bits = kernel.bits

    def panel_elements(self, k_count: Value) -> Value:
        return self.iterations(k_count) * block_bytes(self.bits, self.tile.width)

    def iterations(self, k_count: Value) -> Value:
        return k_count // BLOCK

    def prefetches(self) -> int:
        return math.ceil(block_bytes(self.bits, self.tile.width) / CACHE_LINE)

    def call_microkernel(
        self, row: Value, k_block: Value, a_rows: Pointer, panel: Pointer, arguments: MicrokernelArguments
    ) -> None:
        for tile in self.dispatch_on_height(row):
            microkernel = BlockQuantizedMicrokernel(tile, self.bits, self.prefetches())
            _, k_count = self.k_range(k_block)
            self.b.call(microkernel, a_rows, panel, self.iterations(k_count), *arguments)


@dataclass(frozen=True)
class BlockQuantizedMicrokernel(Helper):
    """The GEMM microkernel for int16 activations and block-quantized weights of `bits` bits.

    Its arguments are `(row_table, b, blocks, c, accumulate, prefetch_address, prefetch_stride)`, as for
    `GemmMicrokernel` except that K is counted in quantization blocks. Each block's int32 accumulators fill the
    registers. They are then scaled and added to the float32 C, which stays in the L1 cache.
    """

    tile: Tile
    bits: int
    prefetches: int

    @property
    def symbol(self) -> str:
        return f"tile_{self.tile.rows}x{self.tile.width}_int{self.bits}_blocks_prefetch{self.prefetches}"

    def define(self, module: Module) -> None:
        tile = self.tile
        with module.function(self.symbol, 7) as b:
            row_table, b_address, blocks, c_address, accumulate, prefetch_start, prefetch_stride = b.parameters
            c = b.pointer(c_address, F32)
            prefetch_address = b.variable(prefetch_start)
            a_rows = [b.pointer(b.pointer(row_table)[r], I32) for r in range(tile.rows)]
            with b.when(b.equal(accumulate, 0)):
                for at in range(0, tile.rows * tile.width, b.lanes):
                    c.store(at, 0)
            with b.loop(blocks) as block:
                words = b.pointer(b_address + block * block_bytes(self.bits, tile.width), I32)
                accumulators = zeroed_accumulators(b, tile, I32)
                for _ in range(self.prefetches):
                    prefetch_and_advance(b, prefetch_address, prefetch_stride)
                self._accumulate_block(b, accumulators, a_rows, words, block)
                self._scale_and_add(b, accumulators, words, c)

    def _accumulate_block(
        self, b: Builder, accumulators: Accumulators, a_rows: list[Pointer], words: Pointer, block: Value
    ) -> None:
        """Add up the integer dot products of one quantization block, whose weights are `bits` rows of `words`."""
        tile = self.tile
        fields = 16 // self.bits  # In each half of a word.
        # A single row of A has too little work in one iteration to hide the loop's overhead, so it is fully unrolled.
        unroll = self.bits if tile.rows == 1 else 4 // fields
        with b.loop(self.bits, step=unroll) as first_word_row:
            for step in range(unroll * fields):
                word_row, field = divmod(step, fields)
                b_vectors = []
                for at in range(0, tile.width, b.lanes):
                    packed = words.load((first_word_row + word_row) * tile.width + at)
                    b_vectors.append(unpack_field_pairs(b, packed, field, self.bits))
                for a_row, row_accumulators in zip(a_rows, accumulators, strict=True):
                    a_pair = b.broadcast(a_row[block * (BLOCK // 2) + first_word_row * fields + step])
                    for acc, b_vector in zip(row_accumulators, b_vectors, strict=True):
                        acc.value = add_dot(b, acc.value, a_pair, b_vector, DType.I16)
                if tile.rows > 1:
                    b.compiler_barrier()  # Keeping the packed words for the next step would spill the accumulators.

    def _scale_and_add(self, b: Builder, accumulators: Accumulators, words: Pointer, c: Pointer) -> None:
        """Dequantize one block's accumulators with the scales that follow its `words`, and add them to C."""
        width = self.tile.width
        scales = b.pointer((words + self.bits * width).address, DType.BF16)
        for vector, at in enumerate(range(0, width, b.lanes)):
            scale = b.reinterpret(load_words(b, scales + at, F32), F32)
            for r, row_accumulators in enumerate(accumulators):
                offset = r * width + at
                dot = b.convert(row_accumulators[vector].value, F32)
                c.store(offset, b.fma(dot, scale, c.load(offset)))
