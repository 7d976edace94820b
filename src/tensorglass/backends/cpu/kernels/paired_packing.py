"""The kernels that prepare the operands of Winograd's inner product: `PairTerms` for B and `PackRows` for A.

Each vector holds one step of K, for a panel's columns or a tile's rows. So every sum along K stays within its lane.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Module, Pointer, StackSlot, Value
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.backends.cpu.kernels.microkernels import Transpose
from tensorglass.ir.pairing import MAX_SHORT_TILE, PERIOD, ROW_GROUP, TILE, ColumnTerm, RowTerm, blocks_along
from tensorglass.ir.sizes import ceil_divide
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import PackRowsKernel, PairTermsKernel

F32 = DType.F32
I32 = DType.I32
# The elements of `PairTerms` for one block of one panel.
BLOCK_TERMS = len(ColumnTerm) * TILE
# A weight is negligible if it is this many times smaller than its column's root mean square.
NEGLIGIBLE = 256
# A column is sparse if more than one weight in this many is negligible, as in a mask or a bank of filters. Its result
# should not depend on the inputs that it ignores, but pairing would add their rounding errors to it.
SPARSE = 16
# A result is suspect if it is this many times smaller than that of unrelated operands of the same norms.
MAX_CANCELLATION = 64
# An accumulator starts from the corrections, so each step rounds at their size. Two outliers in one pair make them far
# larger than the result. A result is also suspect if it is this many times smaller than its row's correction.
MAX_ROW_CORRECTION = 24
# A column's correction may be this many times the result of unrelated operands. By chance it is about 0.6 times that.
MAX_COLUMN_CORRECTION = 4
# The typical column is found from this many panels, spread evenly over the weight.
SAMPLED_PANELS = 8
# Rows are scaled by at most this power of two, and to a sum of squares within its own. So scaling loses no element
# above 2**-106, and overflows no product with a weight below 2**110.
MAX_SCALE_EXPONENT = 20
MAX_REFERENCE_EXPONENT = 30
# A task packs this many blocks of tiles at most, each of which takes a microsecond or two.
TASK_BLOCKS = 8
_FRACTION_BITS = 23
_EXPONENT_BIAS = 127


def emit_pair_terms(frame: KernelFrame, kernel: PairTermsKernel) -> CpuWorkload:
    """Emit a task that computes one panel's terms."""
    frame.pass_constants()
    b = frame.b
    k = frame.size(kernel.k)
    blocks, length = map(frame.size, blocks_along(kernel.k))
    with b.loop(blocks) as block:
        terms = frame.buffers[0] + (frame.task * blocks + block) * BLOCK_TERMS
        weights = frame.buffers[1] + (frame.task * k + block * length) * TILE
        steps = b.minimum(length, k - block * length)
        squares, correction = _sum_up(b, weights, steps)
        terms.store(ColumnTerm.CORRECTION * TILE, correction)
        max_correction = squares * MAX_COLUMN_CORRECTION / b.intrinsic("sqrt", b.convert(steps, F32))
        may_pair = _is_dense(b, weights, steps, squares) & (b.intrinsic("fabs", correction) <= max_correction)
        terms.store(ColumnTerm.SQUARES * TILE, b.where(may_pair & _has_fractions(b, weights, steps), squares, 0))
    return CpuWorkload(kernel.panels, work=4 * kernel.panels * kernel.k * TILE)


def _is_dense(b: Builder, weights: Pointer, steps: Value, squares: Value) -> Value:
    """Make the mask of the columns that have few negligible weights, and no NaN or infinity."""
    limit = squares / (b.convert(steps, F32) * NEGLIGIBLE**2)
    significant = _zeros(b, I32)
    with b.loop(steps) as step:
        x = weights.load(step * TILE)
        significant.value += b.convert(x * x > limit, I32)
    return significant.value >= b.convert(steps - steps // SPARSE, I32)


def _has_fractions(b: Builder, weights: Pointer, steps: Value) -> Value:
    """Make the mask of the columns that are not all integers. A plain sum of integers is exact, and should stay so."""
    fractions = _zeros(b, I32)
    with b.loop(steps) as step:
        x = weights.load(step * TILE)
        fractions.value += b.convert(b.intrinsic("floor", x) < x, I32)
    return fractions.value > 0


def _sum_up(b: Builder, block: Pointer, steps: Value) -> tuple[Value, Value]:
    """Compute each lane's sum of squares over a block, and its alternating sum of the products of pairs."""
    squares = [_zeros(b) for _ in range(PERIOD)]
    added = _zeros(b)
    subtracted = _zeros(b)
    for vectors in _each_period(b, block, steps):
        for total, x in zip(squares, vectors, strict=False):
            total.value = b.fma(x, x, total.value)
        if len(vectors) == PERIOD:
            added.value = b.fma(vectors[0], vectors[1], added.value)
            subtracted.value = b.fma(vectors[3], vectors[4], subtracted.value)
    return sum((total.value for total in squares[1:]), squares[0].value), added.value - subtracted.value


def _each_period(b: Builder, block: Pointer, steps: Value) -> Iterator[list[Value]]:
    """Emit the caller's `for` body as a loop over the vectors of a block's periods, and then over single steps."""
    paired_steps = steps - steps % PERIOD
    with b.loop(paired_steps, step=PERIOD) as step:
        yield [(block + step * TILE).load(n * TILE) for n in range(PERIOD)]
    with b.loop(steps, start=paired_steps) as step:
        yield [block.load(step * TILE)]


def _zeros(b: Builder, dtype: DType = F32) -> StackSlot:
    return b.variable(b.constant(0, dtype, b.lanes))


def emit_pack_rows(frame: KernelFrame, kernel: PackRowsKernel) -> CpuWorkload:
    """Emit a task that transposes some blocks of tiles of A and scales them into buffer 0."""
    frame.pass_constants()
    b = frame.b
    blocks, length = blocks_along(kernel.k.extent)
    parts = split(ceil_divide(kernel.row.extent, TILE) * blocks, largest=TASK_BLOCKS)
    first, end = parts.range(frame, frame.task)
    transposed = frame.book("rows", length * TILE)
    with b.loop(end, start=first) as n:
        row = n // frame.size(blocks) * TILE
        block = n % frame.size(blocks)
        start = block * frame.size(length)
        rows = b.minimum(TILE, frame.size(kernel.row.extent) - row)
        steps = b.minimum(frame.size(length), frame.size(kernel.k.extent) - start)
        source = frame.at(kernel.a, {kernel.row: row, kernel.k: start})
        packed = frame.buffers[0] + n * frame.size((len(RowTerm) + length) * TILE)
        row_stride = frame.stride(kernel.a, kernel.row)
        # The transpose reads all its rows in turn, which the hardware prefetcher doesn't follow.
        with b.loop(rows) as source_row, b.loop(steps, step=CACHE_LINE // F32.size) as at:
            (source + source_row * row_stride).prefetch(at)
        b.call(Transpose(), transposed, TILE, source, row_stride, rows, steps, TILE)
        terms = frame.at(kernel.terms, {}) + block * BLOCK_TERMS
        b.call(
            _ScaleRows(),
            packed,
            transposed,
            rows,
            steps,
            terms,
            frame.size(kernel.panels),
            frame.size(blocks * BLOCK_TERMS),
        )
    return CpuWorkload(parts.parts, work=16 * ceil_divide(kernel.row.extent, TILE) * TILE * kernel.k.extent)


@dataclass(frozen=True)
class _ScaleRows(Helper):
    """Scales a transposed block of a tile of A into `packed`, and fills in its `RowTerm`s.

    Its arguments are `(packed, source, rows, steps, terms, panels, panel_stride)`. `terms` are the first panel's.
    """

    @property
    def symbol(self) -> str:
        return "scale_rows"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 7) as b:
            packed_address, source_address, rows, steps, terms_address, panels, panel_stride = b.parameters
            packed = b.pointer(packed_address, F32)
            source = b.pointer(source_address, F32)
            reference = _typical_squares(b, b.pointer(terms_address, F32), panels, panel_stride)
            squares, correction = _sum_up(b, source, steps)
            scales = _scales_between(b, squares, reference)
            is_zero = _copy_scaled(b, packed + len(RowTerm) * TILE, source, rows, steps, scales)

            # A NaN, an infinity or an overflow in `squares` gives a threshold that no result passes.
            root_of_steps = b.intrinsic("sqrt", b.convert(steps, F32))
            by_norms = (squares * scales * scales + reference) / (2 * MAX_CANCELLATION * root_of_steps)
            scaled_correction = correction * scales * scales
            by_correction = b.intrinsic("fabs", scaled_correction) / MAX_ROW_CORRECTION
            threshold = b.where(by_correction > by_norms, by_correction, by_norms)
            packed.store(RowTerm.CORRECTION * TILE, scaled_correction)
            packed.store(RowTerm.INVERSE_SCALE * TILE, b.where(is_zero, 0, 1 / scales))
            packed.store(RowTerm.THRESHOLD * TILE, b.where(is_zero, -1, threshold))
            packed.store(RowTerm.REFERENCE * TILE, reference)


def _typical_squares(b: Builder, terms: Pointer, panels: Value, panel_stride: Value) -> Value:
    """Estimate the geometric mean of the sums of squares of the columns that may be paired."""
    logarithms = _zeros(b)
    columns = _zeros(b)
    with b.loop(SAMPLED_PANELS) as sample:
        squares = terms.load(sample * panels // SAMPLED_PANELS * panel_stride + ColumnTerm.SQUARES * TILE)
        # A float's bits, as an integer, grow about as its logarithm does.
        logarithms.value += b.convert(b.reinterpret(squares, I32), F32)
        columns.value += b.convert(squares > 0, F32)
    mean = b.reduce_lanes(logarithms.value, Value.__add__) / b.maximum(b.reduce_lanes(columns.value, Value.__add__), 1)
    typical = b.reinterpret(b.convert(mean, I32), F32)
    return b.minimum(b.maximum(typical, 2.0**-MAX_REFERENCE_EXPONENT), 2.0**MAX_REFERENCE_EXPONENT)


def _scales_between(b: Builder, squares: Value, reference: Value) -> Value:
    """Compute the powers of two nearest to `sqrt(reference / squares)`, from the difference of their exponents."""
    difference = b.reinterpret(reference, I32) - (b.reinterpret(squares, I32) & 0x7FFFFFFF)
    exponents = (difference + (1 << _FRACTION_BITS)) >> (_FRACTION_BITS + 1)
    exponents = b.minimum(b.maximum(exponents, -MAX_SCALE_EXPONENT), MAX_SCALE_EXPONENT)
    return b.reinterpret((exponents + _EXPONENT_BIAS) << _FRACTION_BITS, F32)


def _copy_scaled(b: Builder, to: Pointer, source: Pointer, rows: Value, steps: Value, scales: Value) -> Value:
    """Copy each lane times its scale. Return the mask of the lanes of zeros, which a sum of squares can't tell."""
    bits = _zeros(b, I32)
    with b.if_else(rows > MAX_SHORT_TILE) as (full, short):
        with full, b.loop(steps * TILE, step=TILE) as at:
            x = source.load(at)
            bits.value |= b.reinterpret(x, I32)
            to.store(at, x * scales)
        with short, b.loop(rows, step=ROW_GROUP) as first:
            in_group = b.first_lanes(first + ROW_GROUP) & ~b.first_lanes(first)
            group = to + (first * steps - first)  # Where lane 0 would go.
            with b.loop(steps) as step:
                x = source.load(step * TILE)
                bits.value |= b.reinterpret(x, I32)
                group.store(step * ROW_GROUP, x * scales, in_group)
    return b.equal(bits.value << 1, 0)
