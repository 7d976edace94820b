"""Adds a trace's events up by kernel, by operator or by module."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.errors import OptionError
from tensorglass.events.events import Event, Kind, Trace
from tensorglass.profiler.roofline import least_seconds

GROUPINGS = ("kernel", "operator", "module", "scope")


@dataclass(frozen=True)
class Row:
    """A figure that does not apply is None.

    Attributes:
        imbalance: The share of its threads' time that they spent waiting for each other.
        roofline: The least time that this machine's measured limits allow, as a share of the time taken.
        limit: Which of those is the nearer, "arithmetic" or "memory". For a fallback it is "fallback".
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
        return self.seconds * max(1 - (self.roofline or 0), 0)


@dataclass
class _Run:
    """One step of one call, on all its threads."""

    first: Event
    start: int
    end: int
    busy: int = 0


def _runs(trace: Trace) -> Iterator[_Run]:
    steps: dict[tuple[int, int], _Run] = {}
    working = [x for x in trace.events if x.kind in (Kind.KERNEL, Kind.FALLBACK, Kind.COPY)]
    for event in (x for x in working if "clipped" not in x.details):
        run = _Run(event, event.start, event.end)
        if "step" in event.details:
            run = steps.setdefault((event.correlation, event.details["step"]), run)
        run.end, run.busy = max(run.end, event.end), run.busy + event.end - event.start
        if "step" not in event.details:
            yield run
    for event in (x for x in trace.events if x.kind is Kind.BARRIER):
        if waited := steps.get((event.correlation, event.details.get("step", -1))):
            waited.end = max(waited.end, event.end)
    yield from steps.values()
    if all(x.kind is Kind.COPY for x in working):
        for run in own_times(trace, Kind.OPERATOR):
            yield _Run(
                run.first._replace(details={**run.first.details, "operator": run.first.name}), run.start, run.end
            )


def own_times(trace: Trace, kind: Kind) -> list[_Run]:
    """Each event of that kind, less the time of those inside it."""
    runs, stacks = [], defaultdict[int, list[tuple[int, _Run]]](list)
    for event in (x for x in trace.events if x.kind is kind):
        stack = stacks[event.line]
        while stack and stack[-1][0] <= event.start:
            stack.pop()
        if stack:
            stack[-1][1].end -= min(event.end, stack[-1][0]) - event.start
        runs.append(_Run(event, event.start, event.end))
        stack.append((event.end, runs[-1]))
    return runs


def _namer(by: str, depth: int | None) -> Callable[[Event], str]:
    if by not in GROUPINGS:
        raise OptionError(f"by should be one of {', '.join(GROUPINGS)}, not {by!r}.")
    if depth is not None and (type(depth) is not int or depth < 1):
        raise OptionError(f"depth should be a positive whole number, not {depth!r}.")
    return {
        "kernel": lambda x: x.name,
        "operator": lambda x: str(x.details.get("operator", x.name)),
        "module": lambda x: ".".join(str(x.details.get("module", "")).split(".")[:depth]) or "(no module)",
        "scope": lambda x: " / ".join(x.scope[:depth]) or "(no scope)",
    }[by]


def rows_of(trace: Trace, by: str = "kernel", depth: int | None = None) -> list[Row]:
    """The slowest first."""
    name_of, groups = _namer(by, depth), defaultdict(list)
    for run in _runs(trace):
        groups[name_of(run.first)].append(run)
    total = sum(run.end - run.start for runs in groups.values() for run in runs)
    return sorted(
        (_row(name, runs, total, trace.roofline, by) for name, runs in groups.items()), key=lambda row: -row.seconds
    )


def _row(name: str, runs: list[_Run], total: int, roofline: Mapping[str, Any] | None, by: str) -> Row:
    times, details = np.array([run.end - run.start for run in runs]) / 1e9, [run.first.details for run in runs]
    seconds, (p50, p99) = float(times.sum()), map(float, np.percentile(times, [50, 99]))
    flops, size = (sum(x.get(key, 0) for x in details) or None for key in ("flops", "bytes"))
    size = (
        size
        if all("bytes" in x or run.first.kind is Kind.FALLBACK for x, run in zip(details, runs, strict=True))
        else None
    )
    shared = [run for run in runs if run.first.details.get("threads", 1) > 1]
    offered = sum((run.end - run.start) * run.first.details["threads"] for run in shared)
    imbalance = max(1 - sum(run.busy for run in shared) / offered, 0) if offered else None
    share, limit = None, "fallback" * all(run.first.kind is Kind.FALLBACK for run in runs)
    if roofline and seconds and (least := [least_seconds(roofline, x) for x in details if "weight_bytes" in x]):
        share = sum(map(max, least)) / seconds
        limit = "arithmetic" if sum(a for a, _ in least) > sum(b for _, b in least) else "memory"
    operators, modules = (
        [*dict.fromkeys(str(x[key]) for x in details if x.get(key))] for key in ("operator", "module")
    )
    where = {
        "kernel": f"{_first_of([x for x in operators if x != name])} {_first_of(modules)}",
        "module": _first_of(operators),
    }.get(by, "")
    return Row(
        name,
        seconds,
        seconds * 1e9 / (total or 1),
        len(runs),
        p50,
        p99,
        flops,
        size,
        imbalance,
        share,
        limit,
        where.strip(),
    )


def _first_of(names: list[str]) -> str:
    return "".join(names[:1]) + f" (+{len(names) - 1})" * (len(names) > 1)
