"""A program that is loaded on a GPU, and its buffers for one call."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorglass.backends.cuda.driver import DeviceDriver, KernelLauncher, Memory
from tensorglass.backends.cuda.profiling.tracer import StepWatch
from tensorglass.program.program import BranchStep, KernelStep, Program, Storage
from tensorglass.runtime.checks import failed_check
from tensorglass.runtime.layout import Layout

# A step's record of faults is the check's number, the value and the limit, padded so that each record is aligned.
FAULT_WORDS = 4
FAULT_BYTES = 8 * FAULT_WORDS


@dataclass(frozen=True)
class DeviceFrame:
    """`buffers` has None for a host's object, and for a tensor that is yet to be adopted."""

    layout: Layout
    buffers: list[Memory]
    faults: Memory


class DeviceExecutable:
    """The driver is made when it is first needed, so that a program can be compiled and saved with no GPU."""

    def __init__(self, program: Program, make_driver: Callable[[], DeviceDriver]) -> None:
        self.program, self.steps, self._make_driver = program, len(program.steps), make_driver
        checked = (n for n, step in enumerate(program.steps) if isinstance(step, KernelStep) and step.checks)
        self._records = {step: n for n, step in enumerate(checked)}
        self._launchers: dict[str, KernelLauncher] = {}
        self._code = {code.symbol: code for code in program.code}

    @functools.cached_property
    def driver(self) -> DeviceDriver:
        return self._make_driver()

    def frame(self, layout: Layout, arena: Memory, own: dict[int, Memory]) -> DeviceFrame:
        """`own` has the memory of the inputs, the outputs, the weights and the state."""
        buffers = [own.get(n) for n in range(len(self.program.buffers))]
        for n, buffer in enumerate(self.program.buffers):
            if buffer.storage is Storage.ARENA:
                buffers[n] = arena[layout.offsets[n] : layout.offsets[n] + layout.evaluate(buffer.type.nbytes)]
        return DeviceFrame(layout, buffers, self.driver.allocate(FAULT_BYTES * max(len(self._records), 1)))

    def launch(self, frame: DeviceFrame, first: int, end: int, watch: StepWatch | None = None) -> int:
        """Queue the steps `first..end`. Returns where it stopped: at `end` or past it, or at a host step."""
        while first < end:
            step = self.program.steps[first]
            if isinstance(step, BranchStep):
                holds = bool(self.driver.download(frame.buffers[step.buffers[0]])[0])
                first = first + 1 if holds == step.expected else step.target
            elif isinstance(step, KernelStep):
                with watch(first) if watch else contextlib.nullcontext():
                    self._launch_kernel(frame, first, step)
                first += 1
            else:
                break
        return first

    def _launch_kernel(self, frame: DeviceFrame, number: int, step: KernelStep) -> None:
        if step.symbol not in self._launchers:
            dtypes = [self.program.buffers[n].type.dtype for n in step.buffers]
            self._launchers[step.symbol] = self.driver.load(self._code[step.symbol], dtypes, step.is_library)
        layout, record = frame.layout, frame.faults[FAULT_BYTES * self._records.get(number, 0) :]
        if tasks := layout.evaluate(step.tasks):
            sizes = {symbol: layout.sizes[symbol] for symbol in step.sizes}
            self._launchers[step.symbol]([frame.buffers[n] for n in step.buffers], record, sizes, tasks)

    def clear_faults(self, frame: DeviceFrame) -> None:
        if self._records:
            self.driver.clear(frame.faults)

    def raise_fault(self, frame: DeviceFrame, steps: Sequence[int] | None = None) -> None:
        """If any of `steps` checks its indices or divisors, this waits for the stream."""
        if (
            not self._records
            or (steps is not None and self._records.keys().isdisjoint(steps))
            or self.driver.is_capturing()
        ):
            return
        records = self.driver.download(frame.faults).view(np.int64).reshape(-1, FAULT_WORDS).tolist()
        for number, (check, index, extent, _) in zip(self._records, records, strict=True):
            if check:
                raise failed_check(self.program.steps[number], check, index, extent)
