"""Gathers what the report page shows."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tensorglass.compiler.driver import listings_of
from tensorglass.debug.locator import locator_of
from tensorglass.debug.page import render_page
from tensorglass.engine.core import EngineCore
from tensorglass.engine.report import summary_of
from tensorglass.events.events import Kind, Trace
from tensorglass.ir.types import TensorType
from tensorglass.profiler.rows import rows_of
from tensorglass.profiler.tables import profile_table
from tensorglass.program.program import BranchStep, KernelStep

# The timeline is of one call, or of a trace's start, and a browser draws this many shapes without a pause.
MAX_TIMELINE_EVENTS = 6000


def page_of(engine: EngineCore, comparison: Mapping[str, Any] | None, trace: Trace | None) -> str:
    instance = engine.specializations.current
    locator, program = locator_of(instance, engine.output_names()), instance.runner.program
    steps = [
        {
            "kernel": step.symbol
            if isinstance(step, KernelStep)
            else "branch"
            if isinstance(step, BranchStep)
            else "fallback",
            "module": (step.title if isinstance(step, KernelStep) else step.sources[0]).module,
            "result": str(program.buffers[step.buffers[0]].type) if isinstance(step, KernelStep) else "",
            "sources": [[x.operator, x.module, x.location] for x in step.sources],
            "reason": getattr(step, "reason", ""),
            "number": number,
        }
        for number, step in enumerate(program.steps)
        if getattr(step, "reason", True)
    ]
    tensors = [
        {
            "name": name,
            "type": str(TensorType(at.view.shape, at.node.dtype)),
            "stored": locator.place_of(at) is not None,
        }
        for name, at in locator.tensors.items()
    ]
    facts = {
        "model": instance.model,
        "summary": summary_of(engine.report()),
        "steps": steps,
        "tensors": tensors,
        "assembly": {symbol: listing.for_page() for symbol, listing in listings_of(instance).items()},
        "comparison": comparison,
        "profile": trace and _profile(trace),
    }
    return render_page(facts, engine.layout().memory_map().svg())


def _profile(trace: Trace) -> dict[str, Any]:
    calls = sorted((x for x in trace.events if x.kind is Kind.CALL), key=lambda x: x.end - x.start)
    shown = [x for x in trace.events if x.kind in (Kind.KERNEL, Kind.FALLBACK, Kind.COPY, Kind.BARRIER)]
    typical = [x for x in shown if calls and x.correlation == calls[len(calls) // 2].correlation]
    timeline = [
        [trace.line_name(x.device, x.line), x.kind.value, x.name, x.details.get("module", ""), x.start, x.end]
        for x in (typical or shown)[:MAX_TIMELINE_EVENTS]
    ]
    rows = rows_of(trace)
    table = profile_table(trace, rows, "kernel", None)._asdict()
    return {"timeline": timeline, "rows": [*map(dataclasses.asdict, rows)], "table": table, "roofline": trace.roofline}
