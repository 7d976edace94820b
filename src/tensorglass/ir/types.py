"""Element types and tensor types."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.ir.indexing import Shape
from tensorglass.ir.sizes import Size, ceil_divide, product


class DType(enum.Enum):
    """An element type, labelled as in NumPy and PyTorch.

    The 16-bit floats (`is_half`) are only stored and converted: arithmetic on them is done in float32. Nor have the
    integers under 8 bits (`is_sub_byte`) any arithmetic. As in NumPy, each takes the low `bits` of a byte of its own.
    """

    BOOL = "bool", "b", 1
    U8 = "uint8", "u", 1
    U16 = "uint16", "u", 2
    U32 = "uint32", "u", 4
    U64 = "uint64", "u", 8
    I8 = "int8", "i", 1
    I16 = "int16", "i", 2
    I32 = "int32", "i", 4
    I64 = "int64", "i", 8
    F16 = "float16", "f", 2
    BF16 = "bfloat16", "f", 2
    F32 = "float32", "f", 4
    F64 = "float64", "f", 8
    U2 = "uint2", "u", 1, 2
    U4 = "uint4", "u", 1, 4
    I2 = "int2", "i", 1, 2
    I4 = "int4", "i", 1, 4

    def __init__(self, label: str, kind: str, size: int, bits: int = 0) -> None:
        self.label = label
        self.size = size
        self.bits = bits or 8 * size
        self.is_sub_byte = self.bits < 8
        self.is_float = kind == "f"
        self.is_signed = kind == "i"
        self.is_integer = kind in "iu" and not self.is_sub_byte
        self.is_half = self.is_float and size == 2

    def __repr__(self) -> str:
        return self.label

    __str__ = __repr__

    @property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BF16 or self.is_sub_byte:
            import ml_dtypes  # Few models need it, and its import is not free.

            extension: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.label))
            return extension
        return np.dtype(self.label)

    @property
    def arithmetic(self) -> DType:
        """The type in which arithmetic on this type is done: float32 for the 16-bit floats, and otherwise itself."""
        return DType.F32 if self.is_half else self

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest value, which for floats are the infinities."""
        if self.is_integer or self.is_sub_byte:
            lowest = -(1 << self.bits - 1) if self.is_signed else 0
            return lowest, lowest + (1 << self.bits) - 1
        return (-np.inf, np.inf) if self.is_float else (False, True)


@dataclass(frozen=True)
class BlockScales:
    """Describes a block-quantized weight: each run of `block` elements along `axis` is multiplied by one scale.

    The scales have type `dtype` and lie in the weight's own buffer. If `bits` is not 0, each element takes only that
    many bits, in the layout that `blocks.py` describes.
    """

    axis: int
    block: int
    dtype: DType = DType.F32
    bits: int = 0


@dataclass(frozen=True)
class TensorType:
    """A tensor's shape, which may be symbolic, and its element type. A block-quantized weight also has `scales`."""

    shape: Shape
    dtype: DType
    scales: BlockScales | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        """The number of elements."""
        return product(self.shape)

    @property
    def accumulator_type(self) -> DType:
        """The dtype in which a matmul with weights of this type accumulates."""
        if self.dtype is DType.F64:
            return DType.F64
        return DType.F32 if self.dtype.is_float or self.scales else DType.I32

    @property
    def nbytes(self) -> Size:
        """The size in bytes of a contiguous buffer of this type, with any block scales."""
        scales = self.scales
        if scales is None:
            return self.count * self.dtype.size
        element_bytes = self.count * scales.bits // 8 if scales.bits else self.count * self.dtype.size
        scale_count = product(
            ceil_divide(extent, scales.block) if axis == scales.axis else extent
            for axis, extent in enumerate(self.shape)
        )
        # The elements are padded so that the scales are aligned.
        return (ceil_divide(element_bytes, scales.dtype.size) + scale_count) * scales.dtype.size

    def __str__(self) -> str:
        scales = f" scaled by {self.scales.block} along {self.scales.axis}" if self.scales else ""
        return f"{self.dtype}{list(self.shape)}{scales}"


# The type of a `HostCall`'s result, which is a Python object and takes no bytes of our memory.
OPAQUE = TensorType((0,), DType.U8)
