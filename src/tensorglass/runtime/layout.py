"""A program at particular sizes: where each buffer lies, and the table of steps that the native loop reads."""

from collections import Counter

import numpy as np

from tensorglass.errors import OutOfMemory
from tensorglass.ir.sizes import Size, Symbol, evaluate
from tensorglass.memory.maps import Entry, Key, MemoryMap
from tensorglass.memory.planner import MAX_BYTES, aligned, stack
from tensorglass.program.abi import CallField, StepField, StepKind
from tensorglass.program.program import BranchStep, HostStep, KernelStep, Program, Step, Storage, arena_sizes
from tensorglass.runtime.native.linker import Library

# Kernels need no more of an arena than that its widest elements are aligned. They prefer a cache line.
REQUIRED_ALIGNMENT = 8
# Python handles Ctrl-C only between native calls, so a long run returns to it about every tenth of a second.
WORK_BETWEEN_PAUSES = 1 << 34

_BLOCKS = {Storage.ARENA: CallField.ARENA, Storage.WEIGHT: CallField.WEIGHTS, Storage.STATE: CallField.STATE}


def call_slots(program: Program) -> list[int]:
    """For each buffer, the word of the call's record that holds its base: inputs, then outputs, then adopted ones."""
    adopted = [n for n, buffer in enumerate(program.buffers) if buffer.storage is Storage.ADOPTED]
    outputs = [n for n in program.outputs if program.buffers[n].storage is Storage.OUTPUT]
    own = {n: slot for slot, n in enumerate([*program.inputs, *outputs, *adopted], CallField.TENSORS)}
    return [own.get(n) or _BLOCKS.get(buffer.storage, 0) for n, buffer in enumerate(program.buffers)]


class Layout:
    """If `apart`, as for guard mode, each buffer has a slot of its own, and there is no arena."""

    def __init__(
        self, program: Program, library: Library, sizes: dict[Symbol, int], threads: int, apart: bool = False
    ) -> None:
        self.program, self.sizes, self.threads = program, sizes, threads
        self._known: dict[Size, int] = {}
        self.slots = [CallField.TENSORS + n for n in range(len(program.buffers))] if apart else call_slots(program)
        self.offsets = [0 if apart else buffer.offset for buffer in program.buffers]
        self.arena_bytes = 0
        if not apart:
            nbytes = arena_sizes(program.buffers, program.steps, self.evaluate, threads)
            offsets, self.arena_bytes = stack(list(program.arena.values()), [nbytes[n] for n in program.arena])
            for n, offset in zip(program.arena, offsets, strict=True):
                self.offsets[n] = offset
        if self.arena_bytes > MAX_BYTES:
            raise OutOfMemory(f"These shapes need an arena of {self.arena_bytes:,} bytes, more than any machine has.")

        rows: list[int] = []
        arguments: list[int] = []
        for step in program.steps:
            arguments += self._scratch_words(step)
            kind, function, tasks, words = self._row(step, library)
            rows += [kind, function, tasks, len(program.steps) * len(StepField) + len(arguments)]
            arguments += words
        self.pool_size = threads if StepKind.PARALLEL in rows[StepField.KIND :: len(StepField)] else 1
        self.table = np.array(rows + arguments, np.int64)
        self.pauses = self._pauses(program)
        self._known.clear()  # Layouts are kept by the dozen.

    def memory_map(self) -> MemoryMap:
        program, entries = self.program, []
        sizes, seen = arena_sizes(program.buffers, program.steps, self.evaluate, self.threads), Counter[Key]()
        for n, live in sorted(program.arena.items()):
            buffer = program.buffers[n]
            seen[key := (buffer.name, *buffer.key)] += 1
            key = (buffer.name + f"#{seen[key]}" * (seen[key] > 1), *buffer.key)
            entries.append(Entry(key, self.offsets[n], sizes[n], REQUIRED_ALIGNMENT, buffer.type.dtype.numpy, live))
        return MemoryMap(entries)

    def evaluate(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._known:
            self._known[size] = evaluate(size, self.sizes)
        return self._known[size]

    def _pauses(self, program: Program) -> list[int]:
        """The steps at which each native call ends. There is no pause once an input or state has been written."""
        lasting = {n for n, buffer in enumerate(program.buffers) if buffer.storage in (Storage.INPUT, Storage.STATE)}
        pauses, work = [], 0
        for number, step in enumerate(program.steps):
            if work >= WORK_BETWEEN_PAUSES:
                pauses.append(number)
                work = 0
            if isinstance(step, KernelStep):
                if step.buffers[0] in lasting:
                    break
                work += self.evaluate(step.work)
        return [*pauses, len(program.steps)]

    def _row(self, step: Step, library: Library) -> tuple[StepKind, int, int, list[int]]:
        if isinstance(step, HostStep):
            return StepKind.HOST, 0, 0, []
        words = [word for n in step.buffers for word in (self.slots[n], self.offsets[n])]
        if isinstance(step, BranchStep):
            return StepKind.BRANCH, step.target, step.expected, words
        words += [self.sizes[symbol] for symbol in step.sizes]
        kind = StepKind.PARALLEL if step.workers(self.evaluate, self.threads) > 1 else StepKind.SERIAL
        return kind, library[step.symbol], self.evaluate(step.tasks), words

    def _scratch_words(self, step: Step) -> list[int]:
        scratch = reversed(step.scratch) if isinstance(step, KernelStep) else ()
        shares = ((n, aligned(self.evaluate(self.program.buffers[n].type.nbytes))) for n in scratch)
        return [word for n, share in shares for word in (self.slots[n], self.offsets[n], share)]
