"""Reads the traces that `torch.profiler` writes."""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from tensorglass.events.collector import Collector, Limits
from tensorglass.events.events import ACTIVITIES, Event, Kind, SamplerRange, Samples, Trace

_KINDS = {
    "kernel": Kind.KERNEL,
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), Kind.COPY),
    "cuda_sync": Kind.BARRIER,
    "cuda_profiler_range": Kind.RANGE,
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), Kind.LAUNCH),
    **dict.fromkeys(("cpu_op", "operator"), Kind.OPERATOR),
    "user_annotation": Kind.SCOPE,
}
# Waits overlap a stream's kernels, and viewers want the events of one line to nest.
_WAITS_LINE = 1 << 30
_MODULE = "nn.Module: "
_KEPT_ARGUMENTS = ("grid", "block", "registers per thread", "shared memory", "est. achieved occupancy %")


def read_kineto(records: Sequence[Mapping[str, Any]], base: int, limits: Limits) -> Trace:
    """Times are Decimals or integers: as floats, microseconds since the epoch would lose their fractions."""
    events, others, samples = [], 0, defaultdict(list)
    names: dict[tuple[int | None, int], str] = {}
    for number, record in enumerate(records):
        try:
            if record["ph"] == "X" and (event := _event(record)):
                events.append(event)
                for metric, value in record.get("args", {}).items() if event.kind is Kind.RANGE else ():
                    if "__" in metric:
                        samples[event.device, metric].append(
                            SamplerRange(number, event.start, event.end, (float(value),))
                        )
            elif record["ph"] in ("X", "B"):
                others += record.get("cat") != "Trace"  # That one is the profile's own window.
            elif record["ph"] == "M" and record["name"] == "thread_name":
                names[None, _host_line(record)] = str(record["args"]["name"]).strip()
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            problem = (
                f"it has no {error}"
                if isinstance(error, KeyError)
                else str(error)
                if isinstance(error, ValueError)
                else "a field has the wrong type"
            )
            raise ValueError(f"event {number} is damaged: {problem}") from None
    start, end = min((x.start for x in events), default=0), max((x.end for x in events), default=0)
    collector = Collector(limits, base + start, start)
    collector.drop("of kinds that are not read, such as Python functions and begin-end pairs", others)
    collector.trace.line_names = names | {(x.device, x.line): "Waits" for x in events if x.kind is Kind.BARRIER}
    for event in _labelled(events):
        collector.add_event(event)
    for (device, metric), ranges in samples.items():
        collector.add_samples(Samples((metric,), ranges, device))
    if samples:
        collector.trace.notes.append("It was recorded with hardware counters, so it has ranges and no kernel times.")
    return collector.finish(end)


def _line(thread: Any) -> int:
    return thread if isinstance(thread, int) and abs(thread) < 2**62 else zlib.crc32(str(thread).encode())


def _host_line(record: Mapping[str, Any]) -> int:
    """Two processes may each have a thread of one number."""
    process, thread = record.get("pid"), record.get("tid")
    return _line(thread if process == thread else f"{process}/{thread}")


def _nanoseconds(time: Any) -> int:
    if not isinstance(time, int | Decimal) or not math.isfinite(exact := Decimal(time) * 1000) or abs(exact) >= 2**63:
        raise ValueError(f"{time!r} is no time")
    return int(exact)


def _event(record: Mapping[str, Any]) -> Event | None:
    name, arguments, category = str(record["name"]), record.get("args", {}), str(record.get("cat", "")).lower()
    is_module = category == "python_function" and name.startswith(_MODULE)
    if (kind := Kind.SCOPE if is_module else _KINDS.get(category)) is None:
        return None
    start, on_device = _nanoseconds(record["ts"]), kind in ACTIVITIES
    line = _line(arguments.get("stream", record["tid"])) if on_device else _host_line(record)
    line = _WAITS_LINE if kind is Kind.BARRIER else line
    device = int(arguments.get("device", record["pid"])) if on_device else None
    details: dict[str, Any] = {key: str(arguments[key]) for key in _KEPT_ARGUMENTS if key in arguments}
    details |= {key: int(arguments[key]) for key in ("bytes", "flops") if key in arguments}
    return Event(
        kind,
        name,
        start,
        start + _nanoseconds(record["dur"]),
        line,
        device,
        int(arguments.get("correlation", 0)),
        (),
        details,
    )


def _labelled(events: list[Event]) -> list[Event]:
    """Each event gets the scopes, modules and operator around it, and a device's those around its launch."""
    stacks, launches, labelled = defaultdict[int, list[Event]](list), {}, []
    for event in sorted(
        (x for x in events if x.device is None), key=lambda x: (x.start, -x.end, x.kind is Kind.LAUNCH)
    ):
        stack = stacks[event.line]
        while stack and stack[-1].end < event.end:
            stack.pop()
        scope = tuple(x.name for x in stack if x.kind is Kind.SCOPE)
        operator = next((x.name for x in (*stack, event) if x.kind is Kind.OPERATOR and "::" in x.name), "")
        module = ".".join(name.removeprefix(_MODULE) for name in scope if name.startswith(_MODULE))
        around = {key: value for key, value in (("operator", operator), ("module", module)) if value}
        labelled.append(event._replace(scope=scope, details={**event.details, **around}))
        stack.append(event)
        if event.kind is Kind.LAUNCH:
            launches[event.correlation] = scope, around
    for event in (x for x in events if x.device is not None):
        scope, around = launches.get(event.correlation, ((), {}))
        labelled.append(event._replace(scope=scope, details={**event.details, **around}))
    return labelled
