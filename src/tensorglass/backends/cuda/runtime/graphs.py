"""Captures a whole call as a CUDA graph, and replays it on the tensors of later calls.

A graph freezes its buffers' addresses. So it works on static copies of the inputs and outputs, which also means that
no call overwrites what an earlier one returned.
"""

from typing import Any, NamedTuple

from tensorglass.backends.cuda.driver import GraphPool, Memory
from tensorglass.backends.cuda.library_calls import CUDNN
from tensorglass.backends.cuda.profiling.tracer import StepWatch
from tensorglass.backends.cuda.runtime.executable import DeviceExecutable
from tensorglass.program.program import KernelStep, Program, Storage
from tensorglass.runtime.layout import Layout

# PyTorch gives each thread up to 32 MiB for cuBLAS, and a further segment of 2 MiB for cuBLASLt.
CUBLAS_WORKSPACE_BYTES = 34 << 20


class DeviceBindings(NamedTuple):
    """One call's inputs, outputs and state on the device, by buffer number."""

    transient: dict[int, Memory]  # Likely to lie elsewhere on the next call, so a graph uses copies.
    persistent: dict[int, Any]  # Read-only tensors that stay put, such as parameters. A graph reads them in place.
    addresses: list[tuple[int, int]]  # The buffer number and the address of each persistent tensor.

    @property
    def transient_bytes(self) -> int:
        return sum(map(len, self.transient.values()))


class CapturedCall:
    """A CUDA graph of all of a program's steps, with the memory that it points into."""

    def __init__(
        self,
        executable: DeviceExecutable,
        layout: Layout,
        arena: Memory,
        bindings: DeviceBindings,
        in_place: dict[int, Memory],
    ) -> None:
        """Make static copies of a call's transient buffers. The memory `in_place` is read where it lies."""
        driver = executable.driver
        program = executable.program
        copies = {n: driver.allocate(len(memory)) for n, memory in bindings.transient.items()}
        self._executable = executable
        self._frame = executable.frame(layout, arena, copies | in_place)
        self._read = [n for n in copies if program.buffers[n].storage is not Storage.OUTPUT]
        self._written = written_buffers(program)
        self.arena = arena
        self.copied_bytes = bindings.transient_bytes
        self.last_call = 0
        self.profile = 0  # The number of the profile that labelled the graph's nodes.

    def capture(self, pool: GraphPool, bindings: DeviceBindings, watch: StepWatch | None) -> None:
        """Launch the steps once on the copies, which warms up this thread's libraries, and then capture them."""

        def launch_all_steps() -> None:
            self._executable.clear_faults(self._frame)
            self._executable.launch(self._frame, 0, self._executable.steps, watch)

        self._copy_in(bindings)
        launch_all_steps()
        self._launch_graph = pool.capture(launch_all_steps)

    def replay(self, bindings: DeviceBindings) -> None:
        """Copy a call's inputs into the graph's static buffers, launch the graph, and copy out what it wrote."""
        self._copy_in(bindings)
        self._launch_graph()
        results = [self._frame.buffers[n] for n in self._written]
        self._executable.driver.copy([bindings.transient[n] for n in self._written], results)
        self._executable.raise_fault(self._frame)

    def _copy_in(self, bindings: DeviceBindings) -> None:
        copies = [self._frame.buffers[n] for n in self._read]
        self._executable.driver.copy(copies, [bindings.transient[n] for n in self._read])


def written_buffers(program: Program) -> list[int]:
    """Number the buffers in which a call leaves something for its caller: mutated inputs, outputs and state."""
    results = [n for n, buffer in enumerate(program.buffers) if buffer.storage in (Storage.OUTPUT, Storage.STATE)]
    return [*(program.inputs[n] for n in program.mutated), *results]


def library_scratch_bytes(program: Program) -> int | None:
    """Bound what a capture may add to the pool. It is None if cuDNN runs, since that takes as much as it likes."""
    libraries = {step.library for step in program.steps if isinstance(step, KernelStep) and step.is_library}
    if CUDNN in libraries:
        return None
    return CUBLAS_WORKSPACE_BYTES if libraries else 0
