"""Runs the program that prepares the weights."""

from collections.abc import Sequence

from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.program.program import CompiledPrograms
from tensorglass.runtime.native.executable import NativeExecutable
from tensorglass.runtime.native.guarded import GuardedCall
from tensorglass.runtime.native.stepping import NativeCall
from tensorglass.system.pages import Pages


@tracing.span(Kind.COMPILE, "prepare the weights")
def prepare_weights(compiled: CompiledPrograms, sources: Sequence[int], threads: int, guard: str | None) -> Pages:
    """Fold, merge and pack the row-major weights at the addresses `sources` into a new block."""
    block = Pages(compiled.weight_bytes)
    executable = NativeExecutable(compiled.prepare)
    layout = executable.layout({}, threads)
    frame = executable.begin(layout, 0, 0, [*sources, *(block.address + offset for offset in compiled.offsets)])
    if guard:
        GuardedCall(NativeCall(executable, frame, layout, None, ()), guard).run()
    else:
        executable.run(frame, 0, executable.steps)
    return block
