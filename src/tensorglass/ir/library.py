"""The GPU's forms of matmul, convolution, attention and sorting.

The first three run on its libraries or its matrix units. Unlike the general operators, they take and return 16-bit
floats too.
"""

from dataclasses import dataclass
from typing import ClassVar

from tensorglass.ir.convolution import Convolution
from tensorglass.ir.operators import Attention, MatMul, Operator, Sort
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


@dataclass(frozen=True)
class MergeRuns(Sort):
    """One round of a merge sort. It has the operands of `Sort`, with an order of each row's keys as the second.

    In that order, each `run` of positions is sorted. In the result, each `ways` such runs are merged into one.
    """

    ways: ClassVar[int] = 32
    run: int

    def infer(self, *operands: TensorType) -> TensorType:
        keys, order, *first_rank = operands
        self.require(order == TensorType(keys.shape, DType.I64), "a position for each key", operands)
        return super().infer(keys, *first_rank)
