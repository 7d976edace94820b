"""Calls a program on a GPU. From the second call at a shape on, that is one replay of a CUDA graph."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorglass.backends.cuda.runtime.driver import Bytes, DeviceDriver, Memory
from tensorglass.backends.cuda.runtime.executable import DeviceExecutable
from tensorglass.backends.cuda.runtime.stepping import DeviceCall
from tensorglass.backends.cuda.runtime.workspace import CapturedCall, Workspace
from tensorglass.errors import InputError
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.events.gpu import StepWatch
from tensorglass.events.requests import call_details
from tensorglass.program.program import KernelStep, Program, Storage
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.lending import CallerMemory
from tensorglass.runtime.native.tracing import device_steps
from tensorglass.runtime.runner import CallPlan, Runner
from tensorglass.runtime.stepping import Observer
from tensorglass.runtime.tensors import NUMPY, TensorAdapter
from tensorglass.system.locks import Lock

MAX_STREAMS = 8
# Takes a call's arguments and a function that makes the call, and gives its results.
Supervisor = Callable[[Sequence[Any], Callable[[], list[Any]]], list[Any]]


def _host_bytes(address: int, size: int) -> Bytes:
    memory: Any = (ctypes.c_uint8 * size).from_address(address) if size else bytearray()
    return np.frombuffer(memory, np.uint8)


class DeviceRunner(Runner):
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
        self._device = DeviceExecutable(program, driver)
        super().__init__(model, program, signature, host, None, limit, self._device)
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
        driver = self._device.driver
        tensors = tensors if tensors is NUMPY else driver.tensors

        def call() -> list[Any]:
            with driver.using():
                return Runner.__call__(self, tensors, given, weights, state, threads, None, observers)

        if (supervise := self.first_call) is None or observers or driver.is_capturing():
            return call()
        self.check(tensors, given, threads)
        results, self.first_call = supervise(given, call), None
        return results

    def check(self, tensors: TensorAdapter, given: Sequence[Any], threads: int) -> tuple[list[Any], CallPlan]:
        return super().check(tensors if tensors is NUMPY else self._device.driver.tensors, given, threads)

    def release(self) -> None:
        self._workspaces, self._plans = {}, {}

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
        driver, program, layout = self._device.driver, self.program, plan.layout
        given = dict(
            zip(
                (*program.inputs, *self._outputs),
                [*(arguments[n] for n in self._tensor_positions), *outputs],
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
        with workspace.turn.held, self._traced(layout) as (watch, may_replay):
            fixed = {n: tensors.address(x) for n, x in given.items() if driver.lasts(x) and n not in written}
            moving = staged | {n: driver.bytes_of(x) for n, x in given.items() if n not in fixed}
            # A graph's nodes get their labels as they are made, so a profile needs graphs of its own.
            key = layout, driver.settings(), getattr(watch and tracing.gpu, "number", 0), *fixed.items()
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
                frame = self._device.frame(layout, memory, own)
                objects = DeviceCall(self._device, self._host, frame, arguments, watch).run(observers)
                if may_replay:
                    workspace.remember(key, None)
        for n in on_host.keys() & written:
            on_host[n][:] = driver.download(staged[n])
        native = iter(outputs)
        return [objects[n] if n in objects else next(native) for n in program.outputs]

    def _on_host(self, layout: Layout, buffer: int, address: int) -> Bytes:
        return _host_bytes(address, layout.evaluate(self.program.buffers[buffer].type.nbytes))

    def _workspace(self, weights: int, layout: Layout) -> Workspace:
        driver = self._device.driver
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
        device, driver = self._device, self._device.driver
        own = {n: driver.allocate(len(memory)) for n, memory in moving.items()}
        driver.copy(list(own.values()), list(moving.values()))
        own |= {n: driver.bytes_of(x) for n, x in fixed.items()} | (self._weights or {})
        frame = device.frame(layout, workspace.arena(layout.arena_bytes), own)

        def work() -> None:
            device.clear_faults(frame)
            device.launch(frame, 0, device.steps, watch)

        return CapturedCall(frame, driver.capture(work))

    def _replay(self, captured: CapturedCall, moving: dict[int, Memory], written: list[int]) -> None:
        driver, own, read = self._device.driver, captured.frame.buffers, [n for n in moving if n not in self._outputs]
        driver.copy([own[n] for n in read], [moving[n] for n in read])
        captured.replay()
        driver.copy([moving[n] for n in written], [own[n] for n in written])
        self._device.raise_fault(captured.frame)

    @contextlib.contextmanager
    def _traced(self, layout: Layout) -> Iterator[tuple[StepWatch | None, bool]]:
        """Under a profile, what watches each step, and whether it can see into a graph."""
        if (gpu := tracing.gpu) is None:
            yield None, True
            return
        span = tracing.Span(Kind.CALL, self._model, next(tracing.correlation_ids), **call_details())
        try:
            with gpu.call(self._device.driver, span.event, device_steps(layout)) as watched:
                yield watched
        finally:
            span.close()
