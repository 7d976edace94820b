"""The kernels that prepare the operands of Winograd's inner product: `PairTerms` for B and `PackRows` for A."""

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.backends.cpu.kernels.inner_product import sum_up, zeros
from tensorglass.backends.cpu.kernels.paired_rows import BLOCK_TERMS, PackGroups
from tensorglass.ir.pairing import ROW_GROUP, TILE, ColumnTerm, RowTerm, blocks_along, padded_rows
from tensorglass.ir.sizes import ceil_divide, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import PackRowsKernel, PairedMatMulKernel, PairTermsKernel

F32 = DType.F32
I32 = DType.I32
# A weight is negligible if it is this many times smaller than its column's root mean square.
NEGLIGIBLE = 256
# A column is sparse if more than one weight in this many is negligible, as in a mask or a bank of filters. Its result
# should not depend on the inputs that it ignores, but pairing would add their rounding errors to it.
SPARSE = 16
# A column's correction may be this many times the result of unrelated operands. By chance it is about 0.6 times that.
MAX_COLUMN_CORRECTION = 4
# A task packs about this many elements at the least and at the most, which take one microsecond and sixteen.
MIN_TASK_ELEMENTS = 6_000
MAX_TASK_ELEMENTS = 100_000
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
    """Emit a task that packs some groups of rows of A into buffer 0."""
    frame.pass_constants()
    k = typical(kernel.k.extent)
    blocks, length = blocks_along(k)
    parts = split(
        kernel.row.extent,
        largest=ceil_divide(MAX_TASK_ELEMENTS, k),
        smallest=ceil_divide(MIN_TASK_ELEMENTS, k),
        multiple=ROW_GROUP,
    )
    first, end = parts.range(frame, frame.task)
    packed = packed_rows_at(frame, frame.buffers[0], kernel, first, frame.b.constant(0))
    terms_stride = frame.size(padded_rows(kernel.row.extent) * len(RowTerm))
    source = (frame.at(kernel.a, {kernel.row: first, kernel.k: 0}), frame.stride(kernel.a, kernel.row))
    shape = (end - first, frame.size(k), frame.size(blocks), frame.size(length))
    weight = (frame.at(kernel.terms, {}), frame.size(kernel.panels))
    scratch = frame.book("rows", ROW_GROUP * k + blocks)
    frame.b.call(PackGroups(), *packed, terms_stride, *source, *shape, *weight, scratch)
    return CpuWorkload(parts.parts, work=WORK_PER_ELEMENT * kernel.row.extent * k)


def packed_rows_at(
    frame: KernelFrame, packed: Pointer, kernel: PackRowsKernel | PairedMatMulKernel, row: Value, block: Value
) -> tuple[Pointer, Pointer]:
    """Locate the elements and the `RowTerm`s of a block of the group that starts at `row`, in a `PackRows`."""
    k = kernel.k.extent
    _, length = blocks_along(k)
    rows = padded_rows(kernel.row.extent)
    elements = packed + (row * frame.size(k) + block * frame.size(length * ROW_GROUP))
    terms = packed + frame.size(rows * k)
    return elements, terms + (block * frame.size(rows) + row) * len(RowTerm)
