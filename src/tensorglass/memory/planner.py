"""Places buffers in one arena so that those that are alive together don't overlap."""

import bisect
import itertools
import math
import numbers
import operator
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorglass.errors import PlanError
from tensorglass.memory.search import Item, Search

# The steps in which a buffer is alive: the first, and the one after the last.
Lifetime = tuple[int, int]
ALIGNMENT = 64  # A cache line, and the widest vector.
MAX_BUFFERS = 100_000
MAX_BYTES = 2**62
# With no time given, a part that is this small, and this far above its bound, gets so many runs of the search.
QUICK_BUFFERS, QUICK_MARGIN, QUICK_RUNS = 1000, 1.01, 8
# A run that meets no dead end takes about two moves for each buffer.
MOVES_PER_BUFFER = 3
# Lifetimes that nest all the way down would take quadratic time to peel.
_MAX_PEELS = 16


@dataclass(frozen=True)
class Plan:
    """No plan is smaller than `lower_bound`, the most bytes that are live at once."""

    offsets: list[int]
    size: int
    lower_bound: int


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def check_alignment(alignment: object) -> int:
    if not isinstance(alignment, numbers.Integral) or int(alignment).bit_count() != 1 or int(alignment) < 1:
        raise PlanError(f"An alignment should be a power of two, not {alignment!r}.")
    return int(alignment)


def plan(buffers: Iterable[Sequence[int]], alignment: int = ALIGNMENT, seconds: float | None = None) -> Plan:
    """Give each `(first_step, end_step, size)` an offset. A buffer is live from its first step to before its end.

    By default this is fast, and always gives the same plan. Given `seconds`, it searches that long for a smaller one,
    unless it reaches the lower bound first.
    """
    if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 <= seconds < math.inf):
        raise PlanError(f"seconds should be a finite number that is not negative, not {seconds!r}.")
    deadline, given, alignment = time.monotonic() + (seconds or 0), _checked(buffers), check_alignment(alignment)
    if sum(item.size + alignment for item in given) > MAX_BYTES:
        raise PlanError("The buffers add up to more than 2**62 bytes.")
    items = {n: x._replace(size=aligned(x.size, alignment)) for n, x in enumerate(given) if x.size and x.first < x.end}
    offsets = [0] * len(given)
    parts = list(_split(items, offsets))
    bound, draw = peak_live_bytes(items.values()), random.Random(0)
    unfinished = [part for part in parts if part.top > bound]
    for run in itertools.count():
        worst = max(unfinished, key=lambda part: part.top, default=None)
        if worst is None or worst.top <= bound:
            break
        if seconds:
            if time.monotonic() >= deadline:
                break
            # Either straight for the bound, or for some size between that and the best so far.
            share = draw.choice([0, draw.random(), draw.random() ** 0.25])
            worst.improve(bound + int((worst.top - 1 - bound) * share), lambda: time.monotonic() >= deadline)
        elif run < QUICK_RUNS and len(worst.items) <= QUICK_BUFFERS and worst.top > bound * QUICK_MARGIN:
            worst.improve(bound + (worst.top - bound) * (run % 2) // 2, lambda: False)
        else:
            break
    for part in parts:
        for n, offset in zip(part.numbers, part.offsets, strict=True):
            offsets[n] = part.base + offset
    return Plan(
        offsets, max((at + x.size for at, x in zip(offsets, given, strict=True)), default=0), peak_live_bytes(given)
    )


def _checked(buffers: Iterable[Sequence[int]]) -> list[Item]:
    if not isinstance(buffers, Iterable):
        raise PlanError(f"The buffers should be a list of (first_step, end_step, size), not {type(buffers).__name__}.")
    items = []
    for n, buffer in enumerate(buffers):
        if n == MAX_BUFFERS:
            raise PlanError(f"A plan holds at most {MAX_BUFFERS:,} buffers.")
        try:
            items.append(item := Item(*map(operator.index, buffer)))
        except TypeError:
            raise PlanError(
                f"Buffer {n} should be three integers (first_step, end_step, size), not {buffer!r}."
            ) from None
        if item.end < item.first or item.size < 0:
            raise PlanError(
                f"Buffer {n}, {tuple(item)}, {'has a negative size' if item.size < 0 else 'ends before it starts'}."
            )
    return items


def peak_live_bytes(buffers: Iterable[tuple[int, int, int]]) -> int:
    changes = sorted(change for first, end, size in buffers for change in ((first, size), (end, -size)))
    return max(itertools.accumulate((size for _, size in changes), initial=0))


class _Part:
    """Buffers that no other is live beside, except those that lie under `base`."""

    def __init__(self, items: dict[int, Item], base: int) -> None:
        self.numbers, self.base = list(items), base
        # Only the moments at which a buffer has just begun and one is about to end can be the fullest.
        events = sorted({event for item in items.values() for event in ((item.first, True), (item.end, False))})
        peaks = [step for (step, begins), (_, begins_next) in itertools.pairwise(events) if begins and not begins_next]
        self.items = [
            Item(bisect.bisect_left(peaks, a), bisect.bisect_left(peaks, b), size) for a, b, size in items.values()
        ]
        self.offsets = _largest_first(self.items)
        self.top = self._top()
        self._search: Search | None = None

    def _top(self) -> int:
        return self.base + max(offset + item.size for offset, item in zip(self.offsets, self.items, strict=True))

    def improve(self, capacity: int, out_of_time: Callable[[], bool]) -> None:
        self._search = self._search or Search(self.items)
        if found := self._search.attempt(capacity - self.base, MOVES_PER_BUFFER * len(self.items), out_of_time):
            self.offsets = found
            self.top = self._top()


def _split(items: dict[int, Item], offsets: list[int]) -> Iterator[_Part]:
    """Cut wherever nothing is live. What lasts a whole stretch goes under the rest at no cost, into `offsets`."""
    pending = [(sorted(items, key=items.__getitem__), 0, 0)]
    while pending:
        group, base, depth = pending.pop()
        stretches: list[list[int]] = []
        end = -math.inf
        for n in group:
            if items[n].first >= end:
                stretches.append([])
            stretches[-1].append(n)
            end = max(end, items[n].end)
        for stretch in stretches:
            span, floor = (items[stretch[0]].first, max(items[n].end for n in stretch)), base
            rest = [n for n in stretch if items[n][:2] != span]
            if len(rest) == len(stretch) or depth == _MAX_PEELS:
                yield _Part({n: items[n] for n in stretch}, base)
                continue
            for n in (n for n in stretch if items[n][:2] == span):
                offsets[n], floor = floor, floor + items[n].size
            pending.append((rest, floor, depth + 1))


def _largest_first(items: Sequence[Item]) -> list[int]:
    """Put each buffer in the lowest gap that holds it."""
    offsets = [0] * len(items)
    # Those placed so far, from the lowest up.
    firsts, ends, lows, highs = columns = np.zeros((4, len(items)), np.int64)
    for count, n in enumerate(sorted(range(len(items)), key=lambda n: (-items[n].size, items[n].first))):
        first, end, size = items[n]
        beside = np.flatnonzero((firsts[:count] < end) & (ends[:count] > first))
        if len(beside):
            tops, bottoms = np.maximum.accumulate(highs[beside]), lows[beside]
            gaps = np.flatnonzero(bottoms[1:] - tops[:-1] >= size)
            offsets[n] = 0 if bottoms[0] >= size else int(tops[gaps[0] if len(gaps) else -1])
        place = lows[:count].searchsorted(offsets[n], "right")
        columns[:, place + 1 : count + 1] = columns[:, place:count]
        columns[:, place] = first, end, offsets[n], offsets[n] + size
    return offsets


def stack(
    lifetimes: Sequence[Lifetime], sizes: Sequence[int], alignments: Iterable[int] | None = None
) -> tuple[list[int], int]:
    """Drop the buffers, in order, each onto those before it. Returns their offsets and the height.

    Given the order of a plan's offsets, this keeps which buffer lies above which, and is valid for any sizes.
    """
    heights = [0] * max((end for _, end in lifetimes), default=0)
    offsets, top = [], 0
    for (first, end), size, alignment in zip(lifetimes, sizes, alignments or itertools.repeat(ALIGNMENT), strict=False):
        offsets.append(aligned(max(heights[first:end]), alignment) if size else 0)
        if size:
            heights[first:end] = [offsets[-1] + size] * (end - first)
        top = max(top, offsets[-1] + size)
    return offsets, top
