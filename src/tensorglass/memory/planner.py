"""The static memory planner: assigns offsets in one arena so that buffers which are live together don't overlap."""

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
# With no time limit, the search gets at most QUICK_RUNS runs. It runs only on a subproblem that has at most
# QUICK_BUFFERS buffers, and that exceeds the lower bound by more than the factor QUICK_TOLERANCE.
QUICK_RUNS = 8
QUICK_BUFFERS = 1000
QUICK_TOLERANCE = 1.01
# A run that meets no dead end takes about two moves for each buffer.
MOVES_PER_BUFFER = 3
# Lifetimes that nest all the way down would take quadratic time to peel.
_MAX_PEELS = 16


@dataclass(frozen=True)
class Plan:
    """An offset for each buffer, and the `size` in bytes of the arena that holds them all.

    No plan is smaller than `lower_bound`, the most bytes that are live at once.
    """

    offsets: list[int]
    size: int
    lower_bound: int


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    """Round `size` up to a multiple of `alignment`."""
    return -(-size // alignment) * alignment


def check_alignment(alignment: object) -> int:
    """Return `alignment` as an int, or raise `PlanError` if it is not a power of two."""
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
    deadline = time.monotonic() + (seconds or 0)
    given = _checked(buffers)
    alignment = check_alignment(alignment)
    if sum(item.size + alignment for item in given) > MAX_BYTES:
        raise PlanError("The buffers add up to more than 2**62 bytes.")
    items = {}
    for n, item in enumerate(given):
        if item.size and item.first < item.end:
            items[n] = item._replace(size=aligned(item.size, alignment))
    offsets = [0] * len(given)
    subproblems = list(_split(items, offsets))
    bound = peak_live_bytes(items.values())
    above_bound = [subproblem for subproblem in subproblems if subproblem.top > bound]
    if above_bound and seconds:
        _improve_until(deadline, above_bound, bound)
    elif above_bound:
        _improve_quickly(above_bound, bound)
    for subproblem in subproblems:
        for n, offset in zip(subproblem.numbers, subproblem.offsets, strict=True):
            offsets[n] = subproblem.base + offset
    size = max((offset + item.size for offset, item in zip(offsets, given, strict=True)), default=0)
    return Plan(offsets, size, peak_live_bytes(given))


def _checked(buffers: Iterable[Sequence[int]]) -> list[Item]:
    """Convert the caller's buffers to items, and raise `PlanError` if one is malformed or there are too many."""
    if not isinstance(buffers, Iterable):
        raise PlanError(f"The buffers should be a list of (first_step, end_step, size), not {type(buffers).__name__}.")
    items = []
    for n, buffer in enumerate(buffers):
        if n == MAX_BUFFERS:
            raise PlanError(f"A plan holds at most {MAX_BUFFERS:,} buffers.")
        try:
            item = Item(*map(operator.index, buffer))
        except TypeError:
            raise PlanError(
                f"Buffer {n} should be three integers (first_step, end_step, size), not {buffer!r}."
            ) from None
        if item.end < item.first or item.size < 0:
            problem = "has a negative size" if item.size < 0 else "ends before it starts"
            raise PlanError(f"Buffer {n}, {tuple(item)}, {problem}.")
        items.append(item)
    return items


def peak_live_bytes(buffers: Iterable[tuple[int, int, int]]) -> int:
    """Return the most bytes that are live at once among `(first_step, end_step, size)` buffers."""
    changes = sorted(change for first, end, size in buffers for change in ((first, size), (end, -size)))
    return max(itertools.accumulate((size for _, size in changes), initial=0))


class _Subproblem:
    """A group of buffers that can be planned alone, since any other buffer that is live with them lies below `base`.

    `numbers` are their positions in the caller's list. `offsets` is the best placement so far, relative to `base`,
    and `top` is the size of the arena that it needs.
    """

    def __init__(self, items: dict[int, Item], base: int) -> None:
        self.numbers = list(items)
        self.base = base
        self.items = _compress_steps(list(items.values()))
        self.offsets = _largest_first(self.items)
        self.top = self._top()
        self._search: Search | None = None

    def _top(self) -> int:
        return self.base + max(offset + item.size for offset, item in zip(self.offsets, self.items, strict=True))

    def improve(self, capacity: int, out_of_time: Callable[[], bool]) -> None:
        """Run the search once for a placement whose top is at most `capacity`, and keep it if one is found."""
        self._search = self._search or Search(self.items)
        if found := self._search.attempt(capacity - self.base, MOVES_PER_BUFFER * len(self.items), out_of_time):
            self.offsets = found
            self.top = self._top()


def _improve_quickly(subproblems: list[_Subproblem], bound: int) -> None:
    """Give the tallest subproblem a few deterministic runs of the search, aiming by turns at `bound` and halfway."""
    for run in range(QUICK_RUNS):
        worst = max(subproblems, key=lambda subproblem: subproblem.top)
        if worst.top <= bound or worst.top <= bound * QUICK_TOLERANCE or len(worst.items) > QUICK_BUFFERS:
            return
        capacity = bound + (worst.top - bound) // 2 if run % 2 else bound
        worst.improve(capacity, lambda: False)


def _improve_until(deadline: float, subproblems: list[_Subproblem], bound: int) -> None:
    """Keep searching on whichever subproblem is tallest, until all reach `bound` or the deadline passes."""
    generator = random.Random(0)

    def out_of_time() -> bool:
        return time.monotonic() >= deadline

    while True:
        worst = max(subproblems, key=lambda subproblem: subproblem.top)
        if worst.top <= bound or out_of_time():
            return
        # Aim either straight for the bound, or for some size between that and the best so far.
        fraction = generator.choice([0, generator.random(), generator.random() ** 0.25])
        worst.improve(bound + int((worst.top - 1 - bound) * fraction), out_of_time)


def _compress_steps(items: Sequence[Item]) -> list[Item]:
    """Renumber the steps to keep only those at which the live bytes can peak. The same buffers overlap as before."""
    # Only the moments at which a buffer has just begun and one is about to end can be the fullest.
    events = sorted({event for item in items for event in ((item.first, True), (item.end, False))})
    peaks = [step for (step, begins), (_, begins_next) in itertools.pairwise(events) if begins and not begins_next]
    return [Item(bisect.bisect_left(peaks, first), bisect.bisect_left(peaks, end), size) for first, end, size in items]


def _split(items: dict[int, Item], offsets: list[int]) -> Iterator[_Subproblem]:
    """Split the buffers into independent subproblems, by cutting at each moment when nothing is live.

    A buffer that is live throughout its group can go below the rest at no cost. It is peeled off, its offset is
    written to `offsets`, and the rest are split again.
    """
    pending = [(sorted(items, key=items.__getitem__), 0, 0)]
    while pending:
        buffers, base, peels = pending.pop()
        for group in _overlapping_groups(items, buffers):
            whole_lifetime = (items[group[0]].first, max(items[n].end for n in group))
            spanning = [n for n in group if items[n][:2] == whole_lifetime]
            if not spanning or peels == _MAX_PEELS:
                yield _Subproblem({n: items[n] for n in group}, base)
                continue
            top = base
            for n in spanning:
                offsets[n] = top
                top += items[n].size
            rest = [n for n in group if items[n][:2] != whole_lifetime]
            pending.append((rest, top, peels + 1))


def _overlapping_groups(items: dict[int, Item], buffers: list[int]) -> list[list[int]]:
    """Partition `buffers`, which are sorted by first step, into the groups that overlapping lifetimes connect."""
    groups: list[list[int]] = []
    end = -math.inf
    for n in buffers:
        if items[n].first >= end:
            groups.append([])
        groups[-1].append(n)
        end = max(end, items[n].end)
    return groups


def _largest_first(items: Sequence[Item]) -> list[int]:
    """Assign offsets greedily by size: take the buffers from the largest down, and put each in the lowest free gap."""
    offsets = [0] * len(items)
    # A column for each buffer that is placed so far, sorted by offset.
    placed = np.zeros((4, len(items)), np.int64)
    firsts, ends, lows, highs = placed
    by_size = sorted(range(len(items)), key=lambda n: (-items[n].size, items[n].first))
    for count, n in enumerate(by_size):
        first, end, size = items[n]
        conflicts = np.flatnonzero((firsts[:count] < end) & (ends[:count] > first))
        if len(conflicts) and lows[conflicts[0]] < size:
            tops = np.maximum.accumulate(highs[conflicts])
            gaps = np.flatnonzero(lows[conflicts[1:]] - tops[:-1] >= size)
            offsets[n] = int(tops[gaps[0]] if len(gaps) else tops[-1])
        column = lows[:count].searchsorted(offsets[n], "right")
        placed[:, column + 1 : count + 1] = placed[:, column:count]
        placed[:, column] = (first, end, offsets[n], offsets[n] + size)
    return offsets


def stack(
    lifetimes: Sequence[Lifetime], sizes: Sequence[int], alignments: Iterable[int] | None = None
) -> tuple[list[int], int]:
    """Place each buffer just above the earlier ones that are live with it. Return the offsets and the total size.

    Given the order of a plan's offsets, this keeps which buffer lies above which, and is valid for any sizes.
    """
    heights = [0] * max((end for _, end in lifetimes), default=0)
    offsets = []
    top = 0
    for (first, end), size, alignment in zip(lifetimes, sizes, alignments or itertools.repeat(ALIGNMENT), strict=False):
        offset = 0
        if size:
            offset = aligned(max(heights[first:end]), alignment)
            heights[first:end] = [offset + size] * (end - first)
            top = max(top, offset + size)
        offsets.append(offset)
    return offsets, top
