"""The matmuls of Winograd's F(4x4, 3x3) for a few patches, which transform the 3x3 filters as they read them.

With few patches, reading weights that were transformed ahead of time takes longer than a direct convolution does, since
they are four times as large. Here each lane holds an output channel, and a task takes one vector of those:

    for each block of input channels:
        for each row of the 6x6 points, for each register tile of patches:
            for each input channel: transform its filter to that row of points, and multiply it by each patch's
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Module, Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.backends.cpu.kernels.matmul import even_blocks
from tensorglass.backends.cpu.kernels.microkernels import prefetch_and_advance, row_table
from tensorglass.ir.sizes import ceil_divide, typical
from tensorglass.ir.types import DType
from tensorglass.ir.winograd import FILTER_SIZE, FINITE_POINTS, INPUT_PATCH, TILE_PATCHES, patch_pitch, transforms
from tensorglass.schedule.kernels import WinogradMatMulKernel

F32 = DType.F32
TAPS = FILTER_SIZE**2
# Each row of points reads a block's filters again. With the next block, which is being prefetched, they take 144 KiB.
BLOCK_CHANNELS = 128
INFINITY = INPUT_PATCH - 1  # The number of the last point.


@dataclass(frozen=True)
class PointRowMicrokernel(Helper):
    """Multiplies some `points` of one row of points, for a tile of `patches`, whose points are `channels` apart.

    Its arguments are `(patch_table, k, filters, row, c, prefetch_address, prefetch_stride)`. The table has the address
    of each patch's row of points, and `filters` is `[k, 3, 3, lane]`. It adds to `c[patch, 6, lane]`. The weights'
    transform also multiplies each point by a constant, which is left to the caller.
    """

    patches: int
    points: tuple[int, ...]
    channels: int

    @property
    def symbol(self) -> str:
        return f"tile_{self.patches}_points{''.join(map(str, self.points))}_apart{self.channels}"

    def prefetches(self, lanes: int) -> int:
        """Count the cache lines that are prefetched for each channel. Half of the points then cover the next block."""
        filter_bytes = TAPS * lanes * F32.size
        return typical(ceil_divide(2 * filter_bytes * len(self.points), CACHE_LINE * INPUT_PATCH**2))

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 7) as b:
            self._emit(b)

    def _emit(self, b: Builder) -> None:
        row = b.parameters[3]
        line = FILTER_SIZE * b.lanes
        with b.if_else(b.equal(row, 0) | b.equal(row, INFINITY)) as (outer, inner):
            with outer:  # At zero and at infinity, a polynomial is its first or its last coefficient.
                first_tap = b.where(b.equal(row, 0), 0, 2 * line)
                self._multiply(b, lambda taps: taps.load(first_tap))
            with inner:
                y = b.broadcast(b.constant_array("points", FINITE_POINTS[FILTER_SIZE], F32)[row])
                self._multiply(b, lambda x: b.fma(b.fma(x.load(2 * line), y, x.load(line)), y, x.load(0)))

    def _multiply(self, b: Builder, transform_column: Callable[[Pointer], Value]) -> None:
        """Emit the loop over K and the update of `c`. `transform_column` gets the top of a column of a filter."""
        table, k, filters, _, c_address, prefetch_start, prefetch_stride = b.parameters
        patches = [b.pointer(b.pointer(table)[n], F32) for n in range(self.patches)]
        zeros = b.constant(0, F32, b.lanes)
        accumulators = {(n, point): b.variable(zeros) for point in self.points for n in range(self.patches)}
        prefetch_address = b.variable(prefetch_start)
        with b.loop(k) as step:
            taps = b.pointer(filters, F32) + step * (TAPS * b.lanes)
            weights = _evaluate(b, [transform_column(taps + x * b.lanes) for x in range(FILTER_SIZE)], self.points)
            for (n, point), accumulator in accumulators.items():
                x = b.broadcast((patches[n] + step)[point * self.channels])
                accumulator.value = b.fma(x, weights[point], accumulator.value)
            for _ in range(self.prefetches(b.lanes)):
                prefetch_and_advance(b, prefetch_address, prefetch_stride)
        for (n, point), accumulator in accumulators.items():
            c = b.pointer(c_address, F32) + (n * INPUT_PATCH + point) * b.lanes
            c.store(0, c.load(0) + accumulator.value)


def _evaluate(b: Builder, taps: Sequence[Value], points: Sequence[int]) -> dict[int, Value]:
    """Evaluate the polynomial whose coefficients are three `taps` at `points`. Opposite points share its even part."""
    constant, linear, square = taps
    values = {0: constant, INFINITY: square}
    for positive in 1, 3:
        if positive in points:
            x = FINITE_POINTS[FILTER_SIZE][positive]
            even = b.fma(square, x * x, constant)
            values[positive] = b.fma(linear, x, even)
            values[positive + 1] = b.fma(linear, -x, even)
    return values


def _choose_microkernels(b: Builder, kernel: WinogradMatMulKernel) -> list[PointRowMicrokernel]:
    """List the microkernels that make up a row of points: one if its accumulators fit in registers.

    Otherwise each takes two points, which share most of their transform. Three would spill on AVX2.
    """
    fits = b.target.isa.accumulators >= TILE_PATCHES * INPUT_PATCH
    groups = [tuple(range(INPUT_PATCH))] if fits else [(0, INFINITY), (1, 2), (3, 4)]
    _, patches = even_blocks(kernel.patches, TILE_PATCHES, 1)
    return [PointRowMicrokernel(typical(patches), group, kernel.k) for group in groups]


def emit_winograd_matmul(frame: KernelFrame, kernel: WinogradMatMulKernel) -> CpuWorkload:
    """Emit a task, which takes a few tiles of patches and one panel. Only many threads cut its rows of points."""
    b = frame.b
    microkernels = _choose_microkernels(b, kernel)
    tile = microkernels[0].patches
    panels = ceil_divide(kernel.columns, b.lanes)
    patch_blocks = split(kernel.patches, largest=4 * tile, smallest=4 * tile, multiple=tile, other_tasks=panels)
    row_blocks = split(INPUT_PATCH, smallest=INPUT_PATCH, other_tasks=panels * patch_blocks.parts)
    patch_block, panel, row_block = frame.unravel_task(patch_blocks.parts, panels, row_blocks.parts)
    first_patch, end_patch = patch_blocks.range(frame, patch_block)
    first_row, end_row = row_blocks.range(frame, row_block)
    patch_size = INPUT_PATCH * b.lanes
    row_size = frame.size(patch_blocks.largest * patch_size)
    sums = frame.book("sums", INPUT_PATCH * patch_blocks.largest * patch_size)

    def sums_of(row: Value, patch: Value) -> Pointer:
        return sums + (row * row_size + (patch - first_patch) * patch_size)

    with b.loop(end_row * row_size, start=first_row * row_size, step=b.lanes) as at:
        sums.store(at, 0)

    calls = (end_row - first_row) * ((end_patch - first_patch + (tile - 1)) // tile) * len(microkernels)
    prefetches = microkernels[0].prefetches(b.lanes)
    prefetch_stride = (calls * prefetches + (TAPS * b.lanes * F32.size - 1)) // (calls * prefetches)
    _, block_channels = even_blocks(kernel.k, BLOCK_CHANNELS, 1)
    with b.loop(kernel.k, step=typical(block_channels)) as first_channel:
        channels = b.minimum(typical(block_channels), kernel.k - first_channel)
        filters = frame.at(kernel.filters, {}) + (panel * kernel.k + first_channel) * (TAPS * b.lanes)
        prefetch_address = b.variable((filters + channels * (TAPS * b.lanes)).address)
        with b.loop(end_row, start=first_row) as row, b.loop(end_patch, start=first_patch, step=tile) as patch:
            points = frame.at(kernel.x, {}) + (row * (INPUT_PATCH * kernel.k) + first_channel)
            table = row_table(b, tile, patch, end_patch, lambda n: points + n * patch_pitch(kernel.k))
            for microkernel in microkernels:
                c = sums_of(row, patch)
                b.call(microkernel, table, channels, filters, row, c, prefetch_address.value, prefetch_stride)
                prefetch_address.value += channels * prefetches * prefetch_stride

    _, matrix, _ = transforms()
    scales = [next(filter(None, coefficients)) for coefficients in matrix]
    mask = b.first_lanes(kernel.columns - panel * b.lanes) if kernel.columns % b.lanes else None
    with b.loop(end_row, start=first_row) as row, b.loop(end_patch, start=first_patch) as patch:
        out = frame.buffers[0] + ((patch * INPUT_PATCH + row) * (INPUT_PATCH * kernel.columns) + panel * b.lanes)
        row_scale = b.constant_array("scales", scales, F32)[row]
        for point, scale in enumerate(scales):
            out.store(point * kernel.columns, sums_of(row, patch).load(point * b.lanes) * (row_scale * scale), mask)
    work = kernel.patches * INPUT_PATCH**2 * kernel.k * kernel.columns
    return CpuWorkload(tasks=patch_blocks.parts * panels * row_blocks.parts, work=work)
