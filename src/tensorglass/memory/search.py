"""A randomized backtracking search for buffer offsets that fit within a given capacity (skyline packing).

Buffers are placed from the bottom up, onto a skyline that has a height for each step. A move picks a step in one of the
skyline's valleys. Then either one of the buffers that fit the valley covers that step, or the space there is left
empty. Each step's slack, the space that it can afford to leave empty, is known from the start, which prunes most wrong
branches early. Short restarts in different orders beat one long run, and each starts with the steps at which earlier
ones failed. Sets of buffers are bitsets, held in Python integers.
"""

import itertools
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

# A run prefers buffers by length and size to these powers, times noise up to this factor. No one order suits all.
_ORDERS = ((1, 0, 3), (1, 1, 5), (0, 0, 2))
# How much a buffer's priority grows for each side on which it meets a valley's wall, or ends level with one.
_FLUSH_BONUS = 4.0
# The fraction of a step's failure count that carries over to the next run.
_FAILURE_DECAY = 0.6
# Being free to leave a gap counts as this many choices. The step with the fewest goes first.
_GAP_CHOICES = 3

# A level run of the skyline: its first step, its end step, and how far the lower of its two walls rises above it.
_Valley = tuple[int, int, float]


class Item(NamedTuple):
    """A buffer of `size` bytes that is live from step `first` to just before step `end`."""

    first: int
    end: int
    size: int


class _State(NamedTuple):
    """A partial placement, which is one node of the search tree."""

    # For each step, the skyline's height, and how many more bytes may be left empty.
    heights: list[int]
    slack: list[int]
    # The bitset of the buffers that have no offset yet.
    unplaced: int
    # The bitset of those that were tried at the height where they would now land, and must wait until that rises.
    barred: int
    # A linked list of (buffer, offset, the earlier ones), which ends in None.
    placed: Any


class Search:
    """A search for offsets for `items` that can be restarted, and that learns from each attempt's failures.

    Every item must have a size above zero and at least one step.
    """

    def __init__(self, items: Sequence[Item]) -> None:
        self.items = items
        self.random = random.Random(0)
        step_count = max(item.end for item in items)
        size_changes = [0] * (step_count + 1)
        starting = [0] * (step_count + 1)
        ending = [0] * (step_count + 1)
        for n, (first, end, size) in enumerate(items):
            size_changes[first] += size
            size_changes[end] -= size
            starting[first] |= 1 << n
            ending[end] |= 1 << n
        self.live_bytes = list(itertools.accumulate(size_changes[:-1]))
        # For each step, the bitsets of the buffers that have ended by then, and that start then or later.
        self.ended: list[int] = list(itertools.accumulate(ending, operator.or_))
        self.later: list[int] = list(itertools.accumulate(reversed(starting), operator.or_))[::-1]
        # For each step, the bitsets of the buffers that are live in it, and in both it and the step before.
        self.live = [~(self.ended[step] | self.later[step + 1]) for step in range(step_count)]
        self.crossing = [~(self.ended[step] | self.later[step]) for step in range(step_count + 1)]
        # For each step, a weight that grows with the dead ends met there.
        self.failures: list[float] = [1.0] * step_count
        self.item_priorities = [0.0] * len(items)
        self.valley_priority: Callable[[_Valley], float] = self._most_failures

    def attempt(self, capacity: int, moves: int, out_of_time: Callable[[], bool]) -> list[int] | None:
        """Run one depth-first search for offsets within `capacity`. Return None if the `moves` or the time run out."""
        self._restart()
        start = _State(
            heights=[0] * len(self.live_bytes),
            slack=[capacity - live for live in self.live_bytes],
            unplaced=(1 << len(self.items)) - 1,
            barred=0,
            placed=None,
        )
        stack = [iter([start])]
        for _ in range(moves):
            state = _next_state(stack)
            if state is None or out_of_time():
                break
            if not state.unplaced:
                return self._offsets(state)
            stack.append(self._moves(state))
        return None

    def _restart(self) -> None:
        """Draw new priorities for the valleys and the buffers, and decay the failure counts."""
        length_power, size_power, noise = self.random.choice(_ORDERS)
        self.valley_priority = self.random.choice([self._most_failures, self._most_failures, _latest, _earliest])
        self.item_priorities = [
            (end - first) ** length_power * size**size_power * self.random.uniform(1, noise)
            for first, end, size in self.items
        ]
        self.failures = [1 + (count - 1) * _FAILURE_DECAY for count in self.failures]

    def _most_failures(self, valley: _Valley) -> float:
        return max(self.failures[valley[0] : valley[1]])

    def _offsets(self, state: _State) -> list[int]:
        offsets = [0] * len(self.items)
        link = state.placed
        while link:
            n, offset, link = link
            offsets[n] = offset
        return offsets

    def _valleys(self, state: _State) -> Iterator[_Valley]:
        """Yield each level run of the skyline that has unplaced buffers, none of which reaches a lower neighbour."""
        heights = state.heights
        unplaced = state.unplaced
        crossing = self.crossing
        height_changes = itertools.compress(itertools.count(1), map(operator.ne, heights, heights[1:]))
        first = 0
        left_wall = inf
        for end in (*height_changes, len(heights)):
            right_wall = heights[end] - heights[first] if crossing[end] & unplaced else inf
            if left_wall > 0 and right_wall > 0 and unplaced & ~(self.ended[first] | self.later[end]):
                yield first, end, min(left_wall, right_wall)
            first = end
            left_wall = inf if right_wall == inf else -right_wall

    def _moves(self, state: _State) -> Iterator[_State]:
        """Yield the children of `state` in the search tree, the most promising first. A dead end has none."""
        valley = max(self._valleys(state), key=self.valley_priority)
        first, end, wall = valley
        inside = self.later[first] & self.ended[end] & state.unplaced
        fitting = inside & ~state.barred
        steps = [step for step in range(first, end) if self.live[step] & state.unplaced]
        if not fitting:
            yield from self._leave_empty(state, valley, steps, inside)
            return
        smallest_gap = min(wall, *(self.items[n].size for n in _members(fitting)))
        step = self._most_constrained_step(state, steps, fitting, smallest_gap)
        if step is None:
            return
        covering = self.live[step] & fitting
        for item, n in self._ranked_candidates(state, valley, covering).items():
            yield _State(
                heights=_raised(state.heights, item.first, item.end, item.size),
                slack=state.slack,
                unplaced=state.unplaced ^ (1 << n),
                barred=self._still_barred(state.barred, item.first, item.end),
                placed=(n, state.heights[first], state.placed),
            )
        if state.slack[step] >= smallest_gap:
            yield state._replace(barred=state.barred | covering)

    def _leave_empty(self, state: _State, valley: _Valley, steps: list[int], inside: int) -> Iterator[_State]:
        """Yield the state in which a valley stays empty up to its lower wall.

        Yield nothing if one of its `steps` lacks the slack, or if one of the buffers `inside` it would fit the gap.
        """
        first, end, wall = valley
        slack = state.slack
        short_steps = [step for step in steps if slack[step] < wall]
        for step in short_steps:
            self.failures[step] += 1 / len(short_steps)
        if short_steps or any(self.items[n].size <= wall for n in _members(inside)):
            return
        rise = int(wall)
        yield _State(
            heights=_raised(state.heights, first, end, rise),
            slack=slack[:first] + [x - rise for x in slack[first:end]] + slack[end:],
            unplaced=state.unplaced,
            barred=self._still_barred(state.barred, first, end),
            placed=state.placed,
        )

    def _most_constrained_step(self, state: _State, steps: list[int], fitting: int, smallest_gap: float) -> int | None:
        """Choose the step to branch on: the one with the fewest choices relative to its failures.

        Return None if some step can be neither covered by one of the `fitting` buffers nor left empty.
        """
        failures = self.failures
        slack = state.slack
        best_score = inf
        best_step = 0
        for step in steps:
            choices = (self.live[step] & fitting).bit_count()
            can_leave_gap = slack[step] >= smallest_gap
            if choices:
                score = (choices + _GAP_CHOICES if can_leave_gap else choices) / failures[step]
                if score < best_score:
                    best_score = score
                    best_step = step
            elif not can_leave_gap:
                failures[step] += 1
                return None
        return best_step

    def _ranked_candidates(self, state: _State, valley: _Valley, candidates: int) -> dict[Item, int]:
        """Map the buffers in `candidates` to their numbers, in the order to try them. Equal buffers appear once."""
        first, end, _ = valley
        heights = state.heights

        def priority(n: int) -> float:
            item = self.items[n]
            top = heights[first] + item.size
            flush_sides = 0
            if item.first == first:
                flush_sides += 2 if first > 0 and heights[first - 1] == top else 1
            if item.end == end:
                flush_sides += 2 if end < len(heights) and heights[end] == top else 1
            return self.item_priorities[n] * _FLUSH_BONUS**flush_sides

        return {self.items[n]: n for n in sorted(_members(candidates), key=priority, reverse=True)}

    def _still_barred(self, barred: int, first: int, end: int) -> int:
        """Remove from `barred` the buffers that are live between `first` and `end`, where the skyline has risen."""
        return barred & (self.ended[first] | self.later[end])


def _next_state(stack: list[Iterator[_State]]) -> _State | None:
    """Take the next untried child of the deepest node, backtracking as needed. Return None if none is left."""
    while stack:
        state = next(stack[-1], None)
        if state is not None:
            return state
        stack.pop()
    return None


def _latest(valley: _Valley) -> float:
    return valley[0]


def _earliest(valley: _Valley) -> float:
    return -valley[0]


def _raised(heights: list[int], first: int, end: int, rise: int) -> list[int]:
    """Return a copy of the skyline in which the level run from `first` to `end` is higher by `rise`."""
    return heights[:first] + [heights[first] + rise] * (end - first) + heights[end:]


def _members(bits: int) -> Iterator[int]:
    """Yield the positions of the set bits, the highest first."""
    while bits:
        top = bits.bit_length() - 1
        yield top
        bits ^= 1 << top
