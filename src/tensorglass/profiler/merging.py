"""Puts the traces of several ranks on one timeline, by their machines' clocks."""

from collections import Counter
from collections.abc import Sequence

from tensorglass.events.events import Trace


def merge_traces(traces: Sequence[Trace]) -> Trace:
    """Merge one trace for each rank into a single one, aligned by their wall-clock starts.

    Each rank keeps lines, counters and correlation ids of its own.
    """
    merged = Trace(wall_start=min(trace.wall_start for trace in traces), roofline=traces[0].roofline)
    merged_lines: dict[tuple[int, int | None, int], int] = {}  # By rank, device and the rank's own line.
    for rank, trace in enumerate(traces):
        shift = trace.wall_start - merged.wall_start
        prefix = f"Rank {rank}: "
        for event in trace.events:
            line = merged_lines.setdefault((rank, event.device, event.line), len(merged_lines) + 1)
            merged.line_names[event.device, line] = prefix + trace.line_name(event.device, event.line)
            # The ranks' ids are interleaved. Zero means none, and stays so.
            correlation = event.correlation * len(traces) + rank if event.correlation else 0
            moved = event._replace(
                start=event.start + shift,
                end=event.end + shift,
                line=line,
                correlation=correlation,
                details={**event.details, "rank": rank},
            )
            merged.events.append(moved)
        for (device, name), points in trace.counters.items():
            merged.counters[device, prefix + name] = [(time + shift, value) for time, value in points]
        merged.duration = max(merged.duration, trace.duration + shift)
        merged.dropped = dict(Counter(merged.dropped) + Counter(trace.dropped))
        merged.lost = dict(Counter(merged.lost) + Counter(trace.lost))
        merged.notes += [note for note in trace.notes if note not in merged.notes]
    merged.events.sort(key=lambda event: (event.start, -event.end))
    return merged
