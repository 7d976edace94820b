"""A call under a profiler. Generated code fills a buffer with stamps, which become events after the profile ends."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.events import tracing
from tensorglass.events.events import Event, Kind
from tensorglass.events.requests import call_details
from tensorglass.program import abi
from tensorglass.program.abi import CallField, Timestamp
from tensorglass.program.program import BranchStep, KernelStep
from tensorglass.runtime.native.executable import CallFrame
from tensorglass.runtime.native.step_table import NativeLayout
from tensorglass.runtime.step_details import step_details

if TYPE_CHECKING:
    from tensorglass.events.collector import Collector

# The team's workers are known by their seats, and get lines past any of Linux's thread ids.
FIRST_WORKER_LINE = 1 << 23


class TracedCall(tracing.Span):
    def __init__(self, model: str, frame: CallFrame, layout: NativeLayout) -> None:
        self._frame, self._layout, self._collector = frame, layout, tracing.collector
        self._stamps = np.zeros((layout.pool_size, len(layout.program.steps), len(Timestamp)), np.int64)
        frame.words[CallField.TRACE], frame.words[CallField.TRACE_STRIDE] = (
            self._stamps.ctypes.data,
            self._stamps.strides[0],
        )
        super().__init__(Kind.CALL, model, next(tracing.correlation_ids), **call_details())

    def close(self) -> None:
        self._frame.words[CallField.TRACE] = 0
        super().close()

    def report(self, to: "Collector", end: int) -> None:
        if to is not self._collector:  # It began under an earlier profile.
            return
        super().report(to, end)
        stamps, counts = self._stamps.copy(), _events_per_stamp(self._layout)  # The call may still be running.
        starts = stamps[:, :, Timestamp.START]
        threads, steps = np.nonzero(starts * (counts > 0) * (starts <= end))
        clipped = np.minimum(stamps[threads, steps], end)  # Or a wait would begin after the profile.
        decode = functools.partial(_decode, self.event, self._layout, threads, steps, clipped, end)
        if to.add_activity_buffer(int(counts[steps].sum()), decode):
            for seat in range(1, len(stamps)):
                to.trace.line_names[None, FIRST_WORKER_LINE + seat] = f"Tensorglass worker {seat}"
            if self.event.scope:
                to.annotate(self.event.correlation, self.event.scope)


@functools.lru_cache(maxsize=16)
def _events_per_stamp(layout: NativeLayout) -> NDArray[np.int64]:
    """A step that the team shares is a kernel and a wait on each thread. Branches and plumbing are no events."""
    steps = layout.program.steps
    kinds = layout.table[abi.StepField.KIND : len(steps) * len(abi.StepField) : len(abi.StepField)]
    shown = [
        isinstance(x, KernelStep) or (not isinstance(x, BranchStep) and bool(x.reason or x.is_library)) for x in steps
    ]
    counts: NDArray[np.int64] = np.array(shown, np.int64) + (kinds == abi.StepKind.PARALLEL)
    return counts


def _decode(call: Event, layout: NativeLayout, threads: Any, steps: Any, stamps: Any, cut: int) -> Iterator[Event]:
    details, counts = step_details(layout), _events_per_stamp(layout)
    rows = list(zip(steps.tolist(), threads.tolist(), stamps.tolist(), strict=True))
    joins = {step: stamp[Timestamp.JOINED] or cut for step, thread, stamp in rows if not thread}
    shared = {step for step, _, stamp in rows if stamp[Timestamp.END]}
    for number, thread, (start, end, _) in sorted(rows):
        step, line = layout.program.steps[number], FIRST_WORKER_LINE + thread if thread else call.line
        kind, name = Kind.COPY if getattr(step, "is_library", False) else Kind.FALLBACK, step.sources[0].operator
        if isinstance(step, KernelStep):
            kind, name = Kind.KERNEL, step.symbol
        joined = max(joins.get(number, cut), end, start)
        described = details[number]
        if joined >= cut:
            described = described | {"clipped": True}
        elif counts[number] > 1 and number not in shared:  # The team was busy, so the caller ran it alone.
            described = described | {"threads": 1, "team": 1}
        yield Event(kind, name, start, end or joined, line, None, call.correlation, (), described)
        if counts[number] > 1:
            yield Event(Kind.BARRIER, "wait", end or joined, joined, line, None, call.correlation, (), {"step": number})
