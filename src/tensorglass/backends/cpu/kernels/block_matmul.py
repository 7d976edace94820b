"""Matmul of 16-bit activations by weights in scaled blocks, which are unpacked in registers."""

from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Helper, Integer, Module, Pointer, Value
from tensorglass.backends.cpu.builder.dots import add_dot, load_words, unpack_field_pairs
from tensorglass.backends.cpu.isa import CACHE_LINE, Tile
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.matmul import BlockedGemm
from tensorglass.ir.blocks import BLOCK, block_bytes
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import BlockMatMulKernel

F32, I32 = DType.F32, DType.I32


def emit_block_matmul(frame: KernelFrame, kernel: BlockMatMulKernel) -> CpuWorkload:
    return _BlockMatMul(frame, kernel).emit()


class _BlockMatMul(BlockedGemm):
    def __init__(self, frame: KernelFrame, kernel: BlockMatMulKernel) -> None:
        super().__init__(frame, kernel, BLOCK)
        self.bits = kernel.bits

    def elements_of(self, depth: Value) -> Value:
        return self.turns(depth) * block_bytes(self.bits, self.tile.width)

    def turns(self, depth: Value) -> Value:
        return depth // BLOCK

    def prefetches(self) -> int:
        return -(-block_bytes(self.bits, self.tile.width) // CACHE_LINE)

    def multiply(self, row: Value, block: Value, addresses: Pointer, panel: Pointer, *rest: Integer | Pointer) -> None:
        for tile in self.tiles_for(row):
            helper = BlockTile(tile, self.bits, self.prefetches())
            self.b.call(helper, addresses, panel, self.turns(self.block_span(block)[1]), *rest)


@dataclass(frozen=True)
class BlockTile(Helper):
    """`(rows, b, blocks, c, accumulate, ahead, ahead_step)`, which mean what they do for `TileProduct`.

    A block's sums are integers, and fill the registers. Each is then scaled and added to `c`, in the L1 cache.
    """

    tile: Tile
    bits: int
    prefetches: int

    @property
    def symbol(self) -> str:
        return f"tile_{self.tile.rows}x{self.tile.width}_int{self.bits}_blocks_prefetch{self.prefetches}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 7) as b:
            lists, b_address, blocks, c_address, accumulate, ahead, ahead_step = b.parameters
            tile, c, wanted, fields = self.tile, b.pointer(c_address, F32), b.variable(ahead), 16 // self.bits
            rows = [b.pointer(b.pointer(lists)[r], I32) for r in range(tile.rows)]
            lanes = range(0, tile.width, b.lanes)
            with b.when(b.equal(accumulate, 0)):
                for at in range(0, tile.rows * tile.width, b.lanes):
                    c.store(at, 0)
            # A single row has too little to do in one turn to hide the loop's own counting.
            unrolled = self.bits if tile.rows == 1 else 4 // fields
            with b.loop(blocks) as block:
                words = b.pointer(b_address + block * block_bytes(self.bits, tile.width), I32)
                sums = [[b.variable(b.constant(0, I32, b.lanes)) for _ in lanes] for _ in rows]
                for _ in range(self.prefetches):
                    b.pointer(wanted.value, DType.U8).prefetch()
                    wanted.value += ahead_step
                with b.loop(self.bits, step=unrolled) as first:
                    for step in range(unrolled * fields):
                        packed = (words.load((first + step // fields) * tile.width + at) for at in lanes)
                        right = [unpack_field_pairs(b, x, step % fields, self.bits) for x in packed]
                        for row, totals in zip(rows, sums, strict=True):
                            left = b.broadcast(row[block * (BLOCK // 2) + first * fields + step])
                            for total, vector in zip(totals, right, strict=True):
                                total.value = add_dot(b, total.value, left, vector, DType.I16)
                        if tile.rows > 1:
                            b.compiler_barrier()  # Keeping the packed words for the next step would spill the sums.
                scales = b.pointer((words + self.bits * tile.width).address, DType.BF16)
                for number, at in enumerate(lanes):
                    scale = b.reinterpret(load_words(b, scales + at, F32), F32)
                    for r, totals in enumerate(sums):
                        offset = r * tile.width + at
                        c.store(offset, b.fma(b.convert(totals[number].value, F32), scale, c.load(offset)))
