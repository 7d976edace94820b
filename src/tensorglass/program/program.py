"""A compiled program: plain data, with no address in it and nothing of the framework that it came from."""

import enum
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from tensorglass.ir.graph import Source
from tensorglass.ir.operators import Collective, ViewOp
from tensorglass.ir.sizes import Size, Symbol, substitute, variables
from tensorglass.ir.types import TensorType
from tensorglass.memory.planner import Lifetime, aligned
from tensorglass.program.abi import MAX_THREADS
from tensorglass.program.late import planned_bytes
from tensorglass.weights.sources import WeightPart

# Less work than this takes a few microseconds, which is about what handing it to the thread pool and waiting costs.
MIN_PARALLEL_WORK = 1 << 18
# The thread count of a launch. A step's task count and size arguments may depend on it, and nothing else may.
THREADS = Symbol("$threads", low=1, high=MAX_THREADS, hint=2)


class Storage(enum.Enum):
    """Where a buffer lies, and so who owns its memory and how long it lasts."""

    INPUT = "input"
    OUTPUT = "output"
    WEIGHT = "weight"
    ARENA = "arena"
    STATE = "state"  # Lasts from call to call.
    ADOPTED = "adopted"  # A tensor that a host step made, read where it lies.
    OBJECT = "object"  # Any result of a host step. Kernels don't see it.
    GROWING = "growing"  # A loop variable whose size changes. The buffers of one name share a block.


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

    def tasks_on(self, threads: int) -> Size:
        """Give the task count of a launch on that many threads."""
        return _on_threads(self.tasks, threads)

    def workers(self, evaluate: Callable[[Size], int], threads: int) -> int:
        """Count the threads that will share the step, which is one if it has too little work."""
        tasks = evaluate(self.tasks_on(threads))
        shared = tasks > 1 and evaluate(self.work) >= MIN_PARALLEL_WORK
        return min(threads, tasks) if shared else 1

    def has_late_work(self, late: Collection[Symbol]) -> bool:
        """Tell whether the count of its workers depends on a late size."""
        return bool(late) and not variables(self.tasks, self.work).isdisjoint(late)


@functools.lru_cache(maxsize=1024)
def _on_threads(size: Size, threads: int) -> Size:
    return substitute(size, {THREADS: threads})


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
    """A conditional jump: the call goes on at step `target` unless the bool in `buffers[0]` is `expected`.

    A jump backwards ends an iteration of a loop.
    """

    buffers: tuple[int]
    expected: bool
    target: int
    sources: tuple[Source, ...]


@dataclass(frozen=True)
class SizeStep:
    """A step that sets a late size to the int64 in `buffers[0]`, and lays out all that depends on it."""

    buffers: tuple[int]
    symbol: Symbol
    sources: tuple[Source, ...]


@dataclass(frozen=True)
class GuardStep:
    """A shape guard on late sizes, which ends the call with the message `otherwise` if `size` is negative."""

    size: Size
    otherwise: str
    sources: tuple[Source, ...]
    buffers: ClassVar[tuple[()]] = ()


@dataclass(frozen=True)
class ReserveStep:
    """A step that makes a growing loop variable's block large enough for `buffers[0]`, and keeps its contents."""

    buffers: tuple[int]
    sources: tuple[Source, ...]


# The steps that the launcher does by itself.
ControlStep = BranchStep | SizeStep | GuardStep | ReserveStep
Step = KernelStep | HostStep | ControlStep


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
        """For each buffer other than an output, the last step that needs it."""
        return {n: end - 1 for n, (_, end) in lifetimes_in(self.steps).items() if n not in self.outputs}

    @functools.cached_property
    def late_sizes(self) -> dict[Symbol, int]:
        return late_sizes_in(self.steps)

    @functools.cached_property
    def has_late_work(self) -> bool:
        """Whether the data, and not just the shapes, decides how long a call takes."""
        return bool(self.late_sizes or list(loops_in(self.steps)))


def late_sizes_in(steps: Sequence[Step]) -> dict[Symbol, int]:
    """Number the late sizes from 1, in the order of their steps. Each begins that phase of the memory plan."""
    symbols = (step.symbol for step in steps if isinstance(step, SizeStep))
    return {symbol: phase for phase, symbol in enumerate(symbols, 1)}


def loops_in(steps: Sequence[Step]) -> Iterator[range]:
    """Yield the steps that each loop repeats, an inner loop before the one around it."""
    for number, step in enumerate(steps):
        if isinstance(step, BranchStep) and step.target <= number:
            yield range(step.target, number + 1)


def lifetimes_in(steps: Sequence[Step]) -> dict[int, Lifetime]:
    """Find the steps for which each buffer is live. One that is live when a loop begins stays so until it ends."""
    lifetimes: dict[int, Lifetime] = {}
    for number, step in enumerate(steps):
        scratch = step.scratch if isinstance(step, KernelStep) else ()
        for n in (*step.buffers, *scratch):
            lifetimes[n] = (lifetimes.get(n, (number,))[0], number + 1)
    for loop in loops_in(steps):
        for n, (first, end) in lifetimes.items():
            if first < loop.start < end:
                lifetimes[n] = (first, max(end, loop.stop))
    return lifetimes


def arena_sizes(
    buffers: Sequence[Buffer], steps: Sequence[Step], evaluate: Callable[[Size], int], threads: int
) -> dict[int, int]:
    """Give the bytes of each buffer in the arena. Scratch space is held once for each thread that its step can use."""
    late = late_sizes_in(steps)
    planned = {n: planned_bytes(x.type.nbytes, late) for n, x in enumerate(buffers) if x.storage is Storage.ARENA}
    sizes = {n: max(evaluate(size), 0) for n, size in planned.items()}
    for step in steps:
        if isinstance(step, KernelStep):
            for n in step.scratch:
                copies = threads if step.has_late_work(late) else step.workers(evaluate, threads)
                sizes[n] += aligned(sizes[n]) * (copies - 1)
    return sizes


@dataclass(frozen=True)
class CompiledPrograms:
    """A model's two programs. `prepare` runs once, and packs the model's weights into the block that `main` reads.

    The inputs of `prepare` are the `parts` of the model's weights, and its outputs lie at `offsets` in that block.
    """

    main: Program
    prepare: Program
    parts: tuple[WeightPart, ...]
    offsets: tuple[int, ...]
    weight_bytes: int
    state_bytes: int
