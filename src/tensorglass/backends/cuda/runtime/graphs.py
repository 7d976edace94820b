"""Captures a whole call as a CUDA graph, and replays it on the tensors of later calls.

A graph freezes its buffers' addresses. So it works on static copies of the inputs and outputs, which also means that
no call overwrites what an earlier one returned.
"""

from typing import Any, NamedTuple

from tensorglass.backends.cuda.driver import DeviceDriver, Memory
from tensorglass.backends.cuda.profiling.tracer import StepWatch
from tensorglass.backends.cuda.runtime.executable import DeviceExecutable, DeviceFrame


class DeviceBindings(NamedTuple):
    """One call's inputs, outputs and state on the device, by buffer number."""

    transient: dict[int, Memory]  # Likely to lie elsewhere on the next call, so a graph uses copies.
    persistent: dict[int, Any]  # Read-only tensors that stay put, such as parameters. A graph reads them in place.
    addresses: list[tuple[int, int]]  # The buffer number and the address of each persistent tensor.


def copy_transient(driver: DeviceDriver, bindings: DeviceBindings) -> dict[int, Memory]:
    """Make the static copies of a call's transient buffers that a new graph will work on."""
    copies = {n: driver.allocate(len(memory)) for n, memory in bindings.transient.items()}
    driver.copy(list(copies.values()), list(bindings.transient.values()))
    return copies


class CapturedCall:
    """A CUDA graph of all of a program's steps, with the memory that it points into."""

    def __init__(
        self,
        executable: DeviceExecutable,
        frame: DeviceFrame,
        outputs: list[int],
        written: list[int],
        watch: StepWatch | None,
    ) -> None:
        """Capture the steps on `frame`. `written` numbers the `outputs`, the state and the inputs that are mutated."""
        self._executable = executable
        self._frame = frame
        self._outputs = outputs
        self._written = written

        def launch_all_steps() -> None:
            executable.clear_faults(frame)
            executable.launch(frame, 0, executable.steps, watch)

        self._launch_graph = executable.driver.capture(launch_all_steps)

    def replay(self, bindings: DeviceBindings) -> None:
        """Copy a call's inputs into the graph's static buffers, launch the graph, and copy out what it wrote."""
        driver = self._executable.driver
        static = self._frame.buffers
        transient = bindings.transient
        read = [n for n in transient if n not in self._outputs]
        driver.copy([static[n] for n in read], [transient[n] for n in read])
        self._launch_graph()
        driver.copy([transient[n] for n in self._written], [static[n] for n in self._written])
        self._executable.raise_fault(self._frame)
