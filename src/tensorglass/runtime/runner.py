"""Calls a program on the caller's tensors: checks them, allocates the outputs and launches.

Checking is done once for each combination of dtypes and shapes. After that a call is a lookup and one native call.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorglass.errors import InputError, OutOfMemory
from tensorglass.events import tracing
from tensorglass.memory.views import view
from tensorglass.program.program import HostStep, Program, Storage
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.lending import (
    CallerMemory,
    OutputSpec,
    check_apart,
    check_output,
    holding,
    outline,
    outline_of,
    place_arena,
)
from tensorglass.runtime.native.executable import NativeExecutable
from tensorglass.runtime.native.guarded import GuardedCall
from tensorglass.runtime.native.tracing import PyTorchRanges, TracedCall, is_pytorch_profiling
from tensorglass.runtime.stepping import Observer, SteppedCall
from tensorglass.runtime.tensors import TensorAdapter, check_foreign

# A plan is a table of some tens of kilobytes, and takes about a millisecond to make again. Each has two keys.
MAX_PLAN_KEYS = 128


class NeedsHost(Exception):
    """The arguments are valid, but lie in memory in a way that the program was not traced for. The message says how."""


@dataclass(frozen=True)
class CallPlan:
    """The lists have an item for each output that kernels write."""

    layout: Layout
    outputs: list[OutputSpec]
    allocators: list[Callable[[], Any]]


class Runner:
    def __init__(
        self,
        model: str,
        program: Program,
        signature: Signature,
        host: Host | None,
        guard: str | None,
        memory_limit: int | None,
        executable: NativeExecutable | None = None,
    ) -> None:
        self.program, self.signature, self.executable = program, signature, executable or NativeExecutable(program)
        self._memory_limit = memory_limit
        self._model, self._host, self._guard = model, host, guard
        self._is_stepped = bool(guard) or any(isinstance(step, HostStep) for step in program.steps)
        self._is_native = [program.buffers[n].storage is Storage.OUTPUT for n in program.outputs]
        self._tensor_positions = [n for n, argument in enumerate(signature.arguments) if argument.dtype]
        self._written = [self._tensor_positions[n] for n in program.mutated]
        self._only_tensors = len(self._tensor_positions) == len(signature.arguments)
        self._memory_matters = bool(self._written) or any(
            argument.shows_layout or argument.pinned is not None for argument in signature.arguments
        )
        self._plans: dict[Hashable, CallPlan] = {}

    def __call__(
        self,
        tensors: TensorAdapter,
        given: Sequence[Any],
        weights: int,
        state: int,
        threads: int,
        lent: CallerMemory | None = None,
        observers: Sequence[Observer] = (),
    ) -> list[Any]:
        arguments = given
        plan = self._plans.get((threads, *map(tensors.key, given)))
        if plan is None or self._memory_matters:
            arguments, plan = self.check(tensors, given, threads)
            self._check_memory(tensors, given)
        if lent is None:
            outputs = [allocate() for allocate in plan.allocators]
            outputs = self._launch(tensors, arguments, plan, weights, state, observers, outputs, None)
        else:
            launch = functools.partial(self._launch, tensors, arguments, plan, weights, state, observers)
            outputs = self._launch_in(lent, tensors, given, plan, launch)
        for n in self._written:
            tensors.write_back(given[n], arguments[n])
        return outputs

    def _launch(
        self,
        tensors: TensorAdapter,
        arguments: Sequence[Any],
        plan: CallPlan,
        weights: int,
        state: int,
        observers: Sequence[Observer],
        outputs: list[Any],
        arena: int | None,
    ) -> list[Any]:
        executable = self.executable
        inputs = arguments if self._only_tensors else [arguments[n] for n in self._tensor_positions]
        frame = executable.begin(plan.layout, weights, state, [*map(tensors.address, (*inputs, *outputs))], arena)
        traced = None if tracing.collector is None else TracedCall(self._model, frame, plan.layout)
        if is_pytorch_profiling():
            observers = (*observers, PyTorchRanges())
        try:
            if self._is_stepped or observers:
                parts = executable, self._host, frame, plan.layout, arguments
                call = GuardedCall(*parts, self._guard) if self._guard else SteppedCall(*parts)
                objects, native = call.run(observers), iter(outputs)
                return [objects[n] if n in objects else next(native) for n in self.program.outputs]
            step = 0
            for pause in plan.layout.pauses:
                step = executable.run(frame, step, pause)
            return outputs
        finally:
            if traced is not None:
                traced.close()
            if arena is None:
                executable.idle_frames.append(frame)

    def _launch_in(
        self,
        lent: CallerMemory,
        tensors: TensorAdapter,
        given: Sequence[Any],
        plan: CallPlan,
        launch: Callable[..., list[Any]],
    ) -> list[Any]:
        arena = (0, 0) if lent.arena is None else place_arena(lent.arena, plan.layout.arena_bytes)
        written = {"the arena": outline(arena[0], [arena[1] - arena[0]], [1], 1)}
        targets, native = list((lent.outputs or {}).items()), []
        for (name, x), spec in zip(itertools.compress(targets, self._is_native), plan.outputs, strict=False):
            tensors.validate(x, name, spec.dtype, written=True)
            check_output(name, memory := view(x), spec.shape)
            written[f"'{name}'"] = outline_of(x)
            native.append(x if spec.is_laid_out_as(memory) else None)
        check_apart(
            written, {f"'{self.signature.arguments[n].name}'": outline_of(given[n]) for n in self._tensor_positions}
        )
        outputs = [allocate() if x is None else x for x, allocate in itertools.zip_longest(native, plan.allocators)]
        with holding(arena):
            results = launch(outputs, None if lent.arena is None else arena[0])
        for n, (name, x) in enumerate(targets):
            if hasattr(results[n], "dtype"):  # A size is returned as it is.
                if not self._is_native[n]:
                    check_foreign(x, name, str(results[n].dtype).rpartition(".")[2])
                    check_output(name, view(x), results[n].shape)
                tensors.write_back(x, results[n])
                results[n] = x
        return results

    def check(self, tensors: TensorAdapter, given: Sequence[Any], threads: int) -> tuple[list[Any], CallPlan]:
        """The arguments as kernels can read them, and the plan for their shapes. Nothing is copied until all fit."""
        shapes = []
        for n, (argument, x) in enumerate(zip(self.signature.arguments, given, strict=True)):
            if argument.dtype:
                tensors.validate(x, argument.name, argument.dtype, n in self._written)
            elif argument.foreign_dtype:
                check_foreign(x, argument.name, argument.foreign_dtype)
            shapes.append(
                tuple(x.shape) if argument.dtype or argument.foreign_dtype else (x,) if argument.shape else ()
            )
        plan = self._plans.get(by_shape := (tensors, threads, *shapes)) or self._plan(tensors, shapes, threads)
        pairs = zip(self.signature.arguments, given, strict=True)
        arguments = [tensors.conform(x, argument.dtype) if argument.dtype else x for argument, x in pairs]
        if by_shape not in self._plans:
            if len(self._plans) >= MAX_PLAN_KEYS:
                self._plans = dict(list(self._plans.items())[MAX_PLAN_KEYS // 2 :])
            self._plans[by_shape] = plan
        if None not in (key := (threads, *map(tensors.key, arguments))):
            self._plans[key] = plan
        return arguments, plan

    def check_limit(self, layout: Layout, shapes: Sequence[Sequence[Any]]) -> None:
        if self._memory_limit is not None and layout.arena_bytes > self._memory_limit:
            largest = sorted(layout.memory_map(), key=lambda entry: -entry.size)[:5]
            raise OutOfMemory(
                f"The shapes {', '.join(str(list(shape)) for shape in shapes)} need an arena of {layout.arena_bytes:,} "
                f"bytes, but memory_limit is {self._memory_limit:,}. The largest buffers are:\n"
                + "".join(f"  {entry.size:,} bytes for {entry.name}\n" for entry in largest)
                + "Use smaller inputs, or raise the limit."
            )

    def release(self) -> None:
        self.executable.idle_frames.clear()
        self._plans = {}

    def _check_memory(self, tensors: TensorAdapter, given: Sequence[Any]) -> None:
        for n, m in itertools.product(self._written, self._tensor_positions):
            if n != m and tensors.may_overlap(given[n], given[m]):
                names = (self.signature.arguments[k].name for k in (n, m))
                raise NeedsHost("the model writes to '{}', which shares memory with '{}'".format(*names))
        for argument, x in zip(self.signature.arguments, given, strict=True):
            argument.check_pinned(x)
            if argument.row_major and not view(x).is_contiguous:
                raise InputError(
                    f"Input '{argument.name}' should be contiguous, since the model both writes to it and depends on "
                    "its strides. Use torch.compile(model, backend='tensorglass') for other strides."
                )
            if argument.shows_layout and not tensors.fills_storage(x):
                raise NeedsHost(f"the model reads the storage under '{argument.name}', which is not simply row-major")

    def _plan(self, tensors: TensorAdapter, shapes: Sequence[Sequence[int]], threads: int) -> CallPlan:
        layout = self.executable.layout(self.signature.sizes_for(shapes), threads)
        self.check_limit(layout, shapes)
        specs = []
        for n, order in itertools.compress(
            zip(self.program.outputs, self.signature.output_orders, strict=True), self._is_native
        ):
            kind = self.program.buffers[n].type
            stored = [layout.evaluate(extent) for extent in kind.shape]
            places = [order.index(axis) for axis in range(len(order))]
            strides = tuple(math.prod(max(extent, 1) for extent in stored[place + 1 :]) for place in places)
            specs.append(OutputSpec(tuple(stored[place] for place in places), strides, kind.dtype))
        return CallPlan(layout, specs, [tensors.allocator(x.shape, x.strides, x.dtype) for x in specs])
