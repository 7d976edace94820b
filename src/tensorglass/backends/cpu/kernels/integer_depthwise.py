"""Depthwise convolution of 8-bit integers, with one channel in each lane.

A task takes all the channels of a few pixels. It finds their inputs through a table of addresses, which serves every
panel of channels.
"""

import itertools
from dataclasses import replace

from tensorglass.backends.cpu.builder import Pointer
from tensorglass.backends.cpu.kernels.epilogue import IndexRange
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.backends.cpu.kernels.integer_epilogue import emit_wide_epilogue
from tensorglass.backends.cpu.kernels.integer_microkernels import IntegerDepthwiseMicrokernel
from tensorglass.backends.cpu.kernels.integer_windows import (
    each_pixel,
    each_tap,
    is_inside,
    is_window_inside,
    padding_pixel,
)
from tensorglass.ir.sizes import ceil_divide, product, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import IntegerDepthwiseKernel

I32 = DType.I32
I64 = DType.I64
# Outputs in a task: some microseconds of work, and few enough that a 7 by 7 image still makes several tasks.
TASK_ELEMENTS = 16384
# A task has enough pixels to pay for widening the weights, and few enough that their sums stay in the L1 cache.
MIN_TASK_PIXELS = 16
MAX_TASK_PIXELS = 96
# Up to a 5 by 5 filter, the addresses of a window that is clear of the padding are written with no loop.
MAX_UNROLLED_TAPS = 25


def emit_integer_depthwise(frame: KernelFrame, kernel: IntegerDepthwiseKernel) -> CpuWorkload:
    b = frame.b
    assert kernel.panel_width
    channels = kernel.column.extent
    taps = product(tap.extent for tap in kernel.taps)
    tile = b.target.isa.tile_of_width(kernel.panel_width)
    tile = replace(tile, rows=tile.rows - 2)  # This leaves registers for the widened inputs.
    block_tiles = min(max(TASK_ELEMENTS // typical(channels), MIN_TASK_PIXELS), MAX_TASK_PIXELS) // tile.rows
    block_rows = block_tiles * tile.rows
    tiles = ceil_divide(kernel.row.extent, tile.rows)
    blocks = split(tiles, largest=block_tiles, smallest=MIN_TASK_PIXELS // tile.rows, repeats_work=True)
    first_row, padded_end = (n * tile.rows for n in blocks.range(frame, frame.task))
    end_row = b.minimum(padded_end, frame.size(kernel.row.extent))

    padding = padding_pixel(frame, kernel, channels)
    table = frame.book("addresses", block_rows * taps, I64)
    _fill_table(frame, kernel, (first_row, end_row), padding, table)
    with b.loop((padded_end - first_row) * frame.size(taps), (end_row - first_row) * frame.size(taps)) as entry:
        table[entry] = padding.address

    zero = frame.at(kernel.zero, {})[0]
    weights = frame.book("weights", taps * tile.width, I32)
    accumulators = frame.book("sums", block_rows * tile.width, I32)
    types = (zero.dtype, frame.buffers[kernel.b.buffer].dtype)
    microkernel = IntegerDepthwiseMicrokernel(tile, masked=channels % tile.width != 0, types=types)
    with b.loop(frame.size(channels), step=tile.width) as column:
        window = (table, end_row - first_row, frame.size(taps), column, frame.size(channels) - column)
        panel = (frame.at(kernel.b, {}) + column * frame.size(taps), frame.at(kernel.per_column, {}) + column)
        b.call(microkernel, *window, *panel, b.convert(zero, I64), weights, accumulators)
        emit_wide_epilogue(frame, kernel, 0, (first_row, end_row), column, accumulators, tile.width)
    return CpuWorkload(tasks=blocks.parts, work=kernel.row.extent * channels * taps * 4)


def _fill_table(
    frame: KernelFrame, kernel: IntegerDepthwiseKernel, rows: IndexRange, padding: Pointer, table: Pointer
) -> None:
    """Store the address of each tap's input for the pixels in `rows`, as `table[pixel, tap]`."""
    b = frame.b
    taps = product(tap.extent for tap in kernel.taps)
    with each_pixel(frame, kernel, 0, rows) as (row, pixel):
        entries = table + (row - rows[0]) * frame.size(taps)

        def fill_checking_each_tap() -> None:
            with each_tap(frame, kernel.taps) as (number, tap):
                address = frame.at(kernel.a, pixel | tap).address
                entries[number] = b.where(is_inside(frame, kernel, pixel | tap), address, padding.address)

        if not isinstance(taps, int) or taps > MAX_UNROLLED_TAPS:
            fill_checking_each_tap()
        else:
            with b.if_else(is_window_inside(frame, kernel, pixel)) as (inside, at_edge):
                with inside:
                    indices = itertools.product(*(range(typical(tap.extent)) for tap in kernel.taps))
                    for n, index in enumerate(indices):
                        entries[n] = frame.at(kernel.a, pixel | dict(zip(kernel.taps, index, strict=True))).address
                with at_edge:
                    fill_checking_each_tap()
