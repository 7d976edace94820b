"""Channels-last convolution as an indirect GEMM, as in XNNPACK, and depthwise convolution.

The GEMM's rows are output pixels, its columns are output channels, and K runs over the taps of the filter and the input
channels. A task first fills an indirection buffer with the address of the input channels for each of its pixels and
each tap. A tap in the padding points to a row of zeros. So the microkernel knows nothing of rank, stride, dilation or
edges, and there is no im2col copy. The loop nest and the epilogue are those of `matmul.py`.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from tensorglass.backends.cpu.builder import Integer, Pointer, Value
from tensorglass.backends.cpu.kernels.epilogue import emit_tile_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.matmul import BlockedGemm, MicrokernelArguments, even_blocks
from tensorglass.backends.cpu.kernels.microkernels import DepthwiseMicrokernel, GemmMicrokernel
from tensorglass.ir.sizes import Axis, Size, ceil_divide, product, typical
from tensorglass.ir.types import DType
from tensorglass.passes.precision import UINT8_ZERO_POINT
from tensorglass.schedule.kernels import ConvolutionKernel, DepthwiseKernel

# Outputs in a depthwise task: some microseconds of work, and few enough that a 7 by 7 image still makes several tasks.
DEPTHWISE_TASK_ELEMENTS = 8192
# The loop over a filter of up to this many taps is unrolled, so that the taps share their address arithmetic.
MAX_UNROLLED_TAPS = 9


def emit_convolution(frame: KernelFrame, kernel: ConvolutionKernel) -> CpuWorkload:
    return _IndirectGemm(frame, kernel).emit()


def _indirection_buffer(
    frame: KernelFrame, kernel: ConvolutionKernel, group: Integer, first_pixel: Value, rows: Size
) -> Pointer:
    """Fill and return a table `[tap, row]` of input addresses, for `rows` output pixels from `first_pixel` on.

    Past the end of the output, its last pixel repeats.
    """
    b = frame.b
    dtype = frame.buffers[kernel.a.buffer].dtype
    channel_vectors = ceil_divide(kernel.k.extent, b.lanes)
    has_padding = bool(kernel.guards)
    with frame.scratch_namespace("taps"):
        table = frame.book("addresses", product(tap.extent for tap in kernel.taps) * rows, DType.I64)
        zeros = frame.book("zeros", channel_vectors * b.lanes, dtype) if has_padding else table
    if has_padding:
        zero_point = UINT8_ZERO_POINT if dtype is DType.U8 else 0
        with b.loop(frame.size(channel_vectors)) as vector:
            zeros.store(vector * b.lanes, zero_point)

    with b.loop(frame.size(rows)) as row:
        pixel = b.minimum(first_pixel + row, frame.size(kernel.row.extent) - 1)
        coordinates = frame.unravel(pixel, *(axis.extent for axis in kernel.pixels))
        positions: dict[Axis, Integer] = {kernel.batch: group, kernel.k: 0}
        positions.update(zip(kernel.pixels, coordinates, strict=True))
        slot = b.variable(row)
        for tap in _each_tap(frame, kernel.taps):
            address = frame.at(kernel.a, positions | tap).address
            for guard in kernel.guards:
                is_padding = b.binary("<", frame.size(guard, positions | tap), 0)
                address = b.where(is_padding, zeros.address, address)
            table[slot.value] = address
            slot.value += frame.size(rows)
    return table


def _each_tap(frame: KernelFrame, taps: tuple[Axis, ...]) -> Iterator[dict[Axis, Integer]]:
    """Emit the caller's `for` body for each tap of the filter, unrolled or as loops, and yield the tap's position."""
    count = product(tap.extent for tap in taps)
    if isinstance(count, int) and count <= MAX_UNROLLED_TAPS:
        ranges = [range(typical(tap.extent)) for tap in taps]
        for position in itertools.product(*ranges):
            yield dict(zip(taps, position, strict=True))
        return
    with ExitStack() as loops:
        yield {tap: loops.enter_context(frame.b.loop(frame.size(tap.extent))) for tap in taps}


class _TapsAndChannels(NamedTuple):
    """The taps and the input channels that one block of K covers."""

    first_tap: Value
    taps: Value
    first_channel: Value
    channels: Value


class _IndirectGemm(BlockedGemm):
    """The GEMM's loop nest for a convolution, which reads A through the indirection buffer.

    A block of K is several whole taps where the channels are few, and part of one tap's channels where they are many.
    """

    def __init__(self, frame: KernelFrame, kernel: ConvolutionKernel) -> None:
        super().__init__(frame, kernel)
        channels = kernel.k.extent
        self.taps = product(tap.extent for tap in kernel.taps)
        self.channel_blocks = self.k_blocks
        max_taps = 1
        if self.channel_blocks == 1:
            max_taps = max(1, 2 * self.max_block_k // typical(channels))
        self.tap_blocks, self.block_taps = even_blocks(self.taps, max_taps, 1)
        self.k_blocks = self.tap_blocks * self.channel_blocks
        self.total_k = self.taps * channels
        self.indirection = _indirection_buffer(frame, kernel, self.batch, self.first_row, self.block_rows)

    def _taps_and_channels(self, k_block: Value) -> _TapsAndChannels:
        frame = self.frame
        block_taps = frame.size(self.block_taps)
        tap_block, channel_block = frame.unravel(k_block, self.tap_blocks, self.channel_blocks)
        first_tap = tap_block * block_taps
        taps = self.b.minimum(block_taps, frame.size(self.taps) - tap_block * block_taps)
        first_channel, channels = super().k_range(channel_block)
        return _TapsAndChannels(first_tap, taps, first_channel, channels)

    def k_range(self, k_block: Value) -> tuple[Value, Value]:
        block = self._taps_and_channels(k_block)
        start = block.first_tap * self.frame.size(self.kernel.k.extent) + block.first_channel
        return start, block.taps * block.channels

    def row_table(self, row: Value, k_block: Value) -> Pointer:
        first_tap = self._taps_and_channels(k_block).first_tap
        return self.indirection + (first_tap * self.frame.size(self.block_rows) + row - self.first_row)

    def call_microkernel(
        self, row: Value, k_block: Value, a_rows: Pointer, panel: Pointer, arguments: MicrokernelArguments
    ) -> None:
        block = self._taps_and_channels(k_block)
        table_stride = self.frame.size(self.block_rows)
        window = (block.taps, table_stride, block.first_channel)
        for tile in self.dispatch_on_height(row):
            microkernel = GemmMicrokernel(
                tile, strided=False, prefetches=self.prefetches(), windowed=True, types=self.types
            )
            self.b.call(microkernel, a_rows, 1, panel, block.channels, *arguments, *window)


def emit_depthwise(frame: KernelFrame, kernel: DepthwiseKernel) -> CpuWorkload:
    """Emit a depthwise convolution, with one channel in each lane, as tiles of pixels by channels.

    A task takes all the channels of a few pixels, and so reads and writes memory in order.
    """
    b = frame.b
    channels = kernel.column.extent
    taps = product(tap.extent for tap in kernel.taps)
    assert kernel.panel_width
    tile = b.target.isa.tile_of_width(kernel.panel_width)
    tiles_per_task = max(1, DEPTHWISE_TASK_ELEMENTS // (typical(channels) * tile.rows))
    block_rows = tiles_per_task * tile.rows
    first_row, end_row = frame.block_range(frame.task, block_rows, kernel.row.extent)
    indirection = _indirection_buffer(frame, kernel, 0, first_row, block_rows)
    accumulators = frame.book("sums", tile.rows * tile.width)
    microkernel = DepthwiseMicrokernel(tile, masked=channels % tile.width != 0)
    with b.loop(end_row, first_row, tile.rows) as row, b.loop(frame.size(channels), step=tile.width) as column:
        end_column = b.minimum(column + tile.width, frame.size(channels))
        panel = frame.at(kernel.b, {}) + column * frame.size(taps)
        row_tables = indirection + (row - first_row)
        b.call(microkernel, row_tables, block_rows, frame.size(taps), column, end_column - column, panel, accumulators)
        rows = (row, b.minimum(row + tile.rows, end_row))
        emit_tile_epilogue(frame, kernel, 0, rows, column, accumulators, tile.width)
    # Each multiplication has a load to itself, and so costs about as much as four of a matmul's.
    return CpuWorkload(tasks=ceil_divide(kernel.row.extent, block_rows), work=kernel.row.extent * channels * taps * 4)
