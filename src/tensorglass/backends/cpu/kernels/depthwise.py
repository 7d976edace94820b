"""Channels-last depthwise convolution, with one channel in each lane.

A register tile is a few neighbouring output pixels of one row of the image. Their windows overlap, so the microkernel
loads each input pixel under them once for each row of the filter, and multiplies it by every tap that reads it. It
finds those pixels through a table of addresses, in which the padding is a pixel of zeros:

    for each tile of the task:
        fill the table, which serves all channels
        for each vector of channels, for each row of the filter: multiply and accumulate
        apply the epilogue
"""

from collections.abc import Iterable
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Integer, Module, Pointer, StackSlot, Value
from tensorglass.backends.cpu.kernels.convolution import input_addresses, padding_pixel, tap_loops
from tensorglass.backends.cpu.kernels.epilogue import emit_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.backends.cpu.kernels.matmul import even_blocks
from tensorglass.backends.cpu.kernels.microkernels import one_register_vectors
from tensorglass.ir.sizes import Axis, ceil_divide, product, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import DepthwiseKernel

# Outputs in a task: some microseconds of work, and few enough that a 7 by 7 image still makes several tasks.
TASK_ELEMENTS = 8192
# Eight accumulators hide the latency of an FMA, and leave AVX2 the registers for an input and seven taps.
TILE_PIXELS = 8
MAX_ROW_TAPS = 7


@dataclass(frozen=True)
class RowWindows:
    """The windows of a tile of `pixels` neighbouring outputs, under one row of the filter.

    That row has `taps` taps, `dilation` apart, and moves by `stride`.
    """

    pixels: int
    taps: int
    stride: int
    dilation: int

    def __str__(self) -> str:
        return f"{self.pixels}x{self.taps}_by{self.stride}_apart{self.dilation}"

    def inputs(self) -> dict[int, list[tuple[int, int]]]:
        """Map the position of each input pixel, in order, to the (output pixel, tap) pairs that read it."""
        readers: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.pixels):
            for tap in range(self.taps):
                readers.setdefault(pixel * self.stride + tap * self.dilation, []).append((pixel, tap))
        return dict(sorted(readers.items()))

    def accumulate(
        self, b: Builder, accumulators: list[StackSlot], weights: list[Value], inputs: Iterable[Value]
    ) -> None:
        """Multiply each of `inputs` by every tap that reads it. A lazy iterable then loads each just in time."""
        for x, readers in zip(inputs, self.inputs().values(), strict=True):
            for pixel, tap in readers:
                accumulators[pixel].value = b.fma(x, weights[tap], accumulators[pixel].value)
            b.compiler_barrier()  # Loading later inputs early would spill the accumulators.


@dataclass(frozen=True)
class DepthwiseMicrokernel(Helper):
    """The microkernel of depthwise convolution, for all the channels of a tile of neighbouring output pixels.

    The weights are in panels of `panel_width` channels. If `masked`, the channels don't fill their last vector.

    Its arguments are `(table, filter_rows, channels, weights, c)`. For each row of the filter, `table` has the address
    of each input pixel, padded to whole vectors. The result `c` is `[pixel, channel]`, likewise padded.
    """

    windows: RowWindows
    panel_width: int
    masked: bool
    dtype: DType

    @property
    def symbol(self) -> str:
        symbol = f"tile_{self.panel_width}_depthwise_{self.windows}"
        if self.dtype is not DType.F32:
            symbol += f"_{self.dtype}"
        return f"{symbol}_ragged" if self.masked else symbol

    def table_stride(self, lanes: int) -> int:
        return typical(ceil_divide(len(self.windows.inputs()), lanes)) * lanes

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 5) as b, one_register_vectors(b, self.dtype):
            tables, filter_rows, channels, b_address, c_address = b.parameters
            width = self.panel_width
            taps = self.windows.taps
            c_stride = (channels + (b.lanes - 1)) & -b.lanes
            for channel, mask in b.vectors(channels, has_tail=self.masked):
                panel = b.pointer(b_address, self.dtype) + (channel // width * filter_rows * (taps * width))
                accumulators = [b.variable(b.constant(0, self.dtype, b.lanes)) for _ in range(self.windows.pixels)]
                with b.loop(filter_rows) as row:
                    table = b.pointer(tables) + row * self.table_stride(b.lanes)
                    row_weights = panel + row * (taps * width) + channel % width
                    weights = [row_weights.load(tap * width) for tap in range(taps)]
                    addresses = (table[n] for n in range(len(self.windows.inputs())))
                    inputs = (b.pointer(address, self.dtype).load(channel, mask) for address in addresses)
                    self.windows.accumulate(b, accumulators, weights, inputs)
                for pixel, accumulator in enumerate(accumulators):
                    b.pointer(c_address, self.dtype).store(pixel * c_stride + channel, accumulator.value)


def emit_depthwise(frame: KernelFrame, kernel: DepthwiseKernel) -> CpuWorkload:
    """Emit a depthwise convolution. A task takes all the channels of a few tiles, and so reads memory in order."""
    frame.pass_constants()
    dtype = frame.buffers[kernel.a.buffer].dtype
    with one_register_vectors(frame.b, dtype):
        return _emit_tiles(frame, kernel, _choose_microkernel(frame.b, kernel, dtype))


def _emit_tiles(frame: KernelFrame, kernel: DepthwiseKernel, microkernel: DepthwiseMicrokernel) -> CpuWorkload:
    b = frame.b
    channels = kernel.column.extent
    tile_pixels = microkernel.windows.pixels
    *outer_axes, x_axis = kernel.pixels
    row_taps = kernel.taps[:-1] if microkernel.windows.taps > 1 else kernel.taps
    filter_rows = product(tap.extent for tap in row_taps)
    grid = (*(axis.extent for axis in outer_axes), ceil_divide(x_axis.extent, tile_pixels))
    tiles_per_task = max(1, TASK_ELEMENTS // (typical(channels) * tile_pixels))
    blocks = split(product(grid), largest=tiles_per_task, smallest=tiles_per_task)
    padded_channels = ceil_divide(channels, b.lanes) * b.lanes

    padding = padding_pixel(frame, kernel)
    with frame.scratch_namespace("taps"):
        table = frame.book("addresses", filter_rows * microkernel.table_stride(b.lanes), DType.I64)
    accumulators = frame.book("sums", tile_pixels * padded_channels, microkernel.dtype)
    first_tile, end_tile = blocks.range(frame, frame.task)
    with b.loop(end_tile, start=first_tile) as tile:
        *outer, tile_in_row = frame.unravel(tile, *grid)
        x = tile_in_row * tile_pixels
        positions: dict[Axis, Integer] = {kernel.batch: 0, kernel.k: 0, x_axis: x}
        positions.update(zip(outer_axes, outer, strict=True))
        slot = b.variable(0)
        with tap_loops(frame, row_taps) as tap:
            _fill_table_row(frame, kernel, microkernel, positions | tap, padding, table + slot.value)
            slot.value += microkernel.table_stride(b.lanes)
        weights = frame.at(kernel.b, {})
        b.call(microkernel, table, frame.size(filter_rows), frame.size(channels), weights, accumulators)
        width = frame.size(x_axis.extent)
        first_row = tile // frame.size(grid[-1]) * width + x
        rows = (first_row, first_row + b.minimum(tile_pixels, width - x))
        columns = (b.constant(0), b.value(frame.size(channels)))
        emit_epilogue(frame, kernel, 0, rows, columns, accumulators, frame.size(padded_channels))

    # With its loads and its epilogue, a multiplication costs about as much as four of a matmul's.
    work = kernel.row.extent * channels * product(tap.extent for tap in kernel.taps) * 4
    return CpuWorkload(tasks=blocks.parts, work=work)


def _choose_microkernel(b: Builder, kernel: DepthwiseKernel, dtype: DType) -> DepthwiseMicrokernel:
    """Choose the microkernel. Where a row of the filter doesn't fit in registers, each tap counts as a row."""
    assert kernel.panel_width
    _, pixels = even_blocks(kernel.pixels[-1].extent, TILE_PIXELS, 1)
    masked = kernel.column.extent % b.lanes != 0
    match kernel.taps[-1].extent, *kernel.steps:
        case int(taps), int(stride), int(dilation) if taps <= MAX_ROW_TAPS:
            return DepthwiseMicrokernel(
                RowWindows(typical(pixels), taps, stride, dilation), kernel.panel_width, masked, dtype
            )
    return DepthwiseMicrokernel(RowWindows(typical(pixels), 1, 1, 1), kernel.panel_width, masked, dtype)


def _fill_table_row(
    frame: KernelFrame,
    kernel: DepthwiseKernel,
    microkernel: DepthwiseMicrokernel,
    positions: dict[Axis, Integer],
    padding: Pointer,
    table: Pointer,
) -> None:
    """Store the addresses of the microkernel's inputs for one row of the filter, for the tile at `positions`."""
    b = frame.b
    x_axis = kernel.pixels[-1]
    # An input is located by the first pixel that reads it. If that is past the end of the row, so are the others.
    first_readers = [readers[0] for readers in microkernel.windows.inputs().values()]
    first_readers += first_readers[-1:] * (-len(first_readers) % b.lanes)
    for at in range(0, len(first_readers), b.lanes):
        pixels, taps = zip(*first_readers[at : at + b.lanes], strict=True)
        x = b.integers(pixels) + positions[x_axis]
        by_lane = {kernel.taps[-1]: b.integers(taps), **positions, x_axis: x}
        addresses = input_addresses(frame, kernel, by_lane, padding)
        table.store(at, b.where(x < frame.size(x_axis.extent), addresses, padding.address))
