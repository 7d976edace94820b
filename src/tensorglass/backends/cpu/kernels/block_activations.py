"""Quantizes activations to 8 bits with a scale for each block, in the layout that `ir/blocks.py` describes."""

import numpy as np

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.kernels.block_multipliers import BlockMultiplier, multiplier_for
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.ir.blocks import BLOCK, activation_block_bytes
from tensorglass.ir.sizes import ceil_divide
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import QuantizeActivationsKernel

F32 = DType.F32
I32 = DType.I32
# Activations are quantized symmetrically about zero, so -128 is not used.
LIMIT = 127
# Enough that a task outweighs the cost of handing it out, and few enough that a short prompt has several.
ROWS_PER_TASK = 8


def emit_quantize_activations(frame: KernelFrame, kernel: QuantizeActivationsKernel) -> CpuWorkload:
    """Emit a kernel that quantizes the rows of `kernel.x` into buffer 0, with one block in each wide vector."""
    b = frame.b
    out = frame.buffers[0]
    multiplier = multiplier_for(b.target, out.dtype, kernel.weight_bits)
    blocks_per_row = frame.size(kernel.column.extent // BLOCK)
    block_elements = activation_block_bytes(out.dtype) // out.dtype.size
    first_row, end_row = frame.block_range(frame.task, ROWS_PER_TASK, kernel.row.extent)
    with b.loop(end_row, start=first_row) as row, b.loop(blocks_per_row) as block, b.vectors_of(BLOCK):
        x = frame.at(kernel.x, {kernel.row: row, kernel.column: block * BLOCK}).load(0)
        _quantize_block(b, x, out + (row * blocks_per_row + block) * block_elements, multiplier)
    tasks = ceil_divide(kernel.row.extent, ROWS_PER_TASK)
    return CpuWorkload(tasks, work=4 * kernel.row.extent * kernel.column.extent)


def _quantize_block(b: Builder, x: Value, out: Pointer, multiplier: BlockMultiplier) -> None:
    """Write one block: its integers, its scale and the starting value of its dot products."""
    # As integers, magnitudes keep their order and NaN is the largest, so a NaN reaches the scale.
    magnitudes = b.reinterpret(x, I32) & 0x7FFFFFFF
    absolute_max = b.reinterpret(b.reduce_lanes(magnitudes, b.maximum), F32)
    inverse_scale = b.minimum(LIMIT / absolute_max, float(np.finfo(np.float32).max))  # Finite for a block of zeros.
    rounded = b.intrinsic("rint", x * inverse_scale)
    integers = b.convert(b.minimum(b.maximum(rounded, -LIMIT), LIMIT), I32)
    out.store(0, b.shuffle(b.convert(integers, out.dtype), None, multiplier.element_order()))

    trailer = (out + BLOCK).address
    b.pointer(trailer, F32)[0] = absolute_max * (1 / LIMIT)
    # This takes out what the weights' zero point adds to each dot product.
    b.pointer(trailer, I32)[1] = b.reduce_lanes(integers, lambda x, y: x + y) * -multiplier.zero_point
