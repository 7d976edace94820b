"""What a GPU's libraries and matrix units compute. Unlike the other products, they take and give 16-bit floats too."""

from dataclasses import dataclass

from tensorglass.ir.convolution import Convolution
from tensorglass.ir.operators import Attention, MatMul, Operator
from tensorglass.ir.types import DType, TensorType


def _widened(operands: tuple[TensorType, ...]) -> list[TensorType]:
    return [TensorType(x.shape, DType.F32) for x in operands]


@dataclass(frozen=True)
class LibraryMatMul(Operator):
    """As `MatMul`, with no epilogue but its bias."""

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len({x.dtype for x in operands}) == 1, "operands of one type", operands)
        return TensorType(MatMul().infer(*_widened(operands)).shape, operands[0].dtype)


@dataclass(frozen=True)
class LibraryConvolution(Convolution):
    """Its weights are `[out, *taps, in]`, and each slide's padding is the same at both ends."""

    def infer(self, *operands: TensorType) -> TensorType:
        x, w = operands
        self.require(x.dtype is w.dtype and x.rank == w.rank == len(self.windows) + 2, "matching operands", operands)
        return TensorType(self.result_shape(x, w.shape[0]), x.dtype)


@dataclass(frozen=True)
class NarrowAttention(Attention):
    """Its queries, keys, values and result are 16-bit floats. Scores are float32, as is the mask."""

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len({x.dtype for x in operands[:3]}) == 1, "operands of one type", operands)
        return TensorType(super().infer(*_widened(operands)).shape, operands[0].dtype)
