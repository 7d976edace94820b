"""Collects the tensors of successive calls for `engine.record` and `engine.dump`, within their limits."""

import functools
import itertools
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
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
from tensorglass.runtime.checks import LateGuardFailed
from tensorglass.runtime.stepping import Observer, SteppedCall
from tensorglass.system.locks import Lock


class Recording(Sequence[Iteration]):
    """The result of `engine.record` or `engine.dump`: a sequence of the iterations held in memory, the oldest first.

    With `max_iterations` it is a ring buffer of the latest ones.

    Attributes:
        dropped: How many iterations the ring buffer evicted, or the byte budget had no room for.
        paths: For a dump, the folder of each iteration that was written.
    """

    def __init__(self, config: DebugConfig, writer: DumpWriter | None = None, missing_ok: bool = False) -> None:
        self.config = config
        self.dropped = 0
        self.paths: list[Path] = []
        self._writer = writer
        self._missing_ok = missing_ok
        self._held: deque[Iteration] = deque()
        self._selections: weakref.WeakKeyDictionary[TensorLocator, Selection] = weakref.WeakKeyDictionary()
        self._row_selections: weakref.WeakKeyDictionary[TensorLocator, Selection] = weakref.WeakKeyDictionary()
        self._call_numbers = itertools.count()
        self._returned_numbers: list[int] = []  # Those of calls that are about to start again.
        self._used_bytes = 0
        self._budget_is_spent = False
        self._has_warned = False
        self._is_finished = False
        # The iterations of failed calls, by the `id` of their errors. An error's traceback keeps its call's recorder
        # alive, and so its entry here, even once the ring buffer has evicted it.
        self._failures: weakref.WeakValueDictionary[int, Iteration] = weakref.WeakValueDictionary()
        self._lock = Lock()

    def __getitem__(self, index: Any) -> Any:
        with self._lock.held:
            if isinstance(index, int) and not -len(self._held) <= index < len(self._held):
                raise IndexError(f"There is no iteration {index} among the {len(self._held)} that are held.")
            return list(self._held)[index] if isinstance(index, slice) else self._held[index]

    def __iter__(self) -> Iterator[Iteration]:
        """Iterate over a snapshot, since other threads' calls may turn the ring buffer meanwhile."""
        with self._lock.held:
            return iter(list(self._held))

    def __len__(self) -> int:
        return len(self._held)

    def __repr__(self) -> str:
        return f"<Recording: {len(self)} iterations held, {len(self.paths)} written, {self.dropped} dropped>"

    def drain(self) -> list[Iteration]:
        """Remove and return the held iterations. They no longer count against `max_iterations` or `max_bytes`."""
        with self._lock.held:
            drained = list(self._held)
            self._held = deque()
            self._used_bytes -= sum(iteration.nbytes for iteration in drained)
            if drained:
                self._budget_is_spent = False
        return drained

    def _selection(self, locator: TensorLocator) -> Selection:
        """Give the plan for capturing the configured tensors from one instance, which is made on first use."""
        with self._lock.held:
            if locator not in self._selections:
                names = locator.select(self._patterns(locator), self._missing_ok)
                self._selections[locator] = Selection(locator, names)
            return self._selections[locator]

    def _call_selection(self, locator: TensorLocator) -> Selection:
        """Give the plan for the current call. One request's recording skips the tensors that its batch shares."""
        selection = self._selection(locator)
        batch = current_batch()
        if self.config.request_id is None or not (batch and batch.rows):
            return selection
        with self._lock.held:
            if locator not in self._row_selections:
                names = [name for name in selection.names if _splits_by_request(locator, name, batch)]
                self._row_selections[locator] = Selection(locator, names)
            return self._row_selections[locator]

    def _patterns(self, locator: TensorLocator) -> Sequence[str]:
        """List the names or globs to record: the configured ones, or else the inputs and outputs as configured."""
        if self.config.names is not None:
            return self.config.names
        names: list[str] = []
        if self.config.inputs:
            names += locator.inputs
        if self.config.outputs:
            names += locator.outputs
        return names

    def _begin_call(self) -> tuple[int, bool]:
        """Count a call. Return its number, and whether it is to be recorded."""
        with self._lock.held:
            is_restart = bool(self._returned_numbers)
            number = self._returned_numbers.pop() if is_restart else next(self._call_numbers)
            if self.config.iterations is not None and number not in self.config.iterations:
                return number, False
            if self._budget_is_spent and not is_restart:
                self.dropped += 1
            return number, not self._budget_is_spent

    def _abandon_call(self, number: int) -> None:
        """Keep a call's number for its next attempt."""
        with self._lock.held:
            self._returned_numbers.append(number)

    def _add(self, iteration: Iteration, error: BaseException | None) -> None:
        """Hold a finished iteration in memory, or write it at once if this is a dump without a ring buffer."""
        config = self.config
        with self._lock.held:
            if config.max_iterations and self._is_finished:  # It must not evict the calls that ended in the block.
                self.dropped += 1
                return
            if error is not None:
                self._failures[id(error)] = iteration
            if config.max_iterations and len(self._held) == config.max_iterations:
                self._used_bytes -= self._held.popleft().nbytes
                self.dropped += 1
            self._trim_to_budget(iteration)
            if self._writer is None or config.max_iterations:
                self._held.append(iteration)
                return
        self.paths.append(self._writer.write(iteration, config.raw))

    def _close(self, error: BaseException | None) -> Iteration | None:
        """Stop the ring buffer. Return the iteration that `error` came from, which is put back if it was evicted."""
        with self._lock.held:
            self._is_finished = True
            failed = next((self._failures[id(x)] for x in _chain_of(error) if id(x) in self._failures), None)
            is_full = 0 < self.config.max_iterations == len(self._held)
            if failed is not None and is_full and not any(failed is held for held in self._held):
                self._used_bytes += failed.nbytes - self._held[0].nbytes
                self._held[0] = failed
            return failed

    def _trim_to_budget(self, iteration: Iteration) -> None:
        """Charge an iteration's tensors to the byte budget, and remove those that don't fit. Warn the first time."""
        budget = self.config.max_bytes
        is_ring = self.config.max_iterations > 0
        copies = 2 if self.config.raw and not is_ring else 1  # A raw dump writes each tensor twice.
        kept = {}
        omitted = []
        for name, value in iteration.items():
            size = getattr(value, "nbytes", 0) * copies
            if budget is None or self._used_bytes + size <= budget:
                kept[name] = value
                self._used_bytes += size
            else:
                omitted.append(name)
        iteration.tensors = kept
        iteration.omitted = tuple(omitted)
        self._budget_is_spent = bool(omitted) and not is_ring
        if omitted and not self._has_warned:
            self._has_warned = True
            message = (
                f"The budget of {budget:,} bytes is spent in iteration {iteration.number}, so tensors are left out."
            )
            warnings.warn(message, TensorglassWarning, stacklevel=2)


def prepare(recording: Recording, locator: TensorLocator) -> None:
    """Check a recording's names, and compile whatever rematerializes them, before any call is made."""
    recording._selection(locator)


def wants_call(recording: Recording) -> bool:
    """Tell whether the current call concerns a recording. One request's needs a call in which its rows are known."""
    request_id = recording.config.request_id
    if request_id is None:
        return True
    batch = current_batch()
    return request_id in current_requests() if batch and batch.rows else current_requests() == (request_id,)


def _splits_by_request(locator: TensorLocator, name: str, batch: Batch) -> bool:
    """Tell whether a tensor's only symbolic axis runs over the batch's rows. A second could span other requests."""
    row_sizes = [locator.inputs[x].view.shape[0] for x in batch.rows]
    symbolic = [size for size in locator.tensors[name].view.shape if not isinstance(size, int)]
    return len(symbolic) == 1 and symbolic[0] in row_sizes


def finish(recording: Recording) -> None:
    """End a recording's block, and write the iterations that a dump has held back in its ring buffer.

    If a call's error is ending the block, the ring buffer keeps that call, however many have ended since.
    """
    failed = recording._close(sys.exception())
    if recording._writer is None:
        return
    held = list(recording)
    paths = {}
    try:
        # The failed call goes first, in case the disk has no room for them all.
        for position in sorted(range(len(held)), key=lambda position: held[position] is not failed):
            paths[position] = recording._writer.write(held[position], recording.config.raw)
    finally:
        recording.paths += [paths[position] for position in sorted(paths)]


def _chain_of(error: BaseException | None) -> list[BaseException]:
    """List an error, the one that it was raised from or while handling, and so on."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


class Recorder(Observer):
    """An observer that captures one call's tensors, and adds them to a recording as an iteration.

    The call is counted in `begin`, and so only once its arguments have been accepted. If the engine `restarts` a
    call whose data needs another specialization, only the last attempt is recorded.
    """

    def __init__(self, recording: Recording, locator: TensorLocator, restarts: bool) -> None:
        self._restarts = restarts
        self._recording = recording
        self._selection = recording._call_selection(locator)
        self._locator = locator
        self._tensors: dict[str, Any] = {}
        self._capture: Observer = Observer()  # It does nothing, for a call that is not recorded.

    def begin(self, call: SteppedCall) -> None:
        self._number, self._is_recorded = self._recording._begin_call()
        if self._is_recorded:
            # A bound method would make a reference cycle, which would keep the call's buffers alive.
            keep = functools.partial(_keep, self._tensors, self._recording.config)
            self._capture = Capture(self._selection, keep)
            self._capture.begin(call)

    def after(self, step: int) -> None:
        self._capture.after(step)

    def end(self, error: BaseException | None) -> None:
        """Add the captured tensors to the recording, in the model's order, even if the call failed."""
        self._capture.end(error)
        if self._restarts and isinstance(error, LateGuardFailed) and error.is_unforeseen:
            self._recording._abandon_call(self._number)
            return
        if not self._is_recorded:
            return
        tensors = {name: self._tensors[name] for name in self._selection.names if name in self._tensors}
        iteration = Iteration(
            number=self._number,
            request_ids=current_requests(),
            tensors=tensors,
            recomputed=frozenset(self._selection.rematerialized),
            error=f"{type(error).__name__}: {error}" if error else None,
        )
        if batch := current_batch():
            iteration.number = batch.iteration
            iteration.rows = self._token_axes(batch, tensors)
            if batch.rows and (request_id := self._recording.config.request_id) is not None:
                iteration = iteration.for_request(request_id)
        self._iteration = iteration  # `Recording._failures` counts on this reference.
        self._recording._add(iteration, error)

    def _token_axes(self, batch: Batch, names: Iterable[str]) -> dict[str, tuple[int, Sequence[int]]]:
        """Find each named tensor's axis that runs over the batch's tokens, and how many rows each request has on it.

        An axis does so if its symbolic size is that of an input that does.
        """
        counts_by_size = {self._locator.inputs[name].view.shape[0]: counts for name, counts in batch.rows.items()}
        axes: dict[str, tuple[int, Sequence[int]]] = {}
        for name in names:
            for axis, size in enumerate(self._locator.tensors[name].view.shape):
                if size in counts_by_size:
                    axes[name] = (axis, counts_by_size[size])
        return axes


def _keep(tensors: dict[str, Any], config: DebugConfig, name: str, array: Array) -> None:
    """Store a captured array in `tensors`, or only its statistics if the config asks for those."""
    tensors[name] = Statistics.of(array) if config.statistics else array
