"""The operators that find positions: by binary search in sorted rows, and of the true elements of a mask."""

from dataclasses import dataclass

from tensorglass.ir.operators import Operator
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType, TensorType


@dataclass(frozen=True)
class SearchSorted(Operator):
    """Finds where each element of `x[..., m]` would be inserted in the matching row of `rows[..., n]`, which ascends.

    The operands are `(rows, x)`, and a single row `rows[n]` serves an `x` of any shape. The result is the first
    position whose element is at least the one sought, or with `after_equals` greater than it. Each step halves the
    range as PyTorch does, which decides the result among NaNs.
    """

    after_equals: bool

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) == 2 and operands[0].rank, "rows and elements", operands)
        rows, x = operands
        self.require(rows.rank == 1 or rows.shape[:-1] == x.shape[:-1], "equal leading axes", operands)
        self.require(rows.dtype is x.dtype and not x.dtype.is_half, "one type that has arithmetic", operands)
        return TensorType(x.shape, DType.I64)


@dataclass(frozen=True)
class TruePositions(Operator):
    """Lists in order the positions of a boolean vector's true elements, of which it must have `count`."""

    count: Size

    def infer(self, *operands: TensorType) -> TensorType:
        self.require([(x.rank, x.dtype) for x in operands] == [(1, DType.BOOL)], "a boolean vector", operands)
        return TensorType((self.count,), DType.I64)
