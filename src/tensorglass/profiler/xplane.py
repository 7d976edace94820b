"""Writes a trace as an XSpace, for XProf and TensorBoard, and reads such a file of our own back.

An XSpace has a plane for each device, a line for each thread or stream, and on each event key-value "stats". XProf
silently drops whatever is not named as it expects.
"""

import json
import re
import socket
from collections.abc import Mapping
from typing import Any

from tensorglass.events.events import Event, Kind, Trace
from tensorglass.profiler.chrome import metadata_of, trace_from_metadata
from tensorglass.profiler.xplane_schema import ONEOF_NAME, xspace_class

_HOST_PLANE = "/host:CPU"
_COUNTERS_LINE = 1 << 40
_COUNTERS_LINE_NAME = "_counters_"
# Our own stats, from which a profile is read back.
_METADATA = "tensorglass_facts"
_KIND = "tensorglass_kind"
_NAME = "tensorglass_name"
_SCOPE = "tensorglass_scope"
_DETAILS = "tensorglass_details"


def _valid_utf8(text: str) -> str:
    """Escape the lone surrogates in a text, which a protobuf string can't hold."""
    return text.encode(errors="backslashreplace").decode()


class _XMetadataTable:
    """One of a plane's two tables of names, for events or for stats. It stores each name once, under a number."""

    def __init__(self, entries: Any) -> None:
        self._entries = entries
        self._ids: dict[str, int] = {}

    def intern(self, name: str) -> int:
        """Give a name's number, adding the name to the table if it is new."""
        if name not in self._ids:
            number = len(self._ids) + 1
            self._ids[name] = number
            self._entries.add(key=number, value={"id": number, "name": _valid_utf8(name)})
        return self._ids[name]


class _XPlaneWriter:
    """Adds to an XSpace the plane of one GPU, or of the host if `device` is None, and fills it with events."""

    def __init__(self, space: Any, device: int | None) -> None:
        if device is None:
            self.message = space.planes.add(id=-1, name=_HOST_PLANE)
        else:
            self.message = space.planes.add(id=device, name=f"/device:GPU:{device}")
        self._event_names = _XMetadataTable(self.message.event_metadata)
        self._stat_names = _XMetadataTable(self.message.stat_metadata)
        self._lines: dict[int, Any] = {}

    def add_stats(self, owner: Any, stats: Mapping[str, Any]) -> None:
        """Attach stats to `owner`, which is the plane's message or an event's. Strings are stored by reference."""
        for name, value in stats.items():
            stat = owner.stats.add(metadata_id=self._stat_names.intern(name))
            if isinstance(value, str):
                stat.ref_value = self._stat_names.intern(value)
            elif isinstance(value, float) or abs(value) >= 2**63:
                stat.double_value = value
            else:
                stat.int64_value = value

    def add_event(self, line: int, line_name: str, name: str, start: int, end: int, stats: Mapping[str, Any]) -> None:
        """Add an event to a line, which is made on first use. `start` and `end` are in nanoseconds."""
        if line not in self._lines:
            self._lines[line] = self.message.lines.add(id=line, name=_valid_utf8(line_name))
        event = self._lines[line].events.add(
            metadata_id=self._event_names.intern(name), offset_ps=start * 1000, duration_ps=(end - start) * 1000
        )
        self.add_stats(event, stats)


def _tf_op(event: Event) -> str:
    """Name an event's operator as `scope/name:Type`, in the few characters that XProf accepts for TensorFlow's."""
    if "operator" in event.details:
        operator = str(event.details["operator"])
        module = str(event.details.get("module", ""))
    else:
        operator = event.name
        module = ""
    unqualified = re.split(r"\.|::", operator)[-1]
    op_type = re.sub(r"\W", "", unqualified.title(), flags=re.ASCII) or "Kernel"
    parts = [*event.scope, *module.split("."), op_type.lower()]
    path = "/".join(re.sub(r"[^A-Za-z0-9_.]", "_", part) for part in parts if part)
    path = path.lstrip("_") or "op"
    if not op_type[0].isalpha():
        op_type = "Op" + op_type
    return f"{path}:{op_type}"


def _kernel_details(details: Mapping[str, Any]) -> str:
    """Format a kernel's launch parameters as the `kernel_details` stat that XProf parses."""
    grid = _launch_dimensions(details, "grid")
    block = _launch_dimensions(details, "block")
    registers = details.get("registers per thread", 0)
    shared = details.get("shared memory", 0)
    occupancy = details.get("est. achieved occupancy %", 0)
    return f"regs:{registers} static_shared:{shared} dynamic_shared:0 grid:{grid} block:{block} occ_pct:{occupancy}"


def _launch_dimensions(details: Mapping[str, Any], key: str) -> str:
    """Format the size of a kernel's grid or block as `x,y,z`."""
    return str(details.get(key, "1,1,1")).strip("[]").replace(" ", "")


def write_xspace(trace: Trace) -> bytes:
    """Serialize a trace as an XSpace protobuf."""
    warnings = [_valid_utf8(warning) for warning in trace.warnings()]
    space = xspace_class()(hostnames=[socket.gethostname()], warnings=warnings)
    devices = dict.fromkeys([None, *(x.device for x in trace.events), *(device for device, _ in trace.counters)])
    planes = {device: _XPlaneWriter(space, device) for device in devices}
    host = planes[None]
    host.add_stats(host.message, {_METADATA: json.dumps(metadata_of(trace))})
    _write_events(trace, planes)
    for (device, name), points in trace.counters.items():
        for time, value in points:
            planes[device].add_event(_COUNTERS_LINE, _COUNTERS_LINE_NAME, name, time, time, {name: float(value)})
    return bytes(space.SerializeToString())


def _write_events(trace: Trace, planes: Mapping[int | None, _XPlaneWriter]) -> None:
    """Add each event to its device's plane, with the stats that XProf reads and those that we read back."""
    scope_tree = trace.scope_tree()
    details_json: dict[int, str] = {}  # By the details' identity, since many events share one mapping.
    calls = 0
    for event in trace.events:
        name = event.name
        scope_number, _ = scope_tree[event.scope]
        stats: dict[str, Any] = {_KIND: event.kind.value, "correlation_id": event.correlation, _SCOPE: scope_number}
        if event.details:
            if id(event.details) not in details_json:
                details_json[id(event.details)] = json.dumps(event.details)
            stats[_DETAILS] = details_json[id(event.details)]
        if event.kind in (Kind.KERNEL, Kind.FALLBACK, Kind.COPY, Kind.OPERATOR):
            stats["tf_op"] = _tf_op(event)
            if event.device is None:  # On the host, XProf reads the operator from the event's own name.
                name = stats["tf_op"]
                stats[_NAME] = event.name
            if event.kind is Kind.KERNEL:
                stats["kernel_details"] = _kernel_details(event.details)
        stats = {key: value for key, value in stats.items() if value}
        if event.kind is Kind.CALL:
            stats |= {"_r": 1, "step_num": calls}  # Each call is the root event of one of XProf's steps.
            calls += 1
        line_name = trace.line_name(event.device, event.line)
        planes[event.device].add_event(event.line, line_name, name, event.start, event.end, stats)


def read_xspace(data: bytes) -> Trace:
    """Rebuild a trace from the bytes that `write_xspace` wrote. Any other XSpace raises `ValueError`."""
    planes = xspace_class().FromString(data).planes
    host_stats = _stats_of(planes[0], _names_by_id(planes[0].stat_metadata)) if planes else {}
    if _METADATA not in host_stats:
        raise ValueError("it is no XSpace that Tensorglass wrote")
    trace, scopes = trace_from_metadata(json.loads(host_stats[_METADATA]))
    for plane in planes:
        _read_plane(plane, trace, scopes)
    trace.events.sort(key=lambda event: (event.start, -event.end))
    return trace


def _read_plane(plane: Any, trace: Trace, scopes: Mapping[int, tuple[str, ...]]) -> None:
    """Add one plane's events, counters and line names to `trace`."""
    event_names = _names_by_id(plane.event_metadata)
    stat_names = _names_by_id(plane.stat_metadata)
    device = None if plane.name == _HOST_PLANE else plane.id
    details_by_json: dict[str, Any] = {"": {}}
    for line in plane.lines:
        for message in line.events:
            name = event_names[message.metadata_id]
            stats = _stats_of(message, stat_names)
            start = message.offset_ps // 1000
            if _KIND not in stats:  # It is a counter's sample.
                trace.counters.setdefault((device, name), []).append((start, stats[name]))
                continue
            details_json = stats.get(_DETAILS, "")
            if details_json not in details_by_json:
                details_by_json[details_json] = dict(json.loads(details_json))
            trace.line_names[device, line.id] = line.name
            scope = scopes[stats.get(_SCOPE, 0)]
            event = Event(
                kind=Kind(stats[_KIND]),
                name=stats.get(_NAME, name),
                start=start,
                end=start + message.duration_ps // 1000,
                line=line.id,
                device=device,
                correlation=stats.get("correlation_id", 0),
                scope=scope,
                details=details_by_json[details_json],
            )
            trace.events.append(event)


def _names_by_id(entries: Any) -> dict[int, str]:
    return {entry.key: entry.value.name for entry in entries}


def _stats_of(owner: Any, stat_names: Mapping[int, str]) -> dict[str, Any]:
    """Read the stats of a plane's or an event's message by name, looking up the strings stored by reference."""
    stats = {}
    for stat in owner.stats:
        name = stat_names[stat.metadata_id]
        field = stat.WhichOneof(ONEOF_NAME)
        stats[name] = stat_names[stat.ref_value] if field == "ref_value" else getattr(stat, field)
    return stats
