"""The kernels that prepare the operands of Winograd's inner product: `PairTerms` for B and `PackRows` for A."""

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.backends.cpu.kernels.inner_product import sum_up, zeros
from tensorglass.backends.cpu.kernels.paired_rows import MeasureRows, ScaleRows
from tensorglass.ir.pairing import TILE, ColumnTerm, RowTerm, blocks_along, row_terms_start
from tensorglass.ir.sizes import Axis, ceil_divide
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import PackRowsKernel, PairedMatMulKernel, PairTermsKernel

F32 = DType.F32
I32 = DType.I32
# The elements of `PairTerms` for one block of one panel.
BLOCK_TERMS = len(ColumnTerm) * TILE
# A weight is negligible if it is this many times smaller than its column's root mean square.
NEGLIGIBLE = 256
# A column is sparse if more than one weight in this many is negligible, as in a mask or a bank of filters. Its result
# should not depend on the inputs that it ignores, but pairing would add their rounding errors to it.
SPARSE = 16
# A column's correction may be this many times the result of unrelated operands. By chance it is about 0.6 times that.
MAX_COLUMN_CORRECTION = 4
# A task packs this many blocks of tiles at most, each of which takes a microsecond or two.
TASK_BLOCKS = 8
# Packing an element takes about as long as this many of a matmul's multiplications.
WORK_PER_ELEMENT = 16


def emit_pair_terms(frame: KernelFrame, kernel: PairTermsKernel) -> CpuWorkload:
    """Emit a task that computes one panel's terms. Each lane holds a column, so its sums stay within that lane."""
    frame.pass_constants()
    b = frame.b
    k = frame.size(kernel.k)
    blocks, length = map(frame.size, blocks_along(kernel.k))
    with b.loop(blocks) as block:
        terms = frame.buffers[0] + (frame.task * blocks + block) * BLOCK_TERMS
        weights = frame.buffers[1] + (frame.task * k + block * length) * TILE
        steps = b.minimum(length, k - block * length)
        squares, correction = sum_up(b, weights, steps)
        terms.store(ColumnTerm.CORRECTION * TILE, correction)
        max_correction = squares * MAX_COLUMN_CORRECTION / b.intrinsic("sqrt", b.convert(steps, F32))
        may_pair = _is_dense(b, weights, steps, squares) & (b.intrinsic("fabs", correction) <= max_correction)
        terms.store(ColumnTerm.SQUARES * TILE, b.where(may_pair & _has_fractions(b, weights, steps), squares, 0))
    return CpuWorkload(kernel.panels, work=4 * kernel.panels * kernel.k * TILE)


def _is_dense(b: Builder, weights: Pointer, steps: Value, squares: Value) -> Value:
    """Make the mask of the columns that have few negligible weights, and no NaN or infinity."""
    limit = squares / (b.convert(steps, F32) * NEGLIGIBLE**2)
    significant = zeros(b, I32)
    with b.loop(steps) as step:
        x = weights.load(step * TILE)
        significant.value += b.convert(x * x > limit, I32)
    return significant.value >= b.convert(steps - steps // SPARSE, I32)


def _has_fractions(b: Builder, weights: Pointer, steps: Value) -> Value:
    """Make the mask of the columns that are not all integers. A plain sum of integers is exact, and should stay so."""
    fractions = zeros(b, I32)
    with b.loop(steps) as step:
        x = weights.load(step * TILE)
        fractions.value += b.convert(b.intrinsic("floor", x) < x, I32)
    return fractions.value > 0


def emit_pack_rows(frame: KernelFrame, kernel: PackRowsKernel) -> CpuWorkload:
    """Emit a task that packs some blocks of tiles of A into buffer 0.

    In place, a block overwrites parts of its tile's other blocks. So a whole tile is first copied to scratch space.
    """
    frame.pass_constants()
    b = frame.b
    k = kernel.k.extent
    blocks, _ = blocks_along(k)
    group_size = blocks if kernel.in_place else 1  # The blocks that are packed together.
    groups = blocks // group_size
    parts = split(ceil_divide(kernel.row.extent, TILE) * groups, largest=max(TASK_BLOCKS // group_size, 1))
    first, end = parts.range(frame, frame.task)
    copies = frame.book("rows", TILE * k) if kernel.in_place else None
    with b.loop(end, start=first) as n:
        tile = n // frame.size(groups)
        rows = b.minimum(TILE, frame.size(kernel.row.extent) - tile * TILE)
        row_stride = frame.stride(kernel.a, kernel.row)
        first_block = n % frame.size(groups)
        end_block = first_block + frame.size(group_size)
        panels = (frame.size(kernel.panels), frame.size(blocks * BLOCK_TERMS))
        with b.loop(end_block, start=first_block) as block:
            start, steps = block_steps(frame, kernel.k, block)
            source = frame.at(kernel.a, {kernel.row: tile * TILE, kernel.k: start})
            _, row_terms = packed_block(frame, frame.buffers[0], kernel, tile, block)
            column_terms = frame.at(kernel.terms, {}) + block * BLOCK_TERMS
            copy = 0 if copies is None else copies + start * TILE
            measure = MeasureRows(copies=kernel.in_place)
            b.call(measure, row_terms, copy, source, row_stride, rows, steps, column_terms, *panels)
        with b.loop(end_block, start=first_block) as block:
            start, steps = block_steps(frame, kernel.k, block)
            packed, row_terms = packed_block(frame, frame.buffers[0], kernel, tile, block)
            next_tile = packed + frame.size(TILE * k)
            if copies is None:
                source = frame.at(kernel.a, {kernel.row: tile * TILE, kernel.k: start})
                b.call(ScaleRows(), packed, source, row_stride, rows, steps, row_terms, next_tile)
            else:
                b.call(ScaleRows(), packed, copies + start * TILE, steps, rows, steps, row_terms, next_tile)
    return CpuWorkload(parts.parts, work=WORK_PER_ELEMENT * kernel.row.extent * k)


def block_steps(frame: KernelFrame, k: Axis, block: Value) -> tuple[Value, Value]:
    """Compute where along `k` a block starts, and how many steps it has."""
    _, length = blocks_along(k.extent)
    start, end = frame.block_range(block, length, k.extent)
    return start, end - start


def packed_block(
    frame: KernelFrame, packed: Pointer, kernel: PackRowsKernel | PairedMatMulKernel, tile: Value, block: Value
) -> tuple[Pointer, Pointer]:
    """Locate the elements and the `RowTerm`s of a block of a tile, in the result of `PackRows`."""
    k = kernel.k.extent
    blocks, length = map(frame.size, blocks_along(k))
    elements = packed + (tile * frame.size(k) + block * length) * TILE
    terms = packed + frame.size(row_terms_start(kernel.row.extent, k))
    return elements, terms + (tile * blocks + block) * (len(RowTerm) * TILE)
