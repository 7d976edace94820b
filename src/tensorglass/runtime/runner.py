"""Calls a program on the caller's tensors: checks them, allocates the outputs and launches.

Checking is done once for each combination of dtypes and shapes. After that a call is a lookup and one native call.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorglass.errors import InputError
from tensorglass.memory.views import view
from tensorglass.program.program import HostStep, Program, Storage
from tensorglass.program.signature import Signature
from tensorglass.runtime.executable import Executable
from tensorglass.runtime.host import Host, HostedRun
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.tensors import Tensors, check_foreign

# A plan is a table of some kilobytes, and takes about a millisecond to make again.
MAX_PLANS = 256


class NeedsHost(Exception):
    """The arguments are valid, but lie in memory in a way that the program was not traced for. The message says how."""


@dataclass(frozen=True)
class CallPlan:
    layout: Layout
    allocators: list[Callable[[], Any]]


class Runner:
    def __init__(self, program: Program, signature: Signature, host: Host) -> None:
        self.program, self.signature, self.executable = program, signature, Executable(program)
        hosted = any(isinstance(step, HostStep) for step in program.steps)
        self._hosted = HostedRun(self.executable, host) if hosted else None
        self._tensor_positions = [n for n, argument in enumerate(signature.arguments) if argument.dtype]
        self._written = [self._tensor_positions[n] for n in program.mutated]
        self._only_tensors = len(self._tensor_positions) == len(signature.arguments)
        self._memory_matters = bool(self._written) or any(argument.shows_layout for argument in signature.arguments)
        self._plans: dict[Hashable, CallPlan] = {}

    def __call__(self, tensors: Tensors, given: Sequence[Any], weights: int, state: int, threads: int) -> list[Any]:
        arguments = given
        plan = self._plans.get((threads, *map(tensors.key, given)))
        if plan is None or self._memory_matters:
            arguments, plan = self.check(tensors, given, threads)
            self._check_memory(tensors, given)
        inputs = arguments if self._only_tensors else [arguments[n] for n in self._tensor_positions]
        outputs = [allocate() for allocate in plan.allocators]
        executable = self.executable
        frame = executable.begin(plan.layout, weights, state, [*map(tensors.address, (*inputs, *outputs))])
        try:
            if self._hosted is None:
                step = 0
                for pause in plan.layout.pauses:
                    step = executable.run(frame, step, pause)
            else:
                objects, native = self._hosted(frame, plan.layout, arguments), iter(outputs)
                outputs = [objects[n] if n in objects else next(native) for n in self.program.outputs]
        finally:
            executable.idle_frames.append(frame)
        for n in self._written:
            tensors.write_back(given[n], arguments[n])
        return outputs

    def check(self, tensors: Tensors, given: Sequence[Any], threads: int) -> tuple[list[Any], CallPlan]:
        """The arguments as kernels can read them, and the plan for their shapes."""
        arguments, shapes = list(given), []
        for n, argument in enumerate(self.signature.arguments):
            if argument.dtype:
                arguments[n] = tensors.conform(given[n], argument.name, argument.dtype, n in self._written)
            elif argument.foreign_dtype:
                check_foreign(given[n], argument.name, argument.foreign_dtype)
            is_tensor = argument.dtype or argument.foreign_dtype
            shapes.append(tuple(arguments[n].shape) if is_tensor else (given[n],) if argument.shape else ())
        key = (threads, *map(tensors.key, arguments))
        plan = self._plans.get(key) or self._plan(tensors, shapes, threads)
        if None not in key and key not in self._plans:
            if len(self._plans) >= MAX_PLANS:
                self._plans = dict(list(self._plans.items())[MAX_PLANS // 2 :])
            self._plans[key] = plan
        return arguments, plan

    def _check_memory(self, tensors: Tensors, given: Sequence[Any]) -> None:
        for n, m in itertools.product(self._written, self._tensor_positions):
            if n != m and tensors.may_overlap(given[n], given[m]):
                names = (self.signature.arguments[k].name for k in (n, m))
                raise NeedsHost("the model writes to '{}', which shares memory with '{}'".format(*names))
        for argument, x in zip(self.signature.arguments, given, strict=True):
            if argument.row_major and not view(x).is_contiguous:
                raise InputError(
                    f"Input '{argument.name}' should be contiguous, since the model both writes to it and depends on "
                    "its strides. Use torch.compile(model, backend='tensorglass') for other strides."
                )
            if argument.shows_layout and not tensors.fills_storage(x):
                raise NeedsHost(f"the model reads the storage under '{argument.name}', which is not simply row-major")

    def _plan(self, tensors: Tensors, shapes: Sequence[Sequence[int]], threads: int) -> CallPlan:
        layout = self.executable.layout(self.signature.sizes_for(shapes), threads)
        allocators = []
        for n, order in zip(self.program.outputs, self.signature.output_orders, strict=True):
            if (buffer := self.program.buffers[n]).storage is Storage.OUTPUT:
                stored = [layout.evaluate(extent) for extent in buffer.type.shape]
                places = [order.index(axis) for axis in range(len(order))]
                strides = tuple(math.prod(max(extent, 1) for extent in stored[place + 1 :]) for place in places)
                allocators.append(tensors.allocator(tuple(stored[p] for p in places), strides, buffer.type.dtype))
        return CallPlan(layout, allocators)
