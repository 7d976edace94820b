"""The step loop of a call that returns to Python between steps: for host steps, or so that an observer can look."""

import abc
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import InvalidGraph
from tensorglass.ir.types import DType
from tensorglass.memory.index_maps import read_view
from tensorglass.program.program import HostStep, Placement, Storage
from tensorglass.runtime.host import Host
from tensorglass.runtime.layout import Layout
from tensorglass.system.signals import deferring_signals


class Observer:
    """Sees one call. The steps are the production kernels on their real buffers, so looking changes no bit."""

    def begin(self, call: "SteppedCall") -> None:
        self.call = call

    def before(self, step: int) -> None:
        pass

    def after(self, step: int) -> None:
        pass

    def end(self, error: BaseException | None) -> None:
        pass


class SteppedCall(abc.ABC):
    """One call, run from Python. A backend's subclass launches the kernels and gives access to the buffers."""

    def __init__(self, layout: Layout, host: Host | None, arguments: Sequence[Any]) -> None:
        self.program = layout.program
        self.layout = layout
        self.host = host
        self.arguments = arguments
        self.objects: dict[int, Any] = {}  # The results of host steps, by buffer.
        self.next_step = 0  # For an observer's `after`: where the call goes on, which a branch or a loop decides.

    @abc.abstractmethod
    def run_kernels(self, first: int, end: int) -> int:
        """Run steps `first..end`. Returns where it stopped: at `end`, past it after a branch, or at a host step."""

    @abc.abstractmethod
    def memory(self, buffer: int) -> NDArray[np.uint8]:
        """Give a buffer's bytes to read. They are valid only until the next step."""

    @abc.abstractmethod
    def write(self, at: Placement, value: NDArray[Any]) -> None:
        """Overwrite a tensor in its buffer."""

    @abc.abstractmethod
    def borrow(self, buffer: int) -> Any:
        """Wrap a buffer as one of the host's tensors, for the length of one step."""

    @abc.abstractmethod
    def adopt(self, buffer: int, tensor: Any, name: str, dtype: DType) -> Any:
        """Make a tensor of the host's the memory of `buffer`. Returns it, or the copy that kernels will read."""

    @abc.abstractmethod
    def timing(self, step: int) -> AbstractContextManager[Any]:
        """Time a host step for the running profile, if there is one."""

    def run(self, observers: Sequence[Observer] = ()) -> dict[int, Any]:
        """Run every step. Returns the host's objects that are outputs, by buffer."""
        begun = []
        try:
            for observer in observers:
                observer.begin(self)
                begun.append(observer)
            self._run_program(observers)
            # The last to begin ends first, so that an error which a check raises at its end is recorded too.
            while begun:
                begun.pop().end(None)
        except BaseException as error:
            for observer in reversed(begun):
                observer.end(error)
            raise
        return self.objects

    def retire(self, first: int, end: int) -> None:
        """Let go of what no step needs once steps `first..end` have run."""
        last_uses = self.program.last_uses
        self.objects = {n: value for n, value in self.objects.items() if last_uses.get(n, end) >= end}

    def shape(self, buffer: int) -> tuple[int, ...]:
        return tuple(map(self.layout.evaluate, self.program.buffers[buffer].type.shape))

    def read(self, at: Placement) -> NDArray[Any]:
        """Copy a tensor out of its buffer."""
        return read_view(self.memory(at.buffer), self.program.buffers[at.buffer].type, at.view, self.layout.sizes)

    def _run_program(self, observers: Sequence[Observer]) -> None:
        """Run all the steps. Ctrl-C may end the call before its first write to an input or state, and else waits."""
        steps = self.program.steps
        writing_steps = steps[self.layout.first_write :]
        if not any(observers or isinstance(step, HostStep) for step in writing_steps):
            self._run_steps(0, len(steps), observers)  # One stretch of kernels makes all the writes.
            return
        reached = self._run_steps(0, self.layout.first_write, observers)
        with deferring_signals():
            self._run_steps(reached, len(steps), observers)

    def _run_steps(self, first: int, stop: int, observers: Sequence[Observer]) -> int:
        """Walk steps `first..stop`, and return where that ended, which after a branch may be past `stop`.

        With no observer, kernels run in stretches, up to the next host step or pause.
        """
        steps = self.program.steps
        number = first
        while number < stop:
            for observer in observers:
                observer.before(number)
            if isinstance(step := steps[number], HostStep):
                with self.timing(number):
                    self.objects[step.buffers[0]] = self._run_host_step(step)
                following = number + 1
            else:
                end = number + 1 if observers else next(pause for pause in self.layout.pauses if pause > number)
                following = self.run_kernels(number, min(end, stop))
            self.next_step = following
            for observer in observers:
                observer.after(number)
            self.retire(number, following)
            number = following
        return number

    def _run_host_step(self, step: HostStep) -> Any:
        if step.function is None:
            return self._run_adoption(step)
        assert self.host is not None
        operands = step.buffers[1:]
        borrowed = {n: self.borrow(n) for n in operands if self.program.buffers[n].storage is not Storage.OBJECT}
        values = [borrowed[n] if n in borrowed else self.objects[n] for n in operands]
        result = self.host.call(step.function, values, self.layout.sizes, self.arguments)
        return self.host.detach(result, list(borrowed.values()))

    def _run_adoption(self, step: HostStep) -> Any:
        """Let kernels read the tensor that a fallback returned, if it has the shape that they were compiled for."""
        result, operand = step.buffers
        name = f"the result of {step.sources[0]}"
        tensor = self.adopt(result, self.objects[operand], name, self.program.buffers[result].type.dtype)
        if tuple(tensor.shape) != (expected := self.shape(result)):
            raise InvalidGraph(f"Tracing gave {name} the shape {list(expected)}, but it is {list(tensor.shape)}.")
        return tensor
