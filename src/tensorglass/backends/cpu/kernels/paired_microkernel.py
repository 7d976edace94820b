"""The microkernel of Winograd's inner product, which checks its results and falls back on plain multiplication.

The rounding error of a paired sum follows the norms of the row and the column, not the products that it stands for. So
a row of the tile is multiplied plainly if many of its results are far smaller than those norms, or are not finite. The
whole tile is, if `PairTerms` rules out a column or they differ much in size. Neither test looks at the other rows.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Integer, Module, Pointer, StackSlot, Value
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.backends.cpu.kernels.inner_product import Elements, add_half_period, add_plain_step
from tensorglass.backends.cpu.kernels.microkernels import prefetch_and_advance
from tensorglass.ir.pairing import PERIOD, ROW_GROUP, TILE, ColumnTerm, RowTerm
from tensorglass.ir.types import DType

F32 = DType.F32
# A column's norm may differ from the rows' by this factor, which makes its rounding error about four times as large.
MAX_IMBALANCE = 8
# One in this many of a row's results may be below its threshold, as some are by chance.
SMALL_RESULTS = 4
# The heights of register tile. A few rows get one that holds them all, since loading B is what takes their time.
HEIGHTS = (1, *range(ROW_GROUP, TILE + 1, ROW_GROUP))
# A few rows outrun memory, so that some of the prefetches of the next block are dropped. The microkernel therefore also
# prefetches its own block, this many steps ahead.
PREFETCHED_STEPS = 64


@dataclass(frozen=True)
class PairedMicrokernel(Helper):
    """Computes `C[rows, TILE] = A[rows, steps] @ B[steps, TILE]`, or `+=`, for one block of a tile and of a panel.

    Its arguments are `(a, row_terms, group_stride, rows, b, column_terms, columns, steps, c, c_stride, accumulate,
    prefetch_address, prefetch_step)`. `a` and `row_terms` are as `PackRows` has them, `column_terms` are the
    `PairTerms` of `b`, and only the first `columns` are wanted. Each period prefetches `prefetch_step` bytes for each
    group of rows.

    The register tile is one vector wide, so each element of A is broadcast by the one instruction that uses it. On
    Zen 4, a separate `vbroadcastss` would take the whole gain away.
    """

    @property
    def symbol(self) -> str:
        return "tile_paired"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 13) as b:
            _PairedTile(b).emit()


class _PairedTile:
    """The emitter of the `PairedMicrokernel`'s body."""

    def __init__(self, b: Builder) -> None:
        a, row_terms, group_stride, rows, panel, column_terms, columns, steps, *others = b.parameters
        c, c_stride, accumulate, prefetch_start, prefetch_step = others
        self.b = b
        self.groups = [b.pointer(a, F32) + n * group_stride for n in range(TILE // ROW_GROUP)]
        self.row_terms = b.pointer(row_terms, F32)
        self.rows = rows
        self.panel = b.pointer(panel, F32)
        self.column_terms = b.pointer(column_terms, F32)
        self.columns = columns
        self.steps = steps
        self.c = b.pointer(c, F32)
        self.c_stride = c_stride
        self.accumulates = accumulate > 0
        self.prefetch_address = b.variable(prefetch_start)
        self.prefetch_step = prefetch_step

    def emit(self) -> None:
        """Multiply by pairs if the columns allow it, and then plainly if any row is left."""
        b = self.b
        sums = b.stack_array(F32, TILE * TILE)
        pending = b.variable((b.constant(1) << self.rows) - 1)  # A bit for each row that is not stored yet.
        with b.when(self._columns_are_balanced(), likely=True):
            for height in self._each_height():
                self._multiply_by_pairs(height, sums)
            self._store_checked(sums, pending)
        with b.when(pending.value > 0, likely=False):
            for height in self._each_height():
                accumulators = [b.variable(b.constant(0, F32, b.lanes)) for _ in range(height)]
                self._finish_plainly(accumulators, b.constant(0), sums)
            with b.loop(self.rows) as row, b.when(((pending.value >> row) & 1) > 0):
                self._store_row(row, sums.load(row * TILE))

    def _each_height(self) -> Iterator[int]:
        """Emit the caller's `for` body for each height of register tile. The shortest that has all the rows is run."""
        for shorter, height in itertools.pairwise((0, *HEIGHTS)):
            with self.b.when((self.rows > shorter) & (self.rows <= height)):
                yield height

    def _elements(self, start: Value) -> Elements:
        """Make a function that loads an element of A, given its row and its step in the period at `start`."""
        periods = [group + start * ROW_GROUP for group in self.groups]
        return lambda row, step: periods[row // ROW_GROUP][step * ROW_GROUP + row % ROW_GROUP]

    def _row_term(self, row: Integer, term: RowTerm) -> Value:
        return self.row_terms[row * len(RowTerm) + term]

    def _columns_are_balanced(self) -> Value:
        """Tell whether every wanted column of B may be paired, and is about as large as the packed rows."""
        reference = self._row_term(0, RowTerm.REFERENCE)
        squares = self.column_terms.load(ColumnTerm.SQUARES * TILE)
        is_near = (squares >= reference * MAX_IMBALANCE**-2) & (squares <= reference * MAX_IMBALANCE**2)
        return self.b.count(is_near) >= self.columns  # The columns that pad a panel are zeros, and so never count.

    def _multiply_by_pairs(self, height: int, sums: Pointer) -> None:
        """Multiply `height` rows into `sums`, starting from the negatives of the terms that pairing adds."""
        b = self.b
        by_column = -self.column_terms.load(ColumnTerm.CORRECTION * TILE)
        accumulators = [b.variable(by_column - self._row_term(row, RowTerm.CORRECTION)) for row in range(height)]
        prefetch_end = b.variable(self.prefetch_address.value)
        paired_steps = self.steps - self.steps % PERIOD
        with b.loop(paired_steps, step=PERIOD) as start:
            a = self._elements(start)
            for half in range(2):
                add_half_period(b, accumulators, a, self.panel + start * TILE, subtracts=half == 1)
                self._prefetch_own_block(start + half * (PERIOD // 2))
                if 1 < height < TILE:  # One row has no arithmetic to overlap with loading the next block.
                    self._prefetch_for_short_tile(height)
            if height == TILE:
                self._prefetch_for_full_tile(prefetch_end)
        self._finish_plainly(accumulators, paired_steps, sums)

    def _prefetch_own_block(self, step: Value) -> None:
        """Prefetch half a period of B, some way beyond `step`."""
        for n in range(PERIOD // 2):
            self.panel.prefetch((step + n + PREFETCHED_STEPS) * TILE)

    def _prefetch_for_full_tile(self, end: StackSlot) -> None:
        """Prefetch one period's share of the next block, up to `end`. A burst would hold up the loads."""
        b = self.b
        end.value += self.prefetch_step * (TILE // ROW_GROUP)
        with b.forever() as break_if:
            prefetch_and_advance(b, self.prefetch_address, b.constant(CACHE_LINE))
            break_if(self.prefetch_address.value >= end.value)

    def _prefetch_for_short_tile(self, height: int) -> None:
        """Prefetch half a period's share of the next block. A loop would cost as much as the arithmetic does."""
        period_bytes = self.prefetch_step * (height // ROW_GROUP)
        for _ in range(PERIOD // 2):
            prefetch_and_advance(self.b, self.prefetch_address, (period_bytes + (PERIOD - 1)) // PERIOD)

    def _finish_plainly(self, accumulators: list[StackSlot], start: Value, sums: Pointer) -> None:
        """Add the steps from `start` on with one FMA each, and write the accumulators to the rows of `sums`."""
        b = self.b
        with b.loop(self.steps, start=start) as step:
            add_plain_step(b, accumulators, self._elements(step), self.panel + step * TILE)
        for row, acc in enumerate(accumulators):
            sums.store(row * TILE, acc.value)

    def _store_checked(self, sums: Pointer, pending: StackSlot) -> None:
        """Store each row that has enough results above its threshold, and clear its bit in `pending`."""
        b = self.b
        needed = self.columns - self.columns // SMALL_RESULTS
        with b.loop(self.rows) as row:
            x = sums.load(row * TILE)
            is_large = b.intrinsic("fabs", x) > self._row_term(row, RowTerm.THRESHOLD)
            with b.when(b.count(is_large) >= needed, likely=True):
                self._store_row(row, x)
                pending.value ^= b.constant(1) << row

    def _store_row(self, row: Value, sums: Value) -> None:
        """Undo a row's scale, and write its `sums` to C or add them to it."""
        b = self.b
        c = self.c + row * self.c_stride
        inverse_scale = self._row_term(row, RowTerm.INVERSE_SCALE)
        c.store(0, b.fma(sums, inverse_scale, b.where(self.accumulates, c.load(0), 0)))
