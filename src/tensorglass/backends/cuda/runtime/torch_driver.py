"""Implements `DeviceDriver` with PyTorch, for a GPU and for Triton's interpreter."""

import abc
import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorglass.backends.cuda.driver import Bytes, DeviceDriver, GraphPool, KernelLauncher
from tensorglass.backends.cuda.runtime.capture import pool_of
from tensorglass.backends.cuda.runtime.libraries import LibraryLauncher, cudnn_may_use_tf32
from tensorglass.backends.cuda.runtime.tensors import DeviceTensors
from tensorglass.errors import OutOfMemory, UnsupportedSystem
from tensorglass.ir.types import DType
from tensorglass.program.program import Code
from tensorglass.runtime.pytorch.tensors import TORCH_DTYPES
from tensorglass.runtime.tensors import TensorAdapter
from tensorglass.system import clock
from tensorglass.system.locks import Lock

# Makes the launcher of a Triton kernel, given its code and its buffers' types.
KernelLoader = Callable[[Code, Sequence[DType]], KernelLauncher]

# The interpreter patches Triton's modules while a kernel runs.
_ONE_AT_A_TIME = Lock()


class _TorchDriver(DeviceDriver):
    """The part of a driver that is the same on any of PyTorch's devices: memory, copies and loading kernels."""

    def __init__(self, torch_device: torch.device, deterministic: bool, load_kernel: KernelLoader) -> None:
        self.device = torch_device.index or 0
        self.tensors: TensorAdapter = DeviceTensors(torch_device)
        self._torch_device = torch_device
        self._deterministic = deterministic
        self._load_kernel = load_kernel

    def settings(self) -> Hashable:
        matmul = torch.backends.cuda.matmul
        cudnn = torch.backends.cudnn
        reductions = (matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction)
        determinism = (cudnn.deterministic, torch.are_deterministic_algorithms_enabled())
        return matmul.fp32_precision, cudnn_may_use_tf32(), cudnn.enabled, reductions, determinism

    def allocate(self, size: int) -> Tensor:
        try:
            with torch.inference_mode(False):  # A later call may write to it outside that mode.
                return torch.empty(size, dtype=torch.uint8, device=self._torch_device)
        except torch.OutOfMemoryError as error:
            raise OutOfMemory(f"The GPU has no room for {size:,} more bytes.") from error

    def bytes_of(self, tensor: Tensor) -> Tensor:
        return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)

    def tensor_over(self, memory: Tensor, shape: Sequence[int], dtype: DType) -> Tensor:
        return memory.view(TORCH_DTYPES[dtype]).view(list(shape))

    def adopt(self, tensor: Any) -> Any:
        return tensor.to(self._torch_device) if isinstance(tensor, Tensor) else tensor

    def is_persistent(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.nn.Parameter)

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        if targets:
            with torch.inference_mode():  # In this mode any tensor may be written to.
                torch._foreach_copy_(list(targets), list(sources))

    def clear(self, memory: Tensor) -> None:
        memory.zero_()

    def upload(self, memory: Tensor, data: Bytes) -> None:
        staging = self._staging(len(data))
        staging.numpy()[:] = data
        with torch.inference_mode():
            memory.copy_(staging, non_blocking=True)

    def download(self, memory: Tensor) -> Bytes:
        staging = self._staging(len(memory)).copy_(memory, non_blocking=True)
        self.wait_for(self.mark())
        data: Bytes = staging.numpy()
        return data

    def load(self, code: Code, dtypes: Sequence[DType], is_library: bool) -> KernelLauncher:
        return LibraryLauncher(code, self._deterministic) if is_library else self._load_kernel(code, dtypes)

    @abc.abstractmethod
    def _staging(self, size: int) -> Tensor:
        """Allocate a staging buffer on the host, for a copy to or from the device."""


class InterpretedDriver(_TorchDriver):
    """A driver that runs kernels on the CPU in Triton's interpreter. It is synchronous, and has no graphs."""

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        with _ONE_AT_A_TIME.held, np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
            yield

    def stream(self) -> int:
        return 0

    def share(self, memory: Tensor) -> None:
        pass

    def _staging(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def graph_pool(self) -> GraphPool | None:
        return None

    def is_capturing(self) -> bool:
        return False

    def mark(self) -> Any:
        return clock.now()

    def wait_for(self, mark: Any) -> None:
        pass

    def nanoseconds_between(self, first: Any, last: Any) -> int:
        return int(last - first)

    def synchronize(self) -> None:
        pass


class CudaDriver(_TorchDriver):
    """The driver for a real GPU, which uses PyTorch's allocator, streams and events."""

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            yield

    def stream(self) -> int:
        return int(torch.cuda.current_stream(self.device).cuda_stream)

    def share(self, memory: Tensor) -> None:
        memory.record_stream(torch.cuda.current_stream(self.device))

    def _staging(self, size: int) -> Tensor:
        """Allocate pinned host memory. PyTorch does not reuse it until the copies that use it are done."""
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def graph_pool(self) -> GraphPool | None:
        has_pools = torch.cuda.get_allocator_backend() == "native"
        return pool_of(self.device, self.stream()) if has_pools else None

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def wait_for(self, mark: Any) -> None:
        mark.synchronize()

    def nanoseconds_between(self, first: Any, last: Any) -> int:
        return int(first.elapsed_time(last) * 1e6)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)


def has_gpu() -> bool:
    return torch.cuda.is_available()


def make_driver(device: int, deterministic: bool, is_interpreting: bool, load_kernel: KernelLoader) -> DeviceDriver:
    """Make the driver for GPU number `device`, or the one for Triton's interpreter."""
    if is_interpreting:
        return InterpretedDriver(torch.device("cpu"), deterministic, load_kernel)
    if not has_gpu():
        raise UnsupportedSystem(
            "This engine is for a GPU, and PyTorch finds none. Compile or load it with target='cpu'."
        )
    return CudaDriver(torch.device("cuda", device), deterministic, load_kernel)
