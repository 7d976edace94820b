"""The engine, which `tg.compile` and `tg.load` return."""

import contextlib
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorglass.engine.instance import Instance, Specializations
from tensorglass.engine.report import Report, fallbacks_of, library_steps_of, report_on
from tensorglass.errors import InputError, OptionError
from tensorglass.memory.maps import MemoryMap
from tensorglass.options import Options, check_threads
from tensorglass.program.pytrees import Parameters, PyTree, TreeForm
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.lending import CallerMemory
from tensorglass.runtime.runner import NeedsHost
from tensorglass.runtime.tensors import NUMPY, NeedsGradients, TensorAdapter
from tensorglass.system.files import Path, write_text
from tensorglass.system.locks import Lock

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from tensorglass.debug.locator import TensorLocator
    from tensorglass.debug.recording import Recording
    from tensorglass.debug.watching import Watcher

_ARRAYS = (np.ndarray, np.generic)

# Runs a call in PyTorch, given its arguments, the reason and the thread count.
Rerun = Callable[[Sequence[Any], Exception, int], list[Any]]


class Bytes(int):
    """A number of bytes. It is not `complete` if fallbacks allocate more."""

    complete = True

    def __repr__(self) -> str:
        return str(int(self)) + " (incomplete: fallbacks allocate their own)" * (not self.complete)

    __str__ = int.__repr__


@functools.cache
def _pytorch() -> Any:
    """Imported only once the caller has shown a tensor of PyTorch's."""
    from tensorglass.runtime.pytorch import tensors

    return tensors


def _as_array(x: Any) -> Any:
    return _pytorch().to_numpy(x) if hasattr(x, "detach") else x


def _as_shape(given: Any, name: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, getattr(given, "shape", given)))
    except TypeError:
        raise InputError(f"The shape of '{name}' should be a tuple of whole numbers, not {given!r}.") from None


class Engine:
    """A compiled model with a snapshot of its weights. Call it as you would call the model, from any thread."""

    def __init__(
        self,
        variants: Specializations,
        parameters: Parameters,
        result: PyTree,
        options: Options,
        rerun: Rerun | None = None,
    ) -> None:
        """Engines are made by `tg.compile` and `tg.load`."""
        self._specializations, self._run, self._rerun = variants, variants.run, rerun
        self._parameters, self._result, self._threads = parameters, result, options.thread_count()
        self._flat_count, self._one_result = parameters.flat_count, result.form is TreeForm.TENSOR
        self._options, self._watching = options, Lock()
        # The debugger is imported, and costs a call anything, only once it is asked for.
        self._watch: Watcher | None = self._watcher if options.wants_watching() else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        flat = len(args) == self._flat_count and not kwargs
        arguments = args if flat else self._parameters.take(args, kwargs)
        tensors = self._tensors_for(arguments)
        try:
            outputs = self._run(tensors, arguments, self._threads, None, self._watch)
        except (NeedsGradients, NeedsHost) as reason:
            if self._rerun is None:
                advice = "Detach it" if isinstance(reason, NeedsGradients) else "Pass a copy"
                raise InputError(f"Only PyTorch could run this call, since {reason}. {advice}.") from None
            outputs = self._rerun(arguments, reason, self._threads)
        if tensors is NUMPY and self._rerun:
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
        lent = CallerMemory(arena, None if out is None else self._name_outputs(out))
        tensors = self._tensors_for(arguments)
        try:
            outputs = self._run(tensors, arguments, self._threads, lent, self._watch)
        except (NeedsGradients, NeedsHost) as reason:
            raise InputError(f"PyTorch would have to run this call, in memory of its own, since {reason}.") from None
        return self._result.fill(map(_as_array, outputs) if tensors is NUMPY else iter(outputs))

    def save(self, path: Path) -> None:
        """Write one file that `tg.load` runs without PyTorch. It replaces `path` whole, or not at all."""
        from tensorglass.engine.saving import save_engine

        save_engine(path, self._specializations.current, self._parameters, self._result)

    def record(self, names: Any = None, **settings: Any) -> "AbstractContextManager[Recording]":
        """Keep tensors of each call in a `with` block: `recording[-1][name]` is an array.

        Args:
            names: Names or globs from `tensor_names`, or a `tg.DebugConfig`. By default, the inputs and the outputs.
            settings: The other fields of `tg.DebugConfig`.
        """
        return self._recording(None, names, settings)

    def dump(self, folder: Path, names: Any = None, **settings: Any) -> "AbstractContextManager[Recording]":
        """As `record`, but each call's tensors go to `.npy` files in `folder/run_N/rank_N/iteration_N/`."""
        from tensorglass.debug.folders import DumpWriter

        return self._recording(DumpWriter(folder, self._specializations.model), names, settings)

    def save_report(self, path: Path, comparison: Any = None, profile: Any = None) -> None:
        """Write one HTML page that works offline, with a result of `tg.compare` and a profile if they are given."""
        from tensorglass.debug.comparison import Comparison
        from tensorglass.debug.page.facts import page_of
        from tensorglass.profiler.profile import Profile, trace_of

        if not isinstance(comparison, Comparison | None) or not isinstance(profile, Profile | None):
            raise OptionError("save_report takes what tg.compare and tg.profile return.")
        write_text(
            path, page_of(self, comparison.as_json() if comparison else None, trace_of(profile) if profile else None)
        )

    def arena_bytes(self, *shapes: Any) -> "Bytes":
        """The arena that a call needs, given each input tensor's shape, or none for the example's. Nothing runs."""
        layout = self._layout(shapes)
        needed = Bytes(layout.arena_bytes)
        needed.complete = not (fallbacks_of(layout.program) or library_steps_of(layout.program))
        return needed

    def memory_map(self, *shapes: Any) -> MemoryMap:
        """Where each intermediate and each piece of scratch space lies in that arena, and when."""
        return self._layout(shapes).memory_map()

    def release(self) -> None:
        """Give the arenas that no call is using back to the system. The next call makes a new one."""
        self._specializations.release()

    @property
    def threads(self) -> int:
        """How many threads a call may use. Setting it compiles nothing and changes no result."""
        return self._threads

    @threads.setter
    def threads(self, threads: int) -> None:
        self._threads = check_threads(threads)

    @property
    def report(self) -> Report:
        instance = self._specializations.current
        report = report_on(self._layout(()), str(instance.target), instance.weight_block.size)
        if self._options.precision == "float32":
            return report
        from tensorglass.compiler.precision import modules_by_precision

        kept = tuple(modules_by_precision(instance.traced())[1])
        return dataclasses.replace(report, precision=self._options.precision, float32_layers=kept)

    @property
    def tensor_names(self) -> list[str]:
        """The inputs, each module's output under the module's path, and the outputs."""
        return list(locator_for(self, self._specializations.current).tensors)

    def __repr__(self) -> str:
        return f"<Engine({', '.join(self._parameters.trees)}): {self._specializations}>"

    def __reduce__(self) -> Any:
        raise TypeError("An engine holds machine code and can't be pickled or copied. Use engine.save and tg.load.")

    @functools.cached_property
    def _watcher(self) -> "Watcher":
        from tensorglass.debug.watching import Watcher

        return Watcher(self._specializations.model, self._result.paths("output"), self._options.check_finite)

    @contextlib.contextmanager
    def _recording(self, writer: Any, names: Any, settings: Mapping[str, Any]) -> "Iterator[Recording]":
        from tensorglass.debug import config, recording

        session = recording.Recording(config.configure(names, settings), writer)
        if self._specializations.is_compiled:
            recording.prepare(session, locator_for(self, self._specializations.current))
        with self._watching.held:
            self._watch = watcher = self._watcher
            watcher.recordings.append(session)
        try:
            yield session
        finally:
            with self._watching.held:
                watcher.recordings.remove(session)
                self._watch = watcher if watcher.is_active else None
            recording.finish(session)

    def _tensors_for(self, arguments: Sequence[Any]) -> TensorAdapter:
        """The first argument decides. If it is no array, a model from PyTorch expects tensors."""
        if arguments and isinstance(arguments[0], _ARRAYS):
            return NUMPY
        wanted = self._rerun or (arguments and "torch" in sys.modules and hasattr(arguments[0], "detach"))
        return _pytorch().TORCH if wanted else NUMPY

    def _layout(self, shapes: Sequence[Any]) -> Layout:
        names = self._parameters.paths()
        if shapes and len(shapes) != len(names):
            raise InputError(f"The engine takes a shape for each of {', '.join(names)}, but was given {len(shapes)}.")
        given = [*map(_as_shape, shapes, names)]
        runner = (self._specializations.for_shapes(given) if given else self._specializations.current).runner
        sizes = runner.signature.sizes_for(given) if given else runner.signature.example_sizes()
        layout: Layout = runner.layout(sizes, self._threads)
        return layout

    def _name_outputs(self, out: Any) -> dict[str, Any]:
        names = self._result.paths("out")
        found: list[Any] = []
        if isinstance(out, tuple | list) and len(out) == len(names) and all(hasattr(x, "dtype") for x in out):
            found += out
        else:
            self._result.take(out, "out", found)
        return dict(zip(names, found, strict=True))


def interface_of(engine: Engine) -> tuple[Parameters, PyTree]:
    return engine._parameters, engine._result


def variants_of(engine: Engine) -> Specializations:
    return engine._specializations


def locator_for(engine: Engine, instance: Instance) -> "TensorLocator":
    from tensorglass.debug.locator import locator_of

    return locator_of(instance, engine._result.paths("output"))
