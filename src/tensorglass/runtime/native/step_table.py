"""The table of steps that the generated launcher walks. `program/abi.py` gives its format."""

from collections.abc import Callable

import numpy as np

from tensorglass.ir.sizes import Symbol
from tensorglass.memory.planner import aligned
from tensorglass.program.abi import CallField, StepField, StepKind
from tensorglass.program.program import BranchStep, HostStep, KernelStep, Program, Step, Storage
from tensorglass.runtime.layout import Layout

_BLOCKS = {Storage.ARENA: CallField.ARENA, Storage.WEIGHT: CallField.WEIGHTS, Storage.STATE: CallField.STATE}


class NativeLayout(Layout):
    """A layout with its step table. `slots` gives the word of the call's record that holds each buffer's base."""

    def __init__(
        self,
        program: Program,
        address_of: Callable[[str], int],
        sizes: dict[Symbol, int],
        threads: int,
        separate_buffers: bool = False,
    ) -> None:
        super().__init__(program, sizes, threads, separate_buffers)
        if separate_buffers:
            self.slots = [CallField.TENSORS + n for n in range(len(program.buffers))]
        else:
            self.slots = _call_slots(program)

        rows: list[int] = []
        arguments: list[int] = []
        first_argument = len(program.steps) * len(StepField)
        for step in program.steps:
            arguments += self._scratch_words(step)
            kind, function, tasks, words = self._row(step, address_of)
            rows += [kind, function, tasks, first_argument + len(arguments)]
            arguments += words
        self.table = np.array(rows + arguments, np.int64)
        self.pool_size = threads if StepKind.PARALLEL in rows[StepField.KIND :: len(StepField)] else 1
        self._evaluated.clear()  # Layouts are kept by the dozen.

    def _row(self, step: Step, address_of: Callable[[str], int]) -> tuple[StepKind, int, int, list[int]]:
        """Give a step's first three words in the table, and its arguments."""
        if isinstance(step, HostStep):
            return StepKind.HOST, 0, 0, []
        words = [word for n in step.buffers for word in (self.slots[n], self.offsets[n])]
        if isinstance(step, BranchStep):
            return StepKind.BRANCH, step.target, step.expected, words
        words += map(self.evaluate, step.sizes)
        kind = StepKind.PARALLEL if step.workers(self.evaluate, self.threads) > 1 else StepKind.SERIAL
        return kind, address_of(step.symbol), self.evaluate(step.tasks), words

    def _scratch_words(self, step: Step) -> list[int]:
        """Give the words in front of a step's arguments, which locate each thread's scratch space."""
        words = []
        for n in reversed(step.scratch) if isinstance(step, KernelStep) else ():
            bytes_per_thread = aligned(self.evaluate(self.program.buffers[n].type.nbytes))
            words += [self.slots[n], self.offsets[n], bytes_per_thread]
        return words


def _call_slots(program: Program) -> list[int]:
    """Assign a slot to each input, then each output, then each adopted tensor. The others share their block's."""
    outputs = [n for n in program.outputs if program.buffers[n].storage is Storage.OUTPUT]
    adopted = [n for n, buffer in enumerate(program.buffers) if buffer.storage is Storage.ADOPTED]
    own = {n: slot for slot, n in enumerate([*program.inputs, *outputs, *adopted], CallField.TENSORS)}
    return [own.get(n) or _BLOCKS.get(buffer.storage, 0) for n, buffer in enumerate(program.buffers)]
