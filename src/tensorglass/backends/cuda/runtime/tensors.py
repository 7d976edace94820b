"""Adapts PyTorch's tensors on a GPU to the runner, which checks arguments and allocates outputs through it."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from tensorglass.errors import InputError
from tensorglass.ir.types import DType
from tensorglass.runtime.pytorch.tensors import TORCH_DTYPES, TorchTensors


class DeviceTensors(TorchTensors):
    """The `TensorAdapter` for PyTorch's tensors on one device."""

    allocation_errors: tuple[type[Exception], ...] = (MemoryError, torch.OutOfMemoryError)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def key(self, x: Any) -> Hashable:
        """Return the key under which a call's plan is cached, or None if kernels can't read the argument as it is."""
        if type(x) not in (Tensor, torch.nn.Parameter):
            return x if type(x) is int else None
        is_dense = x.device == self.device and x.layout is torch.strided and not x.is_nested and x.is_contiguous()
        if not is_dense or x.is_neg() or (x.requires_grad and torch.is_grad_enabled()):
            return None
        has_storage = x.data_ptr() or not x.numel()
        return (x.dtype, x.shape) if has_storage else None

    def check_device(self, x: Tensor, name: str) -> None:
        if x.device != self.device and not (x.is_cpu and x.dim() == 0):  # PyTorch too lets a single number in.
            raise InputError(f"Input '{name}' should be on {self.device}, but is on {x.device}. Move it with .to().")

    def conform(self, x: Any, dtype: DType) -> Any:
        return super().conform(x, dtype).to(self.device)

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        return functools.partial(torch.empty_strided, shape, strides, dtype=TORCH_DTYPES[dtype], device=self.device)
