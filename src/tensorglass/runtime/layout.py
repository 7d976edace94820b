"""A program at particular sizes: where each buffer lies in the arena, on any backend."""

from collections import Counter

from tensorglass.errors import OutOfMemory
from tensorglass.ir.sizes import Size, Symbol, evaluate
from tensorglass.memory.maps import Entry, Key, MemoryMap
from tensorglass.memory.planner import stack
from tensorglass.program.abi import MAX_TAPE_VALUE
from tensorglass.program.program import KernelStep, Program, Storage, arena_sizes

# Kernels need no more of an arena than that its widest elements are aligned. They prefer a cache line.
REQUIRED_ALIGNMENT = 8
# Python handles Ctrl-C only between native calls, so a long run returns to it about every tenth of a second.
WORK_BETWEEN_PAUSES = 1 << 34
_WRITTEN_IN_PLACE = (Storage.INPUT, Storage.STATE)


class Layout:
    """The offset of each of a program's buffers, for one value of each symbolic size and one thread count.

    A late size that is not given is zero, so that the arena is then the part that is known before the call.
    """

    def __init__(self, program: Program, sizes: dict[Symbol, int], threads: int) -> None:
        self.program = program
        self.sizes = dict.fromkeys(program.late_sizes, 0) | sizes
        self.threads = threads
        self._evaluated: dict[Size, int] = {}
        self.offsets, self.arena_bytes = self._place_arena_buffers()
        if self.arena_bytes >= MAX_TAPE_VALUE:
            raise OutOfMemory(
                f"These shapes need an arena of {self.arena_bytes:,} bytes or more, which no machine has."
            )
        self.first_write = self._find_first_write()
        self.pauses = self._find_pauses()

    def evaluate(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._evaluated:
            self._evaluated[size] = evaluate(size, self.sizes)
        return self._evaluated[size]

    def memory_map(self) -> MemoryMap:
        """List the arena's buffers for people to read. Buffers that share a name are numbered."""
        program = self.program
        sizes = arena_sizes(program.buffers, program.steps, self.evaluate, self.threads)
        seen = Counter[Key]()
        entries = []
        for n, live in sorted(program.arena.items()):
            buffer = program.buffers[n]
            key = (buffer.name, *buffer.key)
            seen[key] += 1
            if seen[key] > 1:
                key = (f"{buffer.name}#{seen[key]}", *buffer.key)
            entries.append(Entry(key, self.offsets[n], sizes[n], REQUIRED_ALIGNMENT, buffer.type.dtype.numpy, live))
        return MemoryMap(entries)

    def _place_arena_buffers(self) -> tuple[list[int], int]:
        """Stack the buffers in the planner's order. Returns every buffer's offset, and the arena's size."""
        program = self.program
        nbytes = arena_sizes(program.buffers, program.steps, self.evaluate, self.threads)
        stacked, arena_bytes = stack(list(program.arena.values()), [nbytes[n] for n in program.arena])
        offsets = dict(zip(program.arena, stacked, strict=True))
        return [offsets.get(n, buffer.offset) for n, buffer in enumerate(program.buffers)], arena_bytes

    def _work_by_step(self) -> list[int]:
        return [self.evaluate(step.work) if isinstance(step, KernelStep) else 0 for step in self.program.steps]

    def _find_first_write(self) -> int:
        """Find the first step that writes to an input or to the state, or else give the number of steps."""
        program = self.program
        for number, step in enumerate(program.steps):
            if isinstance(step, KernelStep) and program.buffers[step.buffers[0]].storage in _WRITTEN_IN_PLACE:
                return number
        return len(program.steps)

    def _find_pauses(self) -> list[int]:
        """List the steps before which a call returns to Python, and then its end.

        There is no pause once an input or state has been written, so Ctrl-C never leaves those half updated.
        """
        program = self.program
        pauses = []
        work = 0
        for number, step_work in enumerate(self._work_by_step()[: self.first_write + 1]):
            if work >= WORK_BETWEEN_PAUSES:
                pauses.append(number)
                work = 0
            work += step_work
        return [*pauses, len(program.steps)]
