"""A call on a GPU that launches its steps one by one: the first at a shape, or one that has to pause."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.backends.cuda.runtime.executable import DeviceExecutable, DeviceFrame
from tensorglass.events.gpu import StepWatch
from tensorglass.ir.types import DType
from tensorglass.program.abi import Timestamp
from tensorglass.program.program import HostStep, Placement
from tensorglass.runtime.host import Host
from tensorglass.runtime.stepping import Observer, SteppedCall
from tensorglass.runtime.tensors import write_view


class DeviceCall(SteppedCall):
    """What observers read comes through pinned memory, on the call's own stream."""

    def __init__(
        self,
        executable: DeviceExecutable,
        host: Host | None,
        frame: DeviceFrame,
        arguments: Sequence[Any],
        watch: StepWatch | None,
    ) -> None:
        self.executable, self.program, self.host = executable, executable.program, host
        self.layout, self.arguments, self.objects = frame.layout, arguments, {}
        self._device, self._frame, self._watch, self._driver = executable, frame, watch, executable.driver

    def run(self, observers: Sequence[Observer] = ()) -> dict[int, Any]:
        self._device.clear_faults(self._frame)
        return super().run(observers)

    def run_native(self, first: int, end: int) -> int:
        stopped = self._device.launch(self._frame, first, end, self._watch)
        self._device.raise_fault(self._frame, range(first, stopped))
        return stopped

    def run_host(self, step: HostStep) -> Any:
        is_shown = self._watch is not None and (step.reason or step.is_library)
        number = next(n for n, other in enumerate(self.program.steps) if other is step) if is_shown else 0
        with self._watch(number) if self._watch and is_shown else contextlib.nullcontext():
            return super().run_host(step)

    def adopt(self, buffer: int, tensor: Any, name: str, dtype: DType) -> Any:
        tensors, tensor = self._driver.tensors, self._driver.adopt(tensor)
        tensors.validate(tensor, name, dtype, written=False)
        self._frame.buffers[buffer] = self._driver.bytes_of(tensor := tensors.conform(tensor, dtype))
        return tensor

    def borrow(self, buffer: int) -> Any:
        return self._driver.tensor_over(
            self._frame.buffers[buffer], self.shape(buffer), self.program.buffers[buffer].type.dtype
        )

    def memory(self, buffer: int) -> NDArray[np.uint8]:
        """A copy."""
        return self._driver.download(self._frame.buffers[buffer])

    def write(self, at: Placement, value: NDArray[Any]) -> None:
        memory = self.memory(at.buffer)
        write_view(memory, self.program.buffers[at.buffer].type, at.view, self.layout.sizes, value)
        self._driver.upload(self._frame.buffers[at.buffer], memory)

    def _stamp(self, step: int, word: Timestamp) -> None:
        """The GPU's tracer keeps the time."""
