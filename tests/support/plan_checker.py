"""Checks an engine's memory from the very words that its kernels get. It shares no code with the planner."""

import itertools

from tensorglass.program.abi import CallField, StepField, StepKind
from tensorglass.program.program import HostStep, KernelStep, Storage


def assert_apart(buffers, offsets):
    """`buffers` are (first step, end step, size)."""
    for (a, at), (b, other) in itertools.combinations(zip(buffers, offsets, strict=True), 2):
        together = max(a[0], b[0]) < min(a[1], b[1])
        assert not (together and max(at, other) < min(at + a[2], other + b[2])), (a, at, b, other)


def check_engine(engine, *shapes):
    """Proves that no two live buffers overlap and that all lie in the arena. Returns the peak of live bytes."""
    program, layout = engine._core.specializations.runner.program, engine._layout(shapes)
    table, touched, places = layout.table.tolist(), {}, {}

    def note(n, step, slot, offset, shares=1, share=0):
        if slot == CallField.ARENA:
            size = layout.evaluate(program.buffers[n].type.nbytes)
            assert size <= share or shares == 1
            place = (offset, size + (shares - 1) * share)
            assert places.setdefault(n, place) == place
            touched.setdefault(n, []).append(step)

    for number, step in enumerate(program.steps):
        kind, _, tasks, start = table[number * len(StepField) :][: len(StepField)]
        for k, n in enumerate(step.buffers):
            words = (layout.slots[n], layout.offsets[n]) if isinstance(step, HostStep) else table[start + 2 * k :][:2]
            is_written = k == 0 and isinstance(step, KernelStep)
            assert (
                is_written
                or n in touched
                or program.buffers[n].storage is not Storage.ARENA
                or not layout.evaluate(program.buffers[n].type.nbytes)
            )
            note(n, number, *words)
        for k, n in enumerate(getattr(step, "scratch", ()), 1):
            slot, offset, share = table[start - 3 * k :][:3]
            note(n, number, slot, offset, min(engine.threads, tasks) if kind == StepKind.PARALLEL else 1, share)
    buffers = [(min(steps), max(steps) + 1, places[n][1]) for n, steps in touched.items()]
    assert_apart(buffers, [places[n][0] for n in touched])
    assert all(offset >= 0 and offset + size <= engine.arena_bytes(*shapes) for offset, size in places.values() if size)
    steps = range(len(program.steps))
    return max((sum(size for first, end, size in buffers if first <= step < end) for step in steps), default=0)
