"""Winograd's two transforms. Each goes down a patch's columns and then along its rows, a whole pixel at a time."""

from collections.abc import Sequence

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.kernels.epilogue import emit_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.ir.sizes import Size, ceil_divide, product, typical
from tensorglass.ir.types import DType
from tensorglass.ir.winograd import POINTS, RESULTS, Matrix, patches_of, transforms
from tensorglass.schedule.kernels import WinogradInputKernel, WinogradOutputKernel

# Channels in a task, over all its patches: some microseconds of work.
TASK_CHANNELS = 256


def _transform(
    b: Builder, matrix: Matrix, sources: Sequence[Pointer], results: Sequence[Pointer], channels: int
) -> None:
    with b.loop(channels, step=b.lanes) as at:
        values = [source.load(at) for source in sources]
        for row, result in zip(matrix, results, strict=True):
            (factor, first), *rest = sorted(
                ((c, x) for c, x in zip(row, values, strict=True) if c), key=lambda term: term[0] != 1
            )
            total = first if factor == 1 else first * factor
            for factor, x in rest:
                total = total + x if factor == 1 else total - x if factor == -1 else b.fma(x, factor, total)
            result.store(at, total)


def _patches(frame: KernelFrame, counts: Sequence[Size], channels: int) -> tuple[Value, Value, CpuWorkload]:
    """The first of this task's patches, and one past its last."""
    each, count = max(TASK_CHANNELS // channels, 1), product(counts)
    first = frame.task * each
    return (
        first,
        frame.b.minimum(first + each, frame.size(count)),
        CpuWorkload(ceil_divide(count, each), count * channels * POINTS**3 * 2),
    )


def emit_winograd_input(frame: KernelFrame, kernel: WinogradInputKernel) -> CpuWorkload:
    b, channels, (image, row, column) = frame.b, typical(kernel.channel.extent), kernel.pixel
    counts, matrix = patches_of(kernel.results), transforms()[0]
    half, zeros = frame.book("half", POINTS**2 * channels), frame.book("zeros", channels)
    with b.loop(channels, step=b.lanes) as at:
        zeros.store(at, 0)
    first, end, needs = _patches(frame, counts, channels)
    with b.loop(end, first) as patch:
        number, down, across = frame.split(patch, *counts)
        top, left = (n * RESULTS - frame.size(before) for n, before in zip((down, across), kernel.before, strict=True))

        def pixel(y: Value, x: Value) -> Pointer:
            inside = (y >= 0) & (y < frame.size(row.extent)) & (x >= 0) & (x < frame.size(column.extent))
            address = frame.at(kernel.x, {image: number, row: y, column: x, kernel.channel: 0}).address
            return b.pointer(b.where(inside, address, zeros.address), DType.F32)

        with b.loop(POINTS) as j:
            results = [half + (j + i * POINTS) * channels for i in range(POINTS)]
            _transform(b, matrix, [pixel(top + i, left + j) for i in range(POINTS)], results, channels)
        with b.loop(POINTS) as i:
            points = [i * POINTS + j for j in range(POINTS)]
            results = [frame.buffers[0] + (point * frame.size(product(counts)) + patch) * channels for point in points]
            _transform(b, matrix, [half + point * channels for point in points], results, channels)
    return needs


def emit_winograd_output(frame: KernelFrame, kernel: WinogradOutputKernel) -> CpuWorkload:
    b, channels, matrix = frame.b, typical(kernel.column.extent), transforms()[2]
    (height, width), counts = map(frame.size, kernel.results[1:]), patches_of(kernel.results)
    half, sums = frame.book("half", RESULTS * POINTS * channels), frame.book("sums", RESULTS * channels)
    first, end, needs = _patches(frame, counts, channels)
    with b.loop(end, first) as patch:
        number, down, across = frame.split(patch, *counts)
        products = frame.at(kernel.a, {}) + patch * (POINTS**2 * channels)
        with b.loop(POINTS) as j:
            places = [(j + i * POINTS) * channels for i in range(POINTS)]
            _transform(b, matrix, [products + at for at in places], [half + at for at in places[:RESULTS]], channels)
        with b.loop(b.minimum(RESULTS, height - down * RESULTS)) as i:
            sources = [half + (i * POINTS + j) * channels for j in range(POINTS)]
            _transform(b, matrix, sources, [sums + j * channels for j in range(RESULTS)], channels)
            start = (number * height + down * RESULTS + i) * width + across * RESULTS
            rows = start, start + b.minimum(RESULTS, width - across * RESULTS)
            emit_epilogue(frame, kernel, 0, rows, (b.constant(0), b.constant(channels)), sums, channels)
    return needs
