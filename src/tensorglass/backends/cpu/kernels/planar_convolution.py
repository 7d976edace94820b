"""Channels-first convolution, with neighbouring pixels in the lanes, for groups that have few channels.

The output is cut into blocks of a few rows of one image and one group:

    for each block of the task:
        stage the input under the block: copy it to scratch space, padded, with a plane for each phase of the strides
        for each register tile of output channels:
            call the microkernel, which runs along the whole block
            apply the epilogue

In the staged input, each tap is at a constant distance from its output, however the rows are flattened. So the
microkernel knows nothing of rank, stride or edges, and a vector may span several short rows.
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack

from tensorglass.backends.cpu.builder import Builder, Integer, Pointer, Value
from tensorglass.backends.cpu.isa import Tile
from tensorglass.backends.cpu.kernels.epilogue import emit_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.backends.cpu.kernels.microkernels import one_register_vectors, row_table
from tensorglass.backends.cpu.kernels.planar_microkernels import PlanarMicrokernel, StripMicrokernel
from tensorglass.ir.sizes import Axis, Size, ceil_divide, product, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import PlanarConvolutionKernel

# Pixels in a block: enough that the rows which it shares with the next are few, while a channel's sums stay in L1.
BLOCK_PIXELS = 2048
# A block of an image is at most this wide, so that it has several rows.
MAX_BLOCK_WIDTH = 256
# A block is made smaller until its staged input has about this many bytes, which any L2 cache holds.
STAGED_BYTES = 192 << 10
# Six channels by four vectors fill AVX-512's registers, and six by two those of AVX2.
MAX_TILE_CHANNELS = 6
# Eight accumulators hide the latency of an FMA.
MAX_TILE_VECTORS = 8
# A strip of fewer rows is bound by that latency.
MIN_STRIP_ROWS = 4
# Multiplications in the smallest task, which take some microseconds.
MIN_TASK_WORK = 1 << 16


def emit_planar_convolution(frame: KernelFrame, kernel: PlanarConvolutionKernel) -> CpuWorkload:
    with one_register_vectors(frame.b, frame.buffers[kernel.a.buffer].dtype):
        return _PlanarConvolution(frame, kernel).emit()


def _even_size(total: Size, largest: int, multiple: int = 1) -> int:
    """Choose a block size, a `multiple` of about `largest` at most, that cuts `total` into nearly equal blocks."""
    size = math.ceil(total / math.ceil(total / largest)) if isinstance(total, int) else largest
    return _rounded_up(size, multiple)


def _rounded_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


class _PlanarConvolution:
    """The emitter of the loops around the microkernel.

    The staged input is `[channel, *phases, *staged_shape]`, and a plane is the last of those three parts.
    """

    def __init__(self, frame: KernelFrame, kernel: PlanarConvolutionKernel) -> None:
        self.frame = frame
        self.b = frame.b
        self.kernel = kernel
        self.dtype = frame.buffers[kernel.a.buffer].dtype
        self.in_channels = typical(kernel.w_axes[-2].extent)
        self.out_channels = typical(kernel.w_axes[-1].extent)
        self.strides = [typical(window.stride) for window in kernel.windows]
        self.halos = [typical(window.halo) for window in kernel.windows]
        self.block = self._choose_block()
        self.staged_shape = [size + halo for size, halo in zip(self.block, self.halos, strict=True)]
        self.pitch = self.staged_shape[-1]
        self.span = math.prod(self.block[:-1]) * self.pitch - self.halos[-1]  # From a block's first pixel to its last.
        self.tile = self._choose_tile()
        self.strip = self._choose_strip()
        # A row's last vector is stored whole, and an odd number of vectors spreads the planes over the cache's sets.
        self.plane_size = (math.ceil(math.prod(self.staged_shape) / self.b.lanes) + 1 | 1) * self.b.lanes

    def _choose_block(self) -> list[int]:
        """Choose a block's size along each spatial axis. It is 1 along all but the last two."""
        counts = [window.count for window in self.kernel.windows]
        planes = self.in_channels * math.prod(self.strides) * math.prod(halo + 1 for halo in self.halos[:-2])
        budget = STAGED_BYTES // (planes * self.dtype.size)
        if len(counts) == 1 or counts[-2] == 1:
            width = min(BLOCK_PIXELS, budget // math.prod(halo + 1 for halo in self.halos[-2:-1]))
        else:
            width = min(MAX_BLOCK_WIDTH, budget // (2 * self.halos[-2] + 1))
        width = _even_size(counts[-1], max(width, 4 * self.b.lanes), self.b.lanes)
        if isinstance(counts[-1], int):
            width = min(width, counts[-1])
        if len(counts) == 1:
            return [width]
        pitch = width + self.halos[-1]
        height = max(1, min(BLOCK_PIXELS // width, budget // pitch - self.halos[-2]))
        in_strips = self.out_channels == 1 and MAX_TILE_VECTORS <= height < typical(counts[-2])
        return [*[1] * (len(counts) - 2), _even_size(counts[-2], height, MAX_TILE_VECTORS if in_strips else 1), width]

    def _choose_tile(self) -> Tile:
        rows = _even_size(self.out_channels, MAX_TILE_CHANNELS)
        vectors = min(MAX_TILE_VECTORS, self.b.target.isa.accumulators // rows)
        return Tile(rows, _even_size(math.ceil(self.span / self.b.lanes), vectors), self.b.lanes)

    def _choose_strip(self) -> StripMicrokernel | None:
        """Choose the microkernel for a group's only filter, if that slides down a row at a time and fits registers."""
        if self.out_channels != 1 or len(self.block) < 2:
            return None
        window = self.kernel.windows[-2]
        taps = typical(window.taps)
        registers = self.b.target.isa.accumulators * 5 // 4  # Counting those that a GEMM's tile leaves to operands.
        rows = min(MAX_TILE_VECTORS, registers - 1 - taps, self.block[-2])
        is_narrow = 2 * self.block[-1] <= self.b.lanes
        if (window.stride, window.dilation) != (1, 1) or taps == 1 or rows < MIN_STRIP_ROWS or is_narrow:
            return None
        return StripMicrokernel(_even_size(self.block[-2], rows), taps, self.dtype)

    def emit(self) -> CpuWorkload:
        """Emit the task's loop over its blocks."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        counts = [window.count for window in kernel.windows]
        grid = (kernel.x_axes[0].extent, kernel.w_axes[0].extent, *map(ceil_divide, counts, self.block))
        block_work = math.prod(self.block) * self.out_channels * typical(kernel.k.extent)
        smallest = math.ceil(MIN_TASK_WORK / block_work)
        blocks = split(product(grid), largest=16 * smallest, smallest=smallest)

        planes = self.in_channels * math.prod(self.strides)
        overrun = self.strip.rows * self.pitch if self.strip else self.tile.width  # What a last, partial tile reads.
        staged = frame.book("planes", planes * self.plane_size + overrun, self.dtype)
        offsets = self._tap_offsets()
        first_block, end_block = blocks.range(frame, frame.task)
        with b.loop(end_block, start=first_block) as block:
            image, group, *block_index = frame.unravel(block, *grid)
            ranges = list(map(frame.block_range, block_index, self.block, counts))
            self._stage(staged, image, group, ranges)
            self._multiply(staged, offsets, image, group, ranges)
        work = product(axis.extent for axis in (kernel.batch, kernel.row, kernel.column)) * (kernel.k.extent + b.lanes)
        return CpuWorkload(blocks.parts, work)

    def _tap_offsets(self) -> Pointer:
        """Fill and return a table of where each input channel and tap is in the staged input, and in a filter."""
        b = self.b
        kernel = self.kernel
        _, *tap_axes, channel_axis, _ = kernel.w_axes
        with self.frame.scratch_namespace("taps"):
            table = self.frame.book("offsets", 2 * kernel.k.extent, DType.I64)
        entry = b.variable(0)
        with ExitStack() as loops:
            plane = loops.enter_context(b.loop(self.in_channels))
            offset: Integer = 0
            weight = plane * self.frame.stride(kernel.b, channel_axis)
            for n, window in enumerate(kernel.windows):
                is_unrolled = self.strip and n == len(kernel.windows) - 2
                tap = loops.enter_context(b.loop(1 if is_unrolled else typical(window.taps)))
                position = tap * typical(window.dilation)
                plane = plane * self.strides[n] + position % self.strides[n]
                offset = offset * self.staged_shape[n] + position // self.strides[n]
                weight += tap * self.frame.stride(kernel.b, tap_axes[n])
            table[entry.value] = plane * self.plane_size + offset
            table[entry.value + 1] = weight
            entry.value += 2
        return table

    def _stage(self, staged: Pointer, image: Value, group: Value, ranges: Sequence[tuple[Value, Value]]) -> None:
        """Copy the input under the block of outputs `ranges` to `staged`, a row at a time."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        image_axis, channel_axis, *space = kernel.x_axes
        starts = [
            first * stride - frame.size(window.before)
            for (first, _), stride, window in zip(ranges, self.strides, kernel.windows, strict=True)
        ]
        with ExitStack() as loops:
            plane = loops.enter_context(b.loop(self.in_channels))
            positions: dict[Axis, Integer] = {image_axis: image, channel_axis: group * self.in_channels + plane}
            row: Integer = 0
            length = b.value(frame.size(space[-1].extent))
            for n, (first, end) in enumerate(ranges[:-1]):
                window = kernel.windows[n]
                reach = typical(window.span)
                at = loops.enter_context(b.loop((end - first - 1) * self.strides[n] + reach))
                plane = plane * self.strides[n] + at % self.strides[n]
                row = row * self.staged_shape[n] + at // self.strides[n]
                positions[space[n]] = position = starts[n] + at
                is_inside = (position >= 0) & (position < frame.size(space[n].extent))
                length = b.where(is_inside, length, 0)  # A row in the padding is empty.
            source = frame.at(kernel.a, {**positions, space[-1]: 0})
            to = staged + (plane * self.strides[-1] * self.plane_size + row * self.pitch)
            self._stage_row(to, source, starts[-1], length)

    def _stage_row(self, to: Pointer, source: Pointer, start: Value, length: Value) -> None:
        """Copy a row of `length` pixels from `start` on, with zeros outside it, and deal the pixels to their phases."""
        b = self.b
        stride = self.strides[-1]
        with b.loop(self.pitch, step=b.lanes) as at:
            first = start + at * stride
            vectors = [b.variable(b.constant(0, self.dtype, b.lanes)) for _ in range(stride)]
            with b.if_else((first >= 0) & (first + stride * b.lanes <= length)) as (inside, at_edge):
                with inside:
                    for n, vector in enumerate(vectors):
                        vector.value = source.load(first + n * b.lanes)
                with at_edge:
                    for n, vector in enumerate(vectors):
                        position = first + n * b.lanes
                        mask = b.first_lanes(length - position) & ~b.first_lanes(b.maximum(-position, 0))
                        vector.value = source.load(position, mask)
            pixels = _concatenate(b, [vector.value for vector in vectors])
            for phase in range(stride):
                to.store(phase * self.plane_size + at, b.shuffle(pixels, None, range(phase, stride * b.lanes, stride)))

    def _multiply(
        self, staged: Pointer, offsets: Pointer, image: Value, group: Value, ranges: Sequence[tuple[Value, Value]]
    ) -> None:
        """Compute all of a group's output channels for the block `ranges`, and apply the epilogue."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        columns = ranges[-1]
        rows = ranges[-2] if len(ranges) > 1 else (b.constant(0), b.constant(1))
        height, width = (end - first for first, end in (rows, columns))
        k = frame.size(kernel.k.extent)
        group_axis, *summed_axes, channel_axis = kernel.w_axes

        def filter_of(channel: Value) -> Pointer:
            return frame.at(kernel.b, {group_axis: group, channel_axis: channel, **dict.fromkeys(summed_axes, 0)})

        def finish(channel: Integer, sums: Pointer, row_stride: int) -> None:
            batch = (image * frame.size(group_axis.extent) + group) * self.out_channels + channel
            for window, (position, _) in zip(kernel.windows, ranges[:-2], strict=False):
                batch = batch * frame.size(window.count) + position
            emit_epilogue(frame, kernel, batch, rows, columns, sums, row_stride)

        if strip := self.strip:
            c_stride = _rounded_up(self.block[-1], b.lanes)
            sums = frame.book("sums", _rounded_up(self.block[-2], strip.rows) * c_stride, self.dtype)
            weights = (filter_of(b.constant(0)), frame.stride(kernel.b, summed_axes[-3]))
            b.call(strip, staged, self.pitch, *weights, offsets, k // strip.taps, height, width, sums, c_stride)
            finish(0, sums, c_stride)
            return
        c_stride = _rounded_up(self.span, self.tile.width) + b.lanes
        sums = frame.book("sums", self.tile.rows * c_stride, self.dtype)
        span = (height - 1) * self.pitch + width
        with b.loop(self.out_channels, step=self.tile.rows) as first:
            filters = row_table(b, self.tile.rows, first, self.out_channels, filter_of)
            b.call(PlanarMicrokernel(self.tile, self.dtype), staged, filters, offsets, k, span, sums, c_stride)
            with b.loop(b.minimum(self.tile.rows, self.out_channels - first)) as n:
                finish(first + n, sums + n * c_stride, self.pitch)


def _concatenate(b: Builder, vectors: list[Value]) -> Value:
    """Join vectors into a longer one, whose length is rounded up to a power of two."""
    while len(vectors) > 1:
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2])
        vectors = [b.shuffle(low, high, range(2 * low.lanes)) for low, high in pairs]
    return vectors[0]
