"""Quantizes activations to 8 bits with a scale for each block, in the layout that `ir/blocks.py` describes."""

import numpy as np

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.kernels.block_multipliers import BlockMultiplier, multiplier_for
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.ir.blocks import BLOCK, activation_block_bytes
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import QuantizeActivationsKernel

F32 = DType.F32
I32 = DType.I32
# Activations are quantized symmetrically about zero, so -128 is not used.
LIMIT = 127
# Floats of this size are 1 apart, so adding it rounds a small number and leaves the integer in the low bits.
ROUNDING_BIAS = 1.5 * 2**23
# Enough that a task outweighs the cost of handing it out, and few enough that a short prompt has several.
ROWS_PER_TASK = 8


def emit_quantize_activations(frame: KernelFrame, kernel: QuantizeActivationsKernel) -> CpuWorkload:
    """Emit a kernel that quantizes the rows of `kernel.x` into buffer 0, with one block in each wide vector."""
    b = frame.b
    out = frame.buffers[0]
    multiplier = multiplier_for(b.target, out.dtype, kernel.weight_bits)
    blocks_per_row = frame.size(kernel.column.extent // BLOCK)
    block_elements = activation_block_bytes(out.dtype) // out.dtype.size
    row_blocks = split(kernel.row.extent, largest=ROWS_PER_TASK, smallest=ROWS_PER_TASK)
    first_row, end_row = row_blocks.range(frame, frame.task)
    with b.loop(end_row, start=first_row) as row, b.vectors_of(BLOCK):
        x = frame.at(kernel.x, {kernel.row: row, kernel.column: 0})
        out_row = out + row * blocks_per_row * block_elements
        # In a single loop, each block's chain of dependent instructions would be too long to overlap with the next's.
        with b.loop(blocks_per_row) as block:
            _store_scale(b, x.load(block * BLOCK), out_row + block * block_elements)
        with b.loop(blocks_per_row) as block:
            _store_integers(b, x.load(block * BLOCK), out_row + block * block_elements, multiplier)
    return CpuWorkload(row_blocks.parts, work=4 * kernel.row.extent * kernel.column.extent)


def _store_scale(b: Builder, x: Value, out: Pointer) -> None:
    """Write a block's scale. The place of its starting value gets the scale's inverse, for `_store_integers`."""
    # As integers, magnitudes keep their order and NaN is the largest, so a NaN reaches the scale.
    magnitudes = b.reinterpret(x, I32) & 0x7FFFFFFF
    absolute_max = b.reinterpret(b.reduce_lanes(magnitudes, b.maximum), F32)
    trailer = b.pointer((out + BLOCK).address, F32)
    trailer[0] = absolute_max * (1 / LIMIT)
    trailer[1] = b.minimum(LIMIT / absolute_max, float(np.finfo(np.float32).max))  # Finite for a block of zeros.


def _store_integers(b: Builder, x: Value, out: Pointer, multiplier: BlockMultiplier) -> None:
    """Write a block's integers, and the starting value of its dot products."""
    trailer = b.pointer((out + BLOCK).address, I32)
    inverse_scale = b.reinterpret(trailer[1], F32)
    clamped = b.minimum(b.maximum(x * inverse_scale, -LIMIT), LIMIT)
    bias = b.constant(ROUNDING_BIAS, F32)
    integers = b.reinterpret(clamped + bias, I32) - b.reinterpret(bias, I32)
    out.store(0, b.shuffle(b.convert(integers, out.dtype), None, multiplier.element_order()))
    # This takes out what the weights' zero point adds to each dot product.
    trailer[1] = b.reduce_lanes(integers, lambda x, y: x + y) * -multiplier.zero_point
