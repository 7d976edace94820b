"""Searches for a placement within a given capacity.

Buffers are dropped from the bottom up onto a skyline over the steps. In one of its valleys a step is picked, and either
one of the buffers that fit the valley covers that step, or the space there is given up. What a step can afford to give
up is known from the start, which cuts off most wrong turns early. Short runs in different orders beat one long run, and
each starts with the steps at which earlier ones failed. Sets of buffers are the bits of Python integers.
"""

import itertools
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

# A run prefers buffers by length and size to these powers, times noise up to this factor. No one order suits all.
_ORDERS = ((1, 0, 3), (1, 1, 5), (0, 0, 2))
# How much a buffer gains for each side on which it meets a wall, or ends level with one.
_FLUSH_BONUS = 4.0
# The share of a step's failures that the next run remembers.
_MEMORY = 0.6
# Being free to leave a gap counts as this many choices. The step with the fewest goes first.
_GAP_CHOICES = 3


class Item(NamedTuple):
    first: int
    end: int
    size: int


class _State(NamedTuple):
    heights: list[int]
    slack: list[int]
    unplaced: int
    # These were tried at the height that they would now drop to, and must wait until something lifts them.
    barred: int
    # (buffer, offset, the earlier ones)
    placed: Any


class Search:
    """Every item has a size and at least one step."""

    def __init__(self, items: Sequence[Item]) -> None:
        changes = [0] * (max(item.end for item in items) + 1)
        for first, end, size in items:
            changes[first] += size
            changes[end] -= size
        self.items, self.random = items, random.Random(0)
        self.loads = loads = list(itertools.accumulate(changes[:-1]))
        steps = range(len(loads) + 1)
        self.ended, self.later = [0] * len(steps), [0] * len(steps)
        for n, item in enumerate(items):
            self.ended[item.end] |= 1 << n
            self.later[item.first] |= 1 << n
        self.ended = list(itertools.accumulate(self.ended, operator.or_))
        self.later = list(itertools.accumulate(reversed(self.later), operator.or_))[::-1]
        self.live = [~(self.ended[step] | self.later[step + 1]) for step in steps[:-1]]
        self.crossing = [~(self.ended[step] | self.later[step]) for step in steps]
        self.failures: list[float] = [1.0] * len(loads)
        self.ranks = [0.0] * len(items)
        self.urgency: Callable[[tuple[int, int, float]], float] = self._most_failures

    def attempt(self, capacity: int, moves: int, out_of_time: Callable[[], bool]) -> list[int] | None:
        """The offsets, or None if none were found within so many moves."""
        long, large, noise = self.random.choice(_ORDERS)
        self.urgency = self.random.choice([self._most_failures, self._most_failures, lambda v: v[0], lambda v: -v[0]])
        self.ranks = [
            (end - first) ** long * size**large * self.random.uniform(1, noise) for first, end, size in self.items
        ]
        self.failures = [1 + (count - 1) * _MEMORY for count in self.failures]
        start = _State(
            [0] * len(self.loads), [capacity - load for load in self.loads], (1 << len(self.items)) - 1, 0, None
        )
        trail = [iter([start])]
        for _ in range(moves):
            while trail and (state := next(trail[-1], None)) is None:
                trail.pop()
            if not trail or state is None or out_of_time():
                break
            if not state.unplaced:
                return self._offsets(state)
            trail.append(self._moves(state))
        return None

    def _most_failures(self, valley: tuple[int, int, float]) -> float:
        return max(self.failures[valley[0] : valley[1]])

    def _offsets(self, state: _State) -> list[int]:
        offsets, link = [0] * len(self.items), state.placed
        while link:
            n, offsets[n], link = link
        return offsets

    def _valleys(self, state: _State) -> Iterator[tuple[int, int, float]]:
        """Each level stretch that no unplaced buffer joins to a lower one, and how far its lower wall rises."""
        heights, unplaced, crossing = state.heights, state.unplaced, self.crossing
        first, left = 0, inf
        for end in (*itertools.compress(itertools.count(1), map(operator.ne, heights, heights[1:])), len(heights)):
            right = heights[end] - heights[first] if crossing[end] & unplaced else inf
            if left > 0 and right > 0 and unplaced & ~(self.ended[first] | self.later[end]):
                yield first, end, min(left, right)
            first, left = end, inf if right == inf else -right

    def _moves(self, state: _State) -> Iterator[_State]:
        heights, slack, unplaced, barred, placed = state
        failures = self.failures
        first, end, wall = max(self._valleys(state), key=self.urgency)
        inside, height = self.later[first] & self.ended[end] & unplaced, heights[first]
        fitting = inside & ~barred
        steps = [step for step in range(first, end) if self.live[step] & unplaced]
        if not fitting:
            short = [step for step in steps if slack[step] < wall]
            if short or any(self.items[n].size <= wall for n in _members(inside)):
                for step in short:
                    failures[step] += 1 / len(short)
                return
            rise = int(wall)
            less = slack[:first] + [x - rise for x in slack[first:end]] + slack[end:]
            yield _State(_raised(heights, first, end, rise), less, unplaced, self._freed(barred, first, end), placed)
            return
        least = min(wall, *(self.items[n].size for n in _members(fitting)))
        best, chosen = inf, 0
        for step in steps:
            count, spare = (self.live[step] & fitting).bit_count(), slack[step] >= least
            if not count and not spare:
                failures[step] += 1
                return
            if count and (score := (count + _GAP_CHOICES * spare) / failures[step]) < best:
                best, chosen = score, step
        covering = self.live[chosen] & fitting

        def merit(n: int) -> float:
            a, b, size = self.items[n]
            flush = (
                (a == first)
                + (b == end)
                + (a == first > 0 and heights[a - 1] == height + size)
                + (b == end < len(heights) and heights[b] == height + size)
            )
            return self.ranks[n] * _FLUSH_BONUS**flush

        for item, n in {self.items[n]: n for n in sorted(_members(covering), key=merit, reverse=True)}.items():
            taller = _raised(heights, item.first, item.end, item.size)
            yield _State(
                taller, slack, unplaced ^ 1 << n, self._freed(barred, item.first, item.end), (n, height, placed)
            )
        if slack[chosen] >= least:
            yield state._replace(barred=barred | covering)

    def _freed(self, barred: int, first: int, end: int) -> int:
        return barred & (self.ended[first] | self.later[end])


def _raised(heights: list[int], first: int, end: int, rise: int) -> list[int]:
    return heights[:first] + [heights[first] + rise] * (end - first) + heights[end:]


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (top := bits.bit_length() - 1)
        bits ^= 1 << top
