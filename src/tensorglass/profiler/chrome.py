"""Chrome's trace JSON, for Perfetto. Its key `tensorglass` has what is needed to read the profile back whole."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tensorglass.events.events import ACTIVITIES, Event, Kind, Trace

PROFILE_VERSION = 1
_HOST = 1  # GPU n is process n + 2.


def _process(device: int | None) -> int:
    return _HOST if device is None else device + 2


def _device(process: int) -> int | None:
    return None if process == _HOST else process - 2


def facts_of(trace: Trace) -> dict[str, Any]:
    names = ("duration", "wall_start", "dropped", "lost", "notes", "roofline")
    scopes = [[number, parent, scope[-1]] for scope, (number, parent) in trace.scope_tree().items() if scope]
    return {"version": PROFILE_VERSION, **{name: getattr(trace, name) for name in names}, "scopes": scopes}


def trace_from(facts: Mapping[str, Any]) -> tuple[Trace, dict[int, tuple[str, ...]]]:
    """An empty trace with those facts, and its scopes by number."""
    if facts["version"] > PROFILE_VERSION:
        raise ValueError(f"its version is {facts['version']}, which is newer than this release's")
    scopes: dict[int, tuple[str, ...]] = {0: ()}
    for number, parent, name in facts["scopes"]:
        scopes[number] = (*scopes[parent], str(name))
    dropped, lost = ({str(reason): int(n) for reason, n in facts[key].items()} for key in ("dropped", "lost"))
    times = int(facts["duration"]), int(facts["wall_start"])
    return Trace([], *times, {}, dropped, lost, [*map(str, facts["notes"])], {}, facts["roofline"]), scopes


def write_chrome(trace: Trace) -> bytes:
    events = ",\n".join(json.dumps(event, separators=(",", ":")) for event in _chrome_events(trace))
    facts = json.dumps(facts_of(trace))
    return f'{{"tensorglass":{facts},\n"displayTimeUnit":"ns","traceEvents":[\n{events}\n]}}'.encode()


def _chrome_events(trace: Trace) -> Iterator[dict[str, Any]]:
    lines, tree = dict.fromkeys((x.device, x.line) for x in trace.events), trace.scope_tree()
    for device in dict.fromkeys([None, *(device for device, _ in lines)]):
        name = "Host" if device is None else f"GPU {device}"
        yield {"ph": "M", "name": "process_name", "pid": _process(device), "args": {"name": name}}
    for device, line in lines:
        yield {
            "ph": "M",
            "name": "thread_name",
            "pid": _process(device),
            "tid": line,
            "args": {"name": trace.line_name(device, line)},
        }
    for warning in trace.warnings():
        yield {"ph": "i", "s": "g", "name": warning, "cat": "warning", "pid": _HOST, "tid": 0, "ts": 0}
    causes = {x.correlation: x for x in trace.events if x.kind in (Kind.CALL, Kind.LAUNCH)}
    joined: set[tuple[int, int | None, int]] = set()
    for event in trace.events:
        extras = {"correlation": event.correlation, "scope": tree[event.scope][0]}
        args = {**event.details, **{name: value for name, value in extras.items() if value}}
        yield {
            "ph": "X",
            "cat": event.kind.value,
            "name": event.name,
            **_place(event),
            "dur": (event.end - event.start) / 1e3,
            "args": args,
        }
        # One arrow from a call to its first kernel on each line. One for every kernel would hide them all.
        if (
            event.kind in ACTIVITIES
            and event.correlation in causes
            and (link := (event.correlation, event.device, event.line)) not in joined
        ):
            joined.add(link)
            flow = {"cat": "launch_flow", "name": "launch", "id": len(joined)}
            yield from (
                {"ph": "s", **flow, **_place(causes[event.correlation])},
                {"ph": "f", "bp": "e", **flow, **_place(event)},
            )
    for (device, name), points in trace.counters.items():
        for time, value in points:
            yield {"ph": "C", "name": name, "pid": _process(device), "ts": time / 1e3, "args": {"value": value}}


def _place(event: Event) -> dict[str, Any]:
    return {"pid": _process(event.device), "tid": event.line, "ts": event.start / 1e3}


def read_own(document: Mapping[str, Any]) -> Trace:
    trace, scopes = trace_from(document["tensorglass"])
    for x in document["traceEvents"]:
        device = _device(x["pid"])
        if x["ph"] == "X":
            details, start = dict(x["args"]), round(x["ts"] * 1000)
            links = int(details.pop("correlation", 0)), scopes[details.pop("scope", 0)]
            end = start + round(x["dur"] * 1000)
            trace.events.append(
                Event(Kind(x["cat"]), str(x["name"]), start, end, int(x["tid"]), device, *links, details)
            )
        elif x["ph"] == "C":
            trace.counters.setdefault((device, x["name"]), []).append(
                (round(x["ts"] * 1000), float(x["args"]["value"]))
            )
        elif x["ph"] == "M" and x["name"] == "thread_name":
            trace.line_names[device, x["tid"]] = str(x["args"]["name"])
    return trace
