"""Matmuls by Winograd's inner product, which trades one multiplication in a pair for two additions.

    a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1

The last two terms each depend on one operand alone, so they are summed once for a row of A and once for a column of B.
Of every three steps along K, two are paired and the third is a plain FMA. That keeps as many adders busy as FMA units.

Every other pair is `(a0 - b1) * (b0 - a1) + a0 * a1 + b0 * b1` instead. The extra terms then alternate in sign, and
don't pile up in the accumulator when an operand has a mean, as the result of a ReLU does.

K is cut into blocks, each with its own sums. A block is whole *periods* of six steps, and then any plain steps.
"""

from dataclasses import dataclass
from enum import IntEnum

from tensorglass.ir.indexing import Shape
from tensorglass.ir.operators import Operator, PackedMatMul
from tensorglass.ir.sizes import Size, ceil_divide, product, typical
from tensorglass.ir.types import DType, TensorType

# The rows in a tile of A, and the columns in a panel of B. It is one of AVX-512's vectors.
TILE = 16
# A is packed in groups of this many rows. A larger group would take more scratch space to pack in place, and make fewer
# tasks. With a smaller one, a tile's groups could be more than the ways of a set in the L1 cache.
ROW_GROUP = 4
# The steps along K after which the pattern repeats: a pair, a pair of the other sign and two plain steps. So no pair
# lies across two vectors of a row.
PERIOD = 6
# The most steps in a block. A longer one spreads the cost of starting and checking a tile, but takes more cache.
MAX_BLOCK = 768


class ColumnTerm(IntEnum):
    """What `PairTerms` has for each column of a block of B."""

    CORRECTION = 0  # The alternating sum of `b0 * b1`.
    SQUARES = 1  # The sum of squares, or zero if the column must be multiplied plainly.


class RowTerm(IntEnum):
    """What `PackRows` has for each row of a block of A."""

    CORRECTION = 0  # The alternating sum of `a0 * a1`.
    INVERSE_SCALE = 1  # Or zero for a row of zeros.
    THRESHOLD = 2  # A result that is smaller than this has lost too many bits.
    REFERENCE = 3  # The sum of squares that the row was scaled to, which is the same for all rows.


def blocks_along(k: Size) -> tuple[int, int]:
    """Cut `k` steps into nearly equal blocks, and return their number and the length of all but the last."""
    even_length = typical(ceil_divide(k, ceil_divide(k, MAX_BLOCK)))
    length = even_length + -even_length % PERIOD
    return typical(ceil_divide(k, length)), length


def padded_rows(rows: Size) -> Size:
    """Round `rows` up to whole groups."""
    return ceil_divide(rows, ROW_GROUP) * ROW_GROUP


@dataclass(frozen=True)
class PairTerms(Operator):
    """Sums up each block of the float32 panels `[panel, K, TILE]`, as `[panel, block, ColumnTerm, TILE]`."""

    def infer(self, *operands: TensorType) -> TensorType:
        (panels,) = operands
        self.require(panels.shape[2:] == (TILE,) and panels.dtype is DType.F32, "float32 panels", operands)
        blocks, _ = blocks_along(panels.shape[1])
        return TensorType((panels.shape[0], blocks, len(ColumnTerm), TILE), DType.F32)


@dataclass(frozen=True)
class PackRows(Operator):
    """Packs `a[..., K]` for a matmul by the weight whose `PairTerms` are the second operand.

    The result is flat. It has the elements as `[group of rows, K, ROW_GROUP]`, and then the terms as
    `[block, row, RowTerm]`. So each group lies where a dense `a` has it, and can be packed in place.

    Pairing adds elements of A to elements of B, so the smaller would lose its low bits. Each row of a block is
    therefore scaled to the size of B's columns, by a power of two, which is exact.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        a, terms = operands
        blocks, _ = blocks_along(a.shape[-1])
        self.require(a.dtype is DType.F32 and terms.shape[1] == blocks, "terms for each block", operands)
        rows = padded_rows(product(a.shape[:-1]))
        return TensorType((rows * (a.shape[-1] + blocks * len(RowTerm)),), DType.F32)


@dataclass(frozen=True)
class PairedMatMul(PackedMatMul):
    """A `PackedMatMul` by Winograd's inner product, of a left operand whose leading axes are `rows`.

    The operands are its `PackRows`, the panels, their `PairTerms` and any bias.
    """

    rows: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        packed_rows, panels, terms, *bias = operands
        a = TensorType((*self.rows, panels.shape[1]), DType.F32)
        self.require(terms == PairTerms().infer(panels), "the terms of its panels", operands)
        self.require(packed_rows == PackRows().infer(a, terms), "packed rows", operands)
        return super().infer(a, panels, *bias)
