"""A PyTorch model's weights as the arrays that the compiler reads."""

from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from tensorglass.memory.views import View
from tensorglass.runtime.pytorch.tensors import DTYPES, TORCH
from tensorglass.weights.lazy import LazyTensor
from tensorglass.weights.sources import Box, WeightSource, slices_of


class TorchWeights(WeightSource):
    """Gives each tensor as a read-only array, over its own memory if that is row-major and on the CPU."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors

    def __getitem__(self, name: str) -> NDArray[Any]:
        tensor = self.tensors[name]
        return _as_array(name, tensor.materialize() if isinstance(tensor, LazyTensor) else tensor)

    def part(self, name: str, box: Box) -> NDArray[Any]:
        tensor = self.tensors[name]
        if isinstance(tensor, LazyTensor):
            return _as_array(name, tensor.stored_part(box))
        return _as_array(name, tensor.detach()[slices_of(box)] if box else tensor)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def _as_array(name: str, tensor: Tensor) -> NDArray[Any]:
    tensor = tensor.detach().cpu()
    dtype = DTYPES[tensor.dtype]
    TORCH.validate(tensor, name, dtype, written=False)
    tensor = TORCH.conform(tensor, dtype)
    # Not `tensor.numpy()`, after which PyTorch would refuse for good to resize the user's storage.
    return View(tensor, tensor, tensor.data_ptr(), tuple(tensor.shape), None, dtype.numpy, "cpu", True).numpy()
