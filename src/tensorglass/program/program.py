"""A compiled program: plain data, with no address in it and nothing of the framework that it came from."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorglass.ir.graph import Source
from tensorglass.ir.operators import Collective, ViewOp
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import TensorType
from tensorglass.memory.planner import Lifetime, aligned
from tensorglass.program.abi import TASK_BITS

# Less work than this takes a few microseconds, which is about what handing it to the thread pool and waiting costs.
MIN_PARALLEL_WORK = 1 << 18


class Storage(enum.Enum):
    """Where a buffer lies, and so who owns its memory and how long it lasts."""

    INPUT = "input"
    OUTPUT = "output"
    WEIGHT = "weight"
    ARENA = "arena"
    STATE = "state"  # Lasts from call to call.
    ADOPTED = "adopted"  # A tensor that a host step made, read where it lies.
    OBJECT = "object"  # Any result of a host step. Kernels don't see it.


@dataclass(frozen=True)
class Buffer:
    """A row-major tensor that steps read or write.

    Weights and state lie at `offset` in their block. Scratch space has the `key` under which a kernel booked it.
    """

    name: str
    storage: Storage
    type: TensorType
    offset: int = 0
    key: tuple[str, ...] = ()


@dataclass(frozen=True)
class Code:
    """The code that defines `symbol`: an object file, or for a GPU a source.

    A kernel's symbol is its kind and a digest of what it does.
    """

    symbol: str
    image: bytes = field(repr=False)


@dataclass(frozen=True)
class KernelStep:
    """A step that calls the kernel `symbol` once for each of `tasks`. It writes `buffers[0]` and reads the others."""

    symbol: str
    buffers: tuple[int, ...]
    scratch: tuple[int, ...]  # Buffers of which each thread gets a part.
    sizes: tuple[Size, ...]  # The sizes that the kernel takes as arguments.
    tasks: Size
    work: Size  # Roughly, in operations on single elements.
    sources: tuple[Source, ...]
    checks: dict[int, Source]  # The operator behind each check of an index or a divisor, by its number.
    title: Source  # The operator that most of its time belongs to, for profiles.
    flops: Size
    reach: Size  # The most elements that it touches in any one buffer.
    library: str = ""  # The vendor's library that runs it, if it is not generated code.

    @property
    def is_library(self) -> bool:
        return bool(self.library)

    def workers(self, evaluate: Callable[[Size], int], threads: int) -> int:
        """Count the threads that will share the step, which is one if it has too little work."""
        tasks = evaluate(self.tasks)
        shared = 1 < tasks < 1 << TASK_BITS and evaluate(self.work) >= MIN_PARALLEL_WORK
        return min(threads, tasks) if shared else 1


@dataclass(frozen=True)
class HostStep:
    """A step that sets `buffers[0]` to the host's `function` of the other buffers: a fallback or a collective.

    With no function, it adopts a tensor that an earlier one returned, so that kernels can read it.
    """

    function: int | Collective | None
    buffers: tuple[int, ...]
    reason: str
    sources: tuple[Source, ...]

    @property
    def is_library(self) -> bool:
        return isinstance(self.function, Collective)


@dataclass(frozen=True)
class BranchStep:
    """A conditional jump: the call goes on at step `target` unless the bool in `buffers[0]` is `expected`."""

    buffers: tuple[int]
    expected: bool
    target: int
    sources: tuple[Source, ...]


Step = KernelStep | HostStep | BranchStep


@dataclass(frozen=True)
class Placement:
    """Where a tensor of the model lies: as a view of a buffer, once `steps` steps have run."""

    buffer: int
    view: ViewOp
    steps: int = 0

    def narrowed(self, view: ViewOp) -> "Placement":
        """Give the placement of a view of this tensor."""
        return Placement(self.buffer, ViewOp(self.view.source_index(view.index), view.shape), self.steps)


@dataclass(frozen=True)
class Program:
    """A list of steps over numbered buffers, with the code of their kernels and the plan of the arena."""

    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # The inputs that a call writes to, by position.
    mutated: tuple[int, ...]
    # The steps for which each of the arena's buffers is live, from the lowest buffer to the highest.
    arena: dict[int, Lifetime]
    code: tuple[Code, ...]
    launcher: Code
    # By the number of a node in the traced graph. What is not here was never stored, and is rematerialized from it.
    values: dict[int, Placement]
    # Each of the model's weights, wherever packing has put it.
    weights: dict[str, Placement]
    # The weights that are kept only in quantized form, each with its scales if it has any.
    quantized: dict[str, Placement | None]

    @functools.cached_property
    def last_uses(self) -> dict[int, int]:
        """For each buffer other than an output, the last step that names it."""
        uses = {n: number for number, step in enumerate(self.steps) for n in step.buffers}
        return {n: number for n, number in uses.items() if n not in self.outputs}


def arena_sizes(
    buffers: Sequence[Buffer], steps: Sequence[Step], evaluate: Callable[[Size], int], threads: int
) -> dict[int, int]:
    """Give the bytes of each buffer in the arena. Scratch space is held once for each thread that its step can use."""
    sizes = {n: evaluate(buffer.type.nbytes) for n, buffer in enumerate(buffers) if buffer.storage is Storage.ARENA}
    for step in steps:
        if isinstance(step, KernelStep):
            for n in step.scratch:
                sizes[n] += aligned(sizes[n]) * (step.workers(evaluate, threads) - 1)
    return sizes


@dataclass(frozen=True)
class CompiledPrograms:
    """A model's two programs. `prepare` runs once, and packs the model's weights into the block that `main` reads.

    The outputs of `prepare` lie at `offsets` in that block.
    """

    main: Program
    prepare: Program
    offsets: tuple[int, ...]
    weight_bytes: int
    state_bytes: int
