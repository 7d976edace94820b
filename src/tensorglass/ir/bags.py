"""The operator for an embedding bag, which looks up rows of a table and reduces each group of them."""

from dataclasses import dataclass
from typing import Literal

from tensorglass.ir.operators import Operator
from tensorglass.ir.types import DType, TensorType

BagMode = Literal["sum", "mean", "max"]


@dataclass(frozen=True)
class EmbeddingBag(Operator):
    """Reduces each bag of a table's rows to one row, in the table's arithmetic type.

    The operands are `table[row, column]`, `indices[entry]`, `bounds[bag + 1]` and optionally `weights[entry]`, by which
    a sum multiplies each row. A bag's entries run from its bound to before the next. The bounds start at 0 and ascend.
    An index that equals `padding` is skipped, and a bag with no other entry gives zeros. As in PyTorch, a maximum is
    NaN only if the bag's first row is.
    """

    mode: BagMode
    padding: int | None

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) in (3, 4), "a table, indices and bounds", operands)
        table, indices, bounds, *weights = operands
        dtype = table.dtype.arithmetic
        self.require(table.rank == 2 and dtype.is_float, "a matrix of floats", operands)
        self.require(all(x.rank == 1 and x.dtype is DType.I64 for x in (indices, bounds)), "int64 vectors", operands)
        self.require(weights in ([], [TensorType(indices.shape, dtype)]), "a weight for each index", operands)
        self.require(not weights or self.mode == "sum", "no weights, unless it sums", operands)
        return TensorType((bounds.shape[0] - 1, table.shape[1]), dtype)
