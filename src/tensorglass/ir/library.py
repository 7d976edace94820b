"""The GPU's forms of matmul, convolution and attention, which run on its libraries or its matrix units.

Unlike the general operators, these take and return 16-bit floats too.
"""

from dataclasses import dataclass

from tensorglass.ir.convolution import Convolution
from tensorglass.ir.operators import Attention, MatMul, Operator
from tensorglass.ir.types import DType, TensorType


def _as_float32(operands: tuple[TensorType, ...]) -> list[TensorType]:
    return [TensorType(x.shape, DType.F32) for x in operands]


@dataclass(frozen=True)
class LibraryMatMul(Operator):
    """A `MatMul` that cuBLAS computes, in its operands' dtype. Nothing but the bias can be fused into it."""

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len({x.dtype for x in operands}) == 1, "operands of one type", operands)
        return TensorType(MatMul().infer(*_as_float32(operands)).shape, operands[0].dtype)


@dataclass(frozen=True)
class LibraryConvolution(Convolution):
    """A `Convolution` that cuDNN computes. Its weights are `[out, *taps, in]`, and its padding is symmetric."""

    def infer(self, *operands: TensorType) -> TensorType:
        x, w = operands
        self.require(x.dtype is w.dtype and x.rank == w.rank == len(self.windows) + 2, "matching operands", operands)
        return TensorType(self.result_shape(x, w.shape[0]), x.dtype)


@dataclass(frozen=True)
class NarrowAttention(Attention):
    """`Attention` whose queries, keys, values and result are 16-bit floats. The scores and the mask are float32."""

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len({x.dtype for x in operands[:3]}) == 1, "operands of one type", operands)
        return TensorType(super().infer(*_as_float32(operands)).shape, operands[0].dtype)
