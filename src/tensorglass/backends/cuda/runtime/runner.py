"""Calls a program on a GPU. From the second call at a shape on, that is one replay of a CUDA graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorglass.backends.cuda.driver import Bytes, DeviceDriver, Memory
from tensorglass.backends.cuda.profiling.tracer import GpuTracer, StepLabel, StepWatch
from tensorglass.backends.cuda.runtime.executable import DeviceExecutable
from tensorglass.backends.cuda.runtime.stepping import DeviceCall
from tensorglass.backends.cuda.runtime.workspace import CapturedCall, Workspace
from tensorglass.errors import InputError
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.events.requests import call_details
from tensorglass.ir.sizes import Symbol
from tensorglass.program.program import KernelStep, Program, Storage
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.lending import CallerMemory
from tensorglass.runtime.runner import CallPlan, Runner
from tensorglass.runtime.step_details import step_details
from tensorglass.runtime.stepping import Observer
from tensorglass.runtime.tensors import NUMPY, TensorAdapter
from tensorglass.system.locks import Lock
from tensorglass.system.pages import bytes_at

MAX_STREAMS = 8
# Takes a call's arguments and a function that makes the call, and gives its results.
Supervisor = Callable[[Sequence[Any], Callable[[], list[Any]]], list[Any]]


@functools.lru_cache(maxsize=16)
def _step_labels(layout: Layout) -> list[StepLabel]:
    """Label each step for a profile, without the details that would be held against the CPU's roofline."""
    labels = []
    for step, details in zip(layout.program.steps, step_details(layout), strict=True):
        kept = {k: v for k, v in details.items() if k not in ("team", "threads", "precision", "weight_bytes")}
        if isinstance(step, KernelStep):
            labels.append(StepLabel(Kind.KERNEL, step.symbol, kept))
        else:
            labels.append(StepLabel(Kind.FALLBACK, step.sources[0].operator, kept))
    return labels


class DeviceRunner(Runner[Layout]):
    """The weights are copied to the device once. State, and NumPy's arrays, go there and back on each call."""

    def __init__(
        self,
        model: str,
        program: Program,
        signature: Signature,
        host: Host | None,
        limit: int | None,
        driver: Callable[[], DeviceDriver],
    ) -> None:
        super().__init__(model, program, signature, host, limit)
        self.executable = DeviceExecutable(program, driver)
        self.first_call: Supervisor | None = None
        self._outputs = [n for n in program.outputs if program.buffers[n].storage is Storage.OUTPUT]
        self._state = [n for n, buffer in enumerate(program.buffers) if buffer.storage is Storage.STATE]
        self._is_one_graph = all(isinstance(step, KernelStep) for step in program.steps)
        self._weights: dict[int, Memory] | None = None
        self._workspaces: dict[int, Workspace] = {}
        self._preparing = Lock()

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
        if lent is not None:
            raise InputError(
                "On a GPU, the arena and the outputs come from PyTorch's allocator. Call the engine plainly."
            )
        driver = self.executable.driver
        tensors = tensors if tensors is NUMPY else driver.tensors

        def call() -> list[Any]:
            with driver.using():
                return Runner.__call__(self, tensors, given, weights, state, threads, None, observers)

        if (supervise := self.first_call) is None or observers or driver.is_capturing():
            return call()
        self.check(tensors, given, threads)
        results, self.first_call = supervise(given, call), None
        return results

    def check(self, tensors: TensorAdapter, given: Sequence[Any], threads: int) -> tuple[list[Any], CallPlan[Layout]]:
        return super().check(tensors if tensors is NUMPY else self.executable.driver.tensors, given, threads)

    def layout(self, sizes: dict[Symbol, int], threads: int) -> Layout:
        return Layout(self.program, sizes, threads=1)

    def release(self) -> None:
        super().release()
        self._workspaces = {}

    def launch(
        self,
        tensors: TensorAdapter,
        arguments: Sequence[Any],
        layout: Layout,
        weights: int,
        state: int,
        observers: Sequence[Observer],
        outputs: list[Any],
        arena: int | None,
    ) -> list[Any]:
        driver, program = self.executable.driver, self.program
        given = dict(
            zip(
                (*program.inputs, *self._outputs),
                [*self.inputs_among(arguments), *outputs],
                strict=True,
            )
        )
        written = [*(program.inputs[n] for n in program.mutated), *self._outputs, *self._state]
        on_host = {n: self._on_host(layout, n, state + program.buffers[n].offset) for n in self._state}
        if tensors is NUMPY:
            on_host |= {n: self._on_host(layout, n, NUMPY.address(given.pop(n))) for n in list(given)}
        staged = {n: driver.allocate(len(data)) for n, data in on_host.items()}
        for n in staged.keys() - self._outputs:
            driver.upload(staged[n], on_host[n])
        workspace, objects = self._workspace(weights, layout), dict[int, Any]()
        tracer = None if (collector := tracing.collector) is None else collector.tracer(GpuTracer)
        with workspace.turn.held, self._traced(tracer, layout) as (watch, may_replay):
            fixed = {n: tensors.address(x) for n, x in given.items() if driver.lasts(x) and n not in written}
            moving = staged | {n: driver.bytes_of(x) for n, x in given.items() if n not in fixed}
            # A graph's nodes get their labels as they are made, so a profile needs graphs of its own.
            key = layout, driver.settings(), tracer.number if tracer else 0, *fixed.items()
            may_replay &= self._is_one_graph and not observers and driver.can_capture() and not driver.is_capturing()
            if may_replay and key in workspace.seen:
                captured = workspace.graphs.get(key) or self._capture(
                    workspace, layout, moving, {n: given[n] for n in fixed}, watch
                )
                workspace.remember(key, captured)
                self._replay(captured, moving, written)
            else:
                own = {**(self._weights or {}), **moving, **{n: driver.bytes_of(given[n]) for n in fixed}}
                # The caller's own graph must not point into an arena that may be replaced.
                memory = (
                    driver.allocate(layout.arena_bytes)
                    if driver.is_capturing()
                    else workspace.arena(layout.arena_bytes)
                )
                frame = self.executable.frame(layout, memory, own)
                objects = DeviceCall(self.executable, self.host, frame, arguments, watch).run(observers)
                if may_replay:
                    workspace.remember(key, None)
        for n in on_host.keys() & written:
            on_host[n][:] = driver.download(staged[n])
        return self.merge_outputs(outputs, objects)

    def _on_host(self, layout: Layout, buffer: int, address: int) -> Bytes:
        return bytes_at(address, layout.evaluate(self.program.buffers[buffer].type.nbytes))

    def _workspace(self, weights: int, layout: Layout) -> Workspace:
        driver = self.executable.driver
        if (found := self._workspaces.get(stream := driver.stream())) is not None:
            return found
        with self._preparing.held:
            if self._weights is None:
                used, buffers = {n for step in self.program.steps for n in step.buffers}, self.program.buffers
                blocks = {
                    n: self._on_host(layout, n, weights + buffers[n].offset)
                    for n in sorted(used)
                    if buffers[n].storage is Storage.WEIGHT
                }
                uploaded = {n: driver.allocate(len(data)) for n, data in blocks.items()}
                for n, data in blocks.items():
                    driver.upload(uploaded[n], data)
                driver.wait_for(driver.mark())  # Other streams will read them too.
                self._weights = uploaded
            for memory in self._weights.values():
                driver.share(memory)
            self._workspaces = dict(list(self._workspaces.items())[1 - MAX_STREAMS :])
            return self._workspaces.setdefault(stream, Workspace(driver))

    def _capture(
        self,
        workspace: Workspace,
        layout: Layout,
        moving: dict[int, Memory],
        fixed: dict[int, Any],
        watch: StepWatch | None,
    ) -> CapturedCall:
        """The graph works on copies of its own, so no call overwrites what an earlier one returned."""
        device, driver = self.executable, self.executable.driver
        own = {n: driver.allocate(len(memory)) for n, memory in moving.items()}
        driver.copy(list(own.values()), list(moving.values()))
        own |= {n: driver.bytes_of(x) for n, x in fixed.items()} | (self._weights or {})
        frame = device.frame(layout, workspace.arena(layout.arena_bytes), own)

        def work() -> None:
            device.clear_faults(frame)
            device.launch(frame, 0, device.steps, watch)

        return CapturedCall(frame, driver.capture(work))

    def _replay(self, captured: CapturedCall, moving: dict[int, Memory], written: list[int]) -> None:
        driver, own, read = (
            self.executable.driver,
            captured.frame.buffers,
            [n for n in moving if n not in self._outputs],
        )
        driver.copy([own[n] for n in read], [moving[n] for n in read])
        captured.replay()
        driver.copy([moving[n] for n in written], [own[n] for n in written])
        self.executable.raise_fault(captured.frame)

    @contextlib.contextmanager
    def _traced(self, tracer: GpuTracer | None, layout: Layout) -> Iterator[tuple[StepWatch | None, bool]]:
        """Under a profile, what watches each step, and whether it can see into a graph."""
        if tracer is None:
            yield None, True
            return
        span = tracing.Span(Kind.CALL, self.model, next(tracing.correlation_ids), **call_details())
        try:
            with tracer.call(self.executable.driver, span.event, _step_labels(layout)) as watched:
                yield watched
        finally:
            span.close()
