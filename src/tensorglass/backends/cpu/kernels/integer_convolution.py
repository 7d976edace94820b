"""Matmul and convolution of 8-bit integers, with a fused epilogue that usually requantizes the int32 sums.

A task takes a block of output pixels and a group of panels:

    copy the window of each pixel into a row (im2col), with the zero point as padding, unless the input is such rows
    choose the fastest microkernel that suits those rows, and copy them into the form that it takes
    for each panel:
        multiply all the rows by it, over the whole of K
        apply the epilogue

The rows are bytes, so even a long K leaves them in the L2 cache, and K needs no blocking.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from tensorglass.backends.cpu.builder import Integer, Pointer, StackSlot, Value
from tensorglass.backends.cpu.builder.bytes import copy_bytes, fill_bytes
from tensorglass.backends.cpu.kernels.epilogue import IndexRange, emit_tile_epilogue, prefetch_for_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.integer_microkernels import (
    IntegerDepthwiseMicrokernel,
    IntegerMicrokernel,
    Multiplier,
    activation_type,
    multipliers_of,
    tile_for,
)
from tensorglass.backends.cpu.kernels.matmul import MIN_TASKS
from tensorglass.backends.cpu.kernels.outliers import (
    ELEMENTS_PER_OUTLIER,
    OUTLIER_WORDS,
    AddOutliers,
    ClipActivations,
    CopyActivations,
    SumPanel,
)
from tensorglass.ir.quantization import K_STEP, PANEL_BOUNDS
from tensorglass.ir.sizes import Axis, Size, ceil_divide, maximum, minimum, product, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import (
    ConvolutionKernel,
    IntegerConvolutionKernel,
    IntegerDepthwiseKernel,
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
# Requantizing is a long chain of dependent steps, so the epilogue takes this many registers through each step
# together. Their bytes then also fill one register.
EPILOGUE_VECTORS = 4
# Outputs in a depthwise task: some microseconds of work, and few enough that a 7 by 7 image still makes several tasks.
DEPTHWISE_TASK_ELEMENTS = 16384

Positions = dict[Axis, Integer]


def emit_integer_convolution(frame: KernelFrame, kernel: IntegerConvolutionKernel) -> CpuWorkload:
    return _IntegerGemm(frame, kernel).emit()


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
        self.max_rows = max(fitting_rows // tile_rows, 2) * tile_rows
        self.scratch_rows = minimum(self.max_rows, rows)
        self.row_blocks = ceil_divide(rows, self.max_rows)
        self.panels = ceil_divide(kernel.column.extent, self.width)
        wanted_groups = ceil_divide(MIN_TASKS, maximum(kernel.batch.extent * self.row_blocks, 1))
        self.panel_groups = maximum(minimum(wanted_groups, kernel.column.extent // MIN_GROUP_COLUMNS), 1)

        self.batch, row_block, group = frame.unravel_task(kernel.batch.extent, self.row_blocks, self.panel_groups)
        first_tile, end_tile = self._even_share(row_block, self.row_blocks, ceil_divide(rows, tile_rows))
        self.first_row = first_tile * tile_rows
        self.end_row = self.b.minimum(end_tile * tile_rows, frame.size(rows))
        spans = self._even_share(group, self.panel_groups, ceil_divide(kernel.column.extent, self.span))
        self.first_panel, self.end_panel = (span * (self.span // self.width) for span in spans)

    def _even_share(self, part: Value, parts: Size, total: Size) -> tuple[Value, Value]:
        """Compute the start and the end of one of `parts` nearly equal parts of `0..total`."""
        count = self.frame.size(total)
        divisor = self.frame.size(parts)
        return part * count // divisor, (part + 1) * count // divisor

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
            _emit_wide_epilogue(self.frame, kernel, self.batch, block, panel * self.width, accumulators, self.span)

        tasks = kernel.batch.extent * self.row_blocks * self.panel_groups
        work = kernel.batch.extent * maximum(kernel.row.extent, 4) * kernel.column.extent * self.k // 2
        return CpuWorkload(tasks, work)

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
            first_pixel = _pixel_positions(frame, kernel, self.batch, self.first_row)
            return frame.at(kernel.a, first_pixel | dict.fromkeys(kernel.taps, 0))
        k = frame.size(self.k)
        zero = frame.at(kernel.zero, {})[0]
        windows = frame.book("windows", self.scratch_rows * self.k, U8)
        with b.loop(self.end_row, start=self.first_row) as row:
            to = windows + (row - self.first_row) * k
            if self.k != self.window_size:
                with b.when(b.binary(">", k, 0)):
                    fill_bytes(b, to + (k - K_STEP), zero, K_STEP)
            self._copy_window(to, _pixel_positions(frame, kernel, self.batch, row), zero)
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

    def _copy_window(self, to: Pointer, pixel: Positions, zero: Value) -> None:
        """Copy one pixel's window. A line of taps that lie side by side and clear of the padding is one copy."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        channels = frame.size(kernel.k.extent)

        def copy_taps(start: Pointer, positions: Positions, taps: tuple[Axis, ...]) -> None:
            with _each_tap(frame, taps) as (number, tap):
                is_inside = _is_inside(frame, kernel, positions | tap)
                with b.if_else(is_inside) as (inside, outside):
                    with inside:
                        copy_bytes(b, start + number * channels, frame.at(kernel.a, positions | tap), channels)
                    with outside:
                        fill_bytes(b, start + number * channels, zero, channels)

        if not kernel.taps or stride_along(kernel.a.offset, kernel.taps[-1]) != kernel.k.extent:
            copy_taps(to, pixel, kernel.taps)
            return
        last = kernel.taps[-1]
        line_size = frame.size(last.extent * kernel.k.extent)
        with _each_tap(frame, kernel.taps[:-1]) as (number, tap):
            line = to + number * line_size
            first, final = (pixel | tap | {last: at} for at in (0, frame.size(last.extent - 1)))
            with b.if_else(_is_inside(frame, kernel, first) & _is_inside(frame, kernel, final)) as (whole, cut):
                with whole:
                    copy_bytes(b, line, frame.at(kernel.a, first), line_size)
                with cut:
                    copy_taps(line, pixel | tap, (last,))


def _span_width(frame: KernelFrame, kernel: ConvolutionKernel, panel_width: int) -> int:
    """Choose how many columns the epilogue takes at a time: one panel, or several that make up a wide vector."""
    wide = EPILOGUE_VECTORS * frame.b.lanes
    return wide if wide % panel_width == 0 and kernel.column.extent % wide == 0 else panel_width


def _emit_wide_epilogue(
    frame: KernelFrame,
    kernel: ConvolutionKernel,
    group: Integer,
    rows: IndexRange,
    column: Value,
    sums: Pointer,
    width: int,
) -> None:
    """Apply the epilogue to a block of `width` columns, with several registers to a vector where they divide it."""
    b = frame.b
    is_whole = kernel.column.extent % width == 0
    with b.vectors_of(math.gcd(width, EPILOGUE_VECTORS * b.lanes) if is_whole else b.lanes):
        emit_tile_epilogue(frame, kernel, group, rows, column, sums, width)


def _pixel_positions(frame: KernelFrame, kernel: ConvolutionKernel, group: Integer, row: Value) -> Positions:
    """Give the position along every axis but the taps of the first channel of output pixel number `row`."""
    coordinates = frame.unravel(row, *(axis.extent for axis in kernel.pixels))
    return {kernel.batch: group, kernel.k: 0, **dict(zip(kernel.pixels, coordinates, strict=True))}


@contextmanager
def _each_tap(frame: KernelFrame, taps: tuple[Axis, ...]) -> Iterator[tuple[Value, Positions]]:
    """Emit the `with` body in loops over `taps`, and give it the tap's row-major number and its position."""
    number = frame.b.constant(0)
    positions: Positions = {}
    with ExitStack() as loops:
        for tap in taps:
            positions[tap] = loops.enter_context(frame.b.loop(frame.size(tap.extent)))
            number = number * frame.size(tap.extent) + positions[tap]
        yield number, positions


def _is_inside(frame: KernelFrame, kernel: ConvolutionKernel, positions: Positions) -> Value:
    """Emit the condition that a tap lands on the input, and not on its padding."""
    inside = frame.b.constant(True, DType.BOOL)
    for guard in kernel.guards:
        inside &= frame.b.binary(">=", frame.size(guard, positions), 0)
    return inside


def emit_integer_depthwise(frame: KernelFrame, kernel: IntegerDepthwiseKernel) -> CpuWorkload:
    """Emit a depthwise convolution of 8-bit integers. A task takes all the channels of a few pixels."""
    b = frame.b
    assert kernel.panel_width
    channels = kernel.column.extent
    taps = product(tap.extent for tap in kernel.taps)
    tile = b.target.isa.tile_of_width(kernel.panel_width)
    tile = replace(tile, rows=tile.rows - 2)  # This leaves registers for the widened inputs.
    block_rows = min(max(DEPTHWISE_TASK_ELEMENTS // typical(channels), 16), MAX_BLOCK_ROWS) // tile.rows * tile.rows
    first_row, end_row = frame.block_range(frame.task, block_rows, kernel.row.extent)
    zero = frame.at(kernel.zero, {})[0]

    padding = frame.book("padding", channels, U8)
    fill_bytes(b, padding, zero, frame.size(channels))
    table = frame.book("addresses", block_rows * taps, I64)
    with b.loop(block_rows) as row:
        pixel = _pixel_positions(frame, kernel, 0, b.minimum(first_row + row, end_row - 1))
        with _each_tap(frame, kernel.taps) as (number, tap):
            address = frame.at(kernel.a, pixel | tap).address
            table[row * frame.size(taps) + number] = b.where(
                _is_inside(frame, kernel, pixel | tap), address, padding.address
            )

    weights = frame.book("weights", taps * tile.width, I32)
    accumulators = frame.book("sums", block_rows * tile.width, I32)
    types = (zero.dtype, frame.buffers[kernel.b.buffer].dtype)
    microkernel = IntegerDepthwiseMicrokernel(tile, masked=channels % tile.width != 0, types=types)
    with b.loop(frame.size(channels), step=tile.width) as column:
        window = (table, end_row - first_row, frame.size(taps), column, frame.size(channels) - column)
        panel = (frame.at(kernel.b, {}) + column * frame.size(taps), frame.at(kernel.per_column, {}) + column)
        b.call(microkernel, *window, *panel, b.convert(zero, I64), weights, accumulators)
        _emit_wide_epilogue(frame, kernel, 0, (first_row, end_row), column, accumulators, tile.width)
    return CpuWorkload(tasks=ceil_divide(kernel.row.extent, block_rows), work=kernel.row.extent * channels * taps * 4)


def emit_panel_sums(frame: KernelFrame, kernel: PanelSumsKernel) -> CpuWorkload:
    """Emit the kernel of `PanelSums`. A task takes one panel, with one column in each lane."""
    b = frame.b
    panels, words, width = kernel.shape
    weights = frame.buffers[1] + frame.task * frame.size(words * width * 4)
    sums = frame.buffers[0] + frame.task * frame.size(width + PANEL_BOUNDS)
    b.call(SumPanel(typical(width), weights.dtype), weights, frame.size(words), sums)
    return CpuWorkload(tasks=panels, work=panels * words * width * 16)
