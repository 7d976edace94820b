"""Runs the program that prepares the weights, and gives it each of them only for the steps that read it."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.ir.sizes import typical
from tensorglass.program.program import CompiledPrograms, Program
from tensorglass.runtime.native.executable import NativeExecutable
from tensorglass.runtime.native.guarded import GuardedCall
from tensorglass.runtime.native.stepping import NativeCall
from tensorglass.runtime.tensors import NUMPY
from tensorglass.system.free_memory import require_memory
from tensorglass.system.pages import Pages
from tensorglass.weights.sources import MAX_PART_ELEMENTS

# Is told how much of the work is done, and how much there is in all.
OnProgress = Callable[[int, int], None]
# Is given the block that is being filled, and the number of steps that have run.
AfterSteps = Callable[[Pages, int], None]
# Gives a zeroed block of that many bytes.
Allocator = Callable[[int], Pages]


@tracing.span(Kind.COMPILE, "prepare the weights")
def prepare_weights(
    compiled: CompiledPrograms,
    read: Callable[[int], NDArray[Any]],
    threads: int,
    guard: str | None,
    on_progress: OnProgress | None = None,
    after_steps: AfterSteps | None = None,
    allocate: Allocator = Pages,
) -> Pages:
    """Fold, merge and pack a model's weights into a new block. `read` gives the program's input at a position."""
    program = compiled.prepare
    executable = NativeExecutable(program)
    layout = executable.layout({}, threads)
    require_memory(compiled.weight_bytes + layout.arena_bytes, "hold the compiled weights")
    block = allocate(compiled.weight_bytes)
    outputs = [block.address + offset for offset in compiled.offsets]
    if guard:
        arrays = [read(position) for position in range(len(program.inputs))]
        frame = executable.begin(layout, 0, 0, [*map(NUMPY.address, arrays), *outputs])
        GuardedCall(NativeCall(executable, frame, layout, None, ()), guard).run()
        return block

    frame = executable.begin(layout, 0, 0, [0] * len(program.inputs) + outputs)
    positions = {buffer: position for position, buffer in enumerate(program.inputs)}
    total = _elements(program, set(positions))
    unread = set(positions)
    done = 0
    step = 0
    while step < executable.steps:
        end, inputs = _next_batch(program, step, positions)
        held = {buffer: read(positions[buffer]) for buffer in inputs}
        for buffer in held:
            frame.words[layout.slots[buffer]] = NUMPY.address(held[buffer])
        step = executable.run(frame, step, end)
        held.clear()
        done += _elements(program, inputs & unread)
        unread -= inputs
        if on_progress:
            on_progress(done, total)
        if after_steps:
            after_steps(block, step)
    return block


def _next_batch(program: Program, first: int, positions: dict[int, int]) -> tuple[int, set[int]]:
    """Take the steps from `first` on whose inputs fit one part. Returns their end, and the buffers of those inputs."""
    inputs: set[int] = set()
    elements = 0
    for number in range(first, len(program.steps)):
        added = {buffer for buffer in program.steps[number].buffers if buffer in positions} - inputs
        elements += _elements(program, added)
        if inputs and added and elements > MAX_PART_ELEMENTS:
            return number, inputs
        inputs |= added
    return len(program.steps), inputs


def _elements(program: Program, buffers: set[int]) -> int:
    return sum(typical(program.buffers[buffer].type.count) for buffer in buffers)
