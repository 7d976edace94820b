"""Winograd's 3x3 convolution as one kernel, for layers whose transformed weights each task can afford to read.

The transformed patches never leave the cache, nor cross between cores. A task takes a block of patches:

    transform each patch's inputs, into scratch space that stays in L2
    for each of the task's panels:
        for each point, for each register tile of patches: call the GEMM microkernel
        for each patch: transform the points back to pixels, and apply the epilogue
"""

import functools
from dataclasses import replace

from tensorglass.backends.cpu.builder import Pointer, Value
from tensorglass.backends.cpu.isa import Tile
from tensorglass.backends.cpu.kernels.epilogue import IndexRange, emit_tile_epilogue, prefetch_for_epilogue
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import fewest_parts, split
from tensorglass.backends.cpu.kernels.winograd import InputTransform, OutputTransform
from tensorglass.backends.cpu.kernels.winograd_points import PointMatMuls
from tensorglass.ir.sizes import Size, ceil_divide, product, typical
from tensorglass.ir.winograd import patch_algorithm
from tensorglass.schedule.kernels import WinogradConvolutionKernel

# The most elements of transformed inputs in a task. They leave a 1 MiB L2 cache room for the sums and some weights.
MAX_BLOCK_ELEMENTS = 160_000
# This many patches in a task hide the loading of the weights.
BLOCK_PATCHES = 32
# Up to this many weights stay in that cache from one task to the next, if tasks have half as many patches.
MAX_RESIDENT_WEIGHTS = 150_000


def emit_winograd_convolution(frame: KernelFrame, kernel: WinogradConvolutionKernel) -> CpuWorkload:
    b = frame.b
    assert kernel.panel_width
    algorithm = patch_algorithm(kernel.stride)
    grid = algorithm.patches_of(kernel.results)
    patches = product(grid)
    points = algorithm.points**2
    channels = typical(kernel.k.extent)
    full_tile = b.target.isa.tile_of_width(kernel.panel_width)
    tile = _choose_tile(full_tile, patches)
    max_rows = max(_block_patches(points * channels, typical(kernel.column.extent)) // tile.rows, 1) * tile.rows

    panels = ceil_divide(kernel.column.extent, tile.width)
    # Cutting the panels repeats the input transform, so that is done only if threads outnumber the blocks of patches.
    # It comes before cutting those blocks, since it leaves each task fewer weights to wait for.
    fewest_blocks = fewest_parts(patches, max_rows, tile.rows)
    panel_groups = split(panels, smallest=panels, other_tasks=fewest_blocks, repeats_work=True)
    row_blocks = split(
        patches,
        largest=max_rows,
        smallest=max_rows,
        multiple=tile.rows,
        other_tasks=panel_groups.parts,
        repeats_work=True,
    )
    row_block, panel_group = frame.unravel_task(row_blocks.parts, panel_groups.parts)
    first_patch, end_patch = row_blocks.range(frame, row_block)
    first_panel, end_panel = panel_groups.range(frame, panel_group)
    row_count = end_patch - first_patch

    matmuls = PointMatMuls(frame, kernel, tile, points=points, max_rows=max_rows)
    matmuls.set_rows(row_count)
    inputs = InputTransform(frame, algorithm, kernel.a, (*kernel.pixel, kernel.k), kernel.before)
    outputs = OutputTransform(frame, algorithm, kernel.results, tile.width)
    with b.loop(row_count) as row:
        inputs.emit(frame.unravel(first_patch + row, *grid), matmuls.input_row(row), matmuls.input_stride)

    def prefetch(column: Value, rows: IndexRange, point: Value) -> None:
        """Prefetch what the epilogue needs for row number `point` of some patches."""
        with b.when(point < algorithm.outputs), b.loop(rows[1], start=rows[0]) as row:
            pixels = outputs.pixels(frame.unravel(first_patch + row, *grid), point)
            prefetch_for_epilogue(frame, kernel, 0, pixels, column, tile.width)

    def finish(column: Value, pixels: IndexRange, sums: Pointer) -> None:
        emit_tile_epilogue(frame, kernel, 0, pixels, column, sums, tile.width)

    with b.loop(end_panel, start=first_panel) as panel:
        column = panel * tile.width
        matmuls.multiply(row_count, panel, functools.partial(prefetch, column))
        with b.loop(row_count) as row:
            patch = frame.unravel(first_patch + row, *grid)
            outputs.emit(patch, matmuls.sum_row(row), matmuls.sum_stride, functools.partial(finish, column))
    work = patches * points * channels * kernel.column.extent
    return CpuWorkload(tasks=row_blocks.parts * panel_groups.parts, work=work)


def _block_patches(patch_elements: int, columns: int) -> int:
    """Choose the most patches in a task, each of which is transformed to `patch_elements`."""
    wanted = BLOCK_PATCHES // 2 if patch_elements * columns <= MAX_RESIDENT_WEIGHTS else BLOCK_PATCHES
    return min(wanted, MAX_BLOCK_ELEMENTS // patch_elements)


def _choose_tile(full: Tile, patches: Size) -> Tile:
    """Shorten the register tile by a row if the patches then fill an even number of tiles better."""
    if not isinstance(patches, int):
        return full
    return replace(full, rows=min(full.rows, full.rows - 1, key=lambda rows: -patches % (2 * rows)))
