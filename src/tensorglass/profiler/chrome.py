"""Writes a trace as Chrome's trace JSON, for Perfetto, and reads such a file of our own back.

The extra key `tensorglass` has the metadata that is needed to read the profile back whole.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tensorglass.events.events import ACTIVITIES, Event, Kind, Trace

PROFILE_VERSION = 1
# The format groups tracks by process, so the host and each GPU get a process id.
_HOST_PID = 1
_FIRST_GPU_PID = 2


def _pid_of(device: int | None) -> int:
    return _HOST_PID if device is None else device + _FIRST_GPU_PID


def _device_of(pid: int) -> int | None:
    return None if pid == _HOST_PID else pid - _FIRST_GPU_PID


def metadata_of(trace: Trace) -> dict[str, Any]:
    """Gather, for a profile's file, what a trace has besides events and counters. The keys are a released format."""
    scopes = [[number, parent, scope[-1]] for scope, (number, parent) in trace.scope_tree().items() if scope]
    return {
        "version": PROFILE_VERSION,
        "duration": trace.duration,
        "wall_start": trace.wall_start,
        "dropped": trace.dropped,
        "lost": trace.lost,
        "notes": trace.notes,
        "roofline": trace.roofline,
        "scopes": scopes,
    }


def trace_from_metadata(metadata: Mapping[str, Any]) -> tuple[Trace, dict[int, tuple[str, ...]]]:
    """Make a trace without events from what `metadata_of` gave. Return it, and its scopes by number."""
    if metadata["version"] > PROFILE_VERSION:
        raise ValueError(f"its version is {metadata['version']}, which is newer than this release's")
    scopes: dict[int, tuple[str, ...]] = {0: ()}
    for number, parent, name in metadata["scopes"]:
        scopes[number] = (*scopes[parent], str(name))
    trace = Trace(
        dropped={str(reason): int(count) for reason, count in metadata["dropped"].items()},
        lost={str(reason): int(count) for reason, count in metadata["lost"].items()},
        duration=int(metadata["duration"]),
        wall_start=int(metadata["wall_start"]),
        notes=[str(note) for note in metadata["notes"]],
        roofline=metadata["roofline"],
    )
    return trace, scopes


def write_chrome(trace: Trace) -> bytes:
    """Serialize a trace as Chrome's trace JSON, with one record to a line."""
    records = ",\n".join(json.dumps(record, separators=(",", ":")) for record in _records(trace))
    metadata = json.dumps(metadata_of(trace))
    return f'{{"tensorglass":{metadata},\n"displayTimeUnit":"ns","traceEvents":[\n{records}\n]}}'.encode()


def _records(trace: Trace) -> Iterator[dict[str, Any]]:
    """Yield all of the file's `traceEvents`: the tracks' names, the warnings, the events and the counters."""
    yield from _name_records(trace)
    for warning in trace.warnings():
        yield {"ph": "i", "s": "g", "name": warning, "cat": "warning", "pid": _HOST_PID, "tid": 0, "ts": 0}
    yield from _event_records(trace)
    for (device, name), points in trace.counters.items():
        for time, value in points:
            yield {"ph": "C", "name": name, "pid": _pid_of(device), "ts": time / 1e3, "args": {"value": value}}


def _name_records(trace: Trace) -> Iterator[dict[str, Any]]:
    """Yield the metadata records that name each device, and each thread or stream."""
    lines = dict.fromkeys((x.device, x.line) for x in trace.events)
    devices = dict.fromkeys([None, *(device for device, _ in lines)])
    for device in devices:
        name = "Host" if device is None else f"GPU {device}"
        yield {"ph": "M", "name": "process_name", "pid": _pid_of(device), "args": {"name": name}}
    for device, line in lines:
        name = trace.line_name(device, line)
        yield {"ph": "M", "name": "thread_name", "pid": _pid_of(device), "tid": line, "args": {"name": name}}


def _event_records(trace: Trace) -> Iterator[dict[str, Any]]:
    """Yield a record for each event, and flow arrows from each call or launch to the work that it caused.

    An arrow goes only to the first kernel on each thread or stream. One for every kernel would hide them all.
    """
    scope_tree = trace.scope_tree()
    causes = {x.correlation: x for x in trace.events if x.kind in (Kind.CALL, Kind.LAUNCH)}
    arrows: set[tuple[int, int | None, int]] = set()
    for event in trace.events:
        scope_number, _ = scope_tree[event.scope]
        yield _complete_record(event, scope_number)
        arrow = (event.correlation, event.device, event.line)
        if event.kind in ACTIVITIES and event.correlation in causes and arrow not in arrows:
            arrows.add(arrow)
            flow = {"cat": "launch_flow", "name": "launch", "id": len(arrows)}
            yield {"ph": "s", **flow, **_position(causes[event.correlation])}
            yield {"ph": "f", "bp": "e", **flow, **_position(event)}


def _complete_record(event: Event, scope_number: int) -> dict[str, Any]:
    """Convert an event to a "complete" record, which has a start and a duration in microseconds."""
    args = dict(event.details)
    if event.correlation:
        args["correlation"] = event.correlation
    if scope_number:
        args["scope"] = scope_number
    duration = (event.end - event.start) / 1e3
    return {"ph": "X", "cat": event.kind.value, "name": event.name, **_position(event), "dur": duration, "args": args}


def _position(event: Event) -> dict[str, Any]:
    """Give the fields that put a record at an event's start, on its track."""
    return {"pid": _pid_of(event.device), "tid": event.line, "ts": event.start / 1e3}


def read_chrome(document: Mapping[str, Any]) -> Trace:
    """Rebuild a trace from the parsed JSON that `write_chrome` wrote."""
    trace, scopes = trace_from_metadata(document["tensorglass"])
    for record in document["traceEvents"]:
        device = _device_of(record["pid"])
        if record["ph"] == "X":
            trace.events.append(_read_event(record, device, scopes))
        elif record["ph"] == "C":
            points = trace.counters.setdefault((device, record["name"]), [])
            points.append((round(record["ts"] * 1000), float(record["args"]["value"])))
        elif record["ph"] == "M" and record["name"] == "thread_name":
            trace.line_names[device, record["tid"]] = str(record["args"]["name"])
    return trace


def _read_event(record: Mapping[str, Any], device: int | None, scopes: Mapping[int, tuple[str, ...]]) -> Event:
    """Convert a "complete" record back to an event."""
    details = dict(record["args"])
    start = round(record["ts"] * 1000)
    correlation = int(details.pop("correlation", 0))
    scope = scopes[details.pop("scope", 0)]
    end = start + round(record["dur"] * 1000)
    return Event(
        kind=Kind(record["cat"]),
        name=str(record["name"]),
        start=start,
        end=end,
        line=int(record["tid"]),
        device=device,
        correlation=correlation,
        scope=scope,
        details=details,
    )
