"""Gathers what the report page shows of the memory plan."""

from typing import Any

from tensorglass.debug.page.links import listed_steps_behind
from tensorglass.engine.instance import Instance
from tensorglass.memory.maps import Entry
from tensorglass.program.signature import Argument
from tensorglass.runtime.layout import Layout
from tensorglass.tables import counted


def describe_memory(layout: Layout, instance: Instance) -> dict[str, Any]:
    """Gather the arena's buffers, those that are live at the peak, and the call that the plan is for."""
    memory_map = layout.memory_map()
    peak_step, at_peak = memory_map.peak()

    def describe(entry: Entry) -> dict[str, Any]:
        first, end = entry.live
        return {
            "name": entry.name,
            "offset": entry.offset,
            "size": entry.size,
            "first": first,
            "end": end,
            "steps": listed_steps_behind(layout.program, first),
        }

    return {
        "notes": _conditions(layout, instance),
        "size": memory_map.size,
        "live_bytes": memory_map.lower_bound,
        "step_count": len(layout.program.steps),
        "peak_step": peak_step,
        "buffers": [describe(entry) for entry in memory_map if entry.size],
        "peak": [describe(entry) for entry in at_peak],
    }


def _conditions(layout: Layout, instance: Instance) -> list[str]:
    """Say which shapes and how many threads the plan is for."""
    arguments = [x for x in instance.runner.signature.arguments if x.shape is not None]
    inputs = ", ".join(_format_argument(x, layout) for x in arguments) or "a call with no inputs"
    threads = f", on {counted(layout.threads, 'thread')}" if instance.backend.uses_thread_pool else ""
    lines = [f"For {inputs}{threads}."]
    late = layout.program.late_sizes
    if early := {symbol: value for symbol, value in layout.sizes.items() if symbol not in late}:
        sizes = ", ".join(sorted(f"{symbol} = {value}" for symbol, value in early.items()))
        lines.append(f"Here {sizes}. A call with other sizes has another plan, which engine.memory_map(*shapes) gives.")
    if late:
        lines.append(
            f"The data decides {counted(len(late), 'size')} during the call. This is the plan before it. "
            "A buffer of such a size is shown at its bound if it is planned there, and is otherwise left out."
        )
    return lines


def _format_argument(argument: Argument, layout: Layout) -> str:
    """Format a tensor as its name, its type and any values that it must have, and a size as its name and its value."""
    shape = [layout.evaluate(extent) for extent in argument.shape or ()]
    dtype = argument.dtype or argument.foreign_dtype
    if not dtype:
        return f"{argument.name} = {', '.join(map(str, shape))}"
    pinned = "" if argument.pinned is None else f" = {list(argument.pinned)}"
    return f"{argument.name}: {dtype}{shape}{pinned}"
