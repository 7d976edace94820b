"""The epilogue of the integer convolutions, which works on wide vectors."""

import math

from tensorglass.backends.cpu.builder import Integer, Pointer, Value
from tensorglass.backends.cpu.isa import AVX512
from tensorglass.backends.cpu.kernels.epilogue import IndexRange, emit_tile_epilogue
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.schedule.kernels import ConvolutionKernel

# Requantizing is a long chain of dependent steps, so the epilogue takes this many registers through each step
# together. Their bytes then also fill one register.
EPILOGUE_VECTORS = 4


def emit_wide_epilogue(
    frame: KernelFrame,
    kernel: ConvolutionKernel,
    group: Integer,
    rows: IndexRange,
    column: Value,
    sums: Pointer,
    width: int,
) -> None:
    """Apply the epilogue to a block of `width` columns, with several registers to a vector where they divide it."""
    b = frame.b
    wide = math.gcd(width, EPILOGUE_VECTORS * b.lanes)  # LLVM takes apart a vector whose length is no power of two.
    if kernel.column.extent % width == 0:
        with b.vectors_of(wide):
            emit_tile_epilogue(frame, kernel, group, rows, column, sums, width)
    elif wide == width and b.target.machine is AVX512:  # Its masks cost nothing, so whole blocks can have one too.
        with b.vectors_of(wide):
            mask = b.first_lanes(frame.size(kernel.column.extent) - column)
            emit_tile_epilogue(frame, kernel, group, rows, column, sums, width, mask)
    else:
        emit_tile_epilogue(frame, kernel, group, rows, column, sums, width)
