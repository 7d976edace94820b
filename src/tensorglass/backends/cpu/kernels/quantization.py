"""Quantizes float32 weight panels to symmetric int4 or int8 blocks, in the layout that `ir/blocks.py` describes.

A task takes one panel, with one column in each lane. For each block it tries a few scales, keeps the one with the least
squared error, and packs the quantized weights into words.
"""

import math
from collections.abc import Callable

from tensorglass.backends.cpu.builder import Builder, Integer, Value
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.ir.blocks import BLOCK, block_bytes
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import QuantizeKernel

F32 = DType.F32
I32 = DType.I32
# The candidate scales, by bits: each maps a block's weight of largest magnitude to minus this quantized value.
# The integers among them recover a block that was quantized before.
CANDIDATE_LEVELS = {4: (8, 7, 7.25, 7.5, 7.75, 8.25, 8.5), 8: (127, 128, 126)}

# Loads a vector of columns from the given row of the current block.
WeightLoader = Callable[[Integer], Value]


def emit_quantize(frame: KernelFrame, kernel: QuantizeKernel) -> CpuWorkload:
    """Emit a kernel that quantizes the dense panels in buffer 1 into buffer 0."""
    b = frame.b
    bits = kernel.bits
    panels, k_extent, width = map(typical, kernel.shape)
    blocks_per_panel = k_extent // BLOCK
    end_block = (frame.task + 1) * blocks_per_panel
    first_block = frame.task * blocks_per_panel
    with b.loop(end_block, start=first_block) as block, b.loop(width, step=b.lanes) as column:
        source = frame.buffers[1] + (block * (BLOCK * width) + column)
        words = b.pointer((frame.buffers[0] + block * block_bytes(bits, width)).address, I32)

        def weight(k: Integer) -> Value:
            return source.load(k * width)

        scale = _best_scale(b, weight, bits)
        with b.loop(bits) as row:
            word = _pack_word(b, weight, row, scale, bits)
            words.store(row * width + column, word)
        scales = b.pointer((words + bits * width).address, DType.I16)
        scales.store(column, b.convert(b.reinterpret(scale, I32) >> 16, DType.I16))
    return CpuWorkload(tasks=panels, work=panels * k_extent * width * len(CANDIDATE_LEVELS[bits]))


def _pack_word(b: Builder, weight: WeightLoader, row: Value, scale: Value, bits: int) -> Value:
    """Quantize the weights that belong in word number `row` of a block, and pack them into that word."""
    weights_per_word = 32 // bits
    word = b.constant(0, I32, b.lanes)
    for n in range(weights_per_word):
        quantized = b.convert(_quantize(b, weight(row * weights_per_word + n), scale, bits), I32)
        field, half = divmod(n, 2)
        word |= (quantized & ((1 << bits) - 1)) << (half * 16 + field * bits)
    return word


def _quantize(b: Builder, weight: Value, scale: Value, bits: int) -> Value:
    """Round `weight / scale` to the nearest signed integer of `bits` bits, as a float. A scale of zero gives zero."""
    nearest = b.intrinsic("rint", b.where(b.equal(scale, 0), 0, weight / scale))
    limit = 1 << (bits - 1)
    return b.minimum(b.maximum(nearest, -limit), limit - 1)


def _round_to_bfloat16(b: Builder, x: Value) -> Value:
    return b.reinterpret((b.reinterpret(x, I32) + 0x8000) & -(1 << 16), F32)


def _best_scale(b: Builder, weight: WeightLoader, bits: int) -> Value:
    """Choose a block's scale: refit each candidate by least squares, and keep the one with the least squared error.

    A block that holds an infinity or a NaN gets a scale of NaN.
    """
    zero = b.constant(0, F32, b.lanes)
    extreme = b.variable(zero)  # The weight of largest magnitude, with its sign.
    nan_if_not_finite = b.variable(zero)
    with b.loop(BLOCK) as k:
        is_larger = b.intrinsic("fabs", weight(k)) > b.intrinsic("fabs", extreme.value)
        extreme.value = b.where(is_larger, weight(k), extreme.value)
        nan_if_not_finite.value += weight(k) * 0

    best_scale = b.variable(zero)
    least_error = b.variable(zero + math.inf)
    for level in CANDIDATE_LEVELS[bits]:
        sum_xq = b.variable(zero)
        sum_qq = b.variable(zero)
        error = b.variable(zero)
        with b.loop(BLOCK) as k:  # In units of the extreme, so that no square overflows.
            x = weight(k) / extreme.value
            q = _quantize(b, x, zero - 1 / level, bits)
            sum_xq.value += x * q
            sum_qq.value += q * q
        scale = _round_to_bfloat16(b, sum_xq.value / sum_qq.value * extreme.value)
        with b.loop(BLOCK) as k:
            exact = weight(k)
            dequantized = _quantize(b, weight(k), scale, bits) * scale
            residual = (exact - dequantized) / extreme.value
            error.value += residual * residual
        # For a block of zeros every error is NaN, so its scale stays zero.
        best_scale.value = b.where(error.value < least_error.value, scale, best_scale.value)
        least_error.value = b.minimum(error.value, least_error.value)
    return best_scale.value + nan_if_not_finite.value
