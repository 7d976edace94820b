"""The table of steps that the generated launcher walks. `program/abi.py` gives its format."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tensorglass.ir.sizes import Size, Symbol
from tensorglass.memory.planner import ALIGNMENT
from tensorglass.program.abi import CallField, StepField, StepKind, TapeField, TapeOp
from tensorglass.program.late import planned_bytes
from tensorglass.program.program import (
    MIN_PARALLEL_WORK,
    THREADS,
    BranchStep,
    GuardStep,
    HostStep,
    KernelStep,
    Program,
    ReserveStep,
    SizeStep,
    Step,
    Storage,
)
from tensorglass.program.tape import Register, Tape, Word, saturated, section_of
from tensorglass.runtime.layout import Layout

Table = NDArray[np.int64]
# Runs a tape, given the addresses of it and of a table, and its first and end instructions.
RunTape = Callable[[int, int, int, int], int]

_BLOCKS = {Storage.ARENA: CallField.ARENA, Storage.WEIGHT: CallField.WEIGHTS, Storage.STATE: CallField.STATE}


class TableTemplate:
    """A program's step table for one thread count, with the tape that fills in whatever depends on sizes.

    `slots` gives the word of the call's record that holds each buffer's base. With `separate_buffers`, as in guard
    mode, there is no arena, and the caller gives each buffer an address of its own.

    An export to C has None for `threads`, which makes that one more symbol. It has no other way to evaluate a size, so
    the tape also leaves each of `further_sizes` at `size_words`.
    """

    def __init__(
        self,
        program: Program,
        address_of: Callable[[str], int],
        threads: int | None,
        separate_buffers: bool = False,
        further_sizes: Sequence[Size] = (),
    ) -> None:
        self.program = program
        self.slots = _call_slots(program, separate_buffers)
        self._address_of = address_of
        self._tape = tape = Tape(list(program.late_sizes), known={} if threads is None else {THREADS: threads})
        self.threads = tape.symbol(THREADS)
        self._offsets: list[Word] = [0 if separate_buffers else buffer.offset for buffer in program.buffers]
        # The arena's size once each section of the tape has run.
        self._tops: list[Word] = [0] * len(tape.sections)
        if not separate_buffers:
            self._stack_arena()

        rows: list[Word] = []
        arguments: list[Word] = []
        first_argument = len(program.steps) * len(StepField)
        starts = []  # Of each step's arguments.
        for step in program.steps:
            arguments += self._scratch_words(step)
            starts.append(first_argument + len(arguments))
            kind, function, tasks, words = self._row(step)
            rows += [kind, function, tasks, starts[-1]]
            arguments += words
        works = [tape.size(step.work) if isinstance(step, KernelStep) else 0 for step in program.steps]
        further = {size: tape.size(size) for size in further_sizes}

        # The registers follow the rows and the arguments.
        base = first_argument + len(arguments)
        self.offset_words = base + np.array([*map(tape.register, self._offsets)], np.intp)
        self.work_words = base + np.array([*map(tape.register, works)], np.intp)
        self.size_words = {size: base + tape.register(word) for size, word in further.items()}
        self.arena_word = base + tape.register(self._tops[-1])
        self.symbol_words = {symbol: base + register.number for symbol, register in tape.symbols.items()}
        sections = _relocated(tape, base, rows + arguments)
        self.section_ends = list(itertools.accumulate(map(len, sections)))
        self.tape = np.array([*itertools.chain(*sections)], np.int64).reshape(-1, len(TapeField))
        constants = [0 if isinstance(word, Register) else saturated(word) for word in rows + arguments]
        self.blank = np.array(constants + tape.initial, np.int64)
        for step, start in zip(program.steps, starts, strict=True):
            if isinstance(step, SizeStep):
                section = program.late_sizes[step.symbol]
                bounds = self.section_ends[section - 1 : section + 1]
                after_buffer = start + 2 * len(step.buffers)  # Each buffer is a slot and an offset.
                known = [self.symbol_words[step.symbol], *bounds]
                self.blank[after_buffer : after_buffer + len(known)] = known

    def fill(self, sizes: dict[Symbol, int], run_tape: RunTape) -> Table:
        """Make the table for a call's sizes. A late size is zero unless it is given."""
        table = self.blank.copy()
        for symbol, word in self.symbol_words.items():
            table[word] = sizes.get(symbol, 0) if symbol in self.program.late_sizes else sizes[symbol]
        run_tape(self.tape.ctypes.data, table.ctypes.data, 0, len(self.tape))
        return table

    def _stack_arena(self) -> None:
        """Stack the buffers in the planner's order: each lies just above the earlier ones that are live with it."""
        program = self.program
        tape = self._tape
        late = program.late_sizes
        sizes = {
            n: tape.maximum(tape.size(planned_bytes(program.buffers[n].type.nbytes, late)), 0) for n in program.arena
        }
        for step in program.steps:
            if isinstance(step, KernelStep):
                for n in step.scratch:
                    copies = self.threads if step.has_late_work(late) else self._workers(step)
                    sizes[n] += _aligned(sizes[n]) * (copies + -1)
        heights: list[Word] = [0] * len(program.steps)
        for n, (first, end) in program.arena.items():
            if sizes[n] != 0:
                self._offsets[n] = tape.maximum(*dict.fromkeys(heights[first:end]))
                top = self._offsets[n] + sizes[n]
                heights[first:end] = [_aligned(top)] * (end - first)
                self._tops[section_of(top)] = tape.maximum(self._tops[section_of(top)], top)
        self._tops = list(itertools.accumulate(self._tops, tape.maximum))

    def _workers(self, step: KernelStep) -> Word:
        """Compute what `KernelStep.workers` does."""
        tape = self._tape
        tasks = tape.size(step.tasks)
        has_work = tape.at_least(tape.size(step.work), MIN_PARALLEL_WORK)
        return tape.maximum(tape.minimum(tasks, self.threads) * has_work, 1)

    def _row(self, step: Step) -> tuple[Word, int, Word, list[Word]]:
        """Give a step's first three words in the table, and its arguments."""
        tape = self._tape
        if isinstance(step, HostStep):
            return StepKind.HOST, 0, 0, []
        if isinstance(step, GuardStep):
            return StepKind.GUARD, 0, tape.size(step.size), []
        words = [word for n in step.buffers for word in (self.slots[n], self._offsets[n])]
        if isinstance(step, BranchStep):
            return StepKind.BRANCH, step.target, step.expected, words
        if isinstance(step, SizeStep):  # The three last words are set when the tape is complete.
            arena_bytes = self._tops[self.program.late_sizes[step.symbol]]
            return StepKind.SIZE, CallField.ARENA, arena_bytes, [*words, 0, 0, 0]
        if isinstance(step, ReserveStep):
            (n,) = step.buffers
            return StepKind.RESERVE, self.slots[n], tape.size(self.program.buffers[n].type.nbytes), []
        words += map(tape.size, step.sizes)
        is_parallel = tape.at_least(self._workers(step), 2)
        kind = is_parallel * (StepKind.PARALLEL - StepKind.SERIAL) + StepKind.SERIAL.value
        return kind, self._address_of(step.symbol), tape.size(step.tasks), words

    def _scratch_words(self, step: Step) -> list[Word]:
        """Give the words in front of a step's arguments, which locate each thread's scratch space."""
        words: list[Word] = []
        for n in reversed(step.scratch) if isinstance(step, KernelStep) else ():
            bytes_per_thread = _aligned(self._tape.size(self.program.buffers[n].type.nbytes))
            words += [self.slots[n], self._offsets[n], bytes_per_thread]
        return words


class NativeLayout(Layout):
    """A layout that is read from a step table, which the tape has filled in."""

    def __init__(self, template: TableTemplate, table: Table, sizes: dict[Symbol, int]) -> None:
        self.template = template
        self.table = table
        self.slots = template.slots
        program = template.program
        late = {symbol: int(table[template.symbol_words[symbol]]) for symbol in program.late_sizes}
        assert isinstance(template.threads, int)
        super().__init__(program, sizes | late, template.threads)
        kinds = table[StepField.KIND : len(program.steps) * len(StepField) : len(StepField)]
        self.pool_size = self.threads if late or StepKind.PARALLEL in kinds else 1

    def _place_arena_buffers(self) -> tuple[list[int], int]:
        return self.table[self.template.offset_words].tolist(), int(self.table[self.template.arena_word])

    def _work_by_step(self) -> list[int]:
        works: list[int] = self.table[self.template.work_words].tolist()
        return works


def _aligned(size: Word) -> Word:
    return (size + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT


def _relocated(tape: Tape, base: int, words: list[Word]) -> list[list[tuple[int, ...]]]:
    """Give the tape's sections with its registers at `base` in the table, and with moves into the table's `words`."""
    sections: list[list[tuple[int, ...]]] = [
        [(op, base + result, base + x, base + y) for op, result, x, y in section] for section in tape.sections
    ]
    for position, word in enumerate(words):
        if isinstance(word, Register):
            sections[word.section].append((TapeOp.MOVE, position, base + word.number, base + word.number))
    return sections


def _call_slots(program: Program, separate_buffers: bool) -> list[int]:
    """Assign a slot to each input, then each output, then each adopted tensor. The others share their block's.

    Last come two words for each loop variable that grows: its capacity, and its slot.
    """
    buffers = program.buffers
    outputs = [n for n in program.outputs if buffers[n].storage is Storage.OUTPUT]
    adopted = [n for n, buffer in enumerate(buffers) if buffer.storage is Storage.ADOPTED]
    separate = range(len(buffers)) if separate_buffers else [*program.inputs, *outputs, *adopted]
    own = {n: slot for slot, n in enumerate(separate, CallField.TENSORS)}
    variables: dict[str, int] = {}
    for n, buffer in enumerate(buffers):
        if buffer.storage is Storage.GROWING:
            own[n] = variables.setdefault(buffer.name, CallField.TENSORS + len(separate) + 2 * len(variables) + 1)
    return [own.get(n) or _BLOCKS.get(buffer.storage, 0) for n, buffer in enumerate(buffers)]
