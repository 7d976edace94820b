"""Channels-last convolution as an indirect GEMM, as in XNNPACK.

The GEMM's rows are output pixels, its columns are output channels, and K runs over the taps of the filter and the input
channels. A task first fills an indirection buffer with the address of the input channels for each of its pixels and
each tap. A tap in the padding points to a row of zeros. So the microkernel knows nothing of rank, stride, dilation or
edges, and there is no im2col copy. The loop nest and the epilogue are those of `matmul.py`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tensorglass.backends.cpu.builder import Integer, Pointer, Value
from tensorglass.backends.cpu.isa import MAX_TILE_ROWS
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.matmul import BlockedGemm, MicrokernelArguments, even_blocks
from tensorglass.backends.cpu.kernels.microkernels import GemmMicrokernel, one_register_vectors
from tensorglass.ir.sizes import Axis, Size, ceil_divide, product, typical
from tensorglass.ir.types import DType
from tensorglass.passes.precision import UINT8_ZERO_POINT
from tensorglass.schedule.kernels import ConvolutionKernel


def emit_convolution(frame: KernelFrame, kernel: ConvolutionKernel) -> CpuWorkload:
    with one_register_vectors(frame.b, frame.buffers[kernel.a.buffer].dtype):
        return _IndirectGemm(frame, kernel).emit()


def padding_pixel(frame: KernelFrame, kernel: ConvolutionKernel) -> Pointer:
    """Book and fill the channels of a pixel in the padding, rounded up to whole vectors."""
    b = frame.b
    dtype = frame.buffers[kernel.a.buffer].dtype
    channels = ceil_divide(kernel.k.extent, b.lanes) * b.lanes
    with frame.scratch_namespace("taps"):
        zeros = frame.book("zeros", channels, dtype)
    with b.loop(frame.size(channels), step=b.lanes) as at:
        zeros.store(at, UINT8_ZERO_POINT if dtype is DType.U8 else 0)
    return zeros


def input_addresses(
    frame: KernelFrame, kernel: ConvolutionKernel, positions: Mapping[Axis, Integer], padding: Pointer | None
) -> Value:
    """Compute a vector of the addresses of the input pixels at `positions`, some of which may differ by lane.

    A pixel outside the image gets the address `padding`, which a kernel with no guards doesn't need.
    """
    b = frame.b
    image = frame.buffers[kernel.a.buffer]
    addresses = b.broadcast(image.address + frame.size(kernel.a.offset, positions) * image.dtype.size)
    if padding is None or not kernel.guards:
        return addresses
    # The guards are ORed, which leaves the sign bit set if any of them is negative.
    guards = sorted((b.unify(frame.size(guard, positions))[0] for guard in kernel.guards), key=lambda x: x.lanes)
    signs = guards[0]
    for guard in guards[1:]:
        signs |= guard
    return b.where(b.broadcast(signs) < 0, padding.address, addresses)


@contextmanager
def tap_loops(frame: KernelFrame, taps: Sequence[Axis]) -> Iterator[dict[Axis, Integer]]:
    """Emit the `with` body in a loop along each of `taps`, and give it the tap's position."""
    with ExitStack() as loops:
        yield {tap: loops.enter_context(frame.b.loop(frame.size(tap.extent))) for tap in taps}


def _indirection_buffer(
    frame: KernelFrame, kernel: ConvolutionKernel, group: Integer, pixels: tuple[Value, Value], stride: Size
) -> Pointer:
    """Fill and return a table `[tap, row]` of input addresses, for the range of output pixels `pixels`.

    A tap's entries are `stride` after the previous tap's. They are filled a vector at a time, along a row of the image.
    The last pixel repeats to the end of a partial tile, and the last vector may be written past that.
    """
    b = frame.b
    first_pixel, end_pixel = pixels
    with frame.scratch_namespace("taps"):
        table = frame.book("addresses", product(tap.extent for tap in kernel.taps) * stride, DType.I64)
    padding = padding_pixel(frame, kernel) if kernel.guards else None
    last_axis = kernel.pixels[-1]
    row = b.variable(0)
    with b.forever() as break_if:
        pixel = b.minimum(first_pixel + row.value, end_pixel - 1)
        coordinates = frame.unravel(pixel, *(axis.extent for axis in kernel.pixels))
        count = b.minimum(frame.size(last_axis.extent) - coordinates[-1], end_pixel - pixel)
        positions: dict[Axis, Integer] = {kernel.batch: group, kernel.k: 0}
        positions.update(zip(kernel.pixels, coordinates, strict=True))
        positions[last_axis] = _consecutive(frame, coordinates[-1], count)
        slot = b.variable(row.value)
        with tap_loops(frame, kernel.taps) as tap:
            table.store(slot.value, input_addresses(frame, kernel, positions | tap, padding))
            slot.value += frame.size(stride)
        is_past_end = first_pixel + row.value + count > end_pixel
        row.value += b.where(is_past_end, b.lanes, b.minimum(count, b.lanes))
        break_if(first_pixel + row.value >= end_pixel + MAX_TILE_ROWS - 1)
    return table


def _consecutive(frame: KernelFrame, first: Value, count: Value) -> Value:
    """Make a vector of the `count` integers from `first` on. Any further lanes repeat the last of them."""
    b = frame.b
    return b.minimum(b.lane_indices(), count - 1) + first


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
        self.table_stride = self.block_rows + MAX_TILE_ROWS + self.b.lanes
        pixels = (self.first_row, self.end_row)
        self.indirection = _indirection_buffer(frame, kernel, self.batch, pixels, self.table_stride)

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
        return self.indirection + (first_tap * self.frame.size(self.table_stride) + row - self.first_row)

    def call_microkernel(
        self, row: Value, k_block: Value, a_rows: Pointer, panel: Pointer, arguments: MicrokernelArguments
    ) -> None:
        block = self._taps_and_channels(k_block)
        window = (block.taps, self.frame.size(self.table_stride), block.first_channel)
        for tile in self.dispatch_on_height(row):
            microkernel = GemmMicrokernel(
                tile, strided=False, prefetches=self.prefetches(), windowed=True, types=self.types
            )
            self.b.call(microkernel, a_rows, 1, panel, block.channels, *arguments, *window)
