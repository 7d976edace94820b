"""The input and output transforms of Winograd's 2-D convolution, and the kernels that do only one of those.

They work on patches, which the literature calls tiles. Each 2-D transform is two 1-D passes, down the patch's columns
and then along its rows, vectorized over the channels. The output transform ends with the fused epilogue.
"""

from collections.abc import Callable, Sequence

from tensorglass.backends.cpu.builder import Builder, Integer, Pointer, Value
from tensorglass.backends.cpu.kernels.epilogue import IndexRange, emit_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.ir.indexing import Shape
from tensorglass.ir.sizes import Axis, Size, ceil_divide, product, typical
from tensorglass.ir.types import DType
from tensorglass.ir.winograd import (
    INPUT_PATCH,
    SPARE_ELEMENTS,
    Matrix,
    PatchAlgorithm,
    patch_algorithm,
    patch_pitch,
)
from tensorglass.schedule.kernels import Access, WinogradInputKernel, WinogradOutputKernel

# The most channels in a task, over all its patches: some microseconds of work.
TASK_CHANNELS = 256


def emit_transform(
    b: Builder,
    matrix: Matrix,
    sources: Sequence[Pointer],
    results: Sequence[Pointer],
    channels: int,
    part: IndexRange | None = None,
) -> None:
    """Emit a 1-D transform of pixels: `results = matrix @ sources`, for all the channels or for a `part` of them."""
    first, end = part or (0, channels)
    for at, mask in b.vectors(end, first, has_tail=channels % b.lanes != 0):
        values = [source.load(at, mask) for source in sources]
        for coefficients, result in zip(matrix, results, strict=True):
            result.store(at, _linear_combination(b, coefficients, values), mask)


def _linear_combination(b: Builder, coefficients: Sequence[float], values: Sequence[Value]) -> Value:
    """Emit the sum of `values` times constant `coefficients`, with no multiplication by 0 or 1."""
    terms = [(factor, x) for factor, x in zip(coefficients, values, strict=True) if factor != 0]
    terms.sort(key=lambda term: term[0] != 1)  # A factor of 1 goes first, to start the sum for free.
    factor, x = terms[0]
    total = x if factor == 1 else x * factor
    for factor, x in terms[1:]:
        if factor == 1:
            total += x
        elif factor == -1:
            total -= x
        else:
            total = b.fma(x, factor, total)
    return total


def zero_pixel(frame: KernelFrame, channels: int) -> Pointer:
    """Book and fill the pixel of zeros that stands for the padding."""
    b = frame.b
    zeros = frame.book("zeros", ceil_divide(channels, b.lanes) * b.lanes)
    with b.loop(channels, step=b.lanes) as at:
        zeros.store(at, 0)
    return zeros


class InputTransform:
    """Emits the input transform of patches of the zero-padded images `x`, whose offset is written in `axes`."""

    def __init__(
        self, frame: KernelFrame, algorithm: PatchAlgorithm, x: Access, axes: Sequence[Axis], before: Sequence[Size]
    ) -> None:
        self.frame = frame
        self.algorithm = algorithm
        self.x = x
        self.axes = axes
        self.before = before
        self.channels = typical(axes[-1].extent)
        self.size = len(algorithm.input[0])
        with frame.scratch_namespace("input"):
            self.intermediate = frame.book("half", algorithm.points * self.size * self.channels)
        self.zeros = zero_pixel(frame, self.channels)

    def emit(self, patch: Sequence[Value], out: Pointer, point_stride: Integer, part: IndexRange | None = None) -> None:
        """Transform the patch at that place in the grid, for all its channels or for a `part` of them."""
        b = self.frame.b
        algorithm = self.algorithm
        points = algorithm.points
        image, *place = patch
        step = algorithm.outputs * algorithm.stride
        top, left = (n * step - self.frame.size(before) for n, before in zip(place, self.before, strict=True))
        with b.loop(self.size) as j:
            sources = [self._pixel(image, top + i, left + j) for i in range(self.size)]
            results = [self.intermediate + (j + i * self.size) * self.channels for i in range(points)]
            emit_transform(b, algorithm.input, sources, results, self.channels, part)
        with b.loop(points) as i:
            sources = [self.intermediate + (i * self.size + j) * self.channels for j in range(self.size)]
            results = [out + (i * points + j) * point_stride for j in range(points)]
            emit_transform(b, algorithm.input, sources, results, self.channels, part)

    def _pixel(self, image: Value, y: Value, x: Value) -> Pointer:
        frame = self.frame
        _, y_axis, x_axis, _ = self.axes
        inside = (y >= 0) & (y < frame.size(y_axis.extent)) & (x >= 0) & (x < frame.size(x_axis.extent))
        address = frame.at(self.x, dict(zip(self.axes, (image, y, x, 0), strict=True))).address
        return frame.b.pointer(frame.b.where(inside, address, self.zeros.address), DType.F32)


class OutputTransform:
    """Emits the output transform of patches of `channels`, to the pixels of `results`: (batch, height, width)."""

    def __init__(self, frame: KernelFrame, algorithm: PatchAlgorithm, results: Shape, channels: int) -> None:
        self.frame = frame
        self.algorithm = algorithm
        self.channels = channels
        self.height, self.width = map(frame.size, results[1:])
        with frame.scratch_namespace("output"):
            self.intermediate = frame.book("half", algorithm.outputs * algorithm.points * channels)
            # An epilogue loads whole vectors, even past the last channel.
            self.row = frame.book("sums", algorithm.outputs * channels + frame.b.lanes)

    def pixels(self, patch: Sequence[Value], i: Value) -> IndexRange:
        """Find row `i` of the patch at that place in the grid, among all the results' pixels."""
        size = self.algorithm.outputs
        image, patch_y, patch_x = patch
        first = (image * self.height + patch_y * size + i) * self.width + patch_x * size
        return first, first + self.frame.b.minimum(size, self.width - patch_x * size)

    def emit(
        self,
        patch: Sequence[Value],
        sums: Pointer,
        point_stride: int,
        finish: Callable[[IndexRange, Pointer], None],
        part: IndexRange | None = None,
    ) -> None:
        """Transform a patch's `sums`, and call `finish` with each row's pixels and their dense values."""
        b = self.frame.b
        algorithm = self.algorithm
        points = algorithm.points
        with b.loop(points) as j:
            sources = [sums + (j + i * points) * point_stride for i in range(points)]
            results = [self.intermediate + (j + i * points) * self.channels for i in range(algorithm.outputs)]
            emit_transform(b, algorithm.output, sources, results, self.channels, part)
        _, patch_y, _ = patch
        with b.loop(b.minimum(algorithm.outputs, self.height - patch_y * algorithm.outputs)) as i:
            sources = [self.intermediate + (i * points + j) * self.channels for j in range(points)]
            results = [self.row + j * self.channels for j in range(algorithm.outputs)]
            emit_transform(b, algorithm.output, sources, results, self.channels, part)
            finish(self.pixels(patch, i), self.row)


def _find_task(frame: KernelFrame, grid: Sequence[Size], channels: int) -> tuple[IndexRange, IndexRange, CpuWorkload]:
    """Cut a grid of patches into tasks. Return this task's patches, its channels, and the whole workload.

    The channels are cut only if there are more threads than patches.
    """
    patches = product(grid)
    blocks = split(patches, largest=max(TASK_CHANNELS // channels, 1))
    groups = split(channels, smallest=channels, multiple=frame.b.lanes, other_tasks=blocks.parts, repeats_work=True)
    block, group = frame.unravel_task(blocks.parts, groups.parts)
    workload = CpuWorkload(tasks=blocks.parts * groups.parts, work=patches * channels * INPUT_PATCH**3 * 2)
    return blocks.range(frame, block), groups.range(frame, group), workload


def emit_winograd_input(frame: KernelFrame, kernel: WinogradInputKernel) -> CpuWorkload:
    """Emit the input transform of each patch of the zero-padded image."""
    b = frame.b
    channels = typical(kernel.channel.extent)
    algorithm = patch_algorithm(kernel.stride)
    grid = algorithm.patches_of(kernel.results)
    transform = InputTransform(frame, algorithm, kernel.x, (*kernel.pixel, kernel.channel), kernel.before)
    patch_stride = patch_pitch(channels) if kernel.by_patch else channels
    point_stride = channels if kernel.by_patch else frame.size(product(grid) * channels)
    (first_patch, end_patch), part, workload = _find_task(frame, grid, channels)
    with b.loop(end_patch, start=first_patch) as patch:
        out = frame.buffers[0] + patch * patch_stride
        transform.emit(frame.unravel(patch, *grid), out, point_stride, part)
        if kernel.by_patch:
            with b.when(b.equal(part[0], 0)), b.loop(SPARE_ELEMENTS, step=b.lanes) as at:
                out.store(INPUT_PATCH**2 * channels + at, 0)
    return workload


def emit_winograd_output(frame: KernelFrame, kernel: WinogradOutputKernel) -> CpuWorkload:
    """Emit the output transform of each patch's matmul results to its pixels, followed by the epilogue."""
    channels = typical(kernel.column.extent)
    algorithm = patch_algorithm(kernel.stride)
    grid = algorithm.patches_of(kernel.results)
    transform = OutputTransform(frame, algorithm, kernel.results, channels)
    (first_patch, end_patch), part, workload = _find_task(frame, grid, channels)

    def finish(pixels: IndexRange, values: Pointer) -> None:
        emit_epilogue(frame, kernel, 0, pixels, part, values + part[0], channels)

    with frame.b.loop(end_patch, start=first_patch) as patch:
        sums = frame.at(kernel.a, {}) + patch * (algorithm.points**2 * channels)
        transform.emit(frame.unravel(patch, *grid), sums, channels, finish, part)
    return workload
