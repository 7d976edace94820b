"""A program whose machine code is linked into this process."""

from collections.abc import Sequence

from tensorglass.errors import InputError, OutOfMemory
from tensorglass.ir.sizes import Symbol
from tensorglass.program.abi import CallField, StepField
from tensorglass.program.program import GuardStep, HostStep, KernelStep, Program, SizeStep
from tensorglass.runtime.checks import failed_check, failed_guard
from tensorglass.runtime.lending import AddressRange
from tensorglass.runtime.native.frame import CallFrame
from tensorglass.runtime.native.linker import Library
from tensorglass.runtime.native.step_table import NativeLayout, TableTemplate
from tensorglass.runtime.native.thread_pool import shared_pool

# A block that has to grow takes this many times what it needs, so that a loop copies each byte only a few times.
# The pages that stay untouched take no memory.
GROWTH = 2
# Each call uses these, and a plain int indexes faster than an enum's member.
_FIRST = int(CallField.FIRST)
_END = int(CallField.END)
_POOL = int(CallField.POOL)
_WEIGHTS = int(CallField.WEIGHTS)
_TENSORS = int(CallField.TENSORS)


class NativeExecutable:
    """A linked program. It trusts the addresses that it is given: `NativeRunner` checks a user's arguments."""

    def __init__(self, program: Program, memory_limit: int | None = None) -> None:
        self.program = program
        self.steps = len(program.steps)
        self.pool = shared_pool(program.launcher)
        self._library = Library(program.code, {s.symbol for s in program.steps if isinstance(s, KernelStep)})
        self.idle_frames: list[CallFrame] = []
        self._memory_limit = memory_limit
        self._has_late_sizes = bool(program.late_sizes)
        self._templates: dict[tuple[int, bool], TableTemplate] = {}

    def layout(self, sizes: dict[Symbol, int], threads: int, separate_buffers: bool = False) -> NativeLayout:
        """Have generated code compute the step table for these sizes."""
        key = (threads, separate_buffers)
        if key not in self._templates:
            self._templates[key] = TableTemplate(self.program, self._library.__getitem__, *key)
        template = self._templates[key]
        return NativeLayout(template, template.fill(sizes, self.pool.run_tape), sizes)

    def begin(
        self,
        layout: NativeLayout,
        weights: int,
        state: int,
        addresses: Sequence[int],
        arena: AddressRange | None = None,
    ) -> CallFrame:
        """Give a frame that is ready to run. `addresses` are the inputs', then the outputs'.

        Unless it is given an `arena`, the frame has one of its own, and belongs in `idle_frames` afterwards.
        """
        try:
            frame = (self.idle_frames if arena is None else []).pop()
        except IndexError:
            frame = CallFrame(max([_TENSORS, *layout.slots]) + 1)
        if self._has_late_sizes and self._memory_limit is not None:
            frame.free_blocks()  # What an earlier call needed must not count against this one.
        if frame.layout is not layout or self._has_late_sizes:
            frame.use_layout(layout, arena)
        if layout.pool_size > 1:
            frame.words[_POOL] = self.pool.workers(layout.pool_size)
        frame.words[_WEIGHTS : _TENSORS + len(addresses)] = [weights, state, *addresses]
        return frame

    def run(self, frame: CallFrame, first: int, end: int) -> int:
        """Run steps `first..end`. Returns where it stopped: at a host step, or at the first step outside that range.

        That takes one native call, unless the call pauses or needs more memory.
        """
        words = frame.words
        words[_END] = end
        step = first
        while True:
            words[_FIRST] = step
            step = int(self.pool.run(frame.address))
            if step >= end:
                return step
            if frame.on_return:
                frame.on_return()
            if words[CallField.FAULT]:
                self.handle_fault(frame, step)
            elif step < first or words[CallField.STOP] or isinstance(self.program.steps[step], HostStep):
                return step

    def handle_fault(self, frame: CallFrame, stopped: int) -> None:
        """Give a step the memory that it lacked, or else raise the error for its failed check."""
        check, index, extent = frame.words[CallField.FAULT : CallField.FAULT_LIMIT + 1]
        frame.words[CallField.FAULT] = 0
        step = self.program.steps[stopped]
        if isinstance(step, KernelStep):
            raise failed_check(step, check, index, extent)
        known = frame.late_sizes()
        if isinstance(step, GuardStep) or (isinstance(step, SizeStep) and known[step.symbol] < step.symbol.low):
            raise failed_guard(self.program, step, known)
        _, slot, needed, _ = frame.table[stopped * len(StepField) :][: len(StepField)].tolist()
        found = f"The sizes that this call's data gives in {step.sources[0]}"
        if slot == CallField.ARENA and slot not in frame.blocks:
            capacity = frame.words[CallField.ARENA_BYTES]
            raise InputError(f"{found} need an arena of at least {needed:,} bytes, but this one has {capacity:,}.")
        if self._memory_limit is not None and (total := frame.bytes_besides(slot) + needed) > self._memory_limit:
            raise OutOfMemory(f"{found} need {total:,} bytes, but memory_limit is {self._memory_limit:,}.")
        # Under a limit a block has no room to spare, so the blocks' sizes add up to what the call needs.
        frame.grow(slot, needed * GROWTH if self._memory_limit is None else needed)
