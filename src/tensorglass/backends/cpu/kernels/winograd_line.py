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

import functools

from tensorglass.backends.cpu.builder import Pointer, Value
from tensorglass.backends.cpu.kernels.epilogue import IndexRange, emit_tile_epilogue, prefetch_for_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import fewest_parts, split
from tensorglass.backends.cpu.kernels.winograd import emit_transform, zero_pixel
from tensorglass.backends.cpu.kernels.winograd_points import PointMatMuls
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

        dilation = typical(kernel.window.dilation) if self.chunks > 1 else 1
        self.matmuls = PointMatMuls(
            frame, kernel, self.tile, points=self.points, max_rows=BLOCK_ROWS, chunks=self.chunks, dilation=dilation
        )
        # For each row: where its first output is among the kernel's rows, and how many outputs it has.
        self.first_outputs = frame.book("first outputs", BLOCK_ROWS + self.halo, DType.I64)
        self.output_counts = frame.book("output counts", BLOCK_ROWS + self.halo, DType.I64)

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

        self.matmuls.set_rows(row_count)
        self._transform_inputs(first_row, row_count + self.halo)
        with b.loop(end_panel, start=first_panel) as panel:
            self.matmuls.multiply(row_count, panel, functools.partial(self._prefetch_outputs, panel * self.tile.width))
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

        with b.loop(row_count) as row:
            sequence, patch, phase = frame.unravel(first_row + row, *self.grid)
            start = phase + patch * OUTPUT_PATCH * dilation
            self.first_outputs[row] = sequence * count + start
            outputs_left = (b.maximum(count - start, 0) + dilation - 1) // dilation
            self.output_counts[row] = b.minimum(outputs_left, OUTPUT_PATCH)
            first_x = start - frame.size(kernel.window.before)
            sources = [pixel(sequence, first_x + n * dilation) for n in range(self.points)]
            results = [self.matmuls.input_row(row) + n * self.matmuls.input_stride for n in range(self.points)]
            emit_transform(b, self.input_transform, sources, results, self.channels)

    def _prefetch_outputs(self, column: Value, rows: IndexRange, n: Value) -> None:
        """Prefetch what the epilogue needs for output `n` of some rows. There are more points than outputs."""
        b = self.b
        first_row, end_row = rows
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
            sources = [self.matmuls.sum_row(row) + n * self.matmuls.sum_stride for n in range(self.points)]
            emit_transform(b, self.output_transform, sources, [patch + n * width for n in range(OUTPUT_PATCH)], width)
            first_output = self.first_outputs[row]
            with b.loop(self.output_counts[row]) as n:
                output = first_output + n * frame.size(self.kernel.window.dilation)
                emit_tile_epilogue(frame, self.kernel, 0, (output, output + 1), column, patch + n * width, width)
