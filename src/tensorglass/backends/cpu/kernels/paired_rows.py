"""The helper of `PackRows`, which finds the `RowTerm`s of groups of rows of A, and scales and interleaves the rows.

A row is summed with the lanes along K, so its terms don't depend on its place in the batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Mask, Module, Pointer, Value
from tensorglass.backends.cpu.kernels.inner_product import scales_between, zeros
from tensorglass.ir.pairing import PERIOD, ROW_GROUP, TILE, ColumnTerm, RowTerm
from tensorglass.ir.types import DType

F32 = DType.F32
I32 = DType.I32
# The elements of `PairTerms` for one block of one panel.
BLOCK_TERMS = len(ColumnTerm) * TILE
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
_PHASES = 3


@dataclass(frozen=True)
class PackGroups(Helper):
    """Packs `rows` rows of A, a group at a time. Each group goes through scratch space, so `packed` may be `source`.

    Its arguments are `(packed, row_terms, terms_stride, source, row_stride, rows, k, blocks, block_length,
    column_terms, panels, scratch)`. `terms_stride` leads from one block's `row_terms` to the next one's. `scratch` has
    room for a group's rows and for one more number for each block.
    """

    @property
    def symbol(self) -> str:
        return "pack_groups"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 12) as b:
            _GroupPacker(b).emit()


class _GroupPacker:
    """The emitter of the body of `PackGroups`."""

    def __init__(self, b: Builder) -> None:
        packed, row_terms, terms_stride, source, row_stride, rows, k, blocks, block_length, *others = b.parameters
        column_terms, panels, scratch = others
        self.b = b
        self.packed = b.pointer(packed, F32)
        self.row_terms = b.pointer(row_terms, F32)
        self.terms_stride = terms_stride
        self.source = b.pointer(source, F32)
        self.row_stride = row_stride
        self.rows = rows
        self.k = k
        self.blocks = blocks
        self.block_length = block_length
        self.column_terms = b.pointer(column_terms, F32)
        self.panels = panels
        self.copies = b.pointer(scratch, F32)
        self.references = self.copies + k * ROW_GROUP

    def emit(self) -> None:
        b = self.b
        with b.loop(self.blocks) as block:
            first_panel = self.column_terms + block * BLOCK_TERMS
            self.references[block] = _typical_squares(b, first_panel, self.panels, self.blocks * BLOCK_TERMS)
        with b.loop(self.rows, step=ROW_GROUP) as first:
            count = b.minimum(self.rows - first, ROW_GROUP)
            with b.loop(count) as n:
                self._measure_row(first + n, self.copies + n * self.k)
            self._interleave(first, count)

    def _each_block(self) -> Iterator[tuple[Value, Value, Value]]:
        """Emit the caller's `for` body as a loop over the blocks. Yield each one's number, start and length."""
        with self.b.loop(self.blocks) as block:
            start = block * self.block_length
            yield block, start, self.b.minimum(self.block_length, self.k - start)

    def _terms(self, block: Value, row: Value) -> Pointer:
        return self.row_terms + (block * self.terms_stride + row * len(RowTerm))

    def _measure_row(self, row: Value, copy: Pointer) -> None:
        """Store a row's terms, and copy its elements."""
        b = self.b
        for block, start, steps in self._each_block():
            elements = self.source + (row * self.row_stride + start)
            ahead = elements + PREFETCHED_ROWS * self.row_stride
            squares, correction, is_zero = _sum_row(b, elements, steps, copy + start, ahead)
            _store_terms(
                b,
                self._terms(block, row),
                squares=squares,
                correction=correction,
                is_zero=is_zero,
                reference=self.references[block],
                steps=steps,
            )

    def _interleave(self, first: Value, count: Value) -> None:
        """Scale the copies of `count` rows into the group that starts at row `first`. The last row fills any gap."""
        b = self.b
        members = [b.minimum(n, count - 1) for n in range(ROW_GROUP)]
        for block, start, steps in self._each_block():
            inverses = [self._terms(block, first + n)[RowTerm.INVERSE_SCALE] for n in members]
            scales = [b.where(inverse > 0, 1 / inverse, 1) for inverse in inverses]
            copies = [self.copies + (n * self.k + start) for n in members]
            packed = self.packed + (first * self.k + start * ROW_GROUP)
            for at, mask in b.vectors(steps):
                vectors = [copy.load(at, mask) * scale for copy, scale in zip(copies, scales, strict=True)]
                for n, vector in enumerate(b.transpose(vectors)):
                    exists = None if mask is None else b.first_lanes((steps - at) * ROW_GROUP - n * TILE)
                    (packed + at * ROW_GROUP).store(n * TILE, vector, exists)
                    (packed + (at + self.k) * ROW_GROUP).prefetch(n * TILE)  # The same part of the next group.


def _sum_row(b: Builder, row: Pointer, steps: Value, copy: Pointer, ahead: Pointer) -> tuple[Value, Value, Value]:
    """Copy a row, and compute its sum of squares, its alternating sum of `a0 * a1`, and whether it is all zeros.

    The sum of squares can't tell that, since it may underflow. The row `ahead` is prefetched meanwhile.
    """
    squares = [zeros(b) for _ in range(_PHASES)]
    products = [zeros(b) for _ in range(_PHASES)]
    bits = zeros(b, I32)

    def add_vector(phase: int, at: Value, exists: Mask = None, is_paired: Mask = None) -> None:
        x = row.load(at, exists)
        ahead.prefetch(at)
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
        b.equal(b.count(b.equal(bits.value << 1, 0)), TILE),
    )


def _with_signs(b: Builder, products: Value, phase: int) -> Value:
    """Keep the lanes that start a period's first pair, negate those that start its second, and clear the rest."""
    places = b.integers([(phase * TILE + lane) % PERIOD for lane in range(TILE)], I32)
    return b.where(b.equal(places, 0), products, b.where(b.equal(places, 2), -products, 0))


def _store_terms(
    b: Builder, terms: Pointer, *, squares: Value, correction: Value, is_zero: Value, reference: Value, steps: Value
) -> None:
    """Choose a row's scale from its sums, and store its `RowTerm`s."""
    scale = scales_between(b, squares, reference)
    # A NaN, an infinity or an overflow in `squares` gives a threshold that no result passes.
    root_of_steps = b.intrinsic("sqrt", b.convert(steps, F32))
    by_norms = (squares * scale * scale + reference) / (2 * MAX_CANCELLATION * root_of_steps)
    scaled_correction = correction * scale * scale
    by_correction = b.intrinsic("fabs", scaled_correction) / MAX_ROW_CORRECTION
    threshold = b.where(by_correction > by_norms, by_correction, by_norms)
    terms[RowTerm.CORRECTION] = scaled_correction
    terms[RowTerm.INVERSE_SCALE] = b.where(is_zero, 0, 1 / scale)
    terms[RowTerm.THRESHOLD] = b.where(is_zero, -1, threshold)
    terms[RowTerm.REFERENCE] = reference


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
