"""What `engine.record` and `engine.dump` give: the iterations of a stretch of calls."""

import functools
import itertools
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tensorglass.debug.capture import Capture, Selection
from tensorglass.debug.config import DebugConfig
from tensorglass.debug.folders import DumpWriter
from tensorglass.debug.iteration import Iteration, Statistics
from tensorglass.debug.locator import TensorLocator
from tensorglass.debug.rematerialization import Array
from tensorglass.errors import TensorglassWarning
from tensorglass.events.requests import Batch, current_batch, current_requests
from tensorglass.runtime.stepping import Observer, SteppedCall
from tensorglass.system.locks import Lock


class Recording(Sequence[Iteration]):
    """The iterations that are held in memory, the oldest first.

    Attributes:
        dropped: How many iterations the ring pushed out, or the byte budget had no room for.
        paths: For a dump, the folder of each iteration that was written.
    """

    def __init__(self, config: DebugConfig, writer: DumpWriter | None = None, missing_ok: bool = False) -> None:
        self.config, self.dropped = config, 0
        self.paths: list[Path] = []
        self._writer, self._missing_ok = writer, missing_ok
        self._held: deque[Iteration] = deque()
        self._selections: weakref.WeakKeyDictionary[TensorLocator, Selection] = weakref.WeakKeyDictionary()
        self._numbers, self._bytes, self._is_spent, self._warned = itertools.count(), 0, False, False
        self._lock = Lock()

    def __getitem__(self, index: Any) -> Any:
        with self._lock.held:
            if isinstance(index, int) and not -len(self._held) <= index < len(self._held):
                raise IndexError(f"There is no iteration {index} among the {len(self._held)} that are held.")
            return list(self._held)[index] if isinstance(index, slice) else self._held[index]

    def __len__(self) -> int:
        return len(self._held)

    def __repr__(self) -> str:
        return f"<Recording: {len(self)} iterations held, {len(self.paths)} written, {self.dropped} dropped>"

    def drain(self) -> list[Iteration]:
        """The iterations that were kept since the last drain. They no longer count against the ring or the budget."""
        with self._lock.held:
            drained, self._held = list(self._held), deque()
            self._bytes -= sum(iteration.nbytes for iteration in drained)
            self._is_spent &= not drained
        return drained

    def _selection(self, locator: TensorLocator) -> Selection:
        config = self.config
        with self._lock.held:
            if locator not in self._selections:
                ends = [*locator.inputs] * config.inputs + [*locator.outputs] * config.outputs
                names = locator.select(ends if config.names is None else config.names, self._missing_ok)
                self._selections[locator] = Selection(locator, names)
            return self._selections[locator]

    def _begin_call(self) -> int | None:
        """The call's number, if it is to be kept."""
        with self._lock.held:
            number = next(self._numbers)
            if self.config.iterations is not None and number not in self.config.iterations:
                return None
            self.dropped += self._is_spent
            return None if self._is_spent else number

    def _add(self, iteration: Iteration) -> None:
        config = self.config
        with self._lock.held:
            if config.max_iterations and len(self._held) == config.max_iterations:
                self._bytes -= self._held.popleft().nbytes
                self.dropped += 1
            self._fit(iteration)
            if self._writer is None or config.max_iterations:
                self._held.append(iteration)
                return
        self.paths.append(self._writer.write(iteration, config.raw))

    def _fit(self, iteration: Iteration) -> None:
        kept, budget = {}, self.config.max_bytes
        for name, value in iteration.items():
            size = getattr(value, "nbytes", 0) * (1 + (self.config.raw and not self.config.max_iterations))
            if budget is None or self._bytes + size <= budget:
                kept[name], self._bytes = value, self._bytes + size
        iteration.tensors, iteration.omitted = kept, tuple(name for name in iteration if name not in kept)
        self._is_spent = bool(iteration.omitted) and not self.config.max_iterations
        if iteration.omitted and not self._warned:
            self._warned = True
            message = (
                f"The budget of {budget:,} bytes is spent in iteration {iteration.number}, so tensors are left out."
            )
            warnings.warn(message, TensorglassWarning, stacklevel=2)


def prepare(recording: Recording, locator: TensorLocator) -> None:
    """Check the names, and compile whatever recomputes them, before any call is made."""
    recording._selection(locator)


def finish(recording: Recording) -> None:
    """A dump that kept a ring writes it now."""
    if recording._writer is not None:
        recording.paths += [recording._writer.write(iteration, recording.config.raw) for iteration in recording]


class Recorder(Observer):
    """A call is counted only once its arguments have been accepted."""

    def __init__(self, recording: Recording, locator: TensorLocator) -> None:
        self._recording, self._selection = recording, recording._selection(locator)
        self._atlas, self._tensors = locator, dict[str, Any]()
        self._capture: Observer = Observer()

    def begin(self, call: SteppedCall) -> None:
        self._number = self._recording._begin_call()
        if self._number is not None:
            self._capture = Capture(self._selection, functools.partial(_keep, self._tensors, self._recording.config))
            self._capture.begin(call)

    def after(self, step: int) -> None:
        self._capture.after(step)

    def end(self, error: Exception | None) -> None:
        self._capture.end(error)
        if self._number is not None:
            tensors = {name: self._tensors[name] for name in self._selection.names if name in self._tensors}
            recomputed, failure = frozenset(self._selection.recomputed), error and f"{type(error).__name__}: {error}"
            iteration = Iteration(self._number, current_requests(), tensors, recomputed, error=failure or None)
            if batch := current_batch():
                iteration.number, iteration.rows = batch.iteration, self._rows(batch, tensors)
            self._recording._add(iteration)

    def _rows(self, batch: Batch, names: Iterable[str]) -> dict[str, tuple[int, Sequence[int]]]:
        """An axis runs over the requests' rows if its symbolic size is that of an input that does."""
        counts = {self._atlas.inputs[name].view.shape[0]: own for name, own in batch.rows.items()}
        axes = ((name, enumerate(self._atlas.tensors[name].view.shape)) for name in names)
        return {name: (axis, counts[extent]) for name, shape in axes for axis, extent in shape if extent in counts}


def _keep(tensors: dict[str, Any], config: DebugConfig, name: str, array: Array) -> None:
    tensors[name] = Statistics.of(array) if config.statistics else array
