"""The runtime's adapter for PyTorch's tensors, and conversions to and from NumPy."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorglass.errors import InputError
from tensorglass.ir.types import DType
from tensorglass.runtime.tensors import NeedsGradients, check_integers_fit, wrong_dtype
from tensorglass.system.pages import prefer_huge_pages

TORCH_DTYPES: dict[DType, torch.dtype] = {x: getattr(torch, x.label) for x in DType if hasattr(torch, x.label)}
# The types that are native in a PyTorch model. PyTorch has few operators, and no promotion, for the wide unsigned ones.
DTYPES = {
    theirs: ours
    for ours, theirs in TORCH_DTYPES.items()
    if ours not in (DType.U16, DType.U32, DType.U64) and not ours.is_sub_byte
}

_PLAIN = (Tensor, torch.nn.Parameter)
_INTEGERS = {TORCH_DTYPES[dtype] for dtype in DType if dtype.is_integer}
_STRIDED = torch.strided
_grad_enabled = torch.is_grad_enabled
# Inductor's own allocator, which skips the dispatcher and so takes a third of the time of `torch.empty`.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
# glibc maps a block of this size afresh each time, and faulting in its small pages takes longer than filling them.
_MIN_MAPPED_BYTES = 32 << 20


def _empty_on_huge_pages(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    x: Tensor = _empty_strided(shape, strides, dtype)
    prefer_huge_pages(x.data_ptr(), x.untyped_storage().nbytes())
    return x


class TorchTensors:
    """The `TensorAdapter` for PyTorch's tensors on the CPU."""

    allocation_errors: tuple[type[Exception], ...] = (MemoryError, RuntimeError)
    address = staticmethod(Tensor.data_ptr)

    def key(self, x: Any) -> Hashable:
        if type(x) not in _PLAIN:
            return x if type(x) is int else None
        try:
            readable = x.is_cpu and x.is_contiguous() and not x.is_neg() and _has_memory(x)
            return (x.dtype, x.shape) if readable and not (x.requires_grad and _grad_enabled()) else None
        except RuntimeError:  # Sparse, nested and wrapped tensors refuse such questions.
            return None

    def validate(self, x: Any, name: str, dtype: DType, written: bool) -> None:
        if not isinstance(x, Tensor):
            raise InputError(f"Input '{name}' should be a tensor, but is a {type(x).__name__}.")
        self.check_device(x, name)
        if x.layout is not _STRIDED or x.is_nested:
            layout = "nested" if x.is_nested else x.layout
            raise InputError(f"Input '{name}' should be a dense tensor, but is {layout}. Make it dense first.")
        if x.requires_grad and _grad_enabled():
            raise NeedsGradients(f"input '{name}' requires grad")
        if torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python) or not _readable(x):
            raise InputError(
                f"Input '{name}' should be a tensor that holds its own elements, but this {type(x).__name__} does not."
            )
        if x.dtype is not TORCH_DTYPES[dtype]:
            given = str(x.dtype).removeprefix("torch.")
            if not (dtype.is_integer and x.dtype in _INTEGERS) or written:
                raise wrong_dtype(name, dtype, given, f".to(torch.{dtype})")
            values = x.cpu().numpy()
            check_integers_fit(name, dtype, given, (int(values.min(initial=0)), int(values.max(initial=0))))

    def check_device(self, x: Tensor, name: str) -> None:
        if not x.is_cpu:
            raise InputError(f"Input '{name}' should be on the CPU, but is on {x.device}. Move it with .cpu().")

    def conform(self, x: Any, dtype: DType) -> Any:
        plain = x if type(x) in _PLAIN else x.as_subclass(Tensor)
        return plain.to(TORCH_DTYPES[dtype]).resolve_neg().contiguous()

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        empty = _empty_on_huge_pages if math.prod(shape) * dtype.size >= _MIN_MAPPED_BYTES else _empty_strided
        return functools.partial(empty, shape, strides, TORCH_DTYPES[dtype])

    def may_overlap(self, x: Any, y: Any) -> bool:
        (a, b) = _span(x)
        (c, d) = _span(y)
        return max(a, c) < min(b, d)

    def fills_storage(self, x: Any) -> bool:
        return bool(x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes)

    def write_back(self, x: Any, updated: Any) -> None:
        if updated is not x:
            with torch.inference_mode(x.is_inference()), torch.no_grad():
                x.copy_(updated)
        elif not x.is_inference():
            torch.autograd.graph.increment_version(x)


TORCH = TorchTensors()


def _has_memory(x: Tensor) -> bool:
    """Whether a tensor has an address. Offloading resizes a storage under its tensor, which leaves it none."""
    return bool(x.data_ptr() > x.storage_offset() * x.itemsize or not x.numel())


def _readable(x: Tensor) -> bool:
    """Whether all of a tensor's elements lie within its storage."""
    try:
        first, end = _span(x)
        storage = x.untyped_storage()
        return _has_memory(x) and (first == end or end <= storage.data_ptr() + storage.nbytes())
    except RuntimeError:
        return False


def _span(x: Tensor) -> tuple[int, int]:
    """Give the address of a tensor's first element, and the one just past its last."""
    if not x.numel():
        return x.data_ptr(), x.data_ptr()
    last = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize


def from_numpy(array: NDArray[Any]) -> Tensor:
    """Wrap an array as a tensor. It is copied only if it is read-only or has a negative stride."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array if array.flags.writeable and min(array.strides, default=0) >= 0 else array.copy())


def to_numpy(x: Tensor) -> NDArray[Any]:
    """Wrap a tensor as an array, bfloat16 included. A GPU's tensor is copied."""
    x = x.detach().cpu()
    return x.view(torch.int16).numpy().view(DType.BF16.numpy) if x.dtype is torch.bfloat16 else x.numpy()


def gpu_of(values: Iterable[Any]) -> int | None:
    """Find the one GPU that any of these tensors are on. None if all are on the CPU."""
    devices = sorted({x.device.index or 0 for x in values if isinstance(x, Tensor) and x.is_cuda})
    if len(devices) > 1:
        raise InputError(f"The model's tensors are on the GPUs {devices}, and one engine runs on one.")
    return devices[0] if devices else None


def device_of(gpu: int | None) -> torch.device:
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
