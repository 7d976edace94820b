"""XSpace, for XProf and TensorBoard. XProf drops without a word what is not named as it expects."""

import json
import re
import socket
from collections.abc import Mapping
from typing import Any

from tensorglass.events.events import Event, Kind, Trace
from tensorglass.profiler.chrome import facts_of, trace_from
from tensorglass.profiler.xplane_schema import xspace_class

_COUNTERS, _COUNTERS_LINE = "_counters_", 1 << 40
# Our own stats, from which a profile is read back.
_FACTS, _KIND, _NAME, _SCOPE, _DETAILS = (f"tensorglass_{x}" for x in ("facts", "kind", "name", "scope", "details"))


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class _Plane:
    def __init__(self, space: Any, device: int | None) -> None:
        name = "/host:CPU" if device is None else f"/device:GPU:{device}"
        self.message = space.planes.add(id=-1 if device is None else device, name=name)
        self._numbers: dict[tuple[bool, str], int] = {}
        self._lines: dict[int, Any] = {}

    def _number(self, name: str, is_stat: bool) -> int:
        if (is_stat, name) not in self._numbers:
            table = self.message.stat_metadata if is_stat else self.message.event_metadata
            number = self._numbers[is_stat, name] = len(table) + 1
            table.add(key=number, value={"id": number, "name": _text(name)})
        return self._numbers[is_stat, name]

    def add_stats(self, owner: Any, stats: Mapping[str, Any]) -> None:
        """Each text is stored once, and referred to by number."""
        for name, value in stats.items():
            stat = owner.stats.add(metadata_id=self._number(name, True))
            if isinstance(value, str):
                stat.ref_value = self._number(value, True)
            elif isinstance(value, float) or abs(value) >= 2**63:
                stat.double_value = value
            else:
                stat.int64_value = value

    def add_event(self, line: int, line_name: str, name: str, start: int, end: int, stats: Mapping[str, Any]) -> None:
        if line not in self._lines:
            self._lines[line] = self.message.lines.add(id=line, name=_text(line_name))
        times = {"offset_ps": start * 1000, "duration_ps": (end - start) * 1000}
        self.add_stats(self._lines[line].events.add(metadata_id=self._number(name, False), **times), stats)


def _tf_op(event: Event) -> str:
    """`scope/name:Type`, in the few characters that XProf takes for TensorFlow's."""
    details = event.details
    operator = (
        re.sub(r"\W", "", re.split(r"\.|::", str(details.get("operator", "")))[-1].title(), flags=re.ASCII) or "Kernel"
    )
    parts = [*event.scope, *str(details.get("module", "")).split("."), operator.lower()]
    path = "/".join(re.sub(r"[^A-Za-z0-9_.]", "_", part) for part in parts if part)
    return f"{path.lstrip('_') or 'op'}:{operator if operator[0].isalpha() else 'Op' + operator}"


def _kernel_details(details: Mapping[str, Any]) -> str:
    grid, block = (str(details.get(name, "1,1,1")).strip("[]").replace(" ", "") for name in ("grid", "block"))
    registers, shared, occupancy = (
        details.get(x, 0) for x in ("registers per thread", "shared memory", "est. achieved occupancy %")
    )
    return f"regs:{registers} static_shared:{shared} dynamic_shared:0 grid:{grid} block:{block} occ_pct:{occupancy}"


def write_xspace(trace: Trace) -> bytes:
    space = xspace_class()(hostnames=[socket.gethostname()], warnings=[*map(_text, trace.warnings())])
    devices = dict.fromkeys([None, *(x.device for x in trace.events), *(device for device, _ in trace.counters)])
    planes, tree, steps = {device: _Plane(space, device) for device in devices}, trace.scope_tree(), 0
    planes[None].add_stats(planes[None].message, {_FACTS: json.dumps(facts_of(trace))})
    described: dict[int, str] = {}
    for event in trace.events:
        name = event.name
        stats: dict[str, Any] = {
            _KIND: event.kind.value,
            "correlation_id": event.correlation,
            _SCOPE: tree[event.scope][0],
        }
        if event.details:
            stats[_DETAILS] = described.get(id(event.details)) or described.setdefault(
                id(event.details), json.dumps(event.details)
            )
        if event.kind is Kind.CALL:
            stats |= {"_r": 1, "step_num": steps}
            steps += 1
        elif event.kind in (Kind.KERNEL, Kind.FALLBACK, Kind.COPY, Kind.OPERATOR):
            stats["tf_op"] = _tf_op(
                event if "operator" in event.details else event._replace(details={"operator": name})
            )
            if event.device is None:  # On the host, XProf reads the operator from the event's own name.
                name, stats[_NAME] = stats["tf_op"], name
            if event.kind is Kind.KERNEL:
                stats["kernel_details"] = _kernel_details(event.details)
        line_name = trace.line_name(event.device, event.line)
        planes[event.device].add_event(
            event.line,
            line_name,
            name,
            event.start,
            event.end,
            {k: v for k, v in stats.items() if v or k == "step_num"},
        )
    for (device, name), points in trace.counters.items():
        for time, value in points:
            planes[device].add_event(_COUNTERS_LINE, _COUNTERS, name, time, time, {name: float(value)})
    return bytes(space.SerializeToString())


def read_xspace(data: bytes) -> Trace:
    space, trace, scopes = xspace_class().FromString(data), None, dict[int, tuple[str, ...]]()
    for plane in space.planes:
        names, texts = ({x.key: x.value.name for x in table} for table in (plane.event_metadata, plane.stat_metadata))
        device = None if plane.name == "/host:CPU" else plane.id
        if trace is None:
            if _FACTS not in (own := _stats_of(plane, texts)):
                break
            trace, scopes = trace_from(json.loads(own[_FACTS]))
        parsed: dict[str, Any] = {"": {}}
        for line, event in ((each, event) for each in plane.lines for event in each.events):
            name, stats, start = names[event.metadata_id], _stats_of(event, texts), event.offset_ps // 1000
            if _KIND not in stats:
                trace.counters.setdefault((device, name), []).append((start, stats[name]))
                continue
            if (text := stats.get(_DETAILS, "")) not in parsed:
                parsed[text] = dict(json.loads(text))
            trace.line_names[device, line.id] = line.name
            place = start, start + event.duration_ps // 1000, line.id, device
            links = stats.get("correlation_id", 0), scopes[stats.get(_SCOPE, 0)]
            trace.events.append(Event(Kind(stats[_KIND]), stats.get(_NAME, name), *place, *links, parsed[text]))
    if trace is None:
        raise ValueError("it is no XSpace that Tensorglass wrote")
    trace.events.sort(key=lambda event: (event.start, -event.end))
    return trace


def _stats_of(owner: Any, texts: Mapping[int, str]) -> dict[str, Any]:
    fields = ((stat, stat.WhichOneof("chosen")) for stat in owner.stats)
    return {
        texts[x.metadata_id]: texts[x.ref_value] if field == "ref_value" else getattr(x, field) for x, field in fields
    }
