"""Reads the traces that `torch.profiler` writes."""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from tensorglass.events.collector import Collector, Limits
from tensorglass.events.events import ACTIVITIES, Event, Kind, SamplerRange, Samples, Trace

_KIND_BY_CATEGORY = {
    "kernel": Kind.KERNEL,
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), Kind.COPY),
    "cuda_sync": Kind.BARRIER,
    "cuda_profiler_range": Kind.RANGE,
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), Kind.LAUNCH),
    **dict.fromkeys(("cpu_op", "operator"), Kind.OPERATOR),
    "user_annotation": Kind.SCOPE,
}
# Waits get a line of their own: they overlap a stream's kernels, and viewers want the events of one line to nest.
_WAITS_LINE = 1 << 30
_MODULE_PREFIX = "nn.Module: "
_KEPT_ARGUMENTS = ("grid", "block", "registers per thread", "shared memory", "est. achieved occupancy %")


def read_kineto(records: Sequence[Mapping[str, Any]], base_time: int, limits: Limits) -> Trace:
    """Convert the `traceEvents` of a PyTorch trace, whose times count from `base_time` nanoseconds, to a trace.

    The records' times must be Decimals or integers: as floats, microseconds since the epoch would lose their fractions.
    """
    parsed = _KinetoRecords()
    for number, record in enumerate(records):
        try:
            parsed.add(number, record)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"event {number} is damaged: {_describe_damage(error)}") from None

    events = parsed.events
    start = min((x.start for x in events), default=0)
    end = max((x.end for x in events), default=0)
    collector = Collector(limits, base_time + start, start)
    collector.drop("of kinds that are not read, such as Python functions and begin-end pairs", parsed.skipped)
    wait_lines = {(x.device, x.line): "Waits" for x in events if x.kind is Kind.BARRIER}
    collector.trace.line_names = parsed.line_names | wait_lines
    for event in _with_context(events):
        collector.add_event(event)
    for (device, metric), ranges in parsed.samples.items():
        collector.add_samples(Samples((metric,), ranges, device))
    if parsed.samples:
        collector.trace.notes.append("It was recorded with hardware counters, so it has ranges and no kernel times.")
    return collector.finish(end)


class _KinetoRecords:
    """The events, hardware counter samples and thread names that have been parsed from a trace's records."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.samples: dict[tuple[int | None, str], list[SamplerRange]] = defaultdict(list)  # By device and metric.
        self.line_names: dict[tuple[int | None, int], str] = {}
        self.skipped = 0

    def add(self, number: int, record: Mapping[str, Any]) -> None:
        """Parse one record. An event of a kind that we don't read is counted in `skipped`."""
        phase = record["ph"]
        event = _parse_event(record) if phase == "X" else None
        if event:
            self.events.append(event)
            if event.kind is Kind.RANGE:
                self._add_samples(number, event, record.get("args", {}))
        elif phase in ("X", "B"):
            if record.get("cat") != "Trace":  # That one is the profile's own window.
                self.skipped += 1
        elif phase == "M" and record["name"] == "thread_name":
            self.line_names[None, _host_line(record)] = str(record["args"]["name"]).strip()

    def _add_samples(self, number: int, event: Event, arguments: Mapping[str, Any]) -> None:
        for name, value in arguments.items():
            if "__" in name:  # CUPTI names its metrics `unit__counter`.
                self.samples[event.device, name].append(SamplerRange(number, event.start, event.end, (float(value),)))


def _describe_damage(error: Exception) -> str:
    """Say what is wrong with a record, given the error that parsing it raised."""
    if isinstance(error, KeyError):
        return f"it has no {error}"
    if isinstance(error, ValueError):
        return str(error)
    return "a field has the wrong type"


def _line_number(thread: Any) -> int:
    """Turn a thread's or a stream's id into a line's number, by hashing it unless it is an integer that fits."""
    if isinstance(thread, int) and abs(thread) < 2**62:
        return thread
    return zlib.crc32(str(thread).encode())


def _host_line(record: Mapping[str, Any]) -> int:
    """Number the line of a host record by its process and its thread, since two processes may share a thread's id."""
    process = record.get("pid")
    thread = record.get("tid")
    return _line_number(thread if process == thread else f"{process}/{thread}")


def _nanoseconds(microseconds: Any) -> int:
    """Convert a record's time to nanoseconds, or raise `ValueError` unless it is a number that fits 64 bits."""
    if isinstance(microseconds, int | Decimal):
        exact = Decimal(microseconds) * 1000
        if math.isfinite(exact) and abs(exact) < 2**63:
            return int(exact)
    raise ValueError(f"{microseconds!r} is no time")


def _parse_event(record: Mapping[str, Any]) -> Event | None:
    """Convert a "complete" record to an event, or return None if its category is not one that we read."""
    name = str(record["name"])
    arguments = record.get("args", {})
    category = str(record.get("cat", "")).lower()
    is_module = category == "python_function" and name.startswith(_MODULE_PREFIX)
    kind = Kind.SCOPE if is_module else _KIND_BY_CATEGORY.get(category)
    if kind is None:
        return None
    start = _nanoseconds(record["ts"])
    if kind in ACTIVITIES:
        line = _line_number(arguments.get("stream", record["tid"]))
        device = int(arguments.get("device", record["pid"]))
    else:
        line = _host_line(record)
        device = None
    details: dict[str, Any] = {key: str(arguments[key]) for key in _KEPT_ARGUMENTS if key in arguments}
    details |= {key: int(arguments[key]) for key in ("bytes", "flops") if key in arguments}
    return Event(
        kind=kind,
        name=name,
        start=start,
        end=start + _nanoseconds(record["dur"]),
        line=_WAITS_LINE if kind is Kind.BARRIER else line,
        device=device,
        correlation=int(arguments.get("correlation", 0)),
        details=details,
    )


def _with_context(events: list[Event]) -> list[Event]:
    """Label each event with the scopes, the module and the operator that enclose it.

    An event on a device takes those that enclose its launch.
    """
    host_events = [x for x in events if x.device is None]
    host_events.sort(key=lambda x: (x.start, -x.end, x.kind is Kind.LAUNCH))  # Each follows those that enclose it.
    stacks: dict[int, list[Event]] = defaultdict(list)  # By line, the events that are open.
    launches: dict[int, tuple[tuple[str, ...], dict[str, str]]] = {}  # By correlation id.
    labelled = []
    for event in host_events:
        stack = stacks[event.line]
        while stack and stack[-1].end < event.end:
            stack.pop()
        scope = tuple(x.name for x in stack if x.kind is Kind.SCOPE)
        stack.append(event)
        context = _operator_and_module(stack, scope)
        labelled.append(event._replace(scope=scope, details={**event.details, **context}))
        if event.kind is Kind.LAUNCH:
            launches[event.correlation] = (scope, context)
    for event in events:
        if event.device is not None:
            scope, context = launches.get(event.correlation, ((), {}))
            labelled.append(event._replace(scope=scope, details={**event.details, **context}))
    return labelled


def _operator_and_module(stack: list[Event], scope: tuple[str, ...]) -> dict[str, str]:
    """Give, as an event's details, the outermost operator among the open events and the path of the open modules."""
    details = {}
    operator = next((x.name for x in stack if x.kind is Kind.OPERATOR and "::" in x.name), "")
    if operator:
        details["operator"] = operator
    module = ".".join(name.removeprefix(_MODULE_PREFIX) for name in scope if name.startswith(_MODULE_PREFIX))
    if module:
        details["module"] = module
    return details
