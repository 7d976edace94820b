"""A program at particular sizes: where each buffer lies, and the table of steps that the native loop reads."""

import numpy as np

from tensorglass.ir.sizes import Size, Symbol, evaluate
from tensorglass.memory.planner import peak_live_bytes, stack
from tensorglass.program.abi import TASK_BITS, Call, Kind, Row
from tensorglass.program.program import THREADS, BranchStep, HostStep, KernelStep, Program, Step, Storage
from tensorglass.runtime.loader import Library

# Less work than this takes a few microseconds, which is about what handing it to the team and waiting costs.
MIN_PARALLEL_WORK = 1 << 18

# Python handles Ctrl-C only between native calls, so a long run returns to it about every tenth of a second.
WORK_BETWEEN_PAUSES = 1 << 34

_BLOCKS = {Storage.ARENA: Call.ARENA, Storage.WEIGHT: Call.WEIGHTS, Storage.STATE: Call.STATE}


def call_slots(program: Program) -> list[int]:
    """For each buffer, the word of the call's record that holds its base: inputs, then outputs, then adopted ones."""
    adopted = [n for n, buffer in enumerate(program.buffers) if buffer.storage is Storage.ADOPTED]
    outputs = [n for n in program.outputs if program.buffers[n].storage is Storage.OUTPUT]
    own = {n: slot for slot, n in enumerate([*program.inputs, *outputs, *adopted], Call.TENSORS)}
    return [own.get(n) or _BLOCKS.get(buffer.storage, 0) for n, buffer in enumerate(program.buffers)]


class Layout:
    def __init__(self, program: Program, library: Library, sizes: dict[Symbol, int], threads: int) -> None:
        self.sizes, self.threads = sizes | {THREADS: threads}, threads
        self._known: dict[Size, int] = {}
        self._lifetimes = list(program.arena.values())
        self._bytes = [self.evaluate(program.buffers[n].type.nbytes) for n in program.arena]
        offsets, self.arena_bytes = stack(self._lifetimes, self._bytes)
        self.offsets = [buffer.offset for buffer in program.buffers]
        for n, offset in zip(program.arena, offsets, strict=True):
            self.offsets[n] = offset

        self._slots, self._buffers = call_slots(program), program.buffers
        rows: list[int] = []
        arguments: list[int] = []
        kinds = set()
        for step in program.steps:
            kind, function, tasks, words = self._row(step, library)
            rows += [kind, function, tasks, len(program.steps) * len(Row) + len(arguments)]
            arguments += words
            kinds.add(kind)
        self.team_size = threads if Kind.PARALLEL in kinds else 1
        self.table = np.array(rows + arguments, np.int64)
        self.pauses = self._pauses(program)

    @property
    def lower_bound_bytes(self) -> int:
        return peak_live_bytes((*live, size) for live, size in zip(self._lifetimes, self._bytes, strict=True))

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

    def _row(self, step: Step, library: Library) -> tuple[Kind, int, int, list[int]]:
        if isinstance(step, HostStep):
            return Kind.HOST, 0, 0, []
        words = [word for n in step.buffers for word in (self._slots[n], self.offsets[n])]
        if isinstance(step, BranchStep):
            return Kind.BRANCH, step.target, step.expected, words
        if step.scratch is None:
            words += [Call.ARENA, 0, 0]
        else:
            words += [Call.ARENA, self.offsets[step.scratch], self.evaluate(self._buffers[step.scratch].type.shape[1])]
        words += [self.sizes[symbol] for symbol in step.sizes]
        tasks = self.evaluate(step.tasks)
        shared = self.threads > 1 and 1 < tasks < 1 << TASK_BITS and self.evaluate(step.work) >= MIN_PARALLEL_WORK
        return Kind.PARALLEL if shared else Kind.SERIAL, library[step.symbol], tasks, words
