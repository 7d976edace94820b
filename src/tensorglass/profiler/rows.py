"""Adds up a trace's events into the rows of a profile: by kernel, by operator, by module or by scope."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.errors import OptionError
from tensorglass.events.events import Event, Kind, Trace
from tensorglass.profiler.roofline import time_bounds

GROUPINGS = ("kernel", "operator", "module", "scope")
# The values of `Row.limit`.
COMPUTE_BOUND = "arithmetic"
MEMORY_BOUND = "memory"
FALLBACK = "fallback"


@dataclass(frozen=True)
class Row:
    """The total time and work of one kernel, operator, module or scope. A figure that does not apply is None.

    Attributes:
        share: Its fraction of the time of all the rows.
        p50: The median seconds of one of its `calls`. `p99` is the 99th percentile.
        imbalance: The fraction of its threads' time that they spent waiting for each other.
        roofline: The least time that this machine's measured limits allow, as a fraction of the time taken.
        limit: Which of those limits is the nearer, "arithmetic" or "memory". For a fallback it is "fallback".
        where: The modules or the operators that it stands for.
    """

    name: str
    seconds: float
    share: float
    calls: int
    p50: float
    p99: float
    flops: int | None = None
    bytes: int | None = None
    imbalance: float | None = None
    roofline: float | None = None
    limit: str = ""
    where: str = ""

    @property
    def winnable_seconds(self) -> float:
        """The time that would be saved if it ran at the roofline, or all its time if that is not known."""
        return self.seconds * max(1 - (self.roofline or 0), 0)


@dataclass
class StepRun:
    """One run of one step, merged over all its threads. Times are in nanoseconds.

    Attributes:
        event: The first of its events, which gives its name and details.
        busy: The time that its threads spent working, added up.
    """

    event: Event
    start: int
    end: int
    busy: int = 0

    @property
    def duration(self) -> int:
        return self.end - self.start


def _step_runs(trace: Trace) -> Iterator[StepRun]:
    """Yield a run for each kernel, fallback and copy, with the events of one step on several threads merged.

    A trace without kernels and fallbacks, such as PyTorch's on a CPU, yields its operators' self times too.
    """
    work = [x for x in trace.events if x.kind in (Kind.KERNEL, Kind.FALLBACK, Kind.COPY)]
    steps: dict[tuple[int, int, int], StepRun] = {}
    for event in work:
        if "clipped" in event.details:
            continue
        if "step" not in event.details:
            yield StepRun(event, event.start, event.end, busy=event.end - event.start)
            continue
        run = steps.setdefault(_run_key(event), StepRun(event, event.start, event.end))
        run.end = max(run.end, event.end)
        run.busy += event.end - event.start

    # A step lasts until its threads have stopped waiting for each other.
    for event in trace.events:
        if event.kind is Kind.BARRIER:
            key = _run_key(event)
            if key in steps:
                steps[key].end = max(steps[key].end, event.end)
    yield from steps.values()

    if all(x.kind is Kind.COPY for x in work):
        for run in self_times(trace, Kind.OPERATOR):
            details = {**run.event.details, "operator": run.event.name}
            yield StepRun(run.event._replace(details=details), run.start, run.end)


def _run_key(event: Event) -> tuple[int, int, int]:
    """Identify the run that an event is a part of: by its call, its step, and in a loop its iteration."""
    return event.correlation, event.details.get("step", -1), event.details.get("iteration", 0)


def self_times(trace: Trace, kind: Kind) -> list[StepRun]:
    """Give a run for each event of a kind, whose duration leaves out the events of that kind nested inside it."""
    runs = []
    stacks: dict[int, list[StepRun]] = defaultdict(list)  # By line, the runs whose events are open.
    for event in trace.events:
        if event.kind is not kind:
            continue
        stack = stacks[event.line]
        while stack and stack[-1].event.end <= event.start:
            stack.pop()
        if stack:
            parent = stack[-1]
            parent.end -= min(event.end, parent.event.end) - event.start
        run = StepRun(event, event.start, event.end)
        runs.append(run)
        stack.append(run)
    return runs


def _group_key(by: str, depth: int | None) -> Callable[[Event], str]:
    """Check a grouping's arguments, and return the function that names the row to which an event belongs."""
    if by not in GROUPINGS:
        raise OptionError(f"by should be one of {', '.join(GROUPINGS)}, not {by!r}.")
    if depth is not None and (type(depth) is not int or depth < 1):
        raise OptionError(f"depth should be a positive whole number, not {depth!r}.")

    def name_of(event: Event) -> str:
        if by == "kernel":
            return event.name
        if by == "operator":
            return str(event.details.get("operator", event.name))
        if by == "module":
            parts = str(event.details.get("module", "")).split(".")
            return ".".join(parts[:depth]) or "(no module)"
        return " / ".join(event.scope[:depth]) or "(no scope)"

    return name_of


def rows_of(trace: Trace, by: str = "kernel", depth: int | None = None) -> list[Row]:
    """Add up a trace's steps into a row for each kernel, operator, module or scope, the slowest first."""
    name_of = _group_key(by, depth)
    groups = defaultdict(list)
    for run in _step_runs(trace):
        groups[name_of(run.event)].append(run)
    total = sum(run.duration for runs in groups.values() for run in runs)
    rows = [_row(name, runs, total, trace.roofline, by) for name, runs in groups.items()]
    return sorted(rows, key=lambda row: -row.seconds)


def _row(name: str, runs: list[StepRun], total: int, roofline: Mapping[str, Any] | None, by: str) -> Row:
    """Summarize a group of runs as one row. `total` is the nanoseconds of all the groups."""
    times = np.array([run.duration for run in runs]) / 1e9
    seconds = float(times.sum())
    p50, p99 = np.percentile(times, [50, 99])
    roofline_fraction, limit = _against_roofline(runs, seconds, roofline)
    return Row(
        name=name,
        seconds=seconds,
        share=seconds * 1e9 / (total or 1),
        calls=len(runs),
        p50=float(p50),
        p99=float(p99),
        flops=sum(run.event.details.get("flops", 0) for run in runs) or None,
        bytes=_total_bytes(runs),
        imbalance=_imbalance(runs),
        roofline=roofline_fraction,
        limit=limit,
        where=_where(name, runs, by),
    )


def _total_bytes(runs: list[StepRun]) -> int | None:
    """Add up the bytes that the runs move. Return None if there are none, or if a kernel or a copy does not say."""
    total = sum(run.event.details.get("bytes", 0) for run in runs)
    is_complete = all("bytes" in run.event.details or run.event.kind is Kind.FALLBACK for run in runs)
    return total if total and is_complete else None


def _imbalance(runs: list[StepRun]) -> float | None:
    """Compute the fraction of their time that the threads of parallel runs were idle, or None if none was parallel."""
    parallel = [run for run in runs if run.event.details.get("threads", 1) > 1]
    available = sum(run.duration * run.event.details["threads"] for run in parallel)
    if not available:
        return None
    busy = sum(run.busy for run in parallel)
    return max(1 - busy / available, 0)


def _against_roofline(
    runs: list[StepRun], seconds: float, roofline: Mapping[str, Any] | None
) -> tuple[float | None, str]:
    """Compute what fraction of the roofline the runs reach, if that is known, and which limit binds them."""
    bounds = []
    if roofline and seconds:
        bounds = [time_bounds(roofline, run.event.details) for run in runs if "weight_bytes" in run.event.details]
    if not bounds:
        is_fallback = all(run.event.kind is Kind.FALLBACK for run in runs)
        return None, FALLBACK if is_fallback else ""
    least_seconds = sum(max(x.compute, x.memory) for x in bounds)
    is_compute_bound = sum(x.compute for x in bounds) > sum(x.memory for x in bounds)
    return least_seconds / seconds, COMPUTE_BOUND if is_compute_bound else MEMORY_BOUND


def _where(name: str, runs: list[StepRun], by: str) -> str:
    """Say briefly which operators and modules a kernel's row stands for, or which operators a module's row does."""
    operators = _distinct_details(runs, "operator")
    if by == "kernel":
        other_operators = [x for x in operators if x != name]
        modules = _distinct_details(runs, "module")
        return f"{_abbreviate(other_operators)} {_abbreviate(modules)}".strip()
    if by == "module":
        return _abbreviate(operators).strip()
    return ""


def _distinct_details(runs: list[StepRun], key: str) -> list[str]:
    """List the distinct values that the runs have for one key of their details, leaving out empty ones."""
    values = (run.event.details.get(key) for run in runs)
    return list(dict.fromkeys(str(value) for value in values if value))


def _abbreviate(names: list[str]) -> str:
    """Give the first name and how many others there are, as in "fc1 (+2)"."""
    if not names:
        return ""
    if len(names) == 1:
        return names[0]
    return f"{names[0]} (+{len(names) - 1})"
