"""Block quantization: the format that stores weights as 4-bit or 8-bit integers, with a scale for every 32 along K.

A packed weight `[panel, K, width]` is stored block after block. A block is `bits` rows of `width` 32-bit words,
followed by `width` bfloat16 scales. Each 16-bit half of a word holds `16 / bits` fields, the lowest first. Field `j`
of row `r` holds the block's elements `2n` (low half) and `2n + 1` (high half), where `n = r * 16 / bits + j`.
A kernel can therefore extract a pair of 16-bit factors with two shifts, or four bytes with a shift and a mask.

Block-quantized activations are stored block after block too. A block is its 32 integers, in the order in which the
matmul extracts the weights, then a float32 scale, and then the int32 from which the block's dot products start.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.ir.operators import Operator
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import BlockScales, DType, TensorType

# How many weights along K share a scale.
BLOCK = 32
# The bits in a weight, for each matmul precision that is block-quantized.
BLOCK_BITS = {"int8 blocks": 8, "int4": 4, "w4a8": 4}
# What follows a block of activations: its scale and its starting value, 32 bits each.
_ACTIVATION_TRAILER = DType.I64


@dataclass(frozen=True)
class QuantizeBlocks(Operator):
    """Quantizes packed float32 weights `[panel, K, width]` to `bits` bits each, with a scale for every 32 along K."""

    bits: int

    @property
    def label(self) -> str:
        return "roundtoblocks"  # Saved programs name their packed weights after this.

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        self.require(x.rank == 3 and x.dtype is DType.F32 and x.shape[1] % BLOCK == 0, "whole blocks", operands)
        return TensorType(x.shape, DType.I8, BlockScales(1, BLOCK, DType.BF16, self.bits))


@dataclass(frozen=True)
class QuantizeBlockActivations(Operator):
    """Quantizes float32 rows to 8 bits, with a scale for every 32, for a matmul by weights of `weight_bits` bits.

    The integers are held as `dtype`: int8, or int16 for a CPU that has no suitable dot product of bytes.
    """

    dtype: DType
    weight_bits: int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        self.require(x.dtype is DType.F32 and x.shape[-1] % BLOCK == 0, "whole blocks", operands)
        return TensorType(x.shape, self.dtype, BlockScales(x.rank - 1, BLOCK, _ACTIVATION_TRAILER))


def activation_block_bytes(dtype: DType) -> int:
    """Count the bytes in one block of activations that are held as `dtype`, its scale and starting value included."""
    return BLOCK * dtype.size + _ACTIVATION_TRAILER.size


def block_bytes(bits: int, width: int) -> int:
    """Count the bytes in one block of `width` columns, its scales included."""
    return width * (4 * bits + DType.BF16.size)


def decode_blocks(memory: NDArray[np.uint8], kind: TensorType) -> NDArray[Any]:
    """Dequantize the bytes of a block-quantized weight of type `kind` into a flat float32 array."""
    assert kind.scales
    bits = kind.scales.bits
    width = typical(kind.shape[2])
    blocks = memory[: typical(kind.nbytes)].view(np.int16).reshape(-1, block_bytes(bits, width) // 2)
    halves = blocks[:, :-width].reshape(-1, bits, 1, width, 2).swapaxes(3, 4)
    # Shifting a field to the top of its half and then back down extends its sign.
    shifts = np.arange(16 - bits, -1, -bits, dtype=np.int16).reshape(-1, 1, 1)
    fields = (halves << shifts) >> (16 - bits)
    scales = (blocks[:, -width:].astype(np.int32) << 16).view(np.float32)
    elements: NDArray[Any] = fields.reshape(-1, BLOCK, width).astype(np.float32) * scales[:, None]
    return elements.reshape(-1)
