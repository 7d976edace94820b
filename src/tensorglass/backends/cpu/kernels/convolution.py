"""Direct convolution with the channels last.

A task first lists, for each of its pixels and each tap, where that tap's channels lie. A tap in the padding gets a row
of zeros. So the tile knows nothing of rank, stride, dilation or edges, and no patch of the image is ever copied.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack

from tensorglass.backends.cpu.builder import Integer, Pointer, Value
from tensorglass.backends.cpu.kernels.epilogue import emit_tile_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.matmul import BlockedGemm, even_blocks
from tensorglass.backends.cpu.kernels.microkernels import DepthwiseTile, TileProduct
from tensorglass.ir.sizes import Axis, Size, ceil_divide, product, typical
from tensorglass.ir.types import DType
from tensorglass.passes.precision import UNSIGNED_ZERO
from tensorglass.schedule.kernels import ConvolutionKernel, DepthwiseKernel

# Results in a depthwise task: some microseconds of work, and few enough that a 7 by 7 image is still shared out.
DEPTHWISE_TASK_ELEMENTS = 8192
MAX_WRITTEN_TAPS = 9


def emit_convolution(frame: KernelFrame, kernel: ConvolutionKernel) -> CpuWorkload:
    return _Convolution(frame, kernel).emit()


def _list_taps(frame: KernelFrame, kernel: ConvolutionKernel, group: Integer, first: Value, rows: Size) -> Pointer:
    """`[tap, row]`: the addresses for `rows` pixels from `first` on. Past the image's end, its last pixel repeats."""
    b, vectors = frame.b, ceil_divide(kernel.k.extent, frame.b.lanes)
    with frame.part("taps"):
        table = frame.book("addresses", product(tap.extent for tap in kernel.taps) * rows, DType.I64)
        dtype = frame.buffers[kernel.a.buffer].dtype
        zeros = frame.book("zeros", vectors * b.lanes, dtype) if kernel.guards else table
    if kernel.guards:
        with b.loop(frame.size(vectors)) as vector:
            zeros.store(vector * b.lanes, UNSIGNED_ZERO * (dtype is DType.U8))
    with b.loop(frame.size(rows)) as row:
        pixel = b.minimum(first + row, frame.size(kernel.row.extent) - 1)
        positions: dict[Axis, Integer] = {kernel.batch: group, kernel.k: 0}
        positions.update(zip(kernel.pixels, frame.split(pixel, *(axis.extent for axis in kernel.pixels)), strict=True))
        slot = b.variable(row)
        for taps in _each_tap(frame, kernel.taps):
            address = frame.at(kernel.a, positions | taps).address
            for guard in kernel.guards:
                address = b.where(b.binary("<", frame.size(guard, positions | taps), 0), zeros.address, address)
            table[slot.value] = address
            slot.value += frame.size(rows)
    return table


def _each_tap(frame: KernelFrame, taps: tuple[Axis, ...]) -> Iterator[dict[Axis, Integer]]:
    """Emit the caller's code for each tap. A small window is written out, so that its taps share their arithmetic."""
    count = product(tap.extent for tap in taps)
    if isinstance(count, int) and count <= MAX_WRITTEN_TAPS:
        for place in itertools.product(*(range(typical(tap.extent)) for tap in taps)):
            yield dict(zip(taps, place, strict=True))
        return
    with ExitStack() as loops:
        yield {tap: loops.enter_context(frame.b.loop(frame.size(tap.extent))) for tap in taps}


class _Convolution(BlockedGemm):
    """A block of the sum is several whole taps where the channels are few, and part of one tap where they are many."""

    def __init__(self, frame: KernelFrame, kernel: ConvolutionKernel) -> None:
        super().__init__(frame, kernel)
        self.taps, self.parts = product(tap.extent for tap in kernel.taps), self.blocks
        most = max(1, 2 * self.most_depth // typical(kernel.k.extent)) if self.parts == 1 else 1
        self.tap_blocks, self.block_taps = even_blocks(self.taps, most, 1)
        self.blocks, self.length = self.tap_blocks * self.parts, self.taps * kernel.k.extent
        self.table = _list_taps(frame, kernel, self.batch, self.first_row, self.block_rows)

    def _spans(self, block: Value) -> tuple[Value, Value, Value, Value]:
        """A block's first tap and number of taps, then its first channel and number of channels."""
        frame, size = self.frame, self.frame.size(self.block_taps)
        number, part = frame.split(block, self.tap_blocks, self.parts)
        return number * size, self.b.minimum(size, frame.size(self.taps) - number * size), *super().block_span(part)

    def block_span(self, block: Value) -> tuple[Value, Value]:
        tap, taps, start, depth = self._spans(block)
        return tap * self.frame.size(self.kernel.k.extent) + start, taps * depth

    def rows_at(self, row: Value, block: Value) -> Pointer:
        return self.table + (self._spans(block)[0] * self.frame.size(self.block_rows) + row - self.first_row)

    def multiply(self, row: Value, block: Value, lists: Pointer, panel: Pointer, *rest: Integer | Pointer) -> None:
        (_, taps, start, depth), step = self._spans(block), self.frame.size(self.block_rows)
        for tile in self.tiles_for(row):
            helper = TileProduct(tile, strided=False, prefetches=self.prefetches(), windowed=True, types=self.types)
            self.b.call(helper, lists, 1, panel, depth, *rest, taps, step, start)


def emit_depthwise(frame: KernelFrame, kernel: DepthwiseKernel) -> CpuWorkload:
    """A task takes all the channels of a few pixels, and so reads and writes memory in order."""
    b, channels = frame.b, kernel.column.extent
    assert kernel.panel_width
    tile, taps = b.target.isa.tile_of_width(kernel.panel_width), product(tap.extent for tap in kernel.taps)
    rows = max(1, DEPTHWISE_TASK_ELEMENTS // (typical(channels) * tile.rows)) * tile.rows
    first = frame.task * rows
    end = b.minimum(first + rows, frame.size(kernel.row.extent))
    table, sums = _list_taps(frame, kernel, 0, first, rows), frame.book("sums", tile.rows * tile.width)
    helper = DepthwiseTile(tile, ragged=channels % tile.width != 0)
    with b.loop(end, first, tile.rows) as row, b.loop(frame.size(channels), step=tile.width) as column:
        end_column = b.minimum(column + tile.width, frame.size(channels))
        panel = frame.at(kernel.b, {}) + column * frame.size(taps)
        b.call(helper, table + (row - first), rows, frame.size(taps), column, end_column - column, panel, sums)
        emit_tile_epilogue(frame, kernel, 0, (row, b.minimum(row + tile.rows, end)), column, sums, tile.width)
    # Each multiplication has a load to itself, and so costs about as much as four of a matmul's.
    return CpuWorkload(ceil_divide(kernel.row.extent, rows), kernel.row.extent * channels * taps * 4)
