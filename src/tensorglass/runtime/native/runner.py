"""Launches a checked call as native code on the thread pool."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from tensorglass.events import tracing
from tensorglass.ir.sizes import Symbol
from tensorglass.program.formula_tape import BeyondTape
from tensorglass.program.program import HostStep, Program, Storage
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.lending import AddressRange
from tensorglass.runtime.native.executable import NativeExecutable
from tensorglass.runtime.native.guarded import GuardedCall
from tensorglass.runtime.native.shape_tape import ShapeTape
from tensorglass.runtime.native.step_table import NativeLayout
from tensorglass.runtime.native.stepping import NativeCall
from tensorglass.runtime.native.tracing import TracedCall
from tensorglass.runtime.pytorch.profiling import ProfilerRanges, is_pytorch_profiling
from tensorglass.runtime.runner import CallPlan, Runner, output_spec
from tensorglass.runtime.stepping import Observer
from tensorglass.runtime.tensors import TensorAdapter


class NativeRunner(Runner[NativeLayout]):
    """The CPU's runner. With no host step and no observer, a call is one native function, run without the GIL."""

    def __init__(
        self,
        model: str,
        program: Program,
        signature: Signature,
        host: Host | None,
        memory_limit: int | None,
        guard: str | None,
    ) -> None:
        super().__init__(model, program, signature, host, memory_limit)
        self.executable = NativeExecutable(program, memory_limit)
        self._guard = guard
        has_host_steps = any(isinstance(step, HostStep) for step in program.steps)
        self._is_stepped = bool(guard) or has_host_steps or program.has_late_work

    def sizes_for(self, shapes: Sequence[Sequence[int]]) -> dict[Symbol, int]:
        if self._shape_tape is None:
            return super().sizes_for(shapes)
        return self._shape_tape.sizes_for(shapes, self.executable.pool.run_tape)

    @functools.cached_property
    def _shape_tape(self) -> ShapeTape | None:
        """The checks that an export to C runs too, or None if a formula needs Python."""
        try:
            return ShapeTape(self.signature)
        except BeyondTape:
            return None

    def layout(self, sizes: dict[Symbol, int], threads: int) -> NativeLayout:
        return self.executable.layout(sizes, threads)

    def release(self) -> None:
        super().release()
        self.executable.idle_frames.clear()

    def launch(
        self,
        tensors: TensorAdapter,
        arguments: Sequence[Any],
        layout: NativeLayout,
        weights: int,
        state: int,
        observers: Sequence[Observer],
        outputs: list[Any],
        arena: AddressRange | None,
    ) -> list[Any]:
        executable = self.executable
        addresses = [*map(tensors.address, (*self.inputs_among(arguments), *outputs))]
        frame = executable.begin(layout, weights, state, addresses, arena)
        collector = tracing.collector
        traced = None if collector is None else TracedCall(self.model, frame, layout, collector)
        if is_pytorch_profiling():
            observers = (*observers, ProfilerRanges())
        try:
            if self._is_stepped or observers:
                call = NativeCall(executable, frame, layout, self.host, arguments)
                if self._guard:
                    call = GuardedCall(call, self._guard)
                objects = call.run(observers)
                return self.merge_outputs(outputs, objects | self._late_outputs(tensors, call))
            step = 0
            for pause in layout.pauses:
                step = executable.run(frame, step, pause)
            return outputs
        finally:
            if traced is not None:
                traced.close()
            if arena is None:
                executable.idle_frames.append(frame)

    def _late_outputs(self, tensors: TensorAdapter, call: NativeCall) -> dict[int, Any]:
        """Copy each output whose size was late out of the arena. Returns them by buffer."""
        orders = zip(self.program.outputs, self.signature.output_orders, strict=True)
        specs = {
            n: output_spec(call.layout, n, x) for n, x in orders if self.program.buffers[n].storage is Storage.ARENA
        }
        allocators = [tensors.allocator(x.shape, x.strides, x.dtype) for x in specs.values()]
        outputs = CallPlan(call.layout, list(specs.values()), allocators).allocate_outputs(tensors)
        for n, x in zip(specs, outputs, strict=True):
            ctypes.memmove(
                tensors.address(x), call.address(n), call.layout.evaluate(self.program.buffers[n].type.nbytes)
            )
        return dict(zip(specs, outputs, strict=True))
