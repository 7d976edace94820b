"""Decides which of a program's stored values an observer can rely on, given its branches, loops and late sizes."""

from collections.abc import Collection
from dataclasses import replace

from tensorglass.ir.control import late_symbols_in
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.sizes import Symbol
from tensorglass.program.program import BranchStep, ControlStep, Placement, Program, SizeStep, Step, Storage, loops_in


def written_by(step: Step) -> int | None:
    """Give the buffer that a step writes. The launcher's own steps write none."""
    return None if isinstance(step, ControlStep) else step.buffers[0]


def same_memory(program: Program, buffer: int) -> set[int]:
    """List the buffers that stand for one value's memory. A loop variable that grows has one for each of its shapes."""
    own = program.buffers[buffer]
    if own.storage is not Storage.GROWING:
        return {buffer}
    return {n for n, other in enumerate(program.buffers) if (other.storage, other.name) == (own.storage, own.name)}


class ControlFlow:
    """The points of a program that every call reaches exactly once, and the late sizes that are read at those.

    A point is a count of steps that have run, like `Placement.steps`.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        loop_heads = {loop.start - 1 for loop in loops_in(program.steps)}
        self._conditional: set[int] = set()
        for number, step in enumerate(program.steps):
            if isinstance(step, BranchStep):
                # A branch's last value is complete at its target. A loop's results are there even if it never ran.
                last = step.target - 1 if number in loop_heads else step.target
                self._conditional.update(range(number + 1, last + 1))
        self._sizes_known_at: dict[Symbol, int] = {
            step.symbol: number + 1
            for number, step in enumerate(program.steps)
            if isinstance(step, SizeStep) and number + 1 not in self._conditional
        }

    def has_sizes(self, symbols: Collection[Symbol]) -> bool:
        """Tell whether each of these late sizes has one value in every call that ends."""
        return all(symbol in self._sizes_known_at for symbol in symbols)

    def placements(self, graph: Graph) -> dict[Node, Placement]:
        """Map each traced node to its placement, leaving out those that a call may skip or compute several times."""
        found = ((graph.nodes[n], self.once_sized(placement)) for n, placement in self._program.values.items())
        return {node: at for node, at in found if at and at.steps not in self._conditional}

    def once_sized(self, placement: Placement) -> Placement | None:
        """Put off reading a tensor until its late sizes are known. None if its buffer does not hold it for so long."""
        program = self._program
        buffer = program.buffers[placement.buffer]
        symbols = {*late_symbols_in((placement.view, buffer.type))}
        if not self.has_sizes(symbols):
            return None
        ready = max((self._sizes_known_at[symbol] for symbol in symbols), default=0)
        if ready <= placement.steps:
            return placement
        is_dead = buffer.storage is Storage.ARENA and program.arena[placement.buffer][1] < ready
        is_overwritten = placement.buffer in map(written_by, program.steps[placement.steps : ready])
        if is_dead or is_overwritten or placement.steps in self._conditional:
            return None
        return replace(placement, steps=ready)
