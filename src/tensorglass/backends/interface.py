"""`Backend`: all that the rest of Tensorglass asks of a kind of machine.

Loading an engine imports this and each backend's class, so none of them imports a code generator until it is used.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from tensorglass.ir.graph import Graph
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType
from tensorglass.options import Options
from tensorglass.program.engine_file import Header
from tensorglass.program.program import Code, Program
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.runner import Runner

if TYPE_CHECKING:
    from tensorglass.schedule.kernels import Kernel

GraphPass = Callable[[Graph], Graph]
# Gives the code of a helper, such as a microkernel, by its symbol. It calls the function only on a cache miss.
HelperCache = Callable[[str, Callable[[], Code]], Code]
# Is given copies of a call's arguments before the call, and gives a function that computes PyTorch's results.
Reference = Callable[[list[Any]], Callable[[], Sequence[Any]]]


@dataclass(frozen=True)
class CompiledKernel:
    """A kernel's code, and what a step needs in order to launch it."""

    code: Code
    helpers: tuple[Code, ...]  # The functions that it calls.
    tasks: Size  # How many times to call it: the tasks on a CPU, and the grid on a GPU.
    work: Size  # Roughly, in operations on single elements.
    sizes: tuple[Size, ...]  # The sizes that it takes as arguments.
    scratch: dict[tuple[str, ...], Size]  # The bytes for each thread, by key.
    library: str = ""  # The library that runs it, if it is not generated code.


@dataclass(frozen=True)
class Listing:
    """One function's code for people to read. Each text is made only when it is asked for."""

    symbol: str
    stages: Mapping[str, Callable[[], str]]  # By language, from the highest to the lowest, for TENSORGLASS_DEBUG.
    for_page: Callable[[], str]


class Tuner(Protocol):
    """Measures the ways in which a backend can block a kernel."""

    def candidates(self, kernel: Kernel, same_bits: bool) -> list[int]:
        """List the values of `kernel.blocking` that are worth timing. There are none if the kernel has no choice."""

    def fastest(self, programs: Mapping[int, Program], threads: int) -> int:
        """Time a program for each candidate, and pick one."""


class Backend(abc.ABC):
    """One target's passes, code generator and runner. Equal backends generate equal code."""

    # What the names of its targets start with, up to any colon.
    family: ClassVar[str]
    # Whether kernels run on the host's thread pool, so that the option `threads` applies to them.
    uses_thread_pool: ClassVar[bool]
    # Whether a kernel's code is an object file that follows `program/abi.py`, which a reproducer script can run.
    emits_object_files: ClassVar[bool]
    # Whether kernels read a live module's weights where they lie. If not, `torch.compile` keeps a packed copy.
    reads_weights_in_place: ClassVar[bool]
    # Whether it has kernels for `PlanarConvolution` and `GridSample`.
    has_image_kernels: ClassVar[bool] = False
    # Whether 16-bit and quantized weights stay as they are stored, even where each call must then decode them.
    keeps_encodings: ClassVar[bool] = False
    # Whether it runs the operators of `ir/control.py`: loops, and sizes that a kernel computes.
    has_control: ClassVar[bool]

    # Choosing a target

    @classmethod
    @abc.abstractmethod
    def select(cls, options: Options, gpu: int | None, is_language_model: bool) -> Self:
        """Make the backend for `options.target`. Raises `OptionError` for an option that it can't honour."""

    @classmethod
    @abc.abstractmethod
    def why_stored_code_cannot_run(cls, header: Header, requested: str | None) -> str | None:
        """Say why a file that this family wrote has to be compiled again here. None if its code can run as it is."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The target as users spell it, such as "cpu:avx2"."""

    @property
    @abc.abstractmethod
    def architecture(self) -> str:
        """The architecture of the machine code in its programs, such as "x86_64"."""

    @property
    @abc.abstractmethod
    def features(self) -> tuple[str, ...]:
        """All that changes the generated code besides the name and the architecture. It is part of the cache's keys."""

    @property
    @abc.abstractmethod
    def host(self) -> Backend:
        """The CPU backend that prepares the weights, and recomputes the values that the debugger asks for."""

    def for_saving(self) -> Backend:
        """Give the backend whose code goes into a file. It differs if this one imitates another machine on this."""
        return self

    # Compiling

    def for_graph(self, graph: Graph, options: Options, is_whole_model: bool) -> Backend:
        """Give the backend to compile `graph` with, whose types and shapes may suit other instructions."""
        return self

    @abc.abstractmethod
    def passes(self) -> Sequence[GraphPass]:
        """List the passes that put matmuls and convolutions into the form that this backend's kernels take."""

    @abc.abstractmethod
    def generate_kernel(self, kernel: Kernel, dtypes: tuple[DType, ...], helpers: HelperCache) -> CompiledKernel:
        """Generate one kernel's code. `dtypes` are those of its buffers."""

    @abc.abstractmethod
    def generate_launcher(self, helpers: HelperCache) -> Code:
        """Generate the code that walks a program's steps. It is empty if the runner does that in Python."""

    @abc.abstractmethod
    def listings(self, kernel: Kernel, dtypes: tuple[DType, ...]) -> list[Listing]:
        """Give the readable code of each helper that a kernel calls, and then of the kernel."""

    def tuner(self) -> Tuner | None:
        """Give what `tune=True` measures with, or None if times on this machine would say nothing of the target."""
        return None

    # Running

    @abc.abstractmethod
    def make_runner(
        self, model: str, program: Program, signature: Signature, host: Host | None, options: Options
    ) -> Runner[Any]:
        """Load a program that this backend compiled."""

    def check_first_result(self, runner: Runner[Any], reference: Reference) -> None:  # noqa: B027
        """Have the runner's first result compared with PyTorch's, if this backend is not yet trusted."""
