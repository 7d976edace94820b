"""Weights as small integers, with a scale for each block of 32 along the sum.

For `[panel, depth, width]`, the blocks follow each other. One is `bits` rows of `width` 32-bit words, and then `width`
bfloat16 scales. Each half of a word holds `16 / bits` fields, the lowest first. Field `j` of row `r` has the elements
`2n` (low half) and `2n + 1` (high half), where `n = r * 16 / bits + j`. So two shifts give a pair of 16-bit factors.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.ir.operators import Operator
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import BlockScales, DType, TensorType

BLOCK = 32
BITS = {"int8 blocks": 8, "int4": 4}


@dataclass(frozen=True)
class QuantizeBlocks(Operator):
    bits: int

    @property
    def label(self) -> str:
        return "roundtoblocks"  # Saved programs name their packed weights after this.

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        self.require(x.rank == 3 and x.dtype is DType.F32 and x.shape[1] % BLOCK == 0, "whole blocks", operands)
        return TensorType(x.shape, DType.I8, BlockScales(1, BLOCK, DType.BF16, self.bits))


def block_bytes(bits: int, width: int) -> int:
    return width * (4 * bits + DType.BF16.size)


def decode_blocks(memory: NDArray[np.uint8], kind: TensorType) -> NDArray[Any]:
    """The float32 elements that a buffer stands for, flat."""
    assert kind.scales
    bits, width = kind.scales.bits, typical(kind.shape[2])
    blocks = memory[: typical(kind.nbytes)].view(np.int16).reshape(-1, block_bytes(bits, width) // 2)
    halves = blocks[:, :-width].reshape(-1, bits, 1, width, 2).swapaxes(3, 4)
    fields = (halves << np.arange(16 - bits, -1, -bits, dtype=np.int16).reshape(-1, 1, 1)) >> (16 - bits)
    scales = (blocks[:, -width:].astype(np.int32) << 16).view(np.float32)
    elements: NDArray[Any] = fields.reshape(-1, BLOCK, width).astype(np.float32) * scales[:, None]
    return elements.reshape(-1)
