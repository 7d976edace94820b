"""The forms of `Reduce` and `Scan` that passes choose for the CPU, and how a scan combines its elements."""

from dataclasses import dataclass

from tensorglass.ir.indexing import Index, Shape
from tensorglass.ir.operators import Reduce, Scan, ScanKind
from tensorglass.ir.pointwise import COMBINERS, MAXIMUM, MINIMUM, Math, Number, reduction_identity
from tensorglass.ir.sizes import Size, ceil_divide, minimum
from tensorglass.ir.types import DType, TensorType


@dataclass(frozen=True)
class PartialReduce(Reduce):
    """Reduces each chunk of `chunk` elements along the last axis. The last chunk may be shorter.

    The result has an axis over the chunks, at position `axis` among those that the operand keeps.
    """

    chunk: int
    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        kept = super().infer(*operands)
        chunks = ceil_divide(operands[0].shape[-1], self.chunk)
        return TensorType((*kept.shape[: self.axis], chunks, *kept.shape[self.axis :]), kept.dtype)

    def extent(self, operand: Shape) -> Size:
        return self.chunk

    def operand_index(self, index: Index, position: Size) -> Index:
        return (*index[: self.axis], *index[self.axis + 1 :], index[self.axis] * self.chunk + position)

    def bounds(self, operand: Shape, index: Index) -> tuple[Size, ...]:
        if operand[-1] % self.chunk == 0:
            return ()
        return (minimum(operand[-1] - index[self.axis] * self.chunk, self.chunk),)


@dataclass(frozen=True)
class ColumnScan(Scan):
    """A `Scan` along the second to last axis, which runs down each column of a matrix."""

    def infer(self, *operands: TensorType) -> TensorType:
        x = super().infer(*operands)
        self.require(x.rank >= 2, "matrices", operands)
        return x


def scan_identity(combine: ScanKind, dtype: DType) -> float:
    """Give the value of a scan before its first element."""
    return reduction_identity("max" if combine == "logsumexp" else combine, dtype)


def scan_accumulator_type(combine: ScanKind, dtype: DType) -> DType:
    """Choose the type in which a scan accumulates. Sums and products of floats take float64, as in PyTorch on a CPU."""
    return DType.F64 if dtype.is_float and combine in ("sum", "prod") else dtype


def scan_step(m: Math, combine: ScanKind, earlier: Number, later: Number) -> Number:
    """Combine two neighbouring parts of a scan. Of two equal extremes the later one wins, which tells zeros apart."""
    if combine != "logsumexp":
        return COMBINERS[combine].scalar(m, later, earlier)
    high = MAXIMUM.scalar(m, earlier, later)
    low = MINIMUM.scalar(m, earlier, later)
    gap = m.where(m.equal(low, high), 0, low - high)  # The difference of equal infinities would be NaN.
    return high + m.function("log1p", m.function("exp", gap))
