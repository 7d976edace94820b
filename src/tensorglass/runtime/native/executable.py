"""A program that is loaded into the process, and the frames in which it runs."""

import ctypes
import functools
from collections.abc import Sequence

from tensorglass.errors import Cancelled, DivisionByZero, IndexOutOfRange, TensorglassError
from tensorglass.ir.sizes import Symbol
from tensorglass.program.abi import CallField
from tensorglass.program.program import KernelStep, Program, Step
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.native.linker import Library
from tensorglass.runtime.native.thread_pool import shared_pool
from tensorglass.system.pages import Pages

_FIRST, _END, _WEIGHTS, _TENSORS = (
    int(CallField.FIRST),
    int(CallField.END),
    int(CallField.WEIGHTS),
    int(CallField.TENSORS),
)


class CallFrame:
    """What one call has to itself: the record that native code reads, and an arena."""

    def __init__(self, words: int) -> None:
        self.words = (ctypes.c_int64 * words)()
        self.address = ctypes.addressof(self.words)
        self.arena: Pages | None = None
        self.layout: Layout | None = None

    def adopt(self, layout: Layout, lent_arena: int | None) -> None:
        self.layout = None
        if lent_arena is None and (self.arena is None or self.arena.size < layout.arena_bytes):
            self.arena = None  # The old arena goes first, so that the two never add up.
            self.arena = Pages(layout.arena_bytes)
        self.words[CallField.TABLE], self.words[CallField.THREADS] = layout.table.ctypes.data, layout.threads
        self.words[CallField.ARENA] = self.arena.address if self.arena else lent_arena or 0
        self.layout = layout


class NativeExecutable:
    def __init__(self, program: Program) -> None:
        self.program, self.steps = program, len(program.steps)
        self.pool = shared_pool(program.launcher)
        self._library = Library(program.code, {s.symbol for s in program.steps if isinstance(s, KernelStep)})
        self.idle_frames: list[CallFrame] = []

    @functools.cached_property
    def last_uses(self) -> dict[int, int]:
        """For each buffer other than an output, the last step that names it."""
        uses = {n: number for number, step in enumerate(self.program.steps) for n in step.buffers}
        return {n: number for n, number in uses.items() if n not in self.program.outputs}

    def layout(self, sizes: dict[Symbol, int], threads: int, apart: bool = False) -> Layout:
        return Layout(self.program, self._library, sizes, threads, apart)

    def begin(
        self, layout: Layout, weights: int, state: int, addresses: Sequence[int], arena: int | None = None
    ) -> CallFrame:
        """A frame that is ready to run. `addresses` are the inputs', then the outputs'.

        Unless it is given an `arena`, it has one of its own, and belongs in `idle_frames` afterwards.
        """
        try:
            frame = (self.idle_frames if arena is None else []).pop()
        except IndexError:
            frame = CallFrame(max([_TENSORS, *layout.slots]) + 1)
            frame.words[CallField.POOL] = self.pool.address
        if frame.layout is not layout:
            frame.adopt(layout, arena)
        if self.pool.size < layout.pool_size:
            self.pool.grow(layout.pool_size)
        frame.words[_WEIGHTS : _TENSORS + len(addresses)] = [weights, state, *addresses]
        return frame

    def run(self, frame: CallFrame, first: int, end: int) -> int:
        """Run steps `first..end` in one native call. Returns where it stopped: at `end`, or at a host step."""
        words = frame.words
        words[_FIRST], words[_END] = first, end
        stopped: int = self.pool.run(frame.address)
        if stopped < end and (words[CallField.FAULT] or words[CallField.CANCEL]):
            raise self.failure(frame, stopped)
        return stopped

    def failure(self, frame: CallFrame, stopped: int) -> TensorglassError:
        step, words = self.program.steps[stopped], frame.words
        fault, index, extent = words[CallField.FAULT : CallField.FAULT_LIMIT + 1]
        words[CallField.FAULT] = words[CallField.CANCEL] = 0
        if not fault:
            return Cancelled(f"The call was cancelled before step {stopped}.")
        return fault_in(step, fault, index, extent)


def fault_in(step: Step, check: int, index: int, extent: int) -> TensorglassError:
    """What a kernel's record of a failed check means. Checks count from 1."""
    assert isinstance(step, KernelStep)
    source = step.checks[check - 1]
    if extent < 0:
        return DivisionByZero(f"Integer division by zero, in {source}.")
    return IndexOutOfRange(f"Index {index} is out of range for a dimension of size {extent}, in {source}.")
