"""Loads a program's kernels on a GPU, launches its steps, and raises the errors that its kernels report."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorglass.backends.cuda.driver import DeviceDriver, KernelLauncher, Memory
from tensorglass.backends.cuda.profiling.tracer import StepWatch
from tensorglass.ir.sizes import Symbol, variables
from tensorglass.program.program import BranchStep, KernelStep, Program, Storage
from tensorglass.runtime.checks import failed_check
from tensorglass.runtime.layout import Layout

# A step's fault record is the check's number, the value and the limit, padded so that each record is aligned.
FAULT_WORDS = 4
FAULT_BYTES = 8 * FAULT_WORDS


@dataclass(frozen=True)
class DeviceFrame:
    """The device memory of one call: each of the program's buffers, and the fault records."""

    layout: Layout
    buffers: list[Memory]  # None for a Python object, and for a fallback's result until it is adopted.
    faults: Memory


class DeviceExecutable:
    """A program on one GPU. It launches ranges of steps, and loads each kernel when it is first launched.

    The driver too is made on first use, so that a program can be compiled and saved with no GPU.
    """

    def __init__(self, program: Program, make_driver: Callable[[], DeviceDriver]) -> None:
        self.program = program
        self.steps = len(program.steps)
        self._make_driver = make_driver
        checked_steps = [n for n, step in enumerate(program.steps) if isinstance(step, KernelStep) and step.checks]
        # For each step that has run-time checks, the number of its fault record.
        self._fault_records = {step: record for record, step in enumerate(checked_steps)}
        self._launchers: dict[str, KernelLauncher] = {}
        self._code = {code.symbol: code for code in program.code}

    @functools.cached_property
    def driver(self) -> DeviceDriver:
        return self._make_driver()

    def frame(self, layout: Layout, arena: Memory, external: dict[int, Memory]) -> DeviceFrame:
        """Give each buffer its memory for one call: a slice of `arena`, or its entry in `external`.

        `external` has the inputs, the outputs, the weights and the state, by buffer number.
        """
        buffers = [external.get(n) for n in range(len(self.program.buffers))]
        for n, buffer in enumerate(self.program.buffers):
            if buffer.storage is Storage.ARENA:
                start = layout.offsets[n]
                buffers[n] = arena[start : start + layout.evaluate(buffer.type.nbytes)]
        faults = self.driver.allocate(FAULT_BYTES * max(len(self._fault_records), 1))
        return DeviceFrame(layout, buffers, faults)

    def launch(self, frame: DeviceFrame, first: int, end: int, watch: StepWatch | None = None) -> int:
        """Queue steps `first..end`. Returns where it stopped: at `end`, past it after a branch, or at a host step."""
        while first < end:
            step = self.program.steps[first]
            if isinstance(step, BranchStep):
                condition = bool(self.driver.download(frame.buffers[step.buffers[0]])[0])
                first = first + 1 if condition == step.expected else step.target
            elif isinstance(step, KernelStep):
                with watch(first) if watch else contextlib.nullcontext():
                    self._launch_kernel(frame, first, step)
                first += 1
            else:
                break
        return first

    def _launch_kernel(self, frame: DeviceFrame, number: int, step: KernelStep) -> None:
        """Queue one step's kernel, unless its grid is empty."""
        if step.symbol not in self._launchers:
            dtypes = [self.program.buffers[n].type.dtype for n in step.buffers]
            self._launchers[step.symbol] = self.driver.load(self._code[step.symbol], dtypes, step.is_library)
        programs = frame.layout.evaluate(step.tasks)
        if programs:
            buffers = [frame.buffers[n] for n in step.buffers]
            fault_record = frame.faults[FAULT_BYTES * self._fault_records.get(number, 0) :]
            symbols = (x for size in step.sizes for x in variables(size) if isinstance(x, Symbol))
            sizes = {symbol: frame.layout.sizes[symbol] for symbol in symbols}
            self._launchers[step.symbol](buffers, fault_record, sizes, programs)

    def clear_faults(self, frame: DeviceFrame) -> None:
        if self._fault_records:
            self.driver.clear(frame.faults)

    def raise_fault(self, frame: DeviceFrame, steps: Sequence[int] | None = None) -> None:
        """Raise the error for the first bad index or zero divisor that a kernel has reported, if there is one.

        Reading the fault records waits for the stream, so it is skipped if none of `steps` (by default, all of them)
        has a check, and while the caller is capturing a graph.
        """
        if not self._fault_records:
            return
        if steps is not None and self._fault_records.keys().isdisjoint(steps):
            return
        if self.driver.is_capturing():
            return
        words = self.driver.download(frame.faults).view(np.int64)
        records = words.reshape(-1, FAULT_WORDS).tolist()
        for number, (check, index, extent, _) in zip(self._fault_records, records, strict=True):
            if check:
                raise failed_check(self.program.steps[number], check, index, extent)
