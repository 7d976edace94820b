"""Calls a program on a GPU. The first call at a shape launches each step, and later ones replay a CUDA graph."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorglass.backends.cuda.driver import Bytes, CaptureFailed, DeviceDriver, Memory
from tensorglass.backends.cuda.profiling.tracer import GpuTracer, StepLabel, StepWatch
from tensorglass.backends.cuda.runtime.executable import DeviceExecutable, DeviceFrame
from tensorglass.backends.cuda.runtime.graphs import (
    CapturedCall,
    DeviceBindings,
    library_scratch_bytes,
    written_buffers,
)
from tensorglass.backends.cuda.runtime.stepping import DeviceCall
from tensorglass.backends.cuda.runtime.workspace import Workspace
from tensorglass.errors import InputError, OutOfMemory, TensorglassWarning
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.events.requests import call_details
from tensorglass.ir.sizes import Symbol
from tensorglass.options import Options
from tensorglass.program.program import KernelStep, Program, Storage
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.lending import AddressRange, CallerMemory
from tensorglass.runtime.runner import CallPlan, Runner
from tensorglass.runtime.step_details import step_details
from tensorglass.runtime.stepping import Observer
from tensorglass.runtime.tensors import NUMPY, TensorAdapter
from tensorglass.system.locks import Lock
from tensorglass.system.pages import bytes_at
from tensorglass.system.signals import deferring_signals

MAX_STREAMS = 8
# A profile would hold these details of a step against the CPU's roofline.
_CPU_ONLY_DETAILS = ("team", "threads", "precision", "weight_bytes")
# Takes a call's arguments and a function that makes the call. It checks the results and returns them.
CallCheck = Callable[[Sequence[Any], Callable[[], list[Any]]], list[Any]]


@functools.lru_cache(maxsize=16)
def _step_labels(layout: Layout) -> list[StepLabel]:
    """Make the label under which a profile shows each of the program's steps."""
    labels = []
    for step, details in zip(layout.program.steps, step_details(layout), strict=True):
        kept = {key: value for key, value in details.items() if key not in _CPU_ONLY_DETAILS}
        if isinstance(step, KernelStep):
            labels.append(StepLabel(Kind.KERNEL, step.symbol, kept))
        else:
            labels.append(StepLabel(Kind.FALLBACK, step.sources[0].operator, kept))
    return labels


class DeviceRunner(Runner[Layout]):
    """The `Runner` for a GPU, which launches a program's steps or replays them as a CUDA graph.

    The weights are copied to the device once. State and NumPy arrays are copied there and back on each call.
    """

    def __init__(
        self,
        model: str,
        program: Program,
        signature: Signature,
        host: Host | None,
        options: Options,
        driver: Callable[[], DeviceDriver],
    ) -> None:
        super().__init__(model, program, signature, host, options.memory_limit)
        self.executable = DeviceExecutable(program, driver)
        self.first_call_check: CallCheck | None = None
        # These three are lists of buffer numbers.
        self._outputs = [n for n in program.outputs if program.buffers[n].storage is Storage.OUTPUT]
        self._state = [n for n, buffer in enumerate(program.buffers) if buffer.storage is Storage.STATE]
        self._written = written_buffers(program)
        self._library_scratch = library_scratch_bytes(program)
        has_only_kernels = all(isinstance(step, KernelStep) for step in program.steps)
        can_keep_limit = options.memory_limit is None or self._library_scratch is not None
        self._uses_graphs = options.cuda_graphs and has_only_kernels and can_keep_limit
        self._weights: dict[int, Memory] | None = None
        self._workspaces: dict[int, Workspace] = {}  # By stream.
        self._setup_lock = Lock()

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
        """Check the arguments and run the program on this runner's GPU, under `first_call_check` if that is due."""
        if lent is not None:
            raise InputError(
                "On a GPU, the arena and the outputs come from PyTorch's allocator. Call the engine plainly."
            )
        driver = self.executable.driver
        tensors = tensors if tensors is NUMPY else driver.tensors

        def call() -> list[Any]:
            # Python queues each kernel and copies each result back, so Ctrl-C could come between any two writes.
            writes_in_place = self._state or self.program.mutated
            with driver.using(), deferring_signals() if writes_in_place else contextlib.nullcontext():
                return Runner.__call__(self, tensors, given, weights, state, threads, None, observers)

        first_call_check = self.first_call_check
        if first_call_check is None or observers or driver.is_capturing():
            return call()
        self.check(tensors, given, threads)
        results = first_call_check(given, call)
        self.first_call_check = None
        return results

    def check(self, tensors: TensorAdapter, given: Sequence[Any], threads: int) -> tuple[list[Any], CallPlan[Layout]]:
        return super().check(tensors if tensors is NUMPY else self.executable.driver.tensors, given, threads)

    def layout(self, sizes: dict[Symbol, int], threads: int) -> Layout:
        return Layout(self.program, sizes, threads=1)

    def graph_bytes(self) -> int:
        return sum(workspace.graph_bytes() for workspace in list(self._workspaces.values()))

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
        arena: AddressRange | None,
    ) -> list[Any]:
        """Queue the program on the current stream, as a CUDA graph if a call like this one has been made before."""
        driver = self.executable.driver
        buffers = (*self.program.inputs, *self._outputs)
        given = dict(zip(buffers, [*self.inputs_among(arguments), *outputs], strict=True))
        on_device, on_host = self._split_by_location(tensors, given, layout, state)
        staged = self._stage(on_host)
        workspace = self._workspace(weights, layout)
        collector = tracing.collector
        tracer = None if collector is None else collector.tracer(GpuTracer)

        with workspace.lock.held, self._traced(tracer, layout) as (watch, profile_allows_graphs):
            bindings = self._bind(tensors, on_device, staged)
            graph = None
            if profile_allows_graphs and not observers:
                graph = self._graph_for(workspace, layout, bindings, watch, tracer.number if tracer else 0)
            if graph:
                graph.replay(bindings)
                objects = {}
            else:
                frame = self._eager_frame(workspace, layout, bindings)
                objects = DeviceCall(self.executable, self.host, frame, arguments, watch).run(observers)

        for n in on_host.keys() & self._written:
            on_host[n][:] = driver.download(staged[n])
        return self.merge_outputs(outputs, objects)

    def _split_by_location(
        self, tensors: TensorAdapter, given: dict[int, Any], layout: Layout, state: int
    ) -> tuple[dict[int, Any], dict[int, Bytes]]:
        """Sort a call's buffers into tensors that are on the device, and bytes on the host: state and NumPy arrays."""
        on_host = {n: self._host_bytes(layout, n, state + self.program.buffers[n].offset) for n in self._state}
        if tensors is not NUMPY:
            return given, on_host
        for n, array in given.items():
            on_host[n] = self._host_bytes(layout, n, NUMPY.address(array))
        return {}, on_host

    def _host_bytes(self, layout: Layout, buffer: int, address: int) -> Bytes:
        return bytes_at(address, layout.evaluate(self.program.buffers[buffer].type.nbytes))

    def _stage(self, on_host: dict[int, Bytes]) -> dict[int, Memory]:
        """Allocate device memory for buffers that are on the host, and upload the contents of all but the outputs."""
        driver = self.executable.driver
        staged = {n: driver.allocate(len(data)) for n, data in on_host.items()}
        for n, data in on_host.items():
            if n not in self._outputs:
                driver.upload(staged[n], data)
        return staged

    def _bind(self, tensors: TensorAdapter, on_device: dict[int, Any], staged: dict[int, Memory]) -> DeviceBindings:
        """Sort a call's device memory into what is likely to keep its address between calls, and what is not."""
        driver = self.executable.driver
        bindings = DeviceBindings(transient=dict(staged), persistent={}, addresses=[])
        for n, tensor in on_device.items():
            if driver.is_persistent(tensor) and n not in self._written:
                bindings.persistent[n] = tensor
                bindings.addresses.append((n, tensors.address(tensor)))
            else:
                bindings.transient[n] = driver.bytes_of(tensor)
        return bindings

    def _graph_for(
        self, workspace: Workspace, layout: Layout, bindings: DeviceBindings, watch: StepWatch | None, profile: int
    ) -> CapturedCall | None:
        """Find the call's CUDA graph, or capture it now. None means that the steps are to be launched one by one."""
        driver = self.executable.driver
        if not self._uses_graphs or workspace.pool is None or driver.is_capturing():
            return None
        # The key has all that a graph freezes.
        key = (*layout.sizes.values(), driver.settings(), *bindings.addresses)
        graph = workspace.find(key)
        # A graph's nodes get their labels as they are made, so each profile captures it again.
        if graph and profile in (0, graph.profile):
            return graph
        arena = workspace.arena(layout.arena_bytes)
        if not graph and not workspace.admits(key, bindings.transient_bytes + (self._library_scratch or 0)):
            return None
        try:
            graph = graph or CapturedCall(
                self.executable, layout, arena, bindings, self._memory_used_in_place(bindings)
            )
            graph.capture(workspace.pool, bindings, watch)
        except (CaptureFailed, OutOfMemory) as error:
            workspace.give_up(key)
            message = f"This call's steps are launched one by one, since no CUDA graph could be captured: {error}"
            warnings.warn(message, TensorglassWarning, stacklevel=2)
            return None
        graph.profile = profile
        workspace.keep(key, graph)
        return graph

    def _eager_frame(self, workspace: Workspace, layout: Layout, bindings: DeviceBindings) -> DeviceFrame:
        """Make the frame for a call that uses no graph of ours, and so works directly on the caller's tensors."""
        driver = self.executable.driver
        buffers = bindings.transient | self._memory_used_in_place(bindings)
        # The caller's own graph must not point into an arena that may be replaced.
        arena = driver.allocate(layout.arena_bytes) if driver.is_capturing() else workspace.arena(layout.arena_bytes)
        return self.executable.frame(layout, arena, buffers)

    def _memory_used_in_place(self, bindings: DeviceBindings) -> dict[int, Memory]:
        """Return the memory of the weights and the persistent inputs, which not even a graph copies."""
        driver = self.executable.driver
        persistent = {n: driver.bytes_of(tensor) for n, tensor in bindings.persistent.items()}
        return persistent | (self._weights or {})

    def _workspace(self, weights: int, layout: Layout) -> Workspace:
        """Find or make the current stream's workspace. The first call also uploads the weights."""
        driver = self.executable.driver
        stream = driver.stream()
        workspace = self._workspaces.get(stream)
        if workspace is not None:
            return workspace
        with self._setup_lock.held:
            if self._weights is None:
                self._weights = self._upload_weights(weights, layout)
            for memory in self._weights.values():
                driver.share(memory)
            newest = list(self._workspaces.items())[-(MAX_STREAMS - 1) :]
            self._workspaces = dict(newest)
            workspace = Workspace(driver, self._memory_limit, uses_libraries=self._library_scratch != 0)
            return self._workspaces.setdefault(stream, workspace)

    def _upload_weights(self, address: int, layout: Layout) -> dict[int, Memory]:
        """Copy the weights that any step reads from the host's block at `address` to the device."""
        driver = self.executable.driver
        buffers = self.program.buffers
        used = {n for step in self.program.steps for n in step.buffers}
        weights = [n for n in sorted(used) if buffers[n].storage is Storage.WEIGHT]
        uploaded = self._stage({n: self._host_bytes(layout, n, address + buffers[n].offset) for n in weights})
        driver.wait_for(driver.mark())  # Other streams will read them too.
        return uploaded

    @contextlib.contextmanager
    def _traced(self, tracer: GpuTracer | None, layout: Layout) -> Iterator[tuple[StepWatch | None, bool]]:
        """Record the call in the running profile, if there is one.

        Yields the hook to enter around each step, and whether a graph may be used. It may not if the profile can't
        see the kernels inside one.
        """
        if tracer is None:
            yield None, True
            return
        span = tracing.Span(Kind.CALL, self.model, next(tracing.correlation_ids), **call_details())
        try:
            with tracer.call(self.executable.driver, span.event, _step_labels(layout)) as watched:
                yield watched
        finally:
            span.close()
