"""Finds and copies the windows of an integer convolution's pixels. Padding counts as the input's zero point."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tensorglass.backends.cpu.builder import Integer, Pointer, Value
from tensorglass.backends.cpu.builder.bytes import copy_bytes, fill_bytes
from tensorglass.backends.cpu.kernels.epilogue import IndexRange
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.ir.sizes import Axis, Size, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import ConvolutionKernel, IntegerConvolutionKernel

# A window of up to this many bytes, as a first layer's is, takes less time to copy than to check tap by tap.
MAX_SMALL_WINDOW = 256

Positions = dict[Axis, Integer]


@contextmanager
def each_run(frame: KernelFrame, span: IndexRange, grid: tuple[Size, ...]) -> Iterator[tuple[IndexRange, list[Value]]]:
    """Emit the `with` body for each run of flat indices in `span` that lies along the last axis of `grid`.

    The body gets the run and the coordinates of its start. Dividing to find those would cost too much for each index.
    """
    b = frame.b
    first, end = span
    next_index = b.variable(first)
    with b.forever() as break_if:
        start = next_index.value
        break_if(start >= end)
        coordinates = frame.unravel(start, *grid)
        stop = b.minimum(start - coordinates[-1] + frame.size(grid[-1]), end)
        yield (start, stop), coordinates
        next_index.value = stop


@contextmanager
def each_pixel(
    frame: KernelFrame, kernel: ConvolutionKernel, group: Integer, rows: IndexRange
) -> Iterator[tuple[Value, Positions]]:
    """Emit the `with` body for each output pixel in `rows`, and give it the number and the positions of the pixel."""
    grid = tuple(axis.extent for axis in kernel.pixels)
    with each_run(frame, rows, grid) as ((start, stop), (*outer, x)), frame.b.loop(stop, start) as row:
        yield row, _positions(kernel, group, [*outer, row + (x - start)])


def pixel_positions(frame: KernelFrame, kernel: ConvolutionKernel, group: Integer, row: Value) -> Positions:
    """Give the position along every axis but the taps of the first channel of output pixel number `row`."""
    return _positions(kernel, group, frame.unravel(row, *(axis.extent for axis in kernel.pixels)))


def _positions(kernel: ConvolutionKernel, group: Integer, coordinates: list[Value]) -> Positions:
    return {kernel.batch: group, kernel.k: 0, **dict(zip(kernel.pixels, coordinates, strict=True))}


@contextmanager
def each_tap(frame: KernelFrame, taps: tuple[Axis, ...]) -> Iterator[tuple[Value, Positions]]:
    """Emit the `with` body in loops over `taps`, and give it the tap's row-major number and its position."""
    number = frame.b.constant(0)
    positions: Positions = {}
    with ExitStack() as loops:
        for tap in taps:
            positions[tap] = loops.enter_context(frame.b.loop(frame.size(tap.extent)))
            number = number * frame.size(tap.extent) + positions[tap]
        yield number, positions


def is_inside(frame: KernelFrame, kernel: ConvolutionKernel, positions: Positions) -> Value:
    """Emit the condition that a tap lands on the input, and not on its padding."""
    inside = frame.b.constant(True, DType.BOOL)
    for guard in kernel.guards:
        inside &= frame.b.binary(">=", frame.size(guard, positions), 0)
    return inside


def is_window_inside(frame: KernelFrame, kernel: ConvolutionKernel, pixel: Positions) -> Value:
    """Emit the condition that no tap of a pixel's window lands on padding."""
    first: Positions = dict.fromkeys(kernel.taps, 0)
    last = {tap: frame.size(tap.extent - 1) for tap in kernel.taps}
    return is_inside(frame, kernel, pixel | first) & is_inside(frame, kernel, pixel | last)


def padding_pixel(frame: KernelFrame, kernel: IntegerConvolutionKernel, channels: Size) -> Pointer:
    """Fill a pixel of scratch space with the zero point, for a table of addresses to give as the padding."""
    padding = frame.book("padding", channels, DType.U8)
    fill_bytes(frame.b, padding, frame.at(kernel.zero, {})[0], frame.size(channels))
    return padding


def copy_window(frame: KernelFrame, kernel: ConvolutionKernel, to: Pointer, pixel: Positions, zero: Value) -> None:
    """Copy one pixel's window. A line of taps that lie side by side and clear of the padding is one copy."""
    b = frame.b
    if not kernel.taps or stride_along(kernel.a.offset, kernel.taps[-1]) != kernel.k.extent:
        _copy_taps(frame, kernel, to, pixel, kernel.taps, zero)
        return
    lines = kernel.taps[0].extent
    line_size = kernel.taps[-1].extent * kernel.k.extent
    if len(kernel.taps) != 2 or not isinstance(lines, int) or lines * typical(line_size) > MAX_SMALL_WINDOW:
        _copy_lines(frame, kernel, to, pixel, zero)
        return
    with b.if_else(is_window_inside(frame, kernel, pixel)) as (inside, at_edge):
        with inside:
            for line in range(lines):
                source = frame.at(kernel.a, pixel | dict(zip(kernel.taps, (line, 0), strict=True)))
                copy_bytes(b, to + frame.size(line * line_size), source, frame.size(line_size))
        with at_edge:
            _copy_lines(frame, kernel, to, pixel, zero)


def _copy_lines(frame: KernelFrame, kernel: ConvolutionKernel, to: Pointer, pixel: Positions, zero: Value) -> None:
    b = frame.b
    last = kernel.taps[-1]
    line_size = frame.size(last.extent * kernel.k.extent)
    with each_tap(frame, kernel.taps[:-1]) as (number, tap):
        line = to + number * line_size
        first, final = (pixel | tap | {last: at} for at in (0, frame.size(last.extent - 1)))
        with b.if_else(is_inside(frame, kernel, first) & is_inside(frame, kernel, final)) as (whole, cut):
            with whole:
                copy_bytes(b, line, frame.at(kernel.a, first), line_size)
            with cut:
                _copy_taps(frame, kernel, line, pixel | tap, (last,), zero)


def _copy_taps(
    frame: KernelFrame, kernel: ConvolutionKernel, to: Pointer, start: Positions, taps: tuple[Axis, ...], zero: Value
) -> None:
    b = frame.b
    channels = frame.size(kernel.k.extent)
    with each_tap(frame, taps) as (number, tap), b.if_else(is_inside(frame, kernel, start | tap)) as (inside, outside):
        with inside:
            copy_bytes(b, to + number * channels, frame.at(kernel.a, start | tap), channels)
        with outside:
            fill_bytes(b, to + number * channels, zero, channels)
