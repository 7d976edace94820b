"""Runs a program that has fallbacks: native stretches, with the host's steps between them."""

from collections.abc import Sequence
from typing import Any, Protocol

from tensorglass.errors import InvalidGraph
from tensorglass.ir.sizes import Symbol
from tensorglass.ir.types import DType
from tensorglass.program.program import HostStep, Storage
from tensorglass.runtime.executable import Executable, Frame
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.tensors import Tensors


class Host(Protocol):
    """The framework that runs what no kernel does. The frontend provides it."""

    tensors: Tensors

    def borrow(self, address: int, shape: tuple[int, ...], dtype: DType) -> Any:
        """A tensor over our memory, for the length of one step."""

    def call(self, function: int, operands: list[Any], sizes: dict[Symbol, int], arguments: Sequence[Any]) -> Any: ...

    def detach(self, result: Any, borrowed: list[Any]) -> Any:
        """`result`, with a copy in place of any tensor that shares memory with one of `borrowed`."""


class HostedRun:
    def __init__(self, executable: Executable, host: Host) -> None:
        self.executable, self.host, self.program = executable, host, executable.program
        last_use = {n: number for number, step in enumerate(self.program.steps) for n in step.buffers}
        self._expiry = {n: number for n, number in last_use.items() if n not in self.program.outputs}

    def __call__(self, frame: Frame, layout: Layout, arguments: Sequence[Any]) -> dict[int, Any]:
        """Run every step. Returns the host's objects that are outputs, by buffer."""
        objects: dict[int, Any] = {}
        steps, number = self.program.steps, 0
        while number < len(steps):
            step = steps[number]
            if isinstance(step, HostStep):
                objects[step.buffers[0]] = self.run_step(step, frame, layout, objects, arguments)
                number += 1
            else:
                number = self.executable.run(frame, number, next(pause for pause in layout.pauses if pause > number))
            objects = {n: value for n, value in objects.items() if self._expiry.get(n, number) >= number}
        return objects

    def run_step(
        self, step: HostStep, frame: Frame, layout: Layout, objects: dict[int, Any], arguments: Sequence[Any]
    ) -> Any:
        host, (result, *operands) = self.host, step.buffers
        buffers, slots = self.program.buffers, layout.slots

        def shape(n: int) -> tuple[int, ...]:
            return tuple(map(layout.evaluate, buffers[n].type.shape))

        if step.function is None:
            name = f"the result of {step.sources[0]}"
            tensor = objects[operands[0]]
            host.tensors.validate(tensor, name, buffers[result].type.dtype, written=False)
            tensor = host.tensors.conform(tensor, buffers[result].type.dtype)
            if tuple(tensor.shape) != shape(result):
                raise InvalidGraph(
                    f"Tracing gave {name} the shape {list(shape(result))}, but it is {list(tensor.shape)}."
                )
            frame.words[slots[result]] = host.tensors.address(tensor)
            return tensor
        borrowed = {
            n: host.borrow(frame.words[slots[n]] + layout.offsets[n], shape(n), buffers[n].type.dtype)
            for n in operands
            if buffers[n].storage is not Storage.OBJECT
        }
        values = [borrowed[n] if n in borrowed else objects[n] for n in operands]
        return host.detach(host.call(step.function, values, layout.sizes, arguments), list(borrowed.values()))
