"""Gathers the data that the report page shows, under the keys by which `page.js` reads it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tensorglass.compiler.driver import listings_of
from tensorglass.debug.locator import TensorLocator, locator_of
from tensorglass.debug.page import render_page
from tensorglass.engine.core import EngineCore
from tensorglass.engine.report import summary_of
from tensorglass.events.events import Event, Kind, Trace
from tensorglass.ir.types import TensorType
from tensorglass.profiler.rows import rows_of
from tensorglass.profiler.tables import profile_table
from tensorglass.program.program import BranchStep, HostStep, KernelStep, Program

# The timeline is of one call, or of a trace's start, and a browser draws this many shapes without a pause.
MAX_TIMELINE_EVENTS = 6000


def page_of(engine: EngineCore, comparison: Mapping[str, Any] | None, trace: Trace | None) -> str:
    """Render the report page of an engine's current specialization, with a comparison's JSON and a trace if given."""
    instance = engine.specializations.current
    locator = locator_of(instance, engine.output_names())
    data = {
        "model": instance.model,
        "summary": summary_of(engine.report()),
        "steps": _describe_steps(instance.runner.program),
        "tensors": _describe_tensors(locator),
        "assembly": {symbol: listing.for_page() for symbol, listing in listings_of(instance).items()},
        "comparison": comparison,
        "profile": _describe_profile(trace) if trace else None,
    }
    return render_page(data, engine.layout().memory_map().svg())


def _describe_steps(program: Program) -> list[dict[str, Any]]:
    """Describe each kernel, branch and fallback of a program. Host steps that give no reason are left out."""
    described = []
    for number, step in enumerate(program.steps):
        if isinstance(step, HostStep) and not step.reason:
            continue
        if isinstance(step, KernelStep):
            kernel = step.symbol
            module = step.title.module
            result = str(program.buffers[step.buffers[0]].type)
        else:
            kernel = "branch" if isinstance(step, BranchStep) else "fallback"
            module = step.sources[0].module
            result = ""
        entry = {
            "kernel": kernel,
            "module": module,
            "result": result,
            "sources": [[x.operator, x.module, x.location] for x in step.sources],
            "reason": step.reason if isinstance(step, HostStep) else "",
            "number": number,
        }
        described.append(entry)
    return described


def _describe_tensors(locator: TensorLocator) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "type": str(TensorType(alias.view.shape, alias.node.dtype)),
            "stored": locator.placement_of(alias) is not None,
        }
        for name, alias in locator.tensors.items()
    ]


def _describe_profile(trace: Trace) -> dict[str, Any]:
    """Gather a trace's timeline, its rows and table by kernel, and the machine's roofline."""
    timeline = [
        [trace.line_name(x.device, x.line), x.kind.value, x.name, x.details.get("module", ""), x.start, x.end]
        for x in _timeline_events(trace)[:MAX_TIMELINE_EVENTS]
    ]
    rows = rows_of(trace)
    return {
        "timeline": timeline,
        "rows": [dataclasses.asdict(row) for row in rows],
        "table": profile_table(trace, rows, by="kernel", limit=None)._asdict(),
        "roofline": trace.roofline,
    }


def _timeline_events(trace: Trace) -> list[Event]:
    """Choose the activities to draw: those of the call of median length, or all of them if no such call has any."""
    activities = [x for x in trace.events if x.kind in (Kind.KERNEL, Kind.FALLBACK, Kind.COPY, Kind.BARRIER)]
    calls = sorted((x for x in trace.events if x.kind is Kind.CALL), key=lambda x: x.end - x.start)
    if not calls:
        return activities
    median_call = calls[len(calls) // 2]
    return [x for x in activities if x.correlation == median_call.correlation] or activities
