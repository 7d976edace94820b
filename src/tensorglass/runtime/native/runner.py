"""Launches a checked call as native code on the thread pool."""

from collections.abc import Sequence
from typing import Any

from tensorglass.events import tracing
from tensorglass.ir.sizes import Symbol
from tensorglass.program.program import HostStep, Program
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.native.executable import NativeExecutable
from tensorglass.runtime.native.guarded import GuardedCall
from tensorglass.runtime.native.step_table import NativeLayout
from tensorglass.runtime.native.stepping import NativeCall
from tensorglass.runtime.native.tracing import TracedCall
from tensorglass.runtime.pytorch.profiling import ProfilerRanges, is_pytorch_profiling
from tensorglass.runtime.runner import Runner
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
        self.executable = NativeExecutable(program)
        self._guard = guard
        self._is_stepped = bool(guard) or any(isinstance(step, HostStep) for step in program.steps)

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
        arena: int | None,
    ) -> list[Any]:
        executable = self.executable
        addresses = [*map(tensors.address, (*self.inputs_among(arguments), *outputs))]
        frame = executable.begin(layout, weights, state, addresses, arena)
        traced = None if tracing.collector is None else TracedCall(self.model, frame, layout)
        if is_pytorch_profiling():
            observers = (*observers, ProfilerRanges())
        try:
            if self._is_stepped or observers:
                call = NativeCall(executable, frame, layout, self.host, arguments)
                if self._guard:
                    call = GuardedCall(call, self._guard)
                return self.merge_outputs(outputs, call.run(observers))
            step = 0
            for pause in layout.pauses:
                step = executable.run(frame, step, pause)
            return outputs
        finally:
            if traced is not None:
                traced.close()
            if arena is None:
                executable.idle_frames.append(frame)
