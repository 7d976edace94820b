"""Winograd's F(4, r) convolution along one axis, as in speech models, with both transforms inside each task.

With a dilation of d, the outputs fall into d interleaved phases, each of which is an undilated convolution. The patches
are the rows of one matmul for each point. The phase varies fastest among them, so that memory is read in order. A task
takes a block of rows:

    transform each row's inputs, into scratch space that stays in L2
    for each of the task's panels:
        for each point, for each register tile of rows: call the GEMM microkernel
        for each row: transform the points back to four outputs, and apply the epilogue

Each further chunk of a long filter reads the row that is d rows further on. So a task also transforms a halo of rows
after its own, and each sequence ends in rows that have no outputs.
"""

from tensorglass.backends.cpu.builder import Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.backends.cpu.kernels.epilogue import emit_tile_epilogue, prefetch_for_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import fewest_parts, split
from tensorglass.backends.cpu.kernels.matmul import MicrokernelArguments
from tensorglass.backends.cpu.kernels.microkernels import UNROLL, GemmMicrokernel
from tensorglass.backends.cpu.kernels.winograd import emit_transform, zero_pixel
from tensorglass.ir.sizes import ceil_divide, maximum, product, typical
from tensorglass.ir.types import DType
from tensorglass.ir.winograd import OUTPUT_PATCH, filter_chunks, transforms
from tensorglass.schedule.kernels import WinogradLineKernel

# A multiple of every tile's rows, and enough to hide the loading of the weights. With 8 points and 256 channels, their
# transformed inputs take 400 KiB.
BLOCK_ROWS = 48
# Each task transforms its inputs anew, which costs about as much as 6 of its columns.
MIN_TASK_COLUMNS = 128


def emit_winograd_line(frame: KernelFrame, kernel: WinogradLineKernel) -> CpuWorkload:
    return _WinogradLineEmitter(frame, kernel).emit()


class _WinogradLineEmitter:
    """The emitter of a `WinogradLineKernel`."""

    def __init__(self, frame: KernelFrame, kernel: WinogradLineKernel) -> None:
        assert kernel.panel_width
        self.frame = frame
        self.b = frame.b
        self.kernel = kernel
        self.tile = self.b.target.isa.tile_of_width(kernel.panel_width)
        self.channels = typical(kernel.k.extent)
        self.chunks, chunk_size = filter_chunks(kernel.window)
        self.input_transform, _, self.output_transform = transforms(chunk_size)
        self.points = len(self.input_transform)
        patches = ceil_divide(kernel.window.count, OUTPUT_PATCH * kernel.window.dilation)
        self.grid = (kernel.pixel[0].extent, patches + self.chunks - 1, kernel.window.dilation)
        self.halo = (self.chunks - 1) * typical(kernel.window.dilation)
        self.rows = product(self.grid) - self.halo

        # A spare cache line keeps the points from falling into the same cache sets.
        spare = CACHE_LINE // DType.F32.size
        self.input_stride = (BLOCK_ROWS + self.halo) * self.channels + spare
        self.sum_stride = BLOCK_ROWS * self.tile.width + spare
        self.inputs = frame.book("points", self.points * self.input_stride)
        self.sums = frame.book("sums", self.points * self.sum_stride)
        # For each row: where its first output is among the kernel's rows, and how many outputs it has.
        self.first_outputs = frame.book("first outputs", BLOCK_ROWS + self.halo, DType.I64)
        self.output_counts = frame.book("output counts", BLOCK_ROWS + self.halo, DType.I64)
        # The address of each row's first point. Past the last row, that one's repeats.
        self.row_table = frame.book("addresses", BLOCK_ROWS + self.halo, DType.I64)

    def emit(self) -> CpuWorkload:
        b = self.b
        frame = self.frame
        columns = self.kernel.column.extent
        rows = maximum(self.rows, 0)
        panel_groups = split(
            ceil_divide(columns, self.tile.width),
            smallest=ceil_divide(MIN_TASK_COLUMNS, self.tile.width),
            other_tasks=fewest_parts(rows, BLOCK_ROWS),
        )
        row_blocks = split(
            rows,
            largest=BLOCK_ROWS,
            smallest=BLOCK_ROWS,
            multiple=self.tile.rows,
            other_tasks=panel_groups.parts,
            repeats_work=True,
        )
        row_block, panel_group = frame.unravel_task(row_blocks.parts, panel_groups.parts)
        first_row, end_row = row_blocks.range(frame, row_block)
        row_count = end_row - first_row
        first_panel, end_panel = panel_groups.range(frame, panel_group)

        self._transform_inputs(first_row, row_count + self.halo)
        with b.loop(end_panel, start=first_panel) as panel:
            self._multiply(row_count, panel)
            self._transform_outputs(row_count, panel * self.tile.width)
        work = rows * self.points * self.chunks * self.channels * columns
        return CpuWorkload(tasks=row_blocks.parts * panel_groups.parts, work=work)

    def _transform_inputs(self, first_row: Value, row_count: Value) -> None:
        """Transform the inputs of the task's rows, and note where each row's outputs go."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        sequence_axis, x_axis = kernel.pixel
        dilation = frame.size(kernel.window.dilation)
        count = frame.size(kernel.window.count)
        zeros = zero_pixel(frame, self.channels)

        def pixel(sequence: Value, x: Value) -> Pointer:
            inside = (x >= 0) & (x < frame.size(x_axis.extent))
            address = frame.at(kernel.a, {sequence_axis: sequence, x_axis: x, kernel.k: 0}).address
            return b.pointer(b.where(inside, address, zeros.address), DType.F32)

        with b.loop(BLOCK_ROWS + self.halo) as row:
            self.row_table[row] = (self.inputs + b.minimum(row, row_count - 1) * self.channels).address
        with b.loop(row_count) as row:
            sequence, patch, phase = frame.unravel(first_row + row, *self.grid)
            start = phase + patch * OUTPUT_PATCH * dilation
            self.first_outputs[row] = sequence * count + start
            outputs_left = (b.maximum(count - start, 0) + dilation - 1) // dilation
            self.output_counts[row] = b.minimum(outputs_left, OUTPUT_PATCH)
            first_x = start - frame.size(kernel.window.before)
            sources = [pixel(sequence, first_x + n * dilation) for n in range(self.points)]
            results = [self.inputs + row * self.channels + n * self.input_stride for n in range(self.points)]
            emit_transform(b, self.input_transform, sources, results, self.channels)

    def _multiply(self, row_count: Value, panel: Value) -> None:
        """Multiply the transformed inputs by one panel of the transformed weights, point by point."""
        b = self.b
        tile = self.tile
        k = self.chunks * self.channels
        block_bytes = k * tile.width * DType.F32.size
        row_tiles = (row_count + (tile.rows - 1)) // tile.rows
        # The weights are read front to back, so each row tile prefetches a slice of the next point's.
        slice_bytes = b.value(block_bytes) // row_tiles
        prefetch_stride = slice_bytes // max(k // UNROLL, 1)
        microkernel = GemmMicrokernel(tile, strided=False, prefetches=1, windowed=True)
        with b.loop(self.points) as point, b.loop(row_tiles) as row_tile:
            weights = self.frame.at(self.kernel.b, {}) + (panel * self.points + point) * (k * tile.width)
            row = row_tile * tile.rows
            sums = self.sums + point * self.sum_stride + row * tile.width
            prefetch_address = weights.address + block_bytes + row_tile * slice_bytes
            self._prefetch_outputs(row, b.minimum(row + tile.rows, row_count), point, panel * tile.width)
            arguments = MicrokernelArguments(sums, b.constant(0), prefetch_address, prefetch_stride)
            window = (self.chunks, self.frame.size(self.kernel.window.dilation), point * self.input_stride)
            b.call(microkernel, self.row_table + row, 1, weights, self.channels, *arguments, *window)

    def _prefetch_outputs(self, first_row: Value, end_row: Value, n: Value, column: Value) -> None:
        """Prefetch what the epilogue needs for output `n` of some rows. There are more points than outputs."""
        b = self.b
        with b.when(n < OUTPUT_PATCH), b.loop(end_row, start=first_row) as row:
            output = self.first_outputs[row] + n * self.frame.size(self.kernel.window.dilation)
            prefetch_for_epilogue(self.frame, self.kernel, 0, (output, output + 1), column, self.tile.width)

    def _transform_outputs(self, row_count: Value, column: Value) -> None:
        """Transform one panel's sums back to outputs, and apply the epilogue to each."""
        b = self.b
        frame = self.frame
        width = self.tile.width
        patch = frame.book("patch", OUTPUT_PATCH * width)
        with b.loop(row_count) as row:
            sources = [self.sums + row * width + n * self.sum_stride for n in range(self.points)]
            emit_transform(b, self.output_transform, sources, [patch + n * width for n in range(OUTPUT_PATCH)], width)
            first_output = self.first_outputs[row]
            with b.loop(self.output_counts[row]) as n:
                output = first_output + n * frame.size(self.kernel.window.dilation)
                emit_tile_epilogue(frame, self.kernel, 0, (output, output + 1), column, patch + n * width, width)
