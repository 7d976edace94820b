"""Reads a model's own tensors back from the block in which they are packed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.ir.blocks import decode_blocks
from tensorglass.ir.operators import ViewOp
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import DType, TensorType
from tensorglass.memory.index_maps import read_view

Block = NDArray[np.uint8]
# A model's weights and its initial state, by name. A mapping may make each array only when it is asked for.
Weights = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class TensorLocation:
    """Where a tensor lies in a block: it is a `view` of the buffer at `offset`, or with no view that whole buffer.

    If it is `quantized`, the stored values stand for float32 ones, once they are multiplied by any `scale`.
    """

    offset: int
    type: TensorType
    view: ViewOp | None = None
    quantized: bool = False
    scale: "TensorLocation | None" = None


TensorLocations = dict[str, TensorLocation]


class StoredTensors(Mapping[str, NDArray[Any]]):
    """The tensors in a block, by name. A packed one is unpacked, into a copy, when it is asked for.

    A block that is shared with other programs is given as its buffers, by offset.
    """

    def __init__(self, block: Block | dict[int, Block], locations: TensorLocations) -> None:
        self._block = block
        self._locations = locations

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._read(self._locations[name])

    def __contains__(self, name: object) -> bool:
        return name in self._locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)

    def _read(self, at: TensorLocation) -> NDArray[Any]:
        memory = self._block[at.offset] if isinstance(self._block, dict) else self._block[at.offset :]
        if at.view is None:
            elements = memory[: typical(at.type.nbytes)].view(at.type.dtype.numpy)
            return elements.reshape([*map(typical, at.type.shape)])
        if at.type.scales:
            decoded = decode_blocks(memory, at.type).view(np.uint8)
            return read_view(decoded, TensorType(at.type.shape, DType.F32), at.view, {})
        array = read_view(memory, at.type, at.view, {})
        if at.quantized:
            array = array.astype(np.float32)
        return array * self._read(at.scale) if at.scale else array
