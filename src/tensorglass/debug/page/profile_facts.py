"""Gathers what the report page shows of a profile, from those of its calls that are of the page's engine."""

import dataclasses
from collections import defaultdict
from typing import Any

from tensorglass.errors import OptionError
from tensorglass.events.events import Event, Kind, Trace
from tensorglass.profiler.matching import Likeness, match_trace, step_of
from tensorglass.profiler.rows import rows_of
from tensorglass.profiler.tables import profile_table
from tensorglass.program.program import Program
from tensorglass.runtime.layout import Layout
from tensorglass.tables import counted

# The timeline is of one call, or of a trace's start, and a browser draws this many shapes without a pause.
MAX_TIMELINE_EVENTS = 6000
MAX_MODELS_NAMED = 3


def describe_profile(whole: Trace, model: str, layout: Layout) -> dict[str, Any]:
    """Gather the timeline, the rows and table by kernel, and the roofline. Raises if no call is of this model."""
    matched = match_trace(whole, model, layout)
    if matched.likeness is Likeness.OTHER_MODEL:
        raise OptionError(
            f"The profile is not of this engine: {_why_foreign(whole, model)}. Profile this engine, or leave it out."
        )
    trace = matched.trace
    activities = _timeline_events(trace)

    warnings = []
    if matched.likeness is Likeness.OTHER_BUILD:
        warnings.append(
            "These are not the times of this engine's code: the calls ran other kernels or other shapes, as for "
            "another target, tuning or release. Only the kernels that this engine has are linked to steps."
        )
    if any(x.kind is Kind.OPERATOR for x in trace.events) and not any("step" in x.details for x in trace.events):
        warnings.append("This trace does not say which engine ran what, so it may include other work.")
    notes = trace.warnings()
    if matched.other_calls:
        notes.append(f"Left out: {counted(matched.other_calls, 'call')} of other engines.")
    if len(activities) > MAX_TIMELINE_EVENTS:
        notes.append(f"The timeline has the first {MAX_TIMELINE_EVENTS:,} of {len(activities):,} events.")

    rows = rows_of(trace)
    steps = _steps_by_name(trace, layout.program)
    # The trace's own warnings are among `notes`, so the table need not repeat them.
    quiet = dataclasses.replace(trace, dropped={}, lost={}, notes=[])
    return {
        "warnings": warnings,
        "notes": notes,
        "timeline": [_describe_event(x, trace, layout.program) for x in activities[:MAX_TIMELINE_EVENTS]],
        "rows": [dataclasses.asdict(row) | {"steps": sorted(steps[row.name])} for row in rows],
        "table": profile_table(quiet, rows, by="kernel", limit=None)._asdict(),
        "roofline": trace.roofline,
    }


def _why_foreign(trace: Trace, model: str) -> str:
    """Say what a trace has in place of calls of the engine."""
    models = list(dict.fromkeys(x.name for x in trace.events if x.kind is Kind.CALL))
    if not models:
        return f"it has no kernel of '{model}'"
    if model in models:
        return f"its calls of '{model}' have other steps or other layers"
    named = ", ".join(f"'{name}'" for name in models[:MAX_MODELS_NAMED])
    return f"it has calls of {named}, and none of '{model}'"


def _steps_by_name(trace: Trace, program: Program) -> dict[str, set[int]]:
    """Find the steps that each row adds up, under the name that the row has from its events."""
    steps: dict[str, set[int]] = defaultdict(set)
    for event in trace.events:
        if (number := step_of(event, program)) is not None:
            steps[event.name].add(number)
    return steps


def _describe_event(event: Event, trace: Trace, program: Program) -> dict[str, Any]:
    number = step_of(event, program)
    return {
        "track": trace.line_name(event.device, event.line),
        "kind": event.kind.value,
        "name": event.name,
        "module": str(event.details.get("module", "")),
        "start": event.start,
        "end": event.end,
        "steps": [] if number is None else [number],
    }


def _timeline_events(trace: Trace) -> list[Event]:
    """Choose the activities to draw: those of the call of median length, or all of them if no such call has any."""
    activities = [x for x in trace.events if x.kind in (Kind.KERNEL, Kind.FALLBACK, Kind.COPY, Kind.BARRIER)]
    calls = sorted((x for x in trace.events if x.kind is Kind.CALL), key=lambda x: x.end - x.start)
    if not calls:
        return activities
    median_call = calls[len(calls) // 2]
    return [x for x in activities if x.correlation == median_call.correlation] or activities
