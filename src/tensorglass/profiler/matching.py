"""Picks the calls of one program out of a trace, which may have those of any engine in the process."""

import enum
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorglass.events.events import Event, Kind, Trace
from tensorglass.ir.sizes import variables
from tensorglass.program.program import BranchStep, KernelStep, Program
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.step_details import step_details


class Likeness(enum.IntEnum):
    """How near a recorded call is to a program."""

    OTHER_MODEL = 0
    OTHER_BUILD = 1  # The same steps with other kernels or sizes, as after tuning or for another target.
    SAME = 2


@dataclass(frozen=True)
class MatchedTrace:
    """The calls in a trace that are nearest to a program.

    Attributes:
        trace: Those calls, or the whole trace if it has no others.
        other_calls: How many calls were left out.
    """

    trace: Trace
    likeness: Likeness
    other_calls: int = 0


def match_trace(trace: Trace, model: str, layout: Layout) -> MatchedTrace:
    """Keep the calls of a layout's program at any sizes. Failing those, keep the calls of other builds of it."""
    calls: dict[int, list[Event]] = defaultdict(list)
    for event in trace.events:
        if "program" in event.details:
            calls[event.correlation].append(event)
    if not calls:
        return _match_by_symbols(trace, layout.program)

    models = {x.correlation: x.name for x in trace.events if x.kind is Kind.CALL}
    matcher = _CallMatcher(layout)
    likenesses = {
        call: matcher.likeness(events) if models.get(call, model) == model else Likeness.OTHER_MODEL
        for call, events in calls.items()
    }
    best = max(likenesses.values())
    kept = {call for call, likeness in likenesses.items() if likeness is best}
    # A GPU's trace also has the kernels that PyTorch launched, which belong to no call.
    has_foreign_kernels = any(x.kind is Kind.KERNEL and x.correlation not in kept for x in trace.events)
    if len(kept) < len(calls) or has_foreign_kernels:
        trace = replace(trace, events=[x for x in trace.events if x.correlation in kept])
    return MatchedTrace(trace, best, other_calls=len(calls) - len(kept))


def step_of(event: Event, program: Program) -> int | None:
    """Give the number of the step that an event of a matched call ran, or None if it ran no code of this program."""
    number = event.details.get("step")
    if not isinstance(number, int) or not 0 <= number < len(program.steps):
        return None
    step = program.steps[number]
    # A library or a fallback launches GPU kernels under names of its own.
    if isinstance(step, KernelStep) and not step.is_library and event.kind is Kind.KERNEL:
        return number if event.name == step.symbol else None
    return number


def _match_by_symbols(trace: Trace, program: Program) -> MatchedTrace:
    """Match a trace that has no steps, such as PyTorch's. It shows our kernels only as parts of its events' names."""
    names = {x.name for x in trace.events if x.kind in (Kind.KERNEL, Kind.OPERATOR)}
    symbols = {step.symbol for step in program.steps if isinstance(step, KernelStep)}
    has_ours = any(symbol in name for name in names for symbol in symbols)
    return MatchedTrace(trace, Likeness.SAME if has_ours or not names else Likeness.OTHER_MODEL)


class _CallMatcher:
    """Compares recorded calls with what a profile of one program would say of its steps."""

    def __init__(self, layout: Layout) -> None:
        self._program = layout.program
        self._expected = step_details(layout)
        skippable: set[int] = set()
        for number, step in enumerate(self._program.steps):
            if isinstance(step, BranchStep):
                skippable.update(range(number, step.target))
        kernels = {n: step for n, step in enumerate(self._program.steps) if isinstance(step, KernelStep)}
        self._always_run = kernels.keys() - skippable
        self._fixed_work = {n for n, step in kernels.items() if not variables(step.flops)}

    def likeness(self, events: Sequence[Event]) -> Likeness:
        """Judge one call by the events of its steps."""
        steps: dict[int, Mapping[str, Any]] = {}
        for event in events:
            number = event.details.get("step")
            if not isinstance(number, int) or not 0 <= number < len(self._expected):
                return Likeness.OTHER_MODEL
            steps[number] = event.details

        def agree(key: str) -> bool:
            return all(details.get(key) == self._expected[n].get(key) for n, details in steps.items())

        # `program` is a checksum of every step's source. It also changes when the model's file is moved or edited, and
        # then only a whole call can show that it has the same steps.
        has_all_steps = agree("program") or self._always_run <= steps.keys()
        if not (has_all_steps and agree("operator") and agree("module")):
            return Likeness.OTHER_MODEL
        same_code = {step_of(event, self._program) for event in events} >= steps.keys()
        same_work = all(steps[n].get("flops") == self._expected[n]["flops"] for n in self._fixed_work & steps.keys())
        if same_code and same_work and agree("model_bytes"):
            return Likeness.SAME
        # Another target pads the weights differently, and other shapes take other work. Other layers change both.
        return Likeness.OTHER_BUILD if agree("model_bytes") or agree("flops") else Likeness.OTHER_MODEL
