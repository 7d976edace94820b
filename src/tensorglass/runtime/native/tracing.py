"""A call under a profiler. Generated code fills a buffer with stamps, which become events after the profile ends."""

import functools
import itertools
import sys
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.events import tracing
from tensorglass.events.events import Event, Kind
from tensorglass.events.requests import call_details
from tensorglass.ir.types import DType
from tensorglass.program import abi
from tensorglass.program.abi import CallField, Timestamp
from tensorglass.program.program import BranchStep, KernelStep, Step, Storage
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.native.executable import CallFrame
from tensorglass.runtime.stepping import Observer

if TYPE_CHECKING:
    from tensorglass.events.collector import Collector

# The team's workers are known by their seats, and get lines past any of Linux's thread ids.
FIRST_WORKER_LINE = 1 << 23


class TracedCall(tracing.Span):
    def __init__(self, model: str, frame: CallFrame, layout: Layout) -> None:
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
def _events_per_stamp(layout: Layout) -> NDArray[np.int64]:
    """A step that the team shares is a kernel and a wait on each thread. Branches and plumbing are no events."""
    steps = layout.program.steps
    kinds = layout.table[abi.StepField.KIND : len(steps) * len(abi.StepField) : len(abi.StepField)]
    shown = [
        isinstance(x, KernelStep) or (not isinstance(x, BranchStep) and bool(x.reason or x.is_library)) for x in steps
    ]
    counts: NDArray[np.int64] = np.array(shown, np.int64) + (kinds == abi.StepKind.PARALLEL)
    return counts


def _decode(call: Event, layout: Layout, threads: Any, steps: Any, stamps: Any, cut: int) -> Iterator[Event]:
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


@functools.lru_cache(maxsize=16)
def step_details(layout: Layout) -> list[dict[str, Any]]:
    program, changes = layout.program, [0] * (len(layout.program.steps) + 1)
    for entry in layout.memory_map():
        changes[entry.live[0]] += entry.size
        changes[entry.live[1]] -= entry.size
    weights = sum(layout.evaluate(x.type.nbytes) for x in program.buffers if x.storage is Storage.WEIGHT)
    shared = {
        "team": layout.threads,
        "model_bytes": weights,
        "program": zlib.crc32(repr([x.sources for x in program.steps]).encode(errors="replace")),
    }
    steps = zip(program.steps, itertools.accumulate(changes), strict=False)
    return [
        {"step": n, "live_bytes": live, **shared, **_describe(step, layout)} for n, (step, live) in enumerate(steps)
    ]


@functools.lru_cache(maxsize=16)
def device_steps(layout: Layout) -> list[tuple[str, dict[str, Any]]]:
    """Each step's name and details, less those that would be held against the CPU's limits."""
    names = [x.symbol if isinstance(x, KernelStep) else x.sources[0].operator for x in layout.program.steps]
    left_out = ("team", "threads", "precision", "weight_bytes")
    return [
        (name, {k: v for k, v in x.items() if k not in left_out})
        for name, x in zip(names, step_details(layout), strict=True)
    ]


def _describe(step: Step, layout: Layout) -> dict[str, Any]:
    source = step.title if isinstance(step, KernelStep) else step.sources[0]
    described: dict[str, Any] = {"operator": source.operator, "module": source.module, "source": source.location}
    if isinstance(step, KernelStep):
        buffers, traffic = layout.program.buffers, {True: 0, False: 0}
        for buffer in (buffers[n] for n in step.buffers):
            touched = min(layout.evaluate(buffer.type.nbytes), layout.evaluate(step.reach) * buffer.type.dtype.size)
            traffic[buffer.storage is Storage.WEIGHT] += touched
        described |= {
            "flops": layout.evaluate(step.flops),
            "bytes": sum(traffic.values()),
            "weight_bytes": traffic[True],
        }
        narrow = (
            buffers[n].type.dtype
            for n in step.buffers[1:]
            if buffers[n].storage is Storage.WEIGHT and buffers[n].type.rank > 2
        )
        described["precision"] = next((x.label for x in narrow if x in (DType.I8, DType.BF16)), "float32")
        described["threads"] = step.workers(layout.evaluate, layout.threads)
    return described


def is_pytorch_profiling() -> bool:
    return getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False)


class PyTorchRanges(Observer):
    """Shows each kernel to `torch.profiler`, which takes events only as they happen."""

    _range: Any = None

    def before(self, step: int) -> None:
        if isinstance(running := self.call.program.steps[step], KernelStep):
            name = f"tensorglass::{running.symbol} {running.title.module}:{running.title.operator}"
            self._range = sys.modules["torch"]._C._profiler._RecordFunctionFast(name)
            self._range.__enter__()

    def after(self, step: int) -> None:
        self.end(None)

    def end(self, error: Exception | None) -> None:
        if self._range is not None:
            self._range.__exit__(None, None, None)
            self._range = None
