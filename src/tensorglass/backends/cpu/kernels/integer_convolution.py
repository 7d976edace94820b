"""Matmul and convolution of 8-bit integers, with a fused epilogue that usually requantizes the int32 sums.

A task takes a block of output pixels and a group of panels:

    copy the window of each pixel into a row (im2col), with the zero point as padding, unless the input is such rows
    choose the fastest microkernel that suits those rows, and copy them into the form that it takes
    for each panel:
        multiply all the rows by it, over the whole of K
        apply the epilogue

The rows are bytes, so even a long K leaves them in the L2 cache, and K needs no blocking. A 3 by 3
convolution that is faster by Winograd's method goes to `integer_winograd.py`.
"""

from typing import NamedTuple

from tensorglass.backends.cpu.builder import Pointer, StackSlot, Value
from tensorglass.backends.cpu.builder.bytes import fill_bytes
from tensorglass.backends.cpu.kernels.epilogue import prefetch_for_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import fewest_parts, split
from tensorglass.backends.cpu.kernels.integer_epilogue import (
    EPILOGUE_VECTORS,
    emit_wide_epilogue,
)
from tensorglass.backends.cpu.kernels.integer_microkernels import (
    IntegerMicrokernel,
    Multiplier,
    activation_type,
    multipliers_of,
    tile_for,
)
from tensorglass.backends.cpu.kernels.integer_windows import (
    copy_window,
    each_pixel,
    pixel_positions,
)
from tensorglass.backends.cpu.kernels.integer_winograd import IntegerWinograd, suits_winograd
from tensorglass.backends.cpu.kernels.outliers import (
    ELEMENTS_PER_OUTLIER,
    OUTLIER_WORDS,
    AddOutliers,
    ClipActivations,
    CopyActivations,
    SumPanel,
)
from tensorglass.ir.quantization import K_STEP, PANEL_BOUNDS
from tensorglass.ir.sizes import ceil_divide, maximum, minimum, product, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import (
    ConvolutionKernel,
    IntegerConvolutionKernel,
    PanelSumsKernel,
)

U8 = DType.U8
I32 = DType.I32
I64 = DType.I64
# The most rows in a task. Their accumulators for one panel stay in the L1 cache, and they hide the loading of B.
MAX_BLOCK_ROWS = 96
# The most bytes in a task's rows: half of a small L2 cache.
MAX_BLOCK_BYTES = 256 << 10
# The fewest columns in a task, if there are that many. Copying its rows then takes under 3% of its time.
MIN_GROUP_COLUMNS = 128


def emit_integer_convolution(frame: KernelFrame, kernel: IntegerConvolutionKernel) -> CpuWorkload:
    emitter = IntegerWinograd if suits_winograd(frame.b, kernel) else _IntegerGemm
    return emitter(frame, kernel).emit()


class _Operand(NamedTuple):
    """A task's activations, in the form for multiplier number `choice`, with their zero point and their outliers."""

    rows: Pointer
    choice: StackSlot
    zero: StackSlot
    outliers: Pointer
    outlier_count: StackSlot


class _IntegerGemm:
    """The emitter of one task of an integer matmul or convolution."""

    def __init__(self, frame: KernelFrame, kernel: IntegerConvolutionKernel) -> None:
        """Cut the result into tasks, and emit the code that finds this task's rows and panels."""
        assert kernel.panel_width
        self.frame = frame
        self.b = frame.b
        self.kernel = kernel
        self.width = kernel.panel_width
        self.span = _span_width(frame, kernel, self.width)
        self.b_type = frame.buffers[kernel.b.buffer].dtype
        self.multipliers = multipliers_of(self.b)
        self.window_size = product(tap.extent for tap in kernel.taps) * kernel.k.extent
        self.k = ceil_divide(self.window_size, K_STEP) * K_STEP

        rows = kernel.row.extent
        tile_rows = tile_for(self.b.target.isa, self.width, self.multipliers[0]).rows
        fitting_rows = min(MAX_BLOCK_ROWS, MAX_BLOCK_BYTES // max(typical(self.k), 1))
        max_rows = max(fitting_rows // tile_rows, 2) * tile_rows
        self.scratch_rows = minimum(max_rows, rows)
        self.panels = ceil_divide(kernel.column.extent, self.width)
        batch = kernel.batch.extent
        panel_groups = split(
            self.panels,
            smallest=ceil_divide(MIN_GROUP_COLUMNS, self.width),
            multiple=self.span // self.width,
            other_tasks=batch * fewest_parts(rows, max_rows),
        )
        row_blocks = split(
            rows,
            largest=max_rows,
            smallest=max_rows // 2,
            multiple=tile_rows,
            other_tasks=batch * panel_groups.parts,
            repeats_work=True,
        )
        self.grid = (batch, row_blocks.parts, panel_groups.parts)
        self.batch, row_block, group = frame.unravel_task(*self.grid)
        self.first_row, self.end_row = row_blocks.range(frame, row_block)
        self.first_panel, self.end_panel = panel_groups.range(frame, group)

    def emit(self) -> CpuWorkload:
        b = self.b
        kernel = self.kernel
        accumulators = self.frame.book("sums", self.scratch_rows * self.span, I32)
        operand = self._prepare(self._windows())
        block = (self.first_row, self.end_row)
        panels_per_span = self.span // self.width
        with b.loop(self.end_panel, self.first_panel, panels_per_span) as panel:
            prefetch_for_epilogue(self.frame, kernel, self.batch, block, panel * self.width, self.span)
            with b.loop(panels_per_span) as n:
                self._multiply(operand, panel + n, accumulators + n * self.width)
            emit_wide_epilogue(self.frame, kernel, self.batch, block, panel * self.width, accumulators, self.span)

        work = kernel.batch.extent * maximum(kernel.row.extent, 4) * kernel.column.extent * self.k // 2
        return CpuWorkload(product(self.grid), work)

    def _panel_sums(self, panel: Value) -> Pointer:
        number = self.batch * self.frame.size(self.panels) + panel
        return self.frame.at(self.kernel.per_column, {}) + number * (self.width + PANEL_BOUNDS)

    def _multiply(self, a: _Operand, panel: Value, c: Pointer) -> None:
        """Multiply all the task's rows by one panel, into `c`."""
        b = self.b
        k = self.frame.size(self.k)
        weights = (
            self.frame.at(self.kernel.b, {}) + (self.batch * self.frame.size(self.panels) + panel) * self.width * k
        )
        next_panel = weights + k * self.width
        arguments = (a.rows, self.end_row - self.first_row, k, weights, self._panel_sums(panel), a.zero.value, c)
        for choice, multiplier in enumerate(self.multipliers):
            microkernel = IntegerMicrokernel(
                tile_for(b.target.isa, self.width, multiplier), multiplier, self.b_type, self.span
            )
            with b.when(b.equal(a.choice.value, choice)):
                b.call(microkernel, *arguments, next_panel)
        if len(self.multipliers) > 1:
            b.call(AddOutliers(self.width, self.b_type, self.span), a.outliers, a.outlier_count.value, weights, c)

    def _prepare(self, source: Pointer) -> _Operand:
        """Copy the rows at `source` into the form of the first multiplier for which they have few enough outliers."""
        b = self.b
        frame = self.frame
        k = frame.size(self.k)
        count = (self.end_row - self.first_row) * k
        zero = frame.at(self.kernel.zero, {})[0]
        flips_sign = zero.dtype is not activation_type(b)
        zero = b.convert(b.convert(zero ^ 0x80 if flips_sign else zero, activation_type(b)), I64)
        clipping = self.multipliers[:-1]
        widens = self.multipliers[-1] is Multiplier.HALF_PAIRS
        if not widens and not flips_sign:
            return _Operand(source, b.variable(0), b.variable(zero), source, b.variable(0))

        rows = frame.book("rows", (self.scratch_rows * self.k + 4 * b.lanes) * (2 if widens else 1), U8)
        outlier_words = (self.scratch_rows * self.k // ELEMENTS_PER_OUTLIER + 1) * OUTLIER_WORDS
        outliers = frame.book("outliers", outlier_words, I32) if clipping else rows
        a = _Operand(rows, b.variable(0), b.variable(zero), outliers, b.variable(0))
        for choice, multiplier in enumerate(clipping):
            with b.when(b.equal(a.choice.value, choice)):
                span = self._safe_span(choice)
                low = b.minimum(b.maximum(zero - span // 2, 0), 255 - span)
                clip = ClipActivations(is_summed=multiplier is Multiplier.BYTE_SUMS, flips_sign=flips_sign)
                found = b.call(clip, rows, source, count, k, low, span, outliers)
                a.choice.value = b.where(found < 0, choice + 1, choice)
                a.zero.value = b.where(found < 0, zero, zero - low)
                a.outlier_count.value = b.maximum(found, 0)
        with b.when(b.equal(a.choice.value, len(clipping))):
            b.call(CopyActivations(flips_sign, widens), rows, source, count)
        return a

    def _safe_span(self, bound: int) -> Value:
        """Compute the largest activation for which no 16-bit sum overflows, by that one of the panels' bounds."""
        b = self.b
        largest = b.variable(1)
        with b.loop(self.end_panel, start=self.first_panel) as panel:
            largest.value = b.maximum(largest.value, b.convert(self._panel_sums(panel)[self.width + bound], I64))
        return b.minimum(b.constant(DType.I16.limits[1]) // largest.value, 255)

    def _windows(self) -> Pointer:
        """Return the windows of the task's pixels as dense rows, which are copied unless the input is that already."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        if self._has_dense_rows():
            first_pixel = pixel_positions(frame, kernel, self.batch, self.first_row)
            return frame.at(kernel.a, first_pixel | dict.fromkeys(kernel.taps, 0))
        k = frame.size(self.k)
        zero = frame.at(kernel.zero, {})[0]
        windows = frame.book("windows", self.scratch_rows * self.k, U8)
        with each_pixel(frame, kernel, self.batch, (self.first_row, self.end_row)) as (row, pixel):
            to = windows + (row - self.first_row) * k
            if self.k != self.window_size:
                with b.when(b.binary(">", k, 0)):
                    fill_bytes(b, to + (k - K_STEP), zero, K_STEP)
            copy_window(frame, kernel, to, pixel, zero)
        return windows

    def _has_dense_rows(self) -> bool:
        """Tell whether each window is one unpadded pixel of whole steps of K, which follows the one before it."""
        kernel = self.kernel
        if kernel.guards or self.k != kernel.k.extent or any(tap.extent != 1 for tap in kernel.taps):
            return False
        stride = self.k
        for axis in reversed(kernel.pixels):
            if axis.extent != 1 and stride_along(kernel.a.offset, axis) != stride:
                return False
            stride *= axis.extent
        return True


def _span_width(frame: KernelFrame, kernel: ConvolutionKernel, panel_width: int) -> int:
    """Choose how many columns the epilogue takes at a time: one panel, or several that make up a wide vector."""
    wide = EPILOGUE_VECTORS * frame.b.lanes
    return wide if wide % panel_width == 0 and kernel.column.extent % wide == 0 else panel_width


def emit_panel_sums(frame: KernelFrame, kernel: PanelSumsKernel) -> CpuWorkload:
    """Emit the kernel of `PanelSums`. A task takes one panel, with one column in each lane."""
    b = frame.b
    panels, words, width = kernel.shape
    weights = frame.buffers[1] + frame.task * frame.size(words * width * 4)
    sums = frame.buffers[0] + frame.task * frame.size(width + PANEL_BOUNDS)
    b.call(SumPanel(typical(width), weights.dtype), weights, frame.size(words), sums)
    return CpuWorkload(tasks=panels, work=panels * words * width * 16)
