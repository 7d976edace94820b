"""Traces RoPE that a model writes with complex numbers, for which there are no kernels, as real arithmetic."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class _Complex:
    """A stand-in for a complex tensor, with the operations that rotating queries and keys takes."""

    real: Tensor
    imag: Tensor

    @property
    def device(self) -> torch.device:
        return self.real.device

    def __mul__(self, other: "_Complex | Tensor | float") -> "_Complex":
        if not isinstance(other, _Complex):
            return _Complex(self.real * other, self.imag * other)
        real = self.real * other.real - self.imag * other.imag
        return _Complex(real, self.real * other.imag + self.imag * other.real)

    def __getitem__(self, index: Any) -> "_Complex":
        return _Complex(self.real[index], self.imag[index])

    def unsqueeze(self, dim: int) -> "_Complex":
        return _Complex(self.real.unsqueeze(dim), self.imag.unsqueeze(dim))

    def to(self, device: torch.device) -> "_Complex":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.view_as_real:
            return torch.stack([args[0].real, args[0].imag], -1)
        return NotImplemented


class ComplexAsReal(TorchFunctionMode):
    """A mode in which `polar` and `view_as_complex` give pairs of real tensors."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.polar:
            magnitude, angle = args
            return _Complex(magnitude * angle.cos(), magnitude * angle.sin())
        if function is torch.view_as_complex:
            return _Complex(*args[0].unbind(-1))
        return function(*args, **(kwargs or {}))
