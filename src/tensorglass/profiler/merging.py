"""Puts the traces of several ranks on one timeline, by their machines' clocks."""

from collections import Counter
from collections.abc import Sequence

from tensorglass.events.events import Trace


def merge_traces(traces: Sequence[Trace]) -> Trace:
    """Each rank keeps lines, counters and correlation ids of its own."""
    merged = Trace(wall_start=min(trace.wall_start for trace in traces), roofline=traces[0].roofline)
    lines: dict[tuple[int, int | None, int], int] = {}
    for rank, trace in enumerate(traces):
        shift, label = trace.wall_start - merged.wall_start, f"Rank {rank}: "
        for x in trace.events:
            line = lines.setdefault((rank, x.device, x.line), len(lines) + 1)
            merged.line_names[x.device, line] = label + trace.line_name(x.device, x.line)
            correlation = x.correlation and x.correlation * len(traces) + rank
            moved = x._replace(start=x.start + shift, end=x.end + shift, line=line, correlation=correlation)
            merged.events.append(moved._replace(details={**x.details, "rank": rank}))
        for (device, name), points in trace.counters.items():
            merged.counters[device, label + name] = [(moment + shift, value) for moment, value in points]
        merged.duration = max(merged.duration, trace.duration + shift)
        merged.dropped = dict(Counter(merged.dropped) + Counter(trace.dropped))
        merged.lost = dict(Counter(merged.lost) + Counter(trace.lost))
        merged.notes += [note for note in trace.notes if note not in merged.notes]
    merged.events.sort(key=lambda x: (x.start, -x.end))
    return merged
