"""Holds calibrated weights in 4 bits each until they are packed. This needs PyTorch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorglass.ir.blocks import BLOCK
from tensorglass.weights.sources import Box, WeightSource

LOWEST = -8
HIGHEST = 7


@dataclass(frozen=True)
class RoundedMatrix:
    """A weight `[input, output]` as integers from `LOWEST` to `HIGHEST`, with a scale for each block of inputs."""

    pairs: Tensor  # Each byte holds two inputs' integers, less `LOWEST`. The even input's is in the low half.
    scales: Tensor
    inputs: int
    # Whether the module's own weight is `[output, input]`.
    is_transposed: bool = False

    @staticmethod
    def of(integers: Tensor, scales: Tensor) -> "RoundedMatrix":
        """Pack `integers[input, output]`. `scales[block, output]` are exact in bfloat16."""
        fields = torch.nn.functional.pad((integers - LOWEST).to(torch.uint8), (0, 0, 0, len(integers) % 2))
        return RoundedMatrix(fields[::2] | fields[1::2] << 4, scales.bfloat16(), len(integers))

    def decode(self, box: Box = ()) -> Tensor:
        """Give a part of the module's weight, in float32."""
        whole = ((0, self.inputs), (0, self.pairs.shape[1]))
        inputs, outputs = (box[::-1] if self.is_transposed else box) or whole
        rows = torch.arange(*inputs)
        columns = slice(*outputs)
        shifts = (rows % 2 * 4).to(torch.uint8)
        fields = self.pairs[rows // 2, columns] >> shifts[:, None] & 0xF
        part = fields.float().add_(LOWEST).mul_(self.scales[rows // BLOCK, columns])
        return part.T.contiguous() if self.is_transposed else part


class RoundedWeights(WeightSource):
    """Rounded matrices by the names of the weights that they replace."""

    def __init__(self, matrices: Mapping[str, RoundedMatrix]) -> None:
        self._matrices = matrices

    def part(self, name: str, box: Box) -> NDArray[Any]:
        return self._matrices[name].decode(box).numpy()

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.part(name, ())

    def __contains__(self, name: object) -> bool:
        return name in self._matrices

    def __iter__(self) -> Iterator[str]:
        return iter(self._matrices)

    def __len__(self) -> int:
        return len(self._matrices)
