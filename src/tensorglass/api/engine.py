"""`tg.compile` and the engine that it returns."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorglass.api.compilation import Compilation
from tensorglass.compiler.options import Options, check_threads
from tensorglass.compiler.report import Report, fallbacks_of
from tensorglass.errors import InputError, TensorglassWarning, UnsupportedOperator
from tensorglass.frontends.pytorch.export import Capture, capture
from tensorglass.frontends.pytorch.importer import import_graph
from tensorglass.frontends.pytorch.policy import Policy
from tensorglass.frontends.pytorch.tensors import TORCH, NeedsGradients, from_numpy, to_numpy
from tensorglass.memory.maps import MemoryMap
from tensorglass.program.nests import Form
from tensorglass.program.program import Storage
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.lending import Lent
from tensorglass.runtime.runner import NeedsHost
from tensorglass.runtime.tensors import NumpyTensors, Tensors, read_view
from tensorglass.system.collector import without_full_collections
from tensorglass.system.locks import Lock
from tensorglass.system.pages import Pages, return_free_heap
from tensorglass.targets.cpu.isa import select_target

_NUMPY = NumpyTensors()
_ARRAYS = (np.ndarray, np.generic)


class Bytes(int):
    """A number of bytes. It is not `complete` if fallbacks allocate more."""

    complete = True

    def __repr__(self) -> str:
        return str(int(self)) + " (incomplete: fallbacks allocate their own)" * (not self.complete)

    __str__ = int.__repr__


def _as_array(x: Any) -> Any:
    return to_numpy(x) if hasattr(x, "detach") else x


def _as_shape(given: Any, name: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, getattr(given, "shape", given)))
    except TypeError:
        raise InputError(f"The shape of '{name}' should be a tuple of whole numbers, not {given!r}.") from None


class Engine:
    """A compiled model with a snapshot of its weights. Call it as you would call the model, from any thread."""

    def __init__(self, captured: Capture, compilation: Compilation) -> None:
        """Engines are made by `tg.compile`."""
        self._compilation, self._runner, self._threads = compilation, compilation.runner, compilation.threads
        self._parameters, self._result, self._replay = captured.parameters, captured.result, captured.replay
        self._flat_count, self._one_result = self._parameters.flat_count, self._result.form is Form.TENSOR
        tensors = compilation.take_tensors()
        self._weights = compilation.prepare(tensors)
        self._state_block = Pages(compilation.compiled.state_bytes)
        self._state = {}
        for buffer in self._runner.program.buffers:
            if buffer.storage is Storage.STATE:
                initial = to_numpy(tensors[buffer.name])
                memory = self._state_block.bytes[buffer.offset : buffer.offset + initial.nbytes]
                self._state[buffer.name] = memory.view(initial.dtype).reshape(initial.shape)
                self._state[buffer.name][...] = initial
        # Calls that update the same state take turns.
        self._run = self._run_in_turn if self._state else self._runner.__call__
        self._turn = Lock()
        self._warned: set[type] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        flat = len(args) == self._flat_count and not kwargs
        arguments = args if flat else self._parameters.take(args, kwargs)
        tensors: Tensors = _NUMPY if arguments and isinstance(arguments[0], _ARRAYS) else TORCH
        try:
            outputs = self._run(tensors, arguments, self._weights.address, self._state_block.address, self._threads)
        except (NeedsGradients, NeedsHost) as reason:
            outputs = self._run_in_pytorch(arguments, reason)
        if tensors is _NUMPY:
            outputs = [*map(_as_array, outputs)]
        return outputs[0] if self._one_result else self._result.fill(iter(outputs))

    def run(self, args: Any = (), kwargs: Mapping[str, Any] | None = None, arena: Any = None, out: Any = None) -> Any:
        """A call in the caller's memory.

        Args:
            arena: Anything that `tg.view` takes, with at least `arena_bytes` for these shapes.
            out: Tensors to hold the result, in its own structure or as a flat list. They are returned.
        """
        args = args if isinstance(args, tuple | list) else (args,)
        if not isinstance(kwargs, Mapping | None):
            raise InputError(f"kwargs should be a dict, not a {type(kwargs).__name__}.")
        if arena is None and out is None:
            return self(*args, **(kwargs or {}))
        arguments = self._parameters.take(tuple(args), kwargs or {})
        lent = Lent(arena, None if out is None else self._name_outputs(out))
        tensors: Tensors = _NUMPY if arguments and isinstance(arguments[0], _ARRAYS) else TORCH
        try:
            outputs = self._run(
                tensors, arguments, self._weights.address, self._state_block.address, self._threads, lent
            )
        except (NeedsGradients, NeedsHost) as reason:
            raise InputError(f"PyTorch would have to run this call, in memory of its own, since {reason}.") from None
        return self._result.fill(map(_as_array, outputs) if tensors is _NUMPY else iter(outputs))

    def arena_bytes(self, *shapes: Any) -> "Bytes":
        """The arena that a call needs, given each input tensor's shape, or none for the example's. Nothing runs."""
        needed = Bytes(self._layout(shapes).arena_bytes)
        needed.complete = not fallbacks_of(self._runner.program)
        return needed

    def memory_map(self, *shapes: Any) -> MemoryMap:
        """Where each intermediate and each piece of scratch space lies in that arena, and when."""
        return self._layout(shapes).memory_map()

    def release(self) -> None:
        """Give the arenas that no call is using back to the system. The next call makes a new one."""
        self._runner.release()

    @property
    def threads(self) -> int:
        """How many threads a call may use. Setting it compiles nothing and changes no result."""
        return self._threads

    @threads.setter
    def threads(self, threads: int) -> None:
        self._threads = check_threads(threads)

    @property
    def report(self) -> Report:
        return self._compilation.report(self._threads)

    @property
    def tensor_names(self) -> list[str]:
        """The inputs, then each module's output under the module's path."""
        return [*self._parameters.paths(), *self._compilation.traced.names]

    def __repr__(self) -> str:
        report = self.report
        names = ", ".join(self._parameters.nests)
        return f"<Engine({names}): {len(report.kernels)} native steps, {len(report.fallbacks)} fallbacks>"

    def __reduce__(self) -> Any:
        raise TypeError("An engine holds machine code and can't be pickled or copied. Compile one in each process.")

    def _layout(self, shapes: Sequence[Any]) -> Layout:
        signature, names = self._runner.signature, self._parameters.paths()
        if shapes and len(shapes) != len(names):
            raise InputError(f"The engine takes a shape for each of {', '.join(names)}, but was given {len(shapes)}.")
        sizes = signature.sizes_for([*map(_as_shape, shapes, names)]) if shapes else signature.example_sizes()
        return self._runner.executable.layout(sizes, self._threads)

    def _name_outputs(self, out: Any) -> dict[str, Any]:
        names = self._result.paths("out")
        found: list[Any] = []
        if isinstance(out, tuple | list) and len(out) == len(names) and all(hasattr(x, "dtype") for x in out):
            found += out
        else:
            self._result.take(out, "out", found)
        return dict(zip(names, found, strict=True))

    def _run_in_turn(self, *arguments: Any) -> list[Any]:
        with self._turn.held:
            return self._runner(*arguments)

    def _run_in_pytorch(self, arguments: Any, reason: Exception) -> list[Any]:
        gradients = isinstance(reason, NeedsGradients)
        if gradients:
            with torch.no_grad():
                self._runner.check(TORCH, arguments, self._threads)
        if self._compilation.options.strict and not gradients:
            raise UnsupportedOperator(f"PyTorch would have to run this call, since {reason}. Pass a copy.") from None
        if self._compilation.options.memory_limit is not None:
            raise InputError(f"PyTorch would have to run this call, past memory_limit, since {reason}.") from None
        if type(reason) not in self._warned:
            self._warned.add(type(reason))
            advice = "Call it under torch.no_grad(), or detach the input," if gradients else "Pass a copy"
            warnings.warn(
                f"This call runs in PyTorch, since {reason}. {advice} to run the compiled code.", TensorglassWarning, 3
            )
        program = self._runner.program
        weights = dict(self._state)
        for name, at in program.weights.items():
            buffer = program.buffers[at.buffer]
            weights[name] = read_view(self._weights.bytes[buffer.offset :], buffer.type, at.view, {})
        tensors = {name: from_numpy(array) for name, array in weights.items()} | self._compilation.foreign
        with self._turn.held:
            return self._replay([from_numpy(x) if isinstance(x, np.ndarray) else x for x in arguments], tensors)


@without_full_collections()
def compile_model(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, options: Options
) -> Engine:
    # Mistakes in the options are found before the seconds that tracing takes.
    target, policy = select_target(options.target), Policy.parse(options.allow, options.deny)
    captured = capture(model, args, kwargs, dynamic_shapes)
    engine = Engine(captured, Compilation(import_graph(captured.module, captured.roles, policy), target, options))
    return_free_heap()
    return engine
