"""A compiled program: plain data, with no address in it and nothing of the framework that it came from."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorglass.ir.graph import Source
from tensorglass.ir.operators import Collective, ViewOp
from tensorglass.ir.sizes import Size, Symbol
from tensorglass.ir.types import TensorType
from tensorglass.memory.planner import Lifetime, aligned
from tensorglass.program.abi import TASK_BITS

# Less work than this takes a few microseconds, which is about what handing it to the team and waiting costs.
MIN_PARALLEL_WORK = 1 << 18


class Storage(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    WEIGHT = "weight"
    ARENA = "arena"
    STATE = "state"  # Lasts from call to call.
    ADOPTED = "adopted"  # A tensor that a host step made, read where it lies.
    OBJECT = "object"  # Any result of a host step. Kernels don't see it.


@dataclass(frozen=True)
class Buffer:
    """A row-major tensor. Weights and state lie at `offset` in their block. Scratch space has its booking's `key`."""

    name: str
    storage: Storage
    type: TensorType
    offset: int = 0
    key: tuple[str, ...] = ()


@dataclass(frozen=True)
class Code:
    """An object file, or for a GPU a source, that defines `symbol`: a kernel's kind and a digest of what it does."""

    symbol: str
    image: bytes = field(repr=False)


@dataclass(frozen=True)
class KernelStep:
    """Runs `symbol` once for each of `tasks`. It writes `buffers[0]`, and each thread its share of `scratch`."""

    symbol: str
    buffers: tuple[int, ...]
    scratch: tuple[int, ...]
    sizes: tuple[Symbol, ...]
    tasks: Size
    work: Size  # Roughly, in operations on single elements.
    sources: tuple[Source, ...]
    checks: dict[int, Source]
    # For profiles: the operator that most of its time belongs to, and the most elements that it touches in one buffer.
    title: Source
    flops: Size
    reach: Size
    library: str = ""  # The vendor's library that runs it, if it is not generated code.

    @property
    def is_library(self) -> bool:
        return bool(self.library)

    def workers(self, evaluate: Callable[[Size], int], threads: int) -> int:
        tasks = evaluate(self.tasks)
        shared = 1 < tasks < 1 << TASK_BITS and evaluate(self.work) >= MIN_PARALLEL_WORK
        return min(threads, tasks) if shared else 1


@dataclass(frozen=True)
class HostStep:
    """Sets `buffers[0]` to the host's `function` of the other buffers. With no function, adopts a tensor."""

    function: int | Collective | None
    buffers: tuple[int, ...]
    reason: str
    sources: tuple[Source, ...]

    @property
    def is_library(self) -> bool:
        return isinstance(self.function, Collective)


@dataclass(frozen=True)
class BranchStep:
    """Goes on at step `target` unless the bool in `buffers[0]` is `expected`."""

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
        """Where a view of this tensor lies."""
        return Placement(self.buffer, ViewOp(self.view.source_index(view.index), view.shape), self.steps)


@dataclass(frozen=True)
class Program:
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # The inputs that a call writes to, by position.
    mutated: tuple[int, ...]
    # The arena's buffers, the lowest first.
    arena: dict[int, Lifetime]
    code: tuple[Code, ...]
    launcher: Code
    # By the number of a node in the traced graph. What is not here was never stored, and that graph is its recipe.
    values: dict[int, Placement]
    weights: dict[str, Placement]
    quantized: dict[str, Placement | None]  # As in the graph.

    @functools.cached_property
    def last_uses(self) -> dict[int, int]:
        """For each buffer other than an output, the last step that names it."""
        uses = {n: number for number, step in enumerate(self.steps) for n in step.buffers}
        return {n: number for n, number in uses.items() if n not in self.outputs}


def arena_sizes(
    buffers: Sequence[Buffer], steps: Sequence[Step], evaluate: Callable[[Size], int], threads: int
) -> dict[int, int]:
    """The bytes of each buffer in the arena. Scratch space is held once for each thread that its step can use."""
    sizes = {n: evaluate(buffer.type.nbytes) for n, buffer in enumerate(buffers) if buffer.storage is Storage.ARENA}
    for step in steps:
        if isinstance(step, KernelStep):
            for n in step.scratch:
                sizes[n] += aligned(sizes[n]) * (step.workers(evaluate, threads) - 1)
    return sizes


@dataclass(frozen=True)
class CompiledPrograms:
    """`prepare` turns the model's weights into the block that `main` reads: its outputs lie at `offsets` in it."""

    main: Program
    prepare: Program
    offsets: tuple[int, ...]
    weight_bytes: int
    state_bytes: int
