"""The two helpers of `PackRows`: one finds the `RowTerm`s of a block of a tile of A, and one scales its rows.

A row is summed with the lanes along K, so a call of one row does a sixteenth of a full tile's work. The sums don't
depend on the row's place in its tile.
"""

from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Mask, Module, Pointer, Value
from tensorglass.backends.cpu.kernels.inner_product import scales_between, zeros
from tensorglass.ir.pairing import MAX_SHORT_TILE, PERIOD, RUN, TILE, ColumnTerm, RowTerm
from tensorglass.ir.types import DType

F32 = DType.F32
I32 = DType.I32
# A result is suspect if it is this many times smaller than that of unrelated operands of the same norms.
MAX_CANCELLATION = 64
# An accumulator starts from the corrections, so each step rounds at their size. Two outliers in one pair make them far
# larger than the result. A result is also suspect if it is this many times smaller than its row's correction.
MAX_ROW_CORRECTION = 24
# The typical column is found from this many panels, spread evenly over the weight.
SAMPLED_PANELS = 8
# Rows are scaled to a sum of squares within this power of two, which overflows no product with a weight below 2**110.
MAX_REFERENCE_EXPONENT = 30
# A row is too short for the hardware's prefetcher to get going, so the row this much further on is prefetched.
PREFETCHED_ROWS = 2
# After this many vectors along a row, each lane is at the same place in its period again.
_PHASES = RUN // TILE


@dataclass(frozen=True)
class MeasureRows(Helper):
    """Computes the `RowTerm`s of a block of a tile of A. If it `copies`, it also copies the rows to `copy`, densely.

    Its arguments are `(row_terms, copy, source, row_stride, rows, steps, column_terms, panels, panel_stride)`.
    `column_terms` are the first panel's.
    """

    copies: bool

    @property
    def symbol(self) -> str:
        return "measure_and_copy_rows" if self.copies else "measure_rows"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 9) as b:
            row_terms, copy, source, row_stride, rows, steps, column_terms, panels, panel_stride = b.parameters
            reference = _typical_squares(b, b.pointer(column_terms, F32), panels, panel_stride)
            squares, corrections, magnitudes = (b.stack_array(F32, TILE) for _ in range(3))
            with b.loop(rows) as row:
                elements = b.pointer(source, F32) + row * row_stride
                to = b.pointer(copy, F32) + row * steps if self.copies else None
                ahead = elements + PREFETCHED_ROWS * row_stride
                squares[row], corrections[row], magnitudes[row] = _sum_row(b, elements, steps, to, ahead)
            exists = b.first_lanes(rows)
            _store_terms(
                b,
                b.pointer(row_terms, F32),
                squares=squares.load(0, exists),
                correction=corrections.load(0, exists),
                is_zero=b.equal(b.reinterpret(magnitudes.load(0, exists), I32) << 1, 0),
                reference=reference,
                steps=steps,
            )


def _sum_row(
    b: Builder, row: Pointer, steps: Value, copy: Pointer | None, ahead: Pointer
) -> tuple[Value, Value, Value]:
    """Compute a row's sum of squares, its alternating sum of `a0 * a1`, and the bitwise OR of its elements.

    The last tells a row of zeros from one whose squares underflow. The row `ahead` is prefetched meanwhile.
    """
    squares = [zeros(b) for _ in range(_PHASES)]
    products = [zeros(b) for _ in range(_PHASES)]
    bits = zeros(b, I32)

    def add_vector(phase: int, at: Value, exists: Mask = None, is_paired: Mask = None) -> None:
        x = row.load(at, exists)
        ahead.prefetch(at)
        if copy is not None:
            copy.store(at, x, exists)
        partner = b.shuffle(x, None, [lane ^ 1 for lane in range(TILE)])
        if is_paired is not None:
            partner = b.where(is_paired, partner, 0)
        squares[phase].value = b.fma(x, x, squares[phase].value)
        products[phase].value = b.fma(x, partner, products[phase].value)
        bits.value |= b.reinterpret(x, I32)

    tail = steps - steps % (_PHASES * TILE)
    with b.loop(tail, step=_PHASES * TILE) as start:
        for phase in range(_PHASES):
            add_vector(phase, start + phase * TILE)
    with b.when(tail < steps):
        for phase in range(_PHASES):
            at = tail + phase * TILE
            add_vector(phase, at, b.first_lanes(steps - at), b.first_lanes(steps - steps % PERIOD - at))

    signed = [_with_signs(b, total.value, phase) for phase, total in enumerate(products)]
    return (
        b.reduce_lanes(sum((total.value for total in squares[1:]), squares[0].value), Value.__add__),
        b.reduce_lanes(sum(signed[1:], signed[0]), Value.__add__),
        b.reinterpret(b.reduce_lanes(bits.value, Value.__or__), F32),
    )


def _with_signs(b: Builder, products: Value, phase: int) -> Value:
    """Keep the lanes that start a period's first pair, negate those that start its second, and clear the rest."""
    places = b.integers([(phase * TILE + lane) % PERIOD for lane in range(TILE)], I32)
    return b.where(b.equal(places, 0), products, b.where(b.equal(places, 2), -products, 0))


def _store_terms(
    b: Builder, terms: Pointer, *, squares: Value, correction: Value, is_zero: Value, reference: Value, steps: Value
) -> None:
    """Choose each row's scale from its sums, and store its `RowTerm`s."""
    scales = scales_between(b, squares, reference)
    # A NaN, an infinity or an overflow in `squares` gives a threshold that no result passes.
    root_of_steps = b.intrinsic("sqrt", b.convert(steps, F32))
    by_norms = (squares * scales * scales + reference) / (2 * MAX_CANCELLATION * root_of_steps)
    scaled_correction = correction * scales * scales
    by_correction = b.intrinsic("fabs", scaled_correction) / MAX_ROW_CORRECTION
    threshold = b.where(by_correction > by_norms, by_correction, by_norms)
    terms.store(RowTerm.CORRECTION * TILE, scaled_correction)
    terms.store(RowTerm.SCALE * TILE, scales)
    terms.store(RowTerm.INVERSE_SCALE * TILE, b.where(is_zero, 0, 1 / scales))
    terms.store(RowTerm.THRESHOLD * TILE, b.where(is_zero, -1, threshold))
    terms.store(RowTerm.REFERENCE * TILE, reference)


def _typical_squares(b: Builder, terms: Pointer, panels: Value, panel_stride: Value) -> Value:
    """Estimate the geometric mean of the sums of squares of the columns that may be paired."""
    logarithms = zeros(b)
    columns = zeros(b)
    with b.loop(SAMPLED_PANELS) as sample:
        squares = terms.load(sample * panels // SAMPLED_PANELS * panel_stride + ColumnTerm.SQUARES * TILE)
        # A float's bits, as an integer, grow about as its logarithm does.
        logarithms.value += b.convert(b.reinterpret(squares, I32), F32)
        columns.value += b.convert(squares > 0, F32)
    mean = b.reduce_lanes(logarithms.value, Value.__add__) / b.maximum(b.reduce_lanes(columns.value, Value.__add__), 1)
    typical = b.reinterpret(b.convert(mean, I32), F32)
    return b.minimum(b.maximum(typical, 2.0**-MAX_REFERENCE_EXPONENT), 2.0**MAX_REFERENCE_EXPONENT)


def short_tile_offset(row: Value, step: Value) -> Value:
    """Locate an element within a block of a short tile."""
    return (step // RUN * MAX_SHORT_TILE + row) * RUN + step % RUN


@dataclass(frozen=True)
class ScaleRows(Helper):
    """Scales a block of a tile of A into `packed`, in the layout of `PackRows`.

    Its arguments are `(packed, source, row_stride, rows, steps, row_terms, following)`. `packed` and `source` don't
    overlap, and there are at least `TILE` steps. As many elements as a full tile has are prefetched at `following`.
    """

    @property
    def symbol(self) -> str:
        return "scale_rows"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 7) as b:
            packed_address, source_address, row_stride, rows, steps, row_terms, following_address = b.parameters
            packed = b.pointer(packed_address, F32)
            source = b.pointer(source_address, F32)
            following = b.pointer(following_address, F32)
            scales = b.pointer(row_terms, F32) + RowTerm.SCALE * TILE
            with b.if_else(rows > MAX_SHORT_TILE) as (full, short):
                with full:
                    lines = [source + b.minimum(row, rows - 1) * row_stride for row in range(TILE)]
                    by_lane = scales.load(0)
                    with b.loop(steps, step=TILE) as start:
                        at = b.minimum(start, steps - TILE)  # The last square overlaps the one before it.
                        for step, x in enumerate(b.transpose([line.load(at) for line in lines])):
                            (packed + at * TILE).store(step * TILE, x * by_lane)
                            (following + at * TILE).prefetch(step * TILE)
                with short, b.loop(rows) as row:
                    scale = scales[row]
                    for at, mask in b.vectors(steps):
                        packed.store(short_tile_offset(row, at), source.load(row * row_stride + at, mask) * scale)
