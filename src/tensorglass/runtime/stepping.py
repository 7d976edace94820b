"""A call that returns to Python between steps: for the host's steps, or so that an observer can look."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import InvalidGraph
from tensorglass.events import tracing
from tensorglass.ir.types import DType
from tensorglass.program.abi import WORD, CallField, Timestamp
from tensorglass.program.program import HostStep, Placement, Storage
from tensorglass.runtime.host import Host
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.native.executable import CallFrame, NativeExecutable
from tensorglass.runtime.tensors import read_view, write_view


class Observer:
    """Sees one call. The steps are the production kernels on their real buffers, so looking changes no bit."""

    def begin(self, call: "SteppedCall") -> None:
        self.call = call

    def before(self, step: int) -> None:
        pass

    def after(self, step: int) -> None:
        pass

    def end(self, error: Exception | None) -> None:
        pass


class SteppedCall:
    def __init__(
        self,
        executable: NativeExecutable,
        host: Host | None,
        frame: CallFrame,
        layout: Layout,
        arguments: Sequence[Any],
    ) -> None:
        self.executable, self.program, self.host = executable, executable.program, host
        self.frame, self.layout, self.arguments = frame, layout, arguments
        self.objects: dict[int, Any] = {}

    def run(self, observers: Sequence[Observer] = ()) -> dict[int, Any]:
        """Run every step. Returns the host's objects that are outputs, by buffer."""
        for observer in observers:
            observer.begin(self)
        try:
            self._run_steps(observers)
        except Exception as error:
            for observer in observers:
                observer.end(error)
            raise
        for observer in observers:
            observer.end(None)
        return self.objects

    def _run_steps(self, observers: Sequence[Observer]) -> None:
        steps, number = self.program.steps, 0
        while number < len(steps):
            for observer in observers:
                observer.before(number)
            if isinstance(step := steps[number], HostStep):
                self._stamp(number, Timestamp.START)
                self.objects[step.buffers[0]], following = self.run_host(step), number + 1
                self._stamp(number, Timestamp.JOINED)
            else:
                end = number + 1 if observers else next(pause for pause in self.layout.pauses if pause > number)
                following = self.run_native(number, end)
            for observer in observers:
                observer.after(number)
            self.retire(number, following)
            number = following

    def _stamp(self, step: int, word: Timestamp) -> None:
        if trace := self.frame.words[CallField.TRACE]:
            ctypes.c_int64.from_address(trace + (step * len(Timestamp) + word) * WORD).value = tracing.now()

    def run_native(self, first: int, end: int) -> int:
        return self.executable.run(self.frame, first, end)

    def retire(self, first: int, end: int) -> None:
        """Let go of what no step needs once these have run."""
        expiry = self.executable.last_uses
        self.objects = {n: value for n, value in self.objects.items() if expiry.get(n, end) >= end}

    def run_host(self, step: HostStep) -> Any:
        host, buffers, (result, *operands) = self.host, self.program.buffers, step.buffers
        assert host is not None
        if step.function is None:
            name, tensor, expected = f"the result of {step.sources[0]}", self.objects[operands[0]], self.shape(result)
            tensor = self.adopt(result, tensor, name, buffers[result].type.dtype)
            if tuple(tensor.shape) != expected:
                raise InvalidGraph(f"Tracing gave {name} the shape {list(expected)}, but it is {list(tensor.shape)}.")
            return tensor
        borrowed = {n: self.borrow(n) for n in operands if buffers[n].storage is not Storage.OBJECT}
        values = [borrowed[n] if n in borrowed else self.objects[n] for n in operands]
        return host.detach(host.call(step.function, values, self.layout.sizes, self.arguments), list(borrowed.values()))

    def adopt(self, buffer: int, tensor: Any, name: str, dtype: DType) -> Any:
        assert self.host is not None
        tensors = self.host.tensors
        tensors.validate(tensor, name, dtype, written=False)
        self.frame.words[self.layout.slots[buffer]] = tensors.address(tensor := tensors.conform(tensor, dtype))
        return tensor

    def borrow(self, buffer: int) -> Any:
        assert self.host is not None
        return self.host.borrow(self.address(buffer), self.shape(buffer), self.program.buffers[buffer].type.dtype)

    def shape(self, buffer: int) -> tuple[int, ...]:
        return tuple(map(self.layout.evaluate, self.program.buffers[buffer].type.shape))

    def address(self, buffer: int) -> int:
        address: int = self.frame.words[self.layout.slots[buffer]] + self.layout.offsets[buffer]
        return address

    def memory(self, buffer: int) -> NDArray[np.uint8]:
        """The buffer itself, which is valid only until the next step."""
        size = self.layout.evaluate(self.program.buffers[buffer].type.nbytes)
        memory: Any = (ctypes.c_uint8 * size).from_address(self.address(buffer)) if size else bytearray()
        return np.frombuffer(memory, np.uint8)

    def read(self, at: Placement) -> NDArray[Any]:
        return read_view(self.memory(at.buffer), self.program.buffers[at.buffer].type, at.view, self.layout.sizes)

    def write(self, at: Placement, value: NDArray[Any]) -> None:
        write_view(self.memory(at.buffer), self.program.buffers[at.buffer].type, at.view, self.layout.sizes, value)
