"""Matmul of int16 activations by weights of 2, 4 or 8 bits that came with a scale and a zero point for each block.

The panels hold the file's own bytes. A task takes a block of rows and a few panels:

    for each panel, and each chunk of K:
        unpack the chunk into scratch space, as pairs of int16 less their zero points
        for each register tile of rows, and each block: sum the products in int32, then scale and add them in float32
    apply the epilogue
"""

from dataclasses import dataclass, replace

from tensorglass.backends.cpu.builder import Builder, Helper, Module, Pointer, Value
from tensorglass.backends.cpu.builder.dots import add_dot, split_words
from tensorglass.backends.cpu.isa import Tile
from tensorglass.backends.cpu.kernels.epilogue import emit_tile_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import fewest_parts, split
from tensorglass.backends.cpu.kernels.microkernels import UNROLL, zeroed_accumulators
from tensorglass.backends.cpu.kernels.pointwise import CpuMath
from tensorglass.ir.quantization import PackedBlockMatMul
from tensorglass.ir.sizes import ceil_divide, maximum, minimum, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import ScaledBlockMatMulKernel

F32 = DType.F32
I16 = DType.I16
I32 = DType.I32
# The elements of K that are unpacked at a time: a multiple of every block, and few enough to stay in the L1 cache.
CHUNK = 256
# The rows in a task: a multiple of every tile's, over which unpacking costs about 2%.
BLOCK_ROWS = 96
# A wide matrix has this many tasks even on two threads, since decoding is bound by memory and so evens out badly.
MIN_PANEL_GROUPS = 48
# How far ahead of the unpacking the weights are prefetched, in bytes: about the latency of memory.
PREFETCH_DISTANCE = 2048


def emit_scaled_block_matmul(frame: KernelFrame, kernel: ScaledBlockMatMulKernel) -> CpuWorkload:
    b = frame.b
    op = kernel.op
    width = kernel.panel_width
    assert width
    k = typical(kernel.k.extent)
    panels = typical(ceil_divide(kernel.column.extent, width))
    tile = b.target.isa.tile_of_width(width)
    max_panels = max(panels // MIN_PANEL_GROUPS, 1)
    groups = split(panels, largest=max_panels, other_tasks=fewest_parts(kernel.row.extent, BLOCK_ROWS))
    row_blocks = split(
        kernel.row.extent,
        largest=BLOCK_ROWS,
        smallest=BLOCK_ROWS // 2,
        multiple=tile.rows,
        other_tasks=groups.parts,
        repeats_work=True,
    )
    row_block, group = frame.unravel_task(row_blocks.parts, groups.parts)
    rows = row_blocks.range(frame, row_block)
    first_panel, end_panel = groups.range(frame, group)

    pairs = frame.book("weights", CHUNK // 2 * width, I32)
    scales = frame.book("scales", CHUNK // op.block * width)
    accumulators = frame.book("sums", minimum(BLOCK_ROWS, kernel.row.extent) * width)
    microkernel = ScaledBlockMicrokernel(tile, op.block)
    a = frame.at(kernel.a, {kernel.batch: 0, kernel.row: rows[0], kernel.k: 0})
    row_count = rows[1] - rows[0]
    with b.loop(end_panel, start=first_panel) as panel:
        with b.loop(row_count * width, step=b.lanes) as at:
            accumulators.store(at, 0)
        with b.loop(k, step=CHUNK) as start:
            blocks = b.minimum(k - start, CHUNK) // op.block
            with b.loop(blocks) as n:
                number = (panel * k + start) // op.block + n
                _unpack_block(frame, kernel, number, pairs + n * (op.block // 2 * width), scales + n * width)
            b.call(microkernel, a + start, k // 2, row_count, pairs, scales, blocks, accumulators)
        emit_tile_epilogue(frame, kernel, 0, rows, panel * width, accumulators, width)
    work = maximum(kernel.row.extent, 4) * kernel.column.extent * k
    return CpuWorkload(tasks=row_blocks.parts * groups.parts, work=work)


def _unpack_block(
    frame: KernelFrame, kernel: ScaledBlockMatMulKernel, number: Value, pairs: Pointer, scales: Pointer
) -> None:
    """Write one block's weights to `pairs`, and its scales as float32. `number` counts blocks through all panels."""
    b = frame.b
    op = kernel.op
    width = typical(kernel.panel_width or 0)
    offsets = range(0, width, b.lanes)
    # Flipping the top bit makes signed weights unsigned, and moves their zero point by as much.
    sign = (1 << op.bits - 1) * op.signed
    zeros = []
    for at in offsets:
        scales.store(at, CpuMath(frame).convert(frame.at(kernel.scales, {}).load(number * width + at), F32))
        zero = b.constant(op.zero, I32, b.lanes)
        if kernel.zeros:
            zero = b.convert(frame.at(kernel.zeros, {}).load(number * width + at), I32)
        zeros.append(split_words(b, (zero + sign) | ((zero + sign) << 16), I16))

    step_rows = UNROLL * op.bits // 4
    block_rows = op.block * op.bits // 8
    stored = b.pointer(frame.at(kernel.b, {}).address, DType.U8) + number * (block_rows * width)
    with b.loop(op.block // 2 // UNROLL) as step:
        source = stored + step * (step_rows * width)
        source.prefetch(PREFETCH_DISTANCE)
        for pair in range(UNROLL):
            for at, zero in zip(offsets, zeros, strict=True):
                fields = split_words(b, _pair_of_fields(b, op, source + at, pair, width) ^ (sign * 0x10001), I16)
                pairs.store((step * UNROLL + pair) * width + at, split_words(b, fields - zero, I32))


def _pair_of_fields(b: Builder, op: PackedBlockMatMul, rows: Pointer, pair: int, width: int) -> Value:
    """Load elements `2 * pair` and `2 * pair + 1` of K from a panel's `rows`, into the halves of a word."""
    row, shift = divmod(2 * pair * op.bits, 8)
    first = b.convert(rows.load(row * width), I32)
    if op.bits == 8:
        return first | (b.convert(rows.load((row + 1) * width), I32) << 16)
    first >>= shift
    return (first | (first << (16 - op.bits))) & (((1 << op.bits) - 1) * 0x10001)


@dataclass(frozen=True)
class ScaledBlockMicrokernel(Helper):
    """Adds `A[rows, K] @ (B[K, width] * scales)` to the dense float32 C, where A and B hold pairs of int16.

    Its arguments are `(a, a_stride, rows, b, scales, blocks, c)`, with `a_stride` in pairs.
    """

    tile: Tile
    block: int

    @property
    def symbol(self) -> str:
        return f"panel_{self.tile.rows}x{self.tile.width}_blocks_of_{self.block}"

    def define(self, module: Module) -> None:
        width = self.tile.width
        with module.function(self.symbol, 7) as b:
            a_address, a_stride, rows, b_address, scales_address, blocks, c_address = b.parameters
            first_row = b.constant(0)
            for height in sorted({self.tile.rows, self.tile.rows // 2, 1}, reverse=True):
                end_row = rows - (rows - first_row) % height
                with b.loop(end_row, first_row, height) as row, b.loop(blocks) as n:
                    first_pair = n * (self.block // 2)
                    a_rows = [b.pointer(a_address, I32) + ((row + r) * a_stride + first_pair) for r in range(height)]
                    weights = b.pointer(b_address, I32) + first_pair * width
                    scales = b.pointer(scales_address, F32) + n * width
                    self._add_block(b, a_rows, weights, scales, b.pointer(c_address, F32) + row * width)
                first_row = end_row

    def _add_block(self, b: Builder, a_rows: list[Pointer], weights: Pointer, scales: Pointer, c: Pointer) -> None:
        width = self.tile.width
        offsets = range(0, width, b.lanes)
        accumulators = zeroed_accumulators(b, replace(self.tile, rows=len(a_rows)), I32)
        with b.loop(self.block // 2, step=UNROLL) as first_pair:
            for pair in (first_pair + u for u in range(UNROLL)):
                vectors = [weights.load(pair * width + at) for at in offsets]
                for a_row, row_accumulators in zip(a_rows, accumulators, strict=True):
                    activations = b.broadcast(a_row[pair])
                    for acc, vector in zip(row_accumulators, vectors, strict=True):
                        acc.value = add_dot(b, acc.value, activations, vector, I16)
                b.compiler_barrier()  # Loading the next step's operands early would spill the accumulators.
        for v, at in enumerate(offsets):
            scale = scales.load(at)
            for r, row_accumulators in enumerate(accumulators):
                sums = b.convert(row_accumulators[v].value, F32)
                c.store(r * width + at, b.fma(sums, scale, c.load(r * width + at)))
