"""The operators for a grouped matmul, in which each run of rows has its own matrix, as in a mixture of experts."""

from dataclasses import dataclass

from tensorglass.ir.operators import MatMul, PackedMatMul
from tensorglass.ir.types import DType, TensorType

# The most rows in a row block, which is the dense matmul's default. A longer group reads its matrix once for each.
MAX_BLOCK_ROWS = 144
# A row block is described by its group, its first row and the end of its rows.
ROW_BLOCK_FIELDS = 3


@dataclass(frozen=True)
class GroupedMatMul(MatMul):
    """Multiplies each group of adjacent rows by that group's matrix, and reads no matrix whose group is empty.

    The operands are `(a[row, K], b[group, K, N], sizes[group])`. `sizes` counts each group's rows, in order, and must
    add up to all of them. There is no bias.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        a, b, sizes = operands
        self.require(a.rank == 2 and b.rank == 3, "rows and a stack of matrices", operands)
        self.require(sizes == TensorType(b.shape[:1], DType.I64), "an int64 size for each group", operands)
        return MatMul().infer(a, TensorType(b.shape[1:], b.dtype))


@dataclass(frozen=True)
class PackedGroupedMatMul(PackedMatMul):
    """A `GroupedMatMul` whose matrices are packed as for `PackedMatMul`, with each group's panels in turn.

    The last operand is the table `row_blocks[block, ROW_BLOCK_FIELDS]`, which cuts the groups into blocks of at most
    `MAX_BLOCK_ROWS` rows. A block that does not end after its first row is empty.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        *factors, row_blocks = operands
        is_table = row_blocks.dtype is DType.I64 and row_blocks.shape[1:] == (ROW_BLOCK_FIELDS,)
        self.require(is_table, "a table of row blocks", operands)
        return super().infer(*factors)
