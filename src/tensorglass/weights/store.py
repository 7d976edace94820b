"""Reads a model's own tensors back from the block in which they are packed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.ir.blocks import decode_blocks
from tensorglass.ir.operators import ViewOp
from tensorglass.ir.sizes import interval, typical
from tensorglass.ir.types import DType, TensorType
from tensorglass.memory.index_maps import read_view
from tensorglass.weights.sources import Box, WeightSource, slices_of, view_of_box
from tensorglass.weights.sources import Weights as Weights

Block = NDArray[np.uint8]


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

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(typical, (self.view or self.type).shape))


TensorLocations = dict[str, TensorLocation]


class StoredTensors(WeightSource):
    """The tensors in a block, by name. A packed one is unpacked, into a copy, when it is asked for.

    A block that is shared with other programs is given as its buffers, by offset.
    """

    def __init__(self, block: Block | dict[int, Block], locations: TensorLocations) -> None:
        self._block = block
        self._locations = locations

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.part(name, ())

    def part(self, name: str, box: Box) -> NDArray[Any]:
        return self._read(self._locations[name], box)

    def __contains__(self, name: object) -> bool:
        return name in self._locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)

    def _read(self, at: TensorLocation, box: Box) -> NDArray[Any]:
        memory = self._block[at.offset] if isinstance(self._block, dict) else self._block[at.offset :]
        if at.view is None:
            whole = memory[: typical(at.type.nbytes)].view(at.type.dtype.numpy).reshape(at.shape)
            return whole[slices_of(box)] if box else whole
        view = view_of_box(at.view, box) if box else at.view
        if at.type.scales:
            return _read_blocks(memory, at.type, view)
        array = read_view(memory, at.type, view, {})
        if at.quantized:
            array = array.astype(np.float32)
        return array * self._read(at.scale, box) if at.scale else array


def _read_blocks(memory: Block, kind: TensorType, view: ViewOp) -> NDArray[Any]:
    """Dequantize a view of block-quantized panels. Only the panels that it reaches are decoded."""
    panel, *within_panel = view.index
    low, high = interval(panel)
    first = int(max(low, 0))
    end = int(min(high + 1, typical(kind.shape[0])))
    panel_bytes = typical(replace(kind, shape=(1, *kind.shape[1:])).nbytes)
    reached = replace(kind, shape=(end - first, *kind.shape[1:]))
    decoded = decode_blocks(memory[first * panel_bytes :], reached).view(np.uint8)
    moved = ViewOp((panel - first, *within_panel), view.shape)
    return read_view(decoded, TensorType(reached.shape, DType.F32), moved, {})
