"""A stepped call whose buffers lie in this process's memory."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.ir.types import DType
from tensorglass.memory.index_maps import write_view
from tensorglass.program.abi import WORD, CallField, Timestamp
from tensorglass.program.program import Placement, SizeStep
from tensorglass.runtime.host import Host
from tensorglass.runtime.native.executable import NativeExecutable
from tensorglass.runtime.native.frame import CallFrame
from tensorglass.runtime.native.step_table import NativeLayout
from tensorglass.runtime.stepping import SteppedCall
from tensorglass.system import clock
from tensorglass.system.pages import bytes_at


class NativeCall(SteppedCall):
    """Runs a frame's steps a few at a time. Observers and the host see the real buffers, not copies."""

    layout: NativeLayout

    def __init__(
        self,
        executable: NativeExecutable,
        frame: CallFrame,
        layout: NativeLayout,
        host: Host | None,
        arguments: Sequence[Any],
    ) -> None:
        super().__init__(layout, host, arguments)
        self.executable = executable
        self.frame = frame

    def run_kernels(self, first: int, end: int) -> int:
        if self.layout.pool_size > 1:  # A fallback may have changed the floating-point mode.
            self.frame.words[CallField.POOL] = self.executable.pool.workers(self.layout.pool_size)
        stopped = self.executable.run(self.frame, first, end)
        self.follow_late_sizes(first, end)
        return stopped

    def follow_late_sizes(self, first: int, end: int) -> None:
        """Bring the layout up to date, if steps `first..end` may have read a late size."""
        if self.program.late_sizes and any(isinstance(step, SizeStep) for step in self.program.steps[first:end]):
            self.layout = self.frame.current_layout()

    def address(self, buffer: int) -> int:
        address: int = self.frame.words[self.layout.slots[buffer]] + self.layout.offsets[buffer]
        return address

    def memory(self, buffer: int) -> NDArray[np.uint8]:
        return bytes_at(self.address(buffer), self.layout.evaluate(self.program.buffers[buffer].type.nbytes))

    def write(self, at: Placement, value: NDArray[Any]) -> None:
        write_view(self.memory(at.buffer), self.program.buffers[at.buffer].type, at.view, self.layout.sizes, value)

    def borrow(self, buffer: int) -> Any:
        assert self.host is not None
        return self.host.borrow(self.address(buffer), self.shape(buffer), self.program.buffers[buffer].type.dtype)

    def adopt(self, buffer: int, tensor: Any, name: str, dtype: DType) -> Any:
        assert self.host is not None
        tensors = self.host.tensors
        tensors.validate(tensor, name, dtype, written=False)
        tensor = tensors.conform(tensor, dtype)
        self.frame.words[self.layout.slots[buffer]] = tensors.address(tensor)
        return tensor

    @contextlib.contextmanager
    def timing(self, step: int) -> Iterator[None]:
        self._stamp(step, Timestamp.START)
        yield
        self._stamp(step, Timestamp.JOINED)

    def _stamp(self, step: int, word: Timestamp) -> None:
        """Write the time into the trace buffer, as generated code does for a kernel."""
        if trace := self.frame.words[CallField.TRACE]:
            ctypes.c_int64.from_address(trace + (step * len(Timestamp) + word) * WORD).value = clock.now()
