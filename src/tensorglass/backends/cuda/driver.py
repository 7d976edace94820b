"""All that the runtime asks of a GPU. Work is queued on the calling thread's current stream."""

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
# Takes the step's buffers, its record of faults, its sizes and its number of tasks.
KernelLauncher = Callable[[Sequence[Memory], Memory, dict[Symbol, int], int], None]


class DeviceDriver(Protocol):
    device: int
    tensors: TensorAdapter

    def using(self) -> AbstractContextManager[Any]:
        """Makes this the thread's device."""

    def stream(self) -> int: ...

    def settings(self) -> Hashable:
        """Whatever a captured graph would keep, and the user may change, such as the leave to use TF32."""

    def allocate(self, size: int) -> Memory: ...

    def share(self, memory: Memory) -> None:
        """Memory of another stream's is used on this one too, so freeing it must wait for both."""

    def bytes_of(self, tensor: Any) -> Memory:
        """Of a dense tensor."""

    def tensor_over(self, memory: Memory, shape: Sequence[int], dtype: DType) -> Any: ...

    def adopt(self, tensor: Any) -> Any:
        """A fallback's result, on this device."""

    def lasts(self, tensor: Any) -> bool:
        """Whether the next call is likely to bring the same memory, as it does with a parameter."""

    def copy(self, targets: Sequence[Memory], sources: Sequence[Memory]) -> None: ...

    def clear(self, memory: Memory) -> None: ...

    def upload(self, memory: Memory, data: Bytes) -> None:
        """`data` may change as soon as this returns."""

    def download(self, memory: Memory) -> Bytes:
        """Waits for the stream."""

    def load(self, code: Code, dtypes: Sequence[DType], is_library: bool) -> KernelLauncher: ...

    def can_capture(self) -> bool: ...

    def is_capturing(self) -> bool:
        """Whether the caller is capturing a graph of its own."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Runs `work` once to warm up, and records it. The result replays it."""

    def mark(self) -> Any:
        """A point in the stream."""

    def wait_for(self, mark: Any) -> None: ...

    def nanoseconds_between(self, first: Any, last: Any) -> int: ...

    def synchronize(self) -> None:
        """Waits for all the device's streams."""
