"""A matmul fused with the depthwise convolution of its result, which never leaves the cache.

No channel of a depthwise convolution reads another, so each panel of the matmul's columns is computed apart. A *slab*
is one panel of a block of pixels. Its rows go through a line buffer, which holds only the rows under the filter:

    for each output row of the slab:
        for each input row that is new to the filter: multiply it by the panel, into the line buffer
        convolve the line buffer's rows

Tasks share out the rows of all the slabs. A task that starts inside a slab computes the halo above its first row again.
"""

from typing import NamedTuple

from tensorglass.backends.cpu.builder import Integer, Pointer, Value
from tensorglass.backends.cpu.isa import Tile
from tensorglass.backends.cpu.kernels.depthwise import MAX_ROW_TAPS, TILE_PIXELS, RowWindows
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.backends.cpu.kernels.matmul import even_blocks
from tensorglass.backends.cpu.kernels.microkernels import UNROLL
from tensorglass.backends.cpu.kernels.row_microkernels import PREFETCHES, DepthwiseRow, MatMulRow
from tensorglass.ir.fused_depthwise import tile_pixels
from tensorglass.ir.sizes import ceil_divide, maximum, product, stride_along, substitute, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import FusedDepthwiseKernel

F32 = DType.F32
# The most input pixels across a slab, beside its halo. Seven such rows of 48 channels take 170 KiB, which stays in L2.
SLAB_WIDTH = 128
# A slab is so high that its halo adds at most this many multiply-adds to each of the matmul's results.
HALO_COST = 2
# Fewer rows than this make too short a task.
MIN_SLAB_HEIGHT = 14


def emit_fused_depthwise(frame: KernelFrame, kernel: FusedDepthwiseKernel) -> CpuWorkload:
    frame.pass_constants()
    return _FusedDepthwiseEmitter(frame, kernel).emit()


class _Slab(NamedTuple):
    """Where a slab is, apart from its rows. Its pixels are the output's."""

    image: Value
    first_x: Value
    pixels: Value  # Across it.
    panel: Value


class _FusedDepthwiseEmitter:
    """The emitter of a `FusedDepthwiseKernel`."""

    def __init__(self, frame: KernelFrame, kernel: FusedDepthwiseKernel) -> None:
        self.frame = frame
        self.b = b = frame.b
        self.kernel = kernel
        self.width = width = kernel.panel_width
        self.y_window, self.x_window = kernel.op.windows
        y_window, x_window = kernel.op.windows
        stride = typical(x_window.stride)

        full_tile = b.target.isa.tile_of_width(width)
        tile = Tile(tile_pixels(kernel.pixel[-1].extent, full_tile.rows), full_tile.vectors, b.lanes)
        self.matmul = MatMulRow(tile, kernel.op.first)
        # A long row of the filter is cut into equal pieces that fit in registers, each of which counts as a row.
        taps = next(n for n in range(MAX_ROW_TAPS, 0, -1) if x_window.taps % n == 0)
        windows = RowWindows(tile_pixels(x_window.count, TILE_PIXELS), taps, stride, typical(x_window.dilation))
        self.depthwise = DepthwiseRow(windows, width, kernel.op.columns % b.lanes != 0, kernel.op.last)

        max_width = SLAB_WIDTH // stride // windows.pixels * windows.pixels
        strips, self.slab_width = even_blocks(x_window.count, max_width, windows.pixels)
        halo_work = typical((y_window.span - y_window.stride) * kernel.k.extent)
        min_height = max(MIN_SLAB_HEIGHT, halo_work // (HALO_COST * typical(y_window.stride)))
        bands = maximum(y_window.count // min_height, 1)
        self.slab_height = ceil_divide(y_window.count, bands)
        self.grid = (kernel.pixel[0].extent, bands, strips, ceil_divide(kernel.op.columns, width))

        # The matmul writes to the end of its last tile.
        self.line_pixels = (self.slab_width - 1) * stride + x_window.span + tile.rows
        self.lines = frame.book("lines", (y_window.span + 1) * self.line_pixels * width)
        self.table = frame.book("addresses", y_window.taps * x_window.taps // taps, DType.I64)
        self.offsets = frame.book("offsets", kernel.k.extent, DType.I64)
        self.parameters = frame.book("parameters", max(len(kernel.parameters), 1) * width)

    def emit(self) -> CpuWorkload:
        b = self.b
        frame = self.frame
        kernel = self.kernel
        rows = product(self.grid) * self.slab_height
        blocks = split(rows, largest=self.slab_height, smallest=self.slab_height, repeats_work=True)
        first_row, end_row = blocks.range(frame, frame.task)
        self._fill_offsets()
        self._clear(self._line(frame.size(self.y_window.span)), 0, frame.size(self.line_pixels))

        height = frame.size(self.slab_height)
        with b.loop((end_row - 1) // height + 1, start=first_row // height) as number:
            image, band, strip, panel = frame.unravel(number, *self.grid)
            first_x, end_x = frame.block_range(strip, self.slab_width, self.x_window.count)
            slab = _Slab(image, first_x, end_x - first_x, panel)
            first_y = band * height + b.maximum(first_row - number * height, 0)
            end_y = band * height + b.minimum(end_row - number * height, height)
            self._emit_rows(slab, first_y, b.minimum(end_y, frame.size(self.y_window.count)))

        filter_size = self.y_window.taps * self.x_window.taps
        work = product(axis.extent for axis in (*kernel.pixel, kernel.column)) * (kernel.k.extent + filter_size)
        return CpuWorkload(tasks=blocks.parts, work=work)

    def _fill_offsets(self) -> None:
        """Find each element along K of a pixel of the input, relative to the others."""
        kernel = self.kernel
        offset = substitute(kernel.x.offset, dict.fromkeys(kernel.pixel, 0))
        with self.b.loop(self.frame.size(kernel.k.extent)) as k:
            self.offsets[k] = self.frame.size(offset, {kernel.k: k})

    def _line(self, slot: Integer) -> Pointer:
        """Locate a row of the line buffer. The one after the filter's span holds zeros, for the padding."""
        return self.lines + slot * self.frame.size(self.line_pixels * self.width)

    def _clear(self, line: Pointer, first_pixel: Integer, end_pixel: Integer) -> None:
        with self.b.loop(end_pixel * self.width, start=first_pixel * self.width, step=self.b.lanes) as at:
            line.store(at, 0)

    def _emit_rows(self, slab: _Slab, first_y: Value, end_y: Value) -> None:
        """Compute a range of a slab's output rows."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        window = self.y_window
        first_channel = slab.panel * self.width
        channels = b.minimum(self.width, frame.size(kernel.op.columns) - first_channel)
        self._copy_parameters(first_channel, channels)
        span = frame.size(window.span)
        height = frame.size(kernel.pixel[1].extent)
        panel_size = frame.size(kernel.k.extent * self.width)
        panel = frame.at(kernel.weights, {}) + slab.panel * panel_size

        # The next slab has the next panel, which this one's tiles prefetch between them.
        prefetch_address = b.variable((panel + panel_size).address)
        input_pixels = (end_y - first_y) * slab.pixels * frame.size(window.stride * self.x_window.stride)
        tiles = input_pixels // self.matmul.tile.rows
        prefetches = b.maximum(tiles * frame.size(kernel.k.extent // UNROLL * PREFETCHES), 1)
        prefetch_stride = (panel_size * F32.size + prefetches - 1) // prefetches

        next_y = b.variable(0)  # The first input row that has not been computed.
        with b.loop(end_y, start=first_y) as y:
            top = y * frame.size(window.stride) - frame.size(window.before)
            with b.loop(b.minimum(top + span, height), start=b.maximum(top, next_y.value)) as input_y:
                prefetch_address.value = self._multiply(slab, input_y, panel, prefetch_address.value, prefetch_stride)
            next_y.value = b.maximum(top + span, 0)
            self._convolve(slab, y, top, channels)

    def _copy_parameters(self, first_channel: Value, channels: Value) -> None:
        """Copy a panel's part of each parameter into scratch space, where it fills whole vectors."""
        b = self.b
        kernel = self.kernel
        with b.loop(self.width, step=b.lanes) as at:
            mask = b.first_lanes(channels - at)
            for n, parameter in enumerate(kernel.parameters):
                source = self.frame.at(parameter, {kernel.column: first_channel + at})
                is_scalar = stride_along(parameter.offset, kernel.column) == 0
                self.parameters.store(n * self.width + at, source[0] if is_scalar else source.load(0, mask))

    def _multiply(self, slab: _Slab, y: Value, panel: Pointer, *prefetch: Value) -> Value:
        """Compute a slab's part of row `y` of the matmul's result, and pad it. Give the next address to prefetch."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        window = self.x_window
        image_axis, y_axis, x_axis = kernel.pixel
        left = slab.first_x * frame.size(window.stride) - frame.size(window.before)
        needed = (slab.pixels - 1) * frame.size(window.stride) + frame.size(window.span)
        # The line's pixels from `first` to `end` lie inside the image.
        first = b.minimum(b.maximum(-left, 0), needed)
        end = b.maximum(b.minimum(frame.size(x_axis.extent) - left, needed), first)
        x_stride = frame.stride(kernel.x, x_axis)
        start = slab.image * frame.stride(kernel.x, image_axis) + y * frame.stride(kernel.x, y_axis)
        x = frame.buffers[kernel.x.buffer] + (start + (left + first) * x_stride)
        line = self._line(y % frame.size(self.y_window.span))
        operands = (x, x_stride, self.offsets, frame.size(kernel.k.extent), end - first, panel, self.parameters)
        prefetched = b.call(self.matmul, *operands, line + first * self.width, *prefetch)
        self._clear(line, 0, first)
        self._clear(line, end, needed)
        return prefetched

    def _convolve(self, slab: _Slab, y: Value, top: Value, channels: Value) -> None:
        """Compute a slab's part of output row `y`, whose windows start at input row `top`."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        windows = self.depthwise.windows
        span = frame.size(self.y_window.span)
        pieces = typical(self.x_window.taps) // windows.taps
        with b.loop(frame.size(self.y_window.taps)) as tap, b.loop(pieces) as piece:
            input_y = top + tap * frame.size(self.y_window.dilation)
            is_inside = (input_y >= 0) & (input_y < frame.size(kernel.pixel[1].extent))
            line = self._line(b.where(is_inside, input_y % span, span))
            self.table[tap * pieces + piece] = (line + piece * (windows.taps * windows.dilation * self.width)).address

        filter_size = self.y_window.taps * self.x_window.taps
        filters = frame.at(kernel.filters, {}) + slab.panel * frame.size(filter_size * self.width)
        parameters = self.parameters + kernel.op.first.parameters * self.width
        columns = frame.size(kernel.op.columns)
        pixel = (slab.image * frame.size(self.y_window.count) + y) * frame.size(self.x_window.count) + slab.first_x
        out = frame.buffers[0] + (pixel * columns + slab.panel * self.width)
        filter_rows = frame.size(filter_size // windows.taps)
        b.call(self.depthwise, self.table, filter_rows, slab.pixels, channels, filters, parameters, out, columns)
