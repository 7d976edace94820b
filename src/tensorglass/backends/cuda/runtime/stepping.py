"""Runs a call on a GPU step by step, with no CUDA graph: the first call at a shape, or one that has to pause."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.backends.cuda.profiling.tracer import StepWatch
from tensorglass.backends.cuda.runtime.executable import DeviceExecutable, DeviceFrame
from tensorglass.ir.types import DType
from tensorglass.memory.index_maps import write_view
from tensorglass.program.program import HostStep, Placement
from tensorglass.runtime.host import Host
from tensorglass.runtime.stepping import Observer, SteppedCall


class DeviceCall(SteppedCall):
    """One call whose steps are launched from Python, so that fallbacks and observers can run between them.

    Observers read buffers through pinned memory, on the call's own stream.
    """

    def __init__(
        self,
        executable: DeviceExecutable,
        host: Host | None,
        frame: DeviceFrame,
        arguments: Sequence[Any],
        watch: StepWatch | None,
    ) -> None:
        super().__init__(frame.layout, host, arguments)
        self._executable = executable
        self._driver = executable.driver
        self._frame = frame
        self._watch = watch

    def run(self, observers: Sequence[Observer] = ()) -> dict[int, Any]:
        self._executable.clear_faults(self._frame)
        return super().run(observers)

    def run_kernels(self, first: int, end: int) -> int:
        stopped = self._executable.launch(self._frame, first, end, self._watch)
        self._executable.raise_fault(self._frame, range(first, stopped))
        return stopped

    def timing(self, step: int) -> contextlib.AbstractContextManager[Any]:
        """Attribute a host step's GPU work to it in the running profile, if it is a fallback or a library call."""
        running = self.program.steps[step]
        is_bookkeeping = isinstance(running, HostStep) and not running.reason and not running.is_library
        if self._watch is None or is_bookkeeping:
            return contextlib.nullcontext()
        return self._watch(step)

    def adopt(self, buffer: int, tensor: Any, name: str, dtype: DType) -> Any:
        tensors = self._driver.tensors
        tensor = self._driver.adopt(tensor)
        tensors.validate(tensor, name, dtype, written=False)
        tensor = tensors.conform(tensor, dtype)
        self._frame.buffers[buffer] = self._driver.bytes_of(tensor)
        return tensor

    def borrow(self, buffer: int) -> Any:
        dtype = self.program.buffers[buffer].type.dtype
        return self._driver.tensor_over(self._frame.buffers[buffer], self.shape(buffer), dtype)

    def memory(self, buffer: int) -> NDArray[np.uint8]:
        """Copy a buffer's bytes to the host."""
        return self._driver.download(self._frame.buffers[buffer])

    def write(self, at: Placement, value: NDArray[Any]) -> None:
        memory = self.memory(at.buffer)
        write_view(memory, self.program.buffers[at.buffer].type, at.view, self.layout.sizes, value)
        self._driver.upload(self._frame.buffers[at.buffer], memory)
