"""The engine, which `tg.compile` and `tg.load` return."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorglass.api.saving import save_engine
from tensorglass.engine.core import EngineCore, TensorInfo
from tensorglass.engine.interface import describe_inputs, describe_outputs
from tensorglass.engine.report import Report, is_arena_complete
from tensorglass.errors import InputError, OptionError
from tensorglass.memory.maps import MemoryMap
from tensorglass.memory.views import is_torch_tensor
from tensorglass.options import check_threads
from tensorglass.program.pytrees import TreeForm
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.lending import CallerMemory
from tensorglass.runtime.runner import NeedsHost
from tensorglass.runtime.tensors import NUMPY, NeedsGradients, TensorAdapter
from tensorglass.system.files import Path
from tensorglass.system.locks import Lock

if TYPE_CHECKING:
    from tensorglass.debug.folders import DumpWriter
    from tensorglass.debug.locator import TensorLocator
    from tensorglass.debug.recording import Recording
    from tensorglass.debug.watching import Watcher

_ARRAYS = (np.ndarray, np.generic)


class Bytes(int):
    """A number of bytes. It is not `complete` if fallbacks, or buffers that the data sizes, allocate more."""

    complete = True

    def __repr__(self) -> str:
        return str(self) if self.complete else f"{self} (incomplete: a call may allocate more)"

    __str__ = int.__repr__


@functools.cache
def _torch_adapter() -> TensorAdapter:
    """Import the adapter for PyTorch's tensors, which happens only once a caller has shown one."""
    from tensorglass.runtime.pytorch.tensors import TORCH

    return TORCH


def _as_array(x: Any) -> Any:
    if not is_torch_tensor(x):
        return x
    from tensorglass.runtime.pytorch.tensors import to_numpy

    return to_numpy(x)


def _as_shape(given: Any, name: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, getattr(given, "shape", given)))
    except TypeError:
        raise InputError(f"The shape of '{name}' should be a tuple of whole numbers, not {given!r}.") from None


class Engine:
    """A compiled model with a snapshot of its weights. Call it as you would call the model, from any thread."""

    def __init__(self, core: EngineCore) -> None:
        """Engines are made by `tg.compile` and `tg.load`."""
        self._core = core
        # A small model's call takes microseconds, so these are looked up once.
        self._run = core.specializations.run
        self._flat_count = core.parameters.flat_count
        self._has_one_output = core.result.form is TreeForm.TENSOR
        # The debugger is imported, and costs a call anything, only once it is asked for.
        self._watch: Watcher | None = self._watcher if core.options.wants_watching() else None
        self._watching = Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        flat = len(args) == self._flat_count and not kwargs
        arguments = args if flat else self._core.parameters.take(args, kwargs)
        tensors = self._tensors_for(arguments)
        try:
            outputs = self._run(tensors, arguments, self._core.threads, None, self._watch)
        except (NeedsGradients, NeedsHost) as reason:
            if self._core.rerun is None:
                advice = "Detach it" if isinstance(reason, NeedsGradients) else "Pass a copy"
                raise InputError(f"Only PyTorch could run this call, since {reason}. {advice}.") from None
            outputs = self._core.rerun(arguments, reason, self._core.threads)
        if tensors is NUMPY and self._core.rerun:
            outputs = [*map(_as_array, outputs)]
        return outputs[0] if self._has_one_output else self._core.result.fill(iter(outputs))

    def run(self, args: Any = (), kwargs: Mapping[str, Any] | None = None, arena: Any = None, out: Any = None) -> Any:
        """Make a call in the caller's memory.

        Args:
            arena: Anything that `tg.view` takes, with at least `arena_bytes` for these shapes.
            out: Tensors to hold the result, in its own structure or as a flat list. They are returned.
        """
        args = args if isinstance(args, tuple | list) else (args,)
        if not isinstance(kwargs, Mapping | None):
            raise InputError(f"kwargs should be a dict, not a {type(kwargs).__name__}.")
        if arena is None and out is None:
            return self(*args, **(kwargs or {}))
        arguments = self._core.parameters.take(tuple(args), kwargs or {})
        lent = CallerMemory(arena, None if out is None else self._name_outputs(out))
        tensors = self._tensors_for(arguments)
        try:
            outputs = self._run(tensors, arguments, self._core.threads, lent, self._watch)
        except (NeedsGradients, NeedsHost) as reason:
            raise InputError(f"PyTorch would have to run this call, in memory of its own, since {reason}.") from None
        return self._core.result.fill(map(_as_array, outputs) if tensors is NUMPY else iter(outputs))

    def run_named(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Make a call on tensors by the names in `inputs`, and give its tensors by the names in `outputs`."""
        names = self._core.parameters.paths()
        if not isinstance(inputs, Mapping):
            raise InputError(f"The inputs should be a dict of tensors by name, not a {type(inputs).__name__}.")
        if inputs.keys() != set(names):
            raise InputError(f"The engine's inputs are {names}, and the call has {list(inputs)}.")
        flat = (inputs[name] for name in names)
        result = self(**{name: tree.fill(flat) for name, tree in self._core.parameters.trees.items()})
        outputs: list[Any] = []
        self._core.result.take(result, "output", outputs)
        return dict(zip(self._core.output_names(), outputs, strict=True))

    def save(self, path: Path) -> None:
        """Write one file that `tg.load` runs without PyTorch. It replaces `path` whole, or not at all."""
        save_engine(path, self._core, sections={})

    def record(self, names: Any = None, **settings: Any) -> "AbstractContextManager[Recording]":
        """Keep tensors of each call in a `with` block: `recording[-1][name]` is an array.

        Args:
            names: Names or globs from `tensor_names`, or a `tg.DebugConfig`. By default, the inputs and the outputs.
            settings: The other fields of `tg.DebugConfig`.
        """
        return self._recording(None, names, settings)

    def dump(self, folder: Path, names: Any = None, **settings: Any) -> "AbstractContextManager[Recording]":
        """Record each call's tensors in a `with` block, as `.npy` files in `folder/run_N/rank_N/iteration_N/`."""
        from tensorglass.debug.folders import DumpWriter

        return self._recording(DumpWriter(folder, self._core.specializations.model), names, settings)

    def save_report(self, path: Path, comparison: Any = None, profile: Any = None) -> None:
        """Write one HTML page that works offline, with a result of `tg.compare` and a profile if they are given.

        Those must be of this engine. A file at `path` is replaced only if it is a report page, or empty.
        """
        from tensorglass.debug.comparison import Comparison
        from tensorglass.debug.page.facts import page_of
        from tensorglass.debug.page.files import check_page_path, write_page
        from tensorglass.profiler.profile import Profile, trace_of

        if not isinstance(comparison, Comparison | None) or not isinstance(profile, Profile | None):
            raise OptionError("save_report takes what tg.compare and tg.profile return.")
        check_page_path(path)
        write_page(path, page_of(self._core, comparison, trace_of(profile) if profile else None))

    def arena_bytes(self, *shapes: Any) -> "Bytes":
        """Give the size of a call's arena, for each input tensor's shape, or else the example's. Nothing runs."""
        layout = self._layout(shapes)
        needed = Bytes(layout.arena_bytes)
        needed.complete = is_arena_complete(layout.program)
        return needed

    def memory_map(self, *shapes: Any) -> MemoryMap:
        """Show where each intermediate and each piece of scratch space lies in the arena for these shapes, and when."""
        return self._layout(shapes).memory_map()

    def release(self) -> None:
        """Give the arenas that no call is using back to the system. The next call makes a new one."""
        self._core.specializations.release()

    @property
    def threads(self) -> int:
        """How many threads a call may use. Setting it compiles nothing and changes no result."""
        return self._core.threads

    @threads.setter
    def threads(self, threads: int) -> None:
        self._core.threads = check_threads(threads)

    @property
    def inputs(self) -> list[TensorInfo]:
        """The name, type and shape of each tensor that a call takes, flattened."""
        return describe_inputs(self._core)

    @property
    def outputs(self) -> list[TensorInfo]:
        """The name, type and shape of each tensor that a call gives, flattened."""
        return describe_outputs(self._core)

    @property
    def report(self) -> Report:
        """The engine's kernels, fallbacks and memory. Print it, or read its fields."""
        return self._core.report()

    @property
    def tensor_names(self) -> list[str]:
        """The names that `record` and `dump` take: the inputs, each module's path for its output, and the outputs."""
        return list(self._locator().tensors)

    def __repr__(self) -> str:
        return f"<Engine({', '.join(self._core.parameters.trees)}): {self._core.specializations}>"

    def __reduce__(self) -> Any:
        raise TypeError("An engine holds machine code and can't be pickled or copied. Use engine.save and tg.load.")

    @functools.cached_property
    def _watcher(self) -> "Watcher":
        from tensorglass.debug.watching import Watcher

        core = self._core
        return Watcher(core.specializations.model, core.output_names(), core.options.check_finite, core.restarts_calls)

    @contextlib.contextmanager
    def _recording(self, writer: "DumpWriter | None", names: Any, settings: Mapping[str, Any]) -> "Iterator[Recording]":
        """Record the engine's calls for the length of a `with` block."""
        from tensorglass.debug import config, recording

        recorded = recording.Recording(config.configure(names, settings), writer)
        try:
            with self._attached(recorded):
                yield recorded
        finally:
            recording.finish(recorded)

    @contextlib.contextmanager
    def _attached(self, recorded: "Recording") -> Iterator[None]:
        """Add each call in a `with` block to a recording."""
        from tensorglass.debug import recording

        if self._core.specializations.is_compiled:
            recording.prepare(recorded, self._locator())
        with self._watching.held:
            self._watch = watcher = self._watcher
            watcher.recordings.append(recorded)
        try:
            yield
        finally:
            with self._watching.held:
                watcher.recordings.remove(recorded)
                self._watch = watcher if watcher.is_active else None

    def _tensors_for(self, arguments: Sequence[Any]) -> TensorAdapter:
        """Choose the adapter by the first argument. If that is no array, a model from PyTorch expects tensors."""
        if arguments and isinstance(arguments[0], _ARRAYS):
            return NUMPY
        if self._core.rerun or (arguments and is_torch_tensor(arguments[0])):
            return _torch_adapter()
        return NUMPY

    def _locator(self) -> "TensorLocator":
        from tensorglass.debug.locator import locator_of

        return locator_of(self._core.specializations.current, self._core.output_names())

    def _layout(self, shapes: Sequence[Any]) -> Layout:
        names = self._core.parameters.paths()
        if shapes and len(shapes) != len(names):
            raise InputError(f"The engine takes a shape for each of {', '.join(names)}, but was given {len(shapes)}.")
        return self._core.layout([*map(_as_shape, shapes, names)])

    def _name_outputs(self, out: Any) -> dict[str, Any]:
        """Flatten the caller's `out`, and name each tensor for error messages."""
        names = self._core.result.paths("out")
        found: list[Any] = []
        if isinstance(out, tuple | list) and len(out) == len(names) and all(hasattr(x, "dtype") for x in out):
            found += out
        else:
            self._core.result.take(out, "out", found)
        return dict(zip(names, found, strict=True))


def core_of(engine: Engine) -> EngineCore:
    """Give the parts behind an engine. This is a function so that they stay out of the public interface."""
    return engine._core
