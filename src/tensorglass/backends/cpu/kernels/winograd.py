"""The input and output transforms of Winograd's F(4x4, 3x3) convolution. A batched matmul runs between the two.

A task takes a few patches, which the literature calls tiles. Each 2-D transform is two 1-D passes, down the patch's
columns and then along its rows, vectorized over the channels. The output transform ends with the fused epilogue.
"""

from collections.abc import Sequence

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.kernels.epilogue import IndexRange, emit_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.ir.sizes import Size, ceil_divide, product, typical
from tensorglass.ir.types import DType
from tensorglass.ir.winograd import (
    INPUT_PATCH,
    OUTPUT_PATCH,
    SPARE_ELEMENTS,
    Matrix,
    patch_pitch,
    patches_of,
    transforms,
)
from tensorglass.schedule.kernels import WinogradInputKernel, WinogradOutputKernel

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
    """Emit the input transform of each 6x6 patch of the zero-padded image."""
    b = frame.b
    channels = typical(kernel.channel.extent)
    image_axis, row_axis, column_axis = kernel.pixel
    pad_top, pad_left = kernel.before
    grid = patches_of(kernel.results)
    matrix, _, _ = transforms()
    intermediate = frame.book("half", INPUT_PATCH**2 * channels)
    zeros = zero_pixel(frame, channels)
    patch_stride = patch_pitch(channels) if kernel.by_patch else channels
    point_stride = channels if kernel.by_patch else frame.size(product(grid) * channels)

    def pixel(image: Value, y: Value, x: Value) -> Pointer:
        inside = (y >= 0) & (y < frame.size(row_axis.extent)) & (x >= 0) & (x < frame.size(column_axis.extent))
        address = frame.at(kernel.x, {image_axis: image, row_axis: y, column_axis: x, kernel.channel: 0}).address
        return b.pointer(b.where(inside, address, zeros.address), DType.F32)

    (first_patch, end_patch), part, workload = _find_task(frame, grid, channels)
    with b.loop(end_patch, start=first_patch) as patch:
        image, patch_y, patch_x = frame.unravel(patch, *grid)
        top = patch_y * OUTPUT_PATCH - frame.size(pad_top)
        left = patch_x * OUTPUT_PATCH - frame.size(pad_left)
        out = frame.buffers[0] + patch * patch_stride
        if kernel.by_patch:
            with b.when(b.equal(part[0], 0)), b.loop(SPARE_ELEMENTS, step=b.lanes) as at:
                out.store(INPUT_PATCH**2 * channels + at, 0)
        with b.loop(INPUT_PATCH) as j:
            results = [intermediate + (j + i * INPUT_PATCH) * channels for i in range(INPUT_PATCH)]
            sources = [pixel(image, top + i, left + j) for i in range(INPUT_PATCH)]
            emit_transform(b, matrix, sources, results, channels, part)
        with b.loop(INPUT_PATCH) as i:
            points = [i * INPUT_PATCH + j for j in range(INPUT_PATCH)]
            results = [out + point * point_stride for point in points]
            sources = [intermediate + point * channels for point in points]
            emit_transform(b, matrix, sources, results, channels, part)
    return workload


def emit_winograd_output(frame: KernelFrame, kernel: WinogradOutputKernel) -> CpuWorkload:
    """Emit the output transform of each patch's 6x6 matmul results to 4x4 pixels, followed by the epilogue."""
    b = frame.b
    channels = typical(kernel.column.extent)
    _, _, matrix = transforms()
    height, width = map(frame.size, kernel.results[1:])
    grid = patches_of(kernel.results)
    intermediate = frame.book("half", OUTPUT_PATCH * INPUT_PATCH * channels)
    output_row = frame.book("sums", OUTPUT_PATCH * channels + b.lanes)  # The epilogue loads whole vectors.
    (first_patch, end_patch), part, workload = _find_task(frame, grid, channels)
    with b.loop(end_patch, start=first_patch) as patch:
        image, patch_y, patch_x = frame.unravel(patch, *grid)
        matmul_results = frame.at(kernel.a, {}) + patch * (INPUT_PATCH**2 * channels)
        with b.loop(INPUT_PATCH) as j:
            offsets = [(j + i * INPUT_PATCH) * channels for i in range(INPUT_PATCH)]
            sources = [matmul_results + at for at in offsets]
            results = [intermediate + at for at in offsets[:OUTPUT_PATCH]]
            emit_transform(b, matrix, sources, results, channels, part)
        with b.loop(b.minimum(OUTPUT_PATCH, height - patch_y * OUTPUT_PATCH)) as i:
            sources = [intermediate + (i * INPUT_PATCH + j) * channels for j in range(INPUT_PATCH)]
            results = [output_row + j * channels for j in range(OUTPUT_PATCH)]
            emit_transform(b, matrix, sources, results, channels, part)
            first_pixel = (image * height + patch_y * OUTPUT_PATCH + i) * width + patch_x * OUTPUT_PATCH
            end_pixel = first_pixel + b.minimum(OUTPUT_PATCH, width - patch_x * OUTPUT_PATCH)
            emit_epilogue(frame, kernel, 0, (first_pixel, end_pixel), part, output_row + part[0], channels)
    return workload
