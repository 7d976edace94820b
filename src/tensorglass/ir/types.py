"""Element types and tensor types."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.ir.indexing import Shape
from tensorglass.ir.sizes import Size, ceil_divide, product


class DType(enum.Enum):
    """Named as in NumPy and PyTorch. The 16-bit floats are only stored and converted: arithmetic is in float32."""

    BOOL = "bool", "b", 1
    U8 = "uint8", "u", 1
    I8 = "int8", "i", 1
    I16 = "int16", "i", 2
    I32 = "int32", "i", 4
    I64 = "int64", "i", 8
    F16 = "float16", "f", 2
    BF16 = "bfloat16", "f", 2
    F32 = "float32", "f", 4
    F64 = "float64", "f", 8

    def __init__(self, label: str, kind: str, size: int) -> None:
        self.label, self.size = label, size
        self.is_float, self.is_signed, self.is_integer = kind == "f", kind == "i", kind in "iu"
        self.is_half = self.is_float and size == 2

    def __repr__(self) -> str:
        return self.label

    __str__ = __repr__

    @property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BF16:
            import ml_dtypes  # Few models need it, and its import is not free.

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype(self.label)

    @property
    def arithmetic(self) -> DType:
        """The type in which sums and functions of this type are computed."""
        return DType.F32 if self.is_half else self

    @property
    def limits(self) -> tuple[float, float]:
        if self.is_integer:
            return int(np.iinfo(self.label).min), int(np.iinfo(self.label).max)
        return (-np.inf, np.inf) if self.is_float else (False, True)


@dataclass(frozen=True)
class BlockScales:
    """A weight stands for its elements times a scale, one for each `block` elements along `axis`.

    The scales are in the same buffer. With `bits`, each element takes only that many: `blocks.py` has the layout.
    """

    axis: int
    block: int
    dtype: DType = DType.F32
    bits: int = 0


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType
    scales: BlockScales | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return product(self.shape)

    @property
    def accumulator_type(self) -> DType:
        """Of a product with these weights."""
        return DType.F32 if self.dtype.is_float or self.scales else DType.I32

    @property
    def nbytes(self) -> Size:
        size = self.count * self.dtype.size
        if scales := self.scales:
            size = self.count * scales.bits // 8 if scales.bits else size
            blocks = (ceil_divide(e, scales.block) if n == scales.axis else e for n, e in enumerate(self.shape))
            size = (ceil_divide(size, scales.dtype.size) + product(blocks)) * scales.dtype.size
        return size

    def __str__(self) -> str:
        scales = f" scaled by {self.scales.block} along {self.scales.axis}" if self.scales else ""
        return f"{self.dtype}{list(self.shape)}{scales}"


# The type of a node whose value is not a tensor in our memory. It takes no bytes.
OPAQUE = TensorType((0,), DType.U8)
