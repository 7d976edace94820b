"""The interface through which the runtime uses a GPU. Tests put a simulation behind it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorglass.ir.sizes import Symbol
from tensorglass.ir.types import DType
from tensorglass.program.program import Code
from tensorglass.runtime.tensors import TensorAdapter

# Bytes on the device, which can be sliced. When the last reference goes, they are freed in their stream's order.
Memory = Any
Bytes = NDArray[np.uint8]
# Launches one kernel, given the step's buffers, its fault record, its sizes and its number of programs.
KernelLauncher = Callable[[Sequence[Memory], Memory, dict[Symbol, int], int], None]


class CaptureFailed(Exception):
    """A graph could not be captured. Nothing that it had queued has run."""


class GraphPool(Protocol):
    """The memory in which the libraries keep their scratch space, for all the graphs that one stream replays."""

    size: int

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Capture what `work` queues as a CUDA graph, and return a function that replays it on the pool's stream.

        The libraries can't initialize during a capture, so this thread must have done the same work before.
        """


class DeviceDriver(Protocol):
    """Memory, kernel launches, graph capture and events on one GPU. Work is queued on the thread's current stream."""

    device: int
    tensors: TensorAdapter

    def using(self) -> AbstractContextManager[Any]:
        """Make this GPU the calling thread's current device, for the length of a `with` block."""

    def stream(self) -> int:
        """Return the handle of the calling thread's current stream."""

    def settings(self) -> Hashable:
        """Return the user's global settings that a captured graph would freeze, such as whether TF32 is allowed."""

    def allocate(self, size: int) -> Memory: ...

    def share(self, memory: Memory) -> None:
        """Record that the current stream uses memory from another stream, so that freeing it waits for both."""

    def bytes_of(self, tensor: Any) -> Memory:
        """View a dense tensor's memory as bytes."""

    def tensor_over(self, memory: Memory, shape: Sequence[int], dtype: DType) -> Any:
        """View device memory as a row-major tensor."""

    def adopt(self, tensor: Any) -> Any:
        """Move the tensor that a fallback returned to this device. Any other object is returned unchanged."""

    def is_persistent(self, tensor: Any) -> bool:
        """Tell whether the next call is likely to pass the same memory again, as it does with a parameter."""

    def copy(self, targets: Sequence[Memory], sources: Sequence[Memory]) -> None:
        """Queue a device-to-device copy from each source to its target."""

    def clear(self, memory: Memory) -> None:
        """Queue filling `memory` with zeros."""

    def upload(self, memory: Memory, data: Bytes) -> None:
        """Queue a copy from the host to the device. The caller may change `data` as soon as this returns."""

    def download(self, memory: Memory) -> Bytes:
        """Copy device memory to the host, which waits for all the work queued on the current stream."""

    def load(self, code: Code, dtypes: Sequence[DType], is_library: bool) -> KernelLauncher:
        """Turn a step's code, which is a Triton kernel or a library call, into a function that launches it."""

    def graph_pool(self) -> GraphPool | None:
        """Give the pool of the current stream's CUDA graphs, or None if this driver has no graphs."""

    def is_capturing(self) -> bool:
        """Tell whether the engine's caller is capturing a CUDA graph of its own on the current stream."""

    def mark(self) -> Any:
        """Record a CUDA event at the end of the current stream, and return it."""

    def wait_for(self, mark: Any) -> None:
        """Block the calling thread until the GPU has reached an event from `mark`."""

    def nanoseconds_between(self, first: Any, last: Any) -> int:
        """Return the GPU's time between two events from `mark`."""

    def synchronize(self) -> None:
        """Wait for all the device's streams."""
