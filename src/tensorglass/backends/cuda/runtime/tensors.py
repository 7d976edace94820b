"""PyTorch's tensors on one device, as the runtime sees them."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from tensorglass.errors import InputError
from tensorglass.ir.types import DType
from tensorglass.runtime.pytorch.tensors import TORCH_DTYPES, TorchTensors


class DeviceTensors(TorchTensors):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def key(self, x: Any) -> Hashable:
        if type(x) not in (Tensor, torch.nn.Parameter):
            return x if type(x) is int else None
        is_plain = x.device == self.device and x.layout is torch.strided and not x.is_nested and x.is_contiguous()
        is_readable = is_plain and not x.is_neg() and not (x.requires_grad and torch.is_grad_enabled())
        return (x.dtype, x.shape) if is_readable and (x.data_ptr() or not x.numel()) else None

    def check_device(self, x: Tensor, name: str) -> None:
        if x.device != self.device and not (x.is_cpu and x.dim() == 0):  # PyTorch too lets a single number in.
            raise InputError(f"Input '{name}' should be on {self.device}, but is on {x.device}. Move it with .to().")

    def conform(self, x: Any, dtype: DType) -> Any:
        return super().conform(x, dtype).to(self.device)

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        return functools.partial(torch.empty_strided, shape, strides, dtype=TORCH_DTYPES[dtype], device=self.device)
