"""A program with its weights and its state, ready to run, whether it was compiled or loaded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorglass.backends.cuda.target import CudaTarget
from tensorglass.compiler.targets import AnyTarget
from tensorglass.engine.report import fallbacks_of, kernels_of
from tensorglass.errors import OptionError
from tensorglass.ir.blocks import decode_blocks
from tensorglass.ir.graph import Graph
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import DType, TensorType
from tensorglass.memory.index_maps import read_view
from tensorglass.options import Options
from tensorglass.program.program import Program
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.lending import CallerMemory
from tensorglass.runtime.native.runner import NativeRunner
from tensorglass.runtime.runner import Runner
from tensorglass.runtime.stepping import Observer
from tensorglass.runtime.tensors import TensorAdapter
from tensorglass.system.locks import Lock
from tensorglass.weights.store import TensorLocation, TensorLocations, state_locations, weight_locations

Block = NDArray[np.uint8]
# Gives the observers of a call that is about to run.
Watch = Callable[["Instance"], Sequence[Observer]]


class Specializations(Protocol):
    """What an engine runs: one instance, or one for each of the cases that calls have brought."""

    model: str
    is_compiled: bool

    @property
    def current(self) -> "Instance": ...

    def for_shapes(self, shapes: Sequence[Sequence[int]]) -> "Instance": ...

    def for_arguments(self, tensors: TensorAdapter, arguments: Sequence[Any]) -> "Instance": ...

    def run(
        self,
        tensors: TensorAdapter,
        arguments: Sequence[Any],
        threads: int,
        lent: CallerMemory | None = None,
        watch: Watch | None = None,
    ) -> list[Any]: ...

    def release(self) -> None: ...


def make_runner(
    model: str, program: Program, signature: Signature, host: Host | None, options: Options, target: AnyTarget
) -> Runner[Any]:
    """Raises at once if `memory_limit` can never be kept."""
    if isinstance(target, CudaTarget):
        from tensorglass.backends.cuda.runtime.startup import make_device_runner

        runner: Runner[Any] = make_device_runner(model, program, signature, host, options.memory_limit, target)
    else:
        runner = NativeRunner(model, program, signature, host, options.memory_limit, options.guard)
    if options.memory_limit is not None:
        if fallbacks := fallbacks_of(program):
            listed = "".join(f"\n  {fallback}" for fallback in fallbacks[:5])
            raise OptionError(f"memory_limit can't be kept, since PyTorch allocates as it likes for fallbacks:{listed}")
        if not signature.example_sizes():  # There is only one shape, so this need not wait for a call.
            shapes = [argument.shape or () for argument in signature.arguments]
            runner.check_limit(runner.layout({}, options.thread_count()), shapes)
    return runner


class StoredTensors(Mapping[str, NDArray[Any]]):
    """The model's own tensors in a block. A packed one is unpacked, into a copy, when it is asked for."""

    def __init__(self, block: Block, homes: TensorLocations) -> None:
        self._block, self._homes = block, homes

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._read(self._homes[name])

    def _read(self, home: TensorLocation) -> NDArray[Any]:
        if home.view is None:
            memory = self._block[home.offset : home.offset + typical(home.type.nbytes)]
            return memory.view(home.type.dtype.numpy).reshape([*map(typical, home.type.shape)])
        if home.type.scales:
            elements = decode_blocks(self._block[home.offset :], home.type).view(np.uint8)
            return read_view(elements, TensorType(home.type.shape, DType.F32), home.view, {})
        array = read_view(self._block[home.offset :], home.type, home.view, {})
        array = array.astype(np.float32) if home.quantized else array
        return array * self._read(home.scale) if home.scale else array

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


class Instance:
    """`traced` gives the graph from before the passes, which is the recipe for every value that is never stored."""

    is_compiled = True

    def __init__(
        self,
        model: str,
        traced: Callable[[], Graph],
        runner: Runner[Any],
        target: AnyTarget,
        options: Options,
        weights: Block,
        state: Block,
    ) -> None:
        self.model, self.traced, self.runner, self.target, self.options = model, traced, runner, target, options
        self.weight_block, self.state_block = weights, state
        self.weight_address, self.state_address = weights.ctypes.data, state.ctypes.data
        self.weights = StoredTensors(weights, weight_locations(runner.program))
        self.state = dict(StoredTensors(state, state_locations(runner.program)))
        self.turn = Lock()  # Calls that update the state take turns.
        self.locator: Any = None  # Made by the debugger, when it is first used.

    @property
    def current(self) -> "Instance":
        return self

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
        with self.turn.held:
            return self.runner(tensors, arguments, self.weight_address, self.state_address, threads, lent, observers)

    def release(self) -> None:
        self.runner.release()

    def __str__(self) -> str:
        program = self.runner.program
        return f"{len(kernels_of(program))} native steps, {len(fallbacks_of(program))} fallbacks"
