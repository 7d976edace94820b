"""A program with its weights and its state, ready to run, whether it was compiled or loaded."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tensorglass.backends.interface import Backend
from tensorglass.engine.generator import RandomGenerator
from tensorglass.engine.report import fallbacks_of, kernels_of
from tensorglass.errors import OptionError
from tensorglass.ir.graph import Graph
from tensorglass.options import Options
from tensorglass.program.container import Section
from tensorglass.program.locations import state_locations, weight_locations
from tensorglass.program.program import Program
from tensorglass.program.randomness import GENERATOR_STATE
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.lending import CallerMemory
from tensorglass.runtime.runner import Runner
from tensorglass.runtime.stepping import Observer
from tensorglass.runtime.tensors import TensorAdapter
from tensorglass.system.locks import Lock
from tensorglass.weights.store import Block, StoredTensors

# Gives the observers of a call that is about to run.
Watch = Callable[["Instance"], Sequence[Observer]]


class Specializations(Protocol):
    """The instances that an engine chooses among. Most engines have one, and an `Instance` stands for itself.

    An ONNX model whose shapes depend on its inputs has one for each kind of call that it has seen.
    """

    model: str

    @property
    def is_compiled(self) -> bool:
        """Whether there is an instance yet."""

    @property
    def current(self) -> "Instance":
        """The instance that ran last."""

    def for_shapes(self, shapes: Sequence[Sequence[int]]) -> "Instance":
        """Give the instance that serves these shapes, compiling it if need be."""

    def for_arguments(self, tensors: TensorAdapter, arguments: Sequence[Any]) -> "Instance":
        """Give the instance that serves these arguments, compiling it if need be."""

    def run(
        self,
        tensors: TensorAdapter,
        arguments: Sequence[Any],
        threads: int,
        lent: CallerMemory | None = None,
        watch: Watch | None = None,
    ) -> list[Any]:
        """Make one call on flat arguments, and give the flat outputs."""

    def sections_beside(self, instance: "Instance | None") -> dict[str, Section]:
        """Give what a file that holds `instance` also needs, in order to serve the calls that the others do."""

    def skeleton(self) -> bytes | None:
        """Give the ONNX model that the instances are compiled from, without its weights, if they are from one."""

    def release(self) -> None:
        """Free the arenas that no call is using."""


def make_runner(
    backend: Backend, model: str, program: Program, signature: Signature, host: Host | None, options: Options
) -> Runner[Any]:
    """Have the backend load a program. Raises at once if `memory_limit` can never be kept."""
    runner = backend.make_runner(model, program, signature, host, options)
    if options.memory_limit is not None:
        if fallbacks := fallbacks_of(program):
            listed = "".join(f"\n  {fallback}" for fallback in fallbacks[:5])
            raise OptionError(f"memory_limit can't be kept, since PyTorch allocates as it likes for fallbacks:{listed}")
        if not signature.example_sizes():  # There is only one shape, so this need not wait for a call.
            shapes = [argument.shape or () for argument in signature.arguments]
            runner.check_limit(runner.layout({}, options.thread_count()), shapes)
    return runner


class Instance:
    """One compiled program with a block of weights and a block of state.

    `traced` gives the graph at the pipeline's checkpoint, from which any value that is never stored can be recomputed.
    It is a function, since a loaded engine decodes that graph only if it is asked for.
    """

    is_compiled = True

    def __init__(
        self,
        traced: Callable[[], Graph],
        runner: Runner[Any],
        backend: Backend,
        options: Options,
        weights: Block,
        state: Block,
    ) -> None:
        self.model = runner.model
        self.traced = traced
        self.runner = runner
        self.program = runner.program
        self.backend = backend
        self.options = options
        self._weight_block = weights
        self.weight_bytes = weights.size
        self.weight_address = weights.ctypes.data
        self.weights = StoredTensors(weights, weight_locations(runner.program))
        self.state_block = state
        self.state_address = state.ctypes.data
        self.state = dict(StoredTensors(state, state_locations(runner.program)))
        self.turn = Lock()  # Calls that update the state take turns.
        # Only an ONNX model draws random numbers natively, and it has no other state.
        self.generator = RandomGenerator(self.state[GENERATOR_STATE]) if GENERATOR_STATE in self.state else None
        if self.generator:
            self.generator.restart(options.seed)

    @property
    def current(self) -> "Instance":
        return self

    def weight_block(self) -> Block:
        """Give the packed weights in one block, at the offsets that `program` has for them."""
        return self._weight_block

    def sections_beside(self, instance: "Instance | None") -> dict[str, Section]:
        return {}

    def skeleton(self) -> bytes | None:
        return None

    def for_arguments(self, tensors: TensorAdapter, arguments: Sequence[Any]) -> "Instance":
        return self

    def for_shapes(self, shapes: Sequence[Sequence[int]]) -> "Instance":
        return self

    def run(
        self,
        tensors: TensorAdapter,
        arguments: Sequence[Any],
        threads: int,
        lent: CallerMemory | None = None,
        watch: Watch | None = None,
    ) -> list[Any]:
        observers = watch(self) if watch else ()
        if not self.state:
            return self.runner(tensors, arguments, self.weight_address, self.state_address, threads, lent, observers)
        if self.generator:
            weights = self.weight_address
            return self.generator.call(
                lambda state: self.runner(tensors, arguments, weights, state, threads, lent, observers)
            )
        with self.turn.held:
            return self.runner(tensors, arguments, self.weight_address, self.state_address, threads, lent, observers)

    def release(self) -> None:
        self.runner.release()

    def __str__(self) -> str:
        program = self.runner.program
        return f"{len(kernels_of(program))} native steps, {len(fallbacks_of(program))} fallbacks"
