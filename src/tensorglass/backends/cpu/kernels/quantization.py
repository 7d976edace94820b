"""Rounds weights to scaled blocks. Each lane has a column, and tries a few scales for its block."""

import math
from collections.abc import Callable

from tensorglass.backends.cpu.builder import Builder, Integer, Value
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.ir.blocks import BLOCK, block_bytes
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import QuantizeKernel

F32, I32 = DType.F32, DType.I32
# Minus the level that a block's largest weight is put at. Whole ones recover a block that was rounded before.
LEVELS = {4: (8, 7, 7.25, 7.5, 7.75, 8.25, 8.5), 8: (127, 128, 126)}

Column = Callable[[Integer], Value]


def emit_quantize(frame: KernelFrame, kernel: QuantizeKernel) -> CpuWorkload:
    (panels, depth, width), b, bits = map(typical, kernel.shape), frame.b, kernel.bits
    blocks, fields = depth // BLOCK, 16 // bits
    with b.loop((frame.task + 1) * blocks, frame.task * blocks) as block, b.loop(width, step=b.lanes) as at:
        source = frame.buffers[1] + (block * (BLOCK * width) + at)
        words = b.pointer((frame.buffers[0] + block * block_bytes(bits, width)).address, I32)

        def weight(k: Integer) -> Value:
            return source.load(k * width)

        scale = _best_scale(b, weight, bits)
        with b.loop(bits) as row:
            word = b.constant(0, I32, b.lanes)
            for n in range(2 * fields):
                whole = b.convert(_level(b, weight(row * (2 * fields) + n), scale, bits), I32)
                word |= (whole & ((1 << bits) - 1)) << (n % 2 * 16 + n // 2 * bits)
            words.store(row * width + at, word)
        b.pointer((words + bits * width).address, DType.I16).store(
            at, b.convert(b.reinterpret(scale, I32) >> 16, DType.I16)
        )
    return CpuWorkload(panels, panels * depth * width * len(LEVELS[bits]))


def _level(b: Builder, weight: Value, scale: Value, bits: int) -> Value:
    nearest = b.intrinsic("rint", b.where(b.equal(scale, 0), 0, weight / scale))
    return b.minimum(b.maximum(nearest, -(1 << bits - 1)), (1 << bits - 1) - 1)


def _to_bfloat16(b: Builder, x: Value) -> Value:
    return b.reinterpret((b.reinterpret(x, I32) + 0x8000) & -(1 << 16), F32)


def _best_scale(b: Builder, weight: Column, bits: int) -> Value:
    """Each candidate is refitted by least squares, and the one with the least squared error wins."""
    zero = b.constant(0, F32, b.lanes)
    extreme, poison = b.variable(zero), b.variable(zero)
    with b.loop(BLOCK) as k:
        is_larger = b.intrinsic("fabs", weight(k)) > b.intrinsic("fabs", extreme.value)
        extreme.value = b.where(is_larger, weight(k), extreme.value)
        poison.value += weight(k) * 0
    best, least = b.variable(zero), b.variable(zero + math.inf)
    for level in LEVELS[bits]:
        fit, norm, error = b.variable(zero), b.variable(zero), b.variable(zero)
        with b.loop(BLOCK) as k:  # In units of the extreme, so that no square overflows.
            x = weight(k) / extreme.value
            whole = _level(b, x, zero - 1 / level, bits)
            fit.value += x * whole
            norm.value += whole * whole
        scale = _to_bfloat16(b, fit.value / norm.value * extreme.value)
        with b.loop(BLOCK) as k:
            miss = (weight(k) - _level(b, weight(k), scale, bits) * scale) / extreme.value
            error.value += miss * miss
        best.value = b.where(error.value < least.value, scale, best.value)  # A block of zeros has no number to win.
        least.value = b.minimum(error.value, least.value)
    return best.value + poison.value
