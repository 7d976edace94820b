"""A program whose machine code is linked into this process, and the frames in which it runs."""

import ctypes
from collections.abc import Sequence

from tensorglass.errors import TensorglassError
from tensorglass.ir.sizes import Symbol
from tensorglass.program.abi import CallField
from tensorglass.program.program import KernelStep, Program
from tensorglass.runtime.checks import failed_check
from tensorglass.runtime.native.linker import Library
from tensorglass.runtime.native.step_table import NativeLayout
from tensorglass.runtime.native.thread_pool import shared_pool
from tensorglass.system.pages import Pages

# Each call uses these, and a plain int indexes faster than an enum's member.
_FIRST = int(CallField.FIRST)
_END = int(CallField.END)
_POOL = int(CallField.POOL)
_WEIGHTS = int(CallField.WEIGHTS)
_TENSORS = int(CallField.TENSORS)


class CallFrame:
    """What one call has to itself: the record that native code reads, and an arena."""

    def __init__(self, words: int) -> None:
        self.words = (ctypes.c_int64 * words)()
        self.address = ctypes.addressof(self.words)
        self.arena: Pages | None = None
        self.layout: NativeLayout | None = None

    def use_layout(self, layout: NativeLayout, callers_arena: int | None) -> None:
        """Point the record at a step table and an arena. The frame's own arena grows if it has to."""
        self.layout = None
        if callers_arena is None and (self.arena is None or self.arena.size < layout.arena_bytes):
            self.arena = None  # The old arena goes first, so that the two never add up.
            self.arena = Pages(layout.arena_bytes)
        self.words[CallField.TABLE] = layout.table.ctypes.data
        self.words[CallField.THREADS] = layout.threads
        self.words[CallField.ARENA] = self.arena.address if self.arena else callers_arena or 0
        self.layout = layout


class NativeExecutable:
    """A linked program. It trusts the addresses that it is given: `NativeRunner` checks a user's arguments."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.steps = len(program.steps)
        self.pool = shared_pool(program.launcher)
        self._library = Library(program.code, {s.symbol for s in program.steps if isinstance(s, KernelStep)})
        self.idle_frames: list[CallFrame] = []

    def layout(self, sizes: dict[Symbol, int], threads: int, separate_buffers: bool = False) -> NativeLayout:
        return NativeLayout(self.program, self._library.__getitem__, sizes, threads, separate_buffers)

    def begin(
        self, layout: NativeLayout, weights: int, state: int, addresses: Sequence[int], arena: int | None = None
    ) -> CallFrame:
        """Give a frame that is ready to run. `addresses` are the inputs', then the outputs'.

        Unless it is given an `arena`, the frame has one of its own, and belongs in `idle_frames` afterwards.
        """
        try:
            frame = (self.idle_frames if arena is None else []).pop()
        except IndexError:
            frame = CallFrame(max([_TENSORS, *layout.slots]) + 1)
        if frame.layout is not layout:
            frame.use_layout(layout, arena)
        if layout.pool_size > 1:
            frame.words[_POOL] = self.pool.workers(layout.pool_size)
        frame.words[_WEIGHTS : _TENSORS + len(addresses)] = [weights, state, *addresses]
        return frame

    def run(self, frame: CallFrame, first: int, end: int) -> int:
        """Run steps `first..end` in one native call. Returns where it stopped: at `end`, or at a host step."""
        words = frame.words
        words[_FIRST] = first
        words[_END] = end
        stopped: int = self.pool.run(frame.address)
        if stopped < end and words[CallField.FAULT]:
            raise self.take_fault(frame, stopped)
        return stopped

    def take_fault(self, frame: CallFrame, stopped: int) -> TensorglassError:
        """Turn the frame's record of a failed check into an error, and clear the record for the next call."""
        check, index, extent = frame.words[CallField.FAULT : CallField.FAULT_LIMIT + 1]
        frame.words[CallField.FAULT] = 0
        return failed_check(self.program.steps[stopped], check, index, extent)
