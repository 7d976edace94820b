"""Traces a native call. Generated code fills a buffer with timestamps, which become events after the profile ends."""

import ctypes
import functools
import os
import threading
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorglass.events import tracing
from tensorglass.events.events import Event, Kind
from tensorglass.events.requests import current_batch, current_requests, details_of
from tensorglass.ir.sizes import Symbol, evaluate
from tensorglass.program import abi
from tensorglass.program.abi import CallField, Timestamp
from tensorglass.program.program import HostStep, KernelStep, Step, loops_in
from tensorglass.runtime.native.frame import CallFrame
from tensorglass.runtime.native.step_table import NativeLayout
from tensorglass.runtime.step_details import describe_work, step_details
from tensorglass.system import clock

if TYPE_CHECKING:
    from tensorglass.events.collector import Collector

# The pool's workers are known by their numbers, and get timeline rows past any of Linux's thread ids.
FIRST_WORKER_LINE = 1 << 23
# Each traced call uses these, and a plain int is quicker than an enum's member.
_TRACE = int(CallField.TRACE)
_TRACE_STRIDE = int(CallField.TRACE_STRIDE)
_STAMP_WORDS = len(Timestamp)


class _Recorded(NamedTuple):
    """The timestamps of a stretch of a call in which no step ran twice, and the late sizes at its end.

    The arrays run in parallel: a thread, a step, and that thread's timestamps of that step.
    """

    threads: Any
    steps: Any
    stamps: Any
    late_sizes: dict[Symbol, int]


class _ThisThread(threading.local):
    """The current thread and its id, which would otherwise take a system call."""

    def __init__(self) -> None:
        self.identity = (threading.current_thread(), threading.get_native_id())


_this_thread = _ThisThread()
os.register_at_fork(after_in_child=_this_thread.__init__)  # type: ignore[misc]


class TracedCall:
    """One call under a profile, which owns the buffer of timestamps for the call's frame.

    A model's kernels evict the interpreter from the caches, so each line of Python around them takes microseconds.
    Starting and closing this therefore only note facts. They take no lock, and all else waits for `report`.
    """

    def __init__(self, model: str, frame: CallFrame, layout: NativeLayout, collector: "Collector") -> None:
        self._model = model
        self._frame: CallFrame | None = frame
        self._layout = layout
        self._thread, self._line = _this_thread.identity
        self._correlation = next(tracing.correlation_ids)
        self._scope = tracing.current_scope()
        self._requests = current_requests()
        self._batch = current_batch()
        # What earlier iterations of the call's loops recorded.
        self._earlier: list[_Recorded] = []
        if layout.program.has_late_work:
            frame.on_return = self._set_aside
        steps = len(layout.program.steps)
        self.max_activities = 2 * layout.pool_size * steps
        self._buffer = _buffer_type(layout.pool_size * steps)()
        frame.words[_TRACE] = ctypes.addressof(self._buffer)
        frame.words[_TRACE_STRIDE] = steps * _STAMP_WORDS * abi.WORD
        self.end = 0
        self.start = clock.now()
        collector.started_calls.append(self)

    @property
    def _stamps(self) -> NDArray[np.int64]:
        """The buffer as an array of timestamps, by thread and step."""
        shape = (self._layout.pool_size, len(self._layout.program.steps), len(Timestamp))
        return np.ndarray(shape, np.int64, memoryview(self._buffer))

    def close(self) -> None:
        frame = self._frame
        assert frame is not None
        frame.words[_TRACE] = 0
        if frame.on_return:
            frame.on_return = None
            self._layout = frame.current_layout()
        self._frame = None  # The report may come much later, and must not keep the arena alive.
        self.end = clock.now()
        if self.end >= tracing.sample_due:
            tracing.take_sample()

    def report(self, to: "Collector", end: int) -> None:
        """Hand the collector the call itself, and the timestamps so far with a function that decodes them."""
        details = details_of(self._requests, self._batch)
        event = Event(
            Kind.CALL, self._model, self.start, end, self._line, None, self._correlation, self._scope, details
        )
        kept_before = to.kept
        to.add_event(event)
        counts = _events_per_stamp(self._layout)
        parts = []
        for threads, steps, stamps, late_sizes in [*self._earlier, self._recorded()]:
            kept = (counts[steps] > 0) & (stamps[:, Timestamp.START] <= end)
            clipped = np.minimum(stamps[kept], end)  # Or a wait would begin after the profile.
            parts.append(_Recorded(threads[kept], steps[kept], clipped, late_sizes))
        count = sum(int(counts[part.steps].sum()) for part in parts)
        if to.add_activity_buffer(count, functools.partial(_decode_all, event, self._layout, parts, end)):
            for worker in range(1, self._layout.pool_size):
                to.trace.line_names[None, FIRST_WORKER_LINE + worker] = f"Tensorglass worker {worker}"
            if self._scope:
                to.annotate(self._correlation, self._scope)
        if to.kept > kept_before:
            to.trace.line_names[None, self._line] = self._thread.name

    def _recorded(self) -> _Recorded:
        stamps = self._stamps.copy()  # The call may still be running.
        threads, steps = np.nonzero(stamps[:, :, Timestamp.START])
        frame = self._frame  # Once that is gone, the layout has the late sizes.
        return _Recorded(threads, steps, stamps[threads, steps], frame.late_sizes() if frame else {})

    def _set_aside(self) -> None:
        """Keep the timestamps so far and clear them, since a loop may run their steps again."""
        self._earlier.append(self._recorded())
        self.max_activities += 2 * len(self._earlier[-1].steps)
        self._stamps[:] = 0


@functools.lru_cache(maxsize=64)
def _buffer_type(stamps: int) -> Any:
    return ctypes.c_int64 * (stamps * _STAMP_WORDS)


@functools.lru_cache(maxsize=16)
def _events_per_stamp(layout: NativeLayout) -> NDArray[np.int64]:
    """Count the events that one thread's timestamps of each step become.

    A parallel step is a kernel and then a wait. Branches, and host steps that only move values, are no events.
    """
    steps = layout.program.steps
    kinds = layout.table[abi.StepField.KIND : len(steps) * len(abi.StepField) : len(abi.StepField)]
    is_shown = [
        isinstance(x, KernelStep) or (isinstance(x, HostStep) and bool(x.reason or x.is_library)) for x in steps
    ]
    counts: NDArray[np.int64] = np.where(kinds == abi.StepKind.PARALLEL, 2, is_shown)
    return counts


def _decode_all(call: Event, layout: NativeLayout, parts: list[_Recorded], cut: int) -> Iterator[Event]:
    """Turn a call's timestamps into events. A step in a loop gets its `iteration`, and the work that it had in that."""
    program = layout.program
    repeated = {number for loop in loops_in(program.steps) for number in loop}
    runs = Counter[int]()
    for part in parts:
        details = {number: step_details(layout)[number] for number in part.steps.tolist()}
        at_sizes = functools.partial(evaluate, values=layout.sizes | part.late_sizes)
        for number in repeated.intersection(details):
            step = program.steps[number]
            work = describe_work(step, program, at_sizes, layout.threads) if isinstance(step, KernelStep) else {}
            details[number] = details[number] | work | {"iteration": runs[number]}
            runs[number] += 1
        yield from _decode(call, layout, part, details, cut)


def _decode(
    call: Event, layout: NativeLayout, part: _Recorded, details: dict[int, dict[str, Any]], cut: int
) -> Iterator[Event]:
    """Turn one stretch's timestamps into events, given each step's details. `cut` is when the profile ended."""
    counts = _events_per_stamp(layout)
    rows = list(zip(part.steps.tolist(), part.threads.tolist(), part.stamps.tolist(), strict=True))
    joins = {step: stamp[Timestamp.JOINED] or cut for step, thread, stamp in rows if thread == 0}
    ran_on_the_pool = {step for step, _, stamp in rows if stamp[Timestamp.END]}
    for number, thread, (start, end, _) in sorted(rows):
        kind, name = _kind_and_name(layout.program.steps[number])
        line = FIRST_WORKER_LINE + thread if thread else call.line
        is_parallel = counts[number] > 1
        joined = max(joins.get(number, cut), end, start)
        described = details[number]
        if joined >= cut:
            described = described | {"clipped": True}
        elif is_parallel and number not in ran_on_the_pool:  # Other callers left it no job or no core.
            described = described | {"threads": 1, "team": 1}
        yield Event(kind, name, start, end or joined, line, None, call.correlation, (), described)
        if is_parallel:
            which: dict[str, Any] = {key: described[key] for key in ("step", "iteration") if key in described}
            yield Event(Kind.BARRIER, "wait", end or joined, joined, line, None, call.correlation, (), which)


def _kind_and_name(step: Step) -> tuple[Kind, str]:
    if isinstance(step, KernelStep):
        return Kind.KERNEL, step.symbol
    is_collective = isinstance(step, HostStep) and step.is_library
    return Kind.COPY if is_collective else Kind.FALLBACK, step.sources[0].operator
